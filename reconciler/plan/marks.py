"""How cluster scope learns whether a Consul agent holds an entry, although the agent's API may be out of reach.

A pass puts a mark in the Meta of the catalog's copy. An agent that holds the entry erases it at its next full sync.
One whose token for the entry is revoked cannot, so a mark that stays says nothing by itself. The agent must also have
written another of Nomad's entries since: Nomad's token then works, and Nomad takes off the agent what its client lacks.
So that there is something to write, the Nomad client's own entry is marked too, as a control.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil, log2
from typing import Any

from reconciler.model.address import Dial
from reconciler.model.duration import format_duration
from reconciler.model.entry import CLIENT_PREFIX, SIDECAR_SUFFIX, Entry, Mark, Owner
from reconciler.model.finding import Finding, Kind, Reason, Verdict
from reconciler.model.jobs.job import MAX_META_PAIRS
from reconciler.model.memory import timer_key
from reconciler.model.observation import SETTLE_TIME
from reconciler.plan.evidence import Evidence
from reconciler.plan.judge import Stay, unconfirmed
from reconciler.plan.result import Marking

_PAUSE = 120.0  # Before an entry that its agent has written is marked again.
_SYNC_RETRY = 30.0  # A sync writes one entry after another, and one that was cut short is tried again within this.
# All that a transaction keeps of a service on Consul 1.7. It would turn a proxy into a plain service.
_KEPT = {"ID", "Service", "Tags", "Address", "Port", "Meta", "Weights", "EnableTagOverride", "Namespace", "Partition"}
# Only the mesh routes by Locality, and it reads that of a proxy, which is never marked.
_DISPENSABLE = {"CreateIndex", "ModifyIndex", "Locality"}
_DERIVED_ADDRESSES = {"lan_ipv4", "wan_ipv4", "lan_ipv6", "wan_ipv6"}  # Consul falls back on the entry's own.
_CURE = "run node scope there, or clear it with `remove --force ID`"
MARK_STAYED = unconfirmed("and its Consul agent lacks it")  # Any other word says why the entry is held.
_ASKING = "`sync` or the daemon marks it, and removes it a few minutes later unless the agent erases the mark"
_TO_BE_MARKED = unconfirmed(f"but its Consul agent may still have it; {_ASKING}")._replace(wants_mark=True)


def agents_word(entry: Entry, evidence: Evidence) -> Stay:
    if evidence.node.dead_since is not None:
        return unconfirmed("but its Consul agent is down, and may still have it; it is judged when that agent is back")
    return _of_entry(entry, evidence) if entry.parent_service is None else _of_sidecar(entry, evidence)


def markings(nodes: Sequence[Evidence], findings: Sequence[Finding]) -> tuple[Marking, ...]:
    wanted = defaultdict[str, list[Entry]](list)
    for finding in findings:
        if finding.wants_mark and finding.entry:
            wanted[finding.node].append(finding.entry)
    return tuple(Marking(tuple(wanted[e.node.name]), _control(e)) for e in nodes if e.node.name in wanted)


def _control(evidence: Evidence) -> Entry | None:
    """One that is still marked is of no use: a sync that began before this mark may be erasing that one."""
    current = {client.http_addr for client in evidence.ready_clients.values()}
    own = (e for e in evidence.node.agent_entries if e.id.startswith(CLIENT_PREFIX) and str(e.address) in current)
    covered = (entry for entry in own if evidence.policy.covers(entry.node, entry.service))
    return next((entry for entry in covered if not entry.registration.mark and _can_be_marked(entry)), None)


def _of_entry(entry: Entry, evidence: Evidence) -> Stay:
    if not _can_be_marked(entry):
        return unconfirmed(f"but its Consul agent may still have it, and a mark to find out would damage it; {_CURE}")
    timers, mark = evidence.timers, entry.registration.mark
    first_seen = timers.began(_key("doubted", entry))
    # A mark that was answered before this doubt arose says nothing of now.
    if mark and (timers.was_running(_key("version", entry, mark.replaces)) or not _written_since(entry, evidence)):
        timers.began(_key("version", entry, mark.replaces))
        return _of_marked(entry, mark, evidence)
    version = _key("version", entry, entry.catalog_index)
    if timers.began(version) > first_seen and not mark and (left := timers.left(version, _PAUSE)):
        detail = f"but its Consul agent still has it; it is asked again in {_in(left)}"
        return Stay(Verdict.HOLD, Reason.STILL_SERVING, detail)
    return _TO_BE_MARKED


def _of_marked(entry: Entry, mark: Mark, evidence: Evidence) -> Stay:
    """What the agent was seen to do still counts after a later mark or a removal has taken its trace."""
    timers, waits = evidence.timers, []
    synced, written = _key("synced", entry, entry.catalog_index), _key("written", entry, entry.catalog_index)
    if timers.was_running(synced) or _control_shows_a_full_sync(entry, mark, evidence):
        waits.append(timers.left(synced, max(SETTLE_TIME, min(evidence.policy.grace, _SYNC_RETRY))))
    if timers.was_running(written) or _written_since(entry, evidence):
        waits.append(timers.left(written, _two_syncs(evidence)))
    if not waits and _control(evidence):
        # The mark went without a control. The pause is for one that Consul refuses every time.
        if left := timers.left(_key("version", entry, entry.catalog_index), _PAUSE):
            return unconfirmed(f"but its Consul agent may still have it; it is marked again in {_in(left)}")
        return _TO_BE_MARKED
    if not waits:
        waiting = "it is marked, and the agent has written none of Nomad's entries since"
        cure = f"if that lasts for over {_in(_two_syncs(evidence))}, {_CURE}"
        return unconfirmed(f"but its Consul agent may still have it: {waiting}; {cure}")
    if left := min(waits):
        return unconfirmed(f"and its Consul agent has not erased its mark; it goes in {_in(left)} if that stays so")
    return MARK_STAYED


def _of_sidecar(sidecar: Entry, evidence: Evidence) -> Stay:
    """An agent gets and drops a sidecar with its parent, so the parent's mark speaks for both."""
    parent_id = sidecar.id.removesuffix(SIDECAR_SUFFIX)
    if parent := next((entry for entry in evidence.node.entries if entry.id == parent_id), None):
        return _of_entry(parent, evidence)._replace(wants_mark=False)
    # An agent that has the parent puts it back. ACLs may hide it, but a proxy that runs always listens.
    if evidence.observation.host.dialled.get(sidecar.address) is not Dial.REFUSED:
        return unconfirmed(f"but the sidecar has no parent, and nothing shows that its port is closed; {_CURE}")
    if left := evidence.timers.left(_key("lone", sidecar, sidecar.catalog_index), _two_syncs(evidence)):
        return unconfirmed(f"and the sidecar has no parent; it goes in {_in(left)} unless its agent puts that back")
    return MARK_STAYED


