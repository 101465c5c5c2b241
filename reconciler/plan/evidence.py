"""What Nomad's servers, its clients and the host reported about one Consul node."""

from functools import cached_property

from reconciler.model.address import Dial
from reconciler.model.allocation import Allocation, AllocationState, NomadNode
from reconciler.model.entry import CLIENT_PREFIX, Entry, Layer
from reconciler.model.finding import Kind
from reconciler.model.jobs.desired import Desired
from reconciler.model.memory import Timers, timer_key
from reconciler.model.mode import Mode
from reconciler.model.observation import NOT_ASKED, ConsulNode, Difference, Observation
from reconciler.model.policy import Policy, Scope
from reconciler.model.read import Found, FoundOrUnknown, Read, Unknown
from reconciler.plan.host import HostEvidence
from reconciler.plan.links import find_links, own_servers
from reconciler.plan.processes import tasks_behind


class Pass:
    """What one pass read and was asked to do, and its evidence on each Consul node."""

    def __init__(self, observation: Observation, policy: Policy, mode: Mode = Mode()) -> None:
        self.observation, self.policy, self.mode = observation, policy, mode
        self.links = find_links(observation)
        self.timers = Timers(observation.memory.timers, observation.now, policy.grace)
        self.nodes = [Evidence(self, node) for node in observation.nodes]


