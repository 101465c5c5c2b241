"""Finds out why live services get no traffic, beside the loop of passes, which never waits for it."""

import asyncio
import logging
import time

from reconciler.daemon.context import DaemonContext
from reconciler.host.waiting import woken
from reconciler.model.finding import STILL_OFFERED
from reconciler.model.policy import Scope
from reconciler.model.report import Report
from reconciler.model.traffic import Diagnosis
from reconciler.sweep.traffic.diagnoser import CRASHED, Diagnoser

log = logging.getLogger(__name__)

_GAP = 0.5  # Between two looks, and at least four times what one took.
_MAX_LOGGED = 100


class TrafficWatch:
    def __init__(self, context: DaemonContext) -> None:
        self._context, self._wake = context, asyncio.Event()
        self._diagnoser = Diagnoser(context.settings, context.agents, context.database, daemon=True)
        self._waiting: list[Report] = []  # A look must not see the passes change under it.

    def note(self, report: Report) -> None:
        if report.observation is None or report.observation.others is None:
            self._waiting.clear()
        self._waiting.append(report)
        self._wake.set()

    async def keep_looking(self) -> None:
        context, status = self._context, self._context.status
        status.diagnosis, due_at, complete = Diagnosis(), float("inf"), False
        checks_changed = asyncio.Event()

        def on_change() -> None:
            checks_changed.set()
            self._wake.set()

        while True:
            await woken(self._wake, min(context.settings.interval, max(0, due_at - time.monotonic())))
            reports, self._waiting, started = self._waiting, [], time.monotonic()
            # In node scope, a change of a check wakes a pass.
            consul, follows = context.agents.consul, context.settings.scope is Scope.CLUSTER and not status.standby
            context.watches.follow(on_change, [consul.critical_checks_topic()] if consul and follows else [])
            if status.standby:
                status.diagnosis, due_at = Diagnosis(), float("inf")
                continue
            try:
                changed = [self._diagnoser.note(report) for report in reports]
                complete = reports[-1].complete if reports else complete
                reports.clear()  # A fleet's are large.
                if status.latest.has_observation and (any(changed) or checks_changed.is_set() or started >= due_at):
                    checks_changed.clear()
                    self._publish(await self._diagnoser.look(), complete)
                    due_at = time.monotonic() + self._diagnoser.look_again_in
            except Exception:  # A report must never end the removals.
                log.exception("the look at the services' traffic crashed")
                status.diagnosis, due_at = Diagnosis(warnings=(CRASHED,)), float("inf")
            await asyncio.sleep(max(_GAP, min(4 * (time.monotonic() - started), 2)))

    def _publish(self, diagnosis: Diagnosis, complete: bool) -> None:
        status = self._context.status
        if not complete:  # The pass has already said what cannot be read.
            diagnosis = Diagnosis(diagnosis.findings, diagnosis.without_traffic)
        before, status.diagnosis = status.diagnosis, diagnosis
        for warning in (warning for warning in diagnosis.warnings if warning not in before.warnings):
            log.info("traffic not checked", extra={"cause": warning})
        known = {(key, finding.reason) for key, finding in before.findings.items()}
        new = [finding for key, finding in diagnosis.findings.items() if (key, finding.reason) not in known]
        for finding in new[:_MAX_LOGGED]:
            fields = {name: value for name, value in finding.as_json().items() if value}
            log.info(
                "service may get no traffic" if finding.reason in STILL_OFFERED else "service gets no traffic",
                extra=fields,
            )
        if len(new) > _MAX_LOGGED:
            log.info("more findings changed", extra={"count": len(new) - _MAX_LOGGED})
