"""Reads a template's text from where it is kept, and limits what the template may read in turn."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reconciler.model.jobs.declared_task import Template
from reconciler.model.jobs.task_variables import TaskVariables
from reconciler.model.read import Fault, Unknown
from reconciler.templates.language import records
from reconciler.templates.language.query import FunctionError, Kind, Query
from reconciler.templates.language.source import TemplateSource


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
    return Query(Kind.FILE, template.source) if template.source else None


def source_from(template: Template, answer: Any) -> TemplateSource | None:
    """`answer` is that to `source_query`, or else `data`. Returns None if the key or the item does not exist."""
    if variable := template.source_variable:
        name, text = f"{variable.path}[{variable.item}]", ((answer or {}).get("Items") or {}).get(variable.item)
    elif template.source_key:
        name, text = template.source_key, records.value_of(answer) if answer else None
    else:
        return TemplateSource.of(template, answer or "")
    return None if text is None else replace(TemplateSource.of(template, text), file=name, first_line=1)


def refusal(query: Query, template: Template, allocations_folder: str) -> Unknown | None:
    if query.kind is not Kind.FILE:
        return None
    if template.source_key or template.source_variable:
        return Unknown(Fault.DENIED, "a template from a key or a variable cannot read files", "put the text in a key")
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
