"""A task dies. What its entries do depends on whether a Nomad client could bring it back."""

import asyncio
import itertools
import math
import os
import signal
from pathlib import Path

import pytest

from reconciler.clients.agents import connect
from reconciler.config.loading import load_settings
from reconciler.host.process_table import read_process_table
from reconciler.model.mode import Mode
from reconciler.state.database import Database
from reconciler.sweep.sweep import Sweep
from tests.scenarios.faults import SLEEP, portless_job, wait_status
from tests.scenarios.watching import LIVE, UNCONFIRMED, Watcher, removals
from tests.support.cluster_scope import HEARTBEAT, more_passes
from tests.support.layouts import also_with_workload_identity
from tests.support.observer import Observer
from tests.support.proxy import Proxy
from tests.support.sandbox.docker import BUSYBOX
from tests.support.sandbox.jobs import SECOND, group, job, service, shaped_job, task, web_job
from tests.support.wait import eventually

# With these, only a look at the processes can lead to a removal within the test's time.
RARE_PASSES = ("--interval", "1h", "--grace", "1h")


def settled_daemon(cli, entries):
    daemon = cli.daemon(*RARE_PASSES)
    eventually(lambda: daemon.metric("entries", reason="allocation_live") == len(entries), "it to see the entries")
    return daemon


def pid_of_task(host, allocation, name):
    marker = f"NOMAD_TASK_NAME={name}\0".encode()
    return next(pid for pid in host.tasks()[allocation["ID"]] if marker in Path(f"/proc/{pid}/environ").read_bytes())


@also_with_workload_identity
def test_with_no_client_and_no_nomad_api_only_the_dead_tasks_entries_go_and_the_client_brings_them_back(
    new_sandbox, new_cli, nomad_version
):
    box = new_sandbox(separate_consul_server=True, nomad_version=nomad_version)
    tasks = [task("server", services=[service("web")]), task("logs", services=[service("logs", None)], command=SLEEP)]
    restarts = {"Attempts": 5, "Delay": SECOND, "Interval": 600 * SECOND, "Mode": "delay"}
    [allocation] = box.run_job(job("web", group(tasks=tasks, services=[service("both", None)], RestartPolicy=restarts)))
    host, cli, seen = box.host, new_cli(box), Observer(box.host.consul)
    entries = box.entries(allocation)
    [web] = (entry for entry in entries if "-server-" in entry)
    daemon = settled_daemon(cli, entries)

    box.nomad.server.pause()  # It takes connections, and never answers.
    host.nomad.kill()
    os.kill(pid_of_task(host, allocation, "server"), signal.SIGKILL)
    eventually(lambda: web not in seen.anywhere(), "the dead task's entry to go")
    assert removals(cli) == {web: {"task_dead"}}
    assert entries - {web} <= seen.everywhere()

    host.kill_tasks(allocation["ID"])
    eventually(lambda: not entries & seen.anywhere(), "the other entries to go")
    assert removals(cli) == {entry: {"task_dead"} for entry in entries}
    eventually(lambda: daemon.metric("removals_total", reason="task_dead", outcome="removed") == 3, "the count")

    box.nomad.server.resume()
    host.nomad.start()
    eventually(lambda: entries <= seen.everywhere(), "the client to run and register them again")


@also_with_workload_identity
def test_entries_go_when_nomad_and_its_tasks_die_though_the_servers_wait_for_days(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True, heartbeat=HEARTBEAT)
    waiting = web_job()
    waiting["TaskGroups"][0]["Disconnect"] = {"LostAfter": 72 * 3600 * SECOND}
    allocations, cli = box.run_job(waiting), new_cli(box)
    entries = box.entries(*allocations)
    settled_daemon(cli, entries)

    box.host.nomad.power_cut()
    eventually(lambda: not entries & Observer(box.host.consul).anywhere(), "the entries to go")
    assert removals(cli) == {entry: {"task_dead"} for entry in entries}
    assert not entries & cli("plan", "--json").findings.keys(), "what is dead is not missing"
    wait_status(box, allocations, "unknown")


