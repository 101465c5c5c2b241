"""Central configuration, and entries that only the catalog has lost.

The agents are real. A proxy stands in for two things that the pinned Consul lacks: a transparent mesh, and an agent
that sends nothing to the catalog when an unchanged service is registered again.
"""

import json

import pytest

from tests.jobs.declared.declared_host import DeclaredHost, script, service
from tests.support.policies import policy
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.wait import eventually

KEPT, CHANGED = ("keep", "task_running"), ("registered", "service_changed")
NAMES = ("web", "web-sidecar-proxy")
REGISTER, COPY = "^PUT /v1/agent/service/register", "^PUT /v1/catalog/register"
UPSTREAM = 'upstreams {\ndestination_name = "db"\nlocal_bind_port = 5432\n}'


def declare(host, *proxy):
    connect = "\n".join(["connect {", "sidecar_service {", "proxy {", *proxy, "}", "}", "}"])
    web = service("web", 'port = "http"', script("probe", "true", interval="1h", more='task = "t"'), connect)
    host.declare("a", web, host.task("t"), http=host.box.ports.one())


@pytest.fixture
def proxy(declared_host):
    """The command reaches Consul through it, with no more than the shipped policy for `web`."""
    token = declared_host.box.consul.create_token(policy("consul-declared")).secret
    with Proxy(declared_host.box.host.consul) as proxy:
        declared_host.cli.env |= {"CONSUL_HTTP_ADDR": proxy.url, "CONSUL_HTTP_TOKEN": token}
        yield proxy


def as_transparent_mesh(proxy):
    def merged(held, **mark):
        if held.get("Kind") == "connect-proxy":
            added = [{"DestinationName": name, "Config": {"protocol": "http"}, **mark} for name in ("*", "cache")]
            held["Proxy"] |= {"Mode": "transparent", "Upstreams": [*held["Proxy"].get("Upstreams", ()), *added]}
        virtual = {"consul-virtual": {"Address": "240.0.0.1", "Port": 0}}
        return held | {"TaggedAddresses": (held.get("TaggedAddresses") or {}) | virtual}

    def in_catalog(node):
        return node | {"Services": [merged(held, CentrallyConfigured=True) for held in node["Services"] or ()]}

    proxy.on("^GET /v1/agent/services", rewrite(lambda held: {key: merged(each) for key, each in held.items()}))
    proxy.on("^GET /v1/agent/service/", rewrite(merged))
    proxy.on("^GET /v1/catalog/node-services/", rewrite(in_catalog))


@pytest.mark.parametrize("upstreams", [UPSTREAM, pytest.param("", marks=pytest.mark.full)], ids=["one", "none"])
def test_a_sidecar_settles_in_a_transparent_mesh_and_a_foreign_listener_still_goes(declared_host, proxy, upstreams):
    as_transparent_mesh(proxy)
    declare(declared_host, upstreams)
    declared_host.verdicts()
    assert declared_host.verdicts() == dict.fromkeys(NAMES, KEPT) and proxy.count(REGISTER) == 1

    [request] = [json.loads(r.body) for r in proxy.requests if r.target == "/v1/agent/service/register"]
    request["Connect"]["SidecarService"]["Proxy"]["Upstreams"].append({"DestinationName": "x", "LocalBindPort": 9})
    declared_host.api.put("/v1/agent/service/register", request)
    assert declared_host.verdicts()["web-sidecar-proxy"] == CHANGED


@pytest.mark.full
def test_a_sidecar_settles_when_real_proxy_defaults_replace_an_empty_value(new_sandbox, new_cli, tmp_path):
    box = new_sandbox(nomad=False, consul_config={"enable_central_service_config": True})
    defaults = {"protocol": "http", "local_connect_timeout_ms": 700}
    box.consul.api.put("/v1/config", {"Kind": "proxy-defaults", "Name": "global", "Config": defaults})
    host = DeclaredHost(box, new_cli(box), tmp_path)
    declare(host, "config { local_connect_timeout_ms = 0 }", UPSTREAM)
    host.verdicts()
    assert defaults.items() <= host.catalog()["web-sidecar-proxy"]["Proxy"]["Config"].items()
    assert host.verdicts() == dict.fromkeys(NAMES, KEPT)


