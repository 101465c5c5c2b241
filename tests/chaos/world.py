"""Three hosts with containers and a node daemon each, three servers of each kind, and two cluster-scope daemons."""

import contextlib
import os
import random
import shutil
import threading
import time
from collections import Counter
from dataclasses import replace

from reconciler.sandbox.api import ApiError
from tests.chaos.daemons import Daemon
from tests.chaos.destroyed_hosts import DestroyedHosts
from tests.chaos.false_alarms import FalseAlarms
from tests.chaos.faults import DAEMONS, FAULTS
from tests.chaos.judge import BY_HAND, Judge
from tests.chaos.repairs import Repairs
from tests.chaos.servers import leader_or_any, with_retries
from tests.chaos.workload import CHANGES, JOBS, Workload
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.wait import eventually

# Raft is given some slack, or a busy machine would hold elections all the time. The jobs are spread, or one
# host would get nearly all of them.
LAYOUT = Layout(
    hosts=3,
    servers=3,
    containers=True,
    heartbeat="3s",
    consul_config={"performance": {"raft_multiplier": 2}, "acl": {"token_ttl": "1s", "policy_ttl": "1s"}},
    server_config={"server": {"raft_multiplier": 3, "default_scheduler_config": {"scheduler_algorithm": "spread"}}},
)


class World(contextlib.ExitStack):
    def start(self, nomad_version, source, logs):
        # Some twenty Go programs share the cores. This way they spin and collect garbage far less.
        os.environ.update(GOMAXPROCS="1", GOGC="400")
        layout = replace(LAYOUT, nomad_version=nomad_version)
        self.sandbox = self.enter_context(contextlib.closing(Sandbox(layout)))
        self.callback(self._keep_logs, logs)
        self.hosts = {host.name: host for host in self.sandbox.hosts}
        self.judge = Judge(self.sandbox, self.enter_context((logs / "judge.log").open("w")))
        self.workload = Workload(self.sandbox)
        self.faults, self.changes = Counter(), Counter()
        self.daemons = {}
        self.false_alarms = FalseAlarms(self)
        # Faults that end only when the judge has ruled.
        self.until_settled = contextlib.ExitStack()
        self.repairs = Repairs(self.sandbox, self.judge, self.daemons)
        self.destroyed_hosts = DestroyedHosts(self.sandbox, self.judge)
        self.destroyed_hosts.add(start=False)
        with_retries(self.sandbox.start)
        over = threading.Event()
        watcher = threading.Thread(target=self.repairs.restart_agents_that_exit, args=(over,), daemon=True)
        watcher.start()
        self.callback(watcher.join)
        self.callback(over.set)
        with_retries(self.workload.submit_all)
        for number, name in enumerate(DAEMONS):
            daemon = Daemon(name, self.sandbox, self.hosts.get(name), number % 3, self.judge, source, logs)
            self.daemons[name] = self.enter_context(contextlib.closing(daemon))
            daemon.start()
        for host in self.hosts.values():
            with_retries(lambda host=host: host.consul.register(BY_HAND, "billing"))
        for name in JOBS:
            with_retries(lambda name=name: self.sandbox.nomad.wait_for(self.workload.job(name), "running"))
        self.wait_for_daemons()

    def _keep_logs(self, logs):
        for part in (*self.sandbox.agents, *(host.machine for host in self.sandbox.hosts)):
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(part.log_file, logs / f"{part.folder.name}.log")

    def agent(self, name):
        """`name` is like "consul/host1", "nomad/server" or "nomad/leader"."""
        kind, place = name.split("/")
        cluster = getattr(self.sandbox, kind)
        if place in self.hosts:
            return getattr(self.hosts[place], kind)
        return leader_or_any(cluster) if place == "leader" else cluster.server

    def play(self, wave):
        self._change(wave.before)
        with contextlib.ExitStack() as faults:
            for step in wave.faults:
                faults.enter_context(FAULTS[step.kind].inject(self, step.target, random.Random(step.seed)))
                self.faults[step.kind] += 1
            self._change(wave.during)
            time.sleep(wave.seconds)
        # The hosts get no time to recover: the next wave begins as soon as the servers answer.
        with_retries(self.sandbox.consul.leader)
        with_retries(self.workload.end_drains)
        with_retries(self.workload.submit_all)

    def _change(self, steps):
        for step in steps:
            with contextlib.suppress(ApiError):
                CHANGES[step.kind].act(self.workload, step.target, random.Random(step.seed))
                self.changes[step.kind] += 1

    def wait_for_daemons(self):
        for daemon in self.daemons.values():
            eventually(daemon.is_healthy, f"the daemon {daemon.name} to be healthy", timeout=180, interval=0.5)

    def settle(self, patience):
        """Wait for Consul to equal the truth. Returns what is still stale and missing when patience runs out."""
        self.repairs.bring_back_agents()
        started, agreed = time.monotonic(), 0
        while agreed < 3:
            time.sleep(1)
            stale, missing = with_retries(self.judge.differences)
            agreed = 0 if stale or missing else agreed + 1
            waited = time.monotonic() - started
            if waited > patience:
                return stale, missing
            if waited > patience / 3:
                self.repairs.replace_allocations(stale | (missing - self.judge.removed))
                self.destroyed_hosts.prune_where_told("".join(d.log_file.read_text() for d in self.daemons.values()))
                if self.faults["state_corrupt"] or self.faults["state_full"]:
                    self.destroyed_hosts.prune_unlinked()
        return set(), set()
