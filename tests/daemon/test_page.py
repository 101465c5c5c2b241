"""The status page in Chromium, and its JSON, against a real daemon."""

import http.client
import json
import re
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.jobs.templates.declaring import HostTask, template, tokens
from tests.support.catalog import HTML, fill, pause, resume, stale, status
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, entry_id, finished_allocation, fleet_env, put_in_catalog
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually


@pytest.fixture(scope="module")
def scene(box, finished):
    """One entry was removed; then removals were paused, and three more went stale."""
    with closing(Cli(box, env=fleet_env(box))) as cli:
        removed = stale(box, finished, HTML, node=HTML, suffix=HTML)
        daemon = cli.daemon(*CLUSTER)
        eventually(lambda: status(daemon)["removals"]["rows"][0:1] and not status(daemon)["counts"]["stale"])
        pause(box)
        failing = stale(box, finished, "accounts", node="rack0", passing=False)
        html = stale(box, finished, HTML, node="rack1", suffix=HTML)
        passing = stale(box, finished, "web", node="rack2")
        foreign = put_in_catalog(box, "rack2", "billing-1", "Billing-Ü")
        eventually(lambda: status(daemon, filter="billing")["findings"]["total"])
        yield SimpleNamespace(
            cli=cli, daemon=daemon, removed=removed, failing=failing, html=html, passing=passing, foreign=foreign
        )
        resume(box)


def ids(document, key="findings"):
    return [row["id"] for row in document[key]["rows"]]


def test_stale_entries_that_still_pass_their_checks_come_first(scene):
    document = status(scene.daemon)
    assert ids(document) == [scene.html, scene.passing, scene.failing]
    assert [(row["state"], row["passing"]) for row in document["findings"]["rows"]] == [
        ("stale", True),
        ("stale", True),
        ("stale", False),
    ]
    everything = status(scene.daemon, filter="state:kept")["findings"]["total"]
    assert document["counts"] == {
        "stale": 3,
        "stale_passing": 2,
        "missing": 0,
        "mismatched": 0,
        "held": 0,
        "held_back": 3,
        "no_traffic": 0,
        "unresolved": 0,
        "kept": everything,
    }
    assert (document["health"]["status"], document["datacenter"]) == ("degraded", "dc1")
    assert document["leader"].endswith(f":{scene.daemon.pid}")


def test_removals_are_counted_by_the_hour_and_listed(scene):
    removals = status(scene.daemon)["removals"]
    [row] = removals["rows"]
    assert (row["id"], row["reason"], row["outcome"]) == (scene.removed, "allocation_finished", "removed")
    assert len(removals["hours"]) == 24
    assert [hour for hour in removals["hours"] if hour["removed"]] == [
        {"time": row["time"] // 3600 * 3600, "removed": 1}
    ]


def test_the_filter_wants_every_word_and_reaches_entries_that_are_fine(scene):
    assert ids(status(scene.daemon, filter="RACK2")) == [scene.passing, scene.foreign]
    assert ids(status(scene.daemon, filter="rack2 stale")) == [scene.passing]
    assert ids(status(scene.daemon, filter="billing-ü")) == [scene.foreign]
    assert ids(status(scene.daemon, filter=HTML), "removals") == [scene.removed]
    for text in ("%", ".*", "' OR 1=1 --"):
        document = status(scene.daemon, filter=text)
        assert ids(document) == ids(document, "removals") == []


def test_a_limit_cuts_the_rows_and_not_the_total(scene):
    findings = status(scene.daemon, limit=1)["findings"]
    assert (len(findings["rows"]), findings["total"]) == (1, 3)


@pytest.mark.parametrize("query", ["limit=-1", "limit=all", "limit=", "limit=" + "9" * 20, "filter=" + "a+" * 17])
def test_a_bad_query_is_refused_with_the_fix(scene, query):
    code, text = scene.daemon.get(f"/v1/status?{query}")
    assert (code, "; use " in text) == (400, True)


def test_no_endpoint_shows_a_token(scene):
    pages = "".join(scene.daemon.get(path)[1] for path in ("/", "/v1/status?filter=e", "/health", "/metrics"))
    assert scene.cli.env["CONSUL_HTTP_TOKEN"] not in pages
    assert scene.cli.env["NOMAD_TOKEN"] not in pages


def request(daemon, path, host, method="GET"):
    with closing(http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=30)) as connection:
        connection.request(method, path, headers={"Host": host})
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_the_page_answers_only_to_names_of_loopback(scene):
    for path in ("/", "/v1/status"):
        for host in ("localhost", "LOCALHOST:1234", "127.0.0.1:9746", "[::1]:9746"):
            assert request(scene.daemon, path, host)[0] == 200
        for host in ("site.example", "localhost.example:9746", "127.0.0.1.example", "[", ""):
            assert request(scene.daemon, path, host)[0] == 403
    assert json.loads(request(scene.daemon, "/health", "site.example")[1])["causes"] == [
        "removals are paused; see the log"
    ]


