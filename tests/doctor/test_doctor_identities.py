"""A revoked workload identity token, on a real Nomad client."""

import re
import shlex

import pytest

from tests.doctor.diagnosis import diagnose
from tests.support.proxy import Proxy, rewrite
from tests.support.sandbox.jobs import group, job, service
from tests.support.wait import eventually

pytestmark = pytest.mark.full


def test_a_restart_keeps_the_revoked_token_and_the_new_allocation_that_doctor_advises_cures_it(new_sandbox, new_cli):
    box = new_sandbox(start=False, workload_identity=True)
    if box.nomad.version < (1, 10, 5):
        pytest.skip("this Nomad logs in again at each restart")

    with Proxy(box.host.consul) as consul, Proxy(box.host.nomad) as nomad:
        box.host.nomad.config["consul"]["address"] = consul.url.removeprefix("http://")
        cli, client = new_cli(box.start()), box.host.nomad
        [old] = box.run_job(web := job("web", group(services=[service("web")])))
        [entry], [token] = box.entries(old), box.identity().tokens()
        box.consul.api.delete(f"/v1/acl/token/{token}")
        box.consul.api.put("/v1/catalog/deregister", {"Node": box.host.name, "ServiceID": entry})

        found = diagnose(cli).expect("fault", "registrations", "holds web", "only a new allocation")
        assert "restart Nomad" not in found.said("fault", "registrations")
        # A stand-in for the release before: only the version is changed.
        as_older = rewrite(lambda node: node | {"Attributes": node["Attributes"] | {"nomad.version": "1.10.4"}})
        nomad.on(rf"/v1/node/{client.node_id}(\?|$)", as_older)
        diagnose(cli, NOMAD_ADDR=nomad.url).expect("fault", "registrations", "holds web", "restart Nomad")

        box.host.consul.api.put(f"/v1/agent/service/deregister/{entry}")
        consul.requests.clear()
        client.restart()
        eventually(lambda: any(entry.encode() in r.body for r in list(consul.requests)), "Nomad to try to register it")
        assert not box.identity().tokens() and entry not in box.host.consul.services()
        found = eventually(lambda: diagnose(cli).expect("fault", "registrations", "not registered", "new allocation"))

        *_, namespace, allocation = shlex.split(re.findall("`(nomad alloc stop .*?)`", repr(found))[0])
        box.nomad.api.put(f"/v1/allocation/{allocation}/stop", namespace=namespace)
        eventually(lambda: box.entries(*box.nomad.allocations(web, "running")), "the new allocation's entry")
        eventually(lambda: diagnose(cli).expect("ok", "registrations"))
