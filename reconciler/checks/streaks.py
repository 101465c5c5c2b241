"""When `check_restart` calls for a restart. As in Nomad it goes by time: `limit - 1` intervals of unbroken failure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from reconciler.core.declared_job import DeclaredCheck
from reconciler.core.duration import NANOSECONDS


@dataclass(slots=True)
class _Streak:
    counts_from: float
    since: float | None = None


class Streaks:
    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = {}

    def restarted(self, check: DeclaredCheck, now: float) -> None:
        """Its status is still that from before the restart, until it has run again."""
        grace = check.check.check_restart.grace if check.check.check_restart else 0
        self._streaks[check.id] = _Streak(now + max(grace, check.check.interval + check.check.timeout) / NANOSECONDS)

    def over_limit(
        self, checks: Iterable[DeclaredCheck], statuses: Mapping[str, str], now: float
    ) -> list[DeclaredCheck]:
        """A status is empty until there is a result. A check that `statuses` lacks has its grace anew on its return."""
        before, self._streaks, over = self._streaks, {}, []
        for check in checks:
            rule = check.check.check_restart
            if rule is None or check.id not in statuses:
                continue
            streak = self._streaks[check.id] = before.get(check.id) or _Streak(now + rule.grace / NANOSECONDS)
            bad = statuses[check.id] == "critical" or (statuses[check.id] == "warning" and not rule.ignore_warnings)
            if not bad or now < streak.counts_from:
                streak.since = None
                continue
            streak.since = now if streak.since is None else streak.since
            if now - streak.since >= (rule.limit - 1) * check.check.interval / NANOSECONDS:
                over.append(check)
        return over
