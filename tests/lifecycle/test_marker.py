"""The marker's rules, on histories that are slow to make. Events and accessors are those that real servers write."""

import pytest

from reconciler.clients.nomad_drain import DrainNode
from reconciler.lifecycle.eligibility import (
    SHUTDOWN_META,
    EligibilityMarker,
    IneligibleCause,
    can_restore,
    updated_marker,
)

SET, UPDATED = "Node drain strategy set", "Node drain strategy updated"
COMPLETE, DISABLED = "Node drain complete", "Node drain disabled"
ELIGIBLE, CORDON = "Node marked as eligible for scheduling", "Node marked as ineligible for scheduling"
MISSED = "Node heartbeat missed"
OWN = {"AccessorID": "client:n1", "Meta": {"message": "shutting down"}}
OLD, NEW = frozenset({"boot/1"}), frozenset({"boot/2"})
WAS_ELIGIBLE = EligibilityMarker("n1", IneligibleCause.NONE, 100, OLD)


def node(*messages, drain=OWN, first=101, **fields):
    events = [{"Message": message, "CreateIndex": index} for index, message in enumerate(messages, first)]
    ineligible = {"SchedulingEligibility": "ineligible", "DrainStrategy": None, "LastDrain": drain}
    return DrainNode.model_validate({"ID": "n1", "Status": "ready", "Events": events[-10:], **ineligible, **fields})


@pytest.mark.parametrize(
    ("history", "cause"),
    [
        (node(SET, COMPLETE, MISSED, "Node reregistered by heartbeat"), IneligibleCause.SHUTDOWN),
        (node(SET, DrainStrategy={}), IneligibleCause.SHUTDOWN),
        (node(SET, drain={"AccessorID": "token:any", "Meta": SHUTDOWN_META}), IneligibleCause.SHUTDOWN),
        (node(SET, drain={**OWN, "AccessorID": "token:acls-disabled"}), IneligibleCause.SHUTDOWN),
        (node(CORDON, ELIGIBLE, SET), IneligibleCause.SHUTDOWN),
        (node(SET, drain={"AccessorID": "token:acls-disabled", "Meta": None}), IneligibleCause.DRAIN),
        (node(SET, drain={**OWN, "AccessorID": "client:n2"}), IneligibleCause.DRAIN),
        (node(SET, DISABLED), IneligibleCause.DRAIN),
        (node(SET, UPDATED), IneligibleCause.UNSEEN),
        (node(SET, COMPLETE, ELIGIBLE, CORDON), IneligibleCause.CORDON),
        (node(f"{CORDON} due to repeated plan rejections", SET), IneligibleCause.CORDON),
        (node(CORDON, *[MISSED] * 9, SET), IneligibleCause.UNSEEN),
        (node(SET, ID="n2", drain={**OWN, "AccessorID": "client:n2"}), IneligibleCause.UNSEEN),
        (node(SET, first=50), IneligibleCause.UNSEEN),
        (node(MISSED), IneligibleCause.UNSEEN),
    ],
)
def test_only_an_unbroken_history_from_eligible_to_one_shutdown_drain_restores(history, cause):
    marker = updated_marker(WAS_ELIGIBLE, history, NEW)
    assert marker.cause is cause
    assert can_restore(marker, history, NEW) == (cause is IneligibleCause.SHUTDOWN)
    assert updated_marker(marker, history, NEW) == marker


def test_a_shutdown_drain_from_before_the_first_look_is_left_alone():
    assert updated_marker(None, node(SET, COMPLETE), NEW).cause is IneligibleCause.UNSEEN


def test_nomads_own_drain_may_follow_the_units():
    ours = updated_marker(WAS_ELIGIBLE, node(SET, drain={"Meta": SHUTDOWN_META}), OLD)
    assert updated_marker(ours, node(SET, COMPLETE, SET, COMPLETE), NEW).cause is IneligibleCause.SHUTDOWN


@pytest.mark.parametrize(
    ("status", "sockets"), [("ready", OLD), ("ready", frozenset()), ("ready", OLD | NEW), ("initializing", NEW)]
)
def test_nothing_is_due_until_a_new_client_is_ready(status, sockets):
    history = node(SET, COMPLETE, Status=status)
    assert not can_restore(updated_marker(WAS_ELIGIBLE, history, sockets), history, sockets)
