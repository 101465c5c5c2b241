"""Everything that one pass read. Node scope is the case of one Consul node, with the host's own evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from reconciler.model.address import Address, Dial
from reconciler.model.agent_settings import AgentSettings
from reconciler.model.allocation import Allocation, AllocationState, NomadNode, state_of
from reconciler.model.entry import Entry, HealthCheck, Owner
from reconciler.model.finding import Reason
from reconciler.model.jobs.desired import Desired, desired_services
from reconciler.model.memory import Memory
from reconciler.model.mode import FleetCount
from reconciler.model.processes import ProcessTable
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Read, Unknown
from reconciler.model.registry import Registry

PAUSE_KEY = "consul-reconciler/paused"
NOT_ASKED = Unknown(Fault.UNREACHABLE, "Nomad was not asked")
NOT_WAITED_FOR = Unknown(Fault.UNREACHABLE, "this pass did not wait for Nomad")
NOT_SCANNED = Unknown(Fault.LOCAL, "this host's processes were not read")
SETTLE_TIME = 3.0  # Far longer than a change takes from Nomad's servers, through the agent, to the catalog.


@dataclass(frozen=True, slots=True)
class CheckLists:
    """A node's checks. The three are read in this order."""

    in_catalog: tuple[HealthCheck, ...]
    on_agent: FoundOrUnknown[frozenset[str]]
    services: Mapping[str, Read[None]]  # The agent's answers, by ID, for the services whose checks its list lacks.


class Difference(NamedTuple):
    """Nomad, the agent and the catalog disagree about an entry or a check. Every change looks like this at first."""

    id: str
    allocation: str | None
    reason: Reason
    detail: str = ""
    version: int = 0  # An index that tells one change from the next.


@dataclass(frozen=True)
class ConsulNode:
    name: str
    entries: tuple[Entry, ...] = ()
    whole: bool = True  # False when a list of its entries failed.
    # The agent's answers for IDs that its list lacks. ACLs filter lists, so only these answers prove absence.
    on_agent: Mapping[str, Read[None]] = field(default_factory=dict)
    dead_since: int | None = None  # The index at which `serfHealth` turned critical; 0 without check or member.
    failing: frozenset[str] | None = frozenset()  # Entries that a critical check hides; None if unread. Never evidence.
    address: str = ""
    maintenance: Mapping[str, str] = field(default_factory=dict)  # The operator's reason by entry ID; "" is the node.
    checks: CheckLists | None = None  # None if this pass did not compare them.
    check_indexes: Mapping[str, int] | None = None  # By entry ID, its checks' last change. Read only beside a mark.
    lost_by_servers: bool = False  # Node scope: `serfHealth` is critical, although the agent answers.

    @cached_property
    def agent_entries(self) -> list[Entry]:
        """The entries that Nomad's agents register for themselves."""
        return [entry for entry in self.entries if not entry.allocation and entry.owner is Owner.NOMAD_AGENT]

    @property
    def allocations(self) -> set[str]:
        return {entry.allocation for entry in self.entries if entry.allocation}

    def agent_lacks(self, entry_id: str) -> bool:
        return isinstance(self.on_agent.get(entry_id), Absent)

    def only_in_catalog(self, entry_id: str) -> bool:
        """Consul's servers put their own `consul` entry straight into the catalog, so that one does not count."""
        return self.agent_lacks(entry_id) and entry_id != "consul"


@dataclass(frozen=True, slots=True)
class Server:
    """A member of the Nomad servers' gossip."""

    gossip: Address
    rpc: Address
    alive: bool
    in_region: bool

    @property
    def addresses(self) -> set[str]:
        return {str(self.gossip), str(self.rpc)}

    @property
    def hosts(self) -> set[str]:
        return {self.gossip.host, self.rpc.host}


@dataclass(frozen=True)
class NomadView:
    index: FoundOrUnknown[int] = NOT_ASKED  # Of the allocations table: garbage collection cannot lower it.
    nodes: FoundOrUnknown[Mapping[str, NomadNode]] = NOT_ASKED
    allocations: Mapping[str, Read[Allocation]] = field(default_factory=dict)
    servers: FoundOrUnknown[tuple[Server, ...]] = NOT_ASKED

    @property
    def known_nodes(self) -> Mapping[str, NomadNode]:
        return self.nodes.value if isinstance(self.nodes, Found) else {}

    def is_up(self, node_id: str) -> bool:
        return node_id in self.known_nodes and self.known_nodes[node_id].status != "down"

    def allocation(self, allocation_id: str) -> Read[Allocation]:
        return self.allocations.get(allocation_id) or (self.index if isinstance(self.index, Unknown) else NOT_ASKED)

    def state_of(self, allocation_id: str) -> AllocationState:
        return self._states.get(allocation_id, AllocationState.UNKNOWN)

    @cached_property
    def uncertain(self) -> frozenset[str]:
        """The allocations that are neither live nor finished. Even a fleet has few."""
        certain = (AllocationState.LIVE, AllocationState.FINISHED)
        return frozenset([key for key, known in self._states.items() if known not in certain])

    @cached_property
    def desired(self) -> dict[str, Desired]:
        """The services that each allocation declares. It is the dearest part of a pass, so it is worked out once."""
        nodes = self.known_nodes
        return {
            key: desired_services(read.value, nodes[read.value.node_id])
            for key, read in self.allocations.items()
            if isinstance(read, Found) and read.value.node_id in nodes and not read.value.ended
        }

    @cached_property
    def _states(self) -> dict[str, AllocationState]:
        nodes = self.known_nodes
        return {allocation_id: state_of(read, nodes) for allocation_id, read in self.allocations.items()}


