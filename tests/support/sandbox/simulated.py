"""Hosts that have no agents, on a real Nomad server and in a real Consul's catalog.

They speak to Nomad's RPC port as its clients do, so the scheduler places real allocations on them, and the server
sends real events. They send no heartbeats: use `Layout(heartbeat="1h")`, without TLS. Their addresses are on loopback,
with ports that the sandbox keeps closed.
"""

import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from uuid import uuid4

import msgspec

from reconciler.sandbox.agent import Json
from reconciler.sandbox.wait import SandboxError, until
from tests.support.sandbox.cluster import Sandbox
from tests.support.sandbox.jobs import group, job, service, task

_PER_DATACENTER = 100  # Nomad's datacenters, so that placing a job looks at few nodes.
_CALLERS = 48  # The server holds each update for 50 ms, and allows one address 100 connections.
_PER_TRANSACTION = 64
_NOMAD_RPC = b"\x01"
_YEAR_1_TO_1970 = 62_135_596_800


@dataclass(frozen=True)
class Node:
    name: str  # In Nomad and in Consul.
    address: str
    datacenter: str
    id: str = field(default_factory=lambda: str(uuid4()))
    secret: str = field(default_factory=lambda: str(uuid4()), repr=False)


@dataclass(frozen=True)
class Allocation:
    id: str
    node: Node
    service: str  # Its job's ID too.

    @property
    def entry(self) -> str:
        return f"_nomad-task-{self.id}-server-{self.service}-http"


