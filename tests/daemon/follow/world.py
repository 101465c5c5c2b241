"""A small fleet whose truth is known, and the steps that change it. Each step takes a number that picks its target."""

import asyncio
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from uuid import UUID

CLIENT_PORT = 4747


@dataclass
class Host:
    name: str
    address: str
    client: str = ""  # Its Nomad node's ID.
    alive: bool = True
    tasks: dict = field(default_factory=dict)  # The port of each allocation that really runs.
    agent: dict = field(default_factory=dict)  # What its Consul agent holds.


@dataclass
class NomadState:
    allocations: dict = field(default_factory=dict)
    nodes: dict = field(default_factory=dict)
    allocations_index: int = 1
    nodes_index: int = 1


@dataclass
class ConsulState:
    catalog: dict = field(default_factory=dict)  # Services by node and ID.
    dead: dict = field(default_factory=dict)  # The index of each critical `serfHealth`.
    services_index: int = 1
    nodes_index: int = 1
    checks_index: int = 1


def entry_id(allocation):
    return f"_nomad-task-{allocation['ID']}-group-g-{allocation['Service']}-http"


def ended(allocation):
    return allocation["ClientStatus"] in {"complete", "failed"}


class World:
    def __init__(self, hosts):
        self.hosts, self.nomad, self.consul = [], NomadState(), ConsulState()
        self.raft = count(10)  # A restore takes the tables' indexes back, and not this one.
        self.placed = {}  # The host and port of every allocation that there has been.
        self.keys, self.keys_index = {}, 1
        self.events, self.stream, self.cuts = [], "works", 0
        self.unreachable, self.slow, self.restores = set(), False, {"consul": 0, "nomad": 0}
        self.changed = asyncio.Event()
        for number in range(hosts):
            self.join(number)
            self.start(number)
            self.start(number)
        self.snapshot(0)

    def announce(self):
        self.changed.set()
        self.changed = asyncio.Event()

    def is_live(self, entry):
        """Whether the entry is that of an allocation which runs and is wanted."""
        wanted = self._allocations(lambda a: (a["DesiredStatus"], a["ClientStatus"]) == ("run", "running"))
        return any(entry_id(a) == entry and a["ID"] in self.host_of(a).tasks for a in wanted)

    def host_of(self, allocation):
        return self.placed[allocation["ID"]][0]

    def _host(self, n):
        return self.hosts[n % len(self.hosts)]

    def _allocations(self, test):
        return [allocation for allocation in self.nomad.allocations.values() if test(allocation)]

    def _one(self, n, test=lambda allocation: not ended(allocation)):
        found = self._allocations(test)
        return [found[n % len(found)]] if found else []

    def _publish(self, topic, kind, key, payload):
        if self.stream != "loses":
            event = {"Topic": topic, "Type": kind, "Key": key, "Payload": payload}
            self.events.append((max(self.nomad.allocations_index, self.nomad.nodes_index), event))

    def _write(self, allocation, **changes):
        index = self.nomad.allocations_index = next(self.raft)
        if changes.keys() & {"DesiredStatus", "Service"}:
            changes["AllocModifyIndex"] = index
        new = self.nomad.allocations[allocation["ID"]] = allocation | changes | {"ModifyIndex": index}
        new["TaskStates"] = {"t": {"State": "dead" if ended(new) else "running"}}
        self._publish("Allocation", "AllocationUpdated", new["ID"], {"Allocation": new})
        if changes.get("ClientStatus", "lost") != "lost" and (node := self.nomad.nodes.get(new["NodeID"])):
            self._publish("Node", "AllocationUpdated", node["ID"], {"Node": node})  # Its client has reported.
        return new

    def _write_node(self, host, status):
        self.nomad.nodes_index = next(self.raft)
        self.nomad.nodes[host.client] = {
            "ID": host.client,
            "Status": status,
            "HTTPAddr": f"{host.address}:{CLIENT_PORT}",
            "Attributes": {"unique.consul.name": host.name, "consul.datacenter": "dc1", "driver.exec": "1"},
            "ModifyIndex": self.nomad.nodes_index,
        }
        self._publish("Node", "NodeRegistration", host.client, {"Node": self.nomad.nodes[host.client]})

    def _register(self, host, key, name, port):
        index = self.consul.services_index = next(self.raft)
        if host.name not in self.consul.catalog:
            self.consul.catalog[host.name], self.consul.nodes_index = {}, index
        service = {"ID": key, "Service": name, "Port": port, "CreateIndex": index, "ModifyIndex": index}
        host.agent[key] = self.consul.catalog[host.name][key] = service

    def _register_allocation(self, allocation):
        host, port = self.placed[allocation["ID"]]
        self._register(host, entry_id(allocation), allocation["Service"], port)

    def mark(self, marks):
        """Each agent's next full sync comes a second later."""
        index = self.consul.services_index = next(self.raft)
        for node, service in marks:
            listed = self.consul.catalog[node]
            listed[service["ID"]] = listed[service["ID"]] | {"Meta": service["Meta"], "ModifyIndex": index}
        asyncio.get_running_loop().call_later(1, self._erase_marks)

    def _erase_marks(self):
        for host in self.hosts:
            listed = self.consul.catalog.get(host.name, {})
            for key in [key for key in listed if host.alive and key in host.agent and listed[key].get("Meta")]:
                self.consul.services_index = next(self.raft)
                listed[key] = listed[key] | {"Meta": None, "ModifyIndex": self.consul.services_index}
        self.announce()

    def delete(self, node, key):
        if self.consul.catalog.get(node, {}).pop(key, None):
            self.consul.services_index = next(self.raft)

    # Allocations. Their entries stay unless a step says otherwise.

    def place(self, n):
        """Starts an allocation, and registers nothing."""
        if not (host := self._host(n)).alive:
            return None
        key, port = str(UUID(int=next(self.raft))), 20000 + len(self.placed)
        self.placed[key], host.tasks[key] = (host, port), port
        new = {"ID": key, "NodeID": host.client, "JobID": f"job{len(self.placed) % 3}", "TaskGroup": "g"}
        return self._write(new, DesiredStatus="run", ClientStatus="running", Service="web")

    def start(self, n):
        if allocation := self.place(n):
            self._register_allocation(allocation)

    def stop(self, n):
        for allocation in self._one(n):
            self._write(allocation, DesiredStatus="stop")

    def complete(self, n, status="complete"):
        for allocation in self._one(n):
            self.host_of(allocation).tasks.pop(allocation["ID"], None)
            self._write(allocation, ClientStatus=status, **{"DesiredStatus": "stop"} if status == "complete" else {})

    def fail(self, n):
        self.complete(n, "failed")

    def lose(self, n):
        for allocation in self._one(n):
            self._write(allocation, DesiredStatus="stop", ClientStatus="lost")

    def run_again(self, n):
        for allocation in self._one(n, lambda a: a["ClientStatus"] == "lost" and self.host_of(a).alive):
            host, port = self.placed[allocation["ID"]]
            host.tasks[allocation["ID"]] = port
            self._register_allocation(self._write(allocation, DesiredStatus="run", ClientStatus="running"))

    def update(self, n):
        """Renames the service in place. The old entry stays in the catalog only."""
        for allocation in self._one(n, lambda a: a["ID"] in self.host_of(a).tasks):
            self.host_of(allocation).agent.pop(entry_id(allocation), None)
            name = "api" if allocation["Service"] == "web" else "web"
            self._register_allocation(self._write(allocation, Service=name))

    def _forget(self, allocation):
        self.host_of(allocation).tasks.pop(allocation["ID"], None)
        del self.nomad.allocations[allocation["ID"]]
        self.nomad.allocations_index = next(self.raft)

    def purge(self, n):
        for allocation in self._allocations(lambda a: a["JobID"] == f"job{n % 3}"):
            self._forget(allocation)
        self._publish("Job", "JobDeregistered", f"job{n % 3}", {})

    def collect(self, n):
        for allocation in self._one(n, lambda a: ended(a) or a["ClientStatus"] == "lost"):
            self._forget(allocation)

    # Entries.

    def register(self, n):
        for allocation in self._one(n, lambda a: self.host_of(a).alive):
            self._register_allocation(allocation)

    def withdraw(self, n):
        for allocation in self._one(n, bool):
            self.host_of(allocation).agent.pop(entry_id(allocation), None)

    def deregister(self, n):
        self.withdraw(n)
        for allocation in self._one(n, bool):
            self.delete(self.host_of(allocation).name, entry_id(allocation))

    def stray(self, n):
        """Leaves in the catalog the entry of an allocation that Nomad has never had."""
        key = entry_id({"ID": UUID(int=next(self.raft)), "Service": "web"})
        self._register(self._host(n), key, "web", 19999)
        del self._host(n).agent[key]

    # Hosts.

    def join(self, n):
        number = len(self.hosts)
        self.hosts.append(Host(f"host{number}", f"127.0.1.{number + 1}", str(UUID(int=next(self.raft)))))
        self.come_back(number)

    def go_down(self, n):
        """Nomad gives the node up. Its tasks run on."""
        self._write_node(host := self._host(n), "down")
        for allocation in self._allocations(lambda a: a["NodeID"] == host.client and not ended(a)):
            self._write(allocation, DesiredStatus="stop", ClientStatus="lost")

    def die(self, n):
        if (host := self._host(n)).alive:
            host.alive, host.tasks = False, {}
            self.consul.dead[host.name] = self.consul.checks_index = next(self.raft)
            self.go_down(n)

    def three_die(self, n):
        for number in range(n, n + 3):
            self.die(number)

    def come_back(self, n):
        (host := self._host(n)).alive = True
        self.consul.dead.pop(host.name, None)
        self.consul.checks_index = next(self.raft)
        self._write_node(host, "ready")
        self._register(host, f"_nomad-client-{host.name}", "nomad-client", CLIENT_PORT)
        for service in list(host.agent.values()):
            self._register(host, service["ID"], service["Service"], service["Port"])

    def reinstall(self, n):
        self.go_down(n)
        (host := self._host(n)).client, host.tasks = str(UUID(int=next(self.raft))), {}
        self.come_back(n)

    def leave(self, n):
        self.consul.catalog.pop(name := self._host(n).name, None)
        self.consul.dead.pop(name, None)
        self.consul.nodes_index = self.consul.services_index = self.consul.checks_index = next(self.raft)

    # Faults that lose nothing.

    def cut_stream(self, n):
        self.cuts += 1

    def refuse_stream(self, n):
        self.stream, self.cuts = "refuses", self.cuts + 1

    def replay_events(self, n):
        self.events += self.events[-n - 1 :]

    def mend_stream(self, n):
        self.stream = "works"

    def snapshot(self, n):
        self._snapshot = deepcopy((self.nomad, self.consul))

    # Faults that may delay a removal.

    def lose_events(self, n):
        self.stream = "loses"

    def delay_events(self, n):
        self.stream = "delays"

    def stall_stream(self, n):
        self.stream = "stalls"

    def slow_down(self, n):
        self.slow = True

    def pause(self, n):
        self.keys["consul-reconciler/paused"], self.keys_index = {}, next(self.raft)

    def resume(self, n):
        self.keys.pop("consul-reconciler/paused", None)
        self.keys_index = next(self.raft)

    def cut_off(self, n):
        self.unreachable.add("nomad" if n % 2 else "consul")

    def reconnect(self, n):
        self.unreachable, self.slow = set(), False

    def restore_nomad(self, n):
        self.nomad, self.events, self.cuts = deepcopy(self._snapshot[0]), [], self.cuts + 1
        self.restores["nomad"] += 1

    def restore_consul(self, n):
        self.consul = deepcopy(self._snapshot[1])
        self.restores["consul"] += 1


LOSSLESS = """place start start stop complete complete complete fail lose run_again update purge collect register
    withdraw deregister stray join go_down die three_die come_back reinstall leave cut_stream refuse_stream
    replay_events mend_stream snapshot""".split()  # noqa: SIM905
DELAYING = """lose_events lose_events delay_events stall_stream slow_down pause resume cut_off reconnect restore_nomad
    restore_consul""".split()  # noqa: SIM905