@dataclass(frozen=True, slots=True)
class HostView:
    """What was read from this host itself. Cluster scope fills in only `dialled`."""

    ports: FoundOrUnknown[frozenset[int]] = Unknown(Fault.LOCAL, "this host's sockets were not read")
    addresses: frozenset[str] = frozenset()  # The entries' addresses that are this host's own.
    dialled: Mapping[Address, Dial] = field(default_factory=dict)
    processes: FoundOrUnknown[ProcessTable] = NOT_SCANNED
    bridged: frozenset[str] = frozenset()  # The entries' addresses that are on this host's bridges.

    @property
    def reachable(self) -> frozenset[str]:
        return self.addresses | self.bridged


@dataclass(frozen=True, slots=True)
class ThisHost:
    """Which of Consul's and Nomad's nodes this host is. Decided once, and handed to whatever acts on the host."""

    # The name of the Consul node whose agent runs here.
    consul_node: FoundOrUnknown[str] = Unknown(Fault.LOCAL, "this host's Consul agent was not looked for")
    nomad_nodes: frozenset[str] = frozenset()  # The IDs of the Nomad nodes whose clients run, or ran, here.

    @property
    def clash(self) -> Unknown | None:
        """Set if another agent has this one's node name, so that the node's entries may be another host's."""
        read = self.consul_node
        return read if isinstance(read, Unknown) and read.fault is Fault.CLASH else None


@dataclass(frozen=True, slots=True)
class DeclaredService:
    name: str
    running: FoundOrUnknown[bool]  # Whether its task, or any task of its group, runs.
    change: str = ""  # How the agent's registration differs from the job file, if it does.


@dataclass(frozen=True, slots=True)
class Declared:
    services: Mapping[str, DeclaredService]  # By entry ID, sidecars included.
    whole: bool  # The folder and all its files were read, so what they lack is undeclared.
    errors: tuple[str, ...] = ()  # Errors in job files, each with file, line and fix.
    foreign: frozenset[str] = frozenset()  # The entries that this folder did not register.


@dataclass(frozen=True, slots=True)
class IdentityToken:
    accessor: str
    service: str
    cluster: str
    allocation: str


@dataclass(frozen=True, slots=True)
class LoginToken:
    """A workload's token from an auth method. It names a Nomad node, and no allocation."""

    accessor: str
    service: str  # Or the task.
    node_id: str


@dataclass(frozen=True, slots=True)
class WorkloadTokens:
    identities: tuple[IdentityToken, ...] = ()
    own_cluster: str = ""  # This Nomad's cluster ID, or "" if it is not known.
    all_entries_seen: bool = False
    logins: tuple[LoginToken, ...] = ()


@dataclass(frozen=True, slots=True)
class Members:
    """Consul's gossip, by node name."""

    living: frozenset[str]
    servers: frozenset[str]  # Living or not.


@dataclass(frozen=True)
class Observation:
    now: float
    datacenter: str
    nodes: tuple[ConsulNode, ...]
    memory: Memory  # Already narrowed to this boot.
    pause: Read[str] = Absent()  # The key's text is the operator's note.
    nomad: NomadView = NomadView()
    host: HostView = HostView()
    declared: Declared | None = None
    # By Nomad node, whether its client has each allocation that it was asked about.
    clients: Mapping[str, FoundOrUnknown[Mapping[str, FoundOrUnknown[bool]]]] = field(default_factory=dict)
    members: FoundOrUnknown[frozenset[str]] = Unknown(Fault.LOCAL, "Consul's members were not read")  # Living only.
    clock: float = 0.0  # Unix time at `now`. For a brake only.
    tokens: WorkloadTokens | None = None  # None if they were not listed.
    others: FleetCount | None = None  # The rest of the fleet, if the pass was given only some nodes.
    hosts: int = 0  # How many Consul's gossip has.
    # Read only when a node may be pruned. Unknown also if a node could hold services that the pass cannot see.
    for_pruning: FoundOrUnknown[Members] = Unknown(Fault.LOCAL, "Consul's members were not read")
    # The Consul nodes with no ready client where a client's port accepts, and those where it is another cluster's.
    answering: frozenset[str] = frozenset()
    other_clusters: frozenset[str] = frozenset()
    readdressed: frozenset[str] = frozenset()  # Those of `answering` whose address has passed to another host.
    registry: Registry | None = None  # None if Nomad's own registry was not read.
    differences: Mapping[Difference, float] = field(default_factory=dict)  # Since when each has been seen.
    this_host: ThisHost = ThisHost()  # Node scope only.
    # By Consul node, the seconds until its clients are asked what this pass has left unasked.
    ask_clients_in: Mapping[str, float] = field(default_factory=dict)
    agent: AgentSettings = field(default_factory=AgentSettings)  # Never evidence.

    @property
    def without_nomad(self) -> bool:
        """A daemon's pass after a death on this host. It only removes; the next one reports and remembers."""
        return self.nomad.index is NOT_WAITED_FOR

    @property
    def unsettled(self) -> dict[Difference, float]:
        """The differences that may yet be a change on its way, and the seconds until each counts."""
        return {key: left for key, since in self.differences.items() if (left := since + SETTLE_TIME - self.now) > 0}
