"""Cron expressions, read as cron reads them. APScheduler counts weekdays from Monday and wants both days to match."""

import re
from datetime import UTC, datetime

from apscheduler.triggers.combining import OrTrigger
from apscheduler.triggers.cron import CronTrigger

_NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_DAY = rf"[0-7]|{'|'.join(_DAYS)}"
_HINT = 'write minute, hour, day, month and weekday, as in "*/10 2-4 * * mon-fri"; seconds may come first'


class Schedule:
    """A cron schedule in the host's time zone. A bad expression raises ValueError."""

    def __init__(self, expression: str) -> None:
        text = expression.strip().lower()
        fields = _NAMED.get(text, text).split()
        if len(fields) not in {5, 6}:
            raise ValueError(f"{expression!r} is not a cron expression; {_HINT}")
        second, minute, hour, day, month, weekday = ["0", *fields][-6:]
        try:
            days = {"day": day, "day_of_week": _weekdays(weekday)}
            either = not (day.startswith("*") or weekday.startswith("*"))
            self._trigger = OrTrigger(
                [
                    CronTrigger(second=second, minute=minute, hour=hour, month=month, **({"day": "*"} | chosen))
                    for chosen in ([{name: value} for name, value in days.items()] if either else [days])
                ]
            )
        except ValueError as error:
            raise ValueError(f"{expression!r} is not a cron expression ({error}); {_HINT}") from None
        except LookupError:
            raise ValueError("the host's time zone is not known; set TZ to a name such as UTC") from None
        if self._trigger.get_next_fire_time(None, datetime.now(UTC)) is None:
            raise ValueError(f"{expression!r} names a day that never comes; check its day and month")

    def next_after(self, now: float) -> float:
        """Returns the first scheduled time after `now`. Both are Unix times."""
        due: datetime = self._trigger.get_next_fire_time(None, datetime.fromtimestamp(int(now) + 1, UTC))
        return due.timestamp()


def _weekdays(field: str) -> str:
    chosen: set[int] = set()
    for part in field.split(","):
        match = re.fullmatch(rf"(?:\*|({_DAY})(?:-({_DAY}))?)(?:/([1-7]))?", part)
        if not match:
            raise ValueError(f"{part!r} is not a weekday")
        first = _number(match[1] or "0")
        last = _number(match[2]) if match[2] else first if match[1] and not match[3] else 7
        if last < first:  # As in fri-mon.
            last += 7
        chosen.update(range(first, last + 1, int(match[3] or 1)))
    return ",".join(sorted({_DAYS[number % 7] for number in chosen}))


def _number(day: str) -> int:
    return int(day) if day.isdigit() else _DAYS.index(day)
