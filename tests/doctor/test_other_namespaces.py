"""Entries outside Consul's default namespace are named as a limit, and are neither missing nor clean.

Consul Enterprise cannot run here. Nomad, its jobs and their entries are real; a proxy stands in for the namespaces.
"""

import json
from contextlib import closing

import pytest

from tests.doctor.diagnosis import diagnose
from tests.support.browser import Browser
from tests.support.needs import needs
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually

LIMIT = "only Consul's default namespace is checked"
EVERY_NAMESPACE = r"/v1/catalog/node-services/.*ns=(\*|%2A)"


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    """The job of `named` names a namespace, which Nomad Community stores and ignores."""
    box = new_module_sandbox()
    for name, fields in {"named": {"Consul": {"Namespace": "team"}}, "unnamed": {}, "lacking": {}}.items():
        box.run_job(job(name, group(tasks=[task(services=[service(name)])], **fields)))
    return box


@pytest.fixture
def proxy(box):
    with Proxy(box.host.consul) as proxy:
        yield proxy


@pytest.fixture
def cli(box, proxy, new_cli):
    return new_cli(box, env={"CONSUL_HTTP_ADDR": proxy.url})


def take_out_of_default(proxy, *names):
    def kept(services):
        return [each for each in services if each["Service"] not in names]

    proxy.on("/v1/catalog/node-services/", rewrite(lambda node: node | {"Services": kept(node["Services"]) or None}))
    proxy.on("/v1/agent/services", rewrite(lambda held: {each["ID"]: each for each in kept(held.values())}))
    proxy.on(f"/v1/agent/service/.*-({'|'.join(names)})-http", respond(404, "unknown service ID"))


def as_enterprise(box, proxy, answer=None, **namespaces):
    """`namespaces` are by service name. `answer` replaces the whole answer to `ns=*`."""
    proxy.on("/v1/agent/self", rewrite(lambda me: me | {"Config": me["Config"] | {"Version": "1.21.3+ent"}}))
    services = [
        each | {"Namespace": namespaces[each["Service"]]}
        for each in box.consul.catalog(box.host.name).values()
        if each["Service"] in namespaces
    ]
    proxy.on(EVERY_NAMESPACE, answer or respond(200, {"Services": services}))


def missing_and_warnings(result):
    assert result.code == 0, result
    missing = {finding["service"] for finding in result.json["findings"] if finding["verdict"] == "missing"}
    return missing, "\n".join(result.json["warnings"])


def test_a_service_whose_job_names_another_namespace_is_neither_missing_nor_clean(proxy, cli):
    assert missing_and_warnings(cli("plan", "--json")) == (set(), "")
    assert not proxy.count(EVERY_NAMESPACE)

    take_out_of_default(proxy, "named")
    result = cli("sync")
    assert result.code == 0 and LIMIT in result.stderr and "in team; " in result.stderr
    assert "missing" not in result.stdout and "Nothing is stale in the default namespace; others" in result.stdout
    found = diagnose(cli).expect("warning", "namespaces", LIMIT, "team", "not judged: named")
    assert not found.expect("ok", "registrations", "in the default namespace").faults
    found.expect("ok", "entries", "in the default namespace")


def test_enterprise_tells_a_service_in_another_namespace_from_a_missing_one(box, proxy, cli):
    as_enterprise(box, proxy, unnamed="default")
    assert missing_and_warnings(cli("plan", "--json")) == (set(), "")

    take_out_of_default(proxy, "unnamed", "lacking")
    as_enterprise(box, proxy, unnamed="billing")
    missing, warning = missing_and_warnings(cli("plan", "--json"))
    assert missing == {"lacking"} and "registers in billing" in warning and "not judged: unnamed" in warning


@pytest.mark.full
@pytest.mark.parametrize(
    "answer",
    [
        respond(200, {"Services": None}, {"X-Consul-Results-Filtered-By-ACLs": "true"}),
        respond(403, "Permission denied"),
    ],
    ids=["filtered", "refused"],
)
def test_nothing_is_missing_while_other_namespaces_are_hidden(box, proxy, cli, answer):
    take_out_of_default(proxy, "unnamed")
    as_enterprise(box, proxy, answer)
    missing, warning = missing_and_warnings(cli("plan", "--json"))
    assert not missing and 'namespace_prefix ""' in warning and "not judged: unnamed" in warning


@pytest.mark.full
def test_cluster_scope_names_the_limit_on_enterprise(box, proxy, cli):
    as_enterprise(box, proxy)
    assert LIMIT in missing_and_warnings(cli("plan", "--json", "--scope", "cluster"))[1]


@pytest.mark.full
def test_the_daemon_stays_healthy_and_its_page_does_not_call_all_clean(box, proxy, cli):
    needs("chromium")
    take_out_of_default(proxy, "named")
    daemon = cli.daemon()
    health = json.loads(daemon.health()[1])
    assert health["status"] == "ok" and LIMIT in health["warnings"][0]
    # The warning names the service once its absence has lasted.
    eventually(lambda: "not judged" in daemon.health()[1], "the warning to be whole")
    health = json.loads(daemon.health()[1])
    with closing(Browser(box)) as browser:
        browser.open(daemon.url)
        assert browser.texts("#headline") == ["Only the default namespace is checked; nothing there is stale"]
        assert browser.texts("#causes li") == health["warnings"]
