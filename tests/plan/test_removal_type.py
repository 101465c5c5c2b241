"""Whatever deletes needs a Removal, and only what a proof removes can become one."""

from dataclasses import replace

import pytest

from reconciler.model.finding import WORDS, Kind, Outcome, Reason
from reconciler.plan.judge import judge
from reconciler.plan.planner import SUBJECTS
from reconciler.plan.result import Removal
from reconciler.sweep.sweep import REMOVERS
from tests.plan.world import FINISHED, World


def test_a_finding_that_is_kept_held_or_given_up_cannot_be_a_removal():
    stale = World(FINISHED).finding()
    assert Removal(stale).entry.id == stale.id
    for finding in (World().finding(), stale.held(Reason.PAUSED, "paused"), replace(stale, outcome=Outcome.RETURNED)):
        with pytest.raises(AssertionError):
            Removal(finding)


def test_every_kind_has_its_rules_its_remover_and_its_words():
    assert set(Kind) == {rules.kind for rules in SUBJECTS} == REMOVERS.keys() == WORDS.keys()


def test_a_kind_cannot_hand_in_a_removal_past_its_proofs():
    with pytest.raises(AssertionError, match="only a proof removes"):
        judge(World(FINISHED).finding(), breaker="")
