"""Marks each entry, in its Meta, with the jobs folder that registered it. A mark outlasts a lost state folder."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from reconciler.model.entry import DECLARED_PREFIX, ConsulService
from reconciler.model.jobs.declared_job import DeclaredJob
from reconciler.model.jobs.job import MAX_META_PAIRS, MAX_META_VALUE

FOLDER_KEY, VARS_KEY = "reconciler-folder", "reconciler-vars-of"


class FolderMark(NamedTuple):
    folder: str = ""  # Empty if the entry has no mark.
    vars_of: str = ""  # The entry's job, if a var file gave it values.


FolderMarks = Mapping[str, FolderMark]  # Every declared entry in Consul, by ID.


def marks_of(services: Iterable[ConsulService]) -> FolderMarks:
    metas = {each.id: each.whole.get("Meta") or {} for each in services if each.id.startswith(DECLARED_PREFIX)}
    return {key: FolderMark(meta.get(FOLDER_KEY, ""), meta.get(VARS_KEY, "")) for key, meta in metas.items()}


def marked(job: DeclaredJob, mark: FolderMark) -> DeclaredJob:
    """An entry whose Meta has no room stays unmarked."""
    pairs = {key: value for key, value in zip((FOLDER_KEY, VARS_KEY), mark, strict=True) if value}
    if any(not value.isprintable() or len(value.encode()) > MAX_META_VALUE for value in mark):
        return job
    entries = []
    for entry in job.entries:
        request = deepcopy(entry.request)
        # A sidecar with no Meta of its own gets its parent's.
        for part in (request, request.get("Connect", {}).get("SidecarService", {})):
            if "Meta" in part and len(part["Meta"] | pairs) <= MAX_META_PAIRS:
                part["Meta"] |= pairs
        entries.append(replace(entry, request=request))
    return replace(job, entries=tuple(entries))


def name_of(folder: Path, known_as: Iterable[str]) -> str:
    """The path with its links unresolved, so that a link that is swapped to a new release stays the same folder."""
    path, shell = folder.absolute(), os.environ.get("PWD", "")
    with suppress(OSError, ValueError):
        # Only the shell knows through which links it came here.
        if not folder.is_absolute() and is_same(shell, Path.cwd()):
            path = Path(shell, path.relative_to(Path.cwd()))
    name = os.path.normpath(path)
    if not is_same(name, folder):  # As when `..` follows a link.
        name = str(path)
    if name != os.path.realpath(name):
        return name
    # A command that names one release must not take the entries away from the link to it.
    return next((other for other in sorted(known_as) if is_same(other, folder)), name)


def is_same(name: str, folder: Path) -> bool:
    try:
        return bool(name) and folder.samefile(name)
    except (OSError, ValueError):
        return False


def has_moved(name: str) -> bool:
    """Whether nothing is left at that path. An unmounted folder leaves its mount point."""
    try:
        os.lstat(name)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)
    return False
