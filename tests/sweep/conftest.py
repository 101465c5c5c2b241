"""A host whose entries no Nomad client tidies, so that only the reconciler can have removed them."""

from uuid import uuid4

import pytest

from tests.support.observer import Observer
from tests.support.sandbox.jobs import group, job, task


class BareHost:
    """A Consul agent without a Nomad client, beside a real cluster with a really finished allocation."""

    def __init__(self, box):
        self.box = box
        self.host = box.add_host("bare", nomad=False)
        self.observer = Observer(self.host.consul)
        batch = job("done", group(tasks=[task(command=["/bin/true"])], ports=()), Type="batch")
        box.nomad.submit(batch)
        self.finished = box.nomad.wait_for(batch, "complete")[0]["ID"]

    def entry_id(self, name):
        return f"_nomad-task-{self.finished}-server-{name}-{uuid4().hex[:6]}"

    def stale(self, name="web", key=None, **fields):
        key = key or self.entry_id(name)
        self.host.consul.register(key, name, **fields)
        return key

    def ghost(self, name="web", key=None, **fields):
        key = key or self.entry_id(name)
        self.box.consul.make_ghost(self.host.consul, key, name, **fields)
        return key

    def clear(self):
        self.box.consul.api.delete("/v1/kv/consul-reconciler/paused")
        for key in self.observer.agent():
            self.observer.client.agent.service.deregister(key)
        for key in self.observer.catalog():
            self.box.consul.api.put("/v1/catalog/deregister", {"Node": "bare", "ServiceID": key})
        self.box.consul.restore_agent_token(self.host.consul)


@pytest.fixture(scope="module")
def _bare_host(new_module_sandbox):
    return BareHost(new_module_sandbox())


@pytest.fixture
def bare_host(_bare_host):
    yield _bare_host
    _bare_host.clear()


@pytest.fixture
def sweep(bare_host, new_cli):
    return new_cli(bare_host.box, bare_host.host)
