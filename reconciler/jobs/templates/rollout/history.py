"""Stores the last texts with which an allocation was healthy. A text may hold a secret, so the folder is private."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from reconciler.jobs.files.private_files import private_folder
from reconciler.jobs.templates.render.sources import Text

log = logging.getLogger(__name__)

_FORMAT = TypeAdapter(dict[str, list[Text]])


class History:
    def __init__(self, state_folder: Path) -> None:
        self._path = state_folder / "template-texts"

    def load(self, allocation: str) -> dict[str, list[Text]]:
        """By destination, oldest first. Without them, a file's text is taken for a new one."""
        with suppress(OSError, ValueError), private_folder(self._path) as folder:
            return _FORMAT.validate_json(folder.read(allocation))
        return {}

    def save(self, allocation: str, texts: Mapping[str, list[Text]]) -> None:
        try:
            with private_folder(self._path, create=True) as folder:
                folder.write(allocation, _FORMAT.dump_json(dict(texts)).decode())
        except OSError as error:
            log.warning("cannot store the last good text", extra={"folder": str(self._path), "cause": error.strerror})

    def allocations(self) -> list[str]:
        with suppress(OSError), private_folder(self._path) as folder:
            return folder.names()
        return []

    def forget(self, allocation: str) -> None:
        with suppress(OSError), private_folder(self._path) as folder:
            folder.delete(allocation)
