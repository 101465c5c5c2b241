"""Three hosts with a node daemon each, the servers, and two daemons in cluster scope."""

import contextlib
import random
import shutil
import threading
import time
from collections import Counter

from reconciler.sandbox.api import ApiError
from reconciler.sandbox.cluster import Layout, Sandbox
from reconciler.sandbox.wait import SandboxError, until
from tests.chaos.daemons import Daemon
from tests.chaos.faults import DAEMONS, FAULTS, insist
from tests.chaos.judge import BY_HAND, Judge
from tests.chaos.truth import allocation_of, is_wanted
from tests.chaos.workload import CHANGES, JOBS, Workload
from tests.support.cli import can_change_boot_id
from tests.support.wait import eventually


class World(contextlib.ExitStack):
    def start(self, nomad_version, source, logs):
        layout = Layout(hosts=3, separate_consul_server=True, relay=True, heartbeat="3s", nomad_version=nomad_version)
        self.sandbox = self.enter_context(Sandbox(layout))
        self.callback(self._keep_logs, logs)
        self.can_reboot = can_change_boot_id()
        self.hosts = {host.name: host for host in self.sandbox.hosts}
        self.judge = Judge(self.sandbox, self.enter_context((logs / "judge.log").open("w")))
        self.workload = Workload(self.sandbox)
        self.faults, self.changes = Counter(), Counter()
        self.replaced = set()
        self.agents_restarted = self.clients_restarted = 0
        self.panics = Counter()
        over = threading.Event()
        self.callback(over.set)
        threading.Thread(target=self._restart_after_panics, args=(over,), daemon=True).start()
        self.workload.submit_all()
        self.daemons = {}
        for name in DAEMONS:
            daemon = Daemon(name, self.sandbox, self.hosts.get(name), self.judge, source, logs)
            self.daemons[name] = self.enter_context(contextlib.closing(daemon))
            daemon.start()
        for host in self.sandbox.hosts:
            host.consul.register(BY_HAND, "billing")
        for name in JOBS:
            self.sandbox.nomad.wait_for(self.workload.job(name), "running", 3)
        self.wait_for_daemons()

    def _restart_after_panics(self, over):
        """As systemd would: Nomad 1.11.3's server can panic when a job is purged during a plan."""
        while not over.wait(1):
            for agent in self.sandbox.agents:
                if agent.panicked:
                    self.panics[agent.folder.name] += 1
                    if "client.(*Client).restoreState" in agent.log[-4000:]:
                        # After a restore, 1.6.3 can store an allocation without its job, and never starts again.
                        agent.power_cut()
                        (agent.data_dir / "client" / "state.db").unlink()
                    agent.start(wait=False)

    def _keep_logs(self, logs):
        for agent in self.sandbox.agents:
            shutil.copy(agent.log_file, logs / f"{agent.folder.name}.log")

    def agent(self, name):
        """`name` is like "consul/host1" or "nomad/server"."""
        kind, place = name.split("/")
        return getattr(self.sandbox, kind).server if place == "server" else getattr(self.hosts[place], kind)

    def play(self, wave):
        self._change(wave.before)
        with contextlib.ExitStack() as faults:
            for step in wave.faults:
                faults.enter_context(FAULTS[step.kind].inject(self, step.target, random.Random(step.seed)))
                self.faults[step.kind] += 1
            self._change(wave.during)
            time.sleep(wave.seconds)
        # The hosts get no time to recover: the next wave begins as soon as the servers answer.
        self.sandbox.consul.server.wait_ready()
        insist(self.workload.end_drains)
        insist(self.workload.submit_all)

    def _change(self, steps):
        for step in steps:
            with contextlib.suppress(ApiError):
                CHANGES[step.kind].act(self.workload, step.target, random.Random(step.seed))
                self.changes[step.kind] += 1

    def wait_for_daemons(self):
        for daemon in self.daemons.values():
            eventually(daemon.is_healthy, f"the daemon {daemon.name} to be healthy", timeout=90)

    def settle(self, patience):
        """Wait for Consul to equal the truth. Returns what is still stale and missing when patience runs out."""
        self._restart_clients_whose_node_was_collected()
        for agent in self.sandbox.agents:  # One that has just panicked is about to be started again.
            until(lambda a=agent: [a.wait_ready()], f"{agent.folder.name} to be ready", tolerate=(SandboxError,))
        self._restart_agents_that_refuse_good_tokens()
        started, agreed = time.monotonic(), 0
        while agreed < 3:
            time.sleep(1)
            stale, missing = insist(self.judge.differences)
            agreed = 0 if stale or missing else agreed + 1
            waited = time.monotonic() - started
            if waited > patience:
                return stale, missing
            if waited > patience / 3:
                self._replace_what_nomad_got_wrong(stale | (missing - self.judge.removed))
        return set(), set()

    def _restart_clients_whose_node_was_collected(self):
        """With ACLs, a 1.6.3 client whose node was collected while it was cut off never registers again."""
        known = {node["ID"] for node in insist(lambda: self.sandbox.nomad.api.get("/v1/nodes"))}
        for host in self.hosts.values():
            if host.nomad.node_id not in known:
                host.nomad.restart(wait=False)
                self.clients_restarted += 1

    def _restart_agents_that_refuse_good_tokens(self):
        """A 1.7.3 agent that could not fetch a token's policy goes on denying that token."""
        for name, host in self.hosts.items():
            try:
                host.consul.api.using(self.daemons[name].tokens["consul"].secret).get("/v1/agent/self")
            except ApiError as error:
                if error.status == 403:
                    host.consul.restart()
                    self.agents_restarted += 1

    def _replace_what_nomad_got_wrong(self, entries):
        """Nomad may fail to register a service, or call a dead task running. The product must leave both alone."""
        for key in {allocation_of(entry) for _, entry in entries} - self.replaced - {None}:
            with contextlib.suppress(ApiError):
                allocation = self.judge.allocation(key)
                if is_wanted(allocation) and time.time() - allocation["ModifyTime"] / 1e9 > 20:
                    self.sandbox.nomad.api.put(f"/v1/allocation/{key}/stop")
                    self.replaced.add(key)
