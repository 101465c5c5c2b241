"""When Nomad's own registry is judged again. It is polled, so that its cost does not grow with the rate of change."""

import math
import time

from reconciler.daemon.context import DaemonContext
from reconciler.daemon.follow.back_off import BackOff
from reconciler.host.waiting import woken
from reconciler.model.focus import Focus
from reconciler.model.registry import GRACE_KEY
from reconciler.model.report import Report


def registry_due_in(report: Report, interval: float) -> float:
    return min(interval, report.grace_ends.get(GRACE_KEY, math.inf))


class RegistryFollower:
    """Cluster scope without Consul: every pass is a whole one."""

    stream = None

    def __init__(self, context: DaemonContext) -> None:
        self._wake, self._interval = context.wake, context.settings.interval
        self._retry = BackOff(self._interval)
        self._due_at = -math.inf

    def probe_period(self) -> float:
        return self._interval

    async def next_focus(self) -> Focus | None:
        await woken(self._wake, max(0, self._due_at - time.monotonic()))
        return None

    def note(self, _focus: Focus | None, report: Report, /) -> None:
        longest = self._retry.reset() if report.complete else self._retry.next()
        self._due_at = time.monotonic() + registry_due_in(report, longest)
