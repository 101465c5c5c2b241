"""Each shipped policy is enough for its use, and none of its rules can be spared."""

import json
import re

import pytest

from reconciler.sandbox.wait import until
from tests.doctor.diagnosis import diagnose
from tests.support.policies import FOLDER, each_rule, policy, rules, without
from tests.support.wait import eventually

PAUSE = "/v1/kv/consul-reconciler/paused"
PAUSE_RULE = 'key "consul-reconciler/paused" { policy = "read" }'
COMMON = "\n".join(f'{resource}_prefix "" {{ policy = "write" }}' for resource in ("service", "node", "agent"))
DRAINS_ITSELF = {"leave_on_terminate": True, "client": {"drain_on_shutdown": {"deadline": "1m"}}}


@pytest.fixture(scope="module")
def job_host(new_job_host):
    return new_job_host()


@pytest.fixture
def cli(job_host, new_cli):
    return new_cli(job_host.box)


def names(result, rule):
    """A rule for the one name that was refused is as good as the one for the prefix, and read comes before write."""
    said = (result.stdout + result.stderr).replace('\\"', '"')
    resource = re.match(r"[a-z]+", rule)[0]
    return rule in said or re.search(rf'{resource}(_prefix)? "[^"]*" {{ policy = "read" }}', said)


def test_every_shipped_policy_is_in_the_manual_and_has_one_rule_to_a_line():
    manual = (FOLDER.parents[1] / "docs" / "acls.md").read_text()
    for file in FOLDER.glob("*.hcl"):
        assert file.name in manual
        assert all(rule.count("{") == rule.count("}") for rule in rules(file.stem))


def test_the_plan_policies_see_everything_and_can_remove_nothing(job_host, cli):
    entry, env = job_host.stale(), job_host.tokens(policy("consul-plan"), policy("nomad-read"))
    for scope in ("node", "cluster"):
        result = cli("plan", "--json", "--scope", scope, env=env)
        assert (result.code, result.json["warnings"]) == (3, [])
        assert result.verdicts([entry]) == {("remove", "allocation_finished")}
        assert result.verdicts(job_host.live) == {("keep", "allocation_live")}
    result = cli("sync", env=env)
    assert result.code == 1 and 'service "ended" { policy = "write" }' in result.stdout and entry in job_host.catalog()


def test_the_node_policies_remove_from_the_catalog_and_the_agent(job_host, cli):
    entry, env = job_host.stale(), job_host.tokens(policy("consul-node"), policy("nomad-read"))
    result = cli("sync", "--json", env=env)
    assert (result.code, result.json["warnings"]) == (0, []) and result.findings[entry]["outcome"] == "removed"
    job_host.box.host.consul.register("by-hand", "by-hand")
    assert cli("remove", "by-hand", "--yes", env=env).code == 0
    assert job_host.live <= job_host.catalog() and not {entry, "by-hand"} & job_host.catalog()


def test_the_node_policy_can_be_narrowed_to_one_host(job_host, cli):
    narrow = re.sub(r'(agent|node)_prefix ""', r'\1 "host1"', policy("consul-node"))
    entry, env = job_host.stale(), job_host.tokens(narrow, policy("nomad-read"))
    assert cli("sync", env=env).code == 0 and entry not in job_host.catalog()
    assert not diagnose(cli, **env).faults


def test_write_on_all_services_nodes_and_agents_with_no_kv_right_works(job_host, cli):
    entry, env = job_host.stale(), job_host.tokens(COMMON, policy("nomad-read"))
    result = cli("sync", env=env)
    assert result.code == 0 and PAUSE_RULE in result.stderr and entry not in job_host.catalog()
    assert not diagnose(cli, **env).expect("warning", "consul rights", PAUSE_RULE).faults


def test_a_token_for_some_services_removes_those_and_names_the_rule_for_the_rest(job_host, cli, tmp_path):
    mine, other = job_host.stale("team-api"), job_host.stale("billing")
    own = 'service_prefix "team-" { policy = "write" }'
    result = cli("sync", env=job_host.tokens(f"{policy('consul-plan')}\n{own}", policy("nomad-read")))
    assert result.code == 1 and 'service "billing" { policy = "write" }' in result.stdout
    assert mine not in job_host.catalog() and other in job_host.catalog()

    # With `include`, it need not even read the others.
    (config := tmp_path / "config.toml").write_text('include = { services = ["team-*"] }')
    env = job_host.tokens(without('service_prefix "" { policy = "read" }', "consul-plan") + own, policy("nomad-read"))
    mine = job_host.stale("team-api")
    assert cli("sync", "--config", config, env=env).code == 0 and mine not in job_host.catalog()
    assert not diagnose(cli, "--config", config, **env).faults


