"""`sockaddr`, whose argument is a template of its own, with go-sockaddr's functions."""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any, TypeVar

import gotpl
from gotpl.funcs.sprig.regex import must_regex_match
from gotpl.runtime.results import unwrap_function_result

from reconciler.jobs.templates.language.helpers.interfaces import RFCS, InterfaceAddress, interface_addresses
from reconciler.jobs.templates.language.helpers.printing import UnprintableError
from reconciler.jobs.templates.language.limits import OUTPUT_BYTES
from reconciler.jobs.templates.language.query import FunctionError

T = TypeVar("T")
Addresses = list[InterfaceAddress]

_ATTRIBUTES: dict[str, Callable[[InterfaceAddress], object]] = {
    "address": lambda each: each.address.ip,
    "host": lambda each: each.address.ip,
    "string": lambda each: each.address if each.address.network.num_addresses > 1 else each.address.ip,
    "name": lambda each: each.name,
    "flags": lambda each: "|".join(each.flags) or "0",
    "type": lambda each: f"IPv{each.address.version}",
    "network": lambda each: each.address.network.network_address,
    "netmask": lambda each: each.address.netmask,
    "mask_bits": lambda each: each.address.network.prefixlen,
    "size": lambda each: each.address.network.num_addresses,
}
# go-sockaddr wants all the flags of an interface that are named, or else any one class of address.
_INTERFACE_FLAGS = {flag: flag for flag in ("up", "broadcast", "loopback", "multicast")} | {
    "point-to-point": "pointtopoint"
}
_ADDRESS_CLASSES: dict[str, Callable[[InterfaceAddress], bool]] = {
    "forwardable": lambda each: each.forwardable,
    "loopback": lambda each: each.address.ip.is_loopback,
    "link-local unicast": lambda each: each.address.ip.is_link_local,
    "global unicast": lambda each: not (each.address.ip.is_loopback or each.address.ip.is_link_local),
}
_SELECTORS: dict[str, Callable[[str, InterfaceAddress], object]] = {
    "address": lambda pattern, each: unwrap_function_result(must_regex_match(pattern, attr("string", each))),
    "name": lambda pattern, each: unwrap_function_result(must_regex_match(pattern, each.name)),
    "network": lambda network, each: each.within(network),
    "size": lambda bits, each: each.address.network.prefixlen == int(bits),
    "type": lambda kind, each: each.address.version in _chosen("type", kind, {"ip": (4, 6), "ipv4": [4], "ipv6": [6]}),
    **dict.fromkeys(["rfc", "rfcs"], lambda number, each: each.within(_chosen("rfc", number, RFCS))),
    **dict.fromkeys(["flag", "flags"], lambda names, each: _has_flags(names, each)),  # noqa: PLW0108
}
_ORDERS: dict[str, Callable[[InterfaceAddress], Any]] = {
    "address": lambda each: each.address.ip,
    "default": lambda each: not each.default,
    "name": lambda each: each.name,
    "private": lambda each: not each.private,
    "size": lambda each: each.address.network.prefixlen,
    "type": lambda each: each.address.version,
}


def sockaddr(*words: str) -> str:
    everything = interface_addresses()
    functions = _functions(everything)
    policy = gotpl.SandboxPolicy(
        allow_functions=functions, default_budget=gotpl.ExecutionBudget(max_output_chars=OUTPUT_BYTES)
    )
    try:
        template = gotpl.Template(f"{{{{ {' '.join(words)} }}}}", functions=functions, sandbox=policy)
        return template.render(everything)
    except UnprintableError:
        raise FunctionError('end the query with attr or join, as in GetPrivateInterfaces | attr "address"') from None
    except gotpl.TemplateError as error:  # Its own text may quote the query, which may come from a secret.
        if isinstance(error.__cause__, FunctionError):
            raise error.__cause__ from None
        raise FunctionError(f"the query is not valid; its functions are {', '.join(functions)}") from None


