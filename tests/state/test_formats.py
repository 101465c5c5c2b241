"""State that a release stored opens whole in every later one."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from reconciler.declared.registrar import _Digests
from reconciler.lifecycle.eligibility import EligibilityMarker
from reconciler.model.memory import Memory
from reconciler.state.database import FORMAT, Database
from reconciler.state.documents import Document
from reconciler.state.journal import Journal
from reconciler.templates.render.pending_changes import _Pending

SHAPES = {
    "memory/node/dc1/host1": Memory,
    "cluster-id/dc1/global/": str,
    "eligibility": EligibilityMarker,
    "declared/registered": dict[str, _Digests],
    "declared/restarts": dict[str, dict[str, list[float]]],
    "templates": _Pending,
}


def documents(database):
    with closing(sqlite3.connect(database.path)) as connection:
        return {name: json.loads(content) for name, content in connection.execute("SELECT * FROM documents")}


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    database = Database(tmp_path)
    with closing(sqlite3.connect(database.path)) as connection:
        connection.executescript(Path(__file__).with_name(f"format-{request.param}.sql").read_text())
    return database


def test_every_document_keeps_all_its_fields_when_it_is_read_and_written_again(stored):
    before = documents(stored)
    assert before.keys() == SHAPES.keys()
    for name, shape in SHAPES.items():
        document = Document(stored, name, shape)
        assert document.save(document.load(), always=True)

    for name, content in documents(stored).items():
        # A later release may add fields.
        assert content.items() >= before[name].items() if isinstance(content, dict) else content == before[name]
    assert not stored.warnings


def test_the_journal_keeps_its_records(stored):
    [record] = Journal(stored).records(service="web").value
    assert (record.node, record.reason, record.outcome) == ("host1", "allocation_finished", "removed")
    assert (record.registration["Port"], record.registration["Tags"]) == (8080, ["v1"])
