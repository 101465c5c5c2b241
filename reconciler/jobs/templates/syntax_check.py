"""Checks the syntax of templates for `validate`. It reads from no agent and runs no template."""

import time
from collections.abc import Iterable

from reconciler.jobs.templates.data.watched_file import WatchedFile
from reconciler.jobs.templates.language.interpreter import Interpreter
from reconciler.jobs.templates.language.source import TemplateError, TemplateSource
from reconciler.model.jobs.declared_task import DeclaredTask, Template
from reconciler.model.jobs.environment import references
from reconciler.model.read import Unknown


def syntax_errors(tasks: Iterable[DeclaredTask]) -> list[str]:
    interpreter, errors = Interpreter(), []
    for template in (template for task in tasks for template in task.templates):
        if template.source and references(template.source):  # The path depends on an allocation's variables.
            continue
        if template.source_key or template.source_variable:
            continue
        try:
            interpreter.compile(TemplateSource.of(template, _text(template)))
        except TemplateError as error:
            errors.append(str(error))
    return list(dict.fromkeys(errors))


def _text(template: Template) -> str:
    if not template.source:
        return template.data or ""
    file = WatchedFile(template.source)
    while (text := file.poll()) is None:
        time.sleep(0.1)
    if isinstance(text, Unknown):
        raise TemplateError(f"{template.origin}: {text}")
    return text
