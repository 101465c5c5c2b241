"""Which allocations have processes on this host. A user with no privilege can read all of this in /proc."""

import errno
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from reconciler.model.processes import NomadAgent, ProcessTable, pid_of, start_of
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

PROC = "/proc"
_ID = rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_ALLOCATION = re.compile(_ID)
# Each of these gives an allocation and a task, which may be empty.
_CGROUP = re.compile(rb"/(%s)\.([^/\n]*?)(?:\.scope)?(?:/|$)" % _ID, re.MULTILINE)
_MOUNT = re.compile(rb"(%s)(?:/([^/]+)/local$)?" % _ID)
_EXECUTOR_LOG = re.compile(rb"(%s)(?:/([^/]+)/executor\.out)?" % _ID)
_KERNEL_THREAD = 0x00200000
_ENDED = {errno.ENOENT, errno.ESRCH, errno.EINVAL}  # The process has just ended.
_LISTINGS = 3
_LONGEST_FILE = 32768  # The rest of a longer command line is not needed.
_YOUNG = 50  # Processes. A script that is about to become the Nomad client is among the newest.

_Tasks = set[tuple[bytes, bytes]]
# The first two arguments of each process that has nothing to do with Nomad, by its name and its program's. A process
# becomes a task or an agent only by starting another program.
Unrelated = dict[tuple[str, bytes], list[bytes]]

