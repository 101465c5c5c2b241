"""Service identity tokens, on a real Consul that denies by default."""

import json
import re
import socket
import stat
import subprocess

import pytest

from reconciler.sandbox.api import ApiError
from reconciler.sandbox.processes import clean_environment
from tests.jobs.declared.declared_host import service, write
from tests.support.cli import ROOT
from tests.support.proxy import Proxy, lose_the_answer, respond
from tests.support.wait import eventually

POLICIES = ROOT / "deploy/policies"
NATIVE = "connect { native = true }"


def sidecar(upstream=""):
    proxy = f'proxy {{\nconfig {{ bind_address = "127.0.0.1" }}\n{upstream}\n}}'
    return f'port = "http"\nconnect {{\nsidecar_service {{\n{proxy}\n}}\n}}'


def identities(declared_host, *args, code=0, token=None):
    result = declared_host("identities", *args, env={"CONSUL_HTTP_TOKEN": token or declared_host.api.token})
    assert result.code == code, result
    assert not any(secret in result.stdout + result.stderr for secret in secrets(declared_host).values())
    return sorted((step["service"], step["action"]) for step in result.json["identities"])


def files(declared_host):
    return {file.name.split(".")[-2]: file for file in (declared_host.cli.state_dir / "identities").glob("*.token")}


def secrets(declared_host):
    return {name: file.read_text() for name, file in files(declared_host).items()}


def issued(declared_host):
    return [token for token in declared_host.api.get("/v1/acl/tokens") if token.get("ServiceIdentities")]


def test_two_declared_services_talk_through_their_sidecars_and_a_token_acts_for_no_other(declared_host, request):
    server = socket.create_server(("127.0.0.1", 0))
    request.addfinalizer(server.close)
    local = declared_host.box.ports.one()
    upstream = f'upstreams {{\ndestination_name = "db"\nlocal_bind_port = {local}\n}}'
    declared_host.declare("db", service("db", sidecar()), declared_host.task("t"), http=server.getsockname()[1])
    declared_host.declare(
        "web", service("web", sidecar(upstream)), declared_host.task("t"), http=declared_host.box.ports.one()
    )
    declared_host.verdicts()
    assert identities(declared_host) == [("db", "issue"), ("web", "issue")]
    allowed = {"SourceName": "web", "DestinationName": "db", "Action": "allow", "SourceType": "consul"}
    declared_host.api.request("POST", "/v1/connect/intentions", json.dumps(allowed).encode())

    for name, file in files(declared_host).items():
        argv = [
            declared_host.box.consul.binary,
            "connect",
            "proxy",
            "-sidecar-for",
            f"_reconciler-{name}-g-{name}-http",
        ]
        env = clean_environment() | {"CONSUL_HTTP_ADDR": declared_host.api.url, "CONSUL_HTTP_TOKEN_FILE": str(file)}
        proxy = subprocess.Popen(argv, env=env)
        request.addfinalizer(proxy.wait)
        request.addfinalizer(proxy.kill)

    def carried():
        with socket.create_connection(("127.0.0.1", local), timeout=2) as client:
            client.sendall(b"hello")
            server.settimeout(1)
            while True:
                with server.accept()[0] as peer:
                    peer.settimeout(2)
                    if peer.recv(5) == b"hello":
                        peer.sendall(b"world")
                        return client.recv(5)

    assert eventually(carried, "a request to pass both proxies") == b"world"
    as_web = declared_host.api.using(secrets(declared_host)["web"])
    assert as_web.get("/v1/agent/connect/ca/leaf/web")["Service"] == "web"
    with pytest.raises(ApiError, match="Permission denied"):
        as_web.get("/v1/agent/connect/ca/leaf/db")
    with pytest.raises(ApiError, match="Permission denied"):
        as_web.put("/v1/agent/service/register", {"Name": "db"})


def test_tokens_are_issued_once_mended_and_revoked_with_their_declaration(declared_host):
    a = declared_host.declare("a", service("a", NATIVE), service("plain"), declared_host.task("t"))
    b = declared_host.declare("b", service("b", NATIVE), declared_host.task("t"))
    assert identities(declared_host, "--dry-run", code=3) == [("a", "issue"), ("b", "issue")]
    assert not issued(declared_host) and not declared_host.cli.state_dir.exists()
    identities(declared_host)
    first, tokens = secrets(declared_host), issued(declared_host)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files(declared_host).values()} == {0o600}
    assert identities(declared_host) == [("a", "keep"), ("b", "keep")] and issued(declared_host) == tokens

    files(declared_host)["a"].unlink()
    widened = declared_host.api.using(first["b"]).get("/v1/acl/token/self") | {
        "Policies": [{"Name": "global-management"}]
    }
    declared_host.api.put(f"/v1/acl/token/{widened['AccessorID']}", widened)
    assert identities(declared_host) == [("a", "write"), ("b", "issue"), ("b", "revoke")]
    assert secrets(declared_host)["a"] == first["a"] and secrets(declared_host)["b"] != first["b"]

    elsewhere = {"Description": "consul-reconciler identity on dc1/host11: b.g.b"}
    declared_host.api.put("/v1/acl/token", elsewhere | {"ServiceIdentities": [{"ServiceName": "b"}]})
    text = a.read_text()
    write(a, "job {")
    b.unlink()
    assert identities(declared_host, code=2) == [("a", "hold"), ("b", "hold")] and len(issued(declared_host)) == 3
    write(a, text)
    assert identities(declared_host) == [("a", "keep"), ("b", "revoke")]
    assert files(declared_host).keys() == {"a"} and len(issued(declared_host)) == 2


