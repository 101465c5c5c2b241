"""The result of one of `doctor`'s checks."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from reconciler.model.read import Unknown

_MAX_NAMES = 5


class Severity(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"  # It could not be checked, or does not apply here.
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True, slots=True)
class CheckResult:
    name: str
    status: Severity
    detail: str
    fix: str = ""


def ok(name: str, detail: str) -> CheckResult:
    return CheckResult(name, Severity.OK, detail)


def skipped(name: str, why: str) -> CheckResult:
    return CheckResult(name, Severity.SKIPPED, why)


def warning(name: str, detail: str, fix: str) -> CheckResult:
    return CheckResult(name, Severity.WARNING, detail, fix)


def fault(name: str, detail: str, fix: str) -> CheckResult:
    return CheckResult(name, Severity.FAULT, detail, fix)


def failed(name: str, read: Unknown) -> CheckResult:
    return fault(name, read.cause, read.fix)


def add_rules(rules: str) -> str:
    return f"add to its policy: {rules}"


def few_of(names: Iterable[str]) -> str:
    """Joins the first few names, so that a check stays on one line."""
    ordered = sorted(set(names))
    rest = f" and {len(ordered) - _MAX_NAMES} more" if len(ordered) > _MAX_NAMES else ""
    return ", ".join(ordered[:_MAX_NAMES]) + rest