def test_a_client_that_dies_in_mid_pass_is_not_taken_to_be_the_server_beside_it(
    new_sandbox, new_cli, tmp_path, monkeypatch
):
    """The passes run in this process, so that the death falls between the reads of the sockets and the processes."""
    box = new_sandbox(separate_consul_server=True)
    entries = box.entries(*box.run_job(portless_job()))
    settings = load_settings(None, {}, new_cli(box).environment())

    async def one_pass():
        async with connect(settings, math.inf) as agents:
            await Sweep(settings, agents, Database(tmp_path)).run(Mode())

    def after_a_power_cut(unrelated):
        box.host.nomad.power_cut()
        return read_process_table(unrelated)

    asyncio.run(one_pass())
    with monkeypatch.context() as patch:
        patch.setattr("reconciler.sweep.observe.host.read_process_table", after_a_power_cut)
        asyncio.run(one_pass())
    asyncio.run(one_pass())
    assert not entries & Observer(box.host.consul).anywhere()


def test_nothing_is_deleted_once_a_clients_process_has_started_though_it_does_not_listen_yet(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    client, entries = box.host.nomad, box.entries(*box.run_job(portless_job()))
    cli = new_cli(box, env={"NOMAD_ADDR": box.nomad.server.url})
    assert cli("sync").code == 0
    client.power_cut()
    assert cli("plan", "--json").verdicts(entries) == {("remove", "task_dead")}

    reads = itertools.count(1)

    def start_the_client(request, forward):
        if next(reads) == 2:  # The checks are read again for the journal, between the plan and the delete.
            client.start(wait=False)
            client.pause()
        return forward()

    with Proxy(box.host.consul) as proxy:
        proxy.on("^GET /v1/agent/checks", start_the_client)
        result = cli("sync", "--json", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert entries <= Observer(box.host.consul).everywhere()
    assert "the Nomad client has started meanwhile" in result.findings[min(entries)]["detail"]


@also_with_workload_identity
def test_a_dead_task_that_its_living_client_calls_running_is_reported_and_stays(new_sandbox, new_cli):
    box = new_sandbox()
    [allocation] = box.run_job(web_job())
    entries, cli = box.entries(allocation), new_cli(box, env={"NOMAD_ADDR": box.nomad.server.url})
    watcher = Watcher(cli)
    watcher.wait_for(entries, LIVE)

    box.host.nomad.pause()
    box.host.kill_tasks(allocation["ID"])
    watcher.wait_for(entries, ("keep", "allocation_stuck"))
    assert watcher.daemon.metric("entries", reason="allocation_stuck") == 2
    synced = cli("sync", "--json")
    assert (synced.code, synced.verdicts(entries)) == (0, {("keep", "allocation_stuck")})
    assert f"nomad alloc stop -namespace default {allocation['ID']}" in synced.findings[min(entries)]["detail"]
    assert not removals(cli)

    box.host.nomad.resume()
    eventually(lambda: watcher.daemon.metric("entries", reason="allocation_stuck") == 0, "the client to notice")


@pytest.mark.full
def test_a_daemon_sees_the_end_of_a_task_that_started_after_its_allocation_was_read(new_sandbox, new_cli):
    box = new_sandbox(nomad_acls=False)
    waits = {"EmbeddedTmpl": '{{ with nomadVar "nomad/jobs" }}{{ end }}', "DestPath": "local/waits"}
    warm = task("warm", command=["/bin/true"], Lifecycle={"Hook": "poststart"}, Templates=[waits])
    [allocation] = box.run_job(job("web", group(tasks=[task(services=[service("web")]), warm])))
    with Proxy(box.host.nomad) as proxy:
        new_cli(box).daemon("--interval", "1h", env={"NOMAD_ADDR": proxy.url})
        proxy.requests.clear()
        box.nomad.api.put("/v1/var/nomad/jobs", {"Items": {"go": "on"}})
        eventually(lambda: proxy.count(f"GET /v1/allocation/{allocation['ID']}"), "it to be read again", timeout=30)


def test_the_entry_of_a_poststart_task_that_has_ended_goes_from_the_catalog(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    done = box.folder / "done"
    waits = ["/bin/sh", "-c", f"until [ -e {done} ]; do sleep 0.1; done"]
    warm = task("warm", services=[service("warm", None)], command=waits, Lifecycle={"Hook": "poststart"})
    [allocation] = box.run_job(job("web", group(tasks=[task(services=[service("web")]), warm])))
    entries = eventually(lambda: len(found := box.entries(allocation)) == 2 and found, "both services")
    [ghost] = (entry for entry in entries if "-warm-" in entry)
    # Registered again with a token that is then revoked, so that Nomad can take it only off the agent.
    token = box.consul.create_token('service_prefix "" { policy = "write" }')
    own = box.host.consul.services()[ghost]
    box.host.consul.register(ghost, "warm", token=token.secret, Meta=own["Meta"], Address=own["Address"])
    box.consul.keep_ghosts(box.host.consul, "warm")
    box.consul.revoke(token)
    done.touch()
    eventually(lambda: ghost not in box.host.consul.services(), "Nomad to take it off the agent")
    eventually(lambda: box.nomad.api.get(f"/v1/allocation/{allocation['ID']}")["TaskStates"]["warm"]["State"] == "dead")
    assert ghost in box.consul.catalog(box.host.name)

    cli = new_cli(box)
    assert cli("sync").code == 0
    assert removals(cli) == {ghost: {"task_stopped"}}
    assert box.entries(allocation) == entries - {ghost}


@pytest.mark.full
def test_a_task_that_outlives_its_executor_and_a_wiped_client_is_held_with_no_state(new_sandbox, new_cli):
    box = new_sandbox(nomad_version="1.6.3", heartbeat=HEARTBEAT)
    host, allocations = box.host, box.run_job(portless_job())
    entries, [pid] = box.entries(*allocations), host.tasks()[allocations[0]["ID"]]
    box.consul.revoke(host.nomad.consul_token)
    host.nomad.forget()
    os.kill(os.getsid(pid), signal.SIGKILL)
    host.nomad.start()
    wait_status(box, allocations, "lost")

    held = new_cli(box)("sync", "--json", "--grace", "0")
    assert held.verdicts(entries) == {UNCONFIRMED}
    assert "whose executor was killed" in held.findings[min(entries)]["detail"]

    host.kill_tasks(allocations[0]["ID"])
    eventually(lambda: new_cli(box)("sync", "--grace", "0") and not box.entries(*allocations), "the entry to go")


@pytest.mark.full
def test_the_tasks_of_a_crashed_client_that_only_uses_this_hosts_consul_agent_keep_their_entries(new_sandbox, new_cli):
    box = new_sandbox(containers=True, hosts=0, heartbeat=HEARTBEAT)
    server_box = box.add_host("box", nomad=False)
    borrowed = {"consul": {"address": f"{server_box.address}:{server_box.consul.port}"}}
    worker = box.add_host("worker", client_config=borrowed)
    allocations = box.nomad.run(shaped_job("no_port", "web"))
    entries = eventually(lambda: len(found := box.entries(*allocations)) == 2 and found, "its services")
    assert entries <= server_box.consul.services().keys()
    cli = new_cli(box, server_box)
    watcher = Watcher(cli)
    watcher.wait_for(entries, LIVE)

    worker.nomad.kill()
    wait_status(box, allocations, "lost")
    more_passes(watcher.daemon)
    watcher.outlast_grace()
    assert not removals(cli)
    assert watcher.verdicts(entries) == {UNCONFIRMED}
    assert "may be on another host" in cli("plan", "--json").findings[min(entries)]["detail"]


@pytest.mark.full
def test_a_container_that_hides_its_mounts_by_chroot_keeps_its_entries_when_the_client_dies(new_sandbox, new_cli):
    box = new_sandbox(containers=True)
    jailed, plain = shaped_job("no_port", "jailed"), shaped_job("exec", "plain")
    script = f"b={BUSYBOX}; $b mkdir -p /jail/bin && $b cp $b /jail/bin && exec $b chroot /jail $b sleep 3600"
    jailed["TaskGroups"][0]["Tasks"][0]["Config"] |= {"init": False, "args": ["sh", "-c", script]}
    [alive], [dead] = box.run_job(jailed), box.run_job(plain)
    [pid] = eventually(lambda: len(pids := box.host.tasks()[alive["ID"]]) == 1 and pids, "one process")
    eventually(lambda: not Path(f"/proc/{pid}/mountinfo").read_text(), "it to chroot")
    kept, gone, cli = box.entries(alive), box.entries(dead), new_cli(box, box.host)
    settled_daemon(cli, kept | gone)

    box.host.nomad.kill()
    box.host.kill_tasks(dead["ID"])
    eventually(lambda: not box.entries(dead), "the dead task's entries to go")
    assert removals(cli).keys() == gone
    assert box.entries(alive) == kept
