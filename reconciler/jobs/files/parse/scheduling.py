"""Settings for Nomad's scheduler and client that cannot simply be ignored."""

import re
from collections.abc import Iterator

from reconciler.jobs.files.parse.blocks import Block
from reconciler.jobs.files.parse.errors import JobFileError, quoted
from reconciler.jobs.files.parse.syntax import Body, Item, Text
from reconciler.jobs.files.parse.values import number
from reconciler.model.jobs.job import Service

_PLACES = {"namespace", "partition", "cluster"}
_ADDRESS = re.compile("NOMAD_(?:HOST_)?(?:IP|ADDR)_(.+)")


def _ignored(block: Block, name: str) -> Item | None:
    """`name` has no underscores, so that it also matches the spelling of Nomad's API."""
    return next((item for item in block.no_effect if item.name.lower().replace("_", "") == name), None)


def zero_count(job: Block, group: Block) -> Item | None:
    """The group's `count`, if it turns the group off. In a multiregion job, 0 stands for each region's own count."""
    item = _ignored(group, "count")
    return item if item and _count(item) == 0 and not _ignored(job, "multiregion") else None


def _count(item: Item) -> int | None:
    try:
        return number()(item.node, item.name)
    except JobFileError:
        return None


def unlike_nomad(job: Block) -> Iterator[tuple[int, str]]:
    """Lines that Nomad takes otherwise. To follow it would restart tasks or move traffic against what is written."""
    for block in job.walk():
        if (count := _ignored(block, "count")) and _count(count) is None:
            yield count.line, "this count cannot be read, so it is taken as 1; write a whole number"
        if block.kind == "weights" and block.values.get("warning") == 0:
            yield block.nodes["warning"].line, "warning = 0 is used here, but Nomad would use 1; write 1 to match it"
        if block.kind == "service":
            yield from _overridden_restarts(block)
        for item in filter(None, (_ignored(block, "consul"), _ignored(block, "vault"))):
            for member in item.node.value.items if isinstance(item.node.value, Body) else ():
                if member.name.lower() in _PLACES and member.node.value not in (None, Text(""), Text("default")):
                    what = f"this {quoted(member.name)} is ignored, and the daemon uses its own {item.name.title()}"
                    yield member.line, f"{what} and token; remove it"


def _overridden_restarts(service: Block) -> Iterator[tuple[int, str]]:
    shared = service.one("check_restart")
    for own in (own for check in service.all("check") for own in check.all("check_restart")):
        for name, zero in (("limit", "0"), ("ignore_warnings", "false")):
            if shared and shared.values.get(name) and not own.values.get(name, True):
                what = f"{name} = {zero} overrides the service's here, but Nomad would keep the service's"
                yield own.nodes[name].line, f"{what}; move {name} from the service to the checks that need it"


def other_networks(group: Block) -> set[str]:
    """The ports that have a `host_network`. Only a Nomad client's configuration gives that network's address."""
    ports = (port for network in group.all("network") for port in network.all("port"))
    named = ((port.label, _ignored(port, "hostnetwork")) for port in ports)
    return {label for label, item in named if item and item.node.value not in (Text(""), Text("default"))}


def require_address(service: Service, block: Block, ports: set[str]) -> None:
    sidecar = service.connect and service.connect.sidecar_service
    used = {service.port_label, *(check.port_label for check in service.checks), sidecar.port if sidecar else ""}
    if not service.address and used & ports:
        what = f"the port {quoted(min(used & ports))} has a host_network, whose address is not known here"
        raise JobFileError(block.line, f'{what}; add address = "..." to this service')


def refuse_addresses_of(ports: set[str], job: Block, group: Block) -> None:
    """Such a variable would hold the address of another network."""
    labels = {re.sub(r"\W", "_", label) for label in ports}
    for block in (job, *group.walk()) if ports else ():
        for name, line in block.variables(*block.nodes.keys() - {"data", "body"}):
            if (match := _ADDRESS.fullmatch(name)) and re.sub(r"\W", "_", match[1]) in labels:
                what = f"${{{name}}} is not known here, since its port has a host_network"
                raise JobFileError(line, f"{what}; write the address out")
