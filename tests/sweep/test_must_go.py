"""What Nomad leaves behind. Each test ends before Nomad's own sweep could act, or has taken its token away."""

import signal

import pytest

from tests.support.layouts import also_with_workload_identity
from tests.support.observer import Observer
from tests.support.sandbox.jobs import group, job, service, task, web_job
from tests.support.wait import eventually, retry_unless


@also_with_workload_identity
def test_after_a_power_cut_the_old_services_go_and_the_new_ones_stay(new_sandbox, new_cli, nomad_version):
    box, web = new_sandbox(heartbeat="5s", nomad_version=nomad_version), web_job(count=3)
    old = box.entries(*box.run_job(web))
    daemon = new_cli(box).daemon("--interval", "1h")
    box.host.power_cut()
    box.nomad.wait_for(web, "lost", 3)
    daemon.send(signal.SIGSTOP)  # Or it may remove them before the test has seen them.
    box.host.consul.start()
    observer = Observer(box.host.consul)
    eventually(lambda: old <= observer.everywhere(), "Consul to bring the saved services back")
    daemon.send(signal.SIGCONT)

    box.host.nomad.start()
    box.nomad.wait_for(web, "complete", 3)
    eventually(lambda: not old & observer.anywhere(), "the old entries to go", timeout=40)
    new = box.nomad.wait_for(web, "running", 3)
    eventually(lambda: len(box.entries(*new)) == 6, "the new entries")
    eventually(lambda: daemon.metric("entries", reason="allocation_live") == 6, "the daemon to keep them")
    eventually(lambda: daemon.metric("removals_total", reason="allocation_finished", outcome="removed"), "the count")
    assert not any(allocation["ID"] in line for allocation in new for line in _removals(daemon))


def _removals(daemon):
    return [line for line in daemon.log.splitlines() if "service deregistered" in line]


@pytest.fixture(scope="module")
def stranded(new_module_sandbox):
    """Jobs that ran when Nomad's Consul token was revoked, so that it can deregister none."""
    box = new_module_sandbox()
    jobs = {name: web_job(name) for name in ("stopped", "collected", "purged", "live")}
    entries = {name: box.entries(*box.run_job(web)) for name, web in jobs.items()}
    box.consul.revoke(box.host.nomad.consul_token)

    def end(name, *, forget):
        box.nomad.stop_job(jobs[name])
        [allocation] = box.nomad.wait_for(jobs[name], "complete")

        def forgotten():
            box.nomad.collect_garbage()
            return allocation["ID"] not in {stub["ID"] for stub in box.nomad.api.get("/v1/allocations")}

        if forget:
            box.nomad.stop_job(jobs[name], purge=True)
            eventually(forgotten, "Nomad to forget the allocation")
        assert entries[name] <= Observer(box.host.consul).everywhere()
        return entries[name]

    return box, end, entries["live"]


def _synced(cli, box, stale, live, reason):
    def gone():
        result = cli("sync", "--json")
        assert result.verdicts(live) == {("keep", "allocation_live")}
        retry_unless(result.code == 0, result)
        return result.verdicts(stale) == {("remove", reason)}

    eventually(gone, f"sync to remove them as {reason}")
    observer = Observer(box.host.consul)
    assert (stale & observer.anywhere(), live - observer.everywhere()) == (set(), set())


def test_the_first_pass_removes_a_job_that_nomad_could_not_deregister(stranded, new_cli):
    box, end, live = stranded
    _synced(new_cli(box), box, end("stopped", forget=False), live, "allocation_finished")


def test_entries_go_although_garbage_collection_has_forgotten_the_allocation(stranded, new_cli):
    box, end, live = stranded
    _synced(new_cli(box), box, end("collected", forget=True), live, "allocation_forgotten")


def test_entries_go_although_the_node_has_lost_its_consul_attributes(stranded, new_cli):
    box, end, live = stranded
    stale = end("purged", forget=True)
    box.host.nomad.restart()
    eventually(lambda: "unique.consul.name" not in box.host.nomad.node()["Attributes"], "the attributes to vanish")
    _synced(new_cli(box), box, stale, live, "allocation_forgotten")


