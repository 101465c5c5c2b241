"""A failed or filtered read is never an empty one: one line with the cause and the fix, exit 1, and no removal."""

import subprocess
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.certificates import make_tls
from tests.support.observer import Observer
from tests.support.proxy import Proxy, cut, delay, garble, hang_up, respond, rewrite
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually

AGENT, NODE = 'agent_prefix "" { policy = "read" }\n', 'node_prefix "" { policy = "read" }\n'


def refused(result, *words, code=1):
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert result.code == code, result
    assert any(all(word in line for word in words) for line in errors), result
    assert "Nothing is stale" not in result.stdout
    return errors


@pytest.mark.parametrize("variable", ["CONSUL_HTTP_ADDR", "NOMAD_ADDR"])
def test_an_unreachable_agent_gives_one_line(bare_host, sweep, variable):
    stale = bare_host.stale()
    result = sweep("sync", env={variable: f"http://127.0.0.1:{bare_host.box.ports.one()}"})
    assert len(refused(result, "connection refused", variable)) == len(result.stderr.splitlines()) == 1
    assert stale in bare_host.observer.everywhere()


@pytest.mark.parametrize("variable", ["CONSUL_HTTP_TOKEN", "NOMAD_TOKEN"])
def test_a_refused_token_gives_one_line(bare_host, sweep, variable):
    stale = bare_host.stale()
    assert len(refused(sweep("sync", env={variable: str(uuid4())}), "revoked or expired", variable)) == 1
    assert stale in bare_host.observer.everywhere()


@pytest.mark.parametrize(
    ("rules", "missing"),
    [(AGENT + NODE, 'service_prefix ""'), (AGENT + 'service_prefix "" { policy = "read" }', "node")],
)
def test_a_consul_token_that_silently_sees_nothing_is_a_fault(bare_host, sweep, rules, missing):
    bare_host.ghost()
    result = sweep("sync", env={"CONSUL_HTTP_TOKEN": bare_host.box.consul.create_token(rules).secret})
    refused(result, "cannot see", f"add to its policy: {missing}")


def test_a_consul_token_that_silently_sees_only_some_services_is_a_fault(bare_host, sweep):
    bare_host.ghost("hidden")
    bare_host.host.consul.register("seen", "seen")
    eventually(lambda: "seen" in bare_host.observer.catalog(), "the catalog to have it")
    token = bare_host.box.consul.create_token(AGENT + NODE + 'service "seen" { policy = "read" }')
    refused(sweep("sync", env={"CONSUL_HTTP_TOKEN": token.secret}), "cannot see every service")


def test_a_nomad_token_that_silently_sees_nothing_is_a_fault(bare_host, sweep):
    token = bare_host.box.nomad.create_token('node { policy = "read" }')
    refused(sweep("sync", env={"NOMAD_TOKEN": token.secret}), "read-job")


def test_what_a_stopping_nomad_client_answers_is_no_absence(bare_host, sweep):
    """The real client does this for only a moment, so a proxy gives the answer that it was seen to give."""
    ghost, blank = bare_host.ghost(), {"X-Nomad-Index": "0", "X-Nomad-KnownLeader": "false"}
    with Proxy(bare_host.box.nomad.server) as proxy:
        proxy.on("^GET /v1/allocation/", respond(404, "alloc not found", blank))
        refused(sweep("sync", "--grace", "0", env={"NOMAD_ADDR": proxy.url}), "the Nomad agent is stopping")
    assert ghost in bare_host.observer.anywhere()


def test_a_bad_duration_or_setting_gives_one_line_and_exit_2(sweep, tmp_path):
    (tmp_path / "c.toml").write_text("intervall = '1s'\n")
    for flags, words in [
        (["--grace", "5"], "--grace: '5' is not a duration"),
        (["--deadline", "soon"], "--deadline: 'soon' is not a duration"),
        (["--config", tmp_path / "c.toml"], "c.toml:1: unknown setting"),
        (["--config", tmp_path / "absent.toml"], "absent.toml: No such file"),
    ]:
        result = sweep("sync", *flags)
        assert refused(result, words, code=2) == result.stderr.splitlines()


