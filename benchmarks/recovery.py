"""Removals after the two faults that leave a watch silent: a Nomad leader cut off from its peers, and a Consul restore.

Three servers of each kind run in a network namespace, so this needs root and nftables. A daemon of each scope runs at
default settings, and covers one service. Node scope speaks to the host's Nomad client, and cluster scope has every
server's address. All their watches lead to the leader.

Packets between that leader and its peers are dropped, while clients still reach it. Once another server leads, the
allocations end. The time runs from that server's showing one `complete` until its entry has left the catalog. Then
the cut heals, and Consul is restored from a snapshot that has those entries; the time runs from the restore's return.
Both are polled every 20 ms. In node scope, the agent's own sync may happen to undo the restore first. Each fault
has one trial.

The baseline is a bare loop that knows the entry and only deregisters it: at the agent in node scope, and from the
catalog in cluster scope. It is polled in the same way, and is the median of five. It runs last, with the daemons
stopped, because its removal would wake them.
"""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from uuid import uuid4

from benchmarks.measure import settle
from benchmarks.table import Row
from reconciler.sandbox.consul import NOMAD_POLICY
from tests.scenarios.test_deposed_leader import nft, rpc
from tests.support.cli import Cli, Daemon
from tests.support.cluster_scope import CLUSTER, config, entry_id, fleet_env
from tests.support.sandbox import namespaces
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.sandbox.jobs import group, job, task
from tests.support.sandbox.simulated import SimulatedHosts
from tests.support.wait import eventually

POLL = 0.02
PATIENCE = 150
BARE_RUNS = 5
FIRST_GROUP = 54321


@dataclass(frozen=True)
class _Case:
    daemon: Daemon
    allocation: str
    node: str
    entry: str


class _Links:
    """Servers that share an address are told apart by the group that owns their sockets."""

    def __init__(self, servers):
        self._groups = {server: FIRST_GROUP + number for number, server in enumerate(servers)}
        for server, number in self._groups.items():
            wrapper, binary = server.folder / "in-group", shlex.quote(str(server.binary))
            wrapper.write_text(f'#!/bin/sh\nexec setpriv --regid={number} --clear-groups {binary} "$@"\n')
            wrapper.chmod(0o755)
            server.binary = wrapper

    def _match(self, senders, receivers, comparison=""):
        groups = ", ".join(str(self._groups[server]) for server in senders)
        ports = ", ".join(str(server.config["ports"][name]) for server in receivers for name in ("rpc", "serf"))
        return f"meta skgid {comparison} {{ {groups} }} meta l4proto {{ tcp, udp }} th dport {{ {ports} }}"

    def _apply(self, *rules):
        chain = "\n".join(["type filter hook output priority 0", *rules])
        nft(f"table ip cut\ndelete table ip cut\ntable ip cut {{\nchain out {{\n{chain}\n}}\n}}\n")

    def refuse_clients(self, servers):
        self._apply(self._match(self._groups, servers, "!=") + " reject")

    def cut(self, leader, peers):
        self._apply(self._match([leader], peers) + " drop", self._match(peers, [leader]) + " drop")

    def heal(self):
        self._apply()


def _when(probe):
    eventually(probe, timeout=PATIENCE, interval=POLL)
    return time.monotonic()


