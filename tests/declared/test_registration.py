"""Declared services go through the one pass, on a real Consul."""

import json
import shutil
import socket

import pytest

from reconciler.sandbox.consul import RECONCILER_POLICY
from tests.declared.site import script, service, write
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


def test_plan_shows_sync_registers_and_a_second_pass_changes_nothing(site):
    site.declare("a", service("web", EVERYTHING), site.task("t", service("own")), http=site.box.ports.one())
    names = ["web", "web-sidecar-proxy", "own"]

    assert site.verdicts("plan") == dict.fromkeys(names, ("register", "not_registered"))
    assert not site.catalog() and not site.cli.state_dir.exists()
    assert site.verdicts() == dict.fromkeys(names, REGISTERED)
    before = site.catalog()
    assert before["web"]["Tags"] == ["b", "a", "a"] and before["web"]["Weights"] == {"Passing": 5, "Warning": 2}
    assert before["web-sidecar-proxy"]["Proxy"]["Upstreams"][0]["LocalBindPort"] == 5432

    assert site.verdicts() == dict.fromkeys(names, KEPT)
    assert site.verdicts("plan", env={"CONSUL_HTTP_TOKEN": site.api.token}) == dict.fromkeys(names, KEPT)
    assert site.catalog() == before
    assert site.cli("history", "--json").stdout.count('"registered"') == 3


def test_a_task_service_follows_its_task_and_a_group_service_any_task(site):
    site.declare("a", service("both"), site.task("one", service("one")), site.task("two", service("two")))
    site.verdicts()
    site.set("one", 1)
    assert site.verdicts() == {"both": KEPT, "one": ("removed", "task_stopped"), "two": KEPT}
    site.set("two", 1)
    assert site.verdicts() == dict.fromkeys(["both", "two"], ("removed", "task_stopped"))
    assert not site.catalog()


def test_plan_says_why_the_service_of_a_stopped_task_is_not_registered(site):
    site.declare("a", service("both"), site.task("one", service("web")), site.task("two", service("api")))
    site.set("one", 1)
    result = site("plan")
    assert (result.code, result.json["warnings"]) == (0, ["web is not registered, since a/g/one is stopped"])


def test_a_task_whose_state_is_unknown_is_neither_removed_nor_registered(site):
    site.declare("a", site.task("one", service("one")), site.task("two", service("two")))
    site.set("two", 7)
    assert site.verdicts(code=1) == {"one": REGISTERED, "two": ("hold", "task_unknown")}
    site.set("one", 125)
    assert site.verdicts(code=1)["one"] == ("hold", "task_unknown")
    assert site.catalog().keys() == {"one"}


def test_a_stopped_task_whose_port_still_serves_is_held(site, listener):
    site.declare("a", site.task("t", service("web", 'port = "http"')), http=listener.getsockname()[1])
    site.verdicts()
    site.set("t", 1)
    assert site.verdicts() == {"web": ("hold", "still_serving")}
    daemon = site.daemon()
    consistently(lambda: "web" in site.catalog(), seconds=1)
    listener.close()
    eventually(lambda: daemon.metric("removals_total", reason="task_stopped", outcome="removed"))
    assert not site.catalog()


def test_a_broken_file_or_a_missing_folder_removes_nothing_and_a_deleted_file_does(site):
    a = site.declare("a", site.task("t", service("a")))
    b = site.declare("b", site.task("t", service("b")))
    site.verdicts()

    write(a, a.read_text().replace("driver", "drivr"))
    b.unlink()
    assert site.verdicts(code=2) == {"a": KEPT, "b": ("removed", "service_undeclared")}
    assert f'{a}:6: unknown attribute "drivr"' in site("plan").stderr

    shutil.rmtree(site.cli.state_dir)
    assert site.verdicts(code=2) == {"a": ("hold", "unconfirmed")}
    shutil.rmtree(site.jobs)
    assert site.verdicts(code=2) == {"a": ("hold", "unconfirmed")}
    assert site.cli("sync", "--no-nomad").code == 0
    assert site.catalog().keys() == {"a"}


