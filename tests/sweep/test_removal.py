"""Apply and verify, the brakes, and the state, on real agents."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from reconciler.state.database import FORMAT, Database
from reconciler.state.journal import Journal
from tests.support.proxy import Proxy, respond, rewrite

READ_ONLY = """
agent_prefix "" { policy = "read" }
node_prefix "" { policy = "read" }
service_prefix "" { policy = "read" }
"""
REMOVED = {("remove", "allocation_finished")}


def outcomes(result):
    return {key: finding["outcome"] for key, finding in result.findings.items()}


def test_plan_changes_nothing_and_sync_removes_journals_and_logs_the_registration(bare_host, sweep):
    stale, ghost = bare_host.stale(Tags=["v1"], Meta={"team": "a"}, Port=81), bare_host.ghost()
    bare_host.stale("billing", key="billing-1")

    planned = sweep("plan", env={"CONSUL_HTTP_TOKEN": bare_host.box.consul.create_token(READ_ONLY).secret})
    assert planned.code == 3
    assert planned.stdout.splitlines()[1].startswith("remove")
    assert "2 to remove, 1 kept" in planned.stdout
    assert bare_host.observer.catalog().keys() == {stale, ghost, "billing-1"}
    assert not sweep.state_dir.exists()

    result = sweep("sync", "--json", "--log-format", "json")
    assert (result.code, result.json["version"], result.json["complete"]) == (0, 1, True)
    assert outcomes(result) == {stale: "removed", ghost: "removed", "billing-1": None}
    assert (result.findings[stale]["layers"], result.findings[ghost]["layers"]) == (["agent", "catalog"], ["catalog"])
    assert bare_host.observer.anywhere() == {"billing-1"}
    [logged] = [line for line in map(json.loads, result.stderr.splitlines()) if line["id"] == stale]
    [record] = Journal(Database(sweep.state_dir)).records(entry_id=stale).value
    assert logged["registration"] == record.registration
    assert (record.outcome, record.registration["Tags"], record.registration["Port"]) == ("removed", ["v1"], 81)
    assert "Nothing is stale" in sweep("sync").stdout


def test_the_files_dry_run_include_and_exclude_leave_entries_alone(bare_host, sweep, tmp_path):
    web, legacy, api = bare_host.stale("web"), bare_host.stale("web-legacy"), bare_host.stale("api")
    config = tmp_path / "config.toml"
    selection = 'include = { services = ["web*"] }\nexclude = { services = ["*-legacy"] }\n'
    config.write_text("dry_run = true\n" + selection)
    assert sweep("sync", "--config", config).code == 3
    assert bare_host.observer.everywhere() == {web, legacy, api}

    config.write_text(selection)
    result = sweep("sync", "--json", "--config", config)
    assert (result.code, result.verdicts([legacy, api])) == (0, {("keep", "excluded")})
    assert bare_host.observer.anywhere() == {legacy, api}


def test_one_entry_that_the_token_cannot_remove_does_not_stop_the_others(bare_host, sweep):
    allowed, refused = {bare_host.stale("web"), bare_host.ghost("web")}, {bare_host.stale("db"), bare_host.ghost("db")}
    token = bare_host.box.consul.create_token(READ_ONLY + 'service "web" { policy = "write" }')
    for _ in range(2):
        result = sweep("sync", "--json", env={"CONSUL_HTTP_TOKEN": token.secret})
    assert (result.code, outcomes(result)) == (1, dict.fromkeys(refused, "failed"))
    assert all('service "db" { policy = "write" }' in result.findings[key]["detail"] for key in refused)
    assert bare_host.observer.anywhere() == refused
    # Failing again does not fill the journal.
    assert sorted(r.id for r in Journal(Database(sweep.state_dir)).records().value) == sorted(allowed | refused)


def test_a_sidecar_goes_without_its_parent_and_before_it(bare_host, sweep):
    def sidecar(parent):
        proxy = {"DestinationServiceName": "web", "DestinationServiceID": parent}
        return bare_host.stale(
            "web-sidecar-proxy", f"{parent}-sidecar-proxy", Kind="connect-proxy", Port=82, Proxy=proxy
        )

    parents = [bare_host.stale() for _ in range(3)]
    sidecars = {*map(sidecar, parents), sidecar(bare_host.entry_id("gone"))}
    with Proxy(bare_host.host.consul) as proxy:
        assert sweep("sync", env={"CONSUL_HTTP_ADDR": proxy.url}).code == 0
    order = [request.target.rpartition("/")[2] for request in proxy.requests if "deregister" in request.target]
    assert (set(order[:4]), set(order[4:])) == (sidecars, set(parents))
    assert not bare_host.observer.anywhere()


def test_an_application_whose_token_died_is_reported_as_only_in_the_catalog(bare_host, sweep):
    bare_host.ghost("billing", key="billing-1")
    result = sweep("sync")
    assert (result.code, bare_host.observer.catalog().keys()) == (0, {"billing-1"})
    assert "billing-1" in result.stdout
    assert "only in the catalog" in result.stdout


def test_the_pause_key_holds_every_removal_even_when_it_cannot_be_read(bare_host, sweep):
    stale = bare_host.stale()
    bare_host.observer.client.kv.put("consul-reconciler/paused", "")
    result = sweep("sync", "--json", "--force")
    assert (result.code, result.verdicts([stale])) == (3, {("hold", "paused")})
    with Proxy(bare_host.host.consul) as proxy:
        for failure in (respond(500, "No cluster leader"), respond(404, "no such page")):
            proxy.on("/v1/kv/", failure)
            result = sweep("sync", "--json", env={"CONSUL_HTTP_ADDR": proxy.url})
            assert (result.code, result.verdicts([stale])) == (1, {("hold", "paused")})

    blind = bare_host.box.consul.create_token(READ_ONLY + 'service "web" { policy = "write" }')
    result = sweep("sync", env={"CONSUL_HTTP_TOKEN": blind.secret})
    assert (result.code, bare_host.observer.anywhere()) == (0, set())
    assert "pausing is not available" in result.stderr


def test_an_entry_that_keeps_coming_back_gets_three_tries_and_then_advice(bare_host, sweep):
    key, seen = bare_host.entry_id("web"), []
    for _ in range(4):
        bare_host.stale(key=key)
        result = sweep("sync", "--json")
        seen.append((result.findings[key]["outcome"], result.code))
    assert seen == [("removed", 0)] * 3 + [("returned", 1)]
    assert "restart that Nomad client" in result.findings[key]["detail"]
    assert key in bare_host.observer.everywhere()


def test_an_id_is_text_and_never_a_path_to_another_service(bare_host, sweep):
    odd = {
        bare_host.stale(key=bare_host.entry_id(part)) for part in ("a b", "a/b", "a?b=c", "a#b", "a%2Fb", "caf\u00e9")
    }
    bare_host.stale("victim", key="victim")
    trap = bare_host.stale(key=f"_nomad-task-{bare_host.finished}-x/../victim")
    result = sweep("sync", "--json")
    assert outcomes(result) == dict.fromkeys(odd, "removed") | {trap: "failed", "victim": None}
    assert bare_host.observer.anywhere() == {trap, "victim"}
    # No API can take the trap off the agent.
    bare_host.host.consul.kill()
    shutil.rmtree(bare_host.host.consul.data_dir / "services")
    bare_host.host.consul.start()


def test_the_agents_200_does_not_count_as_a_removal(bare_host, sweep):
    stale = bare_host.stale()
    with Proxy(bare_host.host.consul) as proxy:
        proxy.on("^PUT ", respond(200, "{}"))
        result = sweep("sync", "--json", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert (result.code, outcomes(result)) == (1, {stale: "failed"})


def test_an_entry_that_changed_since_it_was_read_survives_the_catalog_delete(bare_host, sweep):
    changed, other = bare_host.ghost(), bare_host.ghost()

    def register_first(request, forward):
        bare_host.stale(key=changed, Tags=["new"])
        return forward()

    with Proxy(bare_host.host.consul) as proxy:
        proxy.on("^PUT /v1/txn", register_first)
        result = sweep("sync", "--json", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert outcomes(result) == {changed: "failed", other: "removed"}
    assert bare_host.observer.catalog().keys() == {changed}


def test_many_entries_go_within_the_connection_budget_with_tokens_in_headers(bare_host, sweep):
    token = bare_host.box.consul.create_token('service_prefix "" { policy = "write" }')
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: bare_host.stale(token=token.secret), range(150)))
    bare_host.box.consul.keep_ghosts(bare_host.host.consul, "web")
    bare_host.box.consul.revoke(token)  # So the agent's own catalog deletes fail, and transactions must do it.
    with Proxy(bare_host.host.consul) as proxy:
        assert sweep("sync", env={"CONSUL_HTTP_ADDR": proxy.url}).code == 0
    assert not bare_host.observer.anywhere()
    assert proxy.connections <= 8
    assert (proxy.count("^PUT /v1/txn"), proxy.count("/v1/catalog/deregister")) == (3, 0)
    assert not proxy.count(sweep.env["CONSUL_HTTP_TOKEN"])


def test_newer_consuls_answers_are_understood(bare_host, sweep):
    """A proxy stands in for Consul 1.11 and later, which cannot run here."""
    stale = bare_host.stale()

    def gone_already(request, forward):
        forward()
        return respond(404, f'Unknown service ID "{stale}". Ensure that the service ID is passed.')(request, forward)

    with Proxy(bare_host.host.consul) as proxy:
        proxy.on("/deregister/", gone_already)
        assert sweep("sync", env={"CONSUL_HTTP_ADDR": proxy.url}).code == 0
        assert not bare_host.observer.anywhere()

        proxy.on("/v1/agent/services", rewrite(headers={"X-Consul-Results-Filtered-By-ACLs": "true"}))
        result = sweep("sync", env={"CONSUL_HTTP_ADDR": proxy.url})
        assert (result.code, "cannot see every service" in result.stderr) == (1, True)

        proxy.on("/v1/agent/self", rewrite(lambda me: me | {"Config": me["Config"] | {"Partition": "team"}}))
        assert "only the default partition" in sweep("sync", env={"CONSUL_HTTP_ADDR": proxy.url}).stderr


@pytest.mark.parametrize("damage", ["corrupt", "not a folder", "newer", "locked"])
def test_a_state_that_cannot_be_used_is_reported_and_stops_no_removal_with_proof(bare_host, sweep, damage):
    file = sweep.state_dir / "state.db"
    if damage == "not a folder":
        sweep.state_dir.write_text("")
    else:
        sweep.state_dir.mkdir()
        file.write_bytes(b"not a database" * 100 * (damage == "corrupt"))
    connection = sqlite3.connect(file if damage in {"newer", "locked"} else ":memory:", isolation_level=None)
    connection.execute("BEGIN EXCLUSIVE" if damage == "locked" else f"PRAGMA user_version = {FORMAT + 1}")
    stale = bare_host.stale()
    result = sweep("sync", "--json")
    assert (result.code, result.verdicts([stale]), bare_host.observer.anywhere()) == (0, REMOVED, set())
    assert "warning: the state file" in result.stderr
    if damage == "newer":
        assert connection.execute("SELECT count(*) FROM sqlite_master").fetchone() == (0,)
    connection.close()