HIDEPID_FIX = "mount /proc with gid=GROUP beside hidepid=, and add the reconciler's user to that group"
HIDDEN = Unknown(
    Fault.DENIED,
    "other users' processes are hidden from the reconciler",
    f"drop any ProtectProc= from its unit, or else {HIDEPID_FIX}",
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
    group: int
    session: int
    argv: list[bytes]
    tasks: _Tasks  # As its cgroup or its mounts show.

    @property
    def executes(self) -> _Tasks:
        """The task of which it is Nomad's executor."""
        return set(_EXECUTOR_LOG.findall(b" ".join(self.argv[2:]))) if self.argv[1:2] == [b"executor"] else set()


def read_process_table(unrelated: Unrelated | None = None) -> FoundOrUnknown[ProcessTable]:
    """Fails with DENIED if only part of the host's table is visible, which lasts. Other failures may be temporary.

    Given the same `unrelated` again, it reads one file of most processes, in place of four.
    """
    try:
        scan = _Scan({} if unrelated is None else unrelated)
        if not scan.sees_the_kernel and hidden_from({os.getegid(), *os.getgroups()}):
            return HIDDEN
    except PermissionError:
        return HIDDEN
    except OSError as error:
        return _unreadable(error)
    processes = scan.processes.values()
    docker = any(_program(process.argv) == b"dockerd" for process in processes)
    nomad = docker or any(_is_agent(process.argv, b"nomad") or process.executes for process in processes)
    # A host may itself be a container, as under LXC. Its table then has both agents, or what Nomad left.
    if not (scan.sees_the_kernel or (nomad and any(_is_agent(process.argv, b"consul") for process in processes))):
        return IN_A_CONTAINER

    tasks: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    orphans = set()
    for process in processes:
        if process.executes:  # It outlives its task while the client is down.
            scan.traces.update(allocation for allocation, _ in process.executes)
        elif own := process.tasks | scan.executed_for(process):
            named = {allocation for allocation, task in own if task}
            for allocation, task in own:
                if task or allocation not in named:
                    tasks[allocation.decode()][task.decode(errors="replace")].add(process.name)
        elif scan.is_orphan(process):
            orphans.add(process.name)
    return Found(
        ProcessTable(
            tasks={key: {task: frozenset(names) for task, names in own.items()} for key, own in tasks.items()},
            traces=frozenset(map(bytes.decode, scan.traces)),
            orphans=frozenset(orphans),
            moved_orphans=frozenset(filter(_has_other_cgroups, orphans)),
            chrooted=frozenset(process.name for process in processes if scan.hides_its_container(process)),
            agents={process.name: scan.agent(process) for process in processes if _is_agent(process.argv, b"nomad")},
            settled=frozenset(sorted(scan.processes, key=lambda pid: start_of(scan.processes[pid].name))[:-_YOUNG]),
            has_containers=scan.sees_the_kernel or docker,
        )
    )


def has_ended(process: str) -> bool:
    """False also if that cannot be read."""
    try:
        _, fields = _status(str(pid_of(process)))
    except OSError as error:
        return error.errno in _ENDED
    return not fields or f"{pid_of(process)}:{fields[19].decode()}" != process


def nomad_commands(skipped: Collection[int]) -> FoundOrUnknown[frozenset[str]]:
    """The commands of the Nomad agents that run now, under any PID but these."""
    commands = set()
    try:
        for pid in (pid for pid in _pids() if int(pid) not in skipped):
            with _unless_ended():
                if _is_agent(argv := _argv(pid), b"nomad"):
                    commands.add(_digest(argv))
    except OSError as error:
        return _unreadable(error)
    return Found(frozenset(commands))


def hidden_from(groups: Collection[int]) -> bool:
    """Whether /proc is mounted so that a user of these groups sees only their own processes."""
    mounts = [line.split() for line in Path(PROC, "self/mountinfo").read_bytes().splitlines()]
    options = [b"", *(fields[-1] for fields in mounts if fields[4] == PROC.encode())][-1]
    found = re.search(rb"gid=(\d+)", options)
    exempt = int(found[1]) if found else 0
    hidepid = re.search(rb"hidepid=(?!0|off)(\w+)", options)
    return hidepid is not None and (exempt not in groups or hidepid[1] == b"ptraceable")


class _Scan:
    def __init__(self, unrelated: Unrelated) -> None:
        self._earlier, self._unrelated = dict(unrelated), unrelated
        unrelated.clear()
        self.processes: dict[int, _Process] = {}
        self.traces: set[bytes] = set()
        self.sees_the_kernel = False  # Its threads show only in the first PID namespace, which has every process.
        self._by_first_mount: dict[bytes, _Tasks | None] = {}
        self._chrooted: set[str] = set()
        listed: set[str] = set()
        # A process may start another and end before it is read, so the list is taken again.
        for _ in range(_LISTINGS):
            if not (new := _pids() - listed):
                break
            listed |= new
            for pid in new:
                with _unless_ended():
                    self._read(pid)

    def executed_for(self, process: _Process) -> _Tasks:
        """Returns the task of the nearest executor that is the process's ancestor, or leads its session."""
        for _ in self.processes:  # Bounded: PIDs that were used again during the scan could form a circle.
            leader, parent = self.processes.get(process.session), self.processes.get(process.parent)
            if leader and leader.executes:
                return leader.executes
            if parent is None:
                break
            process = parent
        return set()

    def is_orphan(self, process: _Process) -> bool:
        """A task leads a process group in its executor's session, and a group's leader cannot leave its session."""
        leaderless = process.session not in {0, process.group} and process.session not in self.processes
        return leaderless and not _program(process.argv).startswith(b"containerd-shim")

    def hides_its_container(self, process: _Process) -> bool:
        """A process shows only the mounts below its root. If a container's first one is chrooted, all of them are."""
        if process.name not in self._chrooted or process.tasks or process.parent not in self.processes:
            return False
        return _program(self.processes[process.parent].argv).startswith((b"containerd-shim", b"conmon"))

    def agent(self, process: _Process) -> NomadAgent:
        children = [child for child in self.processes.values() if child.parent == pid_of(process.name)]
        return NomadAgent(
            _digest(process.argv),
            frozenset(allocation.decode() for child in children for allocation, _ in child.executes),
            runs_tasks=any(child.argv[1:2] in ([b"executor"], [b"logmon"]) for child in children),
        )

    def _read(self, pid: str) -> None:
        program, fields = _status(pid)
        if not fields:
            return
        if int(fields[6]) & _KERNEL_THREAD:
            self.sees_the_kernel = True
            return
        name, (parent, group, session) = f"{pid}:{fields[19].decode()}", map(int, fields[1:4])
        earlier = self._earlier.get((name, program))
        tasks = set() if earlier else set(_CGROUP.findall(_content(pid, "cgroup")))
        process = self.processes[int(pid)] = _Process(name, parent, group, session, earlier or _argv(pid), tasks)
        if not earlier:
            if (mounted := self._mounted(pid)) is None:
                self._chrooted.add(name)
                return
            tasks |= mounted
        # This process is always read, so that the host's own mounts are.
        if not (tasks or process.executes or b"nomad" in program + _program(process.argv) or int(pid) == os.getpid()):
            self._unrelated[name, program] = process.argv[:2]

    def _mounted(self, pid: str) -> _Tasks | None:
        """The tasks whose folders it has mounted as its own, as at /alloc and /local. None if it is chrooted."""
        with open(f"{PROC}/{pid}/mountinfo", "rb", buffering=512) as mounts:  # noqa: PTH123
            # A mount's ID is its namespace's alone, and a host's thousand processes share a few long tables.
            first = mounts.readline()
            if first not in self._by_first_mount:
                own, lines = set(), first + mounts.read()
                for line in filter(_ALLOCATION.search, lines.splitlines()):
                    root, point = line.split()[3:5]
                    # Nomad's own mounts on the host show in every process, below the allocation's folder.
                    own |= {(allocation, task) for allocation, task in _MOUNT.findall(root) if allocation not in point}
                    self.traces.update(_ALLOCATION.findall(line))
                self._by_first_mount[first] = own if own or b" /proc " in lines else None
        return self._by_first_mount[first]


def _has_other_cgroups(process: str) -> bool:
    try:
        return _content(str(pid_of(process)), "cgroup") not in {_content("1", "cgroup"), _content("self", "cgroup")}
    except OSError as error:
        return error.errno not in _ENDED


def _pids() -> set[str]:
    return set(filter(str.isdigit, os.listdir(PROC)))  # noqa: PTH208


@contextmanager
def _unless_ended() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _ENDED:
            raise


def _unreadable(error: OSError) -> Unknown:
    return Unknown(Fault.LOCAL, f"this host's processes cannot be listed: {error.strerror}")


def _status(pid: str) -> tuple[bytes, list[bytes]]:
    """Its program's name, and the fields of `stat` after it: none if it has ended. A zombie with threads still runs."""
    start, _, rest = _content(pid, "stat").rpartition(b")")
    fields = rest.split()
    return start.partition(b"(")[2], [] if fields and fields[0] == b"Z" and fields[17] == b"1" else fields


def _argv(pid: str) -> list[bytes]:
    return _content(pid, "cmdline").split(b"\0")


def _program(argv: list[bytes]) -> bytes:
    return argv[0].rpartition(b"/")[2]


def _is_agent(argv: list[bytes], program: bytes) -> bool:
    return argv[1:2] == [b"agent"] and program in _program(argv)


def _digest(argv: list[bytes]) -> str:
    """Without the program's path, which an upgrade may change."""
    return hashlib.sha256(b"\0".join(argv[1:])).hexdigest()[:16]


def _content(pid: str, name: str) -> bytes:
    file = os.open(f"{PROC}/{pid}/{name}", os.O_RDONLY)  # A file object costs as much as the read.
    try:
        return os.read(file, _LONGEST_FILE)
    finally:
        os.close(file)