class SimulatedHosts:
    def __init__(self, box: Sandbox) -> None:
        self._box = box
        self._ports = box.ports.block()
        self.nodes: list[Node] = []

    def add(self, count: int) -> list[Node]:
        """More nodes, ready in Nomad and present in the catalog."""
        nodes = [
            Node(f"node{n:05}", f"127.1.{n // 250}.{n % 250 + 1}", f"rack{n // _PER_DATACENTER}")
            for n in range(len(self.nodes), len(self.nodes) + count)
        ]
        self.nodes += nodes
        _each(lambda node: self._call("Node.Register", {"Node": self._registration(node)}), nodes)
        self._write([{"Node": {"Verb": "set", "Node": {"Node": n.name, "Address": n.address}}} for n in nodes])
        return nodes

    def run(self, nodes: Sequence[Node], each: int = 1, **fields: object) -> list[Allocation]:
        """Run `each` allocations on every node, with one entry each. `fields` go into their jobs."""
        datacenters = defaultdict(list)
        for node in nodes:
            datacenters[node.datacenter].append(node)
        jobs = [(_job(members, fields), members) for members in datacenters.values() for _ in range(each)]
        for submitted, _ in jobs:
            self._box.nomad.submit(submitted)
        allocations = [allocation for submitted, members in jobs for allocation in self._placed(submitted, members)]
        self._report(allocations, "running", {"State": "running", "StartedAt": _now()})
        self.register(allocations)
        return allocations

    def complete(self, allocations: Iterable[Allocation]) -> None:
        """Return once Nomad's leader has them `complete`. Their entries stay."""
        self._report(allocations, "complete", {"State": "dead", "StartedAt": _now(), "FinishedAt": _now()})

    def register(self, allocations: Iterable[Allocation]) -> None:
        """Put their entries in the catalog, or put them back."""

        def operation(allocation: Allocation) -> Json:
            entry = {
                "ID": allocation.entry,
                "Service": allocation.service,
                "Address": allocation.node.address,
                "Port": self._ports[0],
                "Meta": {"external-source": "nomad"},
            }
            return {"Service": {"Verb": "set", "Node": allocation.node.name, "Service": entry}}

        self._write(list(map(operation, allocations)))

    def _placed(self, submitted: Json, nodes: Sequence[Node]) -> list[Allocation]:
        def all_placed() -> list[Json] | None:
            stubs = self._box.nomad.allocations(submitted)
            return stubs if len(stubs) == len(nodes) else None

        stubs = until(all_placed, f"the allocations of {submitted['ID']}", timeout=120)
        ids = {stub["NodeID"]: stub["ID"] for stub in stubs}
        return [Allocation(ids[node.id], node, submitted["ID"]) for node in nodes]

    def _report(self, allocations: Iterable[Allocation], status: str, task_state: Json) -> None:
        updates = defaultdict(list)
        for allocation in allocations:
            update = {"ID": allocation.id, "NodeID": allocation.node.id, "ClientStatus": status}
            updates[allocation.node].append(update | {"TaskStates": {"server": task_state | _events(status)}})
        _each(lambda node: self._call("Node.UpdateAlloc", {"Alloc": updates[node], "AuthToken": node.secret}), updates)

    def _registration(self, node: Node) -> Json:
        attributes = {
            "unique.consul.name": node.name,
            "consul.datacenter": "dc1",
            "consul.version": ".".join(map(str, self._box.consul.version)),
            "nomad.version": ".".join(map(str, self._box.nomad.version)),
            "kernel.name": "linux",
            "os.signals": "SIGTERM",
            "driver.raw_exec": "1",
        }
        address = {"Alias": "default", "Address": node.address, "Family": "ipv4"}
        cores = [{"ID": 0, "Grade": True, "BaseSpeed": 100_000}]
        return {
            "ID": node.id,
            "SecretID": node.secret,
            "Name": node.name,
            "Datacenter": node.datacenter,
            "HTTPAddr": f"{node.address}:{self._ports[0]}",
            "Status": "ready",
            # A real client reports about this many.
            "Attributes": attributes | {f"simulated.attribute{n}": "a short value" for n in range(50)},
            "Drivers": {"raw_exec": {"Detected": True, "Healthy": True}},
            "NodeResources": {
                "Cpu": {"CpuShares": 100_000, "TotalCpuCores": 1},
                "Processors": {"Topology": {"Cores": cores}},
                "Memory": {"MemoryMB": 100_000},
                "Disk": {"DiskMB": 100_000},
                "Networks": [{"Mode": "host", "Device": "lo", "IP": node.address, "CIDR": f"{node.address}/32"}],
                "NodeNetworks": [{"Mode": "host", "Device": "lo", "Addresses": [address]}],
                "MinDynamicPort": self._ports[0],
                "MaxDynamicPort": self._ports[-1],
            },
        }

    def _write(self, operations: list[Json]) -> None:
        api = self._box.consul.api
        batches = [operations[at : at + _PER_TRANSACTION] for at in range(0, len(operations), _PER_TRANSACTION)]
        _each(lambda batch: api.put("/v1/txn", batch), batches, callers=4)

    def _call(self, method: str, request: Json) -> None:
        """The server that led last gets the call, and forwards it if another leads."""
        server = self._box.nomad.reachable[0]
        parts = {"ServiceMethod": method, "Seq": 0}, request | {"Region": server.config.get("region", "global")}
        with socket.create_connection((server.address, server.config["ports"]["rpc"]), timeout=120) as connection:
            connection.sendall(_NOMAD_RPC + b"".join(map(msgspec.msgpack.encode, parts)))
            connection.shutdown(socket.SHUT_WR)
            answer = connection.makefile("rb").read()
        # A header and a body follow each other, so an array's first byte makes one value of them.
        header, _ = msgspec.msgpack.decode(b"\x92" + answer, type=tuple[Json, msgspec.Raw])
        if header["Error"]:
            raise SandboxError(f"{method}: {header['Error']}")


def _job(nodes: Sequence[Node], fields: Json) -> Json:
    """A `sysbatch` job: it runs once on each node, and its allocations may complete without being told to."""
    name, names = f"service-{uuid4().hex[:8]}", ",".join(node.name for node in nodes)
    return job(
        name,
        group(tasks=[task(services=[service(name)], command=["/bin/true"])]),
        Type="sysbatch",
        Datacenters=[nodes[0].datacenter],
        Constraints=[{"LTarget": "${node.unique.name}", "Operand": "set_contains_any", "RTarget": names}],
        **fields,
    )


def _events(status: str) -> Json:
    """A task's usual history, which is most of an allocation's size in a list."""
    kinds = ["Received", "Task Setup", "Started", *(["Terminated"] if status == "complete" else [])]
    return {"Events": [{"Type": kind, "Time": time.time_ns(), "DisplayMessage": kind} for kind in kinds]}


def _now() -> bytes:
    """As Go's `Time.MarshalBinary` writes it, in UTC."""
    return struct.pack(">bqih", 1, int(time.time()) + _YEAR_1_TO_1970, 0, -1)


def _each(call: Callable, items: Iterable, callers: int = _CALLERS) -> None:
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(call, items))
