"""Builds what is sent to Consul to register a service and its checks."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from reconciler.model.address import Address
from reconciler.model.duration import NANOSECONDS
from reconciler.model.entry import DECLARED_PREFIX
from reconciler.model.jobs.job import Check, Proxy, Service, SidecarService

_TTL_SLACK = 31 * NANOSECONDS  # As in Nomad. The daemon has this long to restart.
RESERVED_ADDRESS = "consul-"  # The servers assign such tagged addresses, as `consul-virtual` in a mesh.
ConsulRequest = dict[str, Any]


def check_request(
    name: str, probe: Mapping[str, Any], *, check_id: str = "", status: str = "", notes: str = ""
) -> ConsulRequest:
    """A check for the agent. `probe` says what it tests, and how often."""
    return _without_empty({**probe, "CheckID": check_id, "Name": name, "Status": status, "Notes": notes})


def check_type(request: ConsulRequest) -> str:
    """The type that the agent shows for a declared check."""
    return next(key.lower() for key in ("TTL", "TCP", "GRPC", "HTTP") if key in request)


def sidecar_alias(parent_id: str) -> ConsulRequest:
    """The check that Consul and Nomad give a sidecar, so that it fails with its service."""
    return check_request(f"Connect Sidecar Aliasing {parent_id}", {"AliasService": parent_id})


def catalog_request(node: str, service: ConsulRequest, checks: Iterable[Mapping[str, Any]]) -> ConsulRequest:
    """`checks` are as Consul shows them. The catalog stores their status, and runs none."""
    own = [{**check, "ServiceID": service["ID"]} for check in checks]
    return {"Node": node, "SkipNodeUpdate": True, "Service": service, "Checks": own}


def added_by_consul(upstream: Mapping[str, Any]) -> bool:
    """In a transparent mesh, central configuration adds upstreams that have no listener.

    The catalog marks them `CentrallyConfigured`, but the agent's API leaves that field out.
    """
    return not (upstream.get("LocalBindPort") or upstream.get("LocalBindSocketPath"))


def service_request(entry_id: str, service: Service, host: str, port_of: Callable[[str], int]) -> ConsulRequest:
    """A declared service for the agent, as Nomad's client would build it."""
    port = port_of(service.port_label)
    request = {
        "ID": entry_id,
        "Name": service.name,
        "Address": service.address or (host if port else ""),
        "Port": port,
        "Tags": list(service.tags),
        "Meta": service.meta,
        "EnableTagOverride": service.enable_tag_override,
        "TaggedAddresses": {name: {"Address": at, "Port": port} for name, at in service.tagged_addresses.items()},
        "Weights": service.weights.model_dump(by_alias=True) if service.weights else {"Passing": 1, "Warning": 1},
        "Checks": [
            _check(entry_id, check, Address(service.address or host, port_of(check.port_label) or port))
            for check in service.checks
        ],
    }
    if service.connect and (sidecar := service.connect.sidecar_service):
        request["Connect"] = {"SidecarService": _sidecar(entry_id, sidecar, port, port_of(sidecar.port))}
    elif service.connect:
        request["Connect"] = {"Native": True}
    return request


def _check(entry_id: str, check: Check, at: Address) -> ConsulRequest:
    probe: ConsulRequest = {"Interval": _duration(check.interval), "Timeout": _duration(check.timeout)}
    tls = {"TLSSkipVerify": check.tls_skip_verify, "TLSServerName": check.tls_server_name}
    if check.type == "script":
        # A script that is still within its timeout must not let the check lapse.
        probe = {"TTL": _duration(check.interval + max(_TTL_SLACK, check.timeout + NANOSECONDS))}
    elif check.type == "tcp":
        probe["TCP"] = str(at)
    elif check.type == "grpc":
        probe |= {"GRPC": f"{at}/{check.grpc_service}", "GRPCUseTLS": check.grpc_use_tls, **tls}
    else:
        url = f"{check.protocol or 'http'}://{at}/{check.path.removeprefix('/')}"
        probe |= {"HTTP": url, "Method": check.method, "Header": check.header, "Body": check.body, **tls}
    probe |= {
        "SuccessBeforePassing": check.success_before_passing,
        "FailuresBeforeWarning": check.failures_before_warning,
        "FailuresBeforeCritical": check.failures_before_critical,
    }
    request = check_request(check.name, probe, status=check.initial_status, notes=check.notes)
    described = json.dumps([entry_id, request, check.command, check.args, check.task_name], sort_keys=True)
    return request | {"CheckID": f"{DECLARED_PREFIX}check-{hashlib.sha256(described.encode()).hexdigest()[:40]}"}


def _sidecar(entry_id: str, sidecar: SidecarService, service_port: int, port: int) -> ConsulRequest:
    """With no port, Consul picks one. With no checks, it adds a TCP check and an alias of the service."""
    proxy = sidecar.proxy or Proxy()
    upstreams = [upstream.model_dump(by_alias=True, exclude_defaults=True, mode="json") for upstream in proxy.upstreams]
    return _without_empty(
        {
            "Port": port,
            "Tags": list(sidecar.tags),
            "Meta": sidecar.meta,
            "Checks": [sidecar_alias(entry_id)] if sidecar.disable_default_tcp_check else [],
            "Proxy": {
                "LocalServiceAddress": proxy.local_service_address or "127.0.0.1",
                "LocalServicePort": proxy.local_service_port or service_port,
                "Upstreams": upstreams,
                "Config": {"bind_address": "0.0.0.0", **proxy.model_dump(mode="json")["config"]},
            },
        }
    )


def _without_empty(fields: Mapping[str, Any]) -> ConsulRequest:
    """An older Consul refuses a field that it does not know, even an empty one."""
    return {name: value for name, value in fields.items() if value}


def _duration(nanoseconds: int) -> str:
    return f"{nanoseconds // 1_000_000}ms"
