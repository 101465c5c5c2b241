"""The result of one of `doctor`'s checks."""

from dataclasses import dataclass
from enum import StrEnum

from reconciler.model.read import Unknown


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
