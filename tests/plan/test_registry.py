"""The proofs for Nomad's own registry, on a model whose truth is known: no live record goes, and stale ones do."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.model.address import Address
from reconciler.model.allocation import Allocation, NomadNode, TaskState
from reconciler.model.finding import Reason, Verdict
from reconciler.model.focus import FleetCount
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.model.observation import NomadView, Observation
from reconciler.model.policy import Patterns, Policy, Scope
from reconciler.model.read import Absent, Fault, Found, Unknown
from reconciler.model.registry import Registry, ServiceRecord
from reconciler.model.report import Report
from reconciler.plan.leftovers import registry as proofs
from reconciler.plan.planner import plan

GRACE = 10
POLICY = Policy(Scope.CLUSTER, GRACE, sweep_nomad_registry=True)
HOST = "10.0.0.1"
CLIENT, PORT = Address(HOST, 4646), Address(HOST, 8080)
FAILED = Unknown(Fault.UNREACHABLE, "no answer")


class LiveRecordRemovedError(AssertionError):
    pass


class StaleRecordStayedError(AssertionError):
    pass


def record(allocation="a", node="n", address=HOST, port=PORT.port):
    fields = {"service_name": "web", "namespace": "default", "address": address, "port": port, "modify_index": 1}
    return ServiceRecord(id=f"record-{allocation}", node_id=node, alloc_id=allocation, **fields)


def allocation(status, task="running", desired="run"):
    tasks = {"t": TaskState(task)}
    return Found(Allocation(id="a", node_id="n", desired_status=desired, client_status=status, reported=tasks))


def observation(registry, memory=Memory(), now=0.0, **fields):
    return Observation(now, "", (), memory, nomad=NomadView(Found(100)), clock=1e6 + now, registry=registry, **fields)


class Model:
    """One host with one task, whose record only the reconciler removes. A pass follows each step, a second later."""

    def __init__(self, has_port):
        self.has_port = has_port
        self.powered = self.client_up = self.task_runs = self.client_has = self.connected = self.reachable = True
        self.status, self.node, self.changed_at = "running", "ready", 0
        self.hidden = self.nodes_fail = self.removed = False
        self.memory, self.now = Memory(), 0
        self.glitch = False  # For one pass, the host refuses connections and its client denies the allocation.

    def _node_is(self, status):
        if self.node != status:
            self.node, self.changed_at = status, self.now

    def _heard(self):
        return self.powered and self.client_up and self.connected

    def power_cut(self):
        self.powered = self.client_up = self.task_runs = False

    def crash_client(self):
        self.client_up = False

    def wipe_client(self):
        self.client_has, self.client_up = False, self.powered

    def cut_off(self):
        self.connected = False

    def unreachable(self):
        self.reachable = False

    def heal(self):
        self.powered = self.client_up = self.connected = self.reachable = True
        self.hidden = self.nodes_fail = False
        self._node_is("ready")

    def miss_heartbeats(self, status="lost", node="down"):
        if not self._heard() and self.node == "ready":
            self._node_is(node)
            self.status = status if self.status == "running" else self.status

    def disconnect(self):
        self.miss_heartbeats("unknown", "disconnected")

    def purge_node(self):
        self._node_is(None)
        self.status = "lost" if self.status in {"running", "unknown"} else self.status

    def forget(self):
        """A purge of the job, or a restore after which the client registers again."""
        self.status = None

    def restart_client(self):
        self.status = "pending" if self._heard() and self.status == "running" else self.status

    def fail_another_task(self):
        self.status = "failed" if self._heard() and self.status == "running" else self.status

    def end_task(self):
        self.task_runs = False
        if self._heard():
            self.client_has, self.status = False, self.status and "complete"

    def hide(self):
        self.hidden = True

    def fail_nodes(self):
        self.nodes_fail = True

    def flicker(self):
        self.glitch = True

    def wait(self):
        self.now += GRACE

    def _registry(self):
        """Every witness speaks of every record, so that the table alone must keep the live ones."""
        answers = self.reachable and not self.glitch
        told_to_stop = self.status in {"complete", "lost"}
        read = allocation(
            self.status, "dead" if self.status == "complete" else "running", "stop" if told_to_stop else "run"
        )
        node = NomadNode(
            id="n", name="n", status=self.node or "", http_addr=str(CLIENT), status_updated_at=self.changed_at
        )
        asked = self.client_up and self.reachable and self.node is not None
        return Registry(
            (record(port=PORT.port * self.has_port),),
            {"a": FAILED if self.hidden else read if self.status else Absent(100)},
            FAILED if self.nodes_fail else Found({"n": node} if self.node else {}),
            {CLIENT: answers and self.client_up, PORT: answers and self.task_runs},
            {"a": Found(self.client_has and not self.glitch)} if asked else {},
        )

    def _must_stay(self):
        if self.hidden or self.status in {"pending", "running", "unknown"}:
            return True
        # The stated limit: Nomad has given the task up, and nothing that the reconciler can reach shows it.
        client_shows_it = self.client_up and self.client_has and self.node is not None
        shown = self.reachable and (self.has_port or client_shows_it)
        return self.task_runs and (shown or (self.node == "ready" and self.client_has))

    def _must_go(self):
        if self.task_runs or self.hidden or self.nodes_fail:
            return False
        dead = self.status in {"lost", None} and self.node != "ready" and not self.client_up
        dropped = self.status is None and self.node and self.client_up and self.reachable and not self.client_has
        return self.status == "complete" or dead or dropped

    def _pass(self):
        self.now += 1
        planned = plan(observation(self._registry(), self.memory, self.now), POLICY)
        [finding], self.memory, self.glitch = planned.leftovers, planned.memory, False
        if finding.verdict is Verdict.REMOVE and self._must_stay():
            raise LiveRecordRemovedError(finding.detail)
        self.removed = finding.verdict is Verdict.REMOVE

    def play(self, steps):
        for step in [*steps, "wait", "wait"]:
            getattr(self, step)()
            self._pass()
            if self.removed:
                return
        if self._must_go():
            raise StaleRecordStayedError


STEPS = [name for name in vars(Model) if not name.startswith("_") and name != "play"]
STORIES = [
    (True, "end_task"),
    (True, "forget end_task"),
    (True, "power_cut forget miss_heartbeats"),
    (True, "power_cut disconnect"),
    (True, "hide wipe_client end_task"),
    (True, "forget wipe_client"),
    (True, "forget wipe_client flicker"),
    (True, "crash_client miss_heartbeats"),
    (True, "crash_client miss_heartbeats wait flicker"),
    (True, "power_cut miss_heartbeats hide"),
    (False, "forget wait flicker"),
    (False, "cut_off miss_heartbeats wait flicker"),
]


def play_stories():
    for has_port, story in STORIES:
        Model(has_port).play(story.split())


def test_the_stories_hold():
    play_stories()


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.booleans(), st.lists(st.sampled_from(STEPS), max_size=GRACE))
def test_no_live_record_goes_and_stale_ones_do(has_port, steps):
    Model(has_port).play(steps)


def weakenings():
    table = proofs.PROOFS
    for at, proof in enumerate(table):
        timed, rows = proof.for_the_grace_period, {"the row": ()}
        for fact in proof.now | timed:
            rows[fact.name] = (proof._replace(now=proof.now - {fact}, for_the_grace_period=timed - {fact}),)
        if timed:
            rows["its grace"] = (proof._replace(now=proof.now | timed, for_the_grace_period=set()),)
        for dropped in sorted(rows):
            yield f"{proof.reason} without {dropped}", (*table[:at], *rows[dropped], *table[at + 1 :])


WEAKENINGS = dict(weakenings())


@pytest.mark.parametrize("name", WEAKENINGS)
def test_the_model_fails_with_a_weakened_proof(name, monkeypatch):
    monkeypatch.setattr(proofs, "PROOFS", WEAKENINGS[name])
    with pytest.raises(StaleRecordStayedError if name.endswith("the row") else LiveRecordRemovedError):
        play_stories()


FINISHED = Registry((record(),), {"a": allocation("complete", "dead", "stop")})
PURGED = Registry((record(),), {"a": Absent(100)}, accepts={PORT: False})
AT_ONCE = replace(POLICY, grace=0)


def reasons(registry, policy=AT_ONCE, mode=Mode(), **fields):
    return [finding.reason for finding in plan(observation(registry, **fields), policy, mode).leftovers]


def test_without_the_switch_nothing_goes_and_the_exit_code_stays_even_while_paused():
    planned = plan(observation(FINISHED, pause=Found("")), replace(POLICY, sweep_nomad_registry=False))
    assert [(f.verdict, f.reason) for f in planned.leftovers] == [(Verdict.HOLD, Reason.NOT_ENABLED)]
    assert Report(Scope.CLUSTER, leftovers=planned.leftovers).exit_code() == 0


def test_the_pause_key_and_a_restore_hold_records():
    assert reasons(PURGED) == [Reason.HOST_DEAD]
    assert reasons(FINISHED, pause=Found("")) == [Reason.PAUSED]
    assert reasons(PURGED, memory=Memory(highest_index=101)) == [Reason.BREAKER]


def test_the_breaker_counts_nodes_that_went_down_lately_with_no_record_left():
    def beside_three_down_for(seconds):
        nodes = {key: NomadNode(id=key, status="down", status_updated_at=int(1e6) - seconds) for key in "xyz"}
        return replace(PURGED, nodes=Found(nodes))

    assert reasons(beside_three_down_for(60)) == [Reason.BREAKER]
    assert reasons(beside_three_down_for(60), mode=Mode(force=True)) == [Reason.HOST_DEAD]
    assert reasons(beside_three_down_for(3600)) == [Reason.HOST_DEAD]


@pytest.mark.parametrize("exclude", [Patterns(services=("w*",)), Patterns(nodes=("own",)), Patterns(nodes=("consul",))])
def test_exclude_keeps_a_record_by_its_service_or_either_name_of_its_node(exclude):
    node = NomadNode(id="n", name="own", attributes={"unique.consul.name": "consul"})
    policy = replace(AT_ONCE, exclude=exclude)
    assert reasons(replace(FINISHED, nodes=Found({"n": node})), policy) == reasons(PURGED, policy) == [Reason.EXCLUDED]


def test_a_port_that_a_live_record_has_is_no_sign_of_life():
    serving = replace(PURGED, accepts={PORT: True})
    reused = replace(
        serving, records=(record(), record("b")), allocations={"a": Absent(100), "b": allocation("running")}
    )
    assert reasons(serving) == [Reason.STILL_SERVING]
    assert reasons(reused) == [Reason.HOST_DEAD, Reason.ALLOCATION_LIVE]


def test_a_client_on_loopback_proves_nothing_about_a_service_elsewhere():
    nodes = Found({"n": NomadNode(id="n", status="ready", http_addr="127.0.0.1:4646")})
    lacking = replace(PURGED, nodes=nodes, client_has={"a": Found(False)})
    here = replace(lacking, records=(record(address="127.0.0.1", port=0),))
    assert (reasons(lacking), reasons(here)) == ([Reason.UNCONFIRMED], [Reason.ALLOCATION_FORGOTTEN])


def test_a_grace_period_outlasts_a_pass_over_other_things_but_not_a_failed_read():
    started = plan(observation(PURGED), POLICY).memory
    skipped = plan(observation(None, started, 1, others=FleetCount()), POLICY).memory
    failed = plan(observation(Registry(whole=False), started, 1), POLICY).memory
    assert reasons(PURGED, POLICY, memory=skipped, now=GRACE) == [Reason.HOST_DEAD]
    assert reasons(PURGED, POLICY, memory=failed, now=GRACE) == [Reason.UNCONFIRMED]
