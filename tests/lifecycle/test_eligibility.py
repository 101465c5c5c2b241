"""`run --restore-eligibility` with Nomad's own `drain_on_shutdown`."""

import pytest

from tests.support.sandbox.jobs import SECOND, group, job, task
from tests.support.systemd_agents import NODE_WRITE
from tests.support.wait import consistently, eventually


class Node:
    """A client, and the daemon beside it."""

    def __init__(self, box, cli):
        self.box, self.cli, self.client = box, cli, box.host.nomad
        self.path = f"/v1/node/{self.client.node_id}"

    @property
    def eligible(self):
        return self.read()["SchedulingEligibility"] == "eligible"

    def read(self):
        return self.box.nomad.api.get(self.path)

    def mark(self, eligibility):
        self.box.nomad.api.put(f"{self.path}/eligibility", {"Eligibility": eligibility})

    def drain(self, **fields):
        self.box.nomad.api.put(f"{self.path}/drain", {"DrainSpec": {"Deadline": -1}, **fields})
        eventually(lambda: not self.read()["DrainStrategy"], "the drain to end")

    def watch(self, *arguments, says, env=None):
        daemon = self.cli.daemon("--restore-eligibility", "--interval", "1h", *arguments, env=env, wait=False)
        eventually(lambda: says in daemon.log, f"the daemon to say {says!r}")
        return daemon

    def restart(self):
        self.client.stop(timeout=60)
        assert self.read()["LastDrain"]["Meta"] == {"message": "shutting down"}
        self.client.start()


@pytest.fixture(scope="module")
def box(new_module_sandbox, nomad_version):
    client = {"leave_on_terminate": True, "client": {"drain_on_shutdown": {"deadline": "1m"}}}
    return new_module_sandbox(nomad_version=nomad_version, client_config=client)


@pytest.fixture
def node(box, new_cli):
    box.host.nomad.start()
    node = Node(box, new_cli(box, env={"NOMAD_TOKEN": box.nomad.create_token(NODE_WRITE).secret}))
    eventually(lambda: node.mark("eligible") or node.eligible)
    return node


def test_a_node_is_restored_once_its_client_is_back_and_only_once(box, node):
    # Its drain is complete at once, while the client stays up and `ready` to wait for this job.
    lingers = job("lingers", group(tasks=[task(ShutdownDelay=SECOND)]), Type="system")
    box.run_job(lingers)
    daemon = node.watch(says="following this node")
    node.client.stop(timeout=60)
    assert node.read()["Status"] == "ready"
    eventually(lambda: "until its client is back" in daemon.log, "the daemon to see the drain")
    consistently(lambda: not node.eligible, seconds=1)

    node.client.start()
    eventually(lambda: node.eligible)
    box.nomad.wait_for(lingers, "running")
    box.nomad.stop_job(lingers)

    node.mark("ineligible")
    eventually(lambda: "it was marked ineligible" in daemon.log)
    daemon.stop()
    node.cli.reboot()
    node.watch(says="node stays ineligible")
    assert not node.eligible


@pytest.mark.parametrize(
    ("operator", "why"),
    [
        (lambda node: node.mark("ineligible"), "it was marked ineligible"),
        (lambda node: node.drain(), "not seen to be eligible right before a shutdown drain"),
    ],
    ids=["cordon", "drain"],
)
def test_what_an_operator_did_unseen_before_the_shutdown_stands(node, operator, why):
    node.watch(says="following this node").stop()
    operator(node)
    node.restart()
    assert why in node.watch(says="node stays ineligible").log
    assert not node.eligible


def test_an_operators_drain_is_no_shutdown_drain_even_with_the_same_message(node):
    daemon = node.watch(says="following this node")
    node.drain(Meta={"message": "shutting down"})
    eventually(lambda: "an operator drained it" in daemon.log)
    node.restart()
    daemon.stop()
    assert "an operator drained it" in node.watch(says="node stays ineligible").log
    assert not node.eligible


def test_an_operators_drain_while_the_host_is_down_stands(node):
    daemon = node.watch(says="following this node")
    node.client.stop(timeout=60)
    daemon.stop()
    node.drain()
    node.client.start()
    assert "an operator drained it" in node.watch(says="node stays ineligible").log
    assert not node.eligible


def test_a_dry_run_and_a_weak_token_change_nothing_and_lose_nothing(box, node):
    node.watch(says="following this node").stop()
    node.restart()
    node.watch("--dry-run", says="node would be made eligible").stop()
    weak = node.watch(says="eligibility cannot be restored", env={"NOMAD_TOKEN": box.nomad.reconciler_token})
    weak.wait_healthy()
    assert "degraded" in weak.health()[1] and 'node { policy = \\"write\\" }' in weak.health()[1]
    assert not node.eligible

    # The marker names the node, so Consul need not be up yet.
    node.watch(says="node made eligible", env={"CONSUL_HTTP_ADDR": f"127.0.0.1:{box.ports.one()}"})
    assert node.eligible
