"""The host's process table, and which tasks it would surely show. A process is named by its PID and start time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from reconciler.model.allocation import NomadNode
from reconciler.model.jobs.job import Task

_PLAIN_RUNTIMES = {"runc", "crun", "nvidia", "io.containerd.runc.v2", "io.containerd.runtime.v1.linux"}


class Shown(StrEnum):
    """How the table shows a running task."""

    ALWAYS = "always"  # By its cgroup or its mounts.
    UNLESS_MOVED = "unless_moved"  # By its cgroup, unless its job chose another. It is then an orphan at worst.
    AS_CONTAINER = "as_container"  # By its mounts, if the container engine runs in this table.
    BY_EXECUTOR = "by_executor"  # Once its executor is killed, only as an orphan.
    NOT_SURELY = "not_surely"  # It may have no process on the host, as under Kata.


@dataclass(frozen=True, slots=True)
class NomadAgent:
    """A process of `nomad agent`. It does not show whether it is a client or a server."""

    command: str  # A digest, since its arguments may hold a token.
    allocations: frozenset[str] = frozenset()  # Those whose executors it has started.
    runs_tasks: bool = False


@dataclass(frozen=True, slots=True)
class ProcessTable:
    # By allocation and task. The task is "" where a process does not show it.
    tasks: Mapping[str, Mapping[str, frozenset[str]]] = field(default_factory=dict)
    traces: frozenset[str] = frozenset()  # Allocations with an executor or a mount.
    orphans: frozenset[str] = frozenset()  # Processes that look like a task whose executor was killed.
    moved_orphans: frozenset[str] = frozenset()  # Those of them that have neither PID 1's cgroups nor the reader's.
    chrooted: frozenset[str] = frozenset()  # Containers whose mounts do not show, and so could be any allocation's.
    agents: Mapping[str, NomadAgent] = field(default_factory=dict)
    settled: frozenset[int] = frozenset()  # The PIDs of all but the newest processes.
    has_containers: bool = True  # False where the container engine runs outside this table.


def pid_of(process: str) -> int:
    return int(process.partition(":")[0])


def start_of(process: str) -> int:
    return int(process.partition(":")[2])


def how_shown(task: Task, node: NomadNode | None, *, seen: bool) -> Shown:
    attributes, config = node.attributes if node else {}, task.config
    in_cgroup = _has_cgroups(attributes) and not (config and (config.cgroup_v1_override or config.cgroup_v2_override))
    if config and config.runtime:
        runtimes = [str(config.runtime)]
    else:  # Nomad does not say which runtime is Docker's default.
        runtimes = [] if seen else _runtimes(task.driver, attributes)
    return _shown(task.driver, runtimes, Shown.ALWAYS if in_cgroup else Shown.BY_EXECUTOR)


def how_any_is_shown(node: NomadNode) -> set[Shown]:
    """For every driver and runtime that the node offers."""
    attributes = node.attributes
    drivers = [name.removeprefix("driver.") for name in attributes if name.startswith("driver.")]
    offered = [driver for driver in drivers if "." not in driver]
    by_cgroup = Shown.UNLESS_MOVED if _has_cgroups(attributes) else Shown.BY_EXECUTOR
    shown = {_shown(driver, _runtimes(driver, attributes), by_cgroup) for driver in offered}
    return shown or {Shown.NOT_SURELY}


def _shown(driver: str, runtimes: list[str], by_cgroup: Shown) -> Shown:
    if driver in {"exec", "exec2"}:
        return Shown.ALWAYS
    if driver in {"raw_exec", "java", "qemu"}:
        return by_cgroup
    if driver in {"docker", "podman"} and _PLAIN_RUNTIMES.issuperset(runtimes):
        return Shown.AS_CONTAINER
    return Shown.NOT_SURELY


def _runtimes(driver: str, attributes: Mapping[str, str]) -> list[str]:
    """A client that cannot reach Docker names none, which shows nothing."""
    return attributes.get("driver.docker.runtimes", "").split(",") if driver == "docker" else []


def _has_cgroups(attributes: Mapping[str, str]) -> bool:
    """From 1.7, a client that may use cgroups has this attribute, and puts every task into one."""
    return attributes.get("os.cgroups.version") in {"1", "2"}
