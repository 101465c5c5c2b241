from tests.support.layouts import also_with_workload_identity
from tests.support.sandbox.jobs import web_job


@also_with_workload_identity
def test_entries_that_come_back_in_a_clients_first_minute_go_each_time(new_sandbox, new_cli):
    """A client that returns does this only now and then, so the test registers the entry in its place."""
    box, web = new_sandbox(), web_job()
    [entry, *_] = box.entries(*box.run_job(web))
    box.nomad.stop_job(web)
    box.nomad.wait_for(web, "complete")
    box.host.nomad.restart()
    box.host.nomad.pause()  # Its own sweep must not take the entry first.
    cli = new_cli(box, env={"NOMAD_ADDR": box.nomad.server.url})
    for _ in range(5):
        box.host.consul.register(entry, "web")
        result = cli("sync", "--json")
        assert (result.code, result.findings[entry]["outcome"]) == (0, "removed")
