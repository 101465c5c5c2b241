"""A leader that is cut off from its peers goes on answering, with 404 for what the new one has started."""

import shlex
import subprocess
import time
from dataclasses import replace

import pytest

from reconciler.sandbox.api import ApiError
from tests.scenarios.faults import portless_job
from tests.scenarios.watching import LIVE, SERVING, Watcher, in_scope, removals
from tests.support.needs import needs
from tests.support.sandbox import namespaces
from tests.support.wait import eventually

GROUP = 54321
TRIES = 5


@pytest.fixture
def own_network():
    """The test and all that it starts are in a network namespace, where its filter rules harm nobody."""
    needs("root", "nft", "ip", "setpriv")
    with namespaces.entered("net"):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield


def rpc(server):
    return f"127.0.0.1:{server.config['ports']['rpc']}"


def nft(script):
    subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)


def run_in_group(agent):
    """Servers that share an address are told apart by the group that owns their sockets."""
    wrapper = agent.folder / "in-group"
    wrapper.write_text(
        f'#!/bin/sh\nexec setpriv --regid={GROUP} --clear-groups {shlex.quote(str(agent.binary))} "$@"\n'
    )
    wrapper.chmod(0o755)
    agent.binary = wrapper


def cut_off(leader, servers):
    """Its HTTP API stays in reach."""

    def ports(agents):
        return ", ".join(str(agent.config["ports"]["rpc"]) for agent in agents)

    peers = [server for server in servers if server is not leader]
    rules = [
        f"tcp dport {{ {ports([leader])} }} reject with tcp reset",
        f"tcp sport {{ {ports([leader])} }} tcp flags & rst == 0 drop",
        f"meta skgid {GROUP} tcp dport {{ {ports(peers)} }} drop",
    ]
    nft("table ip cut {\n chain out {\n type filter hook output priority 0\n" + "\n".join(rules) + "\n}\n}\n")
    return peers


def denies(server, allocation):
    try:
        replace(server.api, timeout=1).get(f"/v1/allocation/{allocation['ID']}")
    except ApiError as error:
        return error.status == 404
    return False


@pytest.mark.full
@pytest.mark.timeout(600)
def test_what_a_new_leader_starts_is_held_while_the_cut_off_one_denies_it(own_network, new_sandbox, new_cli):
    box = new_sandbox(servers=3, start=False)
    servers, old = box.nomad.servers, box.nomad.servers[2]
    run_in_group(old)
    # It takes five seconds to notice that it is alone, and the others about two to replace it.
    old.config["server"]["raft_multiplier"] = 10
    box.start()
    cli = new_cli(box, env={"NOMAD_ADDR": old.url})
    watcher = Watcher(cli, grace=0)

    def old_leads():
        if (leader := box.nomad.leader()) is not old:
            leader.api.put("/v1/operator/raft/transfer-leadership", address=rpc(old))
        return leader is old

    def leading(peers):
        return next((peer for peer in peers if peer.api.get("/v1/status/leader", stale="") == rpc(peer)), None)

    def overlap():
        """Whether the daemon judged the new job while the old leader denied it."""
        eventually(old_leads, "the slow server to lead", interval=1)
        # A client that was talking to the old leader would take too long to find another.
        others = [rpc(server) for server in servers if server is not old]
        box.host.nomad.api.request("PUT", "/v1/agent/servers?" + "&".join(f"address={other}" for other in others))
        watcher.outlast_grace()
        peers, job = cut_off(old, servers), portless_job()
        new = eventually(lambda: leading(peers), "a new leader", interval=0.02)
        eventually(lambda: new.api.put("/v1/jobs", {"Job": job}), "it to take the job", interval=0.02)
        [allocation] = eventually(lambda: new.api.get(f"/v1/job/{job['ID']}/allocations"), "a placement", interval=0.02)
        # Not read from the catalog: a wrong removal could come first.
        entries, verdicts = {f"_nomad-task-{allocation['ID']}-server-{job['ID']}-"}, set()
        while denies(old, allocation):
            verdicts |= watcher.verdicts(entries)
            time.sleep(0.05)
        nft("delete table ip cut\n")
        assert not removals(cli)
        watcher.wait_for(entries, LIVE)
        assert verdicts <= {None, LIVE, SERVING, ("hold", "nomad_unavailable")}
        return SERVING in verdicts

    if not any(overlap() for _ in range(TRIES)):
        pytest.skip("this machine is too busy to start a job while two leaders overlap")
    assert not removals(cli)


@pytest.mark.parametrize("scope", ["node", "cluster"])
def test_what_a_leader_with_an_old_view_denies_is_held(new_sandbox, new_cli, scope):
    """Real leaders overlap for seconds. A second server, started from the first one's snapshot, does so for good."""
    box = new_sandbox(nomad_acls=False)
    deposed = box.add_region()
    deposed.restore(box.nomad.snapshot())
    entries = box.entries(*box.run_job(portless_job()))
    eventually(lambda: deposed.api.get(f"/v1/node/{box.host.nomad.node_id}")["Status"] == "ready", "its old view")

    cli, flags = in_scope(scope, box, new_cli)
    result = cli("sync", *flags, "--json", "--grace", "0", env={"NOMAD_ADDR": deposed.server.url})
    assert result.verdicts(entries) == {SERVING}
    assert entries <= box.consul.catalog(box.host.name).keys()
