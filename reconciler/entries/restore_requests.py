"""Turns a journal record into the request that registers its service again.

Consul does not reveal what an agent's check tests, so such a check returns as a TTL check that is critical.
"""

from typing import Any

from reconciler.clients import consul_requests
from reconciler.clients.consul_requests import RESERVED_ADDRESS, added_by_consul, check_request, sidecar_alias
from reconciler.model.address import Address
from reconciler.model.entry import SERVICE_MAINTENANCE, SIDECAR_SUFFIX, Owner, owner_of
from reconciler.state.journal import Record

Request = dict[str, Any]

HEARTBEAT_TTL = "1m"
# Its timer outlives a real check that replaces it, and would fail that one once. So it runs out at once.
_PLACEHOLDER_TTL = "1s"
_PLACEHOLDER_NOTE = "Restored by consul-reconciler, which does not know what it tested. Register the real check."
_NOMAD_CHECK = "_nomad-check-"
_FIELDS = (
    "ID",
    "Kind",
    "Tags",
    "Address",
    "TaggedAddresses",
    "SocketPath",
    "Port",
    "Ports",
    "Meta",
    "Weights",
    "EnableTagOverride",
    "Locality",
    "Proxy",
    "Connect",
)


def catalog_request(record: Record) -> Request:
    """Nothing may be running these checks, so their last status does not return with them."""
    checks = [
        {name: value for name, value in check.items() if name not in {"Omitted", "ServiceName"}}
        | {"Status": "critical"}
        for check in checks_of(record)
    ]
    return consul_requests.catalog_request(record.node, _service(record) | {"Service": record.service}, checks)


def agent_request(record: Record) -> Request:
    request: Request = _service(record) | {"Name": record.service}
    if upstreams := request.get("Proxy", {}).get("Upstreams"):
        request["Proxy"] = request["Proxy"] | {"Upstreams": [u for u in upstreams if not added_by_consul(u)]}
    return request | {"Checks": [agent_check(record, check) for check in checks_of(record)]}


def with_sidecar(parent: Request, sidecar: Request) -> Request | None:
    """Nests the sidecar, so that the agent removes it with its parent. None if Consul would fill in other values."""
    inherits = any(parent.get(name) and not sidecar.get(name) for name in ("Address", "Tags", "Meta"))
    if inherits or not sidecar["Checks"] or sidecar["ID"] != parent["ID"] + SIDECAR_SUFFIX:
        return None
    nested = {name: value for name, value in sidecar.items() if name != "ID"}
    return parent | {"Connect": parent.get("Connect", {}) | {"SidecarService": nested}}


def checks_of(record: Record) -> list[dict[str, Any]]:
    """A record that cannot say gets one check in place of all that it may have had."""
    if record.checks or (record.checks is not None and record.outcome == "removed"):
        return record.checks
    return [{"CheckID": f"restored:{record.id}", "Name": "Unknown checks", "Notes": _PLACEHOLDER_NOTE}]


def agent_check(record: Record, check: dict[str, Any]) -> Request:
    check_id, notes = check["CheckID"], check.get("Notes", "")
    name, by_hand = check.get("Name") or check_id, owner_of(record.id)[0] is Owner.OTHER
    if default := _sidecar_default(record.registration, check):
        probe = default
    elif is_maintenance(check):  # `consul maint` knows it by its ID.
        probe = {"TTL": _PLACEHOLDER_TTL}
    elif by_hand and check.get("Type") == "ttl" and _PLACEHOLDER_NOTE not in notes:
        probe = {"TTL": HEARTBEAT_TTL}
    else:
        probe = {"TTL": _PLACEHOLDER_TTL}
        notes = f"{notes.removesuffix(_PLACEHOLDER_NOTE).strip()} {_PLACEHOLDER_NOTE}".strip()
        if not by_hand:
            # Nomad would take a check with its own ID for the real one. It replaces any other that has its prefix.
            check_id = f"{_NOMAD_CHECK if record.allocation else ''}restored-{check_id}"
    return check_request(name, probe, check_id=check_id, status="critical", notes=notes)


def is_maintenance(check: dict[str, Any]) -> bool:
    return bool(check["CheckID"].startswith(SERVICE_MAINTENANCE))


def is_placeholder(request: Request) -> bool:
    return _PLACEHOLDER_NOTE in request.get("Notes", "")


def loses_target(registration: dict[str, Any], check: dict[str, Any]) -> bool:
    """Whether an agent's check could not be restored as it is."""
    return not (_sidecar_default(registration, check) or is_maintenance(check))


def _sidecar_default(registration: dict[str, Any], check: dict[str, Any]) -> Request:
    """The two checks that Consul and Nomad give a sidecar follow from its registration."""
    parent = (registration.get("Proxy") or {}).get("DestinationServiceID")
    named = check.get("Type"), check.get("Name")
    if parent and named == ("alias", sidecar_alias(parent)["Name"]):
        return sidecar_alias(parent)
    if parent and named == ("tcp", "Connect Sidecar Listening"):
        return {"TCP": str(Address(registration["Address"] or "127.0.0.1", registration["Port"])), "Interval": "10s"}
    return {}


def _service(record: Record) -> Request:
    """Consul refuses a field that it does not know, even an empty one."""
    fields = dict(record.registration)
    addresses = fields.get("TaggedAddresses") or {}
    fields["TaggedAddresses"] = {name: at for name, at in addresses.items() if not name.startswith(RESERVED_ADDRESS)}
    if fields.get("Ports"):  # Consul lists the default one as Port too, and refuses to be given both.
        fields.pop("Port", None)
    # An ordinary service is listed with a proxy whose every field is empty.
    empty = {name for name in ("Proxy", "Connect", "Weights") if not any((fields.get(name) or {}).values())}
    return {name: fields[name] for name in _FIELDS if fields.get(name) and name not in empty}
