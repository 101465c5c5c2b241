"""Counts and lists in messages."""

from collections.abc import Iterable

_MAX_NAMES = 5


def plural(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def few_of(names: Iterable[str]) -> str:
    """Joins the first few names, so that a message stays on one line."""
    ordered = sorted(set(names))
    rest = f" and {len(ordered) - _MAX_NAMES} more" if len(ordered) > _MAX_NAMES else ""
    return ", ".join(ordered[:_MAX_NAMES]) + rest
