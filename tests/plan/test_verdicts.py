"""What each proof removes, and each missing fact or brake that stops it."""

from dataclasses import replace

import pytest

from reconciler.model.address import Address, Dial
from reconciler.model.entry import Layer
from reconciler.model.finding import Outcome
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.model.policy import Patterns, Policy
from reconciler.model.processes import NomadAgent
from reconciler.model.read import Absent, Found
from reconciler.plan.memory import remember_removals
from tests.plan.world import (
    CLIENT,
    CLIENT_DOWN,
    CLIENT_PROCESS,
    CLUSTER,
    DENIED,
    DOWN,
    EXECUTOR_ONLY,
    FINISHED,
    GHOST,
    HIDDEN,
    IP,
    LATER,
    LOST,
    NOT_FOUND,
    NOW,
    RUNS,
    SCAN_FAILED,
    SERVING,
    World,
    allocation,
    allocation_id,
    client,
    entry,
    entry_id,
    port,
    table,
)

HERE = Address(IP, port())
ON_A_BRIDGE = Address("172.26.64.2", port())
LOOPBACK = Address("127.0.0.1", 4646)
STRANGER = entry("_nomad-client-x", "nomad-client", Address(IP, 5656))
OWN_CLIENT = entry("_nomad-client-y", "nomad-client", CLIENT)

FORGOTTEN = World(NOT_FOUND)
REBOOTED = World().rebooted()
QUIET = World(LOST, CLIENT_DOWN)  # Its client runs, and is cut off.
# It was seen to run. Then its client and its task died, and Nomad's servers cannot be asked.
DIED = World(processes=RUNS).then(read=DOWN, clients=DOWN, index=DOWN, ports=set(), processes=EXECUTOR_ONLY)
SERVER = {"3:1": NomadAgent("server")}
BESIDE_A_SERVER = World(
    processes=table(["7:1"], agents=SERVER | {"2:1": NomadAgent("client", frozenset({allocation_id()}))})
).then(ports=set())
AT_STARTUP = REBOOTED.but(mode=Mode(before_nomad=True), processes=HIDDEN)
DEAD = World(LOST, CLIENT_DOWN, dead_since=7, policy=CLUSTER)
CLUSTER_VIEW = World(NOT_FOUND, policy=CLUSTER)
GHOST_FROM_AFAR = CLUSTER_VIEW.after_a_mark()
BRIDGED = FORGOTTEN.but(at=ON_A_BRIDGE, bridged=frozenset({ON_A_BRIDGE.host}), dials={ON_A_BRIDGE: Dial.FAILED})
GIVEN_AWAY = {"ports": SERVING, "other_reads": {allocation_id(2): allocation(number=2, on_port=port())}}
# Its client may be starting: it neither accepts nor refuses.
STARTING = REBOOTED.but(
    read=allocation(Driver="docker"), clients=(client(),), index=Found(100), dials={CLIENT: Dial.FAILED}
)
RENAMED = FORGOTTEN.but(clients=(client(consul="old"),), others=(OWN_CLIENT,))


def cut_off(**spec):
    """Its client is cut off, and the daemon has never seen its task."""
    return World(allocation("lost", desired="stop", **spec), CLIENT_DOWN, processes=EXECUTOR_ONLY)


def port_has_just_closed():
    return CLUSTER_VIEW.but(dials={HERE: Dial.ACCEPTED}).then(NOW - 200, dials={}).after_a_mark(NOW - 60).then(NOW - 60)


