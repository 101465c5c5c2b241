import pytest

from tests.support.sandbox.jobs import web_job


@pytest.mark.full
def test_three_servers_of_each_kind_go_on_without_their_leader(new_sandbox):
    box = new_sandbox(servers=3)

    for cluster in (box.consul, box.nomad):
        old = cluster.leader()
        old.kill()
        assert cluster.leader() in set(cluster.servers) - {old}
        assert cluster.snapshot()

    assert len(box.entries(*box.run_job(web_job()))) == 2