class Evidence:
    def __init__(self, this: Pass, node: ConsulNode) -> None:
        self.observation, self.policy, self.timers = this.observation, this.policy, this.timers
        self.node, self.link, nomad = node, this.links.get(node.name), this.observation.nomad
        self.local = self.policy.scope is Scope.NODE
        self.host_stopping = self.local and this.mode.host_stopping
        self.linked = self.link is not None or self.policy.own_all_nodes
        self.ready_clients = {client.id: client for client in self.link.ready} if self.link else {}
        self.healthy_from_afar = not self.local and node.dead_since is None and not node.maintenance
        # A list that failed may hold an entry or a client that contradicts the rest.
        self.all_read = node.whole and isinstance(nomad.index, Found) and isinstance(nomad.nodes, Found)

    @cached_property
    def host(self) -> HostEvidence:
        return HostEvidence(self.observation, self.node, self.link, local=self.local)

    def given_up(self, allocation: str) -> bool:
        state = self.observation.nomad.state_of(allocation)
        lost_or_unknown = state is AllocationState.LOST or (state is AllocationState.NOT_FOUND and self.linked)
        return (lost_or_unknown and self.all_read) or allocation in self.on_purged_nodes

    @cached_property
    def on_purged_nodes(self) -> frozenset[str]:
        """A dead host's allocations whose Nomad node is gone. Nomad may leave one as `unknown`."""
        nomad = self.observation.nomad
        return frozenset(
            read.value.id
            for read in self._of_dead_host
            if isinstance(read, Found)
            and read.value.node_id not in nomad.known_nodes
            and (read.value.client_status == "unknown" or not read.value.meant_to_run)
            and nomad.state_of(read.value.id) is not AllocationState.FINISHED
        )

    @cached_property
    def _of_dead_host(self) -> list[Read[Allocation]]:
        dead = not self.local and self.node.dead_since is not None and self.all_read
        return list(map(self.observation.nomad.allocation, self.node.allocations)) if dead else []

    @cached_property
    def ours(self) -> bool:
        return self.linked or bool(own_servers(self.observation, self.node))

    def stopping(self, allocation: str) -> bool:
        nomad = self.observation.nomad
        told = isinstance(read := nomad.allocation(allocation), Found) and read.value.desired_status != "run"
        return told and nomad.state_of(allocation) is AllocationState.LIVE and self.all_read

    @cached_property
    def in_doubt(self) -> frozenset[str]:
        """The allocations whose verdict depends on whether their tasks run."""
        keys = {entry.allocation for entry in self.node.entries if entry.allocation}
        if not self.local:
            if self.node.dead_since is not None and not self.ready_clients:
                return frozenset(filter(self.given_up, keys))
            return frozenset(filter(self.clients_to_ask, keys & self.observation.nomad.uncertain))
        if self.host.no_client:
            return frozenset(keys)
        withdrawn = {entry.allocation for entry in self.node.entries if self.node.agent_lacks(entry.id)}
        stopping = filter(self.stopping, keys & withdrawn)
        return frozenset([*filter(self.given_up, keys), *filter(self.host.from_earlier_boot, keys), *stopping])

    def clients_to_ask(self, allocation: str) -> tuple[NomadNode, ...]:
        """The ready clients to ask. Empty if the allocation is placed on one: it will report the end itself."""
        read, clients = self.observation.nomad.allocation(allocation), tuple(self.ready_clients.values())
        # After a purge it has reported the end already. Cluster scope has no process table to confirm that with.
        reported = not self.local and isinstance(read, Found) and read.value.tasks_ended
        placed_here = isinstance(read, Found) and read.value.node_id in self.ready_clients and not reported
        return clients if self.given_up(allocation) and not placed_here and any(map(self.host.runs, clients)) else ()

    def client_has(self, allocation: str) -> FoundOrUnknown[bool] | None:
        """Whether a ready client here has the allocation. A client with a new node ID lacks the old ID's."""
        lost = self.observation.nomad.state_of(allocation) is AllocationState.LOST
        answers: list[FoundOrUnknown[bool]] = []
        for client in self.clients_to_ask(allocation):
            said = self.observation.clients.get(client.id, NOT_ASKED)
            unasked: FoundOrUnknown[bool] = Found(False) if lost else NOT_ASKED
            answers.append(said if isinstance(said, Unknown) else said.value.get(allocation, unasked))
        return next((answer for answer in answers if answer != Found(False)), Found(False)) if answers else None

    @cached_property
    def client_answers(self) -> bool:
        """Nomad has no ready client here, but the port of one accepts, and is not known to be another host's."""
        observation, node = self.observation, self.node
        if self.link is None:  # Only the client's entry gives its address.
            clients = (entry for entry in node.agent_entries if entry.id.startswith(CLIENT_PREFIX))
            return any(observation.host.dialled.get(entry.address) is Dial.ACCEPTED for entry in clients)
        return node.name in observation.answering and node.name not in observation.readdressed

    @cached_property
    def dead_in(self) -> float | None:
        """The grace that is left before the host counts as dead, or None if it is alive."""
        node = self.node
        if self.local or node.dead_since is None:
            return None
        # An unread allocation may be on a purged node. It counts, so that a failed read cannot close the breaker.
        if not (self.ours or self.on_purged_nodes or any(isinstance(read, Unknown) for read in self._of_dead_host)):
            return None
        if self.client_answers:
            return self.policy.grace  # It begins when the client falls silent.
        # With the index in the key, a host that flapped between two passes starts again.
        return self.timers.left(timer_key(Kind.SERVICE, node.name, "dead", str(node.dead_since)))

    @property
    def host_gone(self) -> bool:
        """Consul has it as dead, and no Nomad client answers there: else only its Consul agent may have died."""
        return self.dead_in is not None and not self.client_answers

    def running(self, allocation: str) -> Allocation | None:
        """The allocation, if its services should be registered. Nomad deregisters before `shutdown_delay`."""
        read = self.observation.nomad.allocation(allocation)
        if not isinstance(read, Found) or read.value.node_id not in self.ready_clients:
            return None
        return read.value if (read.value.desired_status, read.value.client_status) == ("run", "running") else None

    def task_ended(self, entry: Entry, allocation: str) -> bool:
        """Whether Nomad calls every task behind the entry dead. Only node scope has the job."""
        read = self.observation.nomad.allocation(allocation)
        if not (isinstance(read, Found) and read.value.group and self.all_read):
            return False
        dead = {name for name, task in read.value.task_states.items() if task.state == "dead"}
        return bool(dead) and tasks_behind(entry, [task.name for task in read.value.group.tasks]) <= dead

    def undeclared(self, entry_id: str, allocation: str) -> bool:
        if (job := self.desired.get(allocation)) is None or job.unresolved:
            return False
        # A name from before the node's meta changed is the service's own only until the new one is registered.
        return not any(entry_id in r.names or r.id not in self.on_agent for r in job.declaring(entry_id))

    @cached_property
    def on_agent(self) -> frozenset[str]:
        return frozenset(entry.id for entry in self.node.entries if Layer.AGENT in entry.layers)

    @cached_property
    def lasting(self) -> dict[str, Difference]:
        """The differences that are no change on its way, by the entry's or the check's ID."""
        unsettled = self.observation.unsettled
        return {key.id: key for key in self.observation.differences if key not in unsettled}

    @property
    def desired(self) -> dict[str, Desired]:
        """Node scope only: the cluster's allocation list has no jobs."""
        return self.observation.nomad.desired if self.local else {}
