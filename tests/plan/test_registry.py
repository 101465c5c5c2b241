"""The proofs for Nomad's own registry, on a model whose truth is known: no live record goes, and stale ones do."""

from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.model.address import Address, Dial
from reconciler.model.allocation import Allocation, NomadNode, TaskState
from reconciler.model.finding import Reason, Verdict
from reconciler.model.memory import Memory
from reconciler.model.mode import FleetCount, Mode
from reconciler.model.observation import NomadView, Observation
from reconciler.model.policy import Patterns, Policy, Scope
from reconciler.model.read import Absent, Fault, Found, Unknown
from reconciler.model.registry import Registry, ServiceRecord
from reconciler.model.report import Report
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

    def __init__(self, port):
        self.port = port  # "tcp", "udp" or "none".
        self.can_dial, self.registered_again = True, False
        self.powered = self.client_up = self.task_runs = self.client_has = self.connected = self.reachable = True
        self.status, self.node, self.changed_at = "running", "ready", 0
        self.hidden = self.nodes_fail = self.removed = self.stopped = False
        self.memory, self.now = Memory(), 0
        self.rebinds = False  # For one pass, the task's port alone is closed.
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
        self.hidden, self.nodes_fail, self.can_dial = False, False, True
        self._node_is("ready")

    def miss_heartbeats(self, status="lost", node="down"):
        if not self._heard() and self.node == "ready":
            self._node_is(node)
            self.status = status if self.status == "running" else self.status

    def disconnect(self):
        self.miss_heartbeats("unknown", "disconnected")

    def purge_node(self):
        self._node_is(None)
        self.registered_again = True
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

    def end_unasked(self):
        """After a purge of its node a client reports the end, though it then runs the task again."""
        if self._heard() and self.registered_again and self.node == "ready":
            self.status = self.status and "dropped"

    def stop(self):
        self.stopped = self.status == "running"

    def end_unheard(self):
        """The servers were restored to a time at which it ran."""
        self.task_runs = False

    def lose_route(self):
        self.can_dial = False

    def hide(self):
        self.hidden = True

    def fail_nodes(self):
        self.nodes_fail = True

    def flicker(self):
        self.glitch = True

    def rebind(self):
        self.rebinds = True

    def wait(self):
        self.now += GRACE

    def _registry(self):
        """Every witness speaks of every record, so that the table alone must keep the live ones."""
        told_to_stop = self.stopped or self.status in {"complete", "lost"}
        read = allocation(
            self.status, "dead" if self.status == "complete" else "running", "stop" if told_to_stop else "run"
        )
        if self.status == "dropped":
            read = allocation("failed", "dead")
        fields = {"status_updated_at": self.changed_at, "create_index": int(self.registered_again)}
        node = NomadNode(id="n", name="n", status=self.node or "", http_addr=str(CLIENT), **fields)
        serving = Dial.ACCEPTED if self.port == "tcp" else Dial.NO_TCP
        listens = self.task_runs and not self.rebinds
        asked = self.client_up and self.reachable and self.node is not None
        return Registry(
            (record(port=0 if self.port == "none" else PORT.port),),
            {"a": FAILED if self.hidden else read if self.status else Absent(100)},
            FAILED if self.nodes_fail else Found({"n": node} if self.node else {}),
            {CLIENT: self._dial(self.client_up, Dial.ACCEPTED), PORT: self._dial(listens, serving)},
            {"a": Found(self.client_has and not self.glitch)} if asked else {},
        )

    def _dial(self, listens, state):
        if not self.can_dial:
            return Dial.UNTRIED
        if not (self.powered and self.reachable):
            return Dial.FAILED
        return state if listens and not self.glitch else Dial.REFUSED

    def _must_stay(self):
        if self.hidden:
            return True
        if self.status in {"pending", "running", "unknown"}:
            return self.task_runs or not self.stopped
        # The stated limit: the host is cut off from Nomad's servers and from the reconciler.
        return self.task_runs and (self.reachable or self.node == "ready" or not self.can_dial)

    def _must_go(self):
        if self.task_runs or self.hidden or self.nodes_fail:
            return False
        answers = self.powered and self.reachable
        closed = self.can_dial and answers and self.port != "none"
        silent = self.can_dial and not answers and (self.port != "none" or self.node)
        dead = self.status in {"lost", None} and self.node != "ready" and not self.client_up and (closed or silent)
        forgotten = self.status is None and self.node and self.client_up and not self.client_has
        unheard = self.stopped and self.status == "running" and self.client_up
        ended = (self.status == "dropped" or unheard) and self.node == "ready"
        return self.status == "complete" or dead or ((forgotten or ended) and closed)

    def _pass(self):
        self.now += 1
        planned = plan(observation(self._registry(), self.memory, self.now), POLICY)
        [finding], self.memory, self.glitch = planned.findings, planned.memory, False
        self.rebinds = False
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
    ("tcp", "end_task"),
    ("tcp", "forget end_task"),
    ("tcp", "power_cut forget miss_heartbeats"),
    ("tcp", "power_cut disconnect"),
    ("tcp", "hide wipe_client end_task"),
    ("tcp", "forget wipe_client"),
    ("tcp", "forget wipe_client flicker"),
    ("tcp", "crash_client miss_heartbeats"),
    ("tcp", "crash_client miss_heartbeats wait flicker"),
    ("tcp", "power_cut miss_heartbeats hide"),
    ("tcp", "forget wait flicker"),
    ("tcp", "cut_off miss_heartbeats wait flicker"),
    ("tcp", "crash_client miss_heartbeats lose_route"),
    ("tcp", "purge_node heal end_unasked"),
    ("tcp", "purge_node heal end_task end_unasked"),
    ("tcp", "stop"),
    ("tcp", "stop wait rebind"),
    ("tcp", "stop unreachable"),
    ("tcp", "stop end_unheard"),
    ("udp", "stop"),
    ("none", "stop"),
    ("udp", "forget wipe_client"),
    ("udp", "crash_client miss_heartbeats"),
    ("none", "forget wipe_client"),
    ("none", "crash_client miss_heartbeats"),
    ("none", "forget crash_client purge_node"),
    ("none", "power_cut forget miss_heartbeats"),
    ("tcp", "forget unreachable"),
]


