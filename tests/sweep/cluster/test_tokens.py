"""Service identity tokens, as Nomad 1.6.3 makes them."""

from types import SimpleNamespace
from uuid import uuid4

import pytest

from reconciler.sandbox.consul import NOMAD_POLICY
from tests.support.cluster_scope import (
    CLUSTER,
    LOCK,
    QUICK,
    config,
    end_sessions,
    entry_id,
    fleet_env,
    health,
    more_passes,
    put_in_catalog,
)
from tests.support.observer import Observer
from tests.support.policies import policy
from tests.support.proxy import Proxy, delay, respond, rewrite
from tests.support.sandbox.jobs import group, job, service
from tests.support.wait import eventually

REVOKE = ("sync", *CLUSTER, "--json", "--revoke-tokens")


def listed(box):
    return {token["AccessorID"]: token for token in Observer(box.host.consul).client.acl.tokens.list()}


def run_connected(box, name):
    connected = job(name, group(services=[service(name, Connect={"Native": True}, TaskName="server")]))
    [allocation] = box.run_job(connected)
    [token] = [token for token in listed(box).values() if allocation["ID"] in token["Description"]]
    return SimpleNamespace(job=connected, allocation=allocation["ID"], accessor=token["AccessorID"], token=token)


@pytest.fixture(scope="module")
def world(new_module_sandbox):
    """Three tasks with real tokens. Nomad's server then loses the right to revoke them."""
    box = new_module_sandbox(hosts=3, nomad_version="1.6.3", start=False)
    if box.nomad.version >= (1, 10):
        pytest.skip("SANDBOX_NOMAD names a release that makes no service identity tokens")
    box.start()
    tasks = {name: run_connected(box, name) for name in ("live", "stopped", "purged")}
    own = box.nomad.server.consul_token.policy
    rules = NOMAD_POLICY.replace('acl = "write"', "")
    box.consul.api.put(f"/v1/acl/policy/{own}", {"Name": "cannot-revoke", "Rules": rules})
    cluster = tasks["live"].token["Description"].split("[")[1].split("]")[0]

    def forgotten():
        box.nomad.collect_garbage()
        return tasks["purged"].allocation not in {a["ID"] for a in box.nomad.api.get("/v1/allocations")}

    box.nomad.stop_job(tasks["purged"].job, purge=True)
    eventually(forgotten, "Nomad to forget the purged job's allocation")
    box.nomad.stop_job(tasks["stopped"].job)
    box.nomad.wait_for(tasks["stopped"].job, "complete")
    return SimpleNamespace(box=box, cluster=cluster, **tasks)


@pytest.fixture
def fleet(world, new_cli):
    return new_cli(world.box, env=fleet_env(world.box, "consul-revoke-tokens"))


@pytest.fixture
def imitate(world):
    """Makes a token like Nomad's, for cases that one Nomad cannot produce."""
    made = []

    def make(allocation=None, cluster=None, **fields):
        description = f"_nomad_si [{cluster or world.cluster}] [{allocation or uuid4()}] [server]"
        body = {"Description": description, "ServiceIdentities": [{"ServiceName": "web"}], **fields}
        made.append(world.box.consul.api.put("/v1/acl/token", body)["AccessorID"])
        return made[-1]

    yield make
    for accessor in listed(world.box).keys() & made:
        world.box.consul.api.delete(f"/v1/acl/token/{accessor}")


def verdicts(result):
    return {token["id"]: (token["verdict"], token["reason"], token["outcome"]) for token in result.json["tokens"]}


def test_leaked_tokens_are_reported_and_revoked_only_when_asked(world, fleet):
    box, stopped, purged = world.box, world.stopped.accessor, world.purged.accessor
    before = listed(box).keys()
    reported = fleet("sync", *CLUSTER, "--json")
    assert reported.code == 0 and any("--revoke-tokens removes it" in t["detail"] for t in reported.json["tokens"])
    assert verdicts(reported) == {
        world.live.accessor: ("keep", "allocation_live", None),
        stopped: ("hold", "not_enabled", None),
        purged: ("hold", "unconfirmed", None),
    }
    assert stopped in fleet("plan", *CLUSTER).stdout
    assert fleet(*REVOKE, "--dry-run").code == 3
    assert listed(box).keys() == before

    assert verdicts(fleet(*REVOKE))[stopped] == ("remove", "allocation_finished", "removed")
    assert listed(box).keys() == before - {stopped}
    after_grace = fleet(*REVOKE, "--grace", "0")
    assert (after_grace.code, verdicts(after_grace)[purged]) == (0, ("remove", "allocation_forgotten", "removed"))
    assert listed(box).keys() == before - {stopped, purged}


def test_tokens_that_are_not_this_clusters_or_not_as_nomad_makes_them_stay(world, fleet, imitate):
    foreign = imitate(cluster=uuid4())
    added_to = imitate(world.stopped.allocation, Policies=[{"Name": "cannot-revoke"}])
    found = verdicts(fleet("plan", *CLUSTER, "--json", "--grace", "0"))
    assert found[foreign] == ("keep", "other_cluster", None)
    assert added_to not in found


