"""Once after a boot, logs what was removed around it, which of that is back, and which is not."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.daemon.context import DaemonContext
from reconciler.host.boot import boot_id
from reconciler.model.back_off import BackOff
from reconciler.model.finding import Kind, Outcome, Reason, Verdict
from reconciler.model.read import Found, Unknown
from reconciler.model.report import Report
from reconciler.state.documents import Document
from reconciler.state.journal import Journal, Record

log = logging.getLogger(__name__)

_MOST_INTERVALS, _LONGEST_WAIT = 10, 300.0
_ONE_SHUTDOWN = 600.0  # Removals this much older than the hook's last are of an earlier run.
_MOST_REPLACEMENTS = 10
_MOST_NAMES = 20


@dataclass(frozen=True, slots=True)
class _LastBoot:
    id: str
    summed_up_at: float


async def serve(context: DaemonContext) -> None:
    document, boot = Document(context.database, "boot", _LastBoot), boot_id()
    last = document.load()
    if last and last.id == boot:
        return
    if last:  # Otherwise this is a first install, which need not follow a boot.
        await _sum_up(context, last)
    pause = BackOff(0.1, 10.0)
    while not (last or context.status.latest.has_observation):  # One that never saw an agent leaves no state behind.
        await asyncio.sleep(pause.next())
    document.save(_LastBoot(boot, time.time()))


async def _sum_up(context: DaemonContext, last: _LastBoot) -> None:
    began, pause = time.time(), BackOff(0.5, 10.0)
    ends = time.monotonic() + min(_MOST_INTERVALS * context.settings.interval, _LONGEST_WAIT)
    while True:
        await asyncio.sleep(min(pause.next(), ends - time.monotonic()))
        report, late = context.status.report, time.monotonic() >= ends
        if not (late or _is_settled(context, report)):
            pause.reset()
            continue
        if isinstance(records := Journal(context.database).records(since=last.summed_up_at), Unknown):
            log.warning("cannot say what was removed around the boot", extra={"cause": str(records)})
            return
        removed = _around_the_boot(records.value, began)
        absent = _not_here(removed, report)
        moved = await _moved(context.agents.nomad, absent, report)
        missing = Counter(record.service for record in absent if record.allocation not in moved)
        if late or not missing:
            break
        context.wake.set()  # No watch tells when a check begins to pass.
    fields: dict[str, object] = {
        "removed": len(removed),
        "back": len(removed) - len(absent),
        "moved": len(absent) - missing.total(),
        "not_back": missing.total(),
    }
    if removed:
        fields["removed_services"] = _names(Counter(record.service for record in removed))
    if missing:
        fields["not_back_services"] = _names(missing)
    log.log(logging.WARNING if missing else logging.INFO, "after the boot", extra=fields)


def _is_settled(context: DaemonContext, report: Report | None) -> bool:
    """Whether Nomad's client is back, and no entry is waiting to be removed."""
    if not (report and report.complete and report.observation):
        return False
    if report.held or any(finding.stale for finding in report.entries):
        return False
    clients = report.observation.nomad.known_nodes.values()
    return context.agents.nomad is None or any(client.status == "ready" for client in clients)


def _around_the_boot(records: Sequence[Record], began: float) -> list[Record]:
    """What the hooks and this daemon removed, each entry once. `records` are newest first."""
    removals = [r for r in records if r.kind == Kind.SERVICE and r.is_removal and r.outcome in {Outcome.REMOVED, None}]
    stopped_at = next((record.time for record in removals if record.reason == Reason.HOST_STOPPING), began)

    def counts(record: Record) -> bool:
        if record.reason == Reason.HOST_STOPPING:
            return record.time > stopped_at - _ONE_SHUTDOWN
        return record.reason == Reason.HOST_REBOOTED or record.time >= min(stopped_at, began)

    return list({record.id: record for record in removals if counts(record)}.values())


def _not_here(removed: Sequence[Record], report: Report | None) -> list[Record]:
    """An entry is back if it takes traffic again, or else one of its service does under a new ID."""
    kept = [f for f in report.entries if f.verdict is Verdict.KEEP and report.passing(f)] if report else []
    same = {finding.id for finding in kept} & {record.id for record in removed}
    spare = Counter(finding.service for finding in kept if finding.id not in same)
    absent = []
    for record in (record for record in removed if record.id not in same):
        spare[record.service] -= 1
        if spare[record.service] < 0:
            absent.append(record)
    return absent


async def _moved(nomad: Nomad | None, absent: Sequence[Record], report: Report | None) -> set[str]:
    """The allocations whose replacements run on other nodes."""
    if not (nomad and report and report.observation and report.complete):
        return set()
    here = report.observation.nomad.known_nodes

    async def runs_elsewhere(key: str) -> bool:
        for _ in range(_MOST_REPLACEMENTS):
            if not isinstance(read := await nomad.allocation(key), Found):
                break
            if not (key := read.value.next_allocation):
                return read.value.client_status == "running" and read.value.node_id not in here
        return False

    answers = await for_each({record.allocation for record in absent if record.allocation}, runs_elsewhere)
    return {key for key, answer in answers.items() if answer is True}


def _names(services: Counter[str]) -> str:
    names = [name if count == 1 else f"{name} ({count})" for name, count in sorted(services.items())]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