AT_ONCE = {
    "the host is stopping": (World(mode=Mode(host_stopping=True)), "remove host_stopping"),
    "complete": (World(FINISHED), "remove allocation_finished"),
    "failed, all tasks dead": (World(allocation("failed", "dead")), "remove allocation_finished"),
    "failed, a task runs": (World(allocation("failed", "running")), "keep allocation_live"),
    "told to stop, still stopping": (World(allocation(desired="stop")), "keep allocation_live"),
    "pending between two restarts": (World(allocation("pending", "dead")), "keep allocation_live"),
    "unknown on a disconnected node": (World(allocation("unknown"), (client("disconnected"),)), "keep allocation_live"),
    "told to stop on a dead node": (World(allocation("unknown", desired="stop"), CLIENT_DOWN), "hold unconfirmed"),
    "rebooted": (REBOOTED, "remove host_rebooted"),
    "rebooted, but it serves": (REBOOTED.but(ports={port()}), "hold nomad_unavailable"),
    "rebooted, but a task runs": (REBOOTED.but(processes=RUNS), "hold nomad_unavailable"),
    "rebooted, with the processes hidden": (REBOOTED.but(processes=HIDDEN), "hold nomad_unavailable"),
    "the same in the startup hook": (AT_STARTUP, "remove host_rebooted"),
    "in the startup hook, it serves": (AT_STARTUP.but(ports={port()}), "hold nomad_unavailable"),
    "in the startup hook, the client is up": (AT_STARTUP.but(ports={CLIENT.port}), "hold nomad_unavailable"),
    "in the startup hook, nothing can look": (AT_STARTUP.but(at=Address(IP, 0)), "hold nomad_unavailable"),
    "the startup hook runs again in the same boot": (
        World(LOST, CLIENT_DOWN).but(memory=DIED.memory, ports=set(), processes=HIDDEN, mode=AT_STARTUP.mode),
        "hold unconfirmed",
    ),
    "rebooted, but the client's process is up": (
        REBOOTED.but(processes=table(agents=CLIENT_PROCESS)),
        "hold nomad_unavailable",
    ),
    "died": (DIED, "remove task_dead"),
    "died, as Nomad's servers tell a first pass": (World(ports=set()), "remove task_dead"),
    "died, and nothing is remembered": (DIED.but(memory=Memory(boot="now")), "hold nomad_unavailable"),
    "died, but its port accepts": (DIED.but(dials={HERE: Dial.ACCEPTED}), "hold nomad_unavailable"),
    "died, but a client is starting": (DIED.but(processes=table(agents=CLIENT_PROCESS)), "hold nomad_unavailable"),
    "died, but a client listens": (DIED.but(ports={CLIENT.port}), "hold nomad_unavailable"),
    "died, with the processes hidden": (DIED.but(processes=HIDDEN), "hold nomad_unavailable"),
    "died, beside an older orphan": (DIED.but(processes=table(orphans={"9:0"})), "remove task_dead"),
    "died, or is that newer orphan": (DIED.but(processes=table(orphans={"9:2"})), "hold nomad_unavailable"),
    "died, and a server runs on": (BESIDE_A_SERVER.but(processes=table(agents=SERVER)), "remove task_dead"),
    "died beside a server, and the client is back": (
        BESIDE_A_SERVER.but(processes=table(agents=SERVER | {"9:9": NomadAgent("client")})),
        "keep allocation_live",
    ),
    "a process of it runs, of no known task": (DIED.but(processes=table(["7:1"], task="")), "hold nomad_unavailable"),
    "its client is on another machine": (World(ports=set(), elsewhere=("n1",)), "keep allocation_live"),
    "its task has ended, and only the catalog has it": (World(allocation(task="dead"), **GHOST), "remove task_stopped"),
    "its task has ended, and the agent holds it": (World(allocation(task="dead")), "keep allocation_live"),
    "a ghost whose task runs": (World(LOST, CLIENT_DOWN, processes=RUNS, **GHOST), "hold still_serving"),
    "forgotten, on a node that offers Kata": (FORGOTTEN.but(clients=(client(kata=True),)), "hold unconfirmed"),
    "forgotten by the servers alone, after it has run": (
        World().then(read=NOT_FOUND, client_has=Found(True)),
        "hold unconfirmed",
    ),
    "forgotten, and the orphan is in a cgroup of its own": (
        FORGOTTEN.but(processes=table(orphans={"7:1"}, moved_orphans={"7:1"}), clients=(client(cgroups=True),)),
        "hold unconfirmed",
    ),
    "forgotten, and a container hides its mounts": (
        FORGOTTEN.but(processes=table(chrooted={"7:1"})),
        "hold unconfirmed",
    ),
    "forgotten, and a purged worker's client has an entry here": (
        FORGOTTEN.but(others=(OWN_CLIENT, entry("_nomad-client-w", "nomad-client", Address("10.0.0.2", 4646)))),
        "hold unconfirmed",
    ),
    "forgotten, at another host's address": (FORGOTTEN.but(at=Address("10.0.0.2", 80)), "hold unconfirmed"),
    "died, and its client could not name Docker's runtimes": (
        World(
            allocation(Driver="docker"),
            (client().model_copy(update={"attributes": {}}),),
            others=(OWN_CLIENT,),
            ports=set(),
        ),
        "keep allocation_live",
    ),
    "died in its restart delay": (World().then(read=allocation("pending", "pending"), ports=set()), "remove task_dead"),
    "died beside a server that was down for a pass": (
        BESIDE_A_SERVER.but(ports={CLIENT.port}, processes=table(["7:1"], agents=CLIENT_PROCESS)).then(
            ports=set(), processes=table(agents=SERVER)
        ),
        "remove task_dead",
    ),
    "forgotten, on another machine": (FORGOTTEN.but(elsewhere=("n1",)), "hold unconfirmed"),
    "rebooted, but the scan failed": (REBOOTED.but(processes=SCAN_FAILED), "hold nomad_unavailable"),
    "rebooted, but the client is up": (REBOOTED.but(ports={CLIENT.port}), "hold nomad_unavailable"),
    "rebooted, but a client is up elsewhere": (
        REBOOTED.but(ports={5656}, others=(STRANGER,)),
        "hold nomad_unavailable",
    ),
    "rebooted, but the client only timed out": (REBOOTED.but(dials={CLIENT: Dial.FAILED}), "hold nomad_unavailable"),
    "rebooted, and the client's address is gone": (
        REBOOTED.but(memory=replace(REBOOTED.memory, client_address="10.9.9.9:4646")),
        "remove host_rebooted",
    ),
    "rebooted, and the client has come and gone": (
        REBOOTED.but(ports={CLIENT.port}).then(ports=set()),
        "remove task_dead",
    ),
    "rebooted, but never recorded": (World(layers=()).rebooted().but(layers=World.layers), "hold nomad_unavailable"),
    "rebooted, in a container": (REBOOTED.but(ports=DOWN), "hold nomad_unavailable"),
    "no boot ID to be had": (AT_STARTUP.but(memory=REBOOTED.memory.in_boot("")), "hold nomad_unavailable"),
    "Nomad restarts in the same boot": (World().then(read=DOWN, ports=set(), processes=RUNS), "hold nomad_unavailable"),
    "hidden": (World(DENIED), "hold allocation_hidden"),
    "undeclared and only in the catalog": (World(allocation(service="api"), **GHOST), "remove service_undeclared"),
    "undeclared, and the agent holds it": (World(allocation(service="api")), "keep allocation_live"),
    "undeclared, and the agent did not say": (
        World(allocation(service="api"), layers=(Layer.CATALOG,), on_agent=DOWN),
        "keep allocation_live",
    ),
    "its name cannot be resolved": (World(allocation(service="${FROM_VAULT}"), **GHOST), "keep allocation_live"),
    "declared and only in the catalog": (World(**GHOST), "keep allocation_live"),
    "unlinked": (FORGOTTEN.but(clients=(client(consul="other"),), **GHOST), "hold node_unlinked"),
    "the name is in another datacenter": (FORGOTTEN.but(clients=(client(datacenter="dc2"),)), "hold node_unlinked"),
    "the name is a coincidence": (FORGOTTEN.but(others=(STRANGER,)), "hold node_unlinked"),
    "linked by address alone": (
        FORGOTTEN.but(clients=(client(consul=None),), others=(OWN_CLIENT,)),
        "remove allocation_forgotten",
    ),
    "the address has passed to another host": (
        FORGOTTEN.but(clients=(client(consul="other"),), others=(OWN_CLIENT,)),
        "hold node_unlinked",
    ),
    "linked as remembered": (World().then(read=NOT_FOUND, clients=(), **GHOST), "remove catalog_ghost"),
    "own_all_nodes": (FORGOTTEN.but(clients=(), policy=Policy(own_all_nodes=True), **GHOST), "remove catalog_ghost"),
    "marked, and its port has just closed": (port_has_just_closed(), "hold unconfirmed"),
    "another cluster's": (CLUSTER_VIEW.but(clients=()), "keep other_cluster"),
    "a lost ghost": (World(LOST, CLIENT_DOWN, **GHOST), "remove catalog_ghost"),
    "a lost ghost, but a list failed": (World(LOST, CLIENT_DOWN, whole=False, **GHOST), "hold unconfirmed"),
    "a lost ghost that is undeclared, but a list failed": (
        World(allocation("lost", desired="stop", service="api"), CLIENT_DOWN, whole=False, **GHOST),
        "hold unconfirmed",
    ),
    "a lost ghost, but no node list": (World(LOST, DOWN, **GHOST), "hold nomad_unavailable"),
    "forgotten": (FORGOTTEN, "remove allocation_forgotten"),
    "forgotten, with a socket": (FORGOTTEN.but(ports=SERVING), "hold still_serving"),
    "forgotten, behind NAT": (FORGOTTEN.but(dials={HERE: Dial.ACCEPTED}), "hold still_serving"),
    "forgotten, and the dial timed out": (FORGOTTEN.but(dials={HERE: Dial.FAILED}), "hold unconfirmed"),
    "forgotten, in a container": (FORGOTTEN.but(ports=DOWN), "hold unconfirmed"),
    "forgotten, but the client runs it": (FORGOTTEN.but(client_has=Found(True)), "hold still_serving"),
    "forgotten, but the client did not say": (FORGOTTEN.but(client_has=DOWN), "hold unconfirmed"),
    "forgotten, but the client is down": (FORGOTTEN.but(clients=CLIENT_DOWN), "hold unconfirmed"),
    "forgotten, but the ready client is not up": (FORGOTTEN.but(ports=set()), "hold unconfirmed"),
    "forgotten, and its other port serves": (
        FORGOTTEN.but(ports={CLIENT.port, 9}, others=(entry(f"_nomad-task-{allocation_id()}-x", at=Address(IP, 9)),)),
        "hold still_serving",
    ),
    "forgotten, and its port has passed on": (
        FORGOTTEN.but(ports=SERVING, other_reads={allocation_id(2): allocation(number=2, on_port=port())}),
        "remove allocation_forgotten",
    ),
    "forgotten, but a task runs": (FORGOTTEN.but(processes=RUNS), "hold still_serving"),
    "forgotten, but a process has outlived its executor": (
        FORGOTTEN.but(processes=table(orphans={"7:1"})),
        "hold unconfirmed",
    ),
    "the same where every task has a cgroup": (
        FORGOTTEN.but(processes=table(orphans={"7:1"}), clients=(client(cgroups=True),)),
        "remove allocation_forgotten",
    ),
    "its port has passed on, but a task runs": (FORGOTTEN.but(processes=RUNS, **GIVEN_AWAY), "hold still_serving"),
    "its port has passed on, with the processes hidden": (
        FORGOTTEN.but(processes=HIDDEN, **GIVEN_AWAY),
        "hold unconfirmed",
    ),
    "it answers on a bridge": (BRIDGED.but(dials={ON_A_BRIDGE: Dial.ACCEPTED}), "hold still_serving"),
    "its bridge address refuses, and another program has the port": (
        BRIDGED.but(dials={ON_A_BRIDGE: Dial.REFUSED}, ports=SERVING),
        "remove allocation_forgotten",
    ),
    "the Consul agent was renamed": (RENAMED.but(members=Found({"host"})), "remove allocation_forgotten"),
    "not renamed: the old name lives": (RENAMED.but(members=Found({"host", "old"})), "hold node_unlinked"),
    "not renamed: the client is down": (
        RENAMED.but(members=Found({"host"}), clients=(client("down", consul="old"),), **GHOST),
        "hold node_unlinked",
    ),
    "linked as remembered of another region": (
        World(NOT_FOUND, (), memory=replace(World().plan().memory, region="eu").in_region("us"), **GHOST),
        "hold node_unlinked",
    ),
    "linked as remembered of this region": (
        World(NOT_FOUND, (), memory=replace(World().plan().memory, region="eu").in_region("eu"), **GHOST),
        "remove catalog_ghost",
    ),
    "the index of another region was higher": (
        FORGOTTEN.but(memory=Memory(region="eu", highest_index=101).in_region("us")),
        "remove allocation_forgotten",
    ),
    "lost on an earlier node, but the new client is silent": (
        World(LOST, (client("down"), client(key="n2")), client_answers=False),
        "hold unconfirmed",
    ),
    "lost on an earlier node, but a task runs": (
        World(LOST, (client("down"), client(key="n2")), processes=RUNS),
        "hold still_serving",
    ),
    "lost on the node that is ready again": (World(LOST), "hold unconfirmed"),
    "lost on an earlier node": (World(LOST, (client("down"), client(key="n2"))), "remove allocation_forgotten"),
    "the index went back": (FORGOTTEN.but(memory=Memory(highest_index=101)), "hold breaker"),
    "it went back, for a ghost": (
        World(NOT_FOUND, layers=(Layer.CATALOG,), on_agent=Absent(), memory=Memory(highest_index=101)),
        "hold breaker",
    ),
    "it went back during the pass": (World(Absent(50), memory=Memory(highest_index=100)), "hold breaker"),
    "it went back, with proof": (World(FINISHED, memory=Memory(highest_index=101)), "remove allocation_finished"),
    "it went back, with --force": (
        FORGOTTEN.but(memory=Memory(highest_index=101), mode=Mode(force=True)),
        "remove allocation_forgotten",
    ),
    "paused": (World(FINISHED, pause=Found("")), "hold paused"),
    "paused, at boot": (REBOOTED.but(pause=Found("")), "hold paused"),
    "the pause key cannot be read": (World(FINISHED, pause=DOWN), "hold paused"),
    "it cannot be read at boot": (REBOOTED.but(pause=DOWN), "remove host_rebooted"),
    "the token may not read it": (World(FINISHED, pause=DENIED), "remove allocation_finished"),
    "excluded": (World(FINISHED, policy=Policy(exclude=Patterns(services=("w*",)))), "keep excluded"),
    "its node is excluded": (World(FINISHED, policy=Policy(exclude=Patterns(nodes=("host",)))), "keep excluded"),
    "not included": (World(FINISHED, policy=Policy(include=Patterns(nodes=("canary-*",)))), "keep excluded"),
    "missing": (World(layers=(), on_agent=Absent()), "missing not_registered"),
    "hidden is not missing": (World(layers=(), on_agent=DENIED), None),
    "in its shutdown_delay is not missing": (World(allocation(desired="stop"), layers=(), on_agent=Absent()), None),
    "a restarting task's is not missing": (World(allocation(task="pending"), layers=(), on_agent=Absent()), None),
}

