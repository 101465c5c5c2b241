"""Hosts that only look dead."""

import pytest

from tests.support.cluster_scope import CLUSTER, HEARTBEAT, QUICK, config, fleet_env, more_passes, wait_dead
from tests.support.observer import Observer
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually


@pytest.mark.full
def test_a_paused_host_ends_with_exactly_its_live_services_and_a_paused_consul_agent_loses_none(new_sandbox, new_cli):
    box = new_sandbox(hosts=3, heartbeat=HEARTBEAT)
    _, frozen, muted = box.hosts
    job = web_job(host=frozen.name)
    lost = box.entries(*box.run_job(job))
    box.run_job(web_job(host=muted.name))
    observer = Observer(box.host.consul)
    others = observer.catalog(frozen.name).keys() - lost
    untouched = observer.catalog(muted.name)
    assert others and len(untouched) == 3
    cli = new_cli(box, env=fleet_env(box))
    daemon = cli.daemon(*CLUSTER, "--grace", "2s", "--interval", "1s", *config(cli, QUICK))

    paused = [frozen.consul, frozen.nomad, muted.consul]
    for agent in paused:
        agent.pause()
    wait_dead(box, frozen, muted)
    eventually(lambda: daemon.metric("entries", reason="still_serving") == len(lost), "its task's entries to be held")
    more_passes(daemon, 4)
    assert observer.catalog(frozen.name).keys() == lost | others  # The kernel accepts for a frozen process too.
    assert observer.catalog(muted.name) == untouched  # With their indexes, so none was removed and put back.

    for agent in paused:
        agent.resume()
    box.nomad.wait_for(job, "complete")

    def exactly_the_live_ones():
        live = box.entries(*box.nomad.wait_for(job, "running"))
        own = Observer(frozen.consul)
        return len(live) == 2 and own.agent().keys() == own.catalog().keys() == live | others

    eventually(exactly_the_live_ones, "the host to have exactly its live services", timeout=180, interval=0.5)
    assert observer.catalog(muted.name) == untouched
