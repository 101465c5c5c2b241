"""Times how long checks have failed. As in Nomad, a restart is due after `limit - 1` intervals of failure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from reconciler.model.duration import NANOSECONDS
from reconciler.model.jobs.declared_job import DeclaredCheck


@dataclass(slots=True)
class _Timer:
    counts_from: float
    since: float | None = None


class FailureTimers:
    def __init__(self) -> None:
        self._timers: dict[str, _Timer] = {}

    def restarted(self, check: DeclaredCheck, now: float) -> None:
        """Starts a new grace period. Until the check runs again, its status is the one from before the restart."""
        grace = check.check.check_restart.grace if check.check.check_restart else 0
        self._timers[check.id] = _Timer(now + max(grace, check.check.interval + check.check.timeout) / NANOSECONDS)

    def over_limit(
        self, checks: Iterable[DeclaredCheck], statuses: Mapping[str, str], now: float
    ) -> list[DeclaredCheck]:
        """A status is empty until there is a result. A check missing from `statuses` gets a new grace on its return."""
        before, self._timers, over = self._timers, {}, []
        for check in checks:
            rule = check.check.check_restart
            if rule is None or check.id not in statuses:
                continue
            timer = self._timers[check.id] = before.get(check.id) or _Timer(now + rule.grace / NANOSECONDS)
            bad = statuses[check.id] == "critical" or (statuses[check.id] == "warning" and not rule.ignore_warnings)
            if not bad or now < timer.counts_from:
                timer.since = None
                continue
            timer.since = now if timer.since is None else timer.since
            if now - timer.since >= (rule.limit - 1) * check.check.interval / NANOSECONDS:
                over.append(check)
        return over
