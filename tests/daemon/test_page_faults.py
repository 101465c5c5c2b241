"""The status page in Chromium when things go wrong, and for those with a keyboard, a phone or another time zone."""

import signal
import time
from contextlib import closing
from datetime import UTC, datetime
from itertools import combinations

import pytest

from reconciler.model.observation import PAUSE_KEY
from reconciler.state.database import Database
from tests.support.catalog import HTML, pause, resume, stale, status
from tests.support.cli import Cli
from tests.support.cluster_scope import CLUSTER, entry_id, finished_allocation, health, put_in_catalog
from tests.support.proxy import Proxy, hang_up
from tests.support.wait import consistently, eventually, retry_unless

NOW = time.time()
# The chart needs a day of removals, so these records are written into the journal: hours ago, service, outcome.
RECORDS = [(hours, "bulk", "removed") for hours in range(12, 0, -1) for _ in range(1100 + hours)]
RECORDS += [(0, "Übung", "removed"), (0, "stubborn", "failed")]


@pytest.fixture(scope="module")
def daemon(box):
    with closing(Cli(box)) as cli:
        insert = (
            "INSERT INTO journal (time, node, id, service, reason, detail, outcome, registration)"
            " VALUES (?, 'rack9', 'an-id', ?, 'allocation_finished', 'it ended', ?, '{}')"
        )
        rows = [(NOW - hours * 3600, service, outcome) for hours, service, outcome in RECORDS]
        Database(cli.state_dir).write(lambda connection: connection.executemany(insert, rows))
        yield cli.daemon(*CLUSTER, "--dry-run", "--interval", "1s")


@pytest.fixture
def stale_entry(box, finished, daemon):
    key = stale(box, finished, "web")
    eventually(lambda: status(daemon)["counts"]["stale"] == 1)
    yield key
    box.consul.api.put("/v1/catalog/deregister", {"Node": "rack1", "ServiceID": key})
    eventually(lambda: status(daemon)["counts"]["stale"] == 0)


def test_a_frozen_daemon_is_noticed_while_someone_types_and_the_old_data_stays_legible(daemon, browser):
    browser.open(daemon.url)
    assert browser.texts("#summary.good #headline") == ["Nothing is stale or missing"]
    browser.filter("b")

    def types_and_is_told():
        browser.call("Input.insertText", text=" ")
        return browser.texts("#summary.bad #headline") == ["The daemon does not answer"]

    daemon.send(signal.SIGSTOP)
    try:
        eventually(types_and_is_told, interval=0.05, timeout=30)
        for scheme in ("light", "dark"):
            browser.use_scheme(scheme)
            assert browser.least_contrast() >= 4.5
    finally:
        daemon.send(signal.SIGCONT)
    eventually(lambda: browser.texts("#summary.good #headline"))
    browser.filter("stubborn")
    eventually(lambda: browser.texts("#removals td b") == ["stubborn"])


def test_a_new_pause_shows_without_a_timed_pass_with_its_note_and_how_to_resume(box, new_cli, browser):
    daemon = new_cli(box).daemon("--interval", "1h")
    browser.open(daemon.url)
    try:
        pause(box, f"Jörg restores Nomad {HTML}\n")
        eventually(lambda: browser.texts("#pause q") == [f"Jörg restores Nomad {HTML}"], timeout=20)
        assert browser.texts("#headline, #pause kbd") == [
            "Removals are paused",
            "consul kv delete consul-reconciler/paused",
        ]
        eventually(lambda: health(daemon)["status"] == "degraded", "a pass to see the pause")
        assert health(daemon)["causes"] == [f"removals are paused by the key {PAUSE_KEY}: Jörg restores Nomad {HTML}"]
        pause(box, "x" * 100_000)
        eventually(lambda: status(daemon)["pause"]["note"] == "x" * 500 + "…")
    finally:
        resume(box)
    eventually(lambda: browser.texts("#headline, #pause p") == ["Nothing is stale or missing"])


def test_plan_and_explain_show_the_pause_s_note_on_one_line(box, new_cli):
    cli = new_cli(box)
    try:
        pause(box, "ask\r\nJörg\x1b[2J")
        for done in (cli("plan"), cli("explain", "consul", *CLUSTER)):
            assert f"paused by the key {PAUSE_KEY}: ask Jörg\\x1b[2J\n" in done.stderr, done
    finally:
        resume(box)


