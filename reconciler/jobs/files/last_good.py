"""Keeps a copy of each job file's last good version in the state folder."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reconciler.jobs.files.private_files import private_folder
from reconciler.model.errors import ConfigError

log = logging.getLogger(__name__)

_SAVED = "\0"  # Begins every saved copy. No job file begins with it.
_UNMARKED = ".unmarked"


class Version(NamedTuple):
    """A job file, with the files that it read. A file that did not exist has no text."""

    text: str
    inputs: tuple[tuple[str, str | None], ...] = ()

    def read_file(self, path: Path) -> str | None:
        texts = dict(self.inputs)
        if str(path) not in texts:
            raise ConfigError(f"{path}: it could not be read")
        return texts[str(path)]


def _version(saved: str) -> Version:
    if not saved.startswith(_SAVED):  # 0.1.0 saved some copies as bare text.
        return Version(saved)
    try:
        text, inputs = json.loads(saved.removeprefix(_SAVED))
        return Version(text, tuple((path, content) for path, content in inputs))
    except (ValueError, TypeError):
        return Version(_SAVED)  # It declares nothing, and still shows that the folder had this file.


class LastGood:
    def __init__(self, jobs: Path, state: Path) -> None:
        self.path = state / f"jobs-{hashlib.sha256(os.fsencode(jobs.absolute())).hexdigest()[:12]}"

    def load(self) -> tuple[dict[str, Version], set[str]]:
        """Returns the versions by file name, and the IDs of the folder's entries that have no mark."""
        versions, unmarked = {}, []
        with suppress(OSError, ValueError), private_folder(self.path) as folder:
            versions = {name: _version(folder.read(name)) for name in folder.names()}
            unmarked = json.loads(folder.read(_UNMARKED))
        return versions, set(unmarked)

    def save(self, versions: Mapping[str, Version], unmarked: Set[str]) -> None:
        good = {name: _SAVED + json.dumps(version) for name, version in versions.items()}
        try:
            with private_folder(self.path, create=True) as folder:
                # Delete first, as a write may fail. An outdated copy would make newer services look undeclared.
                for name in folder.names():
                    if folder.read(name) != good.get(name):
                        folder.delete(name)
                for name in good.keys() - folder.names():
                    folder.write(name, good[name])
                if unmarked:
                    folder.write(_UNMARKED, json.dumps(sorted(unmarked)))
                else:
                    folder.delete(_UNMARKED)
        except OSError as error:
            fields = {"path": str(self.path), "cause": error.strerror}
            if isinstance(error, PermissionError):
                fields["fix"] = "delete that folder if the daemon has run as another user"
            log.warning("cannot keep the last good job files", extra=fields)