class _Scenario:
    def __init__(self, box, links, stack):
        self._box, self._links, self._stack = box, links, stack
        self._hosts, self._end_file = SimulatedHosts(box), box.folder / "end"
        self._simulated = self._hosts.run(self._hosts.add(1))
        # The client may not remove these entries, or it would do so before the daemon.
        token = box.consul.create_token(NOMAD_POLICY + 'service_prefix "left-" { policy = "deny" }')
        box.host.nomad.use_consul_token(token)
        box.host.nomad.restart()
        waits = task(command=["/bin/sh", "-c", f"until [ -e {self._end_file} ]; do sleep 0.1; done"])
        [real] = box.run_job(job("waits", group(tasks=[waits]), host=box.host.name, Type="batch"))

        self._leader = box.nomad.leader()
        self._peers = [server for server in box.nomad.servers if server is not self._leader]
        links.refuse_clients(self._peers)
        box.host.nomad.wait_ready()
        self._cases = [self._node_case(real["ID"]), self._cluster_case(*self._simulated)]
        self._settle()
        self._snapshot = box.consul.snapshot()

    def _daemon(self, service, *flags, env=None, settings=""):
        cli = self._stack.enter_context(closing(Cli(self._box, env=env)))
        return cli.daemon(*flags, *config(cli, f'[include]\nservices = ["{service}"]\n{settings}'))

    def _node_case(self, allocation):
        service, entry = f"left-{uuid4().hex[:8]}", entry_id(allocation)
        self._box.host.consul.register(entry, service)
        return _Case(self._daemon(service), allocation, self._box.host.name, entry)

    def _cluster_case(self, allocation):
        addresses = json.dumps([server.url for server in (self._leader, *self._peers)])
        settings = f'[nomad]\naddresses = {addresses}\n[cluster]\nlock_key = "consul-reconciler/leader/{uuid4()}"\n'
        env = fleet_env(self._box) | {"NOMAD_ADDR": None}
        daemon = self._daemon(allocation.service, *CLUSTER, env=env, settings=settings)
        return _Case(daemon, allocation.id, allocation.node.name, allocation.entry)

    def _settle(self):
        for case in self._cases:
            case.daemon.wait_healthy()
        settle(*(case.daemon for case in self._cases))

    def _listed(self, case):
        return case.entry in self._box.consul.server.api.get(f"/v1/catalog/node/{case.node}")["Services"]

    def cut_off_leader(self):
        assert self._box.nomad.leader() is self._leader and all(map(self._listed, self._cases))
        self._links.cut(self._leader, self._peers)
        _when(lambda: self._box.nomad.current_leader() in self._peers)
        api = self._box.nomad.leader().api

        def seconds(case):
            complete = _when(lambda: api.get(f"/v1/allocation/{case.allocation}")["ClientStatus"] == "complete")
            return _when(lambda: not self._listed(case)) - complete

        with ThreadPoolExecutor(len(self._cases)) as pool:
            found = pool.map(seconds, self._cases)
            self._end_file.touch()
            self._hosts.complete(self._simulated)
            return list(found)

    def restore_consul(self):
        self._links.heal()
        eventually(lambda: self._leader.api.get("/v1/status/leader") in map(rpc, self._box.nomad.servers), "it to heal")
        self._settle()
        self._box.consul.restore(self._snapshot)
        restored = time.monotonic()
        with ThreadPoolExecutor(len(self._cases)) as pool:
            return list(pool.map(lambda case: _when(lambda: not self._listed(case)) - restored, self._cases))

    def bare_loop(self):
        for case in self._cases:
            case.daemon.stop()
        on_host, simulated = self._cases
        agent, at_agent, from_catalog = self._box.host.consul, [], []
        for _ in range(BARE_RUNS):
            agent.register(on_host.entry, "bare")
            at_agent.append(self._time_removal(on_host, agent.api, f"/v1/agent/service/deregister/{on_host.entry}"))
            self._hosts.register(self._simulated)
            body = {"Node": simulated.node, "ServiceID": simulated.entry}
            from_catalog.append(self._time_removal(simulated, self._box.consul.api, "/v1/catalog/deregister", body))
        return statistics.median(at_agent), statistics.median(from_catalog)

    def _time_removal(self, case, api, path, body=None):
        started = _when(lambda: self._listed(case))
        api.put(path, body)
        return _when(lambda: not self._listed(case)) - started


def _measure():
    """The seconds after each fault and those of the bare loop, each in node scope and in cluster scope."""
    with namespaces.entered("net"), ExitStack() as stack:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        box = stack.enter_context(closing(Sandbox(Layout(servers=3, heartbeat="1h"))))
        links = _Links(box.nomad.servers)
        scenario = _Scenario(box.start(), links, stack)
        return scenario.cut_off_leader(), scenario.restore_consul(), scenario.bare_loop()


def run():
    if os.geteuid() or not all(map(shutil.which, ("nft", "ip", "setpriv"))):
        raise SystemExit("the benchmark `recovery` needs root, nft, ip and setpriv; name the others to run without it")
    cut_off, restored, bare_loop = _measure()
    faults = [
        ("Nomad's leader cut off", "`complete` to gone", cut_off, 2),
        ("Consul restored", "restore to gone", restored, 3),
    ]
    return [
        Row(f"{fault}, {scope} scope: {span}", "s", ours, bare, "bare loop", f"under {most}", ours < most)
        for fault, span, seconds, most in faults
        for scope, ours, bare in zip(("node", "cluster"), seconds, bare_loop, strict=True)
    ]
