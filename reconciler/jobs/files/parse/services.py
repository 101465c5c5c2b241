"""Converts a `service` block to Nomad's API model, with Nomad's defaults. Refuses what Nomad or Consul would."""

import re
from collections.abc import Mapping
from typing import Any

from reconciler.jobs.files.parse.blocks import Block
from reconciler.jobs.files.parse.errors import JobFileError, every, quoted
from reconciler.model.duration import NANOSECONDS
from reconciler.model.jobs.environment import interpolate
from reconciler.model.jobs.job import MAX_META_PAIRS, MAX_META_VALUE, Check, Service

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
_META_KEY = re.compile(r"(?!consul-)[A-Za-z0-9_-]{1,128}")
_MIN_DURATION = NANOSECONDS // 10
_RENAMED = {"port": "port_label", "task": "task_name"}
_REQUIRED = {"type": '"http"', "interval": '"10s"', "timeout": '"2s"'}
_REQUIRED_FOR = {"http": {"path": '"/health"'}, "script": {"command": '"/usr/local/bin/probe"'}}
_THRESHOLDS = ("success_before_passing", "failures_before_warning", "failures_before_critical")


def service_of(block: Block, parts: Mapping[str, str]) -> Service:
    name = interpolate(block.values.get("name") or "${BASE}", parts)
    checks = every(lambda check: _check(check, block, name), block.all("check"))
    _check_connect(block)
    return Service.model_validate(_fields(block) | {"name": name, "checks": checks})


def _fields(block: Block) -> dict[str, Any]:
    """Its attributes and blocks, under their names in the model. The model ignores those that it lacks."""
    renamed = _RENAMED if block.kind in {"service", "check"} else {}
    fields = {renamed.get(name, name): value for name, value in block.values.items() if name != "address_mode"}
    for kind, children in block.blocks.items():
        fields[kind] = [_fields(child) for child in children] if kind == "upstreams" else _fields(children[0])
    return fields


def _check(block: Block, service: Block, service_name: str) -> Check:
    kind = block.values.get("type", "")
    every(lambda pair: block.require(*pair), (_REQUIRED | _REQUIRED_FOR.get(kind, {})).items())
    for name in ("interval", "timeout"):
        if block.values[name] < _MIN_DURATION:
            raise block.error(name, f"{quoted(name)} is too short; write at least 100ms")
    if kind == "script":
        for name in block.values.keys() & _THRESHOLDS:
            raise block.error(name, f"Consul does not apply {quoted(name)} to a script check; remove it")
    restart: dict[str, Any] = {}
    for each in (*service.all("check_restart"), *block.all("check_restart")):
        restart |= each.values
    name = block.values.get("name") or f'service: "{service_name}" check'
    check_restart = {"grace": NANOSECONDS} | restart if restart.get("limit") else None
    return Check.model_validate(_fields(block) | {"name": name, "check_restart": check_restart})


def _check_connect(service: Block) -> None:
    block = service.one("connect")
    if block is None:
        return
    sidecar = block.one("sidecar_service")
    if bool(sidecar) == bool(block.values.get("native")):
        what = "connect needs either native = true or a sidecar_service block"
        raise JobFileError(block.line, f"{what}; give exactly one")
    for upstream in block.walk():
        if upstream.kind == "upstreams":
            upstream.require("destination_name", '"db"')
            upstream.require("local_bind_port", "5432")
    if sidecar:
        service.require("port", '"http"')


def check_interpolated(service: Service, block: Block) -> None:
    if not _NAME.fullmatch(service.name):
        fix = "use at most 63 letters, digits and inner hyphens"
        raise block.error("name", f"{quoted(service.name)} is not a valid service name; {fix}")
    if service.connect and service.name != service.name.lower():
        raise block.error("name", "Consul gives no identity to a name with capitals; write it in lower case")
    sidecar = service.connect and service.connect.sidecar_service
    for meta in (service.meta, sidecar.meta if sidecar else {}):
        for count, (key, value) in enumerate(meta.items(), 1):
            if count > MAX_META_PAIRS or not _META_KEY.fullmatch(key) or len(value.encode()) > MAX_META_VALUE:
                rules = "use at most 64 keys of letters, digits, _ and -, not consul-*, with values up to 512 bytes"
                raise block.error("meta", f"Consul would refuse the meta key {quoted(key)}; {rules}")
    for check, its_block in zip(service.checks, block.all("check"), strict=True):
        if check.type == "http" and "://" in check.path.partition("?")[0]:
            raise its_block.error("path", 'the path must not be a whole URL; write it as in "/health"')
    bound: set[object] = set()
    for upstream in sidecar.proxy.upstreams if sidecar and sidecar.proxy else ():
        target = (upstream.destination_name, upstream.datacenter, upstream.destination_peer)
        listener = (upstream.local_bind_address or "127.0.0.1", upstream.local_bind_port)
        if bound & {target, listener}:
            what = f"the upstream {quoted(upstream.destination_name)} or its port is repeated"
            raise JobFileError(block.all("connect")[0].line, f"{what}; give each upstream its own name and port")
        bound |= {target, listener}
