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
    target: str = ""  # Without one, the row only informs.
    met: bool = True


def table(rows: Iterable[Row]) -> str:
    lines = ["| Measured | Reconciler | Baseline | Ratio | Target | Met |", "|---|---|---|---|---|---|"]
    for row in rows:
        baseline = "" if row.baseline is None else f"{_amount(row.baseline, row.unit)} ({row.baseline_is})"
        ratio = _amount(row.ours / row.baseline) if row.baseline else ""
        met = ("yes" if row.met else "NO") if row.target else ""
        lines.append(f"| {row.what} | {_amount(row.ours, row.unit)} | {baseline} | {ratio} | {row.target} | {met} |")
    return "\n".join(lines)


def _amount(value: float, unit: str = "") -> str:
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {unit}".strip()