def _functions(everything: Addresses) -> dict[str, Callable[..., object]]:
    def default_interfaces() -> Addresses:
        if found := [each for each in everything if each.default]:
            return found
        raise FunctionError("this host has no default route")

    def named(pattern: str) -> Addresses:
        return sort("type,size", include("name", pattern, everything))

    usable = sort("default,type,size", [each for each in everything if each.forwardable and "up" in each.flags])
    private, public = include("rfc", "6890", usable), exclude("rfc", "6890", usable)
    by_size = sort("type,size", everything)
    return {
        "GetAllInterfaces": lambda: everything,
        "GetDefaultInterfaces": default_interfaces,
        "GetPrivateInterfaces": lambda: private,
        "GetPublicInterfaces": lambda: public,
        "GetPrivateIP": lambda: attr("address", private),
        "GetPublicIP": lambda: attr("address", public),
        "GetPrivateIPs": lambda: join("address", " ", [each for each in by_size if each.private and each.forwardable]),
        "GetPublicIPs": lambda: join("address", " ", exclude("rfc", "6890", by_size)),
        "GetInterfaceIP": lambda pattern: attr("address", include("flag", "forwardable", named(pattern))),
        "GetInterfaceIPs": lambda pattern: join("address", " ", named(pattern)),
        **{function.__name__: function for function in (include, exclude, sort, unique, limit, offset, attr, join)},
    }


def _chosen(what: str, name: str, choices: Mapping[str, T]) -> T:
    if name.lower() not in choices:
        raise FunctionError(f"{what} takes only {', '.join(choices)}")
    return choices[name.lower()]


def include(selector: str, wanted: str, addresses: Addresses) -> Addresses:
    return [each for each, matches in _matched(selector, wanted, addresses) if matches]


def exclude(selector: str, wanted: str, addresses: Addresses) -> Addresses:
    return [each for each, matches in _matched(selector, wanted, addresses) if not matches]


def _matched(selector: str, wanted: str, addresses: Addresses) -> list[tuple[InterfaceAddress, object]]:
    """go-sockaddr lists an address once for each alternative in `a|b`, even in `exclude`."""
    matches, selector = _chosen("include or exclude", selector, _SELECTORS), selector.lower()
    if selector == "type":
        return [(each, matches(kind, each)) for each in addresses for kind in wanted.split("|")]
    alternatives = wanted.split("|") if selector in {"network", "rfc", "rfcs"} else [wanted]
    return [(each, matches(alternative, each)) for alternative in alternatives for each in addresses]


def _has_flags(names: str, each: InterfaceAddress) -> bool:
    wanted = names.lower().split("|")
    for name in wanted:
        _chosen("flag", name, {**_INTERFACE_FLAGS, **_ADDRESS_CLASSES})
    flags = {_INTERFACE_FLAGS[name] for name in wanted if name in _INTERFACE_FLAGS}
    classes = [_ADDRESS_CLASSES[name] for name in wanted if name in _ADDRESS_CLASSES]
    return (bool(flags) and flags.issubset(each.flags)) or any(holds(each) for holds in classes)


def sort(orders: str, addresses: Addresses) -> Addresses:
    """Inserts one by one, as Go does with a short list: some orders do not rank IPv4 against IPv6."""
    clauses = [(clause.lstrip("+-"), clause.startswith("-")) for clause in map(str.strip, orders.lower().split(","))]
    keys = [(name, _chosen("sort", name, _ORDERS), descending) for name, descending in clauses]

    def precedes(left: InterfaceAddress, right: InterfaceAddress) -> bool:
        for name, key, descending in keys:
            if left.address.version != right.address.version and name in {"address", "size", "private"}:
                if name == "private" and left.private:
                    return not descending
            elif key(left) != key(right):
                return bool(key(left) < key(right)) is not descending
        return False

    ordered: Addresses = []
    for each in addresses:
        at = len(ordered)
        while at and precedes(each, ordered[at - 1]):
            at -= 1
        ordered.insert(at, each)
    return ordered


def unique(name: str, addresses: Addresses) -> Addresses:
    attribute = _chosen("unique", name, {"name": "name", "address": "string"})
    return [next(run) for _, run in groupby(addresses, lambda each: attr(attribute, each))]


def limit(count: int, addresses: Addresses) -> Addresses:
    if count < 0:
        raise FunctionError("the limit cannot be negative")
    return addresses[:count]


def offset(count: int, addresses: Addresses) -> Addresses:
    if abs(count) > len(addresses):
        raise FunctionError("the offset is past the last address")
    return addresses[count:]


def attr(name: str, addresses: Any) -> str:
    """Takes one address, or the first of a list."""
    return join(name, "", addresses[:1] if isinstance(addresses, list) else [addresses])


def join(name: str, separator: str, addresses: Addresses) -> str:
    attribute = _chosen("attr or join", name, _ATTRIBUTES)
    return separator.join(str(attribute(each)) for each in addresses)
