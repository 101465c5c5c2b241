"""With workload identity, an ended allocation's entries belong to tokens that Nomad has logged out."""

import pytest

from tests.scenarios.faults import disarm_nomad
from tests.support.cluster_scope import CLUSTER, fleet_env
from tests.support.observer import Observer
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually

pytestmark = pytest.mark.full


def test_entries_that_their_agent_can_no_longer_delete_go_and_live_ones_stay(new_sandbox, new_cli):
    box = new_sandbox(workload_identity=True, separate_consul_server=True)
    agent, seen = box.host.consul, Observer(box.host.consul)
    jobs = {name: web_job(name) for name in ("held", "ghost", "live")}
    held, ghosts, live = (box.entries(*box.run_job(web)) for web in jobs.values())
    disarm_nomad(box, box.host)
    box.consul.keep_ghosts(agent, "ghost", "ghost-group")

    def end(name, tokens_left):
        box.nomad.stop_job(jobs[name])
        box.nomad.wait_for(jobs[name], "complete")
        eventually(lambda: len(box.identity().tokens()) == tokens_left, "Nomad to log its tokens out")

    end("ghost", 4)
    for entry in ghosts:  # As when Nomad's deregistration comes after its logout.
        agent.api.put(f"/v1/agent/service/deregister/{entry}")
    assert ghosts <= box.consul.catalog(agent.name).keys() - agent.services().keys()
    fleet = new_cli(box, env=fleet_env(box))("sync", *CLUSTER, "--json")
    assert (fleet.code, fleet.verdicts(ghosts)) == (0, {("remove", "allocation_finished")})
    assert not ghosts & seen.anywhere()

    end("held", 2)
    assert held <= seen.everywhere()
    result = new_cli(box)("sync", "--json")
    assert (result.code, result.verdicts(held)) == (0, {("remove", "allocation_finished")})
    assert not held & seen.anywhere() and live <= seen.everywhere()
