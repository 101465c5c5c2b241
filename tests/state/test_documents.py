"""State that cannot be read is unknown, and is not overwritten."""

import sqlite3
from contextlib import closing

import pytest

from reconciler.model.memory import Memory
from reconciler.state.database import Database
from reconciler.state.documents import Document

EARLIER, LATER = Memory(highest_index=77), Memory(highest_index=1)


@pytest.fixture
def database(tmp_path):
    database = Database(tmp_path)
    assert Document(database, "memory", Memory).save(EARLIER)
    return database


def stored(database):
    with closing(sqlite3.connect(database.path)) as connection:
        return dict(connection.execute("SELECT * FROM documents"))


def test_what_was_locked_when_it_was_read_is_not_replaced_once_the_lock_has_gone(database):
    document = Document(database, "memory", Memory)
    with closing(sqlite3.connect(database.path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert document.load() is None
    assert not document.save(LATER)
    assert document.load() == Document(database, "memory", Memory).load() == EARLIER
    assert any("cannot be read" in warning for warning in database.warnings)


def test_a_damaged_document_is_kept_under_another_name(database):
    with closing(sqlite3.connect(database.path)) as connection, connection:
        connection.execute("UPDATE documents SET content = '{\"timers\": 1'")
    document = Document(database, "memory", Memory)
    assert document.load() is None
    assert document.save(LATER)
    assert stored(database)["memory (damaged)"] == '{"timers": 1'
    assert Document(database, "memory", Memory).load() == LATER


def test_a_corrupt_file_is_kept_beside_a_new_one(database):
    database.path.write_bytes(b"not a database" * 100)
    document = Document(database, "memory", Memory)
    assert document.load() is None
    assert document.save(LATER)
    assert database.path.with_suffix(".corrupt").read_bytes() == b"not a database" * 100
    assert Document(database, "memory", Memory).load() == LATER
