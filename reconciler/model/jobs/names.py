"""Names the files, keys and variables that hold a Nomad job's templates.

Two templates that shared a key would be given each other's text, so a name never depends on the order of a job's
blocks, and one that had to be changed ends in a digest of what it stands for.
"""

import hashlib
import re
from collections.abc import Iterable

_LONGEST = 38  # "templates" and three of these fit the 128 characters of a variable's path.


def plain(*parts: str) -> str:
    """One name for these, such as a job and its namespace, that is fit for a path and for a label."""
    return _fit("-".join(parts), parts if len(parts) > 1 else ())


def file_name(destination: str, of_its_task: Iterable[str]) -> str:
    def base(path: str) -> str:
        return _fit(path.rpartition("/")[2].lstrip("."), also=".")

    alike = [other for other in of_its_task if for_variable(base(other)) == for_variable(base(destination))]
    return _fit(base(destination), (destination,) if len(alike) > 1 else (), also=".")


def for_variable(path: str) -> str:
    return path.replace(".", "_")


def _fit(name: str, stands_for: tuple[str, ...] = (), also: str = "") -> str:
    safe = re.sub(f"[^A-Za-z0-9_{also}-]", "_", name)
    if safe == name and 0 < len(name) <= _LONGEST and not stands_for:
        return name
    digest = hashlib.sha256("\0".join(stands_for or (name,)).encode()).hexdigest()[:6]
    return f"{safe[: _LONGEST - 7]}-{digest}"