def test_a_dropped_connection_makes_no_second_token_and_fails_no_revocation(declared_host):
    def gone_at_the_second_try(request, forward):
        """As Consul answers from 1.15."""
        rule = lose_the_answer if issued(declared_host) else respond(404, "Cannot find token to delete")
        return rule(request, forward)

    a = declared_host.declare("a", service("a", NATIVE), declared_host.task("t"))
    declared_host.declare("b", service("plain"), declared_host.task("t"))
    with Proxy(declared_host.box.host.consul) as proxy:
        proxy.on("^PUT /v1/acl/token", lose_the_answer)
        proxy.on("^DELETE /v1/acl/token", gone_at_the_second_try)
        env = {"CONSUL_HTTP_ADDR": proxy.url, "CONSUL_HTTP_TOKEN": declared_host.api.token}
        lost = declared_host("identities", env=env)
        assert (lost.code, len(issued(declared_host))) == (1, 1) and "closed the connection" in lost.stderr
        assert identities(declared_host) == [("a", "write")] and len(issued(declared_host)) == 1
        a.unlink()
        assert declared_host("identities", env=env).code == 0 and not issued(declared_host)


def test_a_404_for_a_token_that_is_still_listed_is_no_revocation(declared_host):
    """A proxy stands in for Consul 1.15, which answers so once the caller's own token has expired."""
    a = declared_host.declare("a", service("a", NATIVE), declared_host.task("t"))
    declared_host.declare("b", service("plain"), declared_host.task("t"))
    identities(declared_host)
    a.unlink()
    with Proxy(declared_host.box.host.consul) as proxy:
        proxy.on("^DELETE /v1/acl/token", respond(404, "Cannot find token to delete"))
        env = {"CONSUL_HTTP_ADDR": proxy.url, "CONSUL_HTTP_TOKEN": declared_host.api.token}
        assert (declared_host("identities", env=env).code, len(issued(declared_host))) == (1, 1)
    assert identities(declared_host) == [("a", "revoke")] and not issued(declared_host)


def test_doctor_reports_a_missing_and_a_revoked_token_without_acl_rights(declared_host):
    declared_host.declare(
        "a", *(service(name, NATIVE) for name in ("good", "lost", "revoked")), declared_host.task("t")
    )
    identities(declared_host)
    files(declared_host)["lost"].unlink()
    token = declared_host.api.using(secrets(declared_host)["revoked"]).get("/v1/acl/token/self")
    declared_host.api.delete(f"/v1/acl/token/{token['AccessorID']}")

    result = declared_host("doctor")
    lines = {check["name"]: (check["status"], check["detail"]) for check in result.json["checks"]}
    assert result.code == 1 and lines["identity of good"][0] == "ok"
    assert lines["identity of lost"][0] == "fault" and "missing" in lines["identity of lost"][1]
    assert lines["identity of revoked"][0] == "fault" and "is revoked" in lines["identity of revoked"][1]


def test_the_daemons_token_cannot_issue_and_is_told_the_rule(declared_host):
    declared_host.declare("a", service("a", NATIVE), declared_host.task("t"))
    result = declared_host("identities")
    assert result.code == 1 and 'acl = "write"' in result.stderr and not issued(declared_host)


def rules(name):
    return re.findall(r"(?m)^\w.*", (POLICIES / f"consul-{name}.hcl").read_text())


def without_each(name):
    full = [pytest.param(rule, marks=pytest.mark.full) for rule in rules(name)]
    return pytest.mark.parametrize("dropped", [None, *full])


@without_each("declared")
def test_the_policy_for_declared_jobs_is_enough_and_no_rule_is_spare(declared_host, dropped):
    token = declared_host.box.consul.create_token("\n".join(rule for rule in rules("declared") if rule != dropped))
    declared_host.declare("a", service("web", sidecar()), declared_host.task("t"), http=declared_host.box.ports.one())

    def clean_pass():
        result = declared_host("sync", env={"CONSUL_HTTP_TOKEN": token.secret})
        return result.code == 0 and not result.json["warnings"] and set(declared_host.catalog())

    assert clean_pass() == (dropped is None and {"web", "web-sidecar-proxy"})
    if dropped is None:
        declared_host.set("t", 1)
        assert clean_pass() == set()


@without_each("identities")
def test_the_policy_for_identities_is_enough_and_no_rule_is_spare(declared_host, dropped):
    token = declared_host.box.consul.create_token("\n".join(rule for rule in rules("identities") if rule != dropped))
    declared_host.declare("a", service("web", NATIVE), declared_host.task("t"))
    result = declared_host("identities", env={"CONSUL_HTTP_TOKEN": token.secret})
    assert (result.code, len(issued(declared_host))) == ((1, 0) if dropped else (0, 1))
