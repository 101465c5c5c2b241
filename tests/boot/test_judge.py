"""The judge's rules, on made-up records."""

import json

import pytest

from tests.support.booted.judge import Record


def record(*rows):
    """Each row is a time, what is listed, what answers, and whether Nomad is gone at shutdown."""
    keys = ("at", "listed", "answering", "nomad_gone")
    samples = [{"boot": "1", "offered": row[1] or [], **dict(zip(keys, row, strict=True))} for row in rows]
    return Record.parse("\n".join([*map(json.dumps, samples), '{"boot": "cut sh']))


@pytest.mark.parametrize(
    ("rows", "harmed"),
    [
        ([(1, [], ["a"], False)], {"a"}),
        ([(1, None, ["a"], False), (2, [], ["a"], False)], {"a"}),
        ([(1, [], ["a"], False), (2, ["a"], ["a"], False)], {"a"}),
        ([(1, [], ["a"], False), (2, [], [], False)], set()),
        ([(1, [], ["a"], True)], set()),
        ([(1, None, ["a"], False)], set()),
    ],
    ids=["removed", "removed in an outage", "put back", "stopped by Nomad", "at shutdown", "Consul is down"],
)
def test_only_an_entry_whose_service_goes_on_answering_is_harmed(rows, harmed):
    assert record((0, ["a"], ["a"], False), *rows).harmed(60, grace=3) == harmed


def test_the_time_that_a_dead_entry_was_offered_is_summed():
    rows = (0, ["a", "b"], ["b"], False), (2, [], ["b"], False), (5, ["a"], [], False), (6, ["a"], ["a"], False)
    assert record(*rows).seconds_offered_dead() == {"a": 3}
