"""Replicas of the daemon in cluster scope: one acts, and the others stand by."""

import signal
import threading
from contextlib import closing

import pytest

from tests.support.cluster_scope import (
    CLUSTER,
    LOCK,
    QUICK,
    config,
    end_sessions,
    entry_id,
    finished_allocation,
    fleet_env,
    health,
    put_in_catalog,
)
from tests.support.policies import each_rule, without
from tests.support.proxy import Proxy, Response
from tests.support.wait import consistently, eventually


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    return new_module_sandbox()


@pytest.fixture(scope="module")
def finished(box):
    return finished_allocation(box)


@pytest.fixture
def replica(box, new_cli):
    def start(*args, env=None, settings="", wait=True):
        cli = new_cli(box, env=fleet_env(box) | (env or {}))
        return cli.daemon(*CLUSTER, *config(cli, QUICK + settings), *args, wait=wait)

    end_sessions(box)  # Those of the last test's daemons, which were killed.
    return start


def test_one_replica_acts_and_a_standby_takes_over_when_it_stops(box, finished, replica):
    first, second = replica(), replica()
    assert not health(first)["standby"] and health(second)["standby"]
    assert (first.metric("standby"), second.metric("standby")) == (0, 1)

    put_in_catalog(box, "takeover", entry_id(finished))
    eventually(lambda: first.metric("removals_total", outcome="removed") == 1, "the leader to remove it")
    assert second.metric("removals_total") == 0

    assert first.stop() == 0
    # Sooner than a session can expire.
    eventually(lambda: not health(second)["standby"], "the standby to take over", timeout=8)
    put_in_catalog(box, "takeover", entry_id(finished))
    eventually(lambda: second.metric("removals_total", outcome="removed") == 1, "the new leader to remove it")
    assert not box.consul.catalog("takeover")


@pytest.mark.parametrize("lapse", ["ended", pytest.param("expired", marks=pytest.mark.full)])
def test_a_leader_frozen_in_a_delete_and_resumed_after_a_takeover_deletes_nothing(box, finished, replica, lapse):
    deleting, resumed, answers = threading.Event(), threading.Event(), []

    def hold(request, forward):
        deleting.set()
        resumed.wait(120)
        # Not `forward`, which gives up when its caller has: a request on its way still arrives.
        with closing(box.consul.api.connection()) as consul:
            consul.request(request.method, request.target, request.body, request.headers)
            answer = consul.getresponse()
            answers.append(Response(answer.status, answer.read()))
        return answers[-1]

    with Proxy(box.consul.server) as proxy:
        proxy.on("^PUT /v1/txn", hold)
        frozen = replica(env={"CONSUL_HTTP_ADDR": proxy.url})
        # This one leaves the entry alone, so that only the old leader could remove it.
        successor = replica(settings=f'[exclude]\nnodes = ["{lapse}"]')
        stale = put_in_catalog(box, lapse, entry_id(finished))
        assert deleting.wait(60)
        frozen.send(signal.SIGSTOP)
        if lapse == "ended":
            end_sessions(box)
        eventually(lambda: not health(successor)["standby"], "the takeover")

        frozen.send(signal.SIGCONT)
        resumed.set()
        eventually(lambda: answers and health(frozen)["standby"], "the old leader to stand by")
        consistently(lambda: stale in box.consul.catalog(lapse), "the entry", seconds=1)
        assert {answer.status for answer in answers} == {409}
        assert frozen.metric("removals_total", outcome="removed") == 0
    box.consul.api.put("/v1/catalog/deregister", {"Node": lapse})


def test_a_dry_run_leaves_the_lock_to_a_replica_that_acts(box, finished, replica):
    dry = replica("--dry-run")
    stale = put_in_catalog(box, "dry", entry_id(finished))
    eventually(lambda: dry.metric("entries", verdict="remove") == 1, "the dry run to report it")
    assert not box.consul.api.get("/v1/session/list") and stale in box.consul.catalog("dry")
    replica()
    eventually(lambda: not box.consul.catalog("dry"), "the other replica to remove it")


def test_a_lock_key_that_holds_other_data_is_left_alone(box, replica):
    box.consul.api.put(f"/v1/kv/{LOCK}-taken", b"precious")
    daemon = replica(settings=f'lock_key = "{LOCK}-taken"', wait=False)
    eventually(lambda: "holds other data" in daemon.health()[1], "the refusal")
    assert box.consul.api.request("GET", f"/v1/kv/{LOCK}-taken?raw") == b"precious"


@pytest.mark.full
def test_each_nomad_region_has_a_lock_of_its_own(new_sandbox, new_cli):
    box = new_sandbox(hosts=0)
    west = box.add_region()
    west.server.wipe()
    west.server.config["region"] = "west"
    west.server.start()
    daemons = [new_cli(box, env=fleet_env(box, region=region)).daemon(*CLUSTER) for region in box.regions]
    assert [health(daemon)["standby"] for daemon in daemons] == [False, False]
    assert box.consul.api.get("/v1/kv/consul-reconciler/", keys="") == [LOCK, "consul-reconciler/leader/west"]


def test_two_clusters_with_one_region_name_are_told_to_set_a_lock_key(box, replica):
    first, other = replica(), fleet_env(box, region=box.add_region())
    clashing = replica(env=other, wait=False)
    eventually(lambda: "cluster.lock_key" in clashing.health()[1], "the clash to be named")
    assert clashing.health()[0] == 503

    second = replica(env=other, settings='lock_key = "consul-reconciler/leader/second"')
    assert not health(first)["standby"] and not health(second)["standby"]


@each_rule("consul-cluster")
def test_the_daemon_names_each_rule_that_its_policy_lacks(box, finished, replica, rule):
    put_in_catalog(box, "rules", entry_id(finished))
    daemon = replica(
        env={"CONSUL_HTTP_TOKEN": box.consul.create_token(without(rule, "consul-cluster")).secret}, wait=False
    )
    # With no rule for services at all, the first right that it misses is to read them.
    wanted = rule.replace("write", "read") if rule.startswith("service") else rule
    eventually(lambda: any(wanted in text for text in health(daemon)["causes"] + health(daemon)["warnings"]), wanted)
    box.consul.api.put("/v1/catalog/deregister", {"Node": "rules"})
