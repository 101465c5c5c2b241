"""Hosts that die for good, one in each round. Only the product can remove their records and their Consul nodes."""

import contextlib

from reconciler.sandbox.api import ApiError
from tests.chaos.servers import read, with_retries
from tests.support.sandbox.jobs import job, service, shaped_group
from tests.support.wait import eventually

# A node pool of their own keeps the other jobs off them.
_POOL = "destroyed"


class DestroyedHosts:
    def __init__(self, sandbox, judge):
        self.sandbox, self.judge = sandbox, judge
        self.pruned_by_hand = set()
        self._node_ids = {}
        self._next = None

    def add(self, *, start):
        name = f"destroyed{len(self._node_ids) + 1}"
        self._next = self.sandbox.add_host(name, client_config={"client": {"node_pool": _POOL}}, start=start)
        self.judge.agents[name] = self._next.consul

    def destroy_one(self):
        """Its job is purged once it is dead, which from Nomad 1.10.4 leaves the record for ever."""
        if not self._next:
            self.add(start=True)
        host, self._next, sandbox = self._next, None, self.sandbox
        app = shaped_group("raw_exec", host.name)
        app["Services"] = [service(f"{host.name}-native", Provider="nomad")]
        app["Tasks"][0]["Services"] = []
        spec = job(host.name, app, shaped_group("raw_exec", host.name) | {"Name": "consul"}, NodePool=_POOL)
        with_retries(lambda: sandbox.run_job(spec))
        eventually(lambda: read(sandbox.nomad, f"/v1/service/{host.name}-native"), f"the record of {host.name}")
        self._node_ids[host.name] = host.nomad.node_id
        host.power_cut()
        self.judge.destroyed.add(host.name)
        sandbox.hosts.remove(host)
        sandbox.consul.agents.remove(host.consul)
        sandbox.nomad.agents.remove(host.nomad)
        with_retries(lambda: sandbox.nomad.stop_job(spec, purge=True))

    def prune_unlinked(self):
        """Once Nomad has collected the node, only a daemon's state links it, and a fault may have destroyed that."""
        with contextlib.suppress(ApiError):
            known = {node["ID"] for node in read(self.sandbox.nomad, "/v1/nodes")}
            for name in self.judge.unpruned():
                if self._node_ids[name] not in known:
                    self._prune(name)

    def prune_where_told(self, log):
        """An agent that has restarted no longer lists a failed member. The product must then say what to run."""
        with contextlib.suppress(ApiError):
            for name in self.judge.unpruned():
                if f"run `consul force-leave -prune {name}` there" in log:
                    self._prune(name)

    def _prune(self, name):
        for server in self.sandbox.consul.servers:
            with contextlib.suppress(ApiError):  # It does not list that member.
                server.api.put(f"/v1/agent/force-leave/{name}", prune=1)
                self.pruned_by_hand.add(name)
