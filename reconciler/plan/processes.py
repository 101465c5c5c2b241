"""What the host's process table says of Nomad's client and its tasks. It says "gone" only of what it would show."""

from collections.abc import Collection, Mapping
from functools import cached_property

from reconciler.model.allocation import Allocation
from reconciler.model.entry import ALLOCATION_PREFIX, CLIENT_PREFIX, Entry
from reconciler.model.memory import Placed
from reconciler.model.observation import ConsulNode, Observation
from reconciler.model.processes import Shown, how_any_is_shown, how_shown, pid_of, start_of
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Unknown
from reconciler.plan.links import Link

_NOT_PLACED = Unknown(Fault.DENIED, "nothing shows that the allocation ran on this host")
_ELSEWHERE = Unknown(
    Fault.DENIED,
    "its Nomad client may be on another host, and only use this Consul agent",
    "give that host a Consul agent and a reconciler of its own",
)
_MAY_HIDE = Unknown(Fault.DENIED, "its tasks may run under a driver or runtime that shows no process on this host")


def tasks_behind(entry: Entry, tasks: Collection[str]) -> set[str]:
    """The tasks that may serve the entry. Nothing in its ID is escaped, so several names may fit."""
    rest = entry.id.removeprefix(f"{ALLOCATION_PREFIX}{entry.allocation}-")
    named = {task for task in tasks if rest.startswith(f"{task}-")}
    return named if named and not rest.startswith("group-") else set(tasks)