AFTER_GRACE = {
    "quiet": (QUIET, "remove allocation_quiet"),
    "a ghost that is told to stop": (World(allocation(desired="stop"), **GHOST), "remove allocation_quiet"),
    "dead": (DEAD, "remove host_dead"),
    "only its Consul agent is dead": (DEAD.but(read=allocation(), clients=(client(),)), "keep allocation_live"),
    "only cut off from Nomad": (DEAD.but(dead_since=None), "hold unconfirmed"),
    "another cluster's dead host": (DEAD.but(read=NOT_FOUND, clients=()), "keep other_cluster"),
    "forgotten, in cluster scope": (GHOST_FROM_AFAR, "remove allocation_forgotten"),
    "forgotten, and its agent is silent": (CLUSTER_VIEW, "hold unconfirmed"),
    "dead, but its port answers": (DEAD.but(dials={HERE: Dial.ACCEPTED}), "hold still_serving"),
    "dead, and its port answers for another": (
        DEAD.but(dials={HERE: Dial.ACCEPTED}, others=(entry(entry_id(2)),), other_reads=GIVEN_AWAY["other_reads"]),
        "remove host_dead",
    ),
    "forgotten, whatever its check says": (GHOST_FROM_AFAR.but(failing={entry_id()}), "remove allocation_forgotten"),
    "forgotten, and its checks were not read": (GHOST_FROM_AFAR.but(failing=None), "remove allocation_forgotten"),
    "in cluster scope, the client has it": (
        CLUSTER_VIEW.but(client_has=Found(True), failing={entry_id()}),
        "hold still_serving",
    ),
    "in cluster scope, the client is silent": (CLUSTER_VIEW.but(client_answers=False), "hold unconfirmed"),
    "in cluster scope, its port answers": (CLUSTER_VIEW.but(dials={HERE: Dial.ACCEPTED}), "hold still_serving"),
    "in cluster scope, its port answers for another": (
        CLUSTER_VIEW.but(
            dials={HERE: Dial.ACCEPTED}, others=(entry(entry_id(2)),), other_reads=GIVEN_AWAY["other_reads"]
        ).after_a_mark(),
        "remove allocation_forgotten",
    ),
    "in cluster scope, loopback is not that host's": (
        CLUSTER_VIEW.but(clients=(client(address=LOOPBACK),)),
        "hold unconfirmed",
    ),
    "the whole cluster is on loopback": (
        CLUSTER_VIEW.but(clients=(client(address=LOOPBACK),), node_address=LOOPBACK.host).after_a_mark(),
        "remove allocation_forgotten",
    ),
    "the client that lacks it is a clone's": (
        FORGOTTEN.but(clients=(client(address=Address("10.0.0.2", 4646)),), others=(OWN_CLIENT,)),
        "hold node_unlinked",
    ),
    "a clone's client is ready, and this host's is down": (
        CLUSTER_VIEW.but(
            clients=(client("down"), client(key="n2", address=Address("10.0.0.2", 4646))), others=(OWN_CLIENT,)
        ),
        "hold unconfirmed",
    ),
    "a clone's client is ready, and this host's hangs": (
        FORGOTTEN.but(
            clients=(client("down"), client(key="n2", address=Address("10.0.0.2", 4646))),
            others=(OWN_CLIENT,),
            elsewhere=("n2",),
        ),
        "hold unconfirmed",
    ),
    "dead, but its port could not be tried": (DEAD.but(dials={HERE: Dial.UNTRIED}), "hold unconfirmed"),
    "dead, but its allocation is hidden": (DEAD.but(read=DENIED), "hold allocation_hidden"),
    "it ran, and its client still has it": (
        World().then(read=NOT_FOUND, client_has=Found(True)),
        "remove allocation_quiet",
    ),
    "no task yet after a reboot": (STARTING, "keep allocation_live"),
    "no task yet after a reboot, nor an entry on the agent": (STARTING.but(**GHOST), "keep allocation_live"),
    "no task after a reboot, and told to stop": (
        STARTING.but(read=allocation(desired="stop", Driver="docker")),
        "keep allocation_live",
    ),
    "dead, with no serfHealth": (DEAD.but(dead_since=0), "remove host_dead"),
    "forgotten, with its executor left": (FORGOTTEN.but(processes=EXECUTOR_ONLY), "remove allocation_forgotten"),
    "forgotten, with the processes hidden": (FORGOTTEN.but(processes=HIDDEN), "hold unconfirmed"),
    "forgotten, with the processes hidden and no port here": (
        FORGOTTEN.but(processes=HIDDEN, at=Address("10.9.9.9", 80)),
        "hold unconfirmed",
    ),
    "forgotten, but the scan failed": (FORGOTTEN.but(processes=SCAN_FAILED), "hold unconfirmed"),
    "its bridge address is silent": (BRIDGED, "remove allocation_forgotten"),
    "its bridge address is silent, with the processes hidden": (BRIDGED.but(processes=HIDDEN), "hold unconfirmed"),
    "quiet, with the processes hidden": (QUIET.but(processes=HIDDEN), "hold unconfirmed"),
    "quiet, but the scan failed": (QUIET.but(processes=SCAN_FAILED), "hold unconfirmed"),
    "its socket is closed, but a task runs": (QUIET.but(processes=RUNS), "hold still_serving"),
    "a container has died": (cut_off(Driver="docker"), "remove allocation_quiet"),
    "an exec task has died": (cut_off(Driver="exec"), "remove allocation_quiet"),
    "a container runs": (cut_off(Driver="docker").but(processes=RUNS), "hold still_serving"),
    "containers are hidden": (cut_off(Driver="docker").but(processes=HIDDEN), "hold unconfirmed"),
    "its runtime hides it": (cut_off(Driver="docker", Config={"runtime": "kata"}), "hold unconfirmed"),
    "the engine runs elsewhere": (
        cut_off(Driver="docker").but(processes=table(has_containers=False)),
        "hold unconfirmed",
    ),
    "a raw_exec task could be hiding": (cut_off().but(processes=table(orphans={"7:1"})), "hold unconfirmed"),
    "it has left its node's cgroups": (
        cut_off(Config={"cgroup_v2_override": "own.slice"}).but(
            processes=table(orphans={"7:1"}), clients=(client("down", cgroups=True),)
        ),
        "hold unconfirmed",
    ),
    "Kata may be Docker's default": (
        cut_off(Driver="docker").but(clients=(client("down", kata=True),)),
        "hold unconfirmed",
    ),
    "a driver that is not known": (cut_off(Driver="virt"), "hold unconfirmed"),
    "a container may be starting for a client that has died": (
        World(allocation("pending", "pending", Driver="docker"), ports=set()),
        "remove task_dead",
    ),
    "a raw_exec task that was seen has died": (
        cut_off().but(processes=RUNS).then(processes=EXECUTOR_ONLY),
        "remove allocation_quiet",
    ),
    "only the helper of a hidden runtime was seen": (
        cut_off(Driver="docker", Config={"runtime": "kata"}).but(processes=RUNS).then(processes=table()),
        "hold unconfirmed",
    ),
}


