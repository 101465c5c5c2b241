"""The errors of a job file, and how they are gathered so that one does not hide the next."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from reconciler.model.errors import ConfigError

T = TypeVar("T")
R = TypeVar("R")
MAX_ERRORS = 100
# A UUID, what is left of one where the parser stopped, or a Vault token.
_LIKE_A_TOKEN = re.compile(r"[0-9a-f-]{20,}|hv[sbr]\.[\w.-]+")


class JobFileError(Exception):
    """An error at a line of the job file, or of `file`. The message gives the fix."""

    def __init__(self, line: int, message: str, file: Path | None = None) -> None:
        super().__init__(message)
        self.line, self.file = line, file


class MissingError(JobFileError):
    """Something is not declared. That may only be because its declaration has an error."""


class UndeclaredError(JobFileError):
    """`var.NAME` or `local.NAME` names nothing."""


class BrokenFileError(ConfigError):
    def __init__(self, *messages: str, first_cause: str) -> None:
        super().__init__("\n".join(messages))
        self.messages = messages
        self.first_cause = first_cause  # Without its file and line.


class _TooManyError(Exception):
    pass


class Errors:
    def __init__(self, file: Path, *, in_use: bool = False) -> None:
        self._in_use, self.overlooked = in_use, False
        self.declarations_lost = False
        self.file = file
        self._found: dict[tuple[Path, int, str], None] = {}

    def add(self, error: JobFileError) -> None:
        if not (isinstance(error, MissingError) and self.declarations_lost):
            self._found[error.file or self.file, error.line, str(error)] = None
        if len(self._found) >= MAX_ERRORS:
            raise _TooManyError

    def refuse_unless_in_use(self, error: JobFileError) -> None:
        """For what an earlier release accepted. Its last good version must go on running checks and templates."""
        if not self._in_use:
            raise error
        self.overlooked = True

    @contextmanager
    def collect(self, failed: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Keeps the errors of its body, calls `failed` if there are any, and goes on after it."""
        try:
            yield
        except (JobFileError, ExceptionGroup) as raised:
            for error in _flat(raised):
                self.add(error)
            failed()

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Raises BrokenFileError after its body, if there was any error."""
        with suppress(_TooManyError), self.collect():
            yield
        if self._found:
            found = sorted(self._found, key=lambda error: error[:2])
            lines = [f"{file}:{line}: {message}" for file, line, message in found]
            if len(found) >= MAX_ERRORS:
                lines.append(f"{self.file}: there may be more than these {MAX_ERRORS} errors")
            raise BrokenFileError(*lines, first_cause=found[0][2])


def every(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """As `map`, but it goes on after an error, and raises them together."""
    results: list[R] = []
    errors: list[JobFileError] = []
    for item in items:
        try:
            results.append(function(item))
        except (JobFileError, ExceptionGroup) as raised:
            errors += _flat(raised)
        if len(errors) >= MAX_ERRORS:
            break
    if errors:
        raise ExceptionGroup("errors in a job file", errors)
    return results


def _flat(raised: JobFileError | ExceptionGroup[Any]) -> list[JobFileError]:
    return [raised] if isinstance(raised, JobFileError) else [e for each in raised.exceptions for e in _flat(each)]


def quoted(text: str, limit: int = 80) -> str:
    """Quotes text for a message. Messages reach the log and /health, so anything like a token is redacted."""
    return f'"{repr(_LIKE_A_TOKEN.sub("[redacted]", text)[:limit])[1:-1]}"'


def suggest(wrong: str, known: list[str]) -> str:
    """Returns the fix to suggest for an unknown name."""
    if close := get_close_matches(wrong[:80], known, cutoff=0.7):
        swapped = [name for name in close if sorted(name) == sorted(wrong)]  # difflib underrates swapped letters.
        return f"did you mean {quoted((swapped or close)[0])}?"
    return f"use one of {', '.join(sorted(known)[:40])}" if known else "declare it first"
