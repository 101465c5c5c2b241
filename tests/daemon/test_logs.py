"""What an operator reads in the daemon's log and in the agents' logs."""

import asyncio
import os
import re
from pathlib import Path
from uuid import uuid4

import pytest

from reconciler.clients import nomad_events
from reconciler.clients.agents import connect
from reconciler.config.loading import load_settings
from reconciler.daemon import log_problems
from reconciler.model.policy import Scope
from reconciler.model.read import Fault, Unknown
from reconciler.model.report import Report
from tests.daemon.following import STREAM
from tests.support.certificates import make_tls
from tests.support.cluster_scope import HEARTBEAT, more_passes
from tests.support.policies import policy
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import web_job
from tests.support.wait import consistently, eventually

full = pytest.mark.full
BLAME = "revoked or expired"
# An election then takes as long as with Consul's defaults.
SLOW = {"consul_config": {"performance": {"raft_multiplier": 5}}, "server_config": {"server": {"raft_multiplier": 3}}}


def errors(daemon):
    return re.findall(r"^\S+ error .*", daemon.log, re.MULTILINE)


def summaries(daemon):
    return re.findall(r"^\S+ (\w+ after the boot .*)", daemon.log, re.MULTILINE)


@full
def test_a_good_token_is_not_blamed_while_an_agent_starts_and_a_revoked_one_is(new_sandbox, new_cli):
    box = new_sandbox(**SLOW)
    token = box.nomad.create_token(box.nomad.reconciler_policy)
    cli = new_cli(box, env={"NOMAD_TOKEN": token.secret})
    daemon, causes = cli.daemon(), set()

    def healthy():
        status, text = daemon.health()
        causes.add(text)
        return status == 200

    for agent in (box.host.consul, box.nomad.server):
        agent.stop()
        daemon.wait_healthy(503)
        agent.start(wait=False)
        said = [cli("plan").stderr]
        eventually(lambda said=said: said.append((plan := cli("plan")).stderr) or plan.code == 0, "a complete plan")
        eventually(healthy, "the daemon to recover")
        # Before 1.11, Consul goes on refusing for a while after it has a leader, which a new process cannot know.
        assert BLAME not in said[0] if agent is box.host.consul else BLAME not in "".join(said)
    assert not errors(daemon) and not any(BLAME in cause for cause in causes)
    assert "waiting for an agent" in daemon.log and "passes complete again" in daemon.log

    box.nomad.revoke(token)
    assert BLAME in cli("plan").stderr
    box.host.consul.register("wakes", "wakes")
    eventually(lambda: any(BLAME in line for line in errors(daemon)), "the daemon to name the token")


@full
def test_a_consul_that_starts_logs_few_errors_for_the_daemon(new_sandbox, new_cli):
    box = new_sandbox(nomad=False, **SLOW)
    consul, daemon = box.host.consul, new_cli(box).daemon("--no-nomad")
    consul.stop()
    daemon.wait_healthy(503)
    before = len(consul.log)
    consul.start(wait=False)
    daemon.wait_healthy()
    refused = re.findall(r"\[ERROR\].*Request error.*", consul.log[before:])
    assert len(refused) <= 15, refused


@full
def test_a_missing_right_is_named_as_soon_as_a_restarted_agent_accepts_the_token(new_sandbox, new_cli):
    box = new_sandbox(nomad=False)
    token = box.consul.create_token(box.consul.reconciler_policy + 'key "consul-reconciler/paused" { policy = "deny" }')
    cli = new_cli(box, env={"CONSUL_HTTP_TOKEN": token.secret})
    box.host.consul.stop()
    daemon = cli.daemon("--no-nomad", wait=False)
    eventually(lambda: "waiting for an agent" in daemon.log)
    box.host.consul.start()
    eventually(lambda: "add to its policy" in daemon.log, "the right to be named", timeout=20)


@full
def test_allocations_that_come_and_go_add_no_error_to_nomads_log(new_sandbox, new_cli, tmp_path):
    box = new_sandbox(tls=make_tls(tmp_path))
    box.run_job(web_job())
    node = new_cli(box).daemon()
    own = {"CONSUL_HTTP_TOKEN": box.consul.create_token(policy("consul-cluster")).secret}
    cluster = new_cli(box, env=own).daemon("--scope", "cluster")
    agents = {agent: len(agent.log) for agent in (box.host.nomad, box.nomad.server)}
    for purge in (False, True):
        allocations = box.run_job(web := web_job(count=3))
        eventually(lambda: node.metric("entries", reason="allocation_live") == 8, "the new entries to be judged")
        box.nomad.stop_job(web, purge=purge)
        eventually(lambda gone=allocations: not box.entries(*gone), "the entries to go")

    def none_logged():
        lines = [line for agent, start in agents.items() for line in agent.log[start:].splitlines()]
        assert not [line for line in lines if "[ERROR]" in line and re.search(r"\] +(http|client\.rpc)", line)]
        return True

    # Nomad finds a stream closed only when it writes to it, which it does at least every 30 s.
    consistently(none_logged, "no error for a request", seconds=65)
    assert not errors(node) and not errors(cluster)


