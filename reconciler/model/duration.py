"""Go's durations, as Nomad and Consul write them."""

import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_PART = re.compile(rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})")
_MAX_SECONDS = 2**63 / 1e9  # Go's own limit, about 292 years.
NANOSECONDS = 1_000_000_000


def parse_duration(text: str) -> float:
    """Returns seconds. Raises a ValueError that names the fix."""
    if text == "0":
        return 0.0
    parts = _PART.findall(text) if len(text) <= 64 else []
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if not parts or "".join(map("".join, parts)) != text or seconds > _MAX_SECONDS:
        raise ValueError(f"{text[:64]!r} is not a duration; write a number with a unit, as in 200ms, 1m30s or 24h")
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{round(seconds * 1000)}ms" if seconds > 0 else "0s"
    minutes, rest = divmod(round(seconds, 1), 60)
    hours, minutes = divmod(minutes, 60)
    return "".join(f"{round(n, 1):g}{unit}" for n, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if n)
