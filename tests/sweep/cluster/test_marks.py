"""Cluster scope asks a living Consul agent by a mark. It is given no address of that agent's API."""

import json

import pytest

from reconciler.model.entry import MARK_KEY
from reconciler.sandbox.consul import NOMAD_POLICY
from tests.scenarios.faults import SLEEP, disarm_nomad, portless_job
from tests.scenarios.watching import SERVING, UNCONFIRMED, Watcher, in_scope, removals
from tests.support.catalog import pause, resume
from tests.support.cluster_scope import (
    CLUSTER,
    LOCK,
    end_sessions,
    entry_id,
    fleet_env,
    marked,
    more_passes,
    wait_for_client_check,
    wake_anti_entropy,
)
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import group, job, service, task, web_job
from tests.support.wait import eventually

FORGOTTEN = {"allocation_forgotten"}
SYNC = ("sync", *CLUSTER, "--json", "--grace", "0")
SIDECAR = {"SidecarService": {}}


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    """The host's Nomad client cannot see the services named `held`, so it leaves them on the agent."""
    box = new_module_sandbox(separate_consul_server=True)
    blind = box.consul.create_token(f'{NOMAD_POLICY}\nservice_prefix "held" {{ policy = "deny" }}')
    box.host.nomad.stop()
    box.host.nomad.use_consul_token(blind)
    box.host.nomad.start()
    return box


@pytest.fixture
def host(box):
    wait_for_client_check(box, box.host)
    yield box.host
    for entry in box.consul.catalog(box.host.name):
        if entry.startswith("_nomad-task-"):
            if entry in box.host.consul.services():
                box.host.consul.api.put(f"/v1/agent/service/deregister/{entry}")
            box.consul.api.put("/v1/catalog/deregister", {"Node": box.host.name, "ServiceID": entry})
    sync_agent(box)


def sync_agent(box):
    wake_anti_entropy(box, box.host)
    eventually(lambda: not any("-client-" in entry for entry in marked(box, box.host)), "a full sync")


def test_a_ghost_goes_with_its_sidecar_and_what_the_agent_holds_stays(box, host, new_cli):
    ghost, held = entry_id(), entry_id()
    box.consul.keep_ghosts(host.consul, "held-ghost-sidecar-proxy")
    box.consul.make_ghost(host.consul, ghost, "held-ghost", Port=1, Meta={"own": "1"}, Connect=SIDECAR)
    host.consul.register(held, "held", Port=1, Connect=SIDECAR)
    ghosts, kept = {ghost, f"{ghost}-sidecar-proxy"}, {held, f"{held}-sidecar-proxy"}
    eventually(lambda: ghosts | kept <= box.consul.catalog(host.name).keys(), "the sidecars")
    before, cli = box.consul.catalog(host.name), new_cli(box, env=fleet_env(box))

    assert cli(*SYNC).verdicts(ghosts | kept) == {UNCONFIRMED}
    assert {entry for entry in marked(box, host) if "-client-" not in entry} == {ghost, held}
    assert box.consul.catalog(host.name)[f"{held}-sidecar-proxy"] == before[f"{held}-sidecar-proxy"]
    sync_agent(box)
    eventually(lambda: cli(*SYNC) and not ghosts & box.consul.catalog(host.name).keys(), "the ghosts to go")

    assert cli(*SYNC).verdicts(kept) == {SERVING} and marked(box, host) == set()
    assert removals(cli) == dict.fromkeys(ghosts, FORGOTTEN)
    assert MARK_KEY not in json.dumps(cli("history", "--json").json)


def test_an_entry_that_a_mark_would_damage_is_held_as_it_is(box, host, new_cli):
    shapes = [
        {"Kind": "mesh-gateway"},
        {"Connect": {"Native": True}},
        {"TaggedAddresses": {"wan": {"Address": "127.0.0.9", "Port": 1}}},
    ]
    entries = [entry_id() for _ in shapes]
    for entry, fields in zip(entries, shapes, strict=True):
        host.consul.register(entry, "held", Port=1, **fields)
    before = box.consul.catalog(host.name)
    result = new_cli(box, env=fleet_env(box))(*SYNC)
    assert result.verdicts(entries) == {UNCONFIRMED} and "remove --force" in result.findings[entries[0]]["detail"]
    assert box.consul.catalog(host.name) == before


