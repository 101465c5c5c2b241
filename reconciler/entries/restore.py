"""Puts a removed service back from the journal: through the agent if the agent had it, and else into the catalog."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from reconciler.clients import consul_agent
from reconciler.clients.agents import Agents
from reconciler.clients.consul import Consul, rule
from reconciler.entries import restore_requests as requests
from reconciler.entries.lookup import ambiguous, own_node
from reconciler.model.allocation import AllocationState, state_of
from reconciler.model.entry import SIDECAR_SUFFIX, ConsulService, Entry, Layer, Owner
from reconciler.model.errors import ConfigError, ReconcilerError
from reconciler.model.finding import WORDS, Finding, Kind, Outcome, Reason, Verdict
from reconciler.model.policy import Policy
from reconciler.model.read import Absent, Fault, Found, Unknown, require
from reconciler.state.journal import Journal, Record

_REDACTED = "[redacted]"
_SAME_REMOVAL = 60.0  # Seconds. A sidecar that went longer before its parent was not removed with it.
_SYNC_TRIES, _SYNC_POLL = 25, 0.2


@dataclass(frozen=True, slots=True)
class Restoration:
    record: Record
    entry: Entry
    warnings: tuple[str, ...] = ()  # What holds once it is registered.

    @property
    def through_agent(self) -> bool:
        return Layer.AGENT in self.entry.layers

    @property
    def request(self) -> requests.Request:
        return (requests.agent_request if self.through_agent else requests.catalog_request)(self.record)

    @property
    def finding(self) -> Finding:
        detail = f"restored by an operator (it was removed as {self.record.reason})"
        return Finding.on(self.entry, Verdict.REGISTER, Reason.OPERATOR, detail)


def find_records(journal: Journal, text: str, node: str | None, *, exact: bool) -> list[Record]:
    """Returns the last removal of the entry, and then that of a sidecar which went with it."""
    last: dict[tuple[str, str], Record] = {}
    records = require(journal.records(id_part=text.encode(errors="replace").decode()))
    for record in sorted(records, key=lambda record: record.kind != Kind.SERVICE):  # A check may have a service's ID.
        if record.is_removal and node in {None, record.node}:
            last.setdefault((record.id, record.node), record)
    matches = [key for key in last if key[0] == text]
    matches = matches or [(key, at) for key, at in last if not _has_parent(key, at, last)]
    if not matches:
        where = f" on {node!r}" if node else ""
        fix = "`history` lists them; each host and each replica has a journal of its own"
        raise ReconcilerError(f"the journal has no removal{where} with {text!r} in its ID; {fix}")
    if len(matches) > 1:
        raise ambiguous(text, set(matches))
    record = last[matches[0]]
    if exact and record.id != text:
        raise ConfigError(f"no removal has the ID {text!r}, and a part of one is not enough here; is it {record.id!r}?")
    if record.kind != Kind.SERVICE:
        raise ReconcilerError(f"{record.id!r} cannot be restored: {WORDS[Kind(record.kind)].cannot_return}")
    sidecar = last.get((record.id + SIDECAR_SUFFIX, record.node))
    if sidecar and sidecar.registration.get("Kind") == "connect-proxy" and sidecar.time > record.time - _SAME_REMOVAL:
        return [record, sidecar]
    return [record]


def _has_parent(entry_id: str, node: str, records: dict[tuple[str, str], Record]) -> bool:
    return entry_id.endswith(SIDECAR_SUFFIX) and (entry_id.removesuffix(SIDECAR_SUFFIX), node) in records


async def prepare(agents: Agents, records: Sequence[Record], policy: Policy) -> list[Restoration]:
    """Returns what would be registered. Raises unless Consul shows that nothing is in the way."""
    here, first = await own_node(agents), records[0]
    consul = agents.consul
    assert consul is not None
    alive = require(await consul.serf_health(first.node)) == "passing"
    of_first = await _who_removes_it_again(agents, _restoration(first, here, ""), policy, alive=alive)

    # Read last: neither the agent nor /v1/catalog/register has compare-and-set.
    # Both refuse to replace a service that ACLs hide from the token.
    taken = await _check_ids(consul, first.node, local=first.node == here)
    if isinstance(listed := await consul.catalog_node(first.node), Absent):
        fix = (
            f"start its agent or register it first; if it is there, the token needs {rule('node', first.node, 'read')}"
        )
        raise ReconcilerError(f"Consul's catalog has no node {first.node!r}, and `restore` never creates one; {fix}")
    catalog, restorations = require(listed), list[Restoration]()
    for record in records:
        if record.id in catalog.services or (record.node == here and await _agent_has(consul, record.id)):
            if record is first:
                raise ReconcilerError(f"{record.id!r} is registered on {record.node}, and `restore` never overwrites")
            of_first.insert(0, f"the sidecar {record.id} is registered already, and is left as it is")
            continue
        restoration = _restoration(record, here, catalog.node.address)
        if clash := taken.intersection(check["CheckID"] for check in restoration.request["Checks"]):
            raise ReconcilerError(f"another check on {record.node} now has the ID {min(clash)!r}; remove it first")
        restorations.append(restoration)
    return [replace(r, warnings=(*_what_differs(r), *(of_first if r.record is first else ()))) for r in restorations]


def _restoration(record: Record, here: str, node_address: str) -> Restoration:
    held = Layer.AGENT in record.layers if record.layers else record.node == here  # Only its own agent was in reach.
    try:
        service = ConsulService.of(msgspec.Raw(json.dumps(record.registration).encode()))
    except ValueError:
        raise ReconcilerError(f"the journal has no registration for {record.id!r}; register it by hand") from None
    entry = Entry.of(record.node, node_address, service, tuple(Layer) if held else (Layer.CATALOG,))
    if held and record.node != here:
        cause = f"the agent on {record.node} held {record.id!r}, and this is the agent on {here}"
        raise ReconcilerError(f"{cause}; set CONSUL_HTTP_ADDR to that agent")
    if held and entry.owner is Owner.NOMAD_AGENT:  # Nomad would never replace the checks that stand in for its own.
        raise ReconcilerError(f"{record.id!r} is a Nomad agent's own entry; that agent registers it whenever it runs")
    return Restoration(record, entry)


async def _agent_has(consul: Consul, entry_id: str) -> bool:
    read = await consul.agent_service(entry_id)
    return not isinstance(read, Absent) and bool(require(read))


async def _check_ids(consul: Consul, node: str, *, local: bool) -> set[str]:
    in_catalog = {check.check_id for check in require(await consul.node_checks(node))}
    return in_catalog.union(require(await consul.agent_checks()) if local else ())


def _what_differs(restoration: Restoration) -> list[str]:
    record, checks = restoration.record, restoration.request["Checks"]
    warnings = []
    if _REDACTED in json.dumps([record.registration, record.checks]):
        warnings.append(f"{record.id} held a token, which returns as {_REDACTED}")
    if any(map(requests.is_maintenance, checks)):
        warnings.append(f"{record.id} was in maintenance mode, and returns in it")
    names = ", ".join(check["CheckID"] for check in checks)
    if checks and not record.checks:
        how = "PUT /v1/agent/check/deregister/ID" if restoration.through_agent else "PUT /v1/catalog/deregister"
        cause = f"the journal does not say whether {record.id} had checks, so it gets the critical check {names}"
        warnings.append(f"{cause} and takes no traffic; register its real checks, if any, and delete that one ({how})")
    elif checks and not restoration.through_agent:
        fix = "until whatever runs them reports them, or you set them with PUT /v1/catalog/register"
        warnings.append(f"{record.id} takes no traffic: its checks ({names}) return critical, and stay so {fix}")
        if omitted := ", ".join(check["CheckID"] for check in record.checks or () if check.get("Omitted")):
            warnings.append(f"headers, bodies and a URL's password and query were not kept; add them to {omitted}")
    else:
        if names := ", ".join(check["CheckID"] for check in checks if requests.is_placeholder(check)):
            cause = f"Consul did not reveal what its checks tested, so these stay critical: {names}"
            fix = "register the real ones under the same IDs, or let the service register itself again"
            fix = fix if restoration.entry.owner is Owner.OTHER else "its owner replaces them while its task runs"
            warnings.append(f"{record.id} takes no traffic: {cause}; {fix}")
        if names := ", ".join(check["CheckID"] for check in checks if check.get("TTL") == requests.HEARTBEAT_TTL):
            cause = f"Consul did not reveal the TTL of {names}, so it is now {requests.HEARTBEAT_TTL}"
            warnings.append(f"{record.id} takes no traffic until its next heartbeat; {cause}")
    return warnings


async def _who_removes_it_again(agents: Agents, restoration: Restoration, policy: Policy, *, alive: bool) -> list[str]:
    entry, warnings = restoration.entry, []
    if alive and not restoration.through_agent:
        warnings.append(f"the Consul agent on {entry.node} will remove it again at its next sync, unless it holds it")
    swept = policy.covers_entry(entry)
    removers = ["the daemon or `sync`"] if swept else []
    if restoration.through_agent:
        removers.append("the host's Nomad client")
    if entry.allocation and removers:
        read = await agents.nomad.allocation(entry.allocation) if agents.nomad else None
        state = state_of(read, {}) if read else AllocationState.UNKNOWN
        who = f"{' or '.join(removers)} will remove it again"
        if state is AllocationState.UNKNOWN:
            warnings.append(f"Nomad did not say whether its allocation runs; if it does not, {who}")
        elif state is not AllocationState.LIVE:
            warnings.append(f"Nomad does not run its allocation, so {who}")
        elif restoration.record.reason == Reason.SERVICE_UNDECLARED:
            warnings.append(f"its job no longer declared it, so {who}")
    elif swept and entry.owner is Owner.DECLARED:
        warnings.append("the daemon will remove it again, unless a job file declares it and its task runs")
    elif swept and entry.owner is Owner.NOMAD_AGENT:
        warnings.append("the daemon will remove it again if its host is dead, or its Nomad agent has a newer entry")
    return warnings


async def restore(
    consul: Consul, journal: Journal, restorations: Sequence[Restoration]
) -> tuple[list[Finding], list[str]]:
    """Returns the findings with their outcomes, and the warnings of those that Consul may have registered.

    An entry counts as restored once the catalog has it.
    """
    steps = [([restoration], restoration.request) for restoration in restorations]
    both_held = len(restorations) > 1 and all(restoration.through_agent for restoration in restorations)
    if both_held and (nested := requests.with_sidecar(*(request for _, request in steps))):
        steps = [(list(restorations), nested)]
    results: list[Finding] = []
    warnings: list[str] = []
    failure: Unknown | None = None
    for some, request in steps:
        if failure is None:  # A sidecar does not return without its parent.
            entries = [restoration.entry for restoration in some]
            failure = await _register(consul, entries, request)
            if failure is None or failure.fault is Fault.UNREACHABLE:  # Only the answer may be lost.
                warnings += (warning for restoration in some for warning in restoration.warnings)
            failure = failure or await _verify(consul, entries)
        ending = (Outcome.FAILED, str(failure)) if failure else (Outcome.REGISTERED, "")
        results += [restoration.finding.ended(*ending) for restoration in some]
    if restored := [finding for finding in results if finding.outcome is Outcome.REGISTERED]:
        journal.begin(restored)
    return results, warnings


async def _register(consul: Consul, entries: Sequence[Entry], request: requests.Request) -> Unknown | None:
    names = sorted({name for entry in entries for name in (entry.service, entry.parent_service) if name})
    layer = Layer.AGENT if Layer.AGENT in entries[0].layers else Layer.CATALOG
    return await consul_agent.register(consul, layer, request, names)


async def _verify(consul: Consul, entries: Sequence[Entry]) -> Unknown | None:
    for _ in range(_SYNC_TRIES):
        if isinstance(read := await consul.catalog_node(entries[0].node), Unknown):
            return Unknown(read.fault, f"it was sent, but could not be verified: {read.cause}", read.fix)
        if isinstance(read, Found) and all(entry.id in read.value.services for entry in entries):
            return None
        await asyncio.sleep(_SYNC_POLL)
    return Unknown(Fault.BAD_ANSWER, "Consul accepted it, but the catalog does not have it", "see the agent's log")
