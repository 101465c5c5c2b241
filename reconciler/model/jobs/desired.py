"""The Consul services that an allocation's job declares, interpolated as Nomad does."""

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.entry import ALLOCATION_PREFIX
from reconciler.model.jobs.environment import interpolate, interpolated, variables
from reconciler.model.jobs.job import Service, Task

_VARIABLE = re.compile(r"\$\{[^{}]*\}")


@dataclass(frozen=True, slots=True)
class Registration:
    id: str
    task: str | None  # None for a group service.
    service: Service  # Interpolated; a canary's tags and meta are in `tags` and `meta`.
    namespace: str  # The Consul namespace that the job names, if any. Only Nomad Enterprise heeds it.
    written: Service  # The same, not interpolated.
    pattern: str  # The ID with the node's meta and attributes left as variables. They change under a running task.

    @property
    def names(self) -> dict[str, str]:
        return self.service.names(self.id)


@dataclass(frozen=True)
class Desired:
    registrations: tuple[Registration, ...]
    unresolved: tuple[str, ...]  # Services whose ID needs a variable that the API does not show.

    @cached_property
    def _by_id(self) -> dict[str, Registration]:
        return {key: registration for registration in self.registrations for key in registration.names}

    def declaring(self, entry_id: str) -> list[Registration]:
        """The registrations that the entry may be, perhaps from before its node's meta changed."""
        if entry_id in self._by_id:
            return [self._by_id[entry_id]]
        return [r for r in self.registrations if any(may_be(key, entry_id) for key in r.service.names(r.pattern))]


def may_be(written: str, text: str) -> bool:
    """Whether some values of its variables turn `written` into `text`."""
    if "${" not in written:
        return text == written
    return fnmatchcase(text, "*".join(map(glob.escape, _VARIABLE.split(written))))


def desired_services(
    allocation: Allocation, node: NomadNode, prefix: str = ALLOCATION_PREFIX, *, provider: str = "consul"
) -> Desired:
    group = allocation.group
    if group is None:
        return Desired((), (allocation.task_group,))
    canary = allocation.deployment_status is not None and allocation.deployment_status.canary
    registrations, unresolved = [], []
    for task in (None, *group.tasks):
        declared = [service for service in (task or group).services if _is_for(provider, service)]
        known = _known(allocation, node, task) if declared else {}
        bare: dict[str, str] | None = None
        workload = task.name if task else f"group-{group.name}"
        consul = (task and task.consul) or group.consul
        namespace = consul.namespace if consul else ""
        for raw in declared:
            written = _as_canary(raw) if canary else raw
            service: Service = interpolated(written, known)
            if "${" in service.name or "${" in service.port_label:
                unresolved.append(service.name)
                continue
            start, end = f"{prefix}{allocation.id}-{workload}-", f"{raw.name}-{raw.port_label}"
            if "${" in end:
                bare = bare or _known(allocation, node.model_copy(update={"meta": {}, "attributes": {}}), task)
                end = interpolate(end, bare)
            entry_id, name = f"{start}{service.name}-{service.port_label}", task.name if task else None
            registrations.append(Registration(entry_id, name, service, namespace, written, start + end))
    return Desired(tuple(registrations), tuple(unresolved))


def _known(allocation: Allocation, node: NomadNode, task: Task | None) -> dict[str, str]:
    known = variables(allocation, node, task)
    if task and any(template.envvars for template in task.templates):
        return {name: value for name, value in known.items() if name not in task.env}  # A template may set it.
    return known


def _as_canary(service: Service) -> Service:
    tags, meta = service.canary_tags or service.tags, service.canary_meta or service.meta
    return service.model_copy(update={"tags": tags, "meta": meta})


def registration_of(entry_id: str, allocation: Allocation, nodes: Mapping[str, NomadNode]) -> Registration | None:
    node = nodes.get(allocation.node_id)
    return next(iter(desired_services(allocation, node).declaring(entry_id)), None) if node else None


def _is_for(provider: str, service: Service) -> bool:
    return (service.provider or "consul") == provider and service.cluster in {"", "default"}