@pytest.mark.parametrize(("world", "expected"), AT_ONCE.values(), ids=AT_ONCE)
def test_a_direct_proof_removes_at_once(world, expected):
    assert world.verdict() == expected


@pytest.mark.parametrize(("world", "expected"), AFTER_GRACE.values(), ids=AFTER_GRACE)
def test_indirect_evidence_must_last_the_whole_grace_period(world, expected):
    assert not world.verdict().startswith("remove")
    assert not world.then().verdict(LATER - 1).startswith("remove")
    assert world.then().verdict(LATER) == expected


@pytest.mark.parametrize(
    ("world", "between"),
    [
        (AFTER_GRACE["a container may be starting for a client that has died"][0], {"ports": {CLIENT.port}}),
        (QUIET, {"ports": SERVING}),
        (QUIET, {"read": DOWN}),
        (QUIET, {"processes": RUNS}),
        (QUIET, {"processes": SCAN_FAILED}),
        (GHOST_FROM_AFAR, {"client_answers": False}),
        (GHOST_FROM_AFAR, {"dials": {HERE: Dial.ACCEPTED}}),
        (DEAD, {"dead_since": None}),
        (DEAD, {"dials": {HERE: Dial.ACCEPTED}}),
    ],
)
def test_grace_starts_again_when_its_evidence_is_broken(world, between):
    broken = world.then(**between).then(NOW + 60)
    assert world.but(memory=broken.memory).verdict(LATER) == "hold unconfirmed"