def test_a_forgotten_allocations_token_stays_while_it_has_an_entry(world, fleet, imitate):
    allocation = uuid4()
    token = imitate(allocation)
    put_in_catalog(world.box, "elsewhere", entry_id(allocation))
    assert verdicts(fleet("plan", *CLUSTER, "--json", "--grace", "0"))[token] == ("hold", "unconfirmed", None)
    world.box.consul.api.put("/v1/catalog/deregister", {"Node": "elsewhere"})
    assert verdicts(fleet("plan", *CLUSTER, "--json", "--grace", "0"))[token][1] == "not_enabled"

    with Proxy(world.box.consul.server) as proxy:
        proxy.on("^GET /v1/catalog/node-services/host2", respond(500, "No cluster leader"))
        blind = fleet("plan", *CLUSTER, "--json", "--grace", "0", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert verdicts(blind)[token] == ("hold", "unconfirmed", None)


def _refuse_rights_check(resource):
    refusal = respond(403, "Access is restricted")
    return lambda request, forward: refusal(request, forward) if resource in request.body else forward()


FILTERED = rewrite(headers={"X-Consul-Results-Filtered-By-ACLs": "true"})  # As from Consul 1.11.
HIDING = {
    "service rights unknown": ("^POST /v1/internal/acl/authorize", _refuse_rights_check(b'"service"'), ""),
    "node rights unknown": ("^POST /v1/internal/acl/authorize", _refuse_rights_check(b'"node"'), ""),
    "deny and exclude": ("^GET /v1/catalog/node-services/", FILTERED, 'exclude.services = ["vault"]'),
    "deny and include": ("^GET /v1/catalog/node-services/", FILTERED, 'include.services = ["web"]'),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case == "service rights unknown" else pytest.mark.full) for case in HIDING]
)
def test_a_forgotten_allocations_token_stays_while_entries_may_be_hidden(world, fleet, imitate, case):
    token, (pattern, rule, setting) = imitate(), HIDING[case]
    settings = config(fleet, f'{setting}\ngrace = "0s"\ninterval = "1s"\n{QUICK}')
    with Proxy(world.box.consul.server) as proxy:
        proxy.on(pattern, rule)
        env = {"CONSUL_HTTP_ADDR": proxy.url}
        result = fleet(*REVOKE, *settings, env=env)
        assert (verdicts(result)[token], result.json["complete"]) == (("hold", "unconfirmed", None), True)
        if case == "deny and exclude":  # A daemon's later passes reuse the catalog that its first one read.
            daemon = fleet.daemon(*CLUSTER, "--revoke-tokens", *settings, env=env)
            more_passes(daemon)
            daemon.stop()
    assert token in listed(world.box)


def test_a_cluster_that_no_known_allocation_names_needs_its_id_set(world, fleet, imitate):
    token = imitate()
    with Proxy(world.box.consul.server) as proxy:
        proxy.on("^GET /v1/acl/tokens", respond(200, [listed(world.box)[token]]))
        plan = ("plan", *CLUSTER, "--json", "--grace", "0", "--revoke-tokens")
        [unknown] = fleet(*plan, env={"CONSUL_HTTP_ADDR": proxy.url}).json["tokens"]
        named = config(fleet, f'cluster = {{ nomad_cluster_id = "{world.cluster}" }}')
        [known] = fleet(*plan, *named, env={"CONSUL_HTTP_ADDR": proxy.url}).json["tokens"]
    assert (unknown["verdict"], known["verdict"]) == ("hold", "remove")
    assert "cluster.nomad_cluster_id" in unknown["detail"]


@pytest.mark.full
def test_the_daemon_revokes_nothing_while_paused(world, fleet, imitate):
    box, token = world.box, imitate(world.stopped.allocation)
    box.consul.api.put("/v1/kv/consul-reconciler/paused")
    settings = config(fleet, f'include = {{ services = ["web"] }}\n{QUICK}')
    fleet.daemon(*CLUSTER, "--revoke-tokens", *settings)
    assert verdicts(fleet(*REVOKE, *settings))[token] == ("hold", "paused", None)
    assert token in listed(box)
    box.consul.api.delete("/v1/kv/consul-reconciler/paused")
    eventually(lambda: token not in listed(box), "the daemon to revoke it")


@pytest.mark.parametrize("granted", ["", 'acl = "read"'])
def test_revoking_without_its_rule_names_the_rule(world, fleet, imitate, granted):
    token = imitate(world.stopped.allocation)
    weak = world.box.consul.create_token(policy("consul-cluster") + granted)
    result = fleet(*REVOKE, env={"CONSUL_HTTP_TOKEN": weak.secret})
    assert result.code == 1 and token in listed(world.box)
    assert 'acl = "write"' in result.stderr + "".join(t["detail"] for t in result.json["tokens"] or ())


def test_a_leader_that_has_lost_the_lock_revokes_nothing(world, fleet, imitate):
    box, token, lost = world.box, imitate(world.stopped.allocation), []
    end_sessions(box)

    def lose_the_lock(request, forward):
        """Between the pass's last read and its first revocation."""
        if not lost:
            end_sessions(box)
            lost.append(box.consul.api.put("/v1/session/create")["ID"])
            eventually(lambda: box.consul.api.put(f"/v1/kv/{LOCK}", b"another", acquire=lost[0]), "the lock")
        return forward()

    with Proxy(box.consul.server) as proxy:
        proxy.on("^GET /v1/kv/consul-reconciler/paused", lose_the_lock)
        proxy.on("^PUT /v1/session/renew", delay(3))  # So that it does not take the lock back first.
        daemon = fleet.daemon(*CLUSTER, "--revoke-tokens", env={"CONSUL_HTTP_ADDR": proxy.url})
        eventually(lambda: health(daemon)["standby"], "it to stand by")
        assert lost and not proxy.count("^DELETE ") and token in listed(box)
        daemon.stop()
    end_sessions(box)
