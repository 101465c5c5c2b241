"""The judge. It sees each removal on the wire, before Consul does, and uses nothing of the product but the sandbox."""

import contextlib
import json
import re
import time
from collections import Counter
from dataclasses import replace
from urllib.parse import unquote, urlsplit

from reconciler.sandbox.api import ApiError
from tests.chaos.servers import read
from tests.chaos.truth import allocation_of, declared_entries, has_ended, is_wanted, living_tasks

BY_HAND = "billing-by-hand"
# The judge names things as (node, ID). These stand for the node of Nomad's own records, and the ID of a whole node.
REGISTRY, NODE = "Nomad's registry", "the node"
_CHECK = "the check "
_DEREGISTER, _FORCE_LEAVE = "/v1/agent/service/deregister/", "/v1/agent/force-leave/"


class Judge:
    def __init__(self, sandbox, log):
        self.sandbox = sandbox
        self.log = log
        self.agents = {agent.name: agent for agent in sandbox.consul.agents}
        self.destroyed = set()
        self.removed = set()
        # Of those, the entries that were found in Consul again, with their task running again.
        self.came_back = set()
        self.wrong = []
        # Removals of entries whose task still lived, but was not meant to go on serving.
        self.excused = Counter()

    def witness(self, daemon, node):
        """A proxy rule for the daemon that talks to the Consul agent of `node`, or to Nomad."""

        def rule(request, forward):
            arrived, removals = time.monotonic(), list(_removals(request, node))
            # One look for the whole request: the longer it is held, the older the daemon's reads become.
            living = living_tasks(self.sandbox) if removals else {}
            rulings = {entry: self._rule_on(*entry, on_agent, living) for entry, on_agent in removals}
            held = time.monotonic() - arrived
            # A request whose answer is lost may have been carried out.
            status = None
            try:
                response = forward()
                status = response.status
                return response
            except ConnectionRefusedError:
                rulings = {}
                raise
            finally:
                for entry, ruling in rulings.items():
                    self._record(daemon, entry, status, held, *ruling)

        return rule

    def _record(self, daemon, entry, status, held, objection, excuse):
        line = f"{time.strftime('%H:%M:%S')} {daemon} removed {entry[1]} from {entry[0]} ({status}, held {held:.1f}s)"
        print(line, *filter(None, (objection, excuse)), sep="; ", file=self.log, flush=True)
        if status not in (200, None):
            return
        self.removed.add(entry)
        if excuse:
            self.excused[excuse] += 1
        elif objection:
            self.wrong.append(f"{line}: {objection}")

    def _rule_on(self, node, entry, on_agent, living):
        """What speaks against the removal, and what excuses it."""
        if node in self.destroyed:
            return None, None
        if entry == NODE:
            return self._against_pruning(node), None
        if entry.startswith(_CHECK):
            return ("the agent has it" if self._agent_has_check(node, entry.removeprefix(_CHECK)) else None), None
        if entry.startswith("_nomad-client-"):
            return ("it is the running Nomad client's entry" if self._is_current(node, entry) else None), None
        if not (allocation_id := allocation_of(entry)):
            return "it belongs to no allocation", None
        if not (pids := living.get(allocation_id)):
            return None, None
        try:
            allocation = self.allocation(allocation_id)
            said = f"{allocation['DesiredStatus']}/{allocation['ClientStatus']}" if allocation else "not found"
            return f"process {min(pids)} serves; Nomad says {said}", self._excuse(node, entry, on_agent, allocation)
        except ApiError as error:
            # The faults hit the judge's requests too, and then only the agent's log can speak for the removal.
            withdrawn = node != REGISTRY and not on_agent and self._last_deregistered(node, entry)
            return f"process {min(pids)} serves; {error}", "the agent's log shows it withdrawn" if withdrawn else None

    def _against_pruning(self, node):
        if self.agents[node].running or self.agents[node] in self.sandbox.consul.servers:
            return "its Consul agent runs, or is a server"
        with contextlib.suppress(ApiError):
            if (read(self.sandbox.consul, f"/v1/catalog/node/{node}") or {}).get("Services"):
                return "it has services"
        return None

    def _agent_has_check(self, node, check):
        try:
            return check in replace(self.agents[node].api, timeout=3).get("/v1/agent/checks")
        except ApiError:
            return False

    def _last_deregistered(self, node, entry):
        events = re.findall(rf"(Synced|Deregistered) service: service={re.escape(entry)}$", self.agents[node].log, re.M)
        return events[-1:] == ["Deregistered"]

    def _excuse(self, node, entry, on_agent, allocation):
        if has_ended(allocation):
            return "Nomad had ended the allocation and leaked its process"
        if node == REGISTRY or (is_wanted(allocation) and entry in declared_entries(allocation)):
            return None
        checks = read(self.sandbox.consul, f"/v1/health/node/{node}")
        dead = any(check["CheckID"] == "serfHealth" and check["Status"] == "critical" for check in checks)
        if dead and not on_agent:
            return "Nomad had given the allocation up, and Consul its host"
        if not on_agent and entry not in replace(self.agents[node].api, timeout=3).get("/v1/agent/services"):
            return "Nomad had withdrawn the service from the agent"
        return None

    def _client(self, node):
        return next(host.nomad for host in self.sandbox.hosts if host.name == node)

    def _is_current(self, node, entry):
        client = self._client(node)
        try:
            port = replace(self.agents[node].api, timeout=3).get(f"/v1/agent/service/{entry}")["Port"]
        except ApiError:
            return False
        return client.running and port == client.port

    def allocation(self, allocation_id):
        try:
            return read(self.sandbox.nomad, f"/v1/allocation/{allocation_id}")
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def differences(self):
        """What Consul and Nomad's registry should not have, and the entries that Consul lacks, as (node, ID)."""
        known = {key: self.allocation(key) for key in living_tasks(self.sandbox)}
        stale, missing = {(name, NODE) for name in self.unpruned()} | self._stale_records(known), set()
        for host in self.sandbox.hosts:
            agent, catalog = host.consul.services(), self.sandbox.consul.catalog(host.name)
            for entry, service in (agent | catalog).items():
                if entry.startswith("_nomad-client-") and service["Port"] != host.nomad.port:
                    stale.add((host.name, entry))
                if (key := allocation_of(entry)) and not _may_be_registered(entry, key, known):
                    stale.add((host.name, entry))
            wanted = [a for a in known.values() if is_wanted(a) and a["NodeID"] == host.nomad.node_id]
            expected = {BY_HAND}.union(*map(declared_entries, wanted))
            registered = agent.keys() & catalog.keys()
            missing |= {(host.name, entry) for entry in expected - registered}
            self.came_back |= self.removed & {(host.name, entry) for entry in expected & registered}
        return stale, missing

    def unpruned(self):
        consul = self.sandbox.consul
        listed = {node["Node"] for node in read(consul, "/v1/catalog/nodes")}
        return self.destroyed & (listed | {member["Name"] for member in read(consul, "/v1/agent/members")})

    def _stale_records(self, living):
        nomad = self.sandbox.nomad
        names = [service["ServiceName"] for space in read(nomad, "/v1/services") for service in space["Services"]]
        dead = (r for name in names for r in read(nomad, f"/v1/service/{name}") if r["AllocID"] not in living)
        up = {host.nomad.node_id for host in self.sandbox.hosts}
        return {
            (REGISTRY, r["ID"]) for r in dead if not (r["NodeID"] in up and _may_return(self.allocation(r["AllocID"])))
        }


