"""`explain` and `remove`, on real agents."""

import subprocess
from uuid import uuid4

import pytest

from reconciler.entries.explain import RULES
from reconciler.model.finding import Reason
from tests.doctor.diagnosis import unique
from tests.support.ghosts import make_nomad_ghost
from tests.support.observer import Observer
from tests.support.policies import policy
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually

PAUSE = "/v1/kv/consul-reconciler/paused"


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    box = new_module_sandbox()
    box.add_host(nomad=False)
    return box


@pytest.fixture
def cli(box, new_cli):
    return new_cli(box)


@pytest.fixture
def observer(box):
    return Observer(box.host.consul)


@pytest.fixture(scope="module")
def live(box):
    """The allocation, and its task's entry."""
    [allocation] = box.run_job(web_job("web"))
    eventually(lambda: box.consul.api.get("/v1/health/checks/web"), "the catalog to have its check")
    eventually(lambda: box.consul.api.get("/v1/health/service/web", passing=True), "the task to listen")
    return allocation["ID"], f"_nomad-task-{allocation['ID']}-server-web-http"


def forgotten(box):
    """An entry of an allocation that Nomad does not know, in the catalog only."""
    return make_nomad_ghost(box, f"_nomad-task-{uuid4()}-server-old-http", "old")


def test_every_reason_has_its_rule():
    assert set(RULES) == set(Reason)


def test_explain_gives_each_witness_the_rule_and_what_would_change_it(cli, live):
    allocation, entry = live
    result = cli("explain", "server-web", "--json")
    assert result.code == 0 and result.verdicts([entry]) == {("keep", "allocation_live")}
    said = result.json["explanation"]
    assert f"{allocation} of job web" in said["nomad"] and "task server is running" in said["nomad"]
    assert said["agent"] == "holds it" and said["catalog"].startswith("has it") and said["host"].startswith("serves")
    assert "complete or failed" in said["would_change"]
    text = cli("explain", entry).stdout
    assert all(words in text for words in said.values())
    assert not cli.state_dir.exists()


@pytest.mark.full
def test_explain_lists_the_candidates_for_a_part_that_is_not_unique(cli, live):
    result = cli("explain", live[0][:8])
    assert result.code == 2 and "matches 2 entries" in result.stderr and live[1] in result.stderr
    result = cli("explain", "no-such-entry")
    assert result.code == 1 and "--scope cluster" in result.stderr
    assert cli("explain", "").code == 2


def test_explain_never_takes_a_failed_read_for_an_answer(box, cli, live):
    result = cli("explain", live[1], "--json", env={"NOMAD_ADDR": f"http://127.0.0.1:{box.ports.one()}"})
    assert result.code == 1 and result.json["explanation"]["nomad"].startswith("unknown: ")
    blind = box.consul.create_token('agent_prefix "" { policy = "read" }\nnode_prefix "" { policy = "read" }').secret
    result = cli("explain", live[1], env={"CONSUL_HTTP_TOKEN": blind})
    assert result.code == 1 and 'service_prefix "" { policy = "read" }' in result.stderr


def test_a_stale_entry_is_explained_removed_without_force_and_then_found_in_the_journal(box, cli, observer):
    entry = forgotten(box)
    said = cli("explain", entry, "--json").json["explanation"]
    assert said["agent"] == "does not hold it" and said["nomad"].startswith("does not know")
    assert cli("remove", entry, "--yes").code == 0 and entry not in observer.anywhere()
    result = cli("explain", entry[12:20])
    assert result.code == 0 and "removed (operator)" in result.stdout and "catalog_ghost" in result.stdout


def test_remove_asks_first(box, cli, observer):
    box.host.consul.register(entry := unique("billing"), "billing")
    for answer in ("n\n", ""):
        result = cli("remove", entry, stdin=answer)
        assert result.code == 1 and "from the agent and the catalog" in result.stderr
        assert entry in observer.everywhere()
    assert cli("remove", entry[-8:], stdin="y\n").code == 0 and entry not in observer.anywhere()


def test_remove_with_yes_takes_only_a_whole_id(box, cli, observer):
    entry = unique("api")
    for name in (entry, f"{entry}-2"):
        box.host.consul.register(name, "api")
    assert cli("remove", entry, "--yes").code == 0
    assert cli("remove", entry, "--yes").code == 2
    assert entry not in observer.anywhere() and f"{entry}-2" in observer.everywhere()


