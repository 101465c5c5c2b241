"""Observations built by hand, for the planner alone."""

import json
from dataclasses import dataclass, field, replace

from reconciler.model.address import Address, Dial, parse_address
from reconciler.model.allocation import Allocation, NomadNode
from reconciler.model.entry import MARK_KEY, ConsulService, Entry, Layer
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.model.observation import ConsulNode, HostView, NomadView, Observation, ThisHost
from reconciler.model.payload import decoder, go_name
from reconciler.model.policy import Policy, Scope
from reconciler.model.processes import NomadAgent, ProcessTable
from reconciler.model.read import Absent, Fault, Found, Unknown
from reconciler.plan.planner import plan

IP = "10.0.0.1"
CLIENT = Address(IP, 4646)
BOTH = (Layer.AGENT, Layer.CATALOG)
DOWN = Unknown(Fault.UNREACHABLE, "no answer", source="nomad")
DENIED = Unknown(Fault.DENIED, "denied")
SCAN_FAILED = Unknown(Fault.LOCAL, "too many open files")
HIDDEN = Unknown(Fault.DENIED, "other users' processes are hidden")
CONTROL = "_nomad-client-control"
NOW = 10_000.0
LATER = NOW + Policy().grace
CLUSTER = Policy(scope=Scope.CLUSTER)
GHOST = {"layers": (Layer.CATALOG,), "on_agent": Absent()}


def allocation_id(number=1):
    return f"{number:08x}-0000-0000-0000-000000000000"


def entry_id(number=1, service="web"):
    return f"_nomad-task-{allocation_id(number)}-server-{service}-http"


def port(number=1):
    return 20000 + number


def entry(key, service="web", at=None, layers=BOTH, node="host", mark="", **fields):
    at = at or Address(IP, port())
    fields |= {"id": key, "service": service, "address": at.host, "port": at.port}
    if mark:
        fields["meta"] = {MARK_KEY: mark}
    return Entry.of(node, IP, ConsulService.of(json.dumps({go_name(k): v for k, v in fields.items()})), layers)


def allocation(
    status="running", task="running", desired="run", *, number=1, node="n1", service="web", on_port=None, ip=IP, **spec
):
    """`spec` has more of its task's fields, under Nomad's names."""
    services = [{"Name": service, "PortLabel": "http"}]
    group = {"Name": "app", "Tasks": [{"Name": "server", "Driver": "raw_exec", "Services": services, **spec}]}
    ports = [{"Label": "http", "Value": port(number) if on_port is None else on_port, "HostIP": ip}]
    return Found(
        decoder(Allocation)(
            json.dumps(
                {
                    "ID": allocation_id(number),
                    "NodeID": node,
                    "TaskGroup": "app",
                    "ClientStatus": status,
                    "DesiredStatus": desired,
                    "TaskStates": {"server": {"State": task}},
                    "AllocatedResources": {"Shared": {"Ports": ports}},
                    "Job": {"ID": "web", "Name": "web", "TaskGroups": [group]},
                }
            )
        )
    )


def client(
    status="ready", key="n1", consul="host", address=CLIENT, datacenter="dc1", cgroups=False, kata=False, **fields
):
    attributes = {"unique.consul.name": consul, "consul.datacenter": datacenter} if consul else {}
    attributes |= {
        "driver.raw_exec": "1",
        "driver.docker": "1",
        "driver.docker.runtimes": "kata,runc" if kata else "runc",
    }
    attributes |= {"os.cgroups.version": "2"} if cgroups else {}
    return NomadNode(id=key, status=status, http_addr=str(address), attributes=attributes, **fields)


def table(tasks=(), traces=(), orphans=(), task="server", **fields):
    """A process table with these processes and traces of the first allocation."""
    named = {allocation_id(): {task: frozenset(tasks)}} if tasks else {}
    return Found(ProcessTable(named, frozenset(traces), frozenset(orphans), **fields))


