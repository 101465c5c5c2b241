"""Compares Consul's entries with a job file. Defaults that Consul fills in do not count as differences."""

from collections.abc import Iterable, Mapping
from typing import Any

from reconciler.clients.consul_agent import AgentCheck
from reconciler.clients.consul_requests import RESERVED_ADDRESS, added_by_consul, check_type
from reconciler.model.entry import ConsulService
from reconciler.model.jobs.declared_job import DeclaredEntry

_MAINTENANCE = "_service_maintenance:"
_AUTOMATIC_ADDRESSES = {"lan_ipv4", "wan_ipv4", "lan_ipv6", "wan_ipv6"}


def service_differences(entry: DeclaredEntry, held: ConsulService) -> list[str]:
    """Returns the fields that differ. `held` is the entry itself or its sidecar."""
    got, wanted = held.whole, entry.request
    pairs = _of_parent(wanted, got) if held.id == entry.id else _of_sidecar(wanted, got)
    pairs["name"] = (entry.names[held.id], held.service)
    if wanted["EnableTagOverride"]:
        del pairs["tags"]
    return [name for name, (should, does) in pairs.items() if (should or None) != (does or None)]


def _of_parent(wanted: Mapping[str, Any], got: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    addresses = {
        name: at
        for name, at in (got.get("TaggedAddresses") or {}).items()
        if name in wanted["TaggedAddresses"] or not (name in _AUTOMATIC_ADDRESSES or name.startswith(RESERVED_ADDRESS))
    }
    return {
        **{name.lower(): (wanted[name], got.get(name)) for name in ("Address", "Port", "Tags", "Meta", "Weights")},
        "kind": ("", got["Kind"]),
        "enable_tag_override": (wanted["EnableTagOverride"], got.get("EnableTagOverride")),
        "tagged_addresses": (wanted["TaggedAddresses"], addresses),
        "connect": (wanted.get("Connect", {}).get("Native"), (got.get("Connect") or {}).get("Native")),
    }


def _of_sidecar(parent: Mapping[str, Any], got: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    wanted, proxy = parent["Connect"]["SidecarService"], got["Proxy"] or {}
    upstreams = [upstream for upstream in proxy.get("Upstreams") or () if not added_by_consul(upstream)]
    proxy = proxy | {"Upstreams": upstreams}
    return {
        **{name.lower(): (wanted.get(name, parent[name]), got.get(name)) for name in ("Address", "Tags", "Meta")},
        "port": (wanted.get("Port", got["Port"]), got["Port"]),
        # Consul's central configuration may add fields to a proxy.
        "proxy": (True, _within(wanted["Proxy"] | {"DestinationServiceID": parent["ID"]}, proxy)),
    }


def _within(wanted: Any, got: Any, *, in_config: bool = False) -> bool:
    if in_config and not wanted:
        return True  # Central configuration replaces a zero, false or empty value.
    if isinstance(wanted, dict):
        fields = got if isinstance(got, dict) else {}
        return all(
            _within(value, fields.get(key), in_config=in_config or key == "Config")
            for key, value in wanted.items()
            if key != "mesh_gateway"  # Consul drops this key from an upstream's `config`.
        )
    if isinstance(wanted, list):
        others = got if isinstance(got, list) else []
        return len(wanted) == len(others) and all(any(_within(item, other) for other in others) for item in wanted)
    return bool(wanted == got) or not (wanted or got)


def surplus_checks(entry: DeclaredEntry, entry_id: str, held: Iterable[AgentCheck]) -> list[str]:
    wanted = _wanted_checks(entry, entry_id)
    return [c.check_id for c in held if c.check_id not in wanted and not c.check_id.startswith(_MAINTENANCE)]


def checks_differ(entry: DeclaredEntry, entry_id: str, held: list[AgentCheck]) -> bool:
    """The agent shows only a check's name and type. A declared check's ID is a hash that covers the rest."""
    got = {check.check_id: check for check in held}
    for check_id, wanted in _wanted_checks(entry, entry_id).items():
        check = got.get(check_id)
        if check is None or (wanted and (check.name, check.type or wanted[1]) != wanted):
            return True
    return bool(surplus_checks(entry, entry_id, held))


def _wanted_checks(entry: DeclaredEntry, entry_id: str) -> dict[str, tuple[str, str] | None]:
    if entry_id == entry.id:
        return {check["CheckID"]: (check.get("Name", ""), check_type(check)) for check in entry.request["Checks"]}
    ends = [""] if "Checks" in entry.request["Connect"]["SidecarService"] else [":1", ":2"]
    return {f"service:{entry_id}{end}": None for end in ends}