@pytest.mark.full
def test_a_changed_file_changes_the_entry_and_keeps_maintenance_mode_and_the_sidecars_port(site):
    port = site.box.ports.one()
    site.declare("first", service("first", EVERYTHING), site.task("t"), http=port)
    site.verdicts()
    file = site.declare("a", service("web", EVERYTHING), site.task("t"), http=port)
    site.verdicts()
    before = site.catalog()
    site.api.put(f"/v1/agent/service/maintenance/{before['web']['ID']}", enable=True)
    (site.jobs / "first.hcl").unlink()
    assert site.verdicts()["web"] == KEPT

    write(file, file.read_text().replace('name     = "tcp"', 'name = "new"').replace('"b", ', ""))
    assert site.verdicts()["web"] == CHANGED
    assert site.catalog()["web"]["Tags"] == ["a", "a"]
    assert {"new", "Service Maintenance Mode"} <= site.checks().keys() and "tcp" not in site.checks()
    assert site.catalog()["web-sidecar-proxy"]["Port"] == before["web-sidecar-proxy"]["Port"]

    write(file, file.read_text().replace('config { protocol = "tcp" }', ""))
    assert site.verdicts()["web"] == CHANGED
    assert "protocol" not in site.catalog()["web-sidecar-proxy"]["Proxy"]["Config"]
    assert set(site.verdicts().values()) == {KEPT}


@pytest.mark.full
def test_tags_that_others_may_override_stay(site):
    file = site.declare("a", site.task("t", service("web", 'tags = ["a"]', "enable_tag_override = true")))
    site.verdicts()
    site.box.host.consul.register(site.catalog()["web"]["ID"], "web", Tags=["leader"], EnableTagOverride=True)
    assert site.verdicts() == {"web": KEPT}
    write(file, file.read_text().replace("tags =", "meta { a = 1 }\ntags ="))
    assert site.verdicts() == {"web": CHANGED}
    assert site.catalog()["web"]["Tags"] == ["leader"]


def test_the_daemon_puts_back_what_is_deleted_or_edited(site):
    site.declare("a", site.task("t", service("web", 'tags = ["a"]', script("probe", "true", interval="1h"))))
    daemon = site.daemon()
    site.wait_for_statuses(probe="passing")
    entry, node = site.catalog()["web"]["ID"], site.box.host.name
    in_catalog = {"Node": node, "Address": "127.0.0.1", "SkipNodeUpdate": True}
    for path, body in [
        (f"/v1/agent/service/deregister/{entry}", None),
        ("/v1/agent/service/register", {"ID": entry, "Name": "web", "Tags": ["edited"], "Port": 1}),
        (f"/v1/agent/check/deregister/{site.checks()['probe']['CheckID']}", None),
        ("/v1/agent/check/register", {"Name": "foreign", "TTL": "1h", "ServiceID": entry}),
        (f"/v1/agent/check/fail/{site.checks()['probe']['CheckID']}", None),
        ("/v1/catalog/deregister", {"Node": node, "ServiceID": entry}),
        ("/v1/catalog/register", in_catalog | {"Service": {"ID": entry, "Service": "web", "Tags": ["edited"]}}),
    ]:
        site.api.put(path, body)
        # Sooner than the agent's own sync would mend the catalog.
        eventually(lambda: site.catalog().get("web", {}).get("Tags") == ["a"], f"undoing {path}", timeout=20)
        site.wait_for_statuses(probe="passing")
        eventually(lambda: [c["Status"] for c in site.api.get("/v1/health/checks/web")] == ["passing"], timeout=20)
    assert daemon.metric("registrations_total", outcome="registered") >= 5


