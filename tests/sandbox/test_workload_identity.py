"""Services and tasks really log in to Consul."""

import pytest

from reconciler.sandbox.api import ApiError
from tests.support.sandbox.jobs import group, job, service, task
from tests.support.wait import eventually


@pytest.mark.full
def test_a_service_and_a_task_get_tokens_of_their_own_until_their_allocation_ends(new_sandbox):
    box = new_sandbox(workload_identity=True)
    box.consul.api.put("/v1/kv/colour", b"blue")
    template = {"EmbeddedTmpl": '{{ key "colour" }}', "DestPath": "local/colour"}
    server = task(services=[service("web")], Templates=[template], Consul={"Cluster": "default"})
    [allocation] = box.run_job(web := job("web", group(tasks=[server])))

    folder = box.host.nomad.data_dir / "alloc" / allocation["ID"] / "server"
    assert (folder / "local/colour").read_text() == "blue"
    as_task = box.consul.api.using((folder / "secrets/consul_token").read_text())
    tokens = box.identity().tokens()
    assert tokens.pop(as_task.get("/v1/acl/token/self")["AccessorID"])["Roles"][0]["Name"] == "nomad-default-tasks"
    assert [token["ServiceIdentities"] for token in tokens.values()] == [[{"ServiceName": "web"}]]
    with pytest.raises(ApiError, match="Permission denied"):
        box.consul.api.using(box.host.nomad.consul_token.secret).get("/v1/kv/colour")
    assert box.identity().login(node_id="n").accessor in box.identity().tokens()

    box.nomad.stop_job(web)
    eventually(lambda: len(box.identity().tokens()) == 1, "Nomad to log its own out")
