"""Declared services go through the one pass, on a real Consul."""

import json
import shutil
import socket

import pytest

from reconciler.sandbox.consul import RECONCILER_POLICY
from tests.jobs.declared.declared_host import script, service, write
from tests.support.wait import consistently, eventually

REGISTERED, KEPT = ("registered", "not_registered"), ("keep", "task_running")
CHANGED = ("registered", "service_changed")
EVERYTHING = """
    port = "http"
    tags = ["b", "a", "${NOMAD_JOB_NAME}"]
    meta { version = 2 }
    tagged_addresses { public = "127.0.0.9" }
    weights {
      passing = 5
      warning = 2
    }
    check {
      name     = "tcp"
      type     = "tcp"
      interval = "1s"
      timeout  = "1s"
    }
    connect {
      sidecar_service {
        proxy {
          config { protocol = "tcp" }
          upstreams {
            destination_name = "db"
            local_bind_port  = 5432
            config { connect_timeout_ms = 500 }
            mesh_gateway { mode = "local" }
          }
        }
      }
    }"""


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as server:
        yield server


def test_plan_shows_sync_registers_and_a_second_pass_changes_nothing(declared_host):
    declared_host.declare(
        "a", service("web", EVERYTHING), declared_host.task("t", service("own")), http=declared_host.box.ports.one()
    )
    names = ["web", "web-sidecar-proxy", "own"]

    assert declared_host.verdicts("plan") == dict.fromkeys(names, ("register", "not_registered"))
    assert not declared_host.catalog() and not declared_host.cli.state_dir.exists()
    assert declared_host.verdicts() == dict.fromkeys(names, REGISTERED)
    before = declared_host.catalog()
    assert before["web"]["Tags"] == ["b", "a", "a"] and before["web"]["Weights"] == {"Passing": 5, "Warning": 2}
    assert before["web-sidecar-proxy"]["Proxy"]["Upstreams"][0]["LocalBindPort"] == 5432

    assert declared_host.verdicts() == dict.fromkeys(names, KEPT)
    assert declared_host.verdicts("plan", env={"CONSUL_HTTP_TOKEN": declared_host.api.token}) == dict.fromkeys(
        names, KEPT
    )
    assert declared_host.catalog() == before
    assert declared_host.cli("history", "--json").stdout.count('"registered"') == 3


def test_a_task_service_follows_its_task_and_a_group_service_any_task(declared_host):
    declared_host.declare(
        "a", service("both"), declared_host.task("one", service("one")), declared_host.task("two", service("two"))
    )
    declared_host.verdicts()
    declared_host.set("one", 1)
    assert declared_host.verdicts() == {"both": KEPT, "one": ("removed", "task_stopped"), "two": KEPT}
    declared_host.set("two", 1)
    assert declared_host.verdicts() == dict.fromkeys(["both", "two"], ("removed", "task_stopped"))
    assert not declared_host.catalog()


def test_plan_says_why_the_service_of_a_stopped_task_is_not_registered(declared_host):
    declared_host.declare(
        "a", service("both"), declared_host.task("one", service("web")), declared_host.task("two", service("api"))
    )
    declared_host.set("one", 1)
    result = declared_host("plan")
    assert (result.code, result.json["warnings"]) == (0, ["web is not registered, since a/g/one is stopped"])


def test_a_task_whose_state_is_unknown_is_neither_removed_nor_registered(declared_host):
    declared_host.declare("a", declared_host.task("one", service("one")), declared_host.task("two", service("two")))
    declared_host.set("two", 7)
    assert declared_host.verdicts(code=1) == {"one": REGISTERED, "two": ("hold", "task_unknown")}
    declared_host.set("one", 125)
    assert declared_host.verdicts(code=1)["one"] == ("hold", "task_unknown")
    assert declared_host.catalog().keys() == {"one"}


def test_a_stopped_task_whose_port_still_serves_is_held(declared_host, listener):
    declared_host.declare("a", declared_host.task("t", service("web", 'port = "http"')), http=listener.getsockname()[1])
    declared_host.verdicts()
    declared_host.set("t", 1)
    assert declared_host.verdicts() == {"web": ("hold", "still_serving")}
    daemon = declared_host.daemon()
    consistently(lambda: "web" in declared_host.catalog(), seconds=1)
    listener.close()
    eventually(lambda: daemon.metric("removals_total", reason="task_stopped", outcome="removed"))
    assert not declared_host.catalog()


