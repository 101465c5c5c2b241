"""Service identity tokens, on a real Consul that denies by default."""

import json
import re
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from reconciler.sandbox.api import ApiError
from reconciler.sandbox.processes import clean_environment
from tests.declared.site import service, write
from tests.support.wait import eventually

POLICIES = Path(__file__).parents[2] / "deploy/policies"
NATIVE = "connect { native = true }"


def sidecar(upstream=""):
    proxy = f'proxy {{\nconfig {{ bind_address = "127.0.0.1" }}\n{upstream}\n}}'
    return f'port = "http"\nconnect {{\nsidecar_service {{\n{proxy}\n}}\n}}'


def identities(site, *args, code=0, token=None):
    result = site("identities", *args, env={"CONSUL_HTTP_TOKEN": token or site.api.token})
    assert result.code == code, result
    assert not any(secret in result.stdout + result.stderr for secret in secrets(site).values())
    return sorted((step["service"], step["action"]) for step in result.json["identities"])


def files(site):
    return {file.name.split(".")[-2]: file for file in (site.cli.state_dir / "identities").glob("*.token")}


def secrets(site):
    return {name: file.read_text() for name, file in files(site).items()}


def issued(site):
    return [token for token in site.api.get("/v1/acl/tokens") if token.get("ServiceIdentities")]


def test_two_declared_services_talk_through_their_sidecars_and_a_token_acts_for_no_other(site, request):
    server = socket.create_server(("127.0.0.1", 0))
    request.addfinalizer(server.close)
    local = site.box.ports.one()
    upstream = f'upstreams {{\ndestination_name = "db"\nlocal_bind_port = {local}\n}}'
    site.declare("db", service("db", sidecar()), site.task("t"), http=server.getsockname()[1])
    site.declare("web", service("web", sidecar(upstream)), site.task("t"), http=site.box.ports.one())
    site.verdicts()
    assert identities(site) == [("db", "issue"), ("web", "issue")]
    allowed = {"SourceName": "web", "DestinationName": "db", "Action": "allow", "SourceType": "consul"}
    site.api.request("POST", "/v1/connect/intentions", json.dumps(allowed).encode())

    for name, file in files(site).items():
        argv = [site.box.consul.binary, "connect", "proxy", "-sidecar-for", f"_reconciler-{name}-g-{name}-http"]
        env = clean_environment() | {"CONSUL_HTTP_ADDR": site.api.url, "CONSUL_HTTP_TOKEN_FILE": str(file)}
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
    as_web = site.api.using(secrets(site)["web"])
    assert as_web.get("/v1/agent/connect/ca/leaf/web")["Service"] == "web"
    with pytest.raises(ApiError, match="Permission denied"):
        as_web.get("/v1/agent/connect/ca/leaf/db")
    with pytest.raises(ApiError, match="Permission denied"):
        as_web.put("/v1/agent/service/register", {"Name": "db"})


def test_tokens_are_issued_once_mended_and_revoked_with_their_declaration(site):
    a = site.declare("a", service("a", NATIVE), service("plain"), site.task("t"))
    b = site.declare("b", service("b", NATIVE), site.task("t"))
    assert identities(site, "--dry-run", code=3) == [("a", "issue"), ("b", "issue")]
    assert not issued(site) and not site.cli.state_dir.exists()
    identities(site)
    first, tokens = secrets(site), issued(site)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files(site).values()} == {0o600}
    assert identities(site) == [("a", "keep"), ("b", "keep")] and issued(site) == tokens

    files(site)["a"].unlink()
    widened = site.api.using(first["b"]).get("/v1/acl/token/self") | {"Policies": [{"Name": "global-management"}]}
    site.api.put(f"/v1/acl/token/{widened['AccessorID']}", widened)
    assert identities(site) == [("a", "write"), ("b", "issue"), ("b", "revoke")]
    assert secrets(site)["a"] == first["a"] and secrets(site)["b"] != first["b"]

    elsewhere = {"Description": "consul-reconciler identity on dc1/host11: b.g.b"}
    site.api.put("/v1/acl/token", elsewhere | {"ServiceIdentities": [{"ServiceName": "b"}]})
    text = a.read_text()
    write(a, "job {")
    b.unlink()
    assert identities(site, code=2) == [("a", "hold"), ("b", "hold")] and len(issued(site)) == 3
    write(a, text)
    assert identities(site) == [("a", "keep"), ("b", "revoke")]
    assert files(site).keys() == {"a"} and len(issued(site)) == 2


def test_doctor_reports_a_missing_and_a_revoked_token_without_acl_rights(site):
    site.declare("a", *(service(name, NATIVE) for name in ("good", "lost", "revoked")), site.task("t"))
    identities(site)
    files(site)["lost"].unlink()
    token = site.api.using(secrets(site)["revoked"]).get("/v1/acl/token/self")
    site.api.delete(f"/v1/acl/token/{token['AccessorID']}")

    result = site("doctor")
    lines = {check["name"]: (check["status"], check["detail"]) for check in result.json["checks"]}
    assert result.code == 1 and lines["identity of good"][0] == "ok"
    assert lines["identity of lost"][0] == "fault" and "missing" in lines["identity of lost"][1]
    assert lines["identity of revoked"][0] == "fault" and "is revoked" in lines["identity of revoked"][1]


def test_the_daemons_token_cannot_issue_and_is_told_the_rule(site):
    site.declare("a", service("a", NATIVE), site.task("t"))
    result = site("identities")
    assert result.code == 1 and 'acl = "write"' in result.stderr and not issued(site)


def rules(name):
    return re.findall(r"(?m)^\w.*", (POLICIES / f"consul-{name}.hcl").read_text())


def without_each(name):
    full = [pytest.param(rule, marks=pytest.mark.full) for rule in rules(name)]
    return pytest.mark.parametrize("dropped", [None, *full])


@without_each("declared")
def test_the_policy_for_declared_jobs_is_enough_and_no_rule_is_spare(site, dropped):
    token = site.box.consul.create_token("\n".join(rule for rule in rules("declared") if rule != dropped))
    site.declare("a", service("web", sidecar()), site.task("t"), http=site.box.ports.one())

    def clean_pass():
        result = site("sync", env={"CONSUL_HTTP_TOKEN": token.secret})
        return result.code == 0 and not result.json["warnings"] and set(site.catalog())

    assert clean_pass() == (dropped is None and {"web", "web-sidecar-proxy"})
    if dropped is None:
        site.set("t", 1)
        assert clean_pass() == set()


@without_each("identities")
def test_the_policy_for_identities_is_enough_and_no_rule_is_spare(site, dropped):
    token = site.box.consul.create_token("\n".join(rule for rule in rules("identities") if rule != dropped))
    site.declare("a", service("web", NATIVE), site.task("t"))
    result = site("identities", env={"CONSUL_HTTP_TOKEN": token.secret})
    assert (result.code, len(issued(site))) == ((1, 0) if dropped else (0, 1))
