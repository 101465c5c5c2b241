import pytest

from reconciler.daemon.follow.fleet import Fleet
from reconciler.model.allocation import Allocation
from reconciler.model.entry import ConsulService, Entry, Layer
from reconciler.model.memory import Memory
from reconciler.model.observation import ConsulNode, NomadView, Observation
from reconciler.model.policy import Scope
from reconciler.model.read import Found
from reconciler.model.report import Report
from tests.support.cluster_scope import entry_id


@pytest.mark.parametrize(("listed", "judged_again"), [(5, set()), (9, {"host"})])
def test_a_comparison_during_a_pass_counts_for_what_that_pass_finds(listed, judged_again):
    entry = Entry.of("host", "127.0.0.1", ConsulService(entry_id(), "web"), (Layer.CATALOG,))
    running = Allocation(id=entry.allocation, desired_status="run", client_status="running", modify_index=5)
    nomad, fleet = NomadView(Found(5), Found({}), {running.id: Found(running)}), Fleet(interval=30)

    others = fleet.take(0).others
    fleet.compare_allocations({running.id: listed})
    observation = Observation(0, "dc1", (ConsulNode("host", (entry,)),), Memory(), nomad=nomad, others=others)
    fleet.note(Report(Scope.CLUSTER, observation=observation), 0)

    assert fleet.take(0).nodes == judged_again
