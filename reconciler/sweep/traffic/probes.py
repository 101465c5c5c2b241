"""Tries the advertised ports and the agent's DNS. What answered is left alone until its task changes, or the audit."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from reconciler.clients.dns import resolves
from reconciler.host.nat_rules import read_nat_rules
from reconciler.host.ports import dial, on_own_bridges, own_addresses
from reconciler.host.process_table import has_ended, read_process_table
from reconciler.host.sockets import namespace_of
from reconciler.model.address import WILDCARDS, Address, Dial, is_loopback, parse_address
from reconciler.model.agent_settings import AgentSettings
from reconciler.model.network import NOT_READ, Network
from reconciler.model.observation import SETTLE_TIME, ConsulNode, Observation
from reconciler.model.processes import ProcessTable, pid_of, start_of
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.model.traffic import TASK_WAS_DOWN, Instance, State
from reconciler.plan.traffic.network import network_step, takes_requests_itself
from reconciler.plan.traffic.task import tasks_behind
from reconciler.plan.traffic.way import is_offered

_DIAL_TIMEOUT = 0.5
_NAMES_PER_AUDIT = 3  # Each question goes to Consul's servers, and a token that DNS lacks fails them all.
_ELSEWHERE = Unknown(Fault.LOCAL, "its Nomad client is not known to run on this host")
_NO_DNS = Unknown(Fault.LOCAL, "the agent serves no DNS")

_Target = tuple[str, int, Address, tuple[str, ...]]  # An allocation, its index, an address and the tasks behind it.


class PortProbes:
    def __init__(self, audit: float) -> None:
        self._audit = audit
        self._answered: dict[_Target, tuple[float, Network]] = {}
        self._table: ProcessTable | None = None

    def note(self, observation: Observation) -> None:
        if isinstance(observation.host.processes, Found):
            self._table = observation.host.processes.value

    async def from_this_host(self, instances: Sequence[Instance], observation: Observation) -> None:
        now, before, self._answered = time.monotonic(), self._answered, {}
        due: dict[_Target, list[Instance]] = {}
        for instance in instances:
            if not ((address := instance.address) and address.port and takes_requests_itself(instance)):
                instance.network = NOT_READ
                continue
            if (target := _target(instance, address)) is None:
                instance.network = TASK_WAS_DOWN
                continue
            if isinstance(unseen := observation.host.ports, Unknown):
                instance.network = unseen
            elif instance.allocation and not self._is_here(instance, observation):
                instance.network = _ELSEWHERE
            elif target in before and now - before[target][0] < self._audit and not _suspect(instance, observation):
                instance.network, self._answered[target] = Found(before[target][1]), before[target]
            else:
                due.setdefault(target, []).append(instance)
        if not due:
            return
        for target, network in (await self._probe(list(due))).items():
            for instance in due[target]:
                instance.network = network
            result = network_step(due[target][0])
            if isinstance(network, Found) and result and not result.reason and result.state is not State.CHANGING:
                keeps = network.value.dial is not Dial.ACCEPTED  # What shows a UDP socket is needed again.
                self._answered[target] = now, network.value if keeps else Network(Dial.ACCEPTED, True)

    def _is_here(self, instance: Instance, observation: Observation) -> bool:
        """A host whose address has changed may know its client only by its tasks."""
        placed_here = instance.client is not None and instance.client.id in observation.this_host.nomad_nodes
        return placed_here or (self._table is not None and instance.finding.allocation in self._table.tasks)

    async def _probe(self, targets: list[_Target]) -> dict[_Target, FoundOrUnknown[Network]]:
        hosts = {address.host for _, _, address, _ in targets}
        own, bridged, host = own_addresses(hosts), on_own_bridges(hosts), namespace_of()
        if not (isinstance(own, Found) and isinstance(bridged, Found)):
            return dict.fromkeys(targets, own if isinstance(own, Unknown) else NOT_READ)
        here = {address for _, _, address, _ in targets if address.host in own.value | bridged.value}
        dialled = await dial(here, _DIAL_TIMEOUT, unnoticed=True)
        silent = [target for target in targets if dialled.get(target[2]) is not Dial.ACCEPTED]
        if any(target[0] and not self._processes(target) for target in silent):
            table = await asyncio.to_thread(read_process_table)
            self._table = table.value if isinstance(table, Found) else None
        processes = {target: self._processes(target) for target in silent}
        firsts = set().union(*processes.values())
        spaces = (
            await asyncio.to_thread(lambda: {first: namespace_of(pid_of(first)) for first in firsts}) if firsts else {}
        )
        has_bridge = host is not None and any(name.startswith(("nomad", "cni", "veth")) for name in host.interfaces)
        rules = await read_nat_rules() if has_bridge else NOT_READ
        probed: dict[_Target, FoundOrUnknown[Network]] = {}
        for target in targets:
            address, seen = target[2], [spaces[process] for process in processes.get(target, ())]
            tasks = tuple(filter(None, seen)) if all(seen) else ()
            network = Network(dialled.get(address, Dial.UNTRIED), address.host in own.value, host, tasks, rules)
            probed[target] = Found(network)
        return probed

    def _processes(self, target: _Target) -> list[str]:
        """The first process of each task that still runs."""
        allocation, _, _, names = target
        tasks = self._table.tasks.get(allocation, {}) if self._table else {}
        firsts = (min(tasks[name], key=start_of) for name in names if name in tasks)
        return [process for process in firsts if not has_ended(process)]


def _target(instance: Instance, address: Address) -> _Target | None:
    if (allocation := instance.allocation) is None:
        return "", 0, address, ()
    running = [key for key, state in allocation.task_states.items() if state.state == "running"]
    names = tuple(name for name in tasks_behind(instance) if name in running)
    return (allocation.id, allocation.modify_index, address, names) if names and allocation.meant_to_run else None


def _suspect(instance: Instance, observation: Observation) -> bool:
    """Whether the pass or a check casts doubt on a port that has answered."""
    entry, ports = instance.finding.entry, instance.allocation.ports if instance.allocation else ()
    if entry and entry.host not in observation.host.reachable and any(port.host_ip == entry.host for port in ports):
        return True
    checks = instance.agent_checks.value if isinstance(instance.agent_checks, Found) else ()
    return any(check.status == "critical" and check.service_id and not check.is_maintenance for check in checks)


async def from_afar(instances: Sequence[Instance], nodes: dict[str, ConsulNode]) -> None:
    """For `explain`. Only a host's own address is tried: a container's would lead to one on this host."""
    wanted = [
        (instance, address)
        for instance in instances
        if (address := instance.address) and address.port and takes_requests_itself(instance)
        if (node := nodes.get(instance.finding.node)) and address.host == node.address and not is_loopback(node.address)
    ]
    dialled = await dial({address for _, address in wanted}, unnoticed=True)
    for instance, address in wanted:
        instance.network = Found(Network(dialled[address]))


class DnsProbes:
    def __init__(self, interval: float, audit: float) -> None:
        self._interval, self._audit = interval, audit
        self._answers: dict[str, tuple[float, FoundOrUnknown[bool]]] = {}
        self._failing_since: dict[str, float] = {}
        self._audited_at = -math.inf

    async def ask(self, instances: Sequence[Instance], agent: AgentSettings, here: FoundOrUnknown[str]) -> None:
        offered = [i for i in instances if (entry := i.finding.entry) and not entry.parent_service and is_offered(i)]
        server = _dns_address(agent) if isinstance(here, Found) else here
        if isinstance(server, Unknown):
            for instance in offered:
                instance.resolves = server
            return
        now, names = time.monotonic(), {instance.finding.service for instance in offered}
        answers = self._answers = {name: answer for name, answer in self._answers.items() if name in names}
        due = sorted(names - answers.keys())
        failing = {name: at for name, (at, read) in answers.items() if read == Found(False)}
        since = self._failing_since = {name: self._failing_since.get(name, at) for name, at in failing.items()}
        # Each is asked for until its failure has lasted. After that, a few speak for all.
        again = sorted((name for name, at in failing.items() if now - at >= 1), key=failing.__getitem__)
        due += [*again[:_NAMES_PER_AUDIT], *(name for name in again if failing[name] - since[name] < SETTLE_TIME)]
        due += [name for name, (at, read) in answers.items() if isinstance(read, Unknown) and now - at > self._interval]
        if now - self._audited_at >= self._audit:
            self._audited_at = now
            due += sorted(answers, key=lambda name: answers[name][0])[:_NAMES_PER_AUDIT]
        asked, outage = set[str](), None
        while due:
            if (name := due.pop()) in asked:
                continue
            asked.add(name)
            read = outage or await resolves(server, name, agent.dns_domain)
            if isinstance(read, Unknown) and read.fault is Fault.UNREACHABLE:
                outage = read
            if isinstance(read, Found) and name in answers and answers[name][1] == Found(not read.value):
                due += answers  # What has broken or mended this name may have done so to them all.
            answers[name] = now, read
        for instance in offered:
            instance.resolves = answers[instance.finding.service][1]


def _dns_address(agent: AgentSettings) -> Address | Unknown:
    bound = (parse_address(url.removeprefix("udp://")) for url in agent.dns_addresses if url.startswith("udp://"))
    address = next(filter(None, bound), None)
    if address is None:
        return _NO_DNS
    address = address._replace(host="127.0.0.1") if address.host in WILDCARDS else address
    own = own_addresses([address.host])
    return address if own == Found(frozenset([address.host])) else replace(_NO_DNS, cause="its DNS is not on this host")
