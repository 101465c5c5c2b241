"""Which allocations have processes on this host. A user with no privilege can read all of this in /proc."""

import errno
import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from reconciler.model.observation import ProcessTable
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

PROC = "/proc"
_ID = rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_ALLOCATION, _TASK_CGROUP = re.compile(_ID), re.compile(rb"/(%s)\." % _ID)
_KERNEL_THREAD = 0x00200000
_ENDED = {errno.ENOENT, errno.ESRCH, errno.EINVAL}  # The process has just ended.

HIDEPID_FIX = "mount /proc with gid=GROUP beside hidepid=, and add the reconciler's user to that group"
HIDDEN = Unknown(
    Fault.DENIED,
    "other users' processes are hidden from the reconciler",
    f"if its unit has ProtectProc=, run `install-units` again; else {HIDEPID_FIX}",
)
IN_A_CONTAINER = Unknown(
    Fault.DENIED,
    "the host's processes are not visible from here",
    "run node scope on the host itself, or give its container the host's process namespace (--pid=host)",
)


@dataclass(frozen=True, slots=True)
class _Process:
    name: str  # The PID and the start time, which together are never used twice in a boot.
    parent: int
    argv: list[bytes]
    allocations: set[bytes]  # As its cgroup or its mounts show.

    def is_agent(self, program: bytes) -> bool:
        return self.argv[1:2] == [b"agent"] and program in self.argv[0].rpartition(b"/")[2]

    @property
    def executes(self) -> set[bytes]:
        """The allocation of which it is Nomad's executor."""
        return set(_ALLOCATION.findall(b" ".join(self.argv[2:]))) if self.argv[1:2] == [b"executor"] else set()


def read_process_table() -> FoundOrUnknown[ProcessTable]:
    """Fails with DENIED if only part of the host's table is visible, which lasts. Other failures may be temporary."""
    try:
        scan = _Scan()
        if not scan.sees_the_kernel and hidden_from({os.getegid(), *os.getgroups()}):
            return HIDDEN
    except PermissionError:
        return HIDDEN
    except OSError as error:
        return Unknown(Fault.LOCAL, f"this host's processes cannot be listed: {error.strerror}")
    processes = scan.processes.values()
    docker = any(process.argv[0].rpartition(b"/")[2] == b"dockerd" for process in processes)
    nomad = docker or any(process.is_agent(b"nomad") or process.executes for process in processes)
    # A host may itself be a container, as under LXC. Its table then has both agents, or what Nomad left.
    if not (scan.sees_the_kernel or (nomad and any(process.is_agent(b"consul") for process in processes))):
        return IN_A_CONTAINER

    tasks: defaultdict[str, set[str]] = defaultdict(set)
    for process in processes:
        # An executor outlives its task while the client is down.
        scan.traces |= process.executes
        for allocation in () if process.executes else process.allocations | scan.executed_for(process):
            tasks[allocation.decode()].add(process.name)
    return Found(
        ProcessTable(
            tasks={allocation: frozenset(names) for allocation, names in tasks.items()},
            traces=frozenset(map(bytes.decode, scan.traces)),
            all=frozenset(process.name for process in processes),
            has_containers=scan.sees_the_kernel or docker,
        )
    )


def hidden_from(groups: Collection[int]) -> bool:
    """Whether /proc is mounted so that a user of these groups sees only their own processes."""
    mounts = [line.split() for line in Path(PROC, "self/mountinfo").read_bytes().splitlines()]
    options = [b"", *(fields[-1] for fields in mounts if fields[4] == PROC.encode())][-1]
    exempt = int(found[1]) if (found := re.search(rb"gid=(\d+)", options)) else 0
    hidepid = re.search(rb"hidepid=(?!0|off)(\w+)", options)
    return hidepid is not None and (exempt not in groups or hidepid[1] == b"ptraceable")


class _Scan:
    def __init__(self) -> None:
        self.processes: dict[int, _Process] = {}
        self.traces: set[bytes] = set()
        self.sees_the_kernel = False  # Its threads show only in the first PID namespace, which has every process.
        self._by_first_mount: dict[bytes, set[bytes]] = {}
        for pid in filter(str.isdigit, os.listdir(PROC)):  # noqa: PTH208
            try:
                self._read(pid)
            except OSError as error:
                if error.errno not in _ENDED:
                    raise

    def executed_for(self, process: _Process) -> set[bytes]:
        """Returns the allocation of the process's nearest ancestor that is an executor."""
        for _ in self.processes:  # Bounded: PIDs that were used again during the scan could form a circle.
            if (parent := self.processes.get(process.parent)) is None:
                break
            if parent.executes:
                return parent.executes
            process = parent
        return set()

    def _read(self, pid: str) -> None:
        fields = _content(pid, "stat").rpartition(b")")[2].split()
        if not fields or (fields[0] == b"Z" and fields[17] == b"1"):  # A zombie with threads still runs.
            return
        if int(fields[6]) & _KERNEL_THREAD:
            self.sees_the_kernel = True
            return
        allocations = set(_TASK_CGROUP.findall(_content(pid, "cgroup")))
        argv = _content(pid, "cmdline").split(b"\0")
        self.processes[int(pid)] = _Process(f"{pid}:{fields[19].decode()}", int(fields[1]), argv, allocations)
        allocations |= self._mounted(pid)

    def _mounted(self, pid: str) -> set[bytes]:
        """The allocations whose folders it has mounted as its own, as at /alloc and /local."""
        with open(f"{PROC}/{pid}/mountinfo", "rb", buffering=512) as mounts:  # noqa: PTH123
            # A mount's ID is its namespace's alone, and a host's thousand processes share a few long tables.
            first = mounts.readline()
            if first not in self._by_first_mount:
                own = set()
                for line in filter(_ALLOCATION.search, (first + mounts.read()).splitlines()):
                    root, point = line.split()[3:5]
                    # Nomad's own mounts on the host show in every process, below the allocation's folder.
                    own |= {allocation for allocation in _ALLOCATION.findall(root) if allocation not in point}
                    self.traces.update(_ALLOCATION.findall(line))
                self._by_first_mount[first] = own
        return self._by_first_mount[first]


def _content(pid: str, name: str) -> bytes:
    with open(f"{PROC}/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123  A Path costs as much as the read.
        return file.read()
