"""State that a release stored opens whole in every later one."""

import json
import sqlite3
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from reconciler.jobs.services.registrar import _Digests
from reconciler.jobs.templates.render.pending_changes import _Pending
from reconciler.lifecycle.eligibility import EligibilityMarker
from reconciler.model.memory import Memory
from reconciler.model.read import Found
from reconciler.state.database import FORMAT, Database
from reconciler.state.documents import Document
from reconciler.state.journal import Journal
from reconciler.sweep.memory import _Stored
from tests.plan.test_leftovers import pruned, seen

SAMPLES = [*(f"format-{number}" for number in range(1, FORMAT + 1)), "written-by-b216bc0", "written-by-cd360e7"]
DEAD_FIELDS = {"survivors", "newest_live", "newest_live_at", "newest_entry", "vanished", "had_sockets"}
SHAPES = {
    "cluster-id/dc1/global/": str,
    "eligibility": EligibilityMarker,
    "declared/registered": dict[str, _Digests],
    "declared/restarts": dict[str, dict[str, list[float]]],
    "templates": _Pending,
}


def documents(database):
    with closing(sqlite3.connect(database.path)) as connection:
        return {name: json.loads(content) for name, content in connection.execute("SELECT * FROM documents")}


def load(sample, folder):
    database = Database(folder)
    folder.mkdir(exist_ok=True)
    with closing(sqlite3.connect(database.path)) as connection:
        connection.executescript(Path(__file__).with_name(f"{sample}.sql").read_text())
    return database


def journal(database):
    with closing(sqlite3.connect(database.path)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute("SELECT * FROM journal ORDER BY number DESC")]


def migrate(database):
    assert database.write(lambda connection: connection.execute("PRAGMA user_version").fetchone()) == Found((FORMAT,))


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_document_keeps_all_its_fields_when_it_is_read_and_written_again(sample, tmp_path):
    before = documents(stored := load(sample, tmp_path))
    for name in before:
        document = Document(stored, name, _Stored if name.startswith("memory/") else SHAPES[name])
        assert document.save(document.load(), always=True)

    after = documents(stored)
    assert after.keys() == before.keys() and not stored.warnings
    for name, content in before.items():
        if name.startswith("memory/"):  # A later release may add fields. Timers have a test of their own.
            kept = {field: value for field, value in content.items() if field not in {*DEAD_FIELDS, "timers"}}
            assert after[name].items() >= kept.items() and not after[name].keys() & DEAD_FIELDS
        else:
            assert after[name].items() >= content.items() if isinstance(content, dict) else after[name] == content


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_journal_keeps_its_records_and_a_read_leaves_the_file_as_it_is(sample, tmp_path):
    rows, content = journal(stored := load(sample, tmp_path)), stored.path.read_bytes()
    records = Journal(stored).records().value
    assert stored.path.read_bytes() == content
    migrate(stored)
    assert Journal(stored).records().value == records
    for row, record in zip(rows, map(asdict, records), strict=True):
        registration = json.loads(row["registration"])
        beside = registration.pop("_journal", {})
        plain = {name: row[name] for name in ("time", "node", "id", "service", "allocation", "reason", "detail")}
        assert record.items() >= (plain | beside | {"outcome": row["outcome"], "registration": registration}).items()


def test_the_first_records_get_their_kind_and_the_layer_that_their_reason_names(tmp_path):
    with closing(sqlite3.connect((stored := load("written-by-b216bc0", tmp_path)).path)) as connection, connection:
        add = "INSERT INTO journal VALUES (NULL, 1, ?, ?, 'web', NULL, ?, '', 'removed', '{}')"
        connection.executemany(add, [("", "accessor", "allocation_finished"), ("bare", "ghost", "catalog_ghost")])
    found = {record.id: (record.kind, record.layers) for record in Journal(stored).records().value}
    assert [found[key] for key in ("accessor", "ghost", "billing-1")] == [
        ("token", None),
        ("service", ["catalog"]),
        ("service", None),
    ]


def test_a_wait_to_prune_goes_on_and_grace_periods_start_again(tmp_path):
    timers = {"prune/host/7": 0.0, "dead/host/7": 0.0, "token/accessor": 0.0, "registry/host_dead.a.0": 0.0}
    with closing(sqlite3.connect((stored := load("format-1", tmp_path)).path)) as connection, connection:
        connection.execute("INSERT INTO documents VALUES ('memory/cluster', ?)", [json.dumps({"timers": timers})])
    migrated = Document(stored, "memory/cluster", Memory).load().timers
    assert len(migrated) == 1 and pruned(seen(memory=replace(seen().memory, timers=migrated)))


def test_a_damaged_document_or_record_does_not_stop_the_migration(tmp_path):
    with closing(sqlite3.connect((stored := load("format-1", tmp_path)).path)) as connection, connection:
        connection.execute("INSERT INTO documents VALUES ('memory/cut', '{\"timers\": 1'), ('memory/none', 'null')")
        connection.execute("INSERT INTO journal VALUES (NULL, 1, 'n', 'cut', 'db', NULL, 'r', '', 'removed', '{')")
        connection.execute("INSERT INTO journal VALUES (NULL, 1, 'n', 'none', 'db', NULL, 'r', '', 'removed', 'null')")
    migrate(stored)
    assert [row["registration"] for row in journal(stored) if row["id"] == "cut"] == ["{"]
    assert len(Journal(stored).records(service="web").value) == 1


@pytest.mark.parametrize("release", ["b216bc0", "cd360e7"])
def test_restore_puts_back_what_a_release_removed(release, cluster_with_bare_host, new_cli):
    box, host = cluster_with_bare_host
    cli = new_cli(box, host)
    load(f"written-by-{release}", cli.state_dir)
    box.consul.api.put("/v1/catalog/register", {"Node": "external", "Address": "127.0.0.2"})

    assert [record["service"] for record in cli("history", "--json").json["records"]] == [
        "db",
        "billing",
        "ghost",
        "web",
    ]
    for entry in ("billing-1", "db-1"):
        assert cli("restore", entry, "--yes").code == 0
    billing = host.consul.services()["billing-1"]
    assert (billing["Port"], billing["Meta"]) == (9000, {"team": "a"})
    assert "db-1" in box.consul.catalog("external")
    for removed in (cli("remove", "billing-1", "--yes"), cli("remove", "db-1", "--node", "external", "--yes")):
        assert removed.code == 0, removed


@pytest.fixture(scope="module")
def cluster_with_bare_host(new_module_sandbox):
    box = new_module_sandbox()
    return box, box.add_host("bare", nomad=False)
