"""The planner's promises, over seeded random observations of several hosts."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.model.address import Dial
from reconciler.model.entry import Layer
from reconciler.model.observation import NomadView
from reconciler.model.read import Found
from reconciler.plan.planner import plan
from tests.plan.random_observations import observation
from tests.plan.world import (
    DENIED,
    DOWN,
    HIDDEN,
    SCAN_FAILED,
)

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
# Hypothesis seeds a plain generator: drawing each of some hundred choices itself would be 50 times slower.
generators = st.randoms(use_true_random=True)
OBSERVATIONS = 10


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


def _removals(seen, how):
    return {(f.node, f.id): f for f in plan(seen, *how).findings if f.verdict == "remove"}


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
        seen, how = observation(rng)
        for finding in _removals(seen, how).values():
            read = seen.nomad.allocations.get(finding.allocation)
            if not isinstance(read, Found) or not _is_live(read.value, seen.nomad.known_nodes):
                continue
            if finding.reason == "host_rebooted":  # Nomad has not yet heard of the reboot.
                assert seen.memory.client_boot == "earlier"
                assert seen.host.ports.value.isdisjoint({4646})
            elif finding.reason == "task_dead":  # Nor of the client's death.
                table = seen.host.processes.value
                assert not table.agents and finding.allocation not in table.tasks
                assert 4646 not in seen.host.ports.value
            elif finding.reason == "task_stopped":
                assert read.value.task_states["server"].state == "dead"
                assert Layer.AGENT not in finding.entry.layers
            elif finding.reason == "allocation_quiet":  # Nomad may never hear that it has stopped.
                assert read.value.desired_status != "run"
                assert Layer.AGENT not in finding.entry.layers
                assert finding.allocation not in seen.host.processes.value.tasks
            elif finding.reason == "host_dead":  # Nomad leaves it as it was when its node is purged.
                assert read.value.node_id not in seen.nomad.nodes.value
                assert (
                    read.value.client_status in ("unknown", "complete", "failed") or read.value.desired_status != "run"
                )
                assert next(node for node in seen.nodes if node.name == finding.node).dead_since is not None
            else:
                assert read.value.group.tasks[0].services[0].name == "api"
                assert Layer.AGENT not in finding.entry.layers


@seeded
@given(generators)
def test_replacing_any_read_by_a_failure_never_adds_a_removal(rng):
    _fail_each_read(*observation(rng))


@pytest.mark.full
@seeded
@given(generators)
def test_no_failed_read_adds_a_removal_in_more_observations(rng):
    for _ in range(OBSERVATIONS // 2):
        _fail_each_read(*observation(rng))


def _fail_each_read(seen, how):
    before = _removals(seen, how)
    for read, failed in _with_one_failure(seen):
        added = [finding for key, finding in _removals(failed, how).items() if key not in before]
        # The one exception: a reboot's entries go although the pause key cannot be read.
        assert all(read == "pause" and finding.reason == "host_rebooted" for finding in added), (read, added)


@seeded
@given(generators)
def test_no_checks_status_changes_a_removal(rng):
    seen, how = observation(rng)
    for failing in (None, frozenset(), {e.id for node in seen.nodes for e in node.entries}):
        changed = replace(seen, nodes=tuple(replace(node, failing=failing) for node in seen.nodes))
        assert _removals(changed, how).keys() == _removals(seen, how).keys()


def test_the_observations_reach_every_reason_that_removes():
    rng = random.Random(1)
    reasons = {str(f.reason) for _ in range(1000) for f in _removals(*observation(rng)).values()}
    assert reasons == {
        "allocation_finished",
        "host_rebooted",
        "task_dead",
        "task_stopped",
        "service_undeclared",
        "catalog_ghost",
        "allocation_forgotten",
        "allocation_quiet",
        "host_dead",
    }
