"""Output that goes to systemd's journal, which gives every line the priority `info` unless the line names another."""

import logging
import os
from typing import IO

_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3, logging.CRITICAL: 2}


def goes_to_journal(stream: IO[str]) -> bool:
    """A child inherits the variable even if its output is redirected, so the stream itself is compared."""
    try:
        status = os.fstat(stream.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def with_priority(line: str, level: int, stream: IO[str]) -> str:
    return f"<{_PRIORITIES.get(level, 6)}>{line}" if goes_to_journal(stream) else line