def test_nothing_can_be_written(scene):
    assert {request(scene.daemon, "/v1/status", "localhost", method)[0] for method in ("POST", "PUT", "DELETE")} == {
        405
    }


@pytest.mark.parametrize(
    ("listen", "asked", "code"),
    [("0.0.0.0", None, 403), ("", None, 403), ("", "true", 200), ("127.0.0.1", "false", 403)],
)
def test_off_loopback_the_page_is_served_only_if_asked_for(box, new_cli, namespace, listen, asked, code):
    cli = namespace.take(new_cli(box, env={"CONSUL_RECONCILER_STATUS_PAGE": asked}))
    cli.daemon("--listen", f"{listen}:9746", wait=False)
    eventually(lambda: "consul" in namespace.get(9746, "/health")[1].lower(), "a first pass")
    assert [namespace.get(9746, path)[0] for path in ("/", "/v1/status", "/metrics")] == [code, code, 200]
    health_code, health = namespace.get(9746, "/health")
    assert (health_code, cli.env["CONSUL_HTTP_ADDR"].removeprefix("http://") in health) == (503, code == 200)


def test_names_and_ids_that_are_html_are_shown_as_text(scene, browser):
    browser.open(scene.daemon.url)
    assert browser.texts("#headline") == ["2 stale entries still take traffic"]
    assert browser.texts("#findings td b") == [HTML, "web", "accounts"]
    assert browser.texts("#findings small code")[0] == scene.html
    assert browser.texts("#removals td b, #removals small code, #removals td:nth-child(3)") == [
        HTML,
        scene.removed,
        HTML,
    ]
    assert browser.evaluate("document.images.length") == 0
    assert browser.complaints == []
    assert all(url.startswith((scene.daemon.url, "data:")) for url in browser.requests)


def test_typing_filters_the_page_and_its_address_keeps_the_filter(scene, browser):
    browser.open(scene.daemon.url)
    browser.filter("&amp;")
    eventually(lambda: browser.texts("#findings td b") == [HTML])
    browser.open(browser.evaluate("location.href"))
    assert browser.texts("#findings td b") == [HTML]
    browser.click("#counts button:last-child")
    eventually(lambda: "Billing-Ü" in browser.texts("#findings td b"))
    assert set(browser.texts("#findings .badge")) == {"kept"}


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 375)])
def test_the_page_is_legible_in_light_and_dark_and_fits_the_window(scene, browser, scheme, width):
    browser.open(scene.daemon.url, scheme=scheme, width=width)
    ground = browser.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(re.findall(r"\d+", ground)[0]) < 128) == (scheme == "dark")
    assert browser.least_contrast() >= 4.5
    assert browser.evaluate("document.documentElement.scrollWidth") <= width


def test_a_standby_names_the_leader_and_claims_nothing(scene, browser, box, new_cli):
    browser.open(new_cli(box, env=fleet_env(box)).daemon(*CLUSTER).url)
    assert browser.texts("#headline") == [f"Standby: {status(scene.daemon)['leader']} does the work"]
    assert not any(text.isdigit() for text in browser.texts("#counts b"))


def test_without_consul_s_answer_the_page_does_not_look_clean(browser, box, new_cli):
    daemon = new_cli(box, env={"CONSUL_HTTP_ADDR": f"127.0.0.1:{box.ports.one()}"}).daemon(wait=False)
    eventually(lambda: daemon.metric("problems", fault="unreachable"))
    browser.open(daemon.url)
    assert browser.texts("#headline") == ["Cannot check Consul against Nomad"]
    assert "Consul" in browser.texts("#causes li")[0]
    assert not any(text.isdigit() for text in browser.texts("#counts b"))


