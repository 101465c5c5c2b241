"""`python -m benchmarks [NAME...]` runs those benchmarks, or all, and prints one table. Exits 1 on a missed target."""

import importlib
import sys
import time

from benchmarks.table import table

NAMES = (
    "deaths",
    "latency",
    "idle",
    "crowded",
    "server_load",
    "node_changes",
    "fleet",
    "recovery",
    "shutdown",
    "boot",
    "readiness",
    "script_checks",
    "templates",
    "apply",
    "status_page",
    "package",
)


def main() -> None:
    names = sys.argv[1:] or NAMES
    if unknown := set(names) - set(NAMES):
        sys.exit(f"no such benchmark: {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    rows = []
    try:
        for name in names:
            print(f"running {name}", file=sys.stderr)
            started = time.monotonic()
            rows += importlib.import_module(f"benchmarks.{name}").run()
            print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    finally:
        print(table(rows))  # Also what was measured before a benchmark failed.
    sys.exit(0 if all(row.met for row in rows) else 1)


main()
