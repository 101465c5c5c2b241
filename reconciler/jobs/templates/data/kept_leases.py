"""Keeps leased secrets through a restart of the daemon, since a new secret would signal or restart the task.

They are in a private folder in memory, never on a disk. Losing it costs a new secret.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from reconciler.jobs.files.private_files import private_folder
from reconciler.model.jobs.nomad_job import digest


class KeptLeases:
    def __init__(self, state_file: Path) -> None:
        self._path = Path(f"/dev/shm/consul-reconciler-{os.geteuid()}-{digest(str(state_file))}")

    def load(self, name: str) -> dict[str, Any] | None:
        """Also drops those that have ended."""
        kept = {}
        with suppress(OSError, ValueError), private_folder(self._path) as folder:
            for each in folder.names():
                if (lease := json.loads(folder.read(each)))["ends"] > time.time():
                    kept[each] = lease
                else:
                    folder.delete(each)
        return kept.get(name)

    def save(self, name: str, lease: dict[str, Any]) -> None:
        """`lease["ends"]` is a Unix time."""
        with suppress(OSError), private_folder(self._path, create=True) as folder:
            folder.write(name, json.dumps(lease))

    def drop(self, name: str) -> None:
        with suppress(OSError), private_folder(self._path) as folder:
            folder.delete(name)
            self._path.rmdir()
