"""A race that the chaos run found, made certain."""

from tests.support.observer import Observer
from tests.support.proxy import Proxy
from tests.support.sandbox.jobs import web_job

DEREGISTER = "^PUT /v1/agent/service/deregister/"


def test_the_last_boots_entries_stay_once_nomad_has_started_in_mid_pass(new_sandbox, new_cli):
    box = new_sandbox(separate_consul_server=True)
    entries = box.entries(*box.run_job(web_job(count=2)))
    cli = new_cli(box)
    assert cli("sync").code == 0
    box.host.power_cut()
    cli.reboot()
    box.host.consul.start()

    def while_nomad_starts(request, forward):
        response = forward()
        box.host.nomad.start(wait=False)
        box.host.nomad.until(lambda: box.host.nomad.api.get("/v1/status/leader"), "to listen")
        return response

    with Proxy(box.host.consul) as proxy:
        proxy.on(DEREGISTER, while_nomad_starts)
        result = cli("sync", "--json", env={"CONSUL_HTTP_ADDR": proxy.url})

    assert result.verdicts(entries) == {("remove", "host_rebooted")}
    assert proxy.count(DEREGISTER) == 1
    assert len(entries & Observer(box.host.consul).agent().keys()) >= len(entries) - 1