def test_nothing_is_marked_by_a_plan_a_dry_run_a_standby_or_while_paused(box, host, new_cli):
    host.consul.register(held := entry_id(), "held")
    before, cli = box.consul.catalog(host.name), new_cli(box, env=fleet_env(box))
    assert cli("plan", *SYNC[1:]).verdicts([held]) == cli(*SYNC, "--dry-run").verdicts([held]) == {UNCONFIRMED}
    pause(box)
    assert "nothing is marked now" in cli(*SYNC).findings[held]["detail"]
    resume(box)
    session = box.consul.api.put("/v1/session/create", {"LockDelay": "1ms", "Behavior": "delete"})["ID"]
    assert box.consul.api.put(f"/v1/kv/{LOCK}", b"another leader", acquire=session)
    with cli.daemon(*CLUSTER, "--grace", "0", "--interval", "1s") as standby:
        more_passes(standby, 1)
    end_sessions(box)
    assert box.consul.catalog(host.name) == before


def test_a_leader_that_has_lost_its_lock_marks_nothing(box, host, new_cli):
    host.consul.register(entry_id(), "held")
    before, cli = box.consul.catalog(host.name), new_cli(box, env=fleet_env(box))

    def depose(request, forward):
        end_sessions(box)
        return forward()

    with Proxy(box.consul.server) as proxy:
        proxy.on("^PUT /v1/txn", depose)
        with cli.daemon(*CLUSTER, "--grace", "0", env={"CONSUL_HTTP_ADDR": proxy.url}, wait=False) as daemon:
            eventually(lambda: "is no longer held" in daemon.log or marked(box, host), "the transaction")
    end_sessions(box)
    assert box.consul.catalog(host.name) == before


def test_what_an_agent_holds_with_a_revoked_token_stays_although_its_mark_does(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    entries = box.entries(*box.run_job(portless := portless_job()))
    wait_for_client_check(box, box.host)
    disarm_nomad(box, box.host)
    box.nomad.stop_job(portless, purge=True)
    watcher = Watcher(*in_scope("cluster", box, new_cli))
    eventually(lambda: entries <= marked(box, box.host), "the mark")
    # An entry that the agent puts back shows when the sync has run.
    box.host.consul.register("other", "other")
    box.consul.api.put("/v1/catalog/deregister", {"Node": box.host.name, "ServiceID": "other"})
    wake_anti_entropy(box, box.host)
    eventually(lambda: "other" in box.consul.catalog(box.host.name), "a full sync")
    watcher.outlast_grace()
    assert watcher.verdicts(entries) == {UNCONFIRMED} and not removals(watcher.cli)
    assert entries <= box.host.consul.services().keys() & marked(box, box.host)


@pytest.mark.full
def test_a_first_install_clears_old_ghosts_and_then_those_of_a_job_that_is_purged(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    host, jobs = box.host, [web_job(), portless_job()]
    old, later = (box.entries(*box.run_job(each)) for each in jobs)
    box.consul.keep_ghosts(host.consul, *(s["Service"] for k, s in host.consul.services().items() if k in old | later))
    # Nomad's token is replaced. The agent keeps the old one for the entries that it has.
    replaced = host.nomad.consul_token
    host.nomad.stop()
    host.nomad.use_consul_token(box.consul.create_token(NOMAD_POLICY))
    host.nomad.start()
    wait_for_client_check(box, host)
    box.consul.revoke(replaced)
    box.nomad.stop_job(jobs[0], purge=True)
    eventually(lambda: not old & host.consul.services().keys(), "Nomad to take them off the agent")

    watcher = Watcher(*in_scope("cluster", box, new_cli))

    def clears(ghosts):
        eventually(lambda: ghosts <= marked(box, host), "the marks")
        sync_agent(box)
        assert watcher.wait_removed(box, host.name, ghosts) == dict.fromkeys(ghosts, FORGOTTEN)

    clears(old)
    box.nomad.stop_job(jobs[1], purge=True)
    clears(later)


@pytest.mark.full
def test_portless_tasks_in_their_shutdown_delay_after_a_restore_are_held_while_the_agent_has_them(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True, nomad_acls=False)
    host, snapshot = box.host, box.nomad.snapshot()
    sleeper = task(services=[service("worker", None)], command=SLEEP, ShutdownDelay=90 * 10**9)
    entries = box.entries(*box.run_job(job("workers", group(tasks=[sleeper], ports=(), count=8), Type="batch")))
    wait_for_client_check(box, host)
    box.nomad.restore(snapshot)
    # The client follows its servers again once their index has passed the one that it knew.
    box.run_job(job("newer", group(tasks=[task(command=SLEEP)], ports=()), Type="batch"))
    watcher = Watcher(*in_scope("cluster", box, new_cli))
    eventually(lambda: entries & marked(box, host) or removals(watcher.cli), "the marks")
    sync_agent(box)
    watcher.outlast_grace()

    held = entries & host.consul.services().keys()
    assert held and not removals(watcher.cli)
    assert held <= box.consul.catalog(host.name).keys() and len(host.tasks()) > len(held)
    assert watcher.verdicts(held) == {SERVING}
