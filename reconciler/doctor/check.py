"""One line of the diagnosis."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from reconciler.model.read import Unknown

_NAMED = 5


class Status(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"  # It could not be checked, or does not apply here.
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: Status
    detail: str
    fix: str = ""


def ok(name: str, detail: str) -> Check:
    return Check(name, Status.OK, detail)


def skipped(name: str, why: str) -> Check:
    return Check(name, Status.SKIPPED, why)


def warning(name: str, detail: str, fix: str) -> Check:
    return Check(name, Status.WARNING, detail, fix)


def fault(name: str, detail: str, fix: str) -> Check:
    return Check(name, Status.FAULT, detail, fix)


def failed(name: str, read: Unknown) -> Check:
    return fault(name, read.cause, read.fix)


def add(rules: str) -> str:
    return f"add to its policy: {rules}"


def some(names: Iterable[str]) -> str:
    """The first few, so that a check stays one line."""
    ordered = sorted(set(names))
    rest = f" and {len(ordered) - _NAMED} more" if len(ordered) > _NAMED else ""
    return ", ".join(ordered[:_NAMED]) + rest