def test_output_to_a_full_disk_gives_one_line(sweep):
    with Path("/dev/full").open("w") as full:
        process = sweep.popen("plan", stdout=full, stderr=subprocess.PIPE)
    assert process.communicate(timeout=120)[1] == "error: the output cannot be written: No space left on device\n"
    assert process.returncode == 1


def test_doctor_does_not_take_nomad_for_consul(sweep):
    result = sweep("doctor", "--json", env={"CONSUL_HTTP_ADDR": sweep.env["NOMAD_ADDR"]})
    [check] = [check for check in result.json["checks"] if check["name"] == "consul"]
    assert (check["status"], "is Consul's HTTP API" in check["fix"]) == ("fault", True)


def test_a_namespace_that_the_token_cannot_read_is_held(bare_host, new_cli):
    box = bare_host.box
    box.nomad.api.put("/v1/namespace/secret", {"Name": "secret"})
    hidden, visible = box.entries(*box.run_job(web_job(Namespace="secret"))), box.entries(*box.run_job(web_job()))
    token = box.nomad.create_token('node { policy = "read" }\nnamespace "default" { capabilities = ["read-job"] }')
    result = new_cli(box)("sync", "--json", "--grace", "0", env={"NOMAD_TOKEN": token.secret})
    refused(result, "read-job")
    assert (result.verdicts(hidden), result.json["complete"]) == ({("hold", "allocation_hidden")}, False)
    assert result.verdicts(visible) == {("keep", "allocation_live")}
    assert hidden | visible <= Observer(box.host.consul).everywhere()


def _only_for_real_allocations(rule):
    return lambda request, forward: forward() if "/00000000-" in request.target else rule(request, forward)


BAD_NOMADS = {
    "a proxy's 404": respond(404, "404 page not found", {"X-Nomad-Index": "99999"}),
    "the words without the index": respond(404, "alloc not found"),
    "no leader": respond(500, "No cluster leader"),
    "a redirect": respond(307, "", {"Location": "/v1/allocation/00000000-0000-0000-0000-000000000000"}),
    "an empty object": respond(200, {}),
    "another allocation": rewrite(lambda found: found | {"ID": str(uuid4())}),
    "slow": delay(8),
    "cut": cut,
    "garbled": garble,
    "hanging up": hang_up,
}


@pytest.mark.parametrize("rule", BAD_NOMADS.values(), ids=BAD_NOMADS)
def test_nothing_is_removed_on_an_answer_that_is_not_nomads_own(bare_host, sweep, rule):
    # With own_all_nodes a ghost goes on any word that its allocation is finished or not found.
    ghost = bare_host.ghost()
    with Proxy(bare_host.box.nomad.server) as proxy:
        proxy.on("^GET /v1/allocation/", _only_for_real_allocations(rule))
        env = {"NOMAD_ADDR": proxy.url, "CONSUL_RECONCILER_OWN_ALL_NODES": "true"}
        result = sweep("sync", "--json", "--deadline", "12s", env=env)
    refused(result, "Nomad")
    assert result.verdicts([ghost]) == {("hold", "nomad_unavailable")}
    assert ghost in bare_host.observer.catalog()


def test_the_next_nomad_address_is_tried_when_one_is_down_or_has_no_servers(bare_host, sweep, tmp_path):
    bare_host.stale()
    with Proxy(bare_host.box.nomad.server) as proxy:
        proxy.on("", respond(500, "No cluster leader"))
        addresses = [f"http://127.0.0.1:{bare_host.box.ports.one()}", proxy.url, bare_host.box.nomad.server.url]
        (tmp_path / "c.toml").write_text(f"[nomad]\naddresses = {addresses}\n")
        assert sweep("sync", "--config", tmp_path / "c.toml", env={"NOMAD_ADDR": None}).code == 0
    assert not bare_host.observer.anywhere()
    assert 1 <= proxy.count() <= 2  # Only the first two requests, which leave together.


