"""Logs on standard error: a constant message with its values in fields, as text or JSON."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from reconciler.config.redaction import redact
from reconciler.config.systemd_journal import with_priority

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}
_NEEDS_NO_QUOTES = re.compile(r"[\w./:@+,-]+")


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        return with_priority(self._line(record), record.levelno, sys.stderr)

    def _line(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        level, message = record.levelname.lower(), record.getMessage()
        if self._as_json:
            return redact(json.dumps({"time": time, "level": level, "message": message, **fields}, default=str))
        return redact(" ".join([time, level, message, *(f"{name}={_text(value)}" for name, value in fields.items())]))


def _text(value: object) -> str:
    """Quoted unless plain, so that a service's name cannot forge a line."""
    if isinstance(value, str) and _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    text = json.dumps(value, default=str, separators=(",", ":"), ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value, default=str, separators=(",", ":"))


def configure_logging(level: str, log_format: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(log_format == "json"))
    # The libraries' debug logs may hold headers.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("reconciler").setLevel(level.upper())
