"""`restore`, the checks that the journal keeps for it, and `remove` of a check, on real agents with ACLs."""

import json
import sqlite3
import subprocess
import threading
from contextlib import closing
from uuid import uuid4

import pytest

from reconciler.model.finding import Finding, Kind, Outcome, Reason, Verdict
from reconciler.state.database import Database
from reconciler.state.journal import Journal
from tests.doctor.diagnosis import unique
from tests.support.cli import ROOT
from tests.support.cluster_scope import CLUSTER, entry_id, finished_allocation, put_in_catalog
from tests.support.observer import Observer
from tests.support.policies import policy
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually

full = pytest.mark.full
SECRET = "never-in-the-journal"


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    return new_module_sandbox()


@pytest.fixture(scope="module")
def agent(box):
    """No Nomad client tidies this one."""
    return box.add_host("bare", nomad=False).consul


@pytest.fixture(scope="module")
def finished(box):
    return finished_allocation(box)


@pytest.fixture
def cli(box, agent, new_cli):
    token = box.consul.create_token(policy("consul-node")).secret
    return new_cli(box, box.hosts[1], env={"CONSUL_HTTP_TOKEN": token})


@pytest.fixture
def observer(agent):
    return Observer(agent)


def listed(box, node, *ids):
    """The catalog's copies, without their indexes."""
    services = box.consul.api.get(f"/v1/catalog/node-services/{node}")["Services"] or ()
    return {s["ID"]: s | {"CreateIndex": 0, "ModifyIndex": 0} for s in services if s["ID"] in ids}


def checks(box, node, *ids):
    return {c["CheckID"]: c for c in box.consul.api.get(f"/v1/health/node/{node}") if c["ServiceID"] in ids}


def routed(box, service):
    return bool(box.consul.api.get(f"/v1/health/service/{service}", passing=True))


def last_record(cli, entry):
    return next(record for record in cli("history", "--json").json["records"] if record["id"] == entry)


def test_a_service_registered_by_hand_and_removed_by_mistake_comes_back_whole(box, agent, cli, observer):
    entry = name = unique("billing")
    sidecar = f"{entry}-sidecar-proxy"
    http = {"CheckID": f"{entry}-http", "Name": "answers", "Notes": "ask team a", "Interval": "200ms"}
    http |= {"HTTP": f"{agent.url}/v1/status/leader?key={SECRET}", "Header": {"X-Key": [SECRET]}}
    upstream = {"DestinationName": "db", "LocalBindPort": 5432, "MeshGateway": {"Mode": "local"}}
    proxy = {"Upstreams": [upstream], "Config": {"protocol": "http", "limits": {"max": 3}}}
    agent.register(
        entry,
        name,
        Address="127.0.0.1",
        Port=81,
        Tags=["v1", "café"],
        Meta={"team": "a"},
        Weights={"Passing": 7, "Warning": 0},
        EnableTagOverride=True,
        TaggedAddresses={"wan": {"Address": "127.0.0.2", "Port": 443}},
        Checks=[http, {"CheckID": f"{entry}-beat", "Name": "beats", "TTL": "1h", "Status": "passing"}],
        Connect={"SidecarService": {"Port": agent.port, "Proxy": proxy}},
    )
    eventually(lambda: routed(box, name) and routed(box, sidecar), "both to pass")
    before, checked = listed(box, "bare", entry, sidecar), checks(box, "bare", entry, sidecar)
    assert len(before) == 2 and len(checked) == 4 and SECRET in checked[http["CheckID"]]["Output"]

    removed = cli("remove", entry, stdin="y\n")
    question = removed.stderr.partition("Remove?")[0]
    assert removed.code == 0 and "does not reveal" in question and http["CheckID"] in question
    assert not before.keys() & observer.anywhere()
    assert SECRET.encode() not in (cli.state_dir / "state.db").read_bytes()

    restored = cli("restore", entry[-8:], stdin="y\n")
    assert restored.code == 0 and "takes no traffic" in restored.stderr.partition("Restore?")[0], restored
    assert listed(box, "bare", entry, sidecar) == before and before.keys() <= observer.everywhere()
    after = checks(box, "bare", entry, sidecar)
    assert {key: c["Name"] for key, c in after.items()} == {key: c["Name"] for key, c in checked.items()}
    assert after[http["CheckID"]]["Notes"].startswith("ask team a") and not routed(box, name)
    assert last_record(cli, entry)["outcome"] == "registered"

    agent.api.put(f"/v1/agent/check/pass/{entry}-beat")
    assert not routed(box, name)
    agent.api.put("/v1/agent/check/register", {"ID": http.pop("CheckID"), "ServiceID": entry} | http)
    eventually(lambda: routed(box, name) and routed(box, sidecar), "both to pass again")
    agent.api.put(f"/v1/agent/service/deregister/{entry}")
    assert sidecar not in observer.agent()


