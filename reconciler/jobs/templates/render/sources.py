"""Reads a template's text from where it is kept, and limits what the template may read in turn."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reconciler.clients.templates.query import Kind, Query
from reconciler.jobs.templates.data.cache import QueryCache
from reconciler.jobs.templates.language import records
from reconciler.jobs.templates.language.query import FunctionError
from reconciler.jobs.templates.language.source import TemplateError, TemplateSource
from reconciler.jobs.templates.render.pending_changes import PendingChanges
from reconciler.model.jobs.declared_task import Template
from reconciler.model.jobs.edits import Replaced
from reconciler.model.jobs.nomad_job import NomadBlock, digest
from reconciler.model.jobs.task_variables import TaskVariables
from reconciler.model.read import Fault, Unknown


class NotYet(Exception):
    """There is nothing to write yet, and that is no fault."""


@dataclass(frozen=True)
class Text:
    """One text that a file may be rendered from."""

    source: TemplateSource
    revision: str
    reads_files: bool = False  # Only a text from the jobs folder may.
    replaces: Replaced | None = None
    verbatim: bytes | None = field(default=None, repr=False)  # A file's earlier content, in place of a template.

    @classmethod
    def of_block(cls, block: NomadBlock, name: str, revision: str, text: str | None = None) -> "Text":
        """The block's own text, or one in its place."""
        text = block.text if text is None else text
        return cls(TemplateSource(text, name, 1, block.delimiters, block.err_missing_key), revision)

    def reads_like(self, other: "Text | None") -> bool:
        if other is None or self.verbatim != other.verbatim:
            return False
        return self.source == replace(other.source, file=self.source.file, first_line=self.source.first_line)


def shared_source(template: Template, namespace: str) -> str:
    """Names the key or the variable's item that has the text. Empty for `source` and `data`."""
    if variable := template.source_variable:
        return f"the item {variable.item} of the variable {variable.path}@{namespace}"
    return f"the key {template.source_key}" if template.source_key else ""


def source_query(template: Template, namespace: str) -> Query | None:
    if template.source_variable:
        return Query(Kind.NOMAD_VAR, template.source_variable.path, (("namespace", namespace),))
    if template.source_key:
        return Query(Kind.KEY, template.source_key)
    return Query(Kind.SOURCE, template.source) if template.source else None


def text_from(template: Template, answer: Any) -> Text | None:
    """`answer` is that to `source_query`, or else `data`. Returns None if the key or the item does not exist."""
    if variable := template.source_variable:
        name, text = f"{variable.path}[{variable.item}]", ((answer or {}).get("Items") or {}).get(variable.item)
    elif template.source_key:
        name, text = template.source_key, records.value_of(answer) if answer else None
    else:
        return Text(TemplateSource.of(template, answer or ""), digest(answer or ""), reads_files=True)
    if text is None:
        return None
    # With the index, a text that failed is tried again when it is published again.
    revision = digest(text, str(answer.get("ModifyIndex")))
    return Text(replace(TemplateSource.of(template, text), file=name, first_line=1), revision)


class SourceReader:
    """Reads with the daemon's tokens, and calls `changed` when there is another text."""

    def __init__(self, cache: QueryCache, pending: PendingChanges, changed: Callable[[], None], *, dry_run: bool):
        self._cache, self._pending, self._dry_run = cache, pending, dry_run
        self._wake = lambda: changed()  # noqa: PLW0108  # The cache tells its readers apart by this.

    async def read(self, template: Template, namespace: str, allocations_folder: str, *, has_block: bool) -> Text:
        """Raises TemplateError and NotYet."""
        answer, query = template.data, source_query(template, namespace)
        if query and (why := refusal(query, allocations_folder, reads_files=True)):
            raise TemplateError(f"{template.origin}: {template.source}: {why}")
        if query:
            answer = (await self._cache.get(self._wake, [query]))[query]
        self._cache.keep_only(self._wake, [query] if query else [])
        name = shared_source(template, namespace)
        if isinstance(answer, Unknown):
            raise TemplateError(f"{name}: {answer}" if name else str(answer), answer)
        if text := text_from(template, answer):
            if name and not self._dry_run:
                self._pending.mark_existing(name)
            return text
        if self._pending.has_existed(name):
            raise TemplateError(f"{name} has been deleted; write it again, or remove the template")
        if has_block:
            raise NotYet(f"{name} does not exist yet, so the job's own text stays")
        raise TemplateError(f"{name} does not exist; create it")

    def close(self) -> None:
        self._cache.keep_only(self._wake, ())


def refusal(query: Query, allocations_folder: str, *, reads_files: bool) -> Unknown | None:
    if query.kind not in {Kind.FILE, Kind.SOURCE}:
        return None
    if not reads_files:
        cause = "a template from a key, a variable or a Nomad job cannot read files"
        return Unknown(Fault.DENIED, cause, "put the text in a key")
    if allocations_folder and os.path.normpath(f"/{query.name.lstrip('/')}").startswith(f"{allocations_folder}/"):
        return Unknown(Fault.DENIED, "a task could make it a symlink to any file", "keep it outside Nomad's folder")
    return None


@dataclass(frozen=True)
class Environment(Mapping[str, str]):
    """What `env` looks a name up in. One that only Nomad knows fails the template, since it may not be empty."""

    variables: TaskVariables

    def __getitem__(self, name: str) -> str:
        if why := self.variables.why_unknown(name):
            raise FunctionError(f"{name} is not known: {why}")
        return self.variables.values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables.values)

    def __len__(self) -> int:
        return len(self.variables.values)
