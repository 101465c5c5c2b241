"""What a pass would read of the fleet. Every witness is asked everything, so the planner must pick what counts."""

from dataclasses import replace
from functools import cache

from reconciler.model.address import Address, Dial
from reconciler.model.entry import HealthCheck, Layer
from reconciler.model.observation import (
    CheckLists,
    ConsulNode,
    HostView,
    LoginToken,
    Members,
    NomadView,
    Observation,
    ThisHost,
    WorkloadTokens,
)
from reconciler.model.processes import NomadAgent, ProcessTable
from reconciler.model.read import Absent, Found
from reconciler.plan.kinds.checks import as_difference, only_in_catalog
from tests.plan.machine.fleet import CLIENT_ENTRY
from tests.plan.world import DENIED, DOWN, HIDDEN, SCAN_FAILED, allocation, allocation_id, client, entry, entry_id

FAULTS = (
    "nomad",
    "nomad-token",  # It cannot read the namespace.
    "consul-token",  # It sees no service, and the lists look empty.
    "nodes",
    "allocations",
    "catalog",
    "agent",
    "agent-checks",  # The token loses its rights just before that list, which then looks empty.
    "client",
    "scan",
    "ports",
    "dials",
    "members",
)
_DRIVERS = {"kata": {"Driver": "docker", "Config": {"runtime": "kata"}}}


def id_of(key):
    task, service = key
    return entry_id(task.number, service) if task else "_nomad-client-own"


def observe(fleet, home, faults, memory, copies=None):
    """`home` is the host of a daemon in node scope, and None in cluster scope."""
    hosts = [home] if home else fleet.hosts
    nodes = tuple(_own_node(host, faults) if home else _catalog_node(host, faults, copies) for host in hosts)
    tasks = [task for task in fleet.tasks if task.host in hosts]
    said = {node: _ask(fleet, host, home, faults) for node, (host, _) in fleet.nodes.items() if host in hosts}
    view = _own_host(fleet, home, faults) if home else HostView(dialled=_dial_remotely(fleet, faults))
    nomad = _nomad(fleet, hosts, tasks, faults)
    seen = Observation(fleet.now, "dc1", nodes, memory, Absent(), nomad, view, clients=said, clock=fleet.now)
    if home:
        here = ThisHost(Found(home.name), frozenset(() if home.client_elsewhere else nomad.known_nodes))
        lasting = {as_difference(check): 0 for check in only_in_catalog(nodes[0])}
        return replace(seen, differences=lasting, this_host=here)
    return _with_members_and_tokens(seen, fleet, faults)


def _with_members_and_tokens(seen, fleet, faults):
    living = frozenset(host.name for host in fleet.hosts if host.gossip_lost_at is None)
    members = Members(living, frozenset(host.name for host in fleet.hosts if host.consul_server))
    logins = tuple(LoginToken(str(task.number), "web", task.node) for task in fleet.tasks)
    return replace(
        seen,
        answering=frozenset(h.name for h in fleet.hosts if client_answers(h, faults) and not _has_ready_node(fleet, h)),
        members=DOWN if "members" in faults else Found(living),
        for_pruning=DOWN if faults & {"members", "consul-token"} else Found(members),
        tokens=WorkloadTokens((), "", not faults - {"client", "scan", "ports", "dials"}, logins),
    )


def _own_node(host, faults):
    if "consul-token" in faults:
        return ConsulNode(host.name)
    catalog_read = "catalog" not in faults and host.gossip_lost_at is None
    held, listed = set() if "agent" in faults else host.agent, host.catalog if catalog_read else set()
    entries = [
        _entry_of(host, key, (Layer.AGENT,) * (key in held) + (Layer.CATALOG,) * (key in listed))
        for key in sorted(held | listed, key=id_of)
    ]
    on_agent = {id_of(key): DOWN if "agent" in faults else Absent() for key in listed - held}
    whole = catalog_read and "agent" not in faults
    return ConsulNode(host.name, tuple(entries), whole, on_agent, checks=_checks(host, listed, faults))


def check_id(key):
    return f"_nomad-check-{id_of(key)}"


def _checks(host, listed, faults):
    blind, keys = "agent-checks" in faults, sorted((key for key in listed if key[0]), key=id_of)
    on_agent = frozenset(check_id(key) for key in keys if key in host.agent and key[0].has_check and not blind)
    services = {id_of(key): DENIED if blind else Found(None) if key in host.agent else Absent() for key in keys}
    return CheckLists(tuple(_check(host.name, check_id(key), id_of(key)) for key in keys), Found(on_agent), services)


@cache
def _check(node, check, service):
    return HealthCheck(node=node, check_id=check, status="critical", service_id=service)


