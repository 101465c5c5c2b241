"""Decides what becomes of each template of a Nomad job, and makes the declared job."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from reconciler.adopt.job_text import block
from reconciler.adopt.names import file_name, for_variable, plain
from reconciler.adopt.nomad_job import NomadGroup, NomadJob, NomadTask, NomadTemplate
from reconciler.declared.host_node import host_node
from reconciler.declared.parse.translate import translate
from reconciler.model.duration import NANOSECONDS, format_duration
from reconciler.model.errors import ConfigError
from reconciler.model.jobs.declared_task import NomadConfig
from reconciler.model.jobs.nomad_blocks import why_written_again
from reconciler.templates.language.interpreter import Interpreter
from reconciler.templates.language.source import TemplateError, TemplateSource

_ITEM = "text"
_ENV = {"env", "envOrDefault", "mustEnv"}
_VALIDATE = """\
# Without validate, a text that renders but that the task rejects reaches every client.
# The command runs on the host, with the new file's path appended. For HAProxy:
# validate = ["haproxy", "-c", "-f"]"""
_NOT_CODE = r'"(?:[^"\\]|\\.)*+"|`[^`]*+`|\'\\?.\'|/\*.*?\*/'  # A string, a character or a comment.


@dataclass(frozen=True, slots=True)
class AdoptedTemplate:
    task: str
    destination: str
    file: Path  # Holds the text for the operator to edit.
    text: str
    put: tuple[str, ...]  # The command that publishes `file`. Empty if the daemon reads the file itself.


@dataclass(slots=True)
class Adoption:
    file: Path
    text: str = ""
    templates: list[AdoptedTemplate] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def files(self) -> dict[Path, str]:
        """The job file is last, because a running daemon reads it at once."""
        return {template.file: template.text for template in self.templates} | {self.file: self.text}


