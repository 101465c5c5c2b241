"""The planner's promises, over seeded random observations of several hosts."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.core.address import Address
from reconciler.core.entry import Layer
from reconciler.core.memory import Memory
from reconciler.core.observation import ConsulNode, Dial, HostView, NomadView, Observation, ProcessTable
from reconciler.core.planner import plan
from reconciler.core.policy import Policy, Scope
from reconciler.core.read import Absent, Found
from reconciler.core.verdicts.proofs import TIMED
from tests.core.world import (
    BOTH,
    DENIED,
    DOWN,
    HIDDEN,
    IP,
    NOW,
    SCAN_FAILED,
    allocation,
    allocation_id,
    client,
    entry,
    entry_id,
    port,
)

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
# Hypothesis seeds a plain generator: drawing each of some hundred choices itself would be 50 times slower.
generators = st.randoms(use_true_random=True)
OBSERVATIONS = 10


def _some(rng, items, share=0.5):
    return frozenset(item for item in items if rng.random() < share)


def _host(rng, name, number, local):
    """A Consul node with its Nomad clients and allocations."""
    address = Address(IP, 4646 + number)
    statuses = ["ready", "ready", "down", "disconnected"]
    clients = [
        client(rng.choice(statuses), f"{name}-{n}", rng.choice([name, name, None, "other"]), address)
        for n in range(rng.randint(0, 2))
    ]
    entries, reads, on_agent = [], {}, {}
    if rng.random() < 0.5:
        advertised = rng.choice([address, address, Address(IP, 1)])
        entries.append(entry("_nomad-client-a", "nomad-client", advertised, node=name))
    for n in range(number * 10, number * 10 + rng.randint(0, 3)):
        layers = rng.choice([BOTH, BOTH, (Layer.AGENT,), (Layer.CATALOG,)]) if local else (Layer.CATALOG,)
        entries.append(entry(entry_id(n), at=Address(IP, port(n)), layers=layers, node=name, create_index=n))
        if local and Layer.AGENT not in layers:
            on_agent[entry_id(n)] = Absent()
        found = allocation(
            rng.choice(["pending", "running", "unknown", "complete", "failed", "lost", "a new status"]),
            rng.choice(["pending", "running", "dead"]),
            rng.choice(["run", "stop", "evict"]),
            number=n,
            node=f"{name}-{rng.randint(0, 1)}",
            service=rng.choice(["web", "web", "api", "${UNKNOWN}"]),
            on_port=port(rng.choice([n, number * 10])),
            Driver=rng.choice(["raw_exec", "docker"]),
        )
        reads[allocation_id(n)] = rng.choice([found, found, Absent(100)])
    dead_since = None if local else rng.choice([None, 7])
    failing = _some(rng, [entry.id for entry in entries], 0.3)
    return ConsulNode(name, tuple(entries), True, on_agent, dead_since, failing, IP), clients, reads


def _observation(rng):
    local = rng.random() < 0.6
    hosts = [_host(rng, f"host{n}", n, local) for n in range(1 if local else rng.randint(1, 6))]
    nodes = tuple(node for node, _, _ in hosts)
    reads = {key: read for _, _, of_host in hosts for key, read in of_host.items()}
    addresses = sorted({Address(IP, 4646), *(e.address for node in nodes for e in node.entries)})
    timers = [f"dead/{node.name}/7" for node in nodes]
    timers += [
        f"{fact}/{n.name}/{e.allocation}" for n in nodes for e in n.entries for fact in sorted(f.name for f in TIMED)
    ]
    memory = Memory(
        boot="now",
        timers=dict.fromkeys(_some(rng, timers, 0.8), 0.0),
        had_sockets=_some(rng, reads),
        processes={key: frozenset({key}) for key in sorted(_some(rng, reads, 0.3))},
        client_boot=rng.choice(["", "now", "earlier"]),
        client_address=f"{IP}:4646",
        recorded=_some(rng, reads),
        links={n.name: frozenset({f"{IP}:{4646 + i}"}) for i, n in enumerate(nodes) if rng.random() < 0.5},
        highest_index=rng.choice([0, 100, 100, 101]),
    )
    running = {key: frozenset({key}) for key in sorted(_some(rng, reads, 0.2))}
    table = ProcessTable(running, _some(rng, reads, 0.3), _some(rng, reads, 0.1).union(running))
    host = HostView(
        Found(_some(rng, [address.port for address in addresses], 0.4)),
        frozenset({IP}),
        {address: rng.choice([Dial.REFUSED] * 4 + [Dial.ACCEPTED]) for address in addresses},
        rng.choice([Found(table), Found(table), HIDDEN]),
    )
    nomad = NomadView(Found(100), Found({c.id: c for _, clients, _ in hosts for c in clients}), reads)
    has = {key: Found(rng.random() < 0.2) for key, read in reads.items() if isinstance(read, Absent)}
    said = dict.fromkeys(nomad.known_nodes, Found(has))
    pause = rng.choice([Absent()] * 5 + [Found(None)])
    policy = Policy(
        scope=Scope.NODE if local else Scope.CLUSTER,
        own_all_nodes=rng.random() < 0.2,
        force=rng.random() < 0.1,
        breaker_nodes=rng.choice([1, 3]),
    )
    return Observation(
        NOW, "dc1", nodes, memory, pause, nomad, host if local else HostView(dialled=host.dialled), clients=said
    ), policy


def _with_one_failure(seen):
    """The same observation, once for each read in it, with that read failed."""
    nomad, host = seen.nomad, seen.host
    yield "pause", replace(seen, pause=DOWN)
    yield "index", replace(seen, nomad=replace(nomad, index=DOWN))
    yield "nodes", replace(seen, nomad=replace(nomad, nodes=DOWN))
    yield "Nomad", replace(seen, nomad=NomadView(DOWN, DOWN))
    yield "ports", replace(seen, host=replace(host, ports=DOWN))
    for key, read in nomad.allocations.items():
        for failure in (DOWN, DENIED) if isinstance(read, Found) else (DOWN,):  # Only what exists can be hidden.
            yield key, replace(seen, nomad=replace(nomad, allocations={**nomad.allocations, key: failure}))
    yield "processes", replace(seen, host=replace(host, processes=SCAN_FAILED))
    for node, said in seen.clients.items():
        for failed in (DOWN, *(Found({**said.value, key: DOWN}) for key in said.value)):
            yield "client", replace(seen, clients={**seen.clients, node: failed})
    for address, dial in host.dialled.items():
        # A dead container's address is silent too, so silence holds only where ports are all that this host shows.
        if dial is Dial.REFUSED or host.processes is HIDDEN:
            yield "dial", replace(seen, host=replace(host, dialled={**host.dialled, address: Dial.FAILED}))
    for at, node in enumerate(seen.nodes):
        failed = [replace(node, on_agent={**node.on_agent, key: DOWN}) for key in node.on_agent]
        failed.append(replace(node, failing=None))
        for layer in Layer:
            left = tuple(entry for entry in node.entries if entry.layers != (layer,))
            failed.append(replace(node, entries=left, whole=False))
        for other in failed:
            yield "Consul", replace(seen, nodes=(*seen.nodes[:at], other, *seen.nodes[at + 1 :]))


def _removals(seen, policy):
    return {(f.node, f.id): f for f in plan(seen, policy).findings if f.verdict == "remove"}


def _is_live(allocation, clients):
    """Written from the manual's table, not from the planner's code."""
    ended = allocation.client_status in ("complete", "failed")
    if allocation.client_status == "lost" or (ended and allocation.task_states["server"].state == "dead"):
        return False
    cut_off = allocation.node_id in clients and clients[allocation.node_id].status != "ready"
    return not (cut_off and (ended or allocation.desired_status != "run"))


@seeded
@given(generators)
def test_no_observation_removes_a_live_allocations_declared_service(rng):
    for _ in range(OBSERVATIONS):
        seen, policy = _observation(rng)
        for finding in _removals(seen, policy).values():
            read = seen.nomad.allocations.get(finding.allocation)
            if not isinstance(read, Found) or not _is_live(read.value, seen.nomad.known_nodes):
                continue
            if finding.reason == "host_rebooted":  # Nomad has not yet heard of the reboot.
                assert seen.memory.client_boot == "earlier"
                assert seen.host.ports.value.isdisjoint({4646})
            elif finding.reason == "allocation_quiet":  # Nomad may never hear that it has stopped.
                assert read.value.desired_status != "run"
                assert Layer.AGENT not in finding.entry.layers
                watched = finding.allocation in {*seen.memory.had_sockets, *seen.memory.processes}
                assert watched or read.value.group.tasks[0].driver == "docker"
            else:
                assert read.value.group.tasks[0].services[0].name == "api"
                assert Layer.AGENT not in finding.entry.layers


@seeded
@given(generators)
def test_replacing_any_read_by_a_failure_never_adds_a_removal(rng):
    _fail_each_read(*_observation(rng))


@pytest.mark.full
@seeded
@given(generators)
def test_no_failed_read_adds_a_removal_in_more_observations(rng):
    for _ in range(OBSERVATIONS // 2):
        _fail_each_read(*_observation(rng))


def _fail_each_read(seen, policy):
    before = _removals(seen, policy)
    for read, failed in _with_one_failure(seen):
        added = [finding for key, finding in _removals(failed, policy).items() if key not in before]
        # The one exception: a reboot's entries go although the pause key cannot be read.
        assert all(read == "pause" and finding.reason == "host_rebooted" for finding in added), (read, added)


@seeded
@given(generators)
def test_no_checks_status_changes_a_removal(rng):
    seen, policy = _observation(rng)
    for failing in (None, frozenset(), {e.id for node in seen.nodes for e in node.entries}):
        changed = replace(seen, nodes=tuple(replace(node, failing=failing) for node in seen.nodes))
        assert _removals(changed, policy).keys() == _removals(seen, policy).keys()


def test_the_observations_reach_every_reason_that_removes():
    rng = random.Random(1)
    reasons = {str(f.reason) for _ in range(1000) for f in _removals(*_observation(rng)).values()}
    assert reasons == {
        "allocation_finished",
        "host_rebooted",
        "service_undeclared",
        "catalog_ghost",
        "allocation_forgotten",
        "allocation_quiet",
        "host_dead",
    }