def _written_since(marked: Entry, evidence: Evidence) -> list[Entry]:
    of_nomad = (entry for entry in evidence.node.entries if entry.owner in {Owner.ALLOCATION, Owner.NOMAD_AGENT})
    return [e for e in of_nomad if e.catalog_index > marked.catalog_index and not e.registration.mark]


def _control_shows_a_full_sync(marked: Entry, mark: Mark, evidence: Evidence) -> bool:
    """The agent also writes a single entry: when it is registered, and along with each change of one of its checks."""
    control = next((entry for entry in _written_since(marked, evidence) if entry.id == mark.control), None)
    checks = evidence.node.check_indexes
    if control is None or checks is None:
        return False
    return max(control.create_index, checks.get(control.id, 0)) < marked.catalog_index


def _can_be_marked(entry: Entry) -> bool:
    fields = entry.registration.whole
    own = {"Address": entry.registration.address, "Port": entry.registration.port}
    tagged = fields.pop("TaggedAddresses", None) or {}
    if any(name not in _DERIVED_ADDRESSES or address != own for name, address in tagged.items()):
        return False
    lost = [value for name, value in fields.items() if name not in _KEPT | _DISPENSABLE]
    return len(fields.get("Meta") or {}) < MAX_META_PAIRS and all(map(_is_empty, lost))


def _is_empty(value: Any) -> bool:
    return all(map(_is_empty, value.values())) if isinstance(value, dict) else not value


def _two_syncs(evidence: Evidence) -> float:
    """An agent syncs after a minute, plus up to another for 128 hosts and for each doubling of that."""
    observation = evidence.observation
    # With network segments, the gossip that was counted may be a smaller one than that host's.
    in_catalog = len(observation.nodes) + (len(observation.others.nodes) if observation.others else 0)
    doublings = ceil(log2(max(observation.hosts, in_catalog, 128) / 128))
    return 2 * 60.0 * (2 + doublings)


def _key(step: str, entry: Entry, index: int = 0) -> str:
    return timer_key(Kind.SERVICE, entry.node, f"mark-{step}", f"{entry.id}@{index}")


def _in(seconds: float) -> str:
    return format_duration(ceil(seconds))