def test_the_page_follows_the_daemon_and_says_when_it_is_gone(scene, browser, box, finished, new_cli):
    daemon = new_cli(box).daemon(*CLUSTER, "--dry-run")
    browser.open(f"{daemon.url}/?filter=latecomer")
    assert browser.texts("#findings td b") == []
    key = stale(box, finished, "latecomer")
    try:
        eventually(lambda: browser.texts("#findings td b") == ["latecomer"])
    finally:
        box.consul.api.put("/v1/catalog/deregister", {"Node": "rack1", "ServiceID": key})
    daemon.stop()
    eventually(lambda: browser.texts("#headline") == ["The daemon does not answer"])


def test_missing_and_held_entries_are_shown_with_their_reasons(browser, box, new_cli):
    web = web_job("vanishing")
    entries = box.entries(*box.run_job(web))
    unknown = put_in_catalog(box, "rack3", entry_id(), "vanishing-unknown")
    daemon = new_cli(box, env={"CONSUL_RECONCILER_OWN_ALL_NODES": "true"}).daemon(*CLUSTER, "--dry-run")
    browser.open(f"{daemon.url}/?filter=vanishing-unknown")
    assert browser.texts("#findings .badge, #findings td > code") == ["held", "unconfirmed"]
    box.consul.api.put("/v1/catalog/deregister", {"Node": "rack3", "ServiceID": unknown})

    browser.open(f"{new_cli(box).daemon().url}/?filter=vanishing")

    def both_are_missing():
        for entry in entries & box.host.consul.services().keys():  # Nomad puts them back every 30 seconds.
            box.host.consul.api.put(f"/v1/agent/service/deregister/{entry}")
        return browser.texts("#findings .badge, #findings td > code") == ["missing", "not_registered"] * 2

    eventually(both_are_missing)
    assert browser.texts("#headline") == ["2 services are missing from Consul"]
    box.nomad.stop_job(web)


def test_declared_services_and_templates_are_shown_without_what_was_rendered(browser, box, new_cli, tmp_path):
    blocks = (
        template(tmp_path / "good.cfg", data='{{ "CONFIDENTIAL" | toLower }}'),
        template(tmp_path / "bad.cfg", data="text", validate=["false"]),
        'service { name = "edge-http" }',
    )
    daemon = new_cli(box, env=tokens(box)).daemon("--jobs", HostTask(tmp_path).declare(*blocks))
    browser.open(daemon.url)
    eventually(lambda: browser.texts("#templates .badge") == ["failing", "rendered"])
    assert browser.texts("#templates code") == [str(tmp_path / "bad.cfg"), str(tmp_path / "good.cfg")]
    eventually(lambda: browser.texts("#declared .badge, #declared td b") == ["kept", "edge-http"])
    assert (daemon.metric("templates", state="failing"), daemon.metric("templates", state="ok")) == (1, 1)
    assert (tmp_path / "good.cfg").read_text() == "confidential"
    assert status(daemon)["removals"]["rows"] == []
    assert (daemon.metric("registrations_total", outcome="registered"), daemon.metric("removals_total")) == (1, 0)
    assert "confidential" not in daemon.get("/v1/status")[1]


def test_a_journal_that_cannot_be_read_is_not_shown_as_empty(box, new_cli):
    cli = new_cli(box)
    (cli.state_dir / "state.db").mkdir(parents=True)
    assert "cannot be read" in status(cli.daemon())["removals"]["problem"]


@pytest.mark.full
def test_with_50000_entries_the_browser_gets_one_screenful(browser, new_sandbox, new_cli):
    box = new_sandbox()
    fill(box, finished_allocation(box), 50_000)
    daemon = new_cli(box).daemon(*CLUSTER, "--dry-run")
    browser.open(daemon.url)
    assert browser.texts("#headline") == ["50,000 stale entries still take traffic"]
    assert len(browser.texts("#findings td b")) == 50
    assert len(daemon.get("/v1/status")[1]) < 100_000
    browser.click("#findings .note button")
    eventually(lambda: len(browser.texts("#findings td b")) == 200)
    browser.filter("number49999-")
    eventually(lambda: browser.texts("#findings td b") == ["bulk-99"])
