"""A template's text, and the file and line that its errors point to."""

from dataclasses import dataclass

from reconciler.jobs.templates.language.go_values import NOT_UTF8, to_bytes
from reconciler.jobs.templates.language.limits import SOURCE_BYTES, mebibytes
from reconciler.model.errors import ReconcilerError
from reconciler.model.jobs.declared_task import Template
from reconciler.model.read import Fault, Unknown


class TemplateError(ReconcilerError):
    """A file could not be rendered. The message is safe to log: it holds no rendered text and no value."""

    def __init__(self, message: str, read: Unknown | None = None) -> None:
        super().__init__(message)
        self.read = read  # The read that failed, if that is why.

    @property
    def is_transient(self) -> bool:
        """An agent did not answer, which says nothing about the text."""
        return self.read is not None and self.read.fault is Fault.UNREACHABLE


@dataclass(frozen=True)
class TemplateSource:
    text: str
    file: str
    first_line: int = 1
    delimiters: tuple[str, str] = ("{{", "}}")
    error_on_missing_key: bool = False

    @classmethod
    def of(cls, template: Template, text: str) -> "TemplateSource":
        file, line = (template.source, 1) if template.source else template.origin
        delimiters = template.left_delimiter, template.right_delimiter
        return cls(text.removeprefix("\ufeff"), file, line, delimiters, template.error_on_missing_key)

    def error(self, message: str, offset: int | None = None) -> TemplateError:
        """`offset` counts bytes."""
        if offset is None:
            return TemplateError(f"{self.file}: {message}")
        lines = to_bytes(self.text)[:offset].decode(errors="replace").split("\n")
        return TemplateError(f"{self.file}:{self.first_line + len(lines) - 1}:{len(lines[-1]) + 1}: {message}")

    def check_text(self) -> None:
        if len(to_bytes(self.text)) > SOURCE_BYTES:
            raise self.error(f"a template is at most {mebibytes(SOURCE_BYTES)}; include long text with `file`")
        if not self.text.strip():  # What a failed `generate > source` leaves.
            raise self.error("the template is empty; for an empty file, write only a comment in it")
        if stray := NOT_UTF8.search(self.text):
            raise self.error("this is not UTF-8; convert the file", len(self.text[: stray.start()].encode()))
