"""For each row of each kind's proofs: an observation that it removes, and for each fact one that lacks only that."""

from dataclasses import dataclass, field, replace

from msgspec import structs

from reconciler.model.address import Address, Dial
from reconciler.model.allocation import NomadNode
from reconciler.model.entry import Layer
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.model.observation import (
    CheckLists,
    ConsulNode,
    Declared,
    DeclaredService,
    IdentityToken,
    LoginToken,
    Members,
    NomadView,
    Observation,
    WorkloadTokens,
)
from reconciler.model.policy import Policy, Scope
from reconciler.model.read import Absent, Found
from reconciler.model.registry import Registry
from reconciler.plan.kinds.agent_entries import AgentEntry
from reconciler.plan.kinds.checks import CatalogCheck, as_difference
from reconciler.plan.kinds.declared_entries import DeclaredEntry
from reconciler.plan.kinds.nodes import DeadNode
from reconciler.plan.kinds.nomad_records import NomadRecord
from reconciler.plan.kinds.tokens import AllocationToken, NodeToken
from reconciler.plan.planner import plan
from tests.plan import test_registry as records
from tests.plan.test_check_proof import NOMADS
from tests.plan.world import (
    CLIENT,
    DOWN,
    FINISHED,
    IP,
    LOST,
    NOW,
    World,
    allocation,
    allocation_id,
    client,
    entry,
    entry_id,
)

FLEET = Policy(Scope.CLUSTER, revoke_tokens=True, sweep_nomad_registry=True, prune_nodes=Policy().grace)


@dataclass(frozen=True)
class Case:
    stale: Observation
    short_of: dict = field(default_factory=dict)  # By the fact's name.
    policy: Policy = FLEET

    def goes(self, kind, earlier, last):
        """`earlier`, if any, is what a pass saw one grace period before the last."""
        mode = Mode(host_stopping=last is STOPPING_HOST)
        timers = plan(earlier, self.policy).memory.timers if earlier else {}
        last = replace(last, now=last.now + self.policy.grace, memory=replace(last.memory, timers=timers))
        return any(f.verdict == "remove" and f.kind is kind for f in plan(last, self.policy, mode).findings)


def agent(*entries, **world):
    return World(layers=(), others=entries, **{"policy": FLEET} | world).observation()


MOVED = Address(IP, 5656)
OLD = entry("_nomad-client-old", "nomad-client", CLIENT, (Layer.CATALOG,), create_index=10)
NEW = entry("_nomad-client-new", "nomad-client", MOVED, (Layer.CATALOG,), create_index=20)
DEAD = {"clients": (client("down"),), "dead_since": 7}
AGENTS = [
    Case(
        agent(OLD, NEW, clients=(client(address=MOVED),)),
        {
            "MOVED": agent(OLD, NEW),
            "OLD_ADDRESS_UNUSED": agent(OLD, NEW, clients=(client(address=MOVED),), dials={CLIENT: Dial.ACCEPTED}),
        },
    ),
    Case(
        agent(OLD, **DEAD),
        {
            "DOWN_IN_NOMAD": agent(OLD, dead_since=7),
            "NO_ANSWER": agent(OLD, **DEAD, dials={CLIENT: Dial.ACCEPTED}),
            "HOST_GONE": agent(OLD, clients=(client("down"),)),
        },
    ),
]


def declared(services, *, serving=False, whole=True, foreign=(), errors=(), more=()):
    web = entry("_reconciler-web", at=Address(IP, 80))
    seen = agent(web, *more, policy=Policy(), ports={80} if serving else set())
    services = {key: DeclaredService("web", Found(running)) for key, running in services.items()}
    return replace(seen, declared=Declared(services, whole, errors, frozenset(foreign)))


WEB, RENAMED = "_reconciler-web", {"serving": True, "more": (entry("_reconciler-new", at=Address(IP, 80)),)}
STOPPING_HOST = declared({WEB: True})
DECLARED = [
    Case(STOPPING_HOST, {"HOST_STOPPING": declared({WEB: True})}, Policy()),
    Case(
        declared({WEB: False}),
        {"TASK_STOPPED": declared({WEB: True}), "NOT_SERVING": declared({WEB: False}, serving=True)},
        Policy(),
    ),
    Case(
        declared({}),
        {
            "UNDECLARED": declared({}, foreign=[WEB]),
            "FOLDER_SETTLED": declared({}, whole=False),
            "PORTS_CLOSED": declared({}, serving=True),
        },
        Policy(),
    ),
    Case(
        declared({"_reconciler-new": True}, **RENAMED),
        {
            "UNDECLARED": declared({"_reconciler-new": True}, **RENAMED, foreign=[WEB]),
            "FOLDER_SETTLED": declared({"_reconciler-new": True}, **RENAMED, whole=False),
            "HAS_SUCCESSOR": declared({}, serving=True),
        },
        Policy(),
    ),
    Case(
        declared({}, serving=True),
        {
            "UNDECLARED": declared({}, serving=True, foreign=[WEB]),
            "FOLDER_SETTLED": declared({}, serving=True, whole=False),
        },
        Policy(),
    ),
]