def test_ghosts_of_a_revoked_token_go_when_the_job_stops_or_drops_the_service(new_sandbox, new_cli):
    box = new_sandbox()
    observer, stopping = Observer(box.host.consul), web_job()

    def shop(*names):
        return job("shop", group(tasks=[task(services=[service(name) for name in names])]))

    stopped, [allocation] = box.entries(*box.run_job(stopping)), box.run_job(shop("shop", "dropped"))
    [dropped] = [key for key in box.entries(allocation) if "dropped" in key]
    # Before 1.15, Consul goes on using the token that registered a service, whichever one deregisters it.
    box.consul.keep_ghosts(box.host.consul, stopping["ID"], f"{stopping['ID']}-group", "dropped")
    token = box.consul.create_token('service_prefix "" { policy = "write" }')
    for key in (*stopped, dropped):
        held = observer.agent()[key]
        fields = {name: held[name] for name in ("Address", "Port", "Tags", "Meta")}
        box.host.consul.register(key, held["Service"], token=token.secret, **fields)
    box.consul.revoke(token)
    box.nomad.stop_job(stopping)
    box.nomad.submit(shop("shop"))
    box.nomad.wait_for(stopping, "complete")
    eventually(lambda: not {*stopped, dropped} & observer.agent().keys(), "Nomad to deregister them")
    assert {*stopped, dropped} <= observer.catalog().keys()

    result = new_cli(box)("sync", "--json")
    assert result.verdicts(stopped) == {("remove", "allocation_finished")}
    assert result.verdicts([dropped]) == {("remove", "service_undeclared")}
    assert box.entries(allocation) == {f"_nomad-task-{allocation['ID']}-server-shop-http"}
    assert (result.code, stopped & observer.anywhere()) == (0, set())


def test_when_nomad_is_cut_off_entries_go_once_their_tasks_were_dead_for_the_grace_period(new_sandbox, new_cli):
    box, web = new_sandbox(heartbeat="5s"), web_job()
    [allocation] = box.run_job(web)
    stale, cli = box.entries(allocation), new_cli(box, env={"NOMAD_ADDR": box.nomad.server.url})
    observer = Observer(box.host.consul)
    eventually(lambda: observer.client.health.service(web["ID"], passing=True)[1], "the task to listen")
    assert cli("sync").code == 0
    box.host.nomad.pause()
    box.host.kill_tasks(allocation["ID"])
    box.nomad.wait_for(web, "lost")

    held = cli("sync", "--json", "--grace", "1h")
    assert held.verdicts(stale) == {("hold", "unconfirmed")}
    assert "its servers have not heard from it" in "".join(held.json["warnings"])
    # The timer that the earlier run started has been running since.
    assert cli("sync", "--json", "--grace", "100ms").verdicts(stale) == {("remove", "allocation_quiet")}
    assert not stale & observer.anywhere()


def test_ghosts_go_when_restored_servers_never_hear_that_their_allocation_ended(new_sandbox, new_cli):
    box, web = new_sandbox(), web_job(Type="batch")
    cli = new_cli(box)
    [allocation] = box.run_job(web)
    entries = box.entries(allocation)
    eventually(lambda: Observer(box.host.consul).client.health.service(web["ID"], passing=True)[1], "it to listen")
    assert cli("sync").code == 0
    snapshot = box.nomad.snapshot()
    box.consul.keep_ghosts(box.host.consul, web["ID"], f"{web['ID']}-group")
    box.consul.revoke(box.host.nomad.consul_token)
    box.nomad.stop_job(web)
    box.nomad.wait_for(web, "complete")
    for entry in entries:  # As Nomad does once it has a new token.
        box.host.consul.api.put(f"/v1/agent/service/deregister/{entry}")
    box.nomad.restore(snapshot)
    assert cli("sync", "--json", "--grace", "0").verdicts(entries) == {("keep", "allocation_live")}

    box.nomad.stop_job(web)
    eventually(lambda: box.nomad.allocations(web)[0]["DesiredStatus"] == "stop", "it to be told to stop")
    assert cli("sync", "--json", "--grace", "0").verdicts(entries) == {("remove", "allocation_quiet")}
    assert box.nomad.allocations(web, "running")
    assert not entries & Observer(box.host.consul).anywhere()
