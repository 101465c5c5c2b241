"""`count = 0` and a task's `user`, on a real Consul."""

import socket

import pytest

from reconciler.jobs.files.folder import read_paths
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.last_good import LastGood, Version
from tests.jobs.declared.declared_host import script, service
from tests.support.needs import needs
from tests.support.wait import eventually


@pytest.mark.full
def test_a_serving_group_with_a_count_of_0_keeps_its_checks_through_an_upgrade_until_the_grace_period_ends(
    declared_host,
):
    host = declared_host
    with socket.create_server(("127.0.0.1", host.box.ports.one())) as listener:
        port, probe = listener.getsockname()[1], script("probe", f"date +%s >> {host.folder}/runs")
        body = host.task("t", service("web", 'port = "http"', probe))
        # The earlier release registered the entry, with no mark of its folder.
        [entry] = read_paths([host.declare("a", body, http=port)], host_node()).entries
        host.api.put("/v1/agent/service/register", entry.request)
        file = host.declare("a", "count = 0", body, http=port)
        LastGood(host.jobs, host.cli.state_dir).save({file.name: Version(file.read_text())}, set())

        daemon = host.daemon("--grace", "1h")
        host.wait_for_statuses(probe="passing")
        eventually(lambda: len(host.times("runs")) > 25, "the script to run until the folder has settled")
        daemon.stop()
        assert host.verdicts("sync", "--grace", "1h") == {"web": ("hold", "still_serving")}

        host.daemon("--grace", "1s")
        host.wait_for_services()
        assert host.verdicts("plan") == {}


def test_a_script_runs_as_its_tasks_user_and_never_as_root_in_place_of_an_unknown_one(declared_host):
    needs("root")
    host, look = declared_host, "id -u; id -G; echo $USER; grep CapEff /proc/self/status"
    users = {"named": "nobody", "numbers": "4242:4343", "unknown": "no-such-user", "unset": "4294967295:1"}
    tasks = [host.task(name, f'user = "{user}"', service(name, script(name, look))) for name, user in users.items()]
    host.declare("a", *tasks)
    host.daemon(env={"USER": "daemon"})
    host.wait_for_statuses(named="passing", numbers="passing", unknown="critical", unset="critical")
    eventually(lambda: all(check["Output"] for check in host.checks().values()))
    outputs = {name: check["Output"] for name, check in host.checks().items()}
    assert outputs["named"] == f"65534\n65534\nnobody\nCapEff:\t{0:016}\n"
    assert outputs["numbers"].startswith("4242\n4343\n")
    assert all("this host has no user" in outputs[name] for name in ("unknown", "unset"))
