"""Refuses a job whose variables would take too much memory, before any is filled in.

Each task has its own copy of the ports and `meta`, and `${name}` copies a value, so a small file can need gigabytes.
"""

import re
from collections.abc import Iterator

from reconciler.jobs.files.parse.blocks import Block
from reconciler.jobs.files.parse.errors import JobFileError
from reconciler.model.jobs.environment import references

_MAX_BYTES = 32 * 2**20
_PER_VARIABLE = 256  # What Python needs to hold one.
_COPIES = {"port": 7, "upstreams": 6}  # How many variables each gives.
_NAMES = ("id", "name", "namespace", "region", "destination_name")


def size_error(job: Block, groups: list[Block]) -> JobFileError | None:
    blocks = list(job.walk())
    # IDs and Nomad's own variables are made of names.
    longest_name = max(len(name) for block in blocks for name in _names(block))
    sizes: dict[str, int] = {}

    def filled(value: object) -> int:
        return sum(
            len(text) + sum(sizes.get(_folded(name), 0) + longest_name for name in references(text))
            for text in _texts(value)
        )

    for kind, prefix in (("meta", "NOMAD_META_"), ("env", "")):  # `env` can refer to `meta`.
        owners = (block for block in blocks if block.kind in {"job", "group", "task"})
        found = [(filled(text), prefix + key) for block in owners for key, text in block.values.get(kind, {}).items()]
        sizes |= {_folded(name): size for size, name in sorted(found)}

    def of_meta(block: Block) -> int:
        meta = block.values.get("meta", {})
        return 2 * (filled(meta) + _PER_VARIABLE * len(meta))  # Each key is also given in capitals.

    total, of_job = sum(filled(block.values) + longest_name for block in blocks), of_meta(job)
    for group in groups:
        ports = sum(_COPIES.get(block.kind, 0) for block in group.walk()) * (_PER_VARIABLE + longest_name)
        total += (of_job + of_meta(group) + ports) * (len(group.all("task")) + 1)
    if total <= _MAX_BYTES:
        return None
    what = f"this job's variables would take over {_MAX_BYTES // 2**20} MiB, since each task has every port and `meta`"
    return JobFileError(job.line, f"{what}; split it into smaller groups or jobs, or use long values less often")


def _names(block: Block) -> list[str]:
    return [block.label, *(block.values.get(name, "") for name in _NAMES)]


def _folded(name: str) -> str:
    """Nomad gives a `meta` key under several spellings."""
    return re.sub("[^A-Z0-9]+", "_", name.upper())


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | tuple):
        for member in value.items() if isinstance(value, dict) else value:
            yield from _texts(member)
