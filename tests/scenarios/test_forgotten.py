"""Allocations that Nomad's servers do not know. Some run on, and some have ended."""

import pytest
import trustme

from tests.scenarios.faults import SLEEP, disarm_nomad, portless_job, snapshot_that_stops_no_task
from tests.scenarios.watching import LIVE, SERVING, Watcher, in_scope
from tests.support.certificates import NAMES
from tests.support.cluster_scope import CLUSTER, entry_id, fleet_env, health, more_passes
from tests.support.layouts import also_with_workload_identity
from tests.support.sandbox.api import Tls
from tests.support.sandbox.jobs import group, job, service, task, web_job
from tests.support.wait import eventually


@also_with_workload_identity
def test_tasks_that_fail_their_checks_are_held_by_stateless_cluster_scope_after_a_rebuild(new_sandbox, new_cli):
    # Rebuilt servers have no tokens, and a client that they do not know yet cannot check one.
    box = new_sandbox(nomad_acls=False)
    sick = task(services=[service("sick", check="tcp")], command=SLEEP)
    entries = box.entries(*box.run_job(job("sick", group(tasks=[sick], count=4), Type="batch")))
    eventually(lambda: len(box.consul.api.get("/v1/health/checks/sick")) == 4, "the catalog to have the checks")
    assert [check["Status"] for check in box.consul.api.get("/v1/health/checks/sick")] == ["critical"] * 4

    box.nomad.rebuild()
    # A client registers again only when something about its node changes.
    box.host.nomad.api.request("POST", "/v1/client/metadata", b'{"Meta": {"rebuilt": "yes"}}')
    box.host.nomad.wait_ready()
    assert box.nomad.api.get("/v1/allocations") == []

    result = new_cli(box, env=fleet_env(box))("sync", *CLUSTER, "--json", "--grace", "0")
    assert (result.code, result.verdicts(entries)) == (0, {SERVING})
    assert entries <= box.consul.catalog(box.host.name).keys() and len(box.host.tasks()) == 4


@also_with_workload_identity
def test_a_purged_running_jobs_entries_go_with_no_breaker(new_sandbox, new_cli):
    box, jobs = new_sandbox(), [web_job(), portless_job()]
    entries = box.entries(*(allocation for each in jobs for allocation in box.run_job(each)))
    watcher = Watcher(new_cli(box))
    watcher.wait_for(entries, LIVE)

    disarm_nomad(box, box.host)
    for each in jobs:
        box.nomad.stop_job(each, purge=True)
    assert watcher.wait_removed(box, box.host.name, entries) == {entry: {"allocation_forgotten"} for entry in entries}
    more_passes(watcher.daemon)
    assert health(watcher.daemon)["status"] == "ok"
    assert "breaker" not in watcher.daemon.log


def issue(authority, folder, names):
    folder.mkdir()
    tls, leaf = Tls(folder / "ca.pem", folder / "cert.pem", folder / "key.pem"), authority.issue_cert(*names)
    authority.cert_pem.write_to_path(tls.ca_file)
    leaf.cert_chain_pems[0].write_to_path(tls.cert_file)
    leaf.private_key_pem.write_to_path(tls.key_file)
    return tls


@pytest.mark.full
@pytest.mark.parametrize("scope", ["node", "cluster"])
def test_the_client_is_asked_under_mutual_tls(new_sandbox, new_cli, tmp_path, scope):
    # As `nomad tls cert create -client` makes it: it names neither the servers nor the address that is advertised.
    authority = trustme.CA()
    own = issue(authority, tmp_path / "client", ["client.global.nomad", "localhost", "127.0.0.1"])
    client = {
        "tls": {"cert_file": str(own.cert_file), "key_file": str(own.key_file)},
        "addresses": {"http": "127.0.0.1 127.0.0.2"},
        "advertise": {"http": "127.0.0.2"},
    }
    box = new_sandbox(tls=issue(authority, tmp_path / "others", NAMES), client_config=client)
    snapshot = snapshot_that_stops_no_task(box, box.host)
    running = box.entries(*box.run_job(portless_job()))
    disarm_nomad(box, box.host)
    box.host.consul.register(stale := entry_id(), "web")
    box.nomad.restore(snapshot)
    eventually(lambda: len(box.nomad.api.get("/v1/allocations")) == 1, "the servers to forget it")

    cli, flags = in_scope(scope, box, new_cli)
    if scope == "cluster":
        cli.env["NOMAD_TLS_SERVER_NAME"] = "server.global.nomad"
    result = cli("sync", *flags, "--json", "--grace", "0")
    assert (result.code, result.verdicts(running)) == (0, {SERVING})
    if scope == "node":
        assert result.verdicts([stale]) == {("remove", "allocation_forgotten")}
    else:  # It is marked only once the client has said that it lacks the allocation.
        assert "marks it" in result.findings[stale]["detail"]