@pytest.mark.full
def test_the_pause_key_is_read_for_the_page_only_while_someone_looks(box, new_cli):
    with Proxy(box.host.consul) as proxy:
        daemon = new_cli(box, env={"CONSUL_HTTP_ADDR": proxy.url}).daemon("--interval", "1h")

        def own_reads():  # A pass asks with `consistent`.
            return proxy.count(r"^GET /v1/kv/(?!.*consistent)")

        consistently(lambda: own_reads() == 0, seconds=1)
        started = time.monotonic()
        for _ in range(20):
            assert status(daemon)["pause"] is None
        assert 1 <= own_reads() <= 1 + time.monotonic() - started


def test_held_finds_paused_entries(box, daemon, stale_entry, browser):
    try:
        pause(box)
        browser.open(f"{daemon.url}/?filter=held")
        eventually(lambda: browser.texts("#findings small code, #findings td > code") == [stale_entry, "paused"])
        assert browser.texts("#findings td:first-child small") == ["removal held back"]
        browser.click("#counts button:nth-child(4)")
        eventually(lambda: browser.texts("#counts [aria-pressed=true] b") == ["1"])
        assert browser.texts("#findings small code") == [stale_entry]
    finally:
        resume(box)


@pytest.mark.full
def test_a_filter_that_is_too_long_is_said_to_be_and_the_page_stays_live(daemon, browser):
    browser.open(daemon.url)
    for text in ("a " * 17, "é" * 3000):  # Too many words, and too long an address.
        browser.evaluate(f"document.getElementById('filter').value = '{text}'")
        browser.evaluate("document.getElementById('filter').dispatchEvent(new Event('input'))")
        eventually(lambda: browser.texts("#too-long"))
        assert browser.texts("#summary.good #headline") == ["Nothing is stale or missing"]
        browser.filter("stubborn")
        eventually(lambda: browser.texts("#too-long, #removals td b") == ["stubborn"])


@pytest.mark.full
def test_a_hidden_tab_s_title_follows_the_daemon_and_a_sleeping_one_claims_nothing(box, new_cli, browser):
    daemon = new_cli(box).daemon()
    browser.open(daemon.url)
    browser.call("Page.setWebLifecycleState", state="frozen")  # It also hides the tab, until it is shown again.
    try:
        assert browser.evaluate("document.title").startswith("Not updated")
        browser.call("Page.setWebLifecycleState", state="active")
        eventually(lambda: browser.evaluate("document.title").startswith("Nothing is stale"))
        daemon.stop()
        eventually(lambda: browser.evaluate("document.title").startswith("The daemon does not answer"))
        assert browser.evaluate("document.hidden")
    finally:
        browser.call("Page.setWebLifecycleState", state="active")
        browser.call("Emulation.setFocusEmulationEnabled", enabled=True)


@pytest.mark.full
def test_an_agent_that_hangs_is_named_although_no_pass_has_noticed(new_sandbox, new_cli, browser):
    box = new_sandbox(heartbeat="5m")
    daemon = new_cli(box).daemon(*CLUSTER, "--dry-run", "--interval", "1h")
    browser.open(daemon.url)
    for agent, name in ((box.host.consul, "Consul"), (box.host.nomad, "Nomad"), (box.nomad.server, "Nomad")):
        eventually(lambda: browser.texts("#summary.good"))
        agent.pause()
        eventually(lambda: browser.texts("#headline") == ["Cannot check Consul against Nomad"])
        assert browser.texts("#causes li")[0].startswith(f"{name} at ")
        assert "0" not in browser.texts("#counts b")
        assert health(daemon)["status"] == "ok"
        agent.resume()


@pytest.mark.full
def test_an_address_that_hangs_is_named_while_another_answers(box, new_cli, browser):
    config = (cli := new_cli(box, env={"NOMAD_ADDR": None})).folder / "config.toml"
    config.write_text(f'nomad.addresses = ["{box.host.nomad.url}", "{box.nomad.server.url}"]')
    browser.open(cli.daemon("--config", config).url)
    box.host.nomad.pause()
    try:
        expected = f"Nomad at {box.host.nomad.url} does not answer; another address does"
        eventually(lambda: expected in browser.texts("#summary.warn #causes li"))
    finally:
        box.host.nomad.resume()
    eventually(lambda: browser.texts("#summary.good"))


@pytest.mark.full
def test_a_pause_stays_shown_while_consul_is_down_even_to_a_first_viewer(box, new_cli, browser):
    with Proxy(box.host.consul) as proxy:
        try:
            pause(box, "restoring")
            daemon = new_cli(box, env={"CONSUL_HTTP_ADDR": proxy.url}).daemon("--interval", "0.2s")
        finally:
            proxy.on("", hang_up)
            proxy.drop_connections()
            resume(box)
        daemon.wait_healthy(503)
        browser.open(daemon.url)
        assert browser.texts("#headline, #pause q") == ["Cannot check Consul against Nomad", "restoring"]
        proxy.clear()
        eventually(lambda: browser.texts("#pause p") == [])