def test_the_stream_is_opened_again_only_for_a_new_namespace(cluster, monkeypatch, request):
    monkeypatch.setattr(nomad_events, "_NAMESPACE_POLL", 0.05)
    name = f"new-{uuid4().hex[:8]}"

    async def follow(proxy):
        async def polls(count):
            enough = proxy.count("^GET /v1/namespaces") + count
            await asyncio.to_thread(eventually, lambda: proxy.count("^GET /v1/namespaces") >= enough)

        async with connect(load_settings(Path(os.devnull), {})) as agents, asyncio.TaskGroup() as tasks:
            stream = nomad_events.EventStream(agents.nomad, tasks, lambda _: None, lambda: None)
            stream.follow(["Allocation"])
            await polls(5)
            before = proxy.count(STREAM)
            cluster.nomad.api.put(f"/v1/namespace/{name}", {"Name": name})
            request.addfinalizer(lambda: cluster.nomad.api.delete(f"/v1/namespace/{name}"))
            await polls(5)
            stream.follow([])
        return before, proxy.count(STREAM)

    with Proxy(cluster.nomad.server) as proxy:
        for variable, value in (cluster.environment() | {"NOMAD_ADDR": proxy.url}).items():
            monkeypatch.setenv(variable, value)
        assert asyncio.run(follow(proxy)) == (1, 2)


def test_an_agent_that_is_out_of_reach_is_an_error_once_that_lasts(monkeypatch, caplog):
    away = Unknown(Fault.UNREACHABLE, "Consul cannot be reached", source="consul")
    problems = log_problems.ProblemLog()

    def levels(at, *found):
        monkeypatch.setattr(log_problems.time, "monotonic", lambda: at)
        caplog.clear()
        with caplog.at_level("INFO", "reconciler"):
            problems.note(Report(Scope.NODE, problems=found))
        return [record.levelname for record in caplog.records]

    assert [levels(at, away) for at in (0, 299, 300, 301)] == [["INFO"], [], ["ERROR"], []]
    assert levels(302) == ["INFO"]
    assert levels(303, Unknown(Fault.TOKEN, "the token is wrong", source="consul")) == ["ERROR"]


def test_a_hook_logs_no_error_for_a_nomad_that_is_not_up_and_names_a_wrong_token(cluster, cli):
    down = cli("startup", env={"NOMAD_ADDR": f"http://127.0.0.1:{cluster.ports.one()}"})
    assert down.code == 0 and "error" not in down.stderr and "going on without Nomad" in down.stderr
    wrong = cli("startup", env={"NOMAD_TOKEN": str(uuid4())})
    assert wrong.code == 1 and re.search(f"^error: .*{BLAME}", wrong.stderr, re.MULTILINE)


@full
def test_a_dry_run_says_of_nothing_that_it_was_removed(new_sandbox, new_cli):
    box = new_sandbox()
    cli, web = new_cli(box), web_job()
    [allocation] = box.run_job(web)
    stopping = cli("shutdown", "--force", "--dry-run", "--delay", "1s")
    box.nomad.stop_job(web)
    box.nomad.wait_for(web, "complete")
    box.consul.make_ghost(box.host.consul, ghost := f"_nomad-task-{allocation['ID']}-server-old-http", "old")
    daemon = cli.daemon("--dry-run")
    eventually(lambda: ghost in daemon.log, "the stale entry to be logged")
    synced = cli("sync", "--dry-run")
    for text in (daemon.log, stopping.stdout + stopping.stderr, synced.stdout + synced.stderr):
        assert "remove" in text and not re.search("removed|deregistered", text), text


@full
def test_one_line_after_a_boot_says_what_was_removed_and_what_is_back(new_sandbox, new_cli):
    box = new_sandbox(hosts=2, heartbeat=HEARTBEAT)
    cli, host, other = new_cli(box), *box.hosts
    box.nomad.api.put(f"/v1/node/{other.nomad.node_id}/eligibility", {"Eligibility": "ineligible"})
    stays, moves, ends = web_job("stays", host=host.name), web_job("moves"), web_job("ends")
    for job in (stays, moves, ends):
        box.run_job(job)
    box.nomad.api.put(f"/v1/node/{other.nomad.node_id}/eligibility", {"Eligibility": "eligible"})
    first = cli.daemon("--interval", "200ms")
    more_passes(first, 15)
    assert first.stop() == 0 and not summaries(first)

    host.nomad.power_cut()
    assert cli("shutdown", "--force").code == 0
    box.nomad.stop_job(ends)
    box.nomad.wait_for(stays, "lost")
    box.nomad.wait_for(moves, "lost")
    cli.reboot()
    host.nomad.start()
    box.nomad.wait_for(stays, "running")
    daemon = cli.daemon("--interval", "1500ms")
    [line] = eventually(lambda: summaries(daemon), "the summary")
    assert line.startswith("warning after the boot removed=6 back=2 moved=2 not_back=2 "), line
    assert line.endswith('not_back_services="ends, ends-group"')
    assert daemon.stop() == 0

    again = cli.daemon("--interval", "100ms")
    more_passes(again, 20)
    assert again.stop() == 0 and not summaries(again)
    cli.reboot()
    later = cli.daemon("--interval", "1h")
    assert eventually(lambda: summaries(later)) == ["info after the boot removed=0 back=0 moved=0 not_back=0"]
