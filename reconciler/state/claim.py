"""Shows other processes that a daemon keeps a document. The kernel ends the claim with the process, however it dies."""

import fcntl
import hashlib
import os
from contextlib import suppress

from reconciler.state.database import Database


class Claim:
    def __init__(self, database: Database, name: str) -> None:
        self._path = database.path.with_name(f"daemon-{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock")
        self._file: int | None = None

    def take(self) -> bool:
        """False if another daemon has it. In a folder that cannot be used there is nothing to contend for."""
        with suppress(OSError):
            if self._file is not None and os.path.samestat(os.fstat(self._file), self._path.stat()):
                return True
        self.release()  # Its file was deleted.
        try:
            self._path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            self._file = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.release()
            return not isinstance(error, BlockingIOError)
        return True

    def is_taken(self) -> bool:
        try:
            with self._path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def release(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None
