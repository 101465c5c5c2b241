"""What `env` gives a template: the values that Nomad would give it, and the names whose values only Nomad knows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from reconciler.model.address import Address
from reconciler.model.allocation import NomadNode
from reconciler.model.jobs.environment import interpolate, references, variables
from reconciler.model.jobs.nomad_job import NomadTask
from reconciler.model.jobs.placed_allocation import PlacedAllocation

# The API shows every one of these, so a name that is missing is not set.
_ALL_SHOWN = (
    r"(node|attr|meta)\..*|NOMAD_(META|PORT|IP|IPv4|IPv6|ADDR|HOST|UPSTREAM|ALLOC_(PORT|IP|ADDR|INTERFACE))_.*"
    r"|NOMAD_(JOB_PARENT_ID|CPU_CORES|MEMORY_MAX_LIMIT)"
)
_IMAGE_DRIVERS = {"docker", "podman", "containerd-driver"}
_CHROOT_DRIVERS = {"exec", "java"}
_SET_IT = "set it in the declared task's env block"


@dataclass(frozen=True)
class TaskVariables:
    values: Mapping[str, str]
    # For the other names: patterns, each with why the value is not known, or with "" if the name is not set.
    others: tuple[tuple[str, str], ...] = ()

    def why_unknown(self, name: str) -> str:
        reasons = (why for pattern, why in self.others if re.fullmatch(pattern, name, re.DOTALL))
        return "" if name in self.values else next(reasons, "")


def without_process_environment(values: Mapping[str, str]) -> TaskVariables:
    why = f"a template from a key or a variable cannot read the process's environment; {_SET_IT}"
    return TaskVariables(values, ((_ALL_SHOWN, ""), (".*", why)))


def of_nomad_task(
    allocation: PlacedAllocation, node: NomadNode, task: NomadTask, folder: str, declared: Mapping[str, str]
) -> TaskVariables:
    """`folder` is the allocation's on the host, if known. `declared` is the declared task's `env` block."""
    version = tuple(map(int, re.findall(r"[0-9]+", node.attributes.get("nomad.version", ""))))
    more = (
        _folders(task, folder) | dict(_limits(allocation, task, version)) | dict(_addresses(allocation, task, version))
    )
    nomads = TaskVariables(variables(allocation, node, task, more), tuple(_others(allocation, task)))
    values = {**nomads.values, **{name: interpolate(value, nomads.values) for name, value in declared.items()}}
    # Nomad replaces these references with values that are not known here, or in an order that it leaves to chance.
    unsure = {
        name: f"its value refers to {reference}, which cannot be filled in here; {_SET_IT}"
        for name, value in values.items()
        for reference in references(value)
        if reference in nomads.values or nomads.why_unknown(reference)
    }
    return TaskVariables(
        {name: value for name, value in values.items() if name not in unsure},
        (*((re.escape(name), why) for name, why in unsure.items()), *nomads.others),
    )


def _others(allocation: PlacedAllocation, task: NomadTask) -> Iterator[tuple[str, str]]:
    if not allocation.has_started(task.name):
        yield "NOMAD_ALLOC_(IP|ADDR|INTERFACE)_.*", "Nomad has not reported the allocation's network yet"
    yield _ALL_SHOWN, ""
    yield "NOMAD_(ALLOC|TASK|SECRETS)_DIR", f"Nomad does not say where the {task.driver} driver puts it; {_SET_IT}"
    yield r"(NOMAD|VAULT|CONSUL|CSI)_.*|secret\..*", f"Nomad's API does not show it; {_SET_IT}"
    resources = allocation.task_resources.get(task.name)
    if task.driver not in _IMAGE_DRIVERS:
        yield ".*", f"the {task.driver} driver passes on the Nomad client's environment, which may have it; {_SET_IT}"
    elif any(block.envvars for block in task.templates):
        yield ".*", f"one of Nomad's templates with env = true may set it; {_SET_IT}"
    elif resources and resources.devices:
        yield ".*", f"the plugin of one of the task's devices may set it; {_SET_IT}"


def _folders(task: NomadTask, folder: str) -> dict[str, str]:
    if task.driver in _IMAGE_DRIVERS | _CHROOT_DRIVERS:
        own = shared = ""
    elif task.driver == "raw_exec" and folder:
        own, shared = f"{folder}/{task.name}", folder
    else:
        return {}
    return {
        "NOMAD_ALLOC_DIR": f"{shared}/alloc",
        "NOMAD_TASK_DIR": f"{own}/local",
        "NOMAD_SECRETS_DIR": f"{own}/secrets",
    }


def _limits(allocation: PlacedAllocation, task: NomadTask, version: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    if resources := allocation.task_resources.get(task.name):
        yield "NOMAD_CPU_LIMIT", str(resources.cpu.shares or "")
        yield "NOMAD_MEMORY_LIMIT", str(resources.memory.memory_mb or "")
        yield "NOMAD_MEMORY_MAX_LIMIT", str(resources.memory.memory_max_mb or "")
        cores = enumerate(sorted(resources.cpu.reserved_cores))
        runs = [[core for _, core in run] for _, run in groupby(cores, lambda pair: pair[1] - pair[0])]
        none = " " if version >= (1, 7) else ""  # As a cpuset file is emptied.
        yield "NOMAD_CPU_CORES", ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) or none


def _addresses(allocation: PlacedAllocation, task: NomadTask, version: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    """The ports of tasks' own `network` blocks, and the address in a bridge or CNI network."""
    for owner, resources in allocation.task_resources.items():
        for network in resources.networks:
            for port in (*network.reserved_ports, *network.dynamic_ports):
                label = port.label if owner == task.name else f"{owner}_{port.label}"
                yield f"NOMAD_IP_{label}", network.ip
                yield f"NOMAD_PORT_{label}", str(port.value)
                yield f"NOMAD_ADDR_{label}", str(Address(network.ip, port.value))
                if owner == task.name:
                    yield f"NOMAD_HOST_PORT_{label}", str(port.value)
                if owner == task.name and version >= (1, 9):
                    yield f"NOMAD_IPv{6 if ':' in network.ip else 4}_{label}", network.ip
    if (status := allocation.network_status) and status.address and version >= (1, 8):
        for port in allocation.ports:
            yield f"NOMAD_ALLOC_INTERFACE_{port.label}", status.interface_name
            yield f"NOMAD_ALLOC_IP_{port.label}", status.address
            yield f"NOMAD_ALLOC_ADDR_{port.label}", str(Address(status.address, port.to or port.value))