def _may_return(allocation):
    """The stated limit: its client has the last word on a lost allocation, and on one that it dropped unasked."""
    status = (allocation["ClientStatus"], allocation["DesiredStatus"]) if allocation else ()
    return "lost" in status or status == ("complete", "run")


def _may_be_registered(entry, allocation_id, living):
    if allocation_id not in living:
        return False
    # A task that a restored Nomad has forgotten still serves.
    return living[allocation_id] is None or entry in declared_entries(living[allocation_id])


def _removals(request, node):
    """((node, entry ID), whether it is taken from the agent) for all that a request removes."""
    path = urlsplit(request.target).path
    if path.startswith(_DEREGISTER):
        yield (node, unquote(path.removeprefix(_DEREGISTER))), True
    elif path.startswith(_FORCE_LEAVE):
        yield (unquote(path.removeprefix(_FORCE_LEAVE)), NODE), False
    elif request.method == "DELETE" and path.startswith("/v1/service/"):
        yield (REGISTRY, unquote(path.rpartition("/")[2])), False
    elif path == "/v1/catalog/deregister":
        yield (node, "whatever /v1/catalog/deregister names"), False
    elif path == "/v1/txn":
        for kind, operation in (item for step in json.loads(request.body) for item in step.items()):
            if kind == "Service" and operation["Verb"].startswith("delete"):
                yield (operation["Node"], operation["Service"]["ID"]), False
            elif kind == "Node" and operation["Verb"].startswith("delete"):
                yield (operation["Node"]["Node"], NODE), False
            elif kind == "Check" and operation["Verb"].startswith("delete"):
                yield (operation["Check"]["Node"], _CHECK + operation["Check"]["CheckID"]), False
