"""A daemon whose state folder is on a file system that is really full."""

import json
import signal
import subprocess
from contextlib import suppress

import pytest

from reconciler.model.finding import Finding, Outcome, Reason, Verdict
from reconciler.state.database import Database
from reconciler.state.journal import Journal
from tests.support.cluster_scope import config, health
from tests.support.needs import needs
from tests.support.wait import eventually
from tests.sweep.conftest import _bare_host, bare_host

__all__ = ["_bare_host", "bare_host"]


@pytest.fixture
def disk(tmp_path):
    needs("root")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_removals_go_on_and_the_daemon_is_degraded_until_the_journal_has_them(bare_host, new_cli, disk):
    cli = new_cli(bare_host.box, bare_host.host, state_dir=disk)
    flag, settings = config(cli, 'interval = "1h"')
    daemon = cli.daemon(flag, settings)
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(2**20))
    assert health(daemon)["status"] == "ok"

    first = bare_host.entry_id("web")
    bare_host.host.consul.api.put("/v1/agent/service/register", {"ID": first, "Name": "web"})
    eventually(lambda: daemon.metric("removals_total", outcome="removed"), "the removal")
    assert not bare_host.observer.anywhere()
    assert (daemon.metric("degraded"), daemon.metric("journal_behind")) == (1, 1)
    assert health(daemon)["status"] == "degraded" and "the journal lacks" in health(daemon)["causes"][0]

    settings.write_text('interval = "1h"\nstatus_page = false')
    daemon.send(signal.SIGHUP)
    eventually(lambda: "configuration reloaded" in daemon.log, "the reload")
    code, text = daemon.health()
    assert (code, json.loads(text)["status"]) == (200, "degraded")
    assert json.loads(text)["causes"] == ["the journal cannot be written; see the log"]

    (disk / "filler").unlink()
    eventually(lambda: health(daemon)["status"] == "ok", "the daemon to recover")
    assert [(record.id, record.outcome) for record in Journal(Database(disk)).records().value] == [(first, "removed")]
    assert (daemon.metric("degraded"), daemon.metric("journal_behind")) == (0, 0)


def test_the_records_that_wait_are_the_latest_and_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("reconciler.state.database.BACKLOG_LIMIT", 4)
    journal = Journal(Database(folder := tmp_path / "state"))
    folder.write_text("not a folder")
    for name in "abc":
        finding = Finding("host1", name, "web", None, Verdict.REMOVE, Reason.ALLOCATION_FINISHED, "")
        journal.begin([finding])
        journal.finish([finding.ended(Outcome.REMOVED)])
    assert not journal.catch_up()
    folder.unlink()
    assert journal.catch_up() and journal.catch_up()
    assert [(record.id, record.outcome) for record in journal.records().value] == [("c", "removed"), ("b", "removed")]