class Adopter:
    """`source` is key, variable or file. With `signal`, each task gets it in place of Nomad's change_mode."""

    def __init__(self, job: NomadJob, folder: Path, source: str, signal: str) -> None:
        self._job, self._folder, self._source, self._signal = job, folder, source, signal
        self._name = plain(job.id) if job.namespace == "default" else plain(job.id, job.namespace)
        self._task_names = Counter(task.name for group in job.task_groups for task in group.tasks)
        self._interpreter = Interpreter()
        self._result = Adoption(folder / f"{self._name}.hcl")

    def adopt(self) -> Adoption:
        groups = []
        for group in self._job.task_groups:
            if tasks := [text for task in group.tasks if (text := self._task(group, task))]:
                groups.append(block("group", plain(group.name), None, *tasks))
        header = "# For consul-reconciler's jobs folder, not for Nomad.\n"
        self._result.text = f"{header}{block('job', self._name, None, *groups)}\n"
        return self._result

    def _task(self, group: NomadGroup, task: NomadTask) -> str:
        config = {"job": self._job.id, "task": task.name}
        if self._job.namespace != "default":
            config["namespace"] = self._job.namespace
        if self._task_names[task.name] > 1:
            config["group"] = group.name
        whose = (group.name, task.name) if "group" in config else (task.name,)
        label, destinations = "/".join(whose), [template.destination for template in task.templates]

        def task_block(*templates: str) -> str:
            return block("task", plain(task.name), {"driver": "nomad"}, block("config", "", config), *templates)

        blocks = []
        for template, destination in zip(task.templates, destinations, strict=True):
            path = f"{self._name}/{plain(*whose)}/{file_name(destination, destinations)}"
            source, put = self._source_of(path)
            text = block("template", "", source | {"destination": destination} | self._settings(template), _VALIDATE)
            alone = block("job", self._name, None, task_block(text))
            if why := self._obstacle(task, template) or _refusal(alone, NomadConfig(**config)):
                self._result.warnings.append(f"{label}: {destination} is left to Nomad: {why}")
                continue
            blocks.append(text)
            self._result.templates.append(AdoptedTemplate(label, destination, self._file(path), template.text, put))
            self._result.warnings += (f"{label}: {destination}: {w}" for w in self._cautions(group, task, template))
        return task_block(*blocks) if blocks else ""

    def _file(self, path: str) -> Path:
        return self._folder / f"{path}.tmpl"

    def _source_of(self, path: str) -> tuple[dict[str, Any], tuple[str, ...]]:
        key, file = f"templates/{path}", self._file(path)
        if self._source == "key":
            return {"source_key": key}, ("consul", "kv", "put", key, f"@{file}")
        if self._source == "variable":
            variable = for_variable(key)
            put = ("nomad", "var", "put", "-force", "-namespace", self._job.namespace, variable, f"{_ITEM}=@{file}")
            return {"source_variable": {"path": variable, "item": _ITEM}}, put
        return {"source": str(file.relative_to(self._folder))}, ()

    def _change_mode(self, template: NomadTemplate) -> str:
        return "signal" if self._signal else template.change_mode

    def _settings(self, template: NomadTemplate) -> dict[str, Any]:
        """Leaves out what has its default."""
        mode, wait = self._change_mode(template), template.wait.model_dump(exclude_none=True) if template.wait else {}
        settings: dict[str, tuple[object, object]] = {
            "change_mode": (mode, None),
            "change_signal": ((self._signal or template.change_signal) if mode == "signal" else "", ""),
            "splay": (format_duration(template.splay / NANOSECONDS), "5s"),
            "perms": (template.perms or "0644", "0644"),
            "uid": (template.uid, None),
            "gid": (template.gid, None),
            "left_delimiter": (template.delimiters[0], "{{"),
            "right_delimiter": (template.delimiters[1], "}}"),
            "error_on_missing_key": (template.err_missing_key, False),
            "wait": ({name: format_duration(value / NANOSECONDS) for name, value in wait.items()}, {}),
        }
        return {name: value for name, (value, default) in settings.items() if value != default}

    def _obstacle(self, task: NomadTask, template: NomadTemplate) -> str:
        if template.envvars:
            return "it sets the task's environment, which only Nomad can do"
        if not template.embedded_tmpl:
            return f"its text is not in the job, but in the file {template.source_path}; declare it by hand"
        if task.lifecycle and not task.lifecycle.sidecar:
            return f"a {task.lifecycle.hook} task runs only once, and its files are written only while it runs"
        if sum(other.destination == template.destination for other in task.templates) > 1:
            return "another block of the task writes the same file; keep one in the Nomad job"
        if self._change_mode(template) == "script":
            return "only Nomad can run its change_script; if the task reloads on a signal, add --signal SIGHUP"
        if self._change_mode(template) == "restart" and task.restart_policy and task.restart_policy.render_templates:
            return "with render_templates, the restart after an edit would undo it; add --signal SIGHUP"
        try:
            self._interpreter.compile(TemplateSource(template.text, "template", 1, template.delimiters))
        except TemplateError as error:
            return str(error)
        if self._source != "file" and "file" in _words(template):
            return f"a template from a {self._source} cannot use the function file; add --source file"
        return ""

    def _cautions(self, group: NomadGroup, task: NomadTask, template: NomadTemplate) -> list[str]:
        cautions, mode, words = [], self._change_mode(template), _words(template)
        known = self._job.variables_of(group, task)
        for name in sorted({name[1:-1] for word, name in pairwise(words) if word in _ENV and name[0] in '"`'}):
            if why := known.why_unknown(name):
                cautions.append(f"env will fail for {name}, since {why}")
        if {"secret", "secrets"}.intersection(words):
            cautions.append("the daemon cannot use the task's Vault token; give it its own, under [vault]")
        if "file" in words:
            cautions.append("the daemon's function file reads the host's paths, and none in the task's folder")
        if why := why_written_again(template, task.templates):
            cautions.append(
                f"Nomad writes its own version again whenever its data changes, since {why}. To stop that, add "
                "once = true to this file's block in the Nomad job (before Nomad 1.10.2, remove the block), and run "
                "the job. That replaces its allocations one time"
            )
        if mode != "restart" and template.destination in task.mounted():
            cautions.append(
                "the container mounts this one file, so it sees a new version only after a restart. "
                'Set change_mode = "restart" in the declared job, or mount the file\'s folder in the Nomad job'
            )
        elif mode != "signal":
            what = "each edit restarts the task" if mode == "restart" else "the task is not told of an edit"
            cautions.append(f"{what}, as in the Nomad job. If it reloads on a signal, adopt with --signal SIGHUP")
        return cautions


def _words(template: NomadTemplate) -> list[str]:
    """The words, fields, strings and comments of its actions."""
    left, right = map(re.escape, template.delimiters)
    actions = re.findall(f"{left}((?:{_NOT_CODE}|(?!{right}).)*+)", template.text, re.S)
    return [word for action in actions for word in re.findall(rf"{_NOT_CODE}|[$.]?\w+", action, re.S)]


def _refusal(job_text: str, meant: NomadConfig) -> str:
    """Why the daemon would refuse this job file, or take it for another task's."""
    try:
        [task] = translate(job_text, Path("job"), host_node()).tasks
    except ConfigError as error:
        return str(error).splitlines()[0].partition(": ")[2]
    return "" if task.config == meant else "a job file cannot spell the name of its job, group or task; rename it"
