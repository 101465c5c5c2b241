"""Random observations of several hosts, with no truth behind them: the witnesses may contradict each other."""

from reconciler.model.address import Address, Dial
from reconciler.model.entry import Layer
from reconciler.model.memory import Memory, timer_key
from reconciler.model.mode import Mode
from reconciler.model.observation import ConsulNode, HostView, NomadView, Observation, ThisHost
from reconciler.model.policy import Policy, Scope
from reconciler.model.processes import ProcessTable
from reconciler.model.read import Absent, Found
from reconciler.plan.kinds.allocation_entries import PROOFS
from tests.plan.world import (
    BOTH,
    CLIENT_PROCESS,
    HIDDEN,
    IP,
    NOW,
    allocation,
    allocation_id,
    client,
    entry,
    entry_id,
    port,
)

TIMED = sorted({"+".join(sorted(fact.name for fact in proof.for_the_grace_period)) for proof in PROOFS} - {""})


def _some(rng, items, share=0.5):
    return frozenset(item for item in items if rng.random() < share)


def _host(rng, name, number, local):
    """A Consul node with its Nomad clients and allocations."""
    address = Address(IP, 4646 + number)
    statuses = ["ready", "ready", "down", "disconnected"]
    clients = [
        client(rng.choice(statuses), f"{name}-{n}", rng.choice([name, name, None, "other"]), address)
        for n in range(rng.randint(0, 2))
    ]
    entries, reads, on_agent = [], {}, {}
    if rng.random() < 0.5:
        advertised = rng.choice([address, address, Address(IP, 1)])
        entries.append(entry("_nomad-client-a", "nomad-client", advertised, node=name))
    for n in range(number * 10, number * 10 + rng.randint(0, 3)):
        layers = rng.choice([BOTH, BOTH, (Layer.AGENT,), (Layer.CATALOG,)]) if local else (Layer.CATALOG,)
        entries.append(entry(entry_id(n), at=Address(IP, port(n)), layers=layers, node=name, create_index=n))
        if local and Layer.AGENT not in layers:
            on_agent[entry_id(n)] = Absent()
        found = allocation(
            rng.choice(["pending", "running", "unknown", "complete", "failed", "lost", "a new status"]),
            rng.choice(["pending", "running", "dead"]),
            rng.choice(["run", "stop", "evict"]),
            number=n,
            node=f"{name}-{rng.randint(0, 1)}",
            service=rng.choice(["web", "web", "api", "${UNKNOWN}"]),
            on_port=port(rng.choice([n, number * 10])),
            Driver=rng.choice(["raw_exec", "docker"]),
        )
        reads[allocation_id(n)] = rng.choice([found, found, Absent(100)])
    dead_since = None if local else rng.choice([None, 7])
    failing = _some(rng, [entry.id for entry in entries], 0.3)
    return ConsulNode(name, tuple(entries), True, on_agent, dead_since, failing, IP), clients, reads


def observation(rng):
    local = rng.random() < 0.6
    hosts = [_host(rng, f"host{n}", n, local) for n in range(1 if local else rng.randint(1, 6))]
    nodes = tuple(node for node, _, _ in hosts)
    reads = {key: read for _, _, of_host in hosts for key, read in of_host.items()}
    addresses = sorted({Address(IP, 4646), *(e.address for node in nodes for e in node.entries)})
    timers = [timer_key("service", node.name, "dead", "7") for node in nodes]
    timers += [
        timer_key("service", n.name, timed, key) for n in nodes for key in sorted(n.allocations) for timed in TIMED
    ]
    memory = Memory(
        boot="now",
        timers=dict.fromkeys(_some(rng, timers, 0.8), 0.0),
        processes={key: frozenset({"5:5"}) for key in sorted(_some(rng, reads, 0.3))},
        client_boot=rng.choice(["", "now", "earlier"]),
        client_address=f"{IP}:4646",
        recorded=_some(rng, reads),
        links={n.name: frozenset({f"{IP}:{4646 + i}"}) for i, n in enumerate(nodes) if rng.random() < 0.5},
        highest_index=rng.choice([0, 100, 100, 101]),
    )
    running = {key: {"server": frozenset({"5:5"})} for key in sorted(_some(rng, reads, 0.2))}
    table = ProcessTable(
        running, _some(rng, reads, 0.3), _some(rng, ["4:4", "6:6"], 0.1), rng.choice([{}, CLIENT_PROCESS])
    )
    host = HostView(
        Found(_some(rng, [address.port for address in addresses], 0.4)),
        frozenset({IP}),
        {address: rng.choice([Dial.REFUSED] * 4 + [Dial.ACCEPTED]) for address in addresses},
        rng.choice([Found(table), Found(table), HIDDEN]),
    )
    nomad = NomadView(Found(100), Found({c.id: c for _, clients, _ in hosts for c in clients}), reads)
    has = {key: Found(rng.random() < 0.2) for key, read in reads.items() if isinstance(read, Absent)}
    said = dict.fromkeys(nomad.known_nodes, Found(has))
    pause = rng.choice([Absent()] * 5 + [Found(None)])
    own_all_nodes, mode = rng.random() < 0.2, Mode(force=rng.random() < 0.1)
    policy = Policy(
        Scope.NODE if local else Scope.CLUSTER, own_all_nodes=own_all_nodes, breaker_nodes=rng.choice([1, 3])
    )
    host, here = host if local else HostView(dialled=host.dialled), ThisHost(Found("host0"), _some(rng, said, 0.9))
    return Observation(NOW, "dc1", nodes, memory, pause, nomad, host, clients=said, this_host=here), (policy, mode)
