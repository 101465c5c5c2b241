"""Polls a file that a template reads. One `stat` detects a rename, a new symlink or a rewrite."""

import fcntl
import os
import signal
import stat
import time
from pathlib import Path

from reconciler.config.files import Stamp, stamp
from reconciler.jobs.files.private_files import require_trusted
from reconciler.jobs.templates.language.go_values import to_text
from reconciler.jobs.templates.language.limits import OUTPUT_BYTES, mebibytes
from reconciler.model.errors import ConfigError
from reconciler.model.read import Fault, Unknown

_QUIET_PERIOD = 1.0  # Half a file is often a valid template, so wait until the writer is done.
_QUIET_IF_SHORTER = 5.0  # A script that appends with >> closes the file between its steps.
_MAX_WRITE_SECONDS = 30.0
_WHY_TRUSTED = "a template can read secrets"


class WatchedFile:
    def __init__(self, path: str, *, is_source: bool = False) -> None:
        self.path, self._is_source = path, is_source
        self._size = 0  # When it was last read.
        self._read: Stamp | None = None
        self._seen: Stamp | None = None
        self._seen_at = self._up_to_date_at = time.monotonic()

    def poll(self) -> str | Unknown | None:
        """Returns the text once the file has changed and its writer is done. Otherwise returns None."""
        current, now = stamp(self.path), time.monotonic()
        if current == self._read:
            self._seen, self._up_to_date_at = current, now
            return None
        if current != self._seen:
            # On the first poll, only the file's timestamp says how long it has been unchanged.
            age = abs(time.time() - current[-1] / 1e9) if self._seen is None else 0.0
            self._seen, self._seen_at = current, now - age
        shorter = self._is_source and len(current) > 1 and current[2] < self._size
        quiet = now - self._seen_at >= (_QUIET_IF_SHORTER if shorter else _QUIET_PERIOD)
        if quiet and (text := self._read_complete(current)) is not None:
            # A failed read is tried again, because the cause may lie outside the file.
            self._read, self._up_to_date_at = current if isinstance(text, str) else None, now
            if isinstance(text, str):
                self._size = current[2]
            return text
        if now - self._up_to_date_at > _MAX_WRITE_SECONDS:
            self._read = None
            return Unknown(Fault.LOCAL, f"{self.path} is still being written", "have its writer finish and close it")
        return None

    def _read_complete(self, expected: Stamp) -> str | Unknown | None:
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            return Unknown(Fault.LOCAL, f"{self.path} cannot be read: {why}", "check its path and mode")
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                return Unknown(Fault.LOCAL, f"{self.path} is not a regular file")
            if self._is_source and (why := _why_untrusted(descriptor, Path(self.path))):
                return why
            if _open_for_writing(descriptor):
                return None
            with os.fdopen(descriptor, "rb", closefd=False) as file:
                data = file.read(OUTPUT_BYTES + 1)
            if len(data) > OUTPUT_BYTES:
                return Unknown(Fault.LOCAL, f"{self.path} is over {mebibytes(OUTPUT_BYTES)}")
            return to_text(data) if stamp(descriptor) == expected else None
        except OSError as error:
            return Unknown(Fault.LOCAL, f"{self.path} cannot be read: {error.strerror}")
        finally:
            os.close(descriptor)


def _why_untrusted(descriptor: int, path: Path) -> Unknown | None:
    try:
        require_trusted(os.fstat(descriptor), path, _WHY_TRUSTED)
        folder = path.parent.stat()
        if not folder.st_mode & stat.S_ISVTX:  # In a folder like /tmp, only its owner can replace a file.
            require_trusted(folder, path.parent, _WHY_TRUSTED)
    except ConfigError as error:
        return Unknown(Fault.LOCAL, str(error))
    return None


def _open_for_writing(descriptor: int) -> bool:
    """Linux refuses a read lease while any process has the file open for writing. Only root and the owner may ask."""
    try:
        # A writer that arrives during the lease would send SIGIO, which ends a process. SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        # NFS gives the same refusal for a file that it has no delegation for.
        return not _on_a_network(descriptor)
    except OSError:
        pass
    return False


def _on_a_network(descriptor: int) -> bool:
    device = os.fstat(descriptor).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:  # noqa: PTH123
        return any(m.split()[2] == number and m.split(" - ")[1].startswith(("nfs", "cifs", "smb")) for m in mounts)
