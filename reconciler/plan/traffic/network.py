"""Whether the advertised address leads to the task."""

from reconciler.model.address import WILDCARDS, Address, Dial, is_loopback
from reconciler.model.allocation import Allocation
from reconciler.model.finding import Reason
from reconciler.model.network import NatRule, Network
from reconciler.model.read import Found, Unknown
from reconciler.model.traffic import Instance, Result, State
from reconciler.plan.traffic.results import alloc_command, changing, not_checked, ok
from reconciler.plan.traffic.task import START_TIME, start_time_left, started_at, tasks_behind


def takes_requests_itself(instance: Instance) -> bool:
    """In a mesh, requests go to the sidecar, and a gateway listens where Consul's configuration says."""
    entry, connect = instance.finding.entry, instance.declared.service.connect if instance.declared else None
    if entry and entry.registration.kind:
        return entry.parent_service is not None
    return instance.sidecar is None and not (connect and connect.sidecar_service)


def network_step(instance: Instance) -> Result | None:
    address, allocation = instance.address, instance.allocation
    if address is None:
        return None
    if not address.port:
        return not_checked("it advertises no port")
    if not takes_requests_itself(instance):
        return None if instance.sidecar else not_checked("the mesh decides where it listens")
    if isinstance(instance.network, Unknown):
        return not_checked(instance.network)
    network = instance.network.value
    if allocation is None or network.on_this_host is None:  # From afar, silence may be a firewall's.
        said = f"{address} {network.dial.value}"
        return ok(said) if network.dial is Dial.ACCEPTED else not_checked(f"{said}, which proves nothing from here")
    replace_it = f"replace the allocation with {alloc_command('stop', allocation)}"
    if not network.on_this_host and any(port.host_ip == address.host for port in allocation.ports):
        cause = f"it advertises {address.host}, an address that this host no longer has"
        cure = f"restart Nomad so that it finds the new address, then {replace_it}"
        return Result(State.FAILS, cause, Reason.ADDRESS_GONE, cure)
    only_loopback = network.tasks and all(namespace.interfaces == {"lo"} for namespace in network.tasks)
    if only_loopback and network.host and network.host.interfaces != {"lo"}:
        cause = "its allocation has lost its network and has only `lo`, as after a restart of Docker or the host"
        return Result(State.FAILS, cause, Reason.NETWORK_LOST, replace_it)
    if rule := _stale_rule(network, address, allocation):
        cause = f"a NAT rule of the earlier allocation {rule.allocation} takes {address} away from it"
        cure = f"run `iptables -t nat -F {rule.chain}`, and keep the CNI chains out of saved firewall rules"
        return Result(State.FAILS, cause, Reason.STALE_NAT_RULE, cure)
    if network.dial is Dial.ACCEPTED:
        return ok(f"{address} {network.dial.value}")
    if network.dial is Dial.UNTRIED:
        return not_checked(f"{address} is not an address of this host")
    return _no_answer(instance, allocation, address, network)


def _stale_rule(network: Network, address: Address, allocation: Allocation) -> NatRule | None:
    """Nomad gives a port to one allocation at a time, so any other's rule for it is stale."""
    rules = network.rules.value if isinstance(network.rules, Found) else ()
    first = next((rule for rule in rules if rule.port == address.port and rule.host in {"", address.host}), None)
    its_own = any((port.host_ip, port.value) == address for port in allocation.ports)
    return first if first and its_own and first.allocation != allocation.id else None


def _no_answer(instance: Instance, allocation: Allocation, address: Address, network: Network) -> Result:
    inner, spaces = instance.inner_port, network.tasks or tuple(filter(None, [network.host]))
    if instance.answers:
        return ok(f"its task has a UDP socket for {address}")
    said = f"{address} {network.dial.value}"
    if not network.tasks and not _in_the_hosts_network(instance, allocation):
        return not_checked(f"{said} to TCP, and its task's sockets, which may be UDP, cannot be seen")
    if instance.mapping is None and network.on_this_host and any(space.udp for space in network.tasks):
        return not_checked(f"{said} to TCP, and may lead to one of its task's UDP sockets")
    bound = sorted(socket for space in spaces for socket in space.listening if socket.port == inner)
    own_address = allocation.network_status.address if allocation.network_status else ""
    rightly = any(socket.host in {*WILDCARDS, address.host, own_address} for socket in bound)
    # A task that has bound the wrong address gets no more than the usual time. A database may do so to set itself up.
    if start_time_left(instance) and (rightly or not bound or instance.clock - started_at(instance) < START_TIME):
        return changing(f"{said}, and its task may still be starting")
    if not bound:
        cause = f"{said}: its task runs, but nothing listens on port {inner}"
        cure = f"make the task listen there, or give the service the right port, and see {_logs(instance, allocation)}"
    elif rightly:
        cause = f"{said}, although its task listens on {bound[0]}"
        cure = f"look for a firewall rule, or replace the allocation with {alloc_command('stop', allocation)}"
        if own_address and isinstance(network.rules, Unknown):
            cure = "run `consul-reconciler plan` as root, which looks for a stale NAT rule"
    else:
        where = "loopback" if is_loopback(bound[0].host) else "another address"
        cause, cure = f"{said}: its task listens only on {where}, at {bound[0]}", "make the task listen on 0.0.0.0"
    return Result(State.FAILS, cause, Reason.PORT_CLOSED, cure)


def _in_the_hosts_network(instance: Instance, allocation: Allocation) -> bool:
    names, tasks = tasks_behind(instance), allocation.group.tasks if allocation.group else ()
    drivers = {task.driver for task in tasks if task.name in names}
    bridged = allocation.network_status and allocation.network_status.address
    return bool(drivers) and drivers <= {"raw_exec", "exec", "java"} and not bridged


def _logs(instance: Instance, allocation: Allocation) -> str:
    return alloc_command("logs -stderr", allocation, *tasks_behind(instance)[:1])