def test_a_host_that_flapped_between_two_passes_starts_its_grace_again():
    assert DEAD.then(dead_since=9).verdict(LATER) == "hold unconfirmed"


def test_force_resets_the_breaker():
    forced = FORGOTTEN.but(memory=Memory(highest_index=101), mode=Mode(force=True))
    assert forced.then(mode=Mode()).verdict() == "remove allocation_forgotten"


def test_a_sidecar_is_excluded_with_its_parent():
    proxy = {"kind": "connect-proxy", "proxy": {"DestinationServiceName": "web"}}
    sidecar = entry(f"_nomad-task-{allocation_id()}-x-sidecar-proxy", "web-sidecar-proxy", **proxy)
    world = World(FINISHED, others=(sidecar,), policy=Policy(exclude=Patterns(services=("web",))))
    assert {finding.reason for finding in world.plan().findings} == {"excluded"}


@pytest.mark.parametrize("key", ["web", "_nomad-task-5kzlvyuxl4zuuzyczvqbqm3xgsvwfqzq", "_nomad-client-x"])
def test_a_stopping_host_leaves_what_no_allocation_owns(key):
    world = World(layers=(), others=(entry(key),), mode=Mode(host_stopping=True))
    assert [finding.verdict for finding in world.plan().findings] == ["keep"]


def _removed(world, times):
    for _ in range(times):
        planned = world.plan()
        done = [finding.ended(Outcome.REMOVED) for finding in planned.findings]
        world = world.but(memory=remember_removals(planned.memory, done, world.mode, NOW))
    return world


def test_an_entry_is_left_alone_after_three_returns_in_ten_minutes_of_one_boot():
    assert _removed(World(FINISHED), 2).finding().outcome is None
    thrice = _removed(World(FINISHED), 3)
    assert thrice.finding().outcome is Outcome.RETURNED
    assert thrice.finding(NOW + 600).outcome is None
    assert thrice.but(memory=thrice.memory.in_boot("next")).finding().outcome is None
    assert thrice.but(read=allocation()).then(read=FINISHED).finding().outcome is None


@pytest.mark.parametrize(("uptime", "outcome"), [(59, None), (61, Outcome.RETURNED)])
def test_removals_within_a_minute_of_the_clients_start_do_not_count_as_returns(uptime, outcome):
    thrice = _removed(World(FINISHED, (client(status_updated_at=int(NOW) - uptime),)), 3)
    assert thrice.finding().outcome is thrice.finding(NOW + 300).outcome is outcome