def test_a_broken_file_or_a_missing_folder_removes_nothing_and_a_deleted_file_does(declared_host):
    a = declared_host.declare("a", declared_host.task("t", service("a")))
    b = declared_host.declare("b", declared_host.task("t", service("b")))
    declared_host.verdicts()

    write(a, a.read_text().replace("driver", "drivr"))
    b.unlink()
    assert declared_host.verdicts("sync", "--grace", "0s", code=2) == {
        "a": KEPT,
        "b": ("removed", "service_undeclared"),
    }
    assert f'{a}:6: unknown attribute "drivr"' in declared_host("plan").stderr

    shutil.rmtree(declared_host.cli.state_dir)
    assert declared_host.verdicts(code=2) == {"a": ("hold", "unconfirmed")}
    shutil.rmtree(declared_host.jobs)
    assert declared_host.verdicts(code=2) == {"a": ("hold", "unconfirmed")}
    assert declared_host.cli("sync", "--no-nomad").code == 0
    assert declared_host.catalog().keys() == {"a"}


@pytest.mark.full
def test_a_changed_file_changes_the_entry_and_keeps_maintenance_mode_and_the_sidecars_port(declared_host):
    port = declared_host.box.ports.one()
    declared_host.declare("first", service("first", EVERYTHING), declared_host.task("t"), http=port)
    declared_host.verdicts()
    file = declared_host.declare("a", service("web", EVERYTHING), declared_host.task("t"), http=port)
    declared_host.verdicts()
    before = declared_host.catalog()
    declared_host.api.put(f"/v1/agent/service/maintenance/{before['web']['ID']}", enable=True)
    (declared_host.jobs / "first.hcl").unlink()
    assert declared_host.verdicts("sync", "--grace", "0s")["web"] == ("keep", "in_maintenance")

    write(file, file.read_text().replace('name     = "tcp"', 'name = "new"').replace('"b", ', ""))
    assert declared_host.verdicts()["web"] == CHANGED
    assert declared_host.catalog()["web"]["Tags"] == ["a", "a"]
    assert {"new", "Service Maintenance Mode"} <= declared_host.checks().keys() and "tcp" not in declared_host.checks()
    assert declared_host.catalog()["web-sidecar-proxy"]["Port"] == before["web-sidecar-proxy"]["Port"]

    write(file, file.read_text().replace('config { protocol = "tcp" }', ""))
    assert declared_host.verdicts()["web"] == CHANGED
    assert "protocol" not in declared_host.catalog()["web-sidecar-proxy"]["Proxy"]["Config"]
    assert declared_host.verdicts() == {"web": ("keep", "in_maintenance"), "web-sidecar-proxy": KEPT}


@pytest.mark.full
def test_tags_that_others_may_override_stay(declared_host):
    file = declared_host.declare(
        "a", declared_host.task("t", service("web", 'tags = ["a"]', "enable_tag_override = true"))
    )
    declared_host.verdicts()
    entry = declared_host.catalog()["web"]
    declared_host.box.host.consul.register(
        entry["ID"], "web", Tags=["leader"], Meta=entry["Meta"], EnableTagOverride=True
    )
    assert declared_host.verdicts() == {"web": KEPT}
    write(file, file.read_text().replace("tags =", "meta { a = 1 }\ntags ="))
    assert declared_host.verdicts() == {"web": CHANGED}
    assert declared_host.catalog()["web"]["Tags"] == ["leader"]


def test_the_daemon_puts_back_what_is_deleted_or_edited(declared_host):
    declared_host.declare(
        "a", declared_host.task("t", service("web", 'tags = ["a"]', script("probe", "true", interval="1h")))
    )
    daemon = declared_host.daemon()
    declared_host.wait_for_statuses(probe="passing")
    entry, node = declared_host.catalog()["web"]["ID"], declared_host.box.host.name
    in_catalog = {"Node": node, "Address": "127.0.0.1", "SkipNodeUpdate": True}
    for path, body in [
        (f"/v1/agent/service/deregister/{entry}", None),
        ("/v1/agent/service/register", {"ID": entry, "Name": "web", "Tags": ["edited"], "Port": 1}),
        (f"/v1/agent/check/deregister/{declared_host.checks()['probe']['CheckID']}", None),
        ("/v1/agent/check/register", {"Name": "foreign", "TTL": "1h", "ServiceID": entry}),
        (f"/v1/agent/check/fail/{declared_host.checks()['probe']['CheckID']}", None),
        ("/v1/catalog/deregister", {"Node": node, "ServiceID": entry}),
        ("/v1/catalog/register", in_catalog | {"Service": {"ID": entry, "Service": "web", "Tags": ["edited"]}}),
    ]:
        declared_host.api.put(path, body)
        # Sooner than the agent's own sync would mend the catalog.
        eventually(lambda: declared_host.catalog().get("web", {}).get("Tags") == ["a"], f"undoing {path}", timeout=20)
        declared_host.wait_for_statuses(probe="passing")
        eventually(
            lambda: [c["Status"] for c in declared_host.api.get("/v1/health/checks/web")] == ["passing"], timeout=20
        )
    assert daemon.metric("registrations_total", outcome="registered") >= 5


