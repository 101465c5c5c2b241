"""`setup --remove` under a real systemd, against agents with ACLs and mTLS."""

import pytest

from reconciler.model.traffic import READINESS_CHECK
from tests.install.setup.shell import ETC, TLS, acl_state, made_by_setup
from tests.install.setup.test_setup import NO_TOKENS
from tests.support.proxy import Proxy, respond
from tests.support.sandbox.jobs import web_job
from tests.support.systemd import CONFIG, DAEMON, DRAIN, HOOKS, PROGRAM, needs_systemd
from tests.support.wait import eventually

pytestmark = needs_systemd
full = pytest.mark.full
JOB = """
job "db" {
  group "db" {
    service { name = "db" }
    task "db" {
      driver = "systemd"
      config { unit = "db.service" }
    }
  }
}
"""


def counts(box):
    return list(map(len, made_by_setup(box)))


def test_it_asks_then_undoes_setup_and_takes_out_no_service(shell, machine, box):
    live = box.entries(*box.run_job(web := web_job()))
    tokens = acl_state(box)[1::2]
    shell.setup("--yes", "--drain")
    shell.start_units()
    before = acl_state(box)
    shown = shell.setup("--remove", "--dry-run").stdout
    assert f"revoke the Nomad token {shell.token('nomad')['AccessorID']}" in shown
    assert "nothing was changed" in shell.setup("--remove", check=False).stderr
    assert shell.setup("--remove", "--drain", check=False).returncode == 2
    assert acl_state(box) == before and machine.show(DRAIN, "ActiveState") == "active"

    assert shell.setup("--remove", "--yes").stdout.startswith(shown)
    assert acl_state(box)[1::2] == tokens and acl_state(box)[::2] == before[::2]
    assert not machine.path(ETC).exists() and machine.path(f"{TLS}/key.pem").exists()
    assert not list(machine.path("/etc/systemd/system").rglob("consul-reconciler*.service"))
    assert {machine.show(unit, "ActiveState") for unit in (DAEMON, HOOKS, DRAIN)} == {"inactive"}
    assert "not going down" in machine.log(HOOKS) and "error" not in machine.log(HOOKS).lower()
    assert live <= box.host.consul.services().keys() & box.consul.catalog(box.host.name).keys()
    assert box.host.nomad.node()["LastDrain"] is None
    assert shell.setup("--remove").stdout.startswith("Nothing to change.")
    box.nomad.stop_job(web)


@full
def test_it_says_what_it_could_not_revoke_and_the_next_run_finishes(shell, machine, box):
    with Proxy(box.host.nomad) as proxy:
        machine.write(CONFIG, f'nomad.addresses = "{proxy.url}"\n')
        shell.setup("--yes")
        for variables in (NO_TOKENS, dict.fromkeys(NO_TOKENS, "11111111-2222-3333-4444-555555555555")):
            failed = shell.setup("--remove", "--yes", check=False, **variables)
            assert failed.returncode == 1 and failed.stderr.count("cannot be revoked") == 2
            assert "management token in NOMAD_TOKEN" in failed.stderr and "CONSUL_HTTP_TOKEN" in failed.stderr
        assert counts(box) == [1, 1] and machine.show(DAEMON, "LoadState") == "not-found"

        proxy.on("^DELETE", respond(500, "No cluster leader"))
        assert "could not revoke the Nomad token" in shell.setup("--remove", "--yes", check=False).stderr
        assert counts(box) == [0, 1]
        proxy.clear()
        shell.setup("--remove", "--yes", CONSUL_HTTP_TOKEN=None)
    assert counts(box) == [0, 0] and not machine.path(ETC).exists()


@full
def test_the_operators_tokens_and_those_of_a_clones_original_stay(shell, machine, box):
    machine.write(f"{ETC}/nomad.token", box.nomad.reconciler_token, 0o600)
    shell.setup("--yes")
    before = acl_state(box)
    as_a_clone = ("unshare", "--uts", "sh", "-c", 'hostname clone && exec "$@"', "sh")
    done = shell.setup("--remove", "--yes", before=as_a_clone)
    assert "if no other host uses it" in done.stderr and "did not make the token" in done.stderr
    assert acl_state(box) == before
    assert [path.name for path in machine.path(ETC).iterdir()] == ["nomad.token"]


@full
def test_the_readiness_checks_of_a_killed_daemon_go_before_its_token(shell, machine, box):
    shell.setup("--yes", "--readiness-checks")
    assert shell.config()["readiness_checks"] is True and "nomad.service" in machine.show(DAEMON, "Before")
    assert shell.setup().stdout.startswith("Nothing to change.")
    box.host.consul.register("web-1", "web")
    check = {"ID": f"{READINESS_CHECK}1", "Name": "ready", "ServiceID": "web-1", "TTL": "1h"}
    box.host.consul.api.using(shell.read(f"{ETC}/consul.token").strip()).put("/v1/agent/check/register", check)
    assert "remove the readiness checks" in shell.setup("--remove", "--yes").stdout
    assert counts(box) == [0, 0] and len(box.consul.api.get("/v1/health/service/web?passing")) == 1
    assert not machine.path(f"/etc/systemd/system/{DAEMON}.d").exists()
    box.host.consul.api.put("/v1/agent/service/deregister/web-1")


@full
def test_a_token_that_registered_a_service_stays_while_the_service_does(shell, machine, box):
    shell.setup("--yes")
    machine.add_unit("db.service", "[Service]\nExecStart=/bin/sleep infinity\n")
    machine.systemctl("start", "db.service")
    machine.write("/etc/jobs/db.hcl", JOB)
    machine.run(PROGRAM, "sync", "--jobs", "/etc/jobs")
    [declared] = [entry for entry in box.host.consul.services() if entry.startswith("_reconciler-")]
    refused = shell.setup("--remove", "--yes", check=False)
    assert refused.returncode == 1 and declared in refused.stderr and machine.show(DAEMON, "LoadState") == "loaded"

    machine.write(CONFIG, f'jobs = "/etc/jobs"\n{shell.read(CONFIG)}')
    machine.run(PROGRAM, "install-units", "--remove")
    assert "stop following Consul" in shell.setup("--remove", "--dry-run", check=False).stderr
    assert declared in shell.setup("--remove", "--yes", check=False).stderr and counts(box) == [1, 0]
    box.host.consul.api.put(f"/v1/agent/service/deregister/{declared}")

    box.host.consul.register("billing-1", "billing")
    machine.run(PROGRAM, "remove", "billing-1", "--yes", "--force")
    machine.run(PROGRAM, "restore", "billing-1", "--yes")
    assert "billing-1" in shell.setup("--remove", "--yes", check=False).stderr and counts(box) == [1, 0]
    box.host.consul.api.put("/v1/agent/service/deregister/billing-1")
    eventually(lambda: "billing-1" not in box.consul.catalog(box.host.name))
    shell.setup("--remove", "--yes")
    assert counts(box) == [0, 0]