def consul_falls_short(job_host, cli, command, name, rule):
    entry, env = job_host.stale(), job_host.tokens(without(rule, name), policy("nomad-read"))
    if rule != PAUSE_RULE:
        result = cli(command, env=env)
        assert result.code == 1 and names(result, rule), result
    else:
        job_host.box.consul.api.put(PAUSE, b"")
        try:
            result = cli(command, "--json", env=env)
        finally:
            job_host.box.consul.api.delete(PAUSE)
        assert result.findings[entry]["verdict"] == "remove" and rule in result.stderr  # The pause went unseen.
    return diagnose(cli, **env)


@each_rule("consul-plan")
def test_plan_names_any_consul_rule_that_is_taken_out(job_host, cli, rule):
    assert rule in repr(consul_falls_short(job_host, cli, "plan", "consul-plan", rule))


@each_rule("consul-node")
def test_sync_names_any_consul_rule_that_is_taken_out(job_host, cli, rule):
    assert rule in repr(consul_falls_short(job_host, cli, "sync", "consul-node", rule))


@each_rule("nomad-read")
def test_plan_and_sync_name_any_nomad_rule_that_is_taken_out(job_host, cli, rule):
    env = job_host.tokens(policy("consul-node"), without(rule, "nomad-read"))
    for command in ("plan", "sync"):
        result = cli(command, env=env)
        assert result.code == 1 and rule in result.stderr, result
    assert job_host.live <= job_host.catalog()
    diagnose(cli, **env).expect("fault", "nomad rights", rule)


@pytest.fixture(scope="module")
def drained(new_module_sandbox):
    return new_module_sandbox(client_config=DRAINS_ITSELF)


def eligible(box):
    return box.host.nomad.node()["SchedulingEligibility"] == "eligible"


def with_nomad_rules(box, new_cli, text):
    until(lambda: not box.host.nomad.node()["DrainStrategy"], "the last drain to end")
    box.nomad.api.put(f"/v1/node/{box.host.nomad.node_id}/eligibility", {"Eligibility": "eligible"})
    consul, nomad = box.consul.create_token(policy("consul-node")), box.nomad.create_token(text)
    return new_cli(box, env={"CONSUL_HTTP_TOKEN": consul.secret, "NOMAD_TOKEN": nomad.secret})


def restart_under_the_daemon(box, cli):
    daemon = cli.daemon("--restore-eligibility")
    eventually(lambda: "following this node" in daemon.log)
    box.host.nomad.stop(timeout=60)
    box.host.nomad.start()
    return daemon


def test_the_drain_policy_restores_eligibility_and_drains(drained, new_cli):
    cli = with_nomad_rules(drained, new_cli, policy("nomad-drain"))
    daemon = restart_under_the_daemon(drained, cli)
    eventually(lambda: "node made eligible" in daemon.log and eligible(drained))
    assert cli("drain").code == 0 and not eligible(drained)


@each_rule("nomad-doctor")
def test_the_check_of_drain_on_shutdown_names_the_rule_that_is_taken_out(drained, new_cli, rule):
    whole = with_nomad_rules(drained, new_cli, policy("nomad-read", "nomad-doctor"))
    diagnose(whole).expect("warning", "drain_on_shutdown", "leave_on_interrupt")
    short = with_nomad_rules(drained, new_cli, without(rule, "nomad-read", "nomad-doctor"))
    diagnose(short).expect("skipped", "drain_on_shutdown", rule)


@each_rule("nomad-drain")
def test_drain_names_any_rule_that_is_taken_out(drained, new_cli, rule):
    result = with_nomad_rules(drained, new_cli, without(rule, "nomad-drain"))("drain", "--deadline", "1m")
    # With no rule for nodes at all, the read is refused first.
    assert result.code == 1 and rule.replace("write", "read") in result.stderr, result


@pytest.mark.full
def test_drain_and_eligibility_name_node_write_when_the_token_only_reads(drained, new_cli):
    cli, rule = with_nomad_rules(drained, new_cli, policy("nomad-read")), 'node { policy = "write" }'
    result = cli("drain")
    assert result.code == 1 and rule in result.stderr and eligible(drained)
    daemon = restart_under_the_daemon(drained, cli)
    eventually(lambda: rule in "".join(json.loads(daemon.health()[1])["causes"]), "/health to name the rule")
    assert not eligible(drained)