def test_the_daemon_follows_the_folder_and_the_tasks_and_a_broken_file_outlasts_its_restart(site):
    daemon = site.daemon()
    a = site.declare("a", site.task("one", service("a", script("a", site.exits_with("probe")))))
    b = site.declare("b", site.task("two", service("b")))
    site.wait_for_services("a", "b")
    site.set("two", 1)
    site.wait_for_services("a")

    write(a, a.read_text()[:-10])
    eventually(lambda: f"{a}:" in daemon.health()[1], "the mistake to show")
    assert json.loads(daemon.health()[1])["status"] == "degraded" and daemon.metric("job_file_errors") == 1
    assert daemon.stop() == 0

    daemon = site.daemon()
    site.set("two", 0)
    site.set("probe", 1)
    site.wait_for_services("a", "b")
    site.wait_for_statuses(a="warning")
    b.unlink()
    site.wait_for_services("a")
    a.unlink()
    site.wait_for_services()
    eventually(lambda: json.loads(daemon.health()[1])["status"] == "ok")


def test_a_new_token_and_a_restart_make_nothing_flap_and_the_agent_takes_the_new_token(site, listener):
    old, new = (site.box.consul.create_token(RECONCILER_POLICY) for _ in range(2))
    env = {"CONSUL_HTTP_TOKEN": None, "CONSUL_HTTP_TOKEN_FILE": write(site.folder / "token", old.secret)}
    tcp = 'check {\nname = "tcp"\ntype = "tcp"\ninterval = "1s"\ntimeout = "20s"\n}'
    web = service("web", 'port = "http"', tcp, script("probe", site.exits_with("probe")))
    site.declare("a", site.task("t", web), http=listener.getsockname()[1])
    daemon = site.daemon(env=env)

    def in_catalog():
        return {c["Name"]: (c["Status"], c["ModifyIndex"]) for c in site.api.get("/v1/health/checks/web")}

    eventually(lambda: [status for status, _ in in_catalog().values()] == ["passing", "passing"])
    before = in_catalog(), site.catalog()
    write(site.folder / "token", new.secret)
    eventually(lambda: daemon.metric("registrations_total", reason="service_changed", outcome="registered"))
    site.box.consul.revoke(old)
    assert daemon.stop() == 0
    daemon = site.daemon(env=env)
    eventually(lambda: daemon.metric("script_checks_total") > 1)
    assert (in_catalog(), site.catalog()) == before and not daemon.metric("registrations_total")

    site.set("probe", 2)
    eventually(lambda: in_catalog()["probe"][0] == "critical", "the agent to reach the catalog with the new token")
    assert old.secret not in daemon.log and new.secret.encode() not in (site.cli.state_dir / "state.db").read_bytes()


def test_the_daemon_does_not_undo_shutdown_until_a_sync_says_so(site):
    site.declare("a", site.task("t", service("web")))
    daemon = site.daemon()
    assert site.cli("shutdown", "--force", "--no-nomad").code == 0
    eventually(lambda: daemon.metric("entries", verdict="hold", reason="host_stopping"))
    consistently(lambda: not site.catalog(), seconds=0.5)

    assert site.verdicts() == {"web": REGISTERED}
    site.api.put(f"/v1/agent/service/deregister/{site.catalog()['web']['ID']}")
    site.wait_for_services("web")


def test_a_dry_run_registers_nothing_and_runs_no_script(site):
    ran = site.folder / "ran"
    site.declare("a", site.task("t", service("a", script("probe", f"touch {ran}"))))
    site.verdicts()
    site.declare("b", site.task("t", service("b")))
    daemon = site.daemon("--dry-run")
    assert daemon.metric("entries", verdict="register") == 1
    consistently(lambda: site.catalog().keys() == {"a"} and not ran.exists(), seconds=1)


def test_sidecars_that_are_registered_together_get_different_ports(site):
    connect = 'port = "http"\nconnect {\nsidecar_service {}\n}'
    site.declare("a", *(service(f"s{n}", connect) for n in range(8)), site.task("t"), http=site.box.ports.one())
    site.verdicts()
    assert len({entry["Port"] for entry in site.catalog().values() if entry.get("Kind")}) == 8