CLIENT_PROCESS = {"2:1": NomadAgent("client")}
LOST = allocation("lost", desired="stop")
FINISHED = allocation("complete", "dead", "stop")
NOT_FOUND = Absent(100)
CLIENT_DOWN = (client("down"),)
SERVING = frozenset({CLIENT.port, port()})
RUNS = table(tasks={"7:1"}, traces={allocation_id()})
EXECUTOR_ONLY = table(traces={allocation_id()})


@dataclass(frozen=True)
class World:
    """One host with one entry, no process or open port of it, and a ready client that is up."""

    read: object = field(default_factory=allocation)
    clients: object = (client(),)
    ports: object = frozenset({CLIENT.port})
    dials: dict = field(default_factory=dict)
    processes: object = table()
    client_has: object = Found(False)
    client_answers: bool = True
    layers: tuple = BOTH
    on_agent: object = None
    others: tuple = ()
    other_reads: dict = field(default_factory=dict)
    whole: bool = True
    dead_since: int | None = None
    failing: object = frozenset()
    members: object = DOWN
    bridged: frozenset = frozenset()
    node_address: str = IP
    index: object = Found(100)
    pause: object = Absent()
    memory: Memory = Memory(boot="now")
    policy: Policy = Policy()
    mode: Mode = Mode()
    at: Address = Address(IP, port())
    elsewhere: tuple = ()  # The Nomad nodes that are on other machines.
    fields: dict = field(default_factory=dict)  # More of the entry's.
    check_indexes: object = field(default_factory=dict)

    def observation(self, now=NOW):
        own = entry(entry_id(), at=self.at, layers=self.layers, **self.fields)
        entries = (own, *self.others) if self.layers else self.others
        on_agent = {entry_id(): self.on_agent} if self.on_agent else {}
        node = ConsulNode("host", entries, self.whole, on_agent, self.dead_since, self.failing, self.node_address)
        node = replace(node, check_indexes=self.check_indexes)
        nodes = self.clients if isinstance(self.clients, Unknown) else Found({c.id: c for c in self.clients})
        nomad = NomadView(self.index, nodes, {allocation_id(): self.read, **self.other_reads})
        dials = {address: Dial.REFUSED for address in (CLIENT, *(e.address for e in entries)) if address.host == IP}
        ports = self.ports if isinstance(self.ports, Unknown) else Found(frozenset(self.ports))
        host = HostView(ports, frozenset({IP}), dials | self.dials, self.processes, self.bridged)
        if self.policy.scope is Scope.CLUSTER:
            host = HostView(dialled=host.dialled)
        # A client is asked only about what its servers do not know.
        has = {allocation_id(): self.client_has} if isinstance(self.read, Absent) else {}
        said = dict.fromkeys(nomad.known_nodes, Found(has) if self.client_answers else DOWN)
        here = ThisHost(Found("host"), frozenset(nomad.known_nodes).difference(self.elsewhere))
        seen = Observation(now, "dc1", (node,), self.memory, self.pause, nomad, host, None, said, self.members, now)
        return replace(seen, this_host=here)

    def plan(self, now=NOW):
        return plan(self.observation(now), self.policy, self.mode)

    def finding(self, now=NOW):
        return next((finding for finding in self.plan(now).findings if finding.id == entry_id()), None)

    def verdict(self, now=NOW):
        finding = self.finding(now)
        return finding and f"{finding.verdict} {finding.reason}"

    def verdict_after_grace(self):
        return self.then().verdict(LATER)

    def then(self, now=NOW, **changes):
        """The world after one pass in this one."""
        return replace(self, memory=self.plan(now).memory, **changes)

    def after_a_mark(self, now=NOW):
        """A pass has marked the entry and the client's, and the agent has then written only the client's."""
        address = parse_address(self.clients[-1].http_addr)
        control = entry(CONTROL, "nomad-client", address, create_index=1, modify_index=30)
        marked = self.fields | {"mark": f"0 {CONTROL}", "modify_index": 20}
        return self.then(now, fields=marked, others=(*self.others, control))

    def but(self, **changes):
        return replace(self, **changes)

    def rebooted(self):
        """After a pass and a power cut, with Nomad still down."""
        after = self.then(read=DOWN, clients=DOWN, index=DOWN, ports=frozenset(), processes=table())
        return after.but(memory=after.memory.in_boot("next"))
