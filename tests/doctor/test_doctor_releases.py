"""Findings that depend on the release: on the real one where conda-forge has it, and otherwise on a stand-in."""

import pytest

from tests.doctor.diagnosis import diagnose
from tests.support.policies import policy
from tests.support.proxy import Proxy, rewrite

pytestmark = pytest.mark.full

DRAINS = {"leave_on_interrupt": True, "leave_on_terminate": True, "client": {"drain_on_shutdown": {"deadline": "1m"}}}
GROUP_SERVICES, LOGGED_OUT, BLOCKS = "can leave group services", "the workload's token", "registers nothing more"


@pytest.mark.parametrize(("release", "bugs"), [("1.5.0", {GROUP_SERVICES, BLOCKS}), ("1.7.7", {LOGGED_OUT, BLOCKS})])
def test_an_old_nomad_gets_a_warning_with_its_own_bugs_and_no_fault(new_sandbox, new_cli, release, bugs):
    box = new_sandbox(nomad_version=release, start=False)
    if box.nomad.release != release:
        pytest.skip("SANDBOX_NOMAD names another release")
    found = diagnose(new_cli(box.start())).expect("warning", "nomad version", release, "upgrade to 1.9.1")
    assert {
        bug for bug in (GROUP_SERVICES, LOGGED_OUT, BLOCKS) if bug in found.said("warning", "nomad version")
    } == bugs
    assert not found.faults, found


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    return new_module_sandbox(client_config=DRAINS)


@pytest.mark.parametrize(
    ("release", "status", "words"),
    [
        ("1.10.1", "warning", "when journald closes its log"),
        ("1.10.2", "warning", "upgrade to 1.10.3"),
        ("1.11.0", "fault", "refuses a node's drain of itself"),
    ],
)
def test_a_nomad_whose_drain_on_shutdown_is_broken_is_named(box, new_cli, release, status, words):
    """A stand-in, as conda-forge lacks these releases: only the version in the real agent's answer is changed."""
    token = box.nomad.create_token(policy("nomad-drain", "nomad-doctor")).secret
    with Proxy(box.host.nomad) as proxy:
        as_release = rewrite(lambda node: node | {"Attributes": node["Attributes"] | {"nomad.version": release}})
        proxy.on(rf"/v1/node/{box.host.nomad.node_id}(\?|$)", as_release)
        found = diagnose(new_cli(box), "--restore-eligibility", NOMAD_ADDR=proxy.url, NOMAD_TOKEN=token)
    found.expect("ok", "nomad version", release).expect(status, "drain_on_shutdown", release, words)


def diagnose_with(config, box, cli):
    """A stand-in, as conda-forge has no newer Consul: only these fields of the real agent's answer are changed."""
    with Proxy(box.host.consul) as proxy:
        proxy.on("/v1/agent/self", rewrite(lambda me: me | {"Config": me["Config"] | config}))
        return diagnose(cli, CONSUL_HTTP_ADDR=proxy.url)


def test_a_newer_consul_has_fewer_bugs_and_another_cause_for_a_ghost(box, new_cli):
    """A stand-in for the release. The ghost is real."""
    box.consul.make_ghost(box.host.consul, "billing-1", "billing")
    found = diagnose_with({"Version": "1.14.4"}, box, new_cli(box))
    found.expect("warning", "consul version", "1.14.4 leaves an entry").expect("fault", "ghosts", "probably revoked")

    found = diagnose_with({"Version": "1.21.3+ent"}, box, new_cli(box)).expect("ok", "consul version", "1.21.3")
    found.expect("fault", "ghosts", "deletes with its own token", 'node "host1" { policy = "write" }')


def test_an_agent_in_another_admin_partition_is_a_fault(box, new_cli):
    """A stand-in for Consul Enterprise."""
    diagnose_with({"Partition": "team"}, box, new_cli(box)).expect("fault", "pass", "only the default partition")
