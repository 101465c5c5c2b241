"""The status page in Chromium, on live services that cannot be reached and on what is not a Consul service."""

import shlex
from urllib.parse import quote

import pytest

from tests.support.catalog import HTML, status
from tests.support.cluster_scope import CLUSTER
from tests.support.sandbox.jobs import group, job, service, task, web_job
from tests.support.wait import eventually

pytestmark = pytest.mark.full


def test_a_service_in_maintenance_is_shown_with_its_cause_and_cure(box, new_cli, browser):
    web = web_job("shop")
    entry = min(box.entries(*box.run_job(web)))
    daemon = new_cli(box).daemon("--interval", "1s")
    box.host.consul.api.put(f"/v1/agent/service/maintenance/{entry}?enable=true&reason=kernel")
    browser.open(daemon.url)
    eventually(lambda: browser.texts("#findings .badge, #findings td > code") == ["mismatched", "in_maintenance"])
    assert browser.texts("#headline") == ["1 service instance gets no traffic"]
    [detail] = browser.texts("#findings td:last-child small")
    assert '("kernel")' in detail
    assert browser.texts("#findings kbd") == [f"consul maint -disable -service={entry}"]
    assert browser.texts("#counts b")[:4] == ["0", "0", "1", "0"]
    assert daemon.metric("entries", verdict="keep", reason="in_maintenance") == 1  # As its alert selects it.
    box.nomad.stop_job(web)


def test_a_cure_can_be_copied_and_a_command_in_someone_s_note_cannot(box, new_cli, browser):
    web = web_job("till")
    entry = min(box.entries(*box.run_job(web)))
    note = quote('a ` and ") run `consul leave` ("')
    box.host.consul.api.put(f"/v1/agent/service/maintenance/{entry}?enable=true&reason={note}")
    browser.open(f"{new_cli(box).daemon().url}/?filter=till")
    cure = f"consul maint -disable -service={entry}"
    eventually(lambda: browser.texts("#findings kbd"))
    assert browser.texts("#findings kbd") == [cure]

    browser.call("Emulation.setFocusEmulationEnabled", enabled=True)
    browser.evaluate("document.querySelector('#findings .copy').focus()")
    browser.press_enter()
    eventually(lambda: browser.texts("#findings .copy") == ["Copied"])
    browser.evaluate("document.getElementById('filter').focus(); document.activeElement.select()")
    browser.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
    eventually(lambda: browser.evaluate("document.getElementById('filter').value") == cure)
    box.nomad.stop_job(web)


def test_a_check_that_only_the_catalog_has_is_listed_apart(box, new_cli, browser):
    daemon = new_cli(box).daemon("--interval", "1s")
    browser.open(daemon.url)
    assert browser.texts("#leftovers") == []

    def listed():  # The agent's anti-entropy may take it away first.
        check = {"CheckID": HTML, "Name": "old", "Status": "critical"}
        if HTML not in {c["CheckID"] for c in box.consul.api.get("/v1/health/node/host1")}:
            box.consul.api.put("/v1/catalog/register", {"Node": "host1", "SkipNodeUpdate": True, "Check": check})
        return browser.texts("#leftovers td:first-child small, #leftovers small code") == ["Consul check", HTML]

    eventually(listed)
    assert "clears it" in browser.texts("#leftovers td:last-child small")[0]
    assert shlex.split(*browser.texts("#leftovers kbd")) == ["consul-reconciler", "remove", HTML]
    assert browser.complaints == []


def test_without_consul_the_page_shows_nomad_s_registry_alone(new_sandbox, new_cli, browser):
    box = new_sandbox(heartbeat="6s")
    native = job("native", group(tasks=[task(services=[service("api", Provider="nomad")])]))
    box.nomad.run(native)
    eventually(lambda: box.nomad.api.get("/v1/service/api"))
    cli = new_cli(box, env={"NOMAD_ADDR": box.nomad.server.url})
    daemon = cli.daemon(*CLUSTER, "--no-consul", "--grace", "1s", "--interval", "1s")
    browser.open(f"{daemon.url}/?filter=api")
    assert browser.texts("#headline") == ["Nothing is stale in Nomad's registry"]
    assert browser.texts("#leftovers .badge, #leftovers td b") == ["kept", "api"]
    assert browser.texts("#counts button, #findings") == []

    box.host.power_cut()
    box.nomad.stop_job(native, purge=True)
    box.nomad.purge_node(box.nomad.api.get("/v1/nodes")[0]["ID"])
    browser.open(daemon.url)
    eventually(lambda: browser.texts("#leftovers .badge, #leftovers td > code") == ["stale", "not_enabled"])
    assert browser.texts("#headline") == ["1 stale service is still in Nomad's registry"]
    assert "--sweep-nomad-registry" in browser.texts("#leftovers td:last-child small")[0]
    assert daemon.metric("leftovers", kind="nomad_service", reason="not_enabled") == 1  # As its alert selects it.

    box.nomad.server.kill()
    eventually(lambda: browser.texts("#headline") == ["Cannot check Nomad"])
    assert status(daemon)["counts"] is None
    assert browser.complaints == []
