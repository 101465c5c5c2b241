"""What an operator or systemd would do about Nomad's and Consul's own bugs. Each repair is counted."""

import contextlib
import time
from collections import Counter

from reconciler.sandbox.api import ApiError
from reconciler.sandbox.consul import NOMAD_POLICY
from reconciler.sandbox.wait import SandboxError
from tests.chaos.servers import with_retries
from tests.chaos.truth import allocation_of, is_wanted

_PANIC = 2


class Repairs:
    def __init__(self, sandbox, judge, daemons):
        self.sandbox, self.judge, self.daemons = sandbox, judge, daemons
        self.replaced = set()
        self.agents_restarted = self.clients_restarted = self.tokens_reissued = 0
        self.panics, self.exits, self.hangs = Counter(), Counter(), Counter()

    def counts(self):
        return {
            "allocations_replaced": len(self.replaced),
            "consul_agents_restarted": self.agents_restarted,
            "nomad_clients_restarted": self.clients_restarted,
            "tokens_reissued": self.tokens_reissued,
            "agent_panics": self.panics,
            "agent_exits": self.exits,
            "agent_hangs": self.hangs,
        }

    def restart_agents_that_exit(self, over):
        """Until `over` is set. Nomad 1.11.3's server, for one, can panic when a job is purged during a plan."""
        ended = set()
        while not over.wait(1):
            powered = [agent for agent in self.sandbox.agents if not agent.machine or agent.machine.running]
            before, ended = ended, {agent for agent in powered if agent.exit_code is not None}
            # Seen twice, since an agent that a fault is just ending looks the same for a moment.
            for agent in before & ended:
                (self.panics if agent.exit_code == _PANIC else self.exits)[agent.folder.name] += 1
                with contextlib.suppress(OSError, SandboxError):
                    if "client.(*Client).restoreState" in agent.log[-4000:]:
                        # After a restore, 1.6.3 can store an allocation without its job, and never starts again.
                        self._drop_client_state(agent)
                    agent.start(wait=False)

    def _drop_client_state(self, client):
        """With its tasks, which it could never stop again."""
        (host,) = (host for host in self.sandbox.hosts if host.nomad is client)
        client.power_cut()
        for key in host.tasks():
            host.kill_tasks(key)
        (client.data_dir / "client" / "state.db").unlink()

    def bring_back_agents(self):
        """For when the faults have stopped."""
        self.restart_clients_without_a_node()
        for agent in self.sandbox.agents:
            self._wait_or_restart(agent)
        self._reissue_lost_tokens()
        self._restart_agents_that_refuse_good_tokens()

    def restart_clients_without_a_node(self):
        """With ACLs, a client whose node was collected or purged may never register again."""
        known = {node["ID"] for node in with_retries(lambda: self.sandbox.nomad.api.get("/v1/nodes"))}
        for host in self.sandbox.hosts:
            if host.nomad.node_id not in known:
                host.nomad.restart(wait=False)
                self.clients_restarted += 1

    def _wait_or_restart(self, agent):
        for _ in range(3):
            with contextlib.suppress(SandboxError):
                return agent.wait_ready()
            if agent.running:
                self.hangs[agent.folder.name] += 1
                agent.restart(wait=False)
            else:
                with_retries(lambda: agent.until(lambda: agent.running, "to be started again"))
        return agent.wait_ready()

    def _reissue_lost_tokens(self):
        """A restore that was thought to have failed may yet have taken place, after a token was made."""
        for daemon in self.daemons.values():
            for kind, token in list(daemon.tokens.items()):
                if self._is_lost(getattr(self.sandbox, kind), token):
                    with_retries(lambda daemon=daemon, kind=kind: daemon.issue_token(kind))
                    self.tokens_reissued += 1
        for host in self.sandbox.hosts:
            if self._is_lost(self.sandbox.consul, host.nomad.consul_token):
                host.nomad.use_consul_token(with_retries(lambda: self.sandbox.consul.create_token(NOMAD_POLICY)))
                host.nomad.restart(wait=False)
                self.tokens_reissued += 1

    def _is_lost(self, cluster, token):
        return token.accessor not in {
            known["AccessorID"] for known in with_retries(lambda: cluster.api.get("/v1/acl/tokens"))
        }

    def _restart_agents_that_refuse_good_tokens(self):
        """A Consul 1.7 agent that could not fetch a token's policy goes on denying that token."""
        for daemon in self.daemons.values():
            agent = daemon.proxies["consul"].agent
            try:
                agent.api.using(daemon.tokens["consul"].secret).get("/v1/agent/self")
            except ApiError as error:
                if error.status == 403:
                    agent.restart(wait=False)
                    self._wait_or_restart(agent)
                    self.agents_restarted += 1

    def replace_allocations(self, entries):
        """Nomad may fail to register a service, or call a dead task running. The product must leave both alone."""
        for key in {allocation_of(entry) for _, entry in entries} - self.replaced - {None}:
            with contextlib.suppress(SandboxError):
                allocation = self.judge.allocation(key)
                if is_wanted(allocation) and time.time() - allocation["ModifyTime"] / 1e9 > 20:
                    self.sandbox.nomad.api.put(f"/v1/allocation/{key}/stop")
                    self.replaced.add(key)