def test_remove_takes_the_sidecar_along_whatever_the_id_holds(box, cli, observer):
    entry = f"{unique('mesh')} #1?"
    box.host.consul.register(entry, "mesh", Port=1, Connect={"SidecarService": {"Port": 2}})
    result = cli("remove", entry, "--yes", "--json")
    assert {key: f["outcome"] for key, f in result.findings.items()} == dict.fromkeys(
        [entry, f"{entry}-sidecar-proxy"], "removed"
    )
    assert not result.findings.keys() & observer.anywhere()


def test_remove_honours_dry_run_and_the_pause(box, cli, observer):
    entry = forgotten(box)
    result = cli("remove", entry, "--yes", "--force", env={"CONSUL_RECONCILER_DRY_RUN": "true"})
    assert result.code == 3 and "Would remove" in result.stdout
    box.consul.api.put(PAUSE, b"")
    try:
        result = cli("remove", entry, "--yes")
    finally:
        box.consul.api.delete(PAUSE)
    assert result.code == 1 and "paused" in result.stderr and entry in observer.catalog()


def test_remove_names_the_rule_that_the_token_lacks(box, cli, observer):
    entry = forgotten(box)
    result = cli(
        "remove", entry, "--yes", env={"CONSUL_HTTP_TOKEN": box.consul.create_token(policy("consul-plan")).secret}
    )
    assert result.code == 1 and 'service "old" { policy = "write" }' in result.stdout and entry in observer.catalog()


def test_remove_refuses_whatever_is_not_proven_stale(box, cli, observer, live, tmp_path):
    entry = live[1]
    (config := tmp_path / "config.toml").write_text('exclude = { services = ["web"] }')
    hidden = box.nomad.create_token('node { policy = "read" }').secret
    for reason, args, env in (
        ("allocation_live", [], {}),
        ("allocation_live", ["--config", config], {}),
        ("nomad_unavailable", [], {"NOMAD_ADDR": f"http://127.0.0.1:{box.ports.one()}"}),
        ("nomad_unavailable", ["--no-nomad"], {}),
        ("allocation_hidden", [], {"NOMAD_TOKEN": hidden}),
    ):
        result = cli("remove", entry, "--yes", *args, env=env)
        assert result.code == 1 and reason in result.stderr and "--force" in result.stderr, result
        assert entry in observer.everywhere()


def test_remove_looks_again_after_the_answer(box, cli, observer):
    entry = forgotten(box)
    env = {"NOMAD_ADDR": box.nomad.server.url}
    with cli.popen("remove", entry, env=env, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert "To remove" in process.stderr.readline()
        # Nomad's own sweep would remove an unknown entry from the agent.
        box.host.nomad.pause()
        try:
            box.host.consul.register(entry, "old", Port=box.host.consul.port)
            said = process.communicate("y\n", timeout=120)[1]
            assert process.returncode == 1 and "still_serving" in said and entry in observer.everywhere()
        finally:
            box.host.nomad.resume()


def test_force_removes_a_live_entry_and_the_journal_says_so(box, cli, observer):
    [allocation] = box.run_job(web_job(name := unique("forced")))
    entry = f"_nomad-task-{allocation['ID']}-server-{name}-http"
    result = cli("remove", entry, "--yes", "--force", "--json")
    assert result.code == 0 and result.findings[entry]["outcome"] == "removed"
    [record] = cli("history", "--json").json["records"]
    assert record["detail"].startswith("forced by an operator (allocation_live") and record["registration"]["Port"]


def test_node_chooses_among_equal_ids_and_this_node_is_cleared_through_its_agent(box, cli, observer):
    entry, far = unique("cache"), box.hosts[1].consul
    box.host.consul.register(entry, "cache")
    box.consul.make_ghost(far, entry, "cache")
    result = cli("remove", entry, "--yes", "--scope", "cluster")
    assert result.code == 2 and "--node" in result.stderr
    said = cli("explain", entry, "--node", "host2", "--json").json
    assert said["scope"] == "cluster" and "only node scope on host2" in said["explanation"]["agent"]
    assert "no node 'host9'" in cli("explain", entry, "--node", "host9").stderr

    result = cli("remove", entry, "--yes", "--node", "host2")
    assert result.code == 0 and "run `remove` there" in result.stderr
    assert entry not in observer.catalog("host2") and entry in observer.everywhere()
    assert cli("remove", entry, "--yes", "--scope", "cluster").code == 0 and entry not in observer.anywhere()
