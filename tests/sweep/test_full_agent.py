"""`shutdown` on an agent with many entries. benchmarks/shutdown.py has the times."""

from uuid import uuid4

import pytest

from tests.support.observer import Observer
from tests.support.proxy import Proxy, delay
from tests.support.wait import eventually

pytestmark = pytest.mark.full


def test_entries_leave_the_catalog_even_if_the_agent_is_too_slow_and_a_second_run_ends_the_job(new_sandbox, new_cli):
    box = new_sandbox(nomad=False)
    agent, cli, seen = box.host.consul, new_cli(box), Observer(box.host.consul)
    ids = {f"_nomad-task-{uuid4()}-server-web-http" for _ in range(520)}
    for entry in (*ids, "billing"):
        agent.api.put("/v1/agent/service/register", {"ID": entry, "Name": "web"})
    eventually(lambda: ids <= box.consul.catalog(agent.name).keys())

    listed, slow = [], delay(1)

    def witness(request, forward):
        listed.append(ids & box.consul.catalog(agent.name).keys())
        return slow(request, forward)

    with Proxy(agent) as proxy:
        proxy.on("^PUT /v1/agent/service/deregister/", witness)
        cut_short = cli("shutdown", "--force", "--deadline", "8s", "--json", env={"CONSUL_HTTP_ADDR": proxy.url})
    assert listed[0] == set() and cut_short.code == 1
    assert {cut_short.findings[entry]["outcome"] for entry in ids & agent.services().keys()} == {"failed"}

    assert cli("shutdown", "--force").code == 0
    assert not ids & seen.anywhere() and "billing" in seen.everywhere()
    history = cli("history", "--json", "--limit", "0").stdout
    assert all(entry in history for entry in ids)
