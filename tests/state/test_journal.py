"""What the journal keeps of a removal that takes several tries, and what the page counts."""

from dataclasses import replace

import pytest

from reconciler.model.entry import Layer
from reconciler.model.finding import Finding, Kind, Outcome, Reason, Verdict
from reconciler.state.activity import read_activity
from reconciler.state.database import Database
from reconciler.state.journal import Journal
from tests.plan.world import BOTH, entry

CHECK = {"CheckID": "beat", "Type": "ttl"}


def removal(layers, create_index=5):
    return Finding.on(entry("web-1", layers=layers, create_index=create_index), Verdict.REMOVE, Reason.OPERATOR, "")


def tries(journal, finding, checks, outcome):
    journal.begin([finding], {finding.key: checks})
    if outcome:
        journal.finish([finding.ended(outcome)])
    return journal.records().value[0]


@pytest.mark.parametrize("first", [Outcome.FAILED, None], ids=["failed", "cut short"])
def test_a_retry_keeps_that_the_agent_had_the_entry_and_its_checks(tmp_path, first):
    journal = Journal(Database(tmp_path))
    tries(journal, removal(BOTH), [CHECK], first)
    tries(journal, removal((Layer.CATALOG,)), [], Outcome.FAILED)
    last = tries(journal, removal((Layer.CATALOG,)), [], Outcome.REMOVED)
    assert (last.outcome, last.layers, last.checks) == ("removed", ["agent", "catalog"], [CHECK])
    assert len(journal.records().value) == (1 if first else 2)


def test_another_entry_with_that_id_takes_nothing_over(tmp_path):
    journal = Journal(Database(tmp_path))
    tries(journal, removal(BOTH), [CHECK], Outcome.FAILED)
    last = tries(journal, removal((Layer.CATALOG,), create_index=9), [], Outcome.REMOVED)
    assert (last.layers, last.checks) == (["catalog"], [])


def test_the_page_counts_every_kinds_removals_alike(tmp_path):
    database, stale = Database(tmp_path), Finding("host", "a", "web", None, Verdict.REMOVE, Reason.HOST_DEAD, "")
    removed = [*(replace(stale, kind=kind) for kind in Kind), replace(stale, kind=Kind.TOKEN, node="", id="identity")]
    Journal(database).begin([finding.ended(Outcome.REMOVED) for finding in removed])
    activity = read_activity(database, 0, [], 100).value
    assert sum(activity.removed_by_hour.values()) == len(activity.latest) == len(removed)


def test_a_damaged_record_of_an_earlier_try_does_not_stop_the_next(tmp_path):
    journal = Journal(database := Database(tmp_path))
    tries(journal, removal(BOTH), [CHECK], Outcome.FAILED)
    database.write(lambda connection: connection.execute("UPDATE journal SET registration = '{'"))
    assert tries(journal, removal((Layer.CATALOG,)), [], Outcome.REMOVED).outcome == "removed"
