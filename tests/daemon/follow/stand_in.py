"""Stands in for Consul, Nomad and the host's kernel, and answers from a World. It opens no socket."""

import asyncio
import json
import re
from base64 import b64encode
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple
from unittest.mock import patch

from reconciler.clients.http.transport import LEADER_PATH, Response, Transport
from reconciler.host.waiting import happens
from reconciler.model.address import Dial
from reconciler.model.processes import NomadAgent, ProcessTable
from reconciler.model.read import Fault, Found, Unknown
from tests.daemon.follow.world import CLIENT_PORT

GOSSIP_PORT = 8301
PASS_LOG = ContextVar("the requests of the pass under way", default=None)


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    body: object
    answer: Response


class StandIn:
    """The daemon runs on the first host."""

    def __init__(self, world, random):
        self._world, self._random, self._home = world, random, world.hosts[0]
        self.requests, self.served = 0, lambda: None
        self.deleting = lambda node, key: None

    @contextmanager
    def installed(self):
        async def dial(addresses, timeout=0, udp=False, unnoticed=False):
            ports = {host.address: self._ports(host) for host in self._world.hosts}
            return {a: Dial.ACCEPTED if a.port in ports[a.host] else Dial.REFUSED for a in addresses}

        async def request(transport, *arguments, limit=None, headers=None):
            return await self._request(transport, *arguments)

        async def in_this_thread(function, *arguments):
            return function(*arguments)

        def process_table(_):
            tasks = {key: {"": frozenset({f"{port}:1"})} for key, port in self._home.tasks.items()}
            return Found(ProcessTable(tasks, frozenset(tasks), agents={"1:1": NomadAgent("nomad")}))

        observe, probes = "reconciler.sweep.observe", "reconciler.sweep.traffic.probes"
        replaced = {
            "asyncio.to_thread": in_this_thread,
            "reconciler.host.ports.dial": dial,
            "reconciler.sweep.apply.entries.dial": dial,
            f"{observe}.cluster.dial": dial,
            f"{observe}.host.dial": dial,
            f"{observe}.other_clusters.dial": dial,
            f"{observe}.host.own_addresses": lambda hosts: Found(frozenset({self._home.address})),
            f"{observe}.host.on_own_bridges": lambda hosts: Found(frozenset()),
            f"{observe}.host.open_ports": lambda: Found(self._ports(self._home) | {GOSSIP_PORT}),
            f"{observe}.host.read_process_table": process_table,
            f"{observe}.host.has_ended": lambda process: False,
            "reconciler.daemon.follow.task_processes.has_ended": lambda process: (
                int(process.partition(":")[0]) not in self._home.tasks.values()
            ),
            f"{observe}.deaths.Deaths.watch": lambda *_: None,  # This host's client never dies.
            f"{observe}.this_host.own_addresses": lambda hosts: Found(frozenset({self._home.address})),
            f"{observe}.this_host.on_own_bridges": lambda hosts: Found(frozenset()),
            f"{probes}.dial": dial,
            f"{probes}.own_addresses": lambda hosts: Found(frozenset({self._home.address})),
            f"{probes}.on_own_bridges": lambda hosts: Found(frozenset()),
            f"{probes}.namespace_of": lambda pid=None: None,
            f"{probes}.read_process_table": lambda: process_table(None),
            f"{probes}.has_ended": lambda process: False,
            f"{observe}.own_nodes.listeners": lambda port: self._ports(self._home) & {port},
        }
        with ExitStack() as stack:
            for name, value in replaced.items():
                stack.enter_context(patch(name, value))
            stack.enter_context(patch.object(Transport, "request", request))
            yield

    def _ports(self, host):
        return frozenset({*host.tasks.values(), *[CLIENT_PORT] * host.alive})

    async def _request(self, transport, method, path, query=None, body=None, timeout=10, receive=None):
        world, source, query = self._world, transport.source, dict(query or {})
        self.requests += 1
        await asyncio.sleep(self._random.uniform(0.001, 0.2 if world.slow else 0.005))
        if client := next((h for h in world.hosts if f"//{h.address}:" in transport.urls[0]), None):
            return _response(source, *self._client(client, path)) if client.alive else _unreachable(source)
        if source in world.unreachable:
            return _unreachable(source)
        if receive:
            return await self._stream(query, receive)
        route = self._consul if source == "consul" else self._nomad
        status, value, index = route(method, path, query, body)
        until, restores = asyncio.get_running_loop().time() + 120, world.restores[source]
        while index <= int(query.get("index", -1)):
            # A restore ends the query with the old answer.
            if not await happens(world.changed, until - asyncio.get_running_loop().time()):
                break
            if source in world.unreachable:
                return _unreachable(source)
            if restores != world.restores[source]:
                break
            status, value, index = route(method, path, query, body)
        answer = _response(source, status, value, index)
        if (log := PASS_LOG.get()) is not None:
            log.append(Request(method, path, query, body, answer))
        if method == "PUT":
            world.announce()
        if path != LEADER_PATH:
            self.served()
        if world.slow:
            await asyncio.sleep(self._random.uniform(0, 0.2))
        return answer

    async def _stream(self, query, receive):
        world = self._world
        cuts, topics = world.cuts, set(query["topic"])
        at = next((at for at, (index, _) in enumerate(world.events) if index >= query["index"]), len(world.events))
        while world.cuts == cuts and world.stream != "refuses" and "nomad" not in world.unreachable:
            if world.stream != "stalls":
                receive(b"{}\n")
            if world.stream == "stalls" or at == len(world.events):
                await happens(world.changed, 30)
                continue
            due, at = world.events[at:], len(world.events)
            await asyncio.sleep(3 if world.stream == "delays" else 0.002)
            for index, event in due:
                if topics & {event["Topic"], f"{event['Topic']}:{event['Key']}"}:
                    receive(json.dumps({"Index": index, "Events": [event]}).encode() + b"\n")
        return Response(200, {}, b"")

    def _client(self, host, path):
        if path == "/v1/agent/health":
            return 200, {"client": {"ok": True}}, 1
        if path == "/v1/status/peers":
            return 200, ["server"], 1
        return (200, {}, 1) if path.split("/")[4] in host.tasks else (404, b"Unknown allocation", 1)

    def _nomad(self, method, path, query, body):
        state = self._world.nomad
        allocations, index = state.allocations, state.allocations_index
        match path.split("/")[2:]:
            case ["status", "leader"]:
                return 200, "server", 1
            case ["status", "peers"]:
                return 200, ["server"], 1
            case ["namespaces"]:
                return 200, [{"Name": "default"}], 1
            case ["services"]:
                return 200, [], 1
            case ["regions"]:
                return 200, ["global"], 1
            case ["agent", "members"]:
                return 200, {"ServerRegion": "global", "Members": []}, 1
            case ["allocation", key] if key in allocations:
                return 200, _with_job(allocations[key]), allocations[key]["ModifyIndex"]
            case ["allocation", _]:
                return 404, b"alloc not found", index
            case ["allocations"]:
                hidden = {"TaskStates": None} if query.get("task_states") == "false" else {}
                return 200, [a | {"JobType": "service"} | hidden for a in allocations.values()], index
            case ["nodes"]:
                names = re.findall(r'== "(host\d+)"', query.get("filter", ""))
                nodes = [n for n in state.nodes.values() if not names or n["Attributes"]["unique.consul.name"] in names]
                return 200, nodes, state.nodes_index
            case ["node", key] if key in state.nodes:
                return 200, state.nodes[key], state.nodes[key]["ModifyIndex"]
            case ["node", _]:
                return 404, b"node not found", state.nodes_index
            case ["node", key, "allocations"]:
                return 200, [_with_job(a) for a in allocations.values() if a["NodeID"] == key], index
        raise NotImplementedError(f"{method} {path}")

    def _consul(self, method, path, query, body):
        world, state, home = self._world, self._world.consul, self._home
        match path.split("/")[2:]:
            case ["status", "leader"]:
                return 200, "server", 1
            case ["internal", "acl", "authorize"] | ["acl", "tokens"]:
                return 401, b"ACL support disabled", 1
            case ["agent", "self"]:
                config = {"NodeName": home.name, "Datacenter": "dc1"}
                return 200, {"Config": config, "Member": {"Addr": home.address, "Port": GOSSIP_PORT}}, 1
            case ["agent", "members"]:
                members = [{"Name": host.name, "Status": 1 if host.alive else 4} for host in world.hosts]
                return 200, [*members, {"Name": "server", "Status": 1, "Tags": {"role": "consul"}}], 1
            case ["agent", "checks"]:
                return 200, {}, 1
            case ["agent", "services"]:
                return 200, home.agent, 1
            case ["agent", "service", key]:
                return (200, home.agent[key], 1) if key in home.agent else (404, b"unknown service ID", 1)
            case ["agent", "service", "deregister", key]:
                self.deleting(home.name, key)
                if home.agent.pop(key, None):
                    world.delete(home.name, key)
                return 200, b"", 1
            case ["catalog", "nodes"]:
                return 200, [{"Node": name} for name in (*state.catalog, "server")], state.nodes_index
            case ["catalog", "services"]:
                return 200, {}, state.services_index
            case ["catalog", "node-services", "server"]:
                return 200, {"Node": {"Node": "server"}}, state.services_index
            case ["catalog", "node-services", name] if name in state.catalog:
                node = {"Node": name, "Address": next(host.address for host in world.hosts if host.name == name)}
                services = list(state.catalog[name].values()) or None
                return 200, {"Node": node, "Services": services}, state.services_index
            case ["catalog", "node-services", _]:
                return 200, None, state.services_index
            case ["health", kind, name]:
                checks = [
                    {"Node": node, "CheckID": "serfHealth", "Status": "critical", "ModifyIndex": state.dead[node]}
                    if node in state.dead
                    else {"Node": node, "CheckID": "serfHealth", "Status": "passing"}
                    for node in state.catalog
                    if kind == "state" or node == name
                ]
                every = kind == "node" and "critical" not in query.get("filter", "")
                return 200, [c for c in checks if every or c["Status"] == "critical"], state.checks_index
            case ["session", verb, *_]:
                return 200, {"ID": "session"} if verb == "create" else [{"ID": "session"}], 1
            case ["kv", *parts] if method == "PUT":
                world.keys["/".join(parts)] = {"Session": query["acquire"], "Value": b64encode(body).decode()}
                world.keys_index = next(world.raft)
                return 200, True, 1
            case ["kv", *parts]:
                value = world.keys.get("/".join(parts))
                return (404, b"", world.keys_index) if value is None else (200, [value], world.keys_index)
            case ["txn"]:
                return self._transaction(body)
        raise NotImplementedError(f"{method} {path}")

    def _transaction(self, operations):
        errors, deletes, marks = [], [], []
        for number, operation in enumerate(operations):
            if asked := operation.get("Service"):
                node, key = asked["Node"], asked["Service"]["ID"]
                if not (held := self._world.consul.catalog.get(node, {}).get(key)):
                    errors.append({"OpIndex": number, "What": "service doesn't exist"})
                elif asked["Verb"] != "get" and held["ModifyIndex"] != asked["Service"]["ModifyIndex"]:
                    errors.append({"OpIndex": number, "What": "index is stale"})
                elif asked["Verb"] == "cas":
                    marks.append((node, asked["Service"]))
                elif asked["Verb"] != "get":
                    deletes.append((node, key))
        if marks and not errors:
            self._world.mark(marks)
        for node, key in () if errors else deletes:
            self.deleting(node, key)
            self._world.delete(node, key)
        return 409 if errors else 200, {"Errors": errors}, 1


def _with_job(allocation):
    services = [{"Name": allocation["Service"], "PortLabel": "http"}]
    group = {"Name": "g", "Services": services, "Tasks": [{"Name": "t", "Driver": "exec"}]}
    return allocation | {"Job": {"ID": allocation["JobID"], "Name": allocation["JobID"], "TaskGroups": [group]}}


def _response(source, status, value, index):
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    return Response(status, {f"X-{source.capitalize()}-Index": str(index)}, body)


def _unreachable(source):
    return Unknown(Fault.UNREACHABLE, f"{source} does not answer", source=source)