class ProcessEvidence:
    def __init__(self, observation: Observation, node: ConsulNode, link: Link | None) -> None:
        self._node = node
        self._observation, self._memory, self._link = observation, observation.memory, link
        self._read = observation.host.processes
        self.table = self._read.value if isinstance(self._read, Found) else None
        self._placed: dict[str, Placed | None] = {}

    def by_task(self, allocation: str) -> Mapping[str, frozenset[str]]:
        return self.table.tasks.get(allocation, {}) if self.table else {}

    def of(self, allocation: str) -> frozenset[str]:
        return frozenset[str]().union(*self.by_task(allocation).values())

    def none_runs(self, allocation: str) -> FoundOrUnknown[bool]:
        """Unknown if the table has none of its tasks, and might not show one."""
        if self.of(allocation):
            return Found(False)
        return self._doubt(allocation, self._how_all_are_shown(allocation)) or Found(True)

    def none_serves(self, entry: Entry) -> bool:
        """Whether the tasks behind this entry are surely gone, though others of its allocation may run."""
        allocation = entry.allocation or ""
        if (placed := self.placed(allocation)) is None:
            return False
        behind, running = tasks_behind(entry, placed.tasks), self.by_task(allocation).keys()
        if running & behind or running - placed.tasks.keys():
            return False
        return not self._doubt(allocation, {placed.tasks[task] for task in behind})

    def placed(self, allocation: str) -> Placed | None:
        """What Nomad says, or last said, of an allocation that it placed on this host."""
        if allocation not in self._placed:
            read, known = self._observation.nomad.allocation(allocation), self._memory.placed.get(allocation)
            self._placed[allocation] = self._as_read(read.value, known) if isinstance(read, Found) else known
        return self._placed[allocation]

    def _as_read(self, allocation: Allocation, known: Placed | None) -> Placed | None:
        node = self._observation.nomad.known_nodes.get(allocation.node_id)
        here = node.id in self._observation.this_host.nomad_nodes if node else self._only_here(allocation.id)
        if not (allocation.group and (here or known)):
            return known
        tasks = {}
        for task in allocation.group.tasks:
            before = known.tasks.get(task.name) if known else None
            seen = task.name in self.by_task(allocation.id) or before is Shown.AS_CONTAINER
            nodes = [node] if node else self._link.clients if self._link else ()
            shown = {how_shown(task, each, seen=seen) for each in nodes} or {before or Shown.NOT_SURELY}
            tasks[task.name] = max(shown, key=list(Shown).index)
        states = {task.state for task in allocation.task_states.values()}
        restarts_no_container = known is not None and known.started and Shown.AS_CONTAINER not in tasks.values()
        return Placed(tasks, started="running" in states or states == {"dead"} or restarts_no_container)

    def _only_here(self, allocation: str) -> bool:
        """For one whose Nomad node is not known: whether nothing points to a client on another host."""
        clients, reachable = self._link.clients if self._link else (), self._observation.host.reachable
        own = {client.http_addr for client in clients}
        entries = (e for e in self._node.entries if e.allocation == allocation or e.id.startswith(CLIENT_PREFIX))
        if any(e.address.port and e.host not in reachable and str(e.address) not in own for e in entries):
            return False
        return bool(clients) and {client.id for client in clients} <= self._observation.this_host.nomad_nodes

    def _how_all_are_shown(self, allocation: str) -> set[Shown] | Unknown:
        if placed := self.placed(allocation):
            return set(placed.tasks.values())
        read = self._observation.nomad.allocation(allocation)
        if isinstance(read, Unknown) or not (self._link and self._link.clients):
            return _NOT_PLACED
        if not (isinstance(read, Absent) and self._only_here(allocation)):
            return _ELSEWHERE
        return {shown for client in self._link.clients for shown in how_any_is_shown(client)}

    def _doubt(self, allocation: str, shown: set[Shown] | Unknown) -> Unknown | None:
        if isinstance(self._read, Unknown):
            return self._read
        if isinstance(shown, Unknown):
            return shown
        if not shown or Shown.NOT_SURELY in shown:
            return _MAY_HIDE
        if Shown.AS_CONTAINER in shown and not self._read.value.has_containers:
            return _MAY_HIDE
        table, fix = self._read.value, "end it if it is, or else clear the entry with `remove --force ID`"
        # One that is older than the allocation's tasks, when all of those were seen, is something else.
        since = min(map(start_of, self._memory.processes.get(allocation, ())), default=0)
        for kind, unnamed, why in (
            (Shown.BY_EXECUTOR, table.orphans, "whose executor was killed"),
            (Shown.UNLESS_MOVED, table.moved_orphans, "whose executor was killed"),
            (Shown.AS_CONTAINER, table.chrooted, "in a container that hides its mounts by chroot"),
        ):
            if kind in shown and (pids := [pid_of(name) for name in unnamed if start_of(name) >= since]):
                return Unknown(Fault.DENIED, f"process {min(pids)} may be one of its tasks, {why}", fix)
        return None

    def first_of_each_task(self, allocation: str) -> frozenset[str]:
        """Its other processes come and go."""
        return frozenset(min(sorted(names), key=start_of) for names in self.by_task(allocation).values())

    def all_seen(self, allocation: str) -> bool:
        """Whether the table shows every task that Nomad calls running."""
        read = self._observation.nomad.allocation(allocation)
        states = read.value.task_states if isinstance(read, Found) else {}
        running = {name for name, task in states.items() if task.state == "running"}
        return bool(running) and running <= self.by_task(allocation).keys()

    @cached_property
    def clients(self) -> frozenset[str]:
        """The processes that may be this host's Nomad client."""
        agents, commands = self.table.agents if self.table else {}, self._memory.client_commands
        return frozenset(name for name, agent in agents.items() if not commands or agent.command in commands)

    def client_commands(self, allocations: Collection[str]) -> frozenset[str]:
        """Tells a client that listens from the other agents here, such as a server. Empty if there are no others."""
        agents, known = list(self.table.agents.values()) if self.table else [], self._memory.client_commands
        clients = (
            [agent for agent in agents if not agent.allocations.isdisjoint(allocations)]
            or [agent for agent in agents if agent.command in known]
            or [agent for agent in agents if agent.runs_tasks]
        )
        return frozenset(agent.command for agent in clients) if known or len(agents) > 1 else frozenset()