def _catalog_node(host, faults, copies):
    if "catalog" in faults:
        return ConsulNode(host.name, whole=False)
    keys = () if "consul-token" in faults else sorted(host.catalog, key=id_of)
    dead_since = None if host.gossip_lost_at is None else int(host.gossip_lost_at) * host.has_serf_health
    entries = tuple(_entry_of(host, key, (Layer.CATALOG,), **copies.fields(host, key)) for key in keys)
    checks = None if "agent-checks" in faults else {id_of(CLIENT_ENTRY): copies.check_index.get(host, 0)}
    return ConsulNode(host.name, entries, dead_since=dead_since, address=host.ip, check_indexes=checks)


def _entry_of(host, key, layers, **fields):
    task, service = key
    address = Address(*task.address) if task else Address(host.ip, 4646)
    return _entry(id_of(key), service, address, layers, host.name, **fields)


def _nomad(fleet, hosts, tasks, faults):
    if "nomad" in faults:
        return NomadView(DOWN, DOWN)
    reads = {}
    for task in tasks:
        record = fleet.records.get(task)
        if record is None:
            read = Absent(fleet.index)  # Whatever the token.
        elif "nomad-token" in faults:
            read = DENIED
        else:
            read = _allocation(task.number, record, task.driver, Address(*task.address))
        reads[allocation_id(task.number)] = DOWN if "allocations" in faults else read
    nodes = {
        node: _client(status, node, host.name, Address(host.ip, 4646), cgroups=host.cgroups, kata=host.offers_kata)
        for node, (host, status) in fleet.nodes.items()
        if host in hosts
    }
    return NomadView(Found(fleet.index), DOWN if "nodes" in faults else Found(nodes), reads)


def _ask(fleet, host, home, faults):
    """Whichever client is at that address now answers, and asks its servers about what it lacks."""
    if "client" in faults or not host.client_up or (host.cut_off and not home):
        return DOWN
    lacks = DOWN if host.cut_off else Found(False)
    unknown = [task for task in fleet.on(host) if task not in fleet.records]
    return Found({allocation_id(task.number): Found(True) if task.client_has else lacks for task in unknown})


def _own_host(fleet, host, faults):
    if "ports" in faults:
        return HostView()
    if host.client_elsewhere:
        return HostView(Found(frozenset()), frozenset({"10.0.0.9"}), processes=Found(ProcessTable()))
    tasks = fleet.on(host)
    ports = {task.port for task in tasks if task.has_socket} | ({4646} if host.client_up else set())
    bridged = frozenset(task.address[0] for task in tasks if task.shape == "bridge")
    table = HIDDEN if host.hidden else SCAN_FAILED if "scan" in faults else _table(host, tasks)
    return HostView(Found(frozenset(ports)), frozenset({host.ip}), _dial(fleet, host, faults), table, bridged)


def _table(host, tasks):
    named = {allocation_id(t.number): {"server": frozenset({t.process})} for t in tasks if t.named_in_table}
    traces = frozenset(allocation_id(task.number) for task in tasks if task.executor or task.mounted)
    orphans = frozenset(host.strays).union(task.process for task in tasks if task.orphaned)
    return Found(ProcessTable(named, traces, orphans, {"0:0": NomadAgent("nomad")} if host.client_up else {}))


def _dial(fleet, host, faults):
    dials = {Address(host.ip, 4646): Dial.ACCEPTED if host.client_up else Dial.REFUSED}
    for task in sorted(fleet.on(host), key=lambda task: task.accepts):
        # A dead container's address is nobody's, so nothing refuses.
        closed = Dial.FAILED if task.shape == "bridge" and not task.runs else Dial.REFUSED
        dials[Address(*task.address)] = Dial.ACCEPTED if task.accepts else closed
    return {address: Dial.FAILED if "dials" in faults else dial for address, dial in dials.items() if address.port}


def _dial_remotely(fleet, faults):
    dials = {
        address: dial if host.on and not host.cut_off else Dial.FAILED
        for host in fleet.hosts
        for address, dial in _dial(fleet, host, faults).items()
        if address.host == host.ip
    }
    dead = [host for host in fleet.hosts if host.gossip_lost_at is not None and not _has_ready_node(fleet, host)]
    udp = {Address(*task.address) for host in dead for task in fleet.on(host) if task.takes_datagrams}
    return dials | {address: Dial.NO_TCP for address in udp if dials[address] is Dial.REFUSED}


def client_answers(host, faults):
    return host.client_up and host.on and not (host.cut_off or host.foreign or "dials" in faults)


def _has_ready_node(fleet, host):
    return (host, "ready") in fleet.nodes.values()


# Decoding costs more than planning.
_entry, _client = cache(entry), cache(client)


@cache
def _allocation(number, record, driver, address):
    # A lost allocation keeps its tasks' last states.
    state, spec = "dead" if record.finished else "running", _DRIVERS.get(driver, {"Driver": driver})
    return allocation(
        record.status,
        state,
        record.desired,
        number=number,
        node=record.node,
        service=record.service,
        on_port=address.port,
        ip=address.host,
        **spec,
    )
