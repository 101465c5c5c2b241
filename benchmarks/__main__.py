"""`python -m benchmarks [NAME...]` runs those benchmarks, or all, and prints one table. Exits 1 on a missed target."""

import importlib
import sys

from benchmarks.table import table

NAMES = ("latency", "idle", "shutdown", "fleet", "script_checks", "templates", "status_page", "package")


def main() -> None:
    names = sys.argv[1:] or NAMES
    if unknown := set(names) - set(NAMES):
        sys.exit(f"no such benchmark: {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    rows = []
    for name in names:
        print(f"running {name}", file=sys.stderr)
        rows += importlib.import_module(f"benchmarks.{name}").run()
    print(table(rows))
    sys.exit(0 if all(row.met for row in rows) else 1)


main()
