"""Which tasks really serve, read from the process table: the product looks at sockets and at Nomad, never at this."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from reconciler.sandbox import processes


@dataclass(frozen=True)
class Task:
    pid: int
    job: str


def living_tasks(sandbox):
    """By allocation ID. Each allocation has one task, which holds its socket for as long as it lives."""
    tasks = {}
    for pid in processes.marked(sandbox.folder):
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
            variables = dict(line.partition("=")[::2] for line in lines)
            if "NOMAD_ALLOC_ID" in variables:
                tasks[variables["NOMAD_ALLOC_ID"]] = Task(pid, variables["NOMAD_JOB_NAME"])
    return tasks


def allocation_of(entry):
    return entry.removeprefix("_nomad-task-")[:36] if entry.startswith("_nomad-task-") else None


def declared_entries(allocation):
    """The IDs that Nomad gives the services of a whole allocation."""
    (group,) = allocation["Job"]["TaskGroups"]
    owners = {f"group-{group['Name']}": group} | {task["Name"]: task for task in group["Tasks"]}
    return {
        f"_nomad-task-{allocation['ID']}-{name}-{service['Name']}-{service['PortLabel']}"
        for name, owner in owners.items()
        for service in owner["Services"]
    }


def is_wanted(allocation):
    """Nomad means it to run."""
    active = ("pending", "running", "unknown")
    return bool(allocation) and allocation["DesiredStatus"] == "run" and allocation["ClientStatus"] in active


def has_ended(allocation):
    states = {task["State"] for task in ((allocation or {}).get("TaskStates") or {}).values()}
    return bool(allocation) and allocation["ClientStatus"] in ("complete", "failed") and states <= {"dead"}