def test_a_tile_lists_what_it_counts_whatever_the_services_are_called(box, daemon, stale_entry, browser):
    put_in_catalog(box, "rack2", "bread", "stale-missing-held")
    eventually(lambda: status(daemon, filter="bread")["findings"]["total"])
    browser.open(daemon.url)
    for tile, expected in ((1, ["web"]), (2, []), (4, [])):
        browser.click(f"#counts button:nth-child({tile})")
        eventually(lambda tile=tile: browser.texts(f"#counts button:nth-child({tile})[aria-pressed=true]"))
        assert browser.texts("#findings td b") == expected
        assert "matching" not in browser.texts("#removals h2")[0]


@pytest.mark.full
def test_a_redraw_keeps_the_keyboard_s_focus(box, finished, daemon, browser):
    def focused():
        return browser.evaluate("document.activeElement.innerText").split()

    browser.open(daemon.url)
    browser.evaluate("document.querySelector('#counts button:nth-child(2)').focus()")
    key = stale(box, finished, "web")
    try:
        eventually(lambda: browser.texts("#counts b")[0] == "1")
    finally:
        box.consul.api.put("/v1/catalog/deregister", {"Node": "rack1", "ServiceID": key})
    assert focused()[:2] == ["0", "missing"]

    browser.evaluate("document.querySelector('#removals button').focus()")
    browser.press_enter()
    eventually(lambda: len(browser.texts("#removals td b")) == 200)
    assert focused() == ["Show", "more"]
    browser.press_enter()
    eventually(lambda: len(browser.texts("#removals td b")) == 800)
    assert browser.evaluate("document.activeElement.id") == "removals"


def test_the_filter_finds_removals_by_outcome_and_ignores_case_beyond_ascii(daemon, browser):
    browser.open(daemon.url)
    for text, expected in (("FAILED", ["stubborn"]), ("übUNG", ["Übung"]), ("b removed", ["Übung", *["bulk"] * 4])):
        browser.filter(text)
        eventually(lambda expected=expected: browser.texts("#removals td b") == expected, text, timeout=20)


def test_times_are_in_utc_and_say_so_wherever_the_browser_is(daemon, browser):
    browser.call("Emulation.setTimezoneOverride", timezoneId="Asia/Kolkata")
    try:
        browser.open(daemon.url)
        assert browser.evaluate("new Date().getTimezoneOffset()") == -330
        assert browser.texts("#removals td")[4].endswith(f"{datetime.fromtimestamp(NOW, UTC):%H:%M:%S} UTC")
        assert browser.texts("#removals > small") == ["By hour, in UTC"]
        assert {text[-3:] for text in browser.texts(".hour > :last-child") if text} == {":00"}
    finally:
        browser.call("Emulation.setTimezoneOverride", timezoneId="")


@pytest.mark.parametrize("width", [320, 375, 800, 1000])
def test_the_chart_s_labels_do_not_overprint(daemon, browser, width):
    browser.open(daemon.url, width=width)
    boxes = browser.text_boxes(".chart")
    assert len(boxes) > 6  # The hours, and at least one count.
    for a, b in combinations(boxes, 2):
        apart = a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
        assert apart, (a, b)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.full
def test_with_consul_s_server_down_nothing_unread_is_shown_as_fact(new_sandbox, new_cli, browser):
    box = new_sandbox(separate_consul_server=True)
    finished = finished_allocation(box)
    box.host.nomad.kill()  # Or it would remove the entry itself.
    box.host.consul.register(key := entry_id(finished), "web", Check={"TTL": "1h", "Status": "critical"})
    daemon = new_cli(box, env={"NOMAD_ADDR": box.nomad.server.url}).daemon("--dry-run", "--interval", "1s")
    browser.open(f"{daemon.url}/?filter={key}")
    assert browser.texts("#findings .badge, #findings td:nth-child(3)") == ["stale", "host1"]

    box.consul.server.kill()

    def only_the_agent_was_read():
        document = status(daemon, filter=key)
        retry_unless([row["layers"] for row in document["findings"]["rows"]] == [["agent"]], document["health"])
        return True

    eventually(only_the_agent_was_read)
    eventually(lambda: browser.texts("#findings .badge") == ["stale, may take traffic"])
    assert browser.texts("#headline") == ["Cannot check Consul against Nomad"]
    assert browser.texts("#findings td:nth-child(3)") == ["host1"]
    assert set(browser.texts("#counts small")) == {"not known"}
    assert not any(text.isdigit() for text in browser.texts("#counts b"))