def statuses_in_catalog(host):
    checks = host.api.get(f"/v1/health/node/{host.box.host.name}")
    return {check["Name"]: check["Status"] for check in checks if check["ServiceID"]}


def registered(host, proxy):
    """Returns the catalog's entries once the checks have settled. From then on, registering again does nothing."""
    declare(host, UPSTREAM)
    host.verdicts()
    host.api.put(f"/v1/agent/check/warn/{host.checks()['probe']['CheckID']}", note="slow")
    eventually(lambda: list(statuses_in_catalog(host).values()).count("warning") == 2, "the alias to follow")
    proxy.on(REGISTER, respond(200))
    return host.catalog()


def lose(host, proxy, *entries):
    """Deletes from the catalog alone, and syncs. It starts again if the agent's own full sync came first."""

    def put_back():
        proxy.requests.clear()
        for entry in entries:
            host.api.put("/v1/catalog/deregister", {"Node": host.box.host.name, "ServiceID": entry["ID"]})
        result = host("sync")
        return proxy.count(COPY) >= len(entries) and result

    return eventually(put_back, "a pass to put the entries back", timeout=30)


def described(catalog):
    return {name: {k: v for k, v in entry.items() if v and "Index" not in k} for name, entry in catalog.items()}


def test_what_the_catalog_lost_returns_with_its_checks_and_maintenance_and_the_agent_is_only_read(declared_host, proxy):
    host = declared_host
    before = registered(host, proxy)
    host.api.put(f"/v1/agent/service/maintenance/{before['web']['ID']}", enable=True)
    eventually(lambda: list(statuses_in_catalog(host).values()).count("critical") == 3, "the alias to follow")
    statuses = statuses_in_catalog(host)

    result = lose(host, proxy, *before.values())
    assert (result.code, {result.findings[each["ID"]]["outcome"] for each in before.values()}) == (0, {"registered"})
    assert described(host.catalog()) == described(before)
    assert statuses_in_catalog(host) == statuses == host.statuses()
    assert not proxy.count("^PUT /v1/(agent|txn|catalog/deregister)")

    parent = host.catalog()["web"]
    lose(host, proxy, before["web-sidecar-proxy"])
    assert proxy.count(COPY) == 1 and host.catalog()["web"]["CreateIndex"] == parent["CreateIndex"]
    assert host.verdicts() == dict.fromkeys(NAMES, KEPT) | {"web": ("keep", "in_maintenance")}


@pytest.mark.full
def test_a_check_that_recovers_during_the_copy_ends_up_passing_in_the_catalog(declared_host, proxy):
    host = declared_host
    web, probe = registered(host, proxy)["web"], host.checks()["probe"]["CheckID"]

    def overtaken(request, forward):
        proxy.on(COPY, rewrite())
        host.api.put(f"/v1/agent/check/pass/{probe}")
        eventually(lambda: statuses_in_catalog(host).get("probe") == "passing", "the agent's own write")
        return forward()

    proxy.on(COPY, overtaken)
    assert lose(host, proxy, web).code == 0
    assert statuses_in_catalog(host)["probe"] == "passing"


@pytest.mark.full
def test_the_copy_marks_the_upstreams_of_a_transparent_mesh_and_a_refusal_is_reported(declared_host, proxy):
    sidecar = registered(declared_host, proxy)["web-sidecar-proxy"]
    as_transparent_mesh(proxy)
    proxy.on(COPY, respond(403, "Permission denied"))
    result = lose(declared_host, proxy, sidecar)
    assert result.code == 1 and 'service "web-sidecar-proxy"' in result.findings[sidecar["ID"]]["detail"]
    [body] = [json.loads(r.body) for r in proxy.requests if r.target == "/v1/catalog/register"]
    marks = {each["DestinationName"]: each.get("CentrallyConfigured") for each in body["Service"]["Proxy"]["Upstreams"]}
    assert marks == {"db": None, "*": True, "cache": True}