def test_sync_works_over_mtls_and_names_the_fix_for_each_bad_certificate(new_sandbox, new_cli, tmp_path):
    (tmp_path / "other").mkdir()
    box, other = new_sandbox(tls=make_tls(tmp_path)), make_tls(tmp_path / "other")
    cli, web = new_cli(box), web_job()
    stale = box.entries(*box.run_job(web))
    box.consul.revoke(box.host.nomad.consul_token)
    box.nomad.stop_job(web)
    box.nomad.wait_for(web, "complete")

    (tmp_path / "junk.pem").write_text("junk")
    for tool, agent in (("CONSUL", box.host.consul), ("NOMAD", box.host.nomad)):
        address = "CONSUL_HTTP_ADDR" if tool == "CONSUL" else "NOMAD_ADDR"
        for env, fix in [
            ({f"{tool}_CACERT": other.ca_file}, f"set {tool}_CACERT"),
            ({f"{tool}_CACERT": tmp_path / "junk.pem"}, "PEM"),
            ({f"{tool}_TLS_SERVER_NAME": "wrong.example"}, f"set {tool}_TLS_SERVER_NAME"),
            ({f"{tool}_CLIENT_CERT": None, f"{tool}_CLIENT_KEY": None}, f"{tool}_CLIENT_CERT"),
            ({address: agent.url.replace("https", "http")}, "https://"),
        ]:
            assert len(refused(cli("sync", env=env), fix)) == 1
    observer = Observer(box.host.consul)
    assert stale <= observer.everywhere()
    in_the_system = {"SSL_CERT_FILE": cli.env["CONSUL_CACERT"], "CONSUL_CACERT": None, "NOMAD_CACERT": None}
    assert cli("plan", env=in_the_system).code == 3
    assert cli("sync").code == 0
    assert not stale & observer.anywhere()


def test_sync_works_over_a_unix_socket_and_without_acls(new_sandbox, new_cli):
    box = new_sandbox(consul_socket=True, consul_acls=False, nomad_acls=False)
    live = box.entries(*box.run_job(web_job()))
    box.host.consul.register(forgotten := f"_nomad-task-{uuid4()}-server-web-", "web")
    result = new_cli(box)("sync", "--json")
    assert (result.code, result.stderr.count("\n"), result.findings[forgotten]["outcome"]) == (0, 1, "removed")
    assert result.verdicts(live) == {("keep", "allocation_live")}


def test_checks_that_cannot_be_read_are_reported_and_not_taken_for_passing(bare_host, sweep):
    stale = bare_host.stale()
    with Proxy(bare_host.host.consul) as proxy:
        proxy.on("^GET /v1/health/node/", respond(500, "No cluster leader"))
        planned, explained = (
            sweep(*args, env={"CONSUL_HTTP_ADDR": proxy.url}) for args in (["plan"], ["explain", stale])
        )
    refused(planned, "No cluster leader")
    assert "it may still take traffic" in planned.stdout
    assert "its checks could not be read" in explained.stdout and "no check is critical" not in explained.stdout


def test_rights_that_cannot_be_checked_are_a_warning(bare_host, sweep):
    with Proxy(bare_host.host.consul) as proxy:
        proxy.on("^POST /v1/internal/acl/authorize", respond(403, "Access is restricted"))
        [warning] = sweep("plan", "--json", env={"CONSUL_HTTP_ADDR": proxy.url}).json["warnings"]
    assert "could not check that the Consul token sees every service" in warning


def test_a_token_that_cannot_see_the_last_of_many_included_services_is_a_fault(bare_host, sweep, tmp_path):
    (tmp_path / "c.toml").write_text(f"include.services = {[*(f'web{n}' for n in range(70)), 'hidden']}")
    token = bare_host.box.consul.create_token(AGENT + NODE + 'service_prefix "web" { policy = "write" }')
    refused(sweep("sync", "--config", tmp_path / "c.toml", env={"CONSUL_HTTP_TOKEN": token.secret}), "cannot see every")
