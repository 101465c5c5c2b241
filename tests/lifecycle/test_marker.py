"""The marker's rules, on histories that are slow to make. Events and accessors are those that real servers write."""

import pytest

from reconciler.clients.nomad_drain import DrainNode
from reconciler.lifecycle.eligibility import SHUTDOWN_META, Cause, Marker, advance, due

SET, UPDATED = "Node drain strategy set", "Node drain strategy updated"
COMPLETE, DISABLED = "Node drain complete", "Node drain disabled"
ELIGIBLE, CORDON = "Node marked as eligible for scheduling", "Node marked as ineligible for scheduling"
MISSED = "Node heartbeat missed"
OWN = {"AccessorID": "client:n1", "Meta": {"message": "shutting down"}}
OLD, NEW = frozenset({"boot/1"}), frozenset({"boot/2"})
WAS_ELIGIBLE = Marker("n1", Cause.NONE, 100, OLD)


def node(*messages, drain=OWN, first=101, **fields):
    events = [{"Message": message, "CreateIndex": index} for index, message in enumerate(messages, first)]
    ineligible = {"SchedulingEligibility": "ineligible", "DrainStrategy": None, "LastDrain": drain}
    return DrainNode.model_validate({"ID": "n1", "Status": "ready", "Events": events[-10:], **ineligible, **fields})


@pytest.mark.parametrize(
    ("history", "cause"),
    [
        (node(SET, COMPLETE, MISSED, "Node reregistered by heartbeat"), Cause.SHUTDOWN),
        (node(SET, DrainStrategy={}), Cause.SHUTDOWN),
        (node(SET, drain={"AccessorID": "token:any", "Meta": SHUTDOWN_META}), Cause.SHUTDOWN),
        (node(SET, drain={**OWN, "AccessorID": "token:acls-disabled"}), Cause.SHUTDOWN),
        (node(CORDON, ELIGIBLE, SET), Cause.SHUTDOWN),
        (node(SET, drain={"AccessorID": "token:acls-disabled", "Meta": None}), Cause.DRAIN),
        (node(SET, drain={**OWN, "AccessorID": "client:n2"}), Cause.DRAIN),
        (node(SET, DISABLED), Cause.DRAIN),
        (node(SET, UPDATED), Cause.UNSEEN),
        (node(SET, COMPLETE, ELIGIBLE, CORDON), Cause.CORDON),
        (node(f"{CORDON} due to repeated plan rejections", SET), Cause.CORDON),
        (node(CORDON, *[MISSED] * 9, SET), Cause.UNSEEN),
        (node(SET, ID="n2", drain={**OWN, "AccessorID": "client:n2"}), Cause.UNSEEN),
        (node(SET, first=50), Cause.UNSEEN),
        (node(MISSED), Cause.UNSEEN),
    ],
)
def test_only_an_unbroken_history_from_eligible_to_one_shutdown_drain_restores(history, cause):
    marker = advance(WAS_ELIGIBLE, history, NEW)
    assert marker.cause is cause
    assert due(marker, history, NEW) == (cause is Cause.SHUTDOWN)
    assert advance(marker, history, NEW) == marker


def test_a_shutdown_drain_from_before_the_first_look_is_left_alone():
    assert advance(None, node(SET, COMPLETE), NEW).cause is Cause.UNSEEN


def test_nomads_own_drain_may_follow_the_units():
    ours = advance(WAS_ELIGIBLE, node(SET, drain={"Meta": SHUTDOWN_META}), OLD)
    assert advance(ours, node(SET, COMPLETE, SET, COMPLETE), NEW).cause is Cause.SHUTDOWN


@pytest.mark.parametrize(
    ("status", "sockets"), [("ready", OLD), ("ready", frozenset()), ("ready", OLD | NEW), ("initializing", NEW)]
)
def test_nothing_is_due_until_a_new_client_is_ready(status, sockets):
    history = node(SET, COMPLETE, Status=status)
    assert not due(advance(WAS_ELIGIBLE, history, sockets), history, sockets)
