"""One measurement beside its baseline, and the table of them."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    what: str
    unit: str
    ours: float
    baseline: float | None  # From the same run.
    baseline_is: str
    target: str
    met: bool


def table(rows: Iterable[Row]) -> str:
    lines = ["| Measured | Reconciler | Baseline | Ratio | Target | Met |", "|---|---|---|---|---|---|"]
    for row in rows:
        baseline = "" if row.baseline is None else f"{_number(row.baseline)} {row.unit} ({row.baseline_is})"
        ratio = _number(row.ours / row.baseline) if row.baseline else ""
        met = "yes" if row.met else "NO"
        lines.append(f"| {row.what} | {_number(row.ours)} {row.unit} | {baseline} | {ratio} | {row.target} | {met} |")
    return "\n".join(lines)


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
