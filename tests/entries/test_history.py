"""`history` reads the journal alone, so these tests write one through the product's own journal."""

import json
import time

import pytest
from click.testing import CliRunner

from reconciler.cli.commands.history import command
from reconciler.model.entry import ConsulService, Entry, Layer
from reconciler.model.errors import ConfigError, ReconcilerError
from reconciler.model.finding import Finding, Outcome, Reason, Verdict
from reconciler.state.database import Database
from reconciler.state.journal import LIMIT, Journal


def finding(service, reason=Reason.ALLOCATION_FINISHED):
    entry = Entry.of("host1", "10.0.0.1", ConsulService(id=f"{service}-1", service=service), (Layer.CATALOG,))
    return Finding.on(entry, Verdict.REMOVE, reason, "evidence")


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setattr("reconciler.cli.context.configure_logging", lambda *_: None)
    fixed = ["--config", "/dev/null", "--state-dir", str(tmp_path)]
    return lambda *args: CliRunner().invoke(command, [*fixed, *args], catch_exceptions=False)


@pytest.fixture
def journal(tmp_path, monkeypatch):
    journal, now = Journal(Database(tmp_path)), time.time()
    for hours, removed in ((30, finding("web-a")), (2, finding("api", Reason.HOST_DEAD)), (0, finding("web-b"))):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda hours=hours: now - hours * 3600)
            journal.begin([removed])
        journal.finish([removed.ended(Outcome.REMOVED)])
    return journal


@pytest.mark.parametrize(
    ("args", "services"),
    [
        ([], ["web-b", "api", "web-a"]),
        (["--since", "24h"], ["web-b", "api"]),
        (["--since", "2020-01-01", "--until", "1h"], ["api", "web-a"]),
        (["--until", "2020-01-01T10:00+02:00"], []),
        (["--service", "web-*"], ["web-b", "web-a"]),
        (["--service", "x' OR 1 --"], []),
        (["--reason", "host_dead"], ["api"]),
        (["--limit", "1"], ["web-b"]),
    ],
)
def test_filters_choose_records_newest_first(history, journal, args, services):
    assert [record["service"] for record in json.loads(history("--json", *args).stdout)["records"]] == services


def test_a_printed_time_can_be_given_back(history, journal):
    printed = json.loads(history("--json", "--reason", "host_dead").stdout)["records"][0]["time"]
    assert len(json.loads(history("--json", "--since", printed).stdout)["records"]) == 2


def test_the_table_shows_an_interrupted_removal_and_keeps_a_name_on_its_line(history, journal):
    journal.begin([finding("evil\n\x1b[2J")])
    lines = history("--limit", "1").stdout.splitlines()
    assert "interrupted" in lines[1] and r"evil\n\x1b[2J" in lines[1] and "--limit 0" in lines[-1]


def test_a_bad_filter_or_file_is_refused_and_no_file_is_no_error(history, tmp_path):
    assert "as in 90m" in history("--since", "yesterday").stderr
    with pytest.raises(ConfigError, match="allocation_finished"):
        history("--reason", "finished")
    assert "does not exist" in history().stdout and not list(tmp_path.iterdir())
    (tmp_path / "state.db").write_text("not a database" * 100)
    with pytest.raises(ReconcilerError, match="cannot be read"):
        history()


@pytest.mark.full
def test_the_journal_stops_growing(history, journal, tmp_path):
    sizes = []
    for _ in range(3):
        journal.begin([finding("flood")] * LIMIT)
        sizes.append((tmp_path / "state.db").stat().st_size)
    assert len(journal.records(limit=2 * LIMIT).value) == LIMIT and sizes[2] < sizes[1] * 1.05
    assert json.loads(history("--json", "--service", "web-*").stdout)["records"] == []