def test_the_daemon_follows_the_folder_and_the_tasks_and_a_broken_file_outlasts_its_restart(declared_host):
    daemon = declared_host.daemon()
    a = declared_host.declare(
        "a", declared_host.task("one", service("a", script("a", declared_host.exits_with("probe"))))
    )
    b = declared_host.declare("b", declared_host.task("two", service("b")))
    declared_host.wait_for_services("a", "b")
    declared_host.set("two", 1)
    declared_host.wait_for_services("a")

    write(a, a.read_text()[:-10])
    eventually(lambda: f"{a}:" in daemon.health()[1], "the mistake to show")
    eventually(lambda: daemon.metric("job_file_errors"), "the metric, which a pass does not set")
    assert json.loads(daemon.health()[1])["status"] == "degraded" and daemon.metric("job_file_errors") == 1
    assert daemon.stop() == 0

    daemon = declared_host.daemon("--grace", "1s")
    declared_host.set("two", 0)
    declared_host.set("probe", 1)
    declared_host.wait_for_services("a", "b")
    declared_host.wait_for_statuses(a="warning")
    b.unlink()
    declared_host.wait_for_services("a")
    a.unlink()
    write(declared_host.jobs / "no-jobs", "")
    declared_host.wait_for_services()
    eventually(lambda: json.loads(daemon.health()[1])["status"] == "ok")


def test_a_new_token_and_a_restart_make_nothing_flap_and_the_agent_takes_the_new_token(declared_host, listener):
    old, new = (declared_host.box.consul.create_token(RECONCILER_POLICY) for _ in range(2))
    env = {"CONSUL_HTTP_TOKEN": None, "CONSUL_HTTP_TOKEN_FILE": write(declared_host.folder / "token", old.secret)}
    tcp = 'check {\nname = "tcp"\ntype = "tcp"\ninterval = "1s"\ntimeout = "20s"\n}'
    web = service("web", 'port = "http"', tcp, script("probe", declared_host.exits_with("probe")))
    declared_host.declare("a", declared_host.task("t", web), http=listener.getsockname()[1])
    daemon = declared_host.daemon(env=env)

    def in_catalog():
        return {c["Name"]: (c["Status"], c["ModifyIndex"]) for c in declared_host.api.get("/v1/health/checks/web")}

    eventually(lambda: [status for status, _ in in_catalog().values()] == ["passing", "passing"])
    before = in_catalog(), declared_host.catalog()
    write(declared_host.folder / "token", new.secret)
    eventually(lambda: daemon.metric("registrations_total", reason="service_changed", outcome="registered"))
    declared_host.box.consul.revoke(old)
    assert daemon.stop() == 0
    daemon = declared_host.daemon(env=env)
    eventually(lambda: daemon.metric("script_checks_total") > 1)
    assert (in_catalog(), declared_host.catalog()) == before and not daemon.metric("registrations_total")

    declared_host.set("probe", 2)
    eventually(lambda: in_catalog()["probe"][0] == "critical", "the agent to reach the catalog with the new token")
    assert (
        old.secret not in daemon.log
        and new.secret.encode() not in (declared_host.cli.state_dir / "state.db").read_bytes()
    )


def test_the_daemon_does_not_undo_shutdown_until_a_sync_says_so(declared_host):
    declared_host.declare("a", declared_host.task("t", service("web")))
    daemon = declared_host.daemon()
    assert declared_host.cli("shutdown", "--force", "--no-nomad").code == 0
    eventually(lambda: daemon.metric("entries", verdict="hold", reason="host_stopping"))
    consistently(lambda: not declared_host.catalog(), seconds=0.5)

    assert declared_host.verdicts() == {"web": REGISTERED}
    declared_host.api.put(f"/v1/agent/service/deregister/{declared_host.catalog()['web']['ID']}")
    declared_host.wait_for_services("web")


def test_a_dry_run_registers_nothing_and_runs_no_script(declared_host):
    ran = declared_host.folder / "ran"
    declared_host.declare("a", declared_host.task("t", service("a", script("probe", f"touch {ran}"))))
    declared_host.verdicts()
    declared_host.declare("b", declared_host.task("t", service("b")))
    daemon = declared_host.daemon("--dry-run")
    assert daemon.metric("entries", verdict="register") == 1
    consistently(lambda: declared_host.catalog().keys() == {"a"} and not ran.exists(), seconds=1)


def test_sidecars_that_are_registered_together_get_different_ports(declared_host):
    connect = 'port = "http"\nconnect {\nsidecar_service {}\n}'
    declared_host.declare(
        "a", *(service(f"s{n}", connect) for n in range(8)), declared_host.task("t"), http=declared_host.box.ports.one()
    )
    declared_host.verdicts()
    assert len({entry["Port"] for entry in declared_host.catalog().values() if entry.get("Kind")}) == 8
