"""The Consul services that an allocation's job declares, interpolated as Nomad does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.entry import ALLOCATION_PREFIX
from reconciler.model.jobs.environment import interpolate, variables
from reconciler.model.jobs.job import Service
from reconciler.model.payload import Payload

P = TypeVar("P", bound=Payload)
_LITERAL_FIELDS = {"body", "task_name"}


@dataclass(frozen=True, slots=True)
class Registration:
    id: str
    task: str | None  # None for a group service.
    service: Service  # Interpolated; a canary's tags and meta are in `tags` and `meta`.
    namespace: str  # The Consul namespace that the job names, if any. Only Nomad Enterprise heeds it.

    @property
    def names(self) -> dict[str, str]:
        return self.service.names(self.id)


@dataclass(frozen=True, slots=True)
class Desired:
    registrations: tuple[Registration, ...]
    unresolved: tuple[str, ...]  # Services whose ID needs a variable that the API does not show.


def desired_services(allocation: Allocation, node: NomadNode, prefix: str = ALLOCATION_PREFIX) -> Desired:
    group = allocation.group
    if group is None:
        return Desired((), (allocation.task_group,))
    canary = allocation.deployment_status is not None and allocation.deployment_status.canary
    registrations, unresolved = [], []
    for task in (None, *group.tasks):
        declared = [service for service in (task or group).services if _in_this_consul(service)]
        known = variables(allocation, node, task) if declared else {}
        if task and any(template.envvars for template in task.templates):
            known = {name: value for name, value in known.items() if name not in task.env}  # A template may set it.
        workload = task.name if task else f"group-{group.name}"
        consul = (task and task.consul) or group.consul
        namespace = consul.namespace if consul else ""
        for raw in declared:
            service = interpolated(raw, known)
            if "${" in service.name or "${" in service.port_label:
                unresolved.append(service.name)
                continue
            if canary:
                tags, meta = service.canary_tags or service.tags, service.canary_meta or service.meta
                service = service.model_copy(update={"tags": tags, "meta": meta})
            entry_id = f"{prefix}{allocation.id}-{workload}-{service.name}-{service.port_label}"
            registrations.append(Registration(entry_id, task.name if task else None, service, namespace))
    return Desired(tuple(registrations), tuple(unresolved))


def registration_of(entry_id: str, allocation: Allocation, nodes: Mapping[str, NomadNode]) -> Registration | None:
    node = nodes.get(allocation.node_id)
    registrations = desired_services(allocation, node).registrations if node else ()
    return next((registration for registration in registrations if entry_id in registration.names), None)


def interpolated(payload: P, known: Mapping[str, str]) -> P:
    changes = {
        name: new
        for name, old in vars(payload).items()
        if old and name not in _LITERAL_FIELDS and (new := _interpolated(old, known)) != old
    }
    return payload.model_copy(update=changes) if changes else payload


def _interpolated(value: Any, known: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return interpolate(value, known)
    if isinstance(value, tuple):
        return tuple(_interpolated(item, known) for item in value)
    if isinstance(value, dict):
        return {interpolate(key, known): _interpolated(item, known) for key, item in value.items()}
    return interpolated(value, known) if isinstance(value, Payload) else value


def _in_this_consul(service: Service) -> bool:
    return service.provider in {"", "consul"} and service.cluster in {"", "default"}
