"""Converts the agents' JSON to the structs that consul-template gives a template, with the same fields in order."""

import base64
import json
from functools import lru_cache
from types import MethodType
from typing import Any

from gotime.go import RFC3339_NANO, Time

from reconciler.jobs.templates.language.go_values import (
    NO_RECORD,
    GoStruct,
    Int64,
    JsonNumber,
    NilTypedList,
    Strings,
    TypedList,
    TypedMap,
    Uint64,
    to_text,
)

Json = dict[str, Any]
# A check's definition as Nomad 1.11 writes it in JSON, with the value for each field that is not set.
_DEFINITION: Json = {
    **dict.fromkeys(["Interval", "Timeout", "DeregisterCriticalServiceAfter"], "0s"),
    "HTTP": "",
    "Header": None,
    "Method": "",
    "Body": "",
    "TLSServerName": "",
    "TLSSkipVerify": False,
    "TCP": "",
    "TCPUseTLS": False,
    "UDP": "",
    "GRPC": "",
    "OSService": "",
    "GRPCUseTLS": False,
}


def value_of(pair: Json) -> str:
    return to_text(base64.b64decode(pair.get("Value") or ""))


def key_pair(pair: Json, prefix: str) -> GoStruct:
    return GoStruct(
        "KeyPair",
        {
            "Path": pair["Key"],
            "Key": pair["Key"].removeprefix(prefix).lstrip("/"),
            "Value": value_of(pair),
            **_copied(pair, Uint64(), "CreateIndex", "ModifyIndex", "LockIndex", "Flags"),
            **_copied(pair, "", "Session"),
        },
    )


def health_service(entry: Json) -> GoStruct:
    node, service, checks = entry["Node"], entry["Service"], entry.get("Checks") or []
    tagged = service.get("TaggedAddresses")
    return GoStruct(
        "HealthService",
        {
            "Node": node["Node"],
            "NodeID": node.get("ID", ""),
            "NodeAddress": node["Address"],
            "NodeTaggedAddresses": TypedMap(node.get("TaggedAddresses")),
            "NodeMeta": TypedMap(node.get("Meta")),
            "ServiceMeta": TypedMap(service.get("Meta")),
            "Address": service.get("Address") or node["Address"],
            "ServiceTaggedAddresses": TypedMap(tagged and {n: _address(a) for n, a in tagged.items()}, _address({})),
            "ID": service["ID"],
            "Name": service["Service"],
            "Tags": _tags(service),
            "Checks": TypedList(map(_check, checks)),
            "Status": _status(checks),
            "Port": service.get("Port", 0),
            "Weights": GoStruct("Weights", _copied(service.get("Weights") or {}, 0, "Passing", "Warning")),
        },
    )


def service_summary(name: str, tags: list[str] | None) -> GoStruct:
    return GoStruct("ServiceSnippet", {"Name": name, "Tags": TypedList(sorted(tags or []))})


def node(raw: Json) -> GoStruct:
    maps = {name: TypedMap(raw.get(name)) for name in ("TaggedAddresses", "Meta")}
    return GoStruct("Node", _copied(raw, "", "ID", "Node", "Address", "Datacenter") | maps)


def catalog_node(raw: Json | None) -> GoStruct:
    if raw is None:
        return GoStruct("CatalogNode", {"Node": NO_RECORD, "Services": NilTypedList()})
    services = sorted((raw.get("Services") or {}).values(), key=lambda service: (service["Service"], service["ID"]))
    return GoStruct("CatalogNode", {"Node": node(raw["Node"]), "Services": TypedList(map(_node_service, services))})


def nomad_service(raw: Json) -> GoStruct:
    return GoStruct(
        "NomadService",
        {
            "ID": raw["ID"],
            "Name": raw["ServiceName"],
            "Node": raw["NodeID"],
            **{name: raw[name] for name in ("Address", "Port", "Datacenter")},
            "Tags": _tags(raw),
            **_copied(raw, "", "JobID", "AllocID"),
        },
    )


def variable_metadata(raw: Json) -> GoStruct:
    fields = _copied(raw, "", "Namespace", "Path") | _copied(raw, Uint64(), "CreateIndex", "ModifyIndex")
    fields |= {name: _variable_time(raw.get(name) or 0) for name in ("CreateTime", "ModifyTime")}
    return GoStruct("NomadVarMeta", fields, {"String": fields["Path"]})


def variable_items(raw: Json) -> TypedMap:
    values = dict(sorted((raw.get("Items") or {}).items()))
    metadata = variable_metadata(raw)
    items, of_parent = TypedMap({}), TypedMap({})
    parent = GoStruct("NomadVariable", {**metadata.fields, "Items": of_parent}, {"Metadata": metadata})
    shared_methods = {"Metadata": metadata, "Parent": parent}

    def item(key: str, value: str) -> GoStruct:
        return GoStruct("NomadVarItem", {"Key": key, "Value": value}, {"String": value, **shared_methods})

    items.update({key: item(key, value) for key, value in values.items()})
    items.zero = item("", "")
    items.methods = {
        "Keys": Strings(values),
        "Values": MethodType(Strings, values.values()),  # A new list each time, since Sprig may sort it.
        "Tuples": TypedList(GoStruct("Tuple", {"K": key, "V": value}) for key, value in values.items()),
        "ItemsMap": TypedMap(values),
        **shared_methods,
    }
    of_parent.update(items)
    of_parent.zero, of_parent.methods, items.is_pointer = items.zero, items.methods, True
    return items


