"""The rules about the source's text that ruff, mypy and the import rules cannot state. `make lint` runs this."""

import re
import sys
from pathlib import Path

from reconciler.sandbox.binaries import CONSUL_VERSION

_ROOT = Path(__file__).parents[2]
_PINNED_CONSUL = r"(?<![\d.])" + r"(\.|, ?)".join(CONSUL_VERSION.split(".")) + r"(?!\d)"


def _forbid(pattern, folder, advice, *, allowed_in=()):
    for path in sorted((_ROOT / folder).rglob("*.py")):
        if str(path.relative_to(_ROOT / folder)) in allowed_in:
            continue
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if re.search(pattern, line):
                yield f"{path.relative_to(_ROOT)}:{number}: {advice}"


def main():
    problems = [
        *_forbid(
            r"\bRemoval\(",
            "reconciler",
            "only a Plan and the `remove` command may make a Removal",
            allowed_in=("plan/result.py", "entries/remove.py"),
        ),
        *_forbid(
            _PINNED_CONSUL,
            "tests",
            "names the pinned Consul; use box.consul.release, or compare box.consul.version",
        ),
    ]
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