def play_stories():
    for port, story in STORIES:
        Model(port).play(story.split())


def test_the_stories_hold():
    play_stories()


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["tcp", "udp", "none"]), st.lists(st.sampled_from(STEPS), max_size=GRACE))
def test_no_live_record_goes_and_stale_ones_do(port, steps):
    Model(port).play(steps)


FINISHED = Registry((record(),), {"a": allocation("complete", "dead", "stop")})
PURGED = Registry((record(),), {"a": Absent(100)}, ports={PORT: Dial.REFUSED})
AT_ONCE = replace(POLICY, grace=0)


def reasons(registry, policy=AT_ONCE, mode=Mode(), **fields):
    return [finding.reason for finding in plan(observation(registry, **fields), policy, mode).findings]


def test_without_the_switch_nothing_goes_and_the_exit_code_stays_even_while_paused():
    planned = plan(observation(FINISHED, pause=Found("")), replace(POLICY, sweep_nomad_registry=False))
    assert [(f.verdict, f.reason) for f in planned.findings] == [(Verdict.HOLD, Reason.NOT_ENABLED)]
    assert Report(Scope.CLUSTER, findings=planned.findings).exit_code() == 0


def test_the_pause_key_and_a_restore_hold_records():
    assert reasons(PURGED) == [Reason.HOST_DEAD]
    assert reasons(FINISHED, pause=Found("")) == [Reason.PAUSED]
    assert reasons(PURGED, memory=Memory(highest_index=101)) == [Reason.BREAKER]


def test_the_breaker_counts_nodes_that_went_down_lately_with_no_record_left():
    def beside_three_down_for(seconds):
        nodes = {key: NomadNode(id=key, status="down", status_updated_at=int(1e6) - seconds) for key in "xyz"}
        return replace(PURGED, nodes=Found(nodes))

    held = plan(observation(beside_three_down_for(60)), AT_ONCE)
    report = Report(Scope.CLUSTER, held.findings, fleet_breaker=held.breaker)
    assert report.as_json()["breaker"].startswith("4 of 4 Nomad nodes look stale")
    assert report.degraded == (f"the breaker is open: {report.breaker}",)
    assert reasons(beside_three_down_for(60)) == [Reason.BREAKER]
    assert reasons(beside_three_down_for(60), mode=Mode(force=True)) == [Reason.HOST_DEAD]
    assert reasons(beside_three_down_for(3600)) == [Reason.HOST_DEAD]


@pytest.mark.parametrize("exclude", [Patterns(services=("w*",)), Patterns(nodes=("own",)), Patterns(nodes=("consul",))])
def test_exclude_keeps_a_record_by_its_service_or_either_name_of_its_node(exclude):
    node = NomadNode(id="n", name="own", attributes={"unique.consul.name": "consul"})
    policy = replace(AT_ONCE, exclude=exclude)
    assert reasons(replace(FINISHED, nodes=Found({"n": node})), policy) == reasons(PURGED, policy) == [Reason.EXCLUDED]


def test_a_port_that_a_live_record_of_the_same_service_has_is_no_sign_of_life():
    serving = replace(PURGED, ports={PORT: Dial.ACCEPTED})
    reused = replace(
        serving, records=(record(), record("b")), allocations={"a": Absent(100), "b": allocation("running")}
    )
    assert reasons(serving) == [Reason.STILL_SERVING]
    assert reasons(reused) == [Reason.HOST_DEAD, Reason.ALLOCATION_LIVE]
    another = replace(reused, records=(record(), msgspec.structs.replace(record("b"), service_name="db")))
    assert reasons(another) == [Reason.STILL_SERVING, Reason.ALLOCATION_LIVE]


def test_a_client_on_loopback_proves_nothing_about_a_service_elsewhere():
    nodes = Found({"n": NomadNode(id="n", status="ready", http_addr="127.0.0.1:4646")})
    lacking = replace(PURGED, nodes=nodes, client_has={"a": Found(False)})
    here = replace(
        lacking, records=(record(address="127.0.0.1"),), ports={Address("127.0.0.1", PORT.port): Dial.REFUSED}
    )
    assert (reasons(lacking), reasons(here)) == ([Reason.UNCONFIRMED], [Reason.ALLOCATION_FORGOTTEN])


def test_a_grace_period_outlasts_a_pass_over_other_things_but_not_a_failed_read():
    started = plan(observation(PURGED), POLICY).memory
    skipped = plan(observation(None, started, 1, others=FleetCount()), POLICY).memory
    failed = plan(observation(Registry(whole=False), started, 1), POLICY).memory
    assert reasons(PURGED, POLICY, memory=skipped, now=GRACE) == [Reason.HOST_DEAD]
    assert reasons(PURGED, POLICY, memory=failed, now=GRACE) == [Reason.UNCONFIRMED]