def ca_root(raw: Json) -> GoStruct:
    fields = _copied(raw, "", "ID", "Name", "RootCert") | _copied(raw, False, "Active")
    fields |= _copied(raw, Uint64(), "CreateIndex", "ModifyIndex")
    renamed = {name.replace("RootCert", "RootCertPEM"): value for name, value in fields.items()}
    return GoStruct("CARoot", renamed, encoded=GoStruct("CARoot", fields))


def ca_leaf(raw: Json) -> GoStruct:
    return GoStruct(
        "LeafCert",
        {
            **_copied(raw, "", "SerialNumber", "CertPEM", "PrivateKeyPEM", "Service", "ServiceURI"),
            **{
                name: _time(Time.parse(RFC3339_NANO, raw[name]) if raw.get(name) else Time.zero())
                for name in ("ValidAfter", "ValidBefore")
            },
            **_copied(raw, Uint64(), "CreateIndex", "ModifyIndex"),
        },
    )


def secret(raw: Json) -> GoStruct:
    return GoStruct(
        "Secret",
        {
            "RequestID": raw.get("request_id", ""),
            "LeaseID": raw.get("lease_id", ""),
            "LeaseDuration": raw.get("lease_duration", 0),
            "Renewable": raw.get("renewable", False),
            "Data": json.loads(raw["data"], parse_int=JsonNumber, parse_float=JsonNumber) or TypedMap(None, None),
            "Warnings": Strings(raw.get("warnings") or ()) or NilTypedList(),
            "Auth": NO_RECORD,
            "WrapInfo": NO_RECORD,
        },
    )


@lru_cache(maxsize=4096)
def _variable_time(nanoseconds: int) -> GoStruct:
    time = Time.from_unix(0, nanoseconds)
    return GoStruct("nanoTime", {}, {"String": str(time), "Time": _time(time)}, encoded=nanoseconds)


def _time(time: Time, *, with_utc: bool = True) -> GoStruct:
    methods: Json = {"String": str(time), "Format": time.format, "Unix": Int64(time.unix())}
    methods |= {"UnixMilli": Int64(time.unix_milliseconds()), "UnixNano": Int64(time.unix_nanoseconds())}
    if with_utc:
        methods["UTC"] = _time(time.utc(), with_utc=False)
    return GoStruct("Time", {}, methods, encoded=time.format(RFC3339_NANO))


def _copied(raw: Json, zero: Any, *names: str) -> Json:
    return {name: type(zero)(raw.get(name) or zero) for name in names}


def _tags(raw: Json) -> list[str]:
    return TypedList(sorted(raw.get("Tags") or []))


def _address(raw: Json) -> GoStruct:
    return GoStruct("ServiceAddress", {"Address": raw.get("Address", ""), "Port": raw.get("Port", 0)})


def _check(raw: Json) -> GoStruct:
    fields = {
        **_copied(raw, "", "Node", "CheckID", "Name", "Status", "Notes", "Output", "ServiceID", "ServiceName"),
        "ServiceTags": NilTypedList() if raw.get("ServiceTags") is None else Strings(raw["ServiceTags"]),
        **_copied(raw, "", "Type", *filter(raw.get, ("Namespace", "Partition"))),
        **_copied(raw, 0, "ExposedPort"),
        **_copied(raw, "", *filter(raw.get, ["PeerName"])),
    }
    given = raw.get("Definition") or {}
    definition = GoStruct("Definition", {name: given.get(name) or zero for name, zero in _DEFINITION.items()})
    indexes = _copied(raw, Uint64(), "CreateIndex", "ModifyIndex")
    encoded = GoStruct("HealthCheck", fields | {"Definition": definition} | indexes)
    return GoStruct("HealthCheck", fields | indexes, encoded=encoded)


def _status(checks: list[Json]) -> str:
    if any(c["CheckID"] == "_node_maintenance" or c["CheckID"].startswith("_service_maintenance:") for c in checks):
        return "maintenance"
    statuses = {check["Status"] for check in checks}
    if statuses - {"passing", "warning", "critical"}:
        return ""
    return next((status for status in ("critical", "warning") if status in statuses), "passing")


def _node_service(raw: Json) -> GoStruct:
    return GoStruct(
        "CatalogNodeService",
        {
            **_copied(raw, "", "ID", "Service"),
            "Tags": _tags(raw),
            "Meta": TypedMap(raw.get("Meta")),
            **_copied(raw, 0, "Port"),
            **_copied(raw, "", "Address"),
            **_copied(raw, False, "EnableTagOverride"),
        },
    )
