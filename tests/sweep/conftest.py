"""A host whose entries no Nomad client tidies, so that only the reconciler can have removed them."""

import ctypes
import subprocess
from pathlib import Path
from uuid import uuid4

import pytest

from reconciler.sandbox.jobs import group, job, task
from tests.support.needs import needs
from tests.support.observer import Observer

CLONE_NEWNET = 0x40000000


class Yard:
    """A Consul agent without a Nomad client, beside a real cluster with a really finished allocation."""

    def __init__(self, box):
        self.box = box
        self.host = box.add_host("yard", nomad=False)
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
            self.box.consul.api.put("/v1/catalog/deregister", {"Node": "yard", "ServiceID": key})


@pytest.fixture(scope="module")
def _yard(new_module_sandbox):
    return Yard(new_module_sandbox())


@pytest.fixture
def yard(_yard):
    yield _yard
    _yard.clear()


@pytest.fixture
def sweep(yard, new_cli):
    return new_cli(yard.box, yard.host)


@pytest.fixture
def own_network():
    """Moves this thread, and all that it starts, into a network namespace where NAT rules harm nobody."""
    needs("root", "nft", "ip")
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0