def check(catalogs_copy, since=0):
    seen = World().observation()
    lists = CheckLists((catalogs_copy,), Found(frozenset()), {entry_id(): Found(None)})
    nodes = (replace(seen.nodes[0], checks=lists),)
    return replace(seen, nodes=nodes, differences={as_difference(catalogs_copy): since})


SOMEONES = structs.replace(NOMADS, check_id="mine")
CHECKS = [Case(check(NOMADS), {"AGENT_LACKS": check(NOMADS, since=2 * NOW), "NOMADS": check(SOMEONES)}, Policy())]


def fleet(status="down", *, entries=(), living=(), servers=(), read=LOST, named="host", **fields):
    """One host that Consul has as dead."""
    nomad = NomadView(Found(1), Found({"n1": client(status, consul=named)}), {allocation_id(): read})
    memory = Memory(links={"host": frozenset({str(CLIENT)})}, token_nodes={"n1": "host"})
    node, members = ConsulNode("host", entries, dead_since=7), Members(frozenset(living), frozenset(servers))
    seen = Observation(NOW, "dc1", (node,), memory, nomad=nomad, clock=NOW, members=Found(members.living))
    return replace(seen, for_pruning=Found(members), **fields)


ANSWERS = {"answering": frozenset({"host"})}
NODES = [
    Case(
        fleet(),
        {
            "DOWN_IN_NOMAD": fleet("disconnected"),
            "NO_CLIENT_ANSWERS": fleet(**ANSWERS),
            "NO_SERVICES": fleet(entries=(entry("billing"),)),
            "NO_LIVING_MEMBER": fleet(living=["host"]),
            "NO_SERVER": fleet(servers=["host"]),
        },
    )
]


def identity(cluster="own", **changes):
    return fleet(tokens=WorkloadTokens((IdentityToken("t", "web", cluster, allocation_id()),), "own", True), **changes)


def login(**changes):
    return fleet(tokens=WorkloadTokens((), "", True, (LoginToken("t", "web", "n1"),)), **changes)


LISTED = {"entries": (entry(entry_id()),)}
IDENTITIES = [
    Case(identity(read=FINISHED), {"OWN_CLUSTER": identity("other", read=FINISHED), "FINISHED": identity(read=DOWN)}),
    Case(
        identity(),
        {
            "OWN_CLUSTER": identity("other"),
            "GIVEN_UP": identity(read=allocation("unknown")),
            "NO_ENTRIES": identity(**LISTED),
            "CANNOT_RUN_UNSEEN": identity(living=["host"]),
        },
    ),
]
LOGINS = [
    Case(
        login(),
        {"NODE_GONE": login(status="ready", named=""), "HOST_DEAD": login(**ANSWERS), "NO_ENTRIES": login(**LISTED)},
    )
]


def record(read, node="ready", *, port=Dial.REFUSED, client_port=Dial.ACCEPTED, client_has=True):
    nodes = Found({"n": NomadNode(id="n", name="n", status=node, http_addr=str(records.CLIENT))})
    ports = {records.PORT: port, records.CLIENT: client_port}
    return records.observation(Registry((records.record(),), {"a": read}, nodes, ports, {"a": Found(client_has)}))


PURGED, SERVES, NO_CLIENT = Absent(100), {"port": Dial.ACCEPTED}, {"client_port": Dial.REFUSED}
STOPPING = records.allocation("running", desired="stop")
RECORDS = [
    Case(record(records.allocation("complete", "dead", "stop")), {"FINISHED": record(records.allocation("running"))}),
    Case(
        record(PURGED, client_has=False),
        {
            "GIVEN_UP": record(DOWN, client_has=False),
            "CLIENT_LACKS": record(PURGED),
            "NO_SIGN_OF_LIFE": record(PURGED, client_has=False, **SERVES),
        },
    ),
    Case(
        record(PURGED, "down", **NO_CLIENT),
        {
            "GIVEN_UP": record(DOWN, "down", **NO_CLIENT),
            "HOST_GONE": record(PURGED, "down"),
            "NO_SIGN_OF_LIFE": record(PURGED, "down", **NO_CLIENT, **SERVES),
        },
    ),
    Case(record(STOPPING), {"STOPPING": record(STOPPING, **NO_CLIENT), "NO_SIGN_OF_LIFE": record(STOPPING, **SERVES)}),
]

CASES = {
    AgentEntry: AGENTS,
    DeclaredEntry: DECLARED,
    CatalogCheck: CHECKS,
    DeadNode: NODES,
    AllocationToken: IDENTITIES,
    NodeToken: LOGINS,
    NomadRecord: RECORDS,
}