def test_it_asks_first_and_reads_again_and_never_overwrites(box, agent, cli, observer):
    agent.register(entry := f"{unique('cache')} #1?", name := unique("cache"), Port=1)
    assert cli("remove", entry, "--yes").stderr.count("warning") == 0
    assert cli("restore", entry, stdin="n\n").code == 1
    assert cli("restore", entry[:-1], "--yes").code == 2
    dry = cli("restore", entry, "--dry-run", "--json")
    assert (dry.code, dry.findings[entry]["outcome"]) == (3, None) and entry not in observer.anywhere()

    with cli.popen("restore", entry, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert "To restore" in process.stderr.readline()
        agent.register(entry, name, Port=2)
        assert "never overwrites" in process.communicate("y\n", timeout=120)[1] and process.returncode == 1
    assert observer.agent()[entry]["Port"] == 2

    observer.client.agent.service.deregister(entry)
    result = cli("restore", entry, "--yes", "--json")
    assert (result.code, result.json["warnings"], result.findings[entry]["outcome"]) == (0, [], "registered")
    assert observer.agent()[entry]["Port"] == 1 and routed(box, name)


def test_it_warns_of_checks_only_if_consul_may_have_registered_the_service(box, agent, cli, observer):
    agent.register(entry := unique("api"), "api", Check={"TTL": "1h"})
    assert cli("remove", entry, "--yes").code == 0
    reader = box.consul.create_token(policy("consul-plan")).secret
    denied = cli("restore", entry, "--yes", "--json", env={"CONSUL_HTTP_TOKEN": reader})
    assert (denied.code, denied.findings[entry]["outcome"], denied.json["warnings"]) == (1, "failed", [])

    def until_it_is_sent(request, forward):
        return respond(500, "No cluster leader")(request, forward) if proxy.count("^PUT") else forward()

    with Proxy(agent) as proxy:
        proxy.on("^GET /v1/catalog/", until_it_is_sent)
        unverified = cli("restore", entry, "--yes", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert unverified.code == 1 and "could not be verified" in unverified.stdout
    assert "takes no traffic" in unverified.stderr and entry in observer.agent()


def test_what_only_the_catalog_had_returns_there_and_never_with_its_node(box, cli):
    node, entry = unique("external"), unique("db")
    sidecar, api = f"{entry}-sidecar-proxy", box.consul.api
    definition = {
        "HTTP": f"http://me:{SECRET}@127.0.0.1:1/up?key={SECRET}",
        "Interval": "7s",
        "Header": {"K": [SECRET]},
    }
    check = {"CheckID": "up", "Name": "up", "ServiceID": entry, "Status": "passing", "Definition": definition}
    proxy = {"DestinationServiceName": entry, "DestinationServiceID": entry, "Config": {"a": 1}}
    for fields in (
        {"Service": {"Service": entry, "Port": 1, "Meta": {"a": "b"}}, "Check": check | {"Output": SECRET}},
        {"Service": {"Service": sidecar, "Kind": "connect-proxy", "Port": 2, "Proxy": proxy}},
    ):
        api.put("/v1/catalog/register", {"Node": node, "Address": "127.0.0.9", "NodeMeta": {"rack": "7"}, **fields})
    before, host = listed(box, node, entry, sidecar), api.get(f"/v1/catalog/node/{node}")["Node"]

    assert cli("remove", entry, "--node", node, "--yes").code == 0 and not listed(box, node, entry, sidecar)
    assert SECRET.encode() not in (cli.state_dir / "state.db").read_bytes()
    result = cli("restore", entry, "--yes")
    assert result.code == 0 and "to the catalog" in result.stdout and "were not kept" in result.stderr, result
    assert (listed(box, node, entry, sidecar), api.get(f"/v1/catalog/node/{node}")["Node"]) == (before, host)
    back = checks(box, node, entry)["up"]
    assert (back["Status"], back["Definition"]) == ("critical", {"HTTP": "http://127.0.0.1:1/up", "Interval": "7s"})

    api.put("/v1/catalog/deregister", {"Node": node})
    result = cli("restore", entry, "--yes", env={"CONSUL_HTTP_TOKEN": box.consul.management_token})
    assert result.code == 1 and "never creates" in result.stderr and api.get(f"/v1/catalog/node/{node}") is None


@pytest.mark.parametrize("fault", ["hangs", *(pytest.param(f, marks=full) for f in ("fails", "filtered", "gone"))])
def test_unread_checks_stop_no_removal_and_the_service_returns_critical(box, agent, cli, observer, finished, fault):
    agent.register(entry := entry_id(finished), name := unique("web"), Check={"TTL": "1h", "Status": "passing"})
    deregistered, asked = threading.Event(), []

    def after_the_pass_has_read(request, forward):
        if not proxy.count("^GET /v1/agent/checks") > reads_of_a_pass:
            return forward()
        asked.append(request)
        if fault == "hangs":
            deregistered.wait(60)
            return forward()
        if fault == "gone":
            observer.client.agent.service.deregister(entry)
            return forward()
        hidden = rewrite(lambda _: {}, headers={"X-Consul-Results-Filtered-By-ACLs": "true"})
        return (hidden if fault == "filtered" else respond(500, "no"))(request, forward)

    with Proxy(agent) as proxy:
        assert cli("plan", env={"CONSUL_HTTP_ADDR": proxy.url}).code == 3
        reads_of_a_pass = proxy.count("^GET /v1/agent/checks")
        proxy.requests.clear()
        proxy.on("^GET /v1/agent/checks", after_the_pass_has_read)
        proxy.on("/deregister/", lambda request, forward: deregistered.set() or forward())
        assert cli("sync", env={"CONSUL_HTTP_ADDR": proxy.url}).code == 0
    assert asked and entry not in observer.anywhere() and last_record(cli, entry)["checks"] is None

    result = cli("restore", entry, "--yes")
    assert result.code == 0 and "does not say whether" in result.stderr and "will remove it again" in result.stderr
    assert entry in observer.everywhere() and not routed(box, name)
    observer.client.agent.service.deregister(entry)


@full
def test_an_entry_that_left_the_catalog_before_its_checks_were_read_is_not_taken_for_unchecked(box, cli, finished):
    node = unique("rack")
    gone, bare = (put_in_catalog(box, node, entry_id(finished)) for _ in range(2))

    def deregister_first(request, forward):
        box.consul.api.put("/v1/catalog/deregister", {"Node": node, "ServiceID": gone})
        return forward()

    with Proxy(box.consul.server) as proxy:
        proxy.on("^GET /v1/health/node/.*ServiceID", deregister_first)
        assert cli("sync", *CLUSTER, env={"CONSUL_HTTP_ADDR": proxy.url}).code == 0
    assert (last_record(cli, gone)["checks"], last_record(cli, bare)["checks"]) == (None, [])


@full
def test_a_pass_over_many_nodes_reads_their_checks_at_once(box, cli, finished):
    entry, nodes = entry_id(finished), [f"many{number}" for number in range(201)]
    for node in nodes:
        check = {"CheckID": node, "Name": "tcp", "ServiceID": entry}
        service = {"ID": entry, "Service": "web"}
        box.consul.api.put(
            "/v1/catalog/register", {"Node": node, "Address": "127.0.0.1", "Service": service, "Check": check}
        )
    with Proxy(box.consul.server) as proxy:
        assert cli("sync", *CLUSTER, "--force", env={"CONSUL_HTTP_ADDR": proxy.url}).code == 0
    assert (proxy.count("/v1/health/node/"), proxy.count("/v1/health/state/any")) == (0, 1)
    records = [r for r in cli("history", "--json", "--limit", "0").json["records"] if r["id"] == entry]
    assert {r["node"]: [c["CheckID"] for c in r["checks"]] for r in records} == {node: [node] for node in nodes}
    assert "--node" in cli("restore", entry, "--yes").stderr
    assert cli("restore", entry, "--yes", "--node", "many7").code == 0 and listed(box, "many7", entry)
    for node in nodes:
        box.consul.api.put("/v1/catalog/deregister", {"Node": node})


def test_a_record_of_format_1_returns_critical(box, agent, cli, observer):
    cli.state_dir.mkdir()
    with closing(sqlite3.connect(cli.state_dir / "state.db")) as connection:
        connection.executescript((ROOT / "tests/state/format-1.sql").read_text().replace("host1", "bare"))
    [record] = cli("history", "--json").json["records"]
    assert (record["kind"], record["layers"], record["checks"]) == ("service", None, None)

    result = cli("restore", entry := record["id"], "--yes")
    assert result.code == 0 and "does not say whether" in result.stderr, result
    assert (observer.agent()[entry]["Port"], observer.catalog()[entry]["Tags"]) == (8080, ["v1"])
    assert [check["Status"] for check in checks(box, "bare", entry).values()] == ["critical"]
    observer.client.agent.service.deregister(entry)


@full
def test_maintenance_mode_returns_and_ends_as_before(box, agent, cli):
    agent.register(entry := unique("resting"), entry)
    agent.api.request("PUT", f"/v1/agent/service/maintenance/{entry}?enable=true&reason=disk")
    assert cli("remove", entry, "--yes").code == 0
    assert "maintenance" in cli("restore", entry, "--yes").stderr
    assert [c["Notes"] for c in checks(box, "bare", entry).values()] == ["disk"] and not routed(box, entry)
    agent.api.request("PUT", f"/v1/agent/service/maintenance/{entry}?enable=false")
    eventually(lambda: routed(box, entry), "it to take traffic")


@full
def test_it_refuses_what_it_cannot_read_write_or_reach_and_a_check_id_that_is_taken(box, agent, cli, observer, new_cli):
    check = {"CheckID": unique("shared"), "Name": "beats", "TTL": "1h"}
    agent.register(entry := unique("api"), "api", Check=check)
    assert cli("remove", entry, "--yes").code == 0

    result = cli(
        "restore", entry, "--yes", env={"CONSUL_HTTP_TOKEN": box.consul.create_token(policy("consul-plan")).secret}
    )
    assert result.code == 1 and 'service "api" { policy = "write" }' in result.stdout
    with Proxy(agent) as proxy:
        for path in ("agent/service/", "catalog/node-services/", "agent/checks"):
            proxy.clear()
            proxy.on(f"^GET /v1/{path}", respond(500, "No cluster leader"))
            assert cli("restore", entry, "--yes", env={"CONSUL_HTTP_ADDR": proxy.url}).code == 1
        assert not proxy.count("^PUT")
    assert "the agent on bare held" in new_cli(box, state_dir=cli.state_dir)("restore", entry, "--yes").stderr

    agent.register(other := unique("api"), "api", Check=check)
    assert "another check" in cli("restore", entry, "--yes").stderr
    assert entry not in observer.anywhere() and check["CheckID"] in checks(box, "bare", other)


@full
def test_a_ghost_returns_to_the_catalog_with_a_word_that_its_agent_will_remove_it(box, agent, cli, observer):
    box.consul.make_ghost(agent, entry := unique("ghost"), "ghost")
    assert cli("remove", entry, "--yes").code == 0
    result = cli("restore", entry, "--yes")
    assert result.code == 0 and "agent on bare will remove it again" in result.stderr
    assert entry not in observer.agent()


@full
@pytest.mark.timeout(300)
def test_nomad_replaces_the_checks_of_a_live_entry_that_was_restored(box, new_cli):
    cli, [allocation] = new_cli(box), box.run_job(web_job(name := unique("forced")))
    entry = f"_nomad-task-{allocation['ID']}-server-{name}-http"
    before = eventually(lambda: checks(box, "host1", entry), "its check").keys()
    box.host.nomad.pause()
    try:
        assert cli("remove", entry, "--yes", "--force", env={"NOMAD_ADDR": box.nomad.server.url}).code == 0
        result = cli("restore", entry, "--yes", env={"NOMAD_ADDR": box.nomad.server.url})
        assert result.code == 0 and "remove it again" not in result.stderr
        assert [check["Status"] for check in checks(box, "host1", entry).values()] == ["critical"] * len(before)
    finally:
        box.host.nomad.resume()
    eventually(
        lambda: (
            {key: c["Status"] for key, c in checks(box, "host1", entry).items()} == dict.fromkeys(before, "passing")
        ),
        "Nomad's own checks",
        timeout=200,
    )


def test_remove_takes_a_foreign_check_that_only_the_catalog_has(box, agent, cli):
    entry, token = unique("shop"), box.consul.create_token('service_prefix "" { policy = "write" }')
    live = {"CheckID": f"{entry}-live", "Name": "live", "TTL": "1h", "Status": "passing"}
    agent.register(entry, entry, Check=live)
    ghost = {"ID": f"{entry}-old", "Name": "old", "ServiceID": entry, "TTL": "1h"}
    agent.api.using(token.secret).put("/v1/agent/check/register", ghost)
    agent.api.put(f"/v1/agent/check/update/{ghost['ID']}", {"Status": "critical", "Output": SECRET})
    eventually(lambda: ghost["ID"] in checks(box, "bare", entry), "the check to be synced")
    box.consul.keep_ghosts(agent, entry)
    box.consul.revoke(token)
    agent.api.put(f"/v1/agent/check/deregister/{ghost['ID']}")
    assert not routed(box, entry)

    assert cli("remove", live["CheckID"], "--yes").code == 1
    box.consul.api.put("/v1/kv/consul-reconciler/paused", b"")
    paused = cli("remove", ghost["ID"], "--yes")
    box.consul.api.delete("/v1/kv/consul-reconciler/paused")
    assert paused.code == 1 and "paused" in paused.stderr and not routed(box, entry)

    result = cli("remove", ghost["ID"], stdin="y\n")
    assert result.code == 0 and f"Removed the check {ghost['ID']}" in result.stdout, result
    assert checks(box, "bare", entry).keys() == {live["CheckID"]} and routed(box, entry)
    record = last_record(cli, ghost["ID"])
    assert (record["kind"], record["reason"], record["registration"]["ServiceID"]) == ("check", "operator", entry)
    assert SECRET not in json.dumps(record)
    assert "no agent ran" in cli("restore", ghost["ID"], "--yes").stderr
    box.consul.restore_agent_token(agent)


@full
@pytest.mark.parametrize("kind", [Kind.TOKEN, Kind.NODE, Kind.NOMAD_SERVICE])
def test_other_kinds_are_shown_and_refused(cli, kind):
    key = str(uuid4())
    finding = Finding("bare", key, "web", None, Verdict.REMOVE, Reason.HOST_DEAD, "", kind=kind, record={"ID": key})
    Journal(Database(cli.state_dir)).begin([finding.ended(Outcome.REMOVED)])
    assert f"  {kind}  " in cli("history").stdout
    result = cli("restore", key, "--yes")
    assert result.code == 1 and "cannot be restored: it was" in result.stderr
    assert "`history` lists them" in cli("restore", "nothing").stderr
