"""Writes an adopted job into the jobs folder. It replaces no file."""

import os
from pathlib import Path

from reconciler.host.atomic_write import create_file
from reconciler.jobs.adopt.adoption import Adoption
from reconciler.jobs.files.folder import read_paths
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.parse.translate import translate
from reconciler.jobs.files.unique_names import UniqueNames
from reconciler.model.errors import ConfigError, ReconcilerError


def write_files(adoption: Adoption) -> list[Path]:
    """Returns the files that it wrote. One that already has the same text is left alone."""
    try:
        new = {path: text for path, text in adoption.files.items() if not _holds(path, text)}
        if taken := [path for path in new if os.path.lexists(path)]:
            fix = "nothing was written; move it away, or run without --write and compare"
            raise ReconcilerError("\n".join(f"{path} exists with another text, so {fix}" for path in taken))
        _refuse_duplicates(adoption)
        for path, text in new.items():
            # A template may hold a secret.
            _create(path, text, 0o644 if path == adoption.file else 0o600)
    except OSError as error:
        if isinstance(error, FileExistsError):
            raise ReconcilerError(f"{error.filename2 or error.filename} is in the way; move it away") from None
        fix = "run this as the folder's owner, or name another folder with --jobs"
        raise ReconcilerError(f"{adoption.file.parent} cannot be written: {error.strerror}; {fix}") from None
    return list(new)


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _refuse_duplicates(adoption: Adoption) -> None:
    unique, node = UniqueNames(), host_node()
    for job in read_paths([adoption.file.parent], node).jobs:
        if job.origin.file != str(adoption.file):
            unique.add(job)
    try:
        unique.add(translate(adoption.text, adoption.file, node))
    except ConfigError as error:
        raise ReconcilerError(f"nothing was written, because the daemon would refuse it: {error}") from None


def _create(path: Path, text: str, mode: int) -> None:
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o755)  # Whatever the umask, the daemon trusts only what others cannot write.
    create_file(path, text.encode(), mode)
