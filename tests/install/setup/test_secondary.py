"""`setup` in a secondary Consul datacenter, whose policies and tokens are replicated from the primary."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.install.setup.shell import ETC, Shell, made_by_setup
from tests.support.sandbox.agent import merged
from tests.support.systemd import needs_systemd
from tests.support.wait import consistently, eventually

pytestmark = [needs_systemd, pytest.mark.full]


@pytest.mark.parametrize("tokens_too", [True, False], ids=["tokens replicated", "policies only"])
def test_it_waits_for_replication(new_sandbox, machine, tokens_too):
    primary = new_sandbox(start=False, nomad=False)
    primary.consul.server.config["ports"]["serf_wan"] = wan = primary.ports.one()
    primary.start()
    box, token = new_sandbox(start=False), primary.consul.management_token
    server = box.consul.server
    box.consul.management_token = server._management_token = token
    server.config["acl"] |= {"tokens": {"agent": token, "replication": token}, "enable_token_replication": tokens_too}
    secondary = {"datacenter": "dc2", "retry_join_wan": [f"127.0.0.1:{wan}"], "ports": {"serf_wan": box.ports.one()}}
    server.config = merged(server.config, secondary, {"connect": {"enabled": False}})
    server.start()
    eventually(lambda: server.api.get("/v1/acl/replication")["ReplicatedIndex"], "replication to start")
    box.start()

    # Replication ends its blocking queries, and then fails until its token is back.
    server.api.put("/v1/agent/token/replication", {"Token": "11111111-2222-3333-4444-555555555555"})
    primary.consul.create_token("")
    eventually(lambda: server.api.get("/v1/acl/replication")["LastError"] > "1", "replication to fail")
    shell = Shell(machine, box)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(shell.setup, "--yes")
        names = lambda: [policy["Name"] for policy in primary.consul.api.get("/v1/acl/policies")]  # noqa: E731
        eventually(lambda: running.done() or "consul-reconciler-node" in names(), "the policy to be made")
        consistently(lambda: not running.done() or running.result(), seconds=2)
        assert not running.done() and not machine.path(f"{ETC}/consul.token").exists()
        server.api.put("/v1/agent/token/replication", {"Token": token})
        assert "No faults" in running.result().stdout
    assert shell.policies("consul") == {"consul-reconciler-node"}

    shell.setup("--remove", "--yes")
    eventually(lambda: made_by_setup(box) == [[], []])
