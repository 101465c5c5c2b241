"""The variables that Nomad gives a group or a task, and its `${name}` interpolation."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from reconciler.model.address import Address
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.jobs.job import Task
from reconciler.model.payload import Payload

_REFERENCE = re.compile(r"\$\{([a-zA-Z0-9_\-.]+)\}")
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_.]")
# Nomad makes only these names fit for a shell. Any other keeps its dashes.
_CLEANED = ("NOMAD_ADDR_", "NOMAD_IP_", "NOMAD_PORT_", "NOMAD_HOST_PORT_", "NOMAD_META_")
_LITERAL_FIELDS = {"body", "task_name"}
_INDEX = re.compile(r"\[([0-9]+)\]\Z")


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Replaces each `${name}` once, without recursion. Unknown names stay as they are."""
    return _REFERENCE.sub(lambda match: variables.get(match[1], match[0]), text) if "${" in text else text


def interpolated(value: Any, known: Mapping[str, str]) -> Any:
    """Interpolates every string in a value, such as a service."""
    if isinstance(value, str):
        return interpolate(value, known)
    if isinstance(value, tuple):
        return tuple(interpolated(item, known) for item in value)
    if isinstance(value, dict):
        return {interpolate(key, known): interpolated(item, known) for key, item in value.items()}
    if not isinstance(value, Payload):
        return value
    changes = {
        name: new
        for name, old in vars(value).items()
        if old and name not in _LITERAL_FIELDS and (new := interpolated(old, known)) != old
    }
    return value.model_copy(update=changes) if changes else value


def references(text: str) -> list[str]:
    return _REFERENCE.findall(text)


def node_variables(node: NomadNode, region: str) -> dict[str, str]:
    """The node's variables. They can be interpolated, but are not in the task's environment."""
    return {
        "node.unique.id": node.id,
        "node.unique.name": node.name,
        "node.class": node.node_class,
        "node.pool": node.node_pool,
        "node.datacenter": node.datacenter,
        "node.region": region,
        **{f"attr.{key}": value for key, value in node.attributes.items()},
        **{f"meta.{key}": value for key, value in node.meta.items()},
    }


def environment(
    allocation: Allocation, node: NomadNode, task: Task | None = None, more: Mapping[str, str] | None = None
) -> dict[str, str]:
    """As much of a task's (or the group's) environment as the API shows: no host, template or secret variables.

    `more` are further variables of Nomad's own, to which `meta` and `env` may refer.
    """
    job, group = allocation.job, allocation.group
    if job is None or group is None:
        return {}
    index = _INDEX.search(allocation.name)
    env = {
        "NOMAD_ALLOC_ID": allocation.id,
        "NOMAD_SHORT_ALLOC_ID": allocation.id[:8],
        "NOMAD_ALLOC_NAME": allocation.name,
        "NOMAD_ALLOC_INDEX": index[1] if index else "0",
        "NOMAD_GROUP_NAME": group.name,
        "NOMAD_JOB_ID": job.id,
        "NOMAD_JOB_NAME": job.name,
        "NOMAD_JOB_PARENT_ID": job.parent_id,
        "NOMAD_NAMESPACE": allocation.namespace,
        "NOMAD_DC": node.datacenter,
        "NOMAD_REGION": job.region,
        "NOMAD_TASK_NAME": task.name if task else "",
        "NOMAD_CPU_LIMIT": str(task.resources.cpu or "") if task and task.resources else "",
        "NOMAD_MEMORY_LIMIT": str(task.resources.memory_mb or "") if task and task.resources else "",
        **(more or {}),
        **dict(_network(allocation)),
    }
    env = {name: value for name, value in env.items() if value}
    of_node = node_variables(node, job.region)
    known = env | of_node
    for key, value in (job.meta | group.meta | (task.meta if task else {})).items():
        env[f"NOMAD_META_{key.upper()}"] = env[f"NOMAD_META_{key}"] = interpolate(value, known)
    if task and task.env:
        known = env | of_node
        env |= {name: interpolate(value, known) for name, value in task.env.items()}
    return {_cleaned(name) if name.startswith(_CLEANED) else name: value for name, value in env.items()}


def variables(
    allocation: Allocation, node: NomadNode, task: Task | None = None, more: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Everything that a service of this task, or of the group, can refer to."""
    region = allocation.job.region if allocation.job else ""
    return node_variables(node, region) | environment(allocation, node, task, more)


def _cleaned(name: str) -> str:
    """Nomad replaces each byte, not each character."""
    return _NOT_IN_A_NAME.sub(lambda match: "_" * len(match[0].encode(errors="replace")), name)


def _network(allocation: Allocation) -> Iterator[tuple[str, str]]:
    for port in allocation.ports:
        inside = str(port.to if port.to > 0 else port.value)
        for prefix in ("NOMAD", "NOMAD_HOST"):
            yield f"{prefix}_IP_{port.label}", port.host_ip
            yield f"{prefix}_ADDR_{port.label}", str(Address(port.host_ip, port.value))
        yield f"NOMAD_HOST_PORT_{port.label}", str(port.value)
        yield f"NOMAD_PORT_{port.label}", inside
        yield f"NOMAD_ALLOC_PORT_{port.label}", inside
    for service in allocation.group.services if allocation.group else ():
        sidecar = service.connect and service.connect.sidecar_service
        for upstream in sidecar.proxy.upstreams if sidecar and sidecar.proxy else ():
            for name in (upstream.destination_name, re.sub("^[0-9]", "_", _cleaned(upstream.destination_name))):
                yield f"NOMAD_UPSTREAM_IP_{name}", "127.0.0.1"
                yield f"NOMAD_UPSTREAM_PORT_{name}", str(upstream.local_bind_port)
                yield f"NOMAD_UPSTREAM_ADDR_{name}", f"127.0.0.1:{upstream.local_bind_port}"
