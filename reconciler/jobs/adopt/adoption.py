"""Decides what becomes of each template of a Nomad job, and makes the declared job."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from reconciler.clients.agents import Agents
from reconciler.jobs.adopt.job_text import block
from reconciler.jobs.adopt.nomad_job import published_text, variables_of
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.parse.errors import BrokenFileError
from reconciler.jobs.files.parse.translate import translate
from reconciler.jobs.templates.language.interpreter import Interpreter
from reconciler.jobs.templates.language.source import TemplateError, TemplateSource
from reconciler.model.jobs.declared_task import NomadConfig, SourceVariable, Template
from reconciler.model.jobs.names import file_name, for_variable, plain
from reconciler.model.jobs.nomad_blocks import ADD_ONCE, why_left_to_nomad, why_written_again, words_of
from reconciler.model.jobs.nomad_job import NomadBlock, NomadGroup, NomadJob, NomadTask
from reconciler.model.read import Unknown

_ITEM = "text"
_ENV = {"env", "envOrDefault", "mustEnv"}
_VALIDATE = """\
# Without validate, a task that ignores a bad file looks healthy, and the text reaches every client.
# The command runs on the host, with the new file's path appended. For HAProxy:
# validate = ["haproxy", "-c", "-f"]"""


@dataclass(slots=True)
class AdoptedTemplate:
    task: str
    destination: str
    file: Path  # Holds the text for the operator to edit.
    text: str
    put: tuple[str, ...]  # The command that publishes `file`. Empty if the daemon reads the file itself.
    source: Template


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

    async def take_published_texts(self, agents: Agents, namespace: str) -> None:
        """Whoever adopts a job second must start from the first one's edit, or publishing would undo it."""
        for template in self.templates:
            text, name = (
                await published_text(agents, template.source, namespace),
                f"{template.task}: {template.destination}",
            )
            if isinstance(text, Unknown):
                self.warnings.append(f"{name}: an edit may have been published, which yours would replace: {text}")
            elif text is not None and text != template.text:
                template.text = text
                self.warnings.append(f"{name}: an edit has been published, so its file has that text and not the job's")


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
            texts = [self._task(group, task) for task in group.tasks]
            if tasks := [text for text in texts if text]:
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
            file = self._folder / f"{path}.tmpl"
            source, put = self._source_of(f"templates/{path}", file)
            text = block("template", "", source | {"destination": destination} | self._settings(template), _VALIDATE)
            alone = block("job", self._name, None, task_block(text))
            if why := self._obstacle(task, template) or _refusal(alone, NomadConfig(**config)):
                self._result.warnings.append(f"{label}: {destination} is left to Nomad: {why}")
                continue
            blocks.append(text)
            self._result.templates.append(
                AdoptedTemplate(label, destination, file, template.text, put, _as_template(source))
            )
            self._result.warnings += (f"{label}: {destination}: {w}" for w in self._cautions(group, task, template))
        return task_block(*blocks) if blocks else ""

    def _source_of(self, key: str, file: Path) -> tuple[dict[str, Any], tuple[str, ...]]:
        if self._source == "key":
            return {"source_key": key}, ("consul", "kv", "put", key, f"@{file}")
        if self._source == "variable":
            variable = for_variable(key)
            put = ("nomad", "var", "put", "-force", "-namespace", self._job.namespace, variable, f"{_ITEM}=@{file}")
            return {"source_variable": {"path": variable, "item": _ITEM}}, put
        return {"source": str(file.relative_to(self._folder))}, ()

    def _change_mode(self, template: NomadBlock) -> str:
        return "signal" if self._signal else template.change_mode

    def _settings(self, template: NomadBlock) -> dict[str, Any]:
        """The daemon takes all others from the allocation's own block, so that no copy goes stale."""
        settings = {"change_mode": "signal", "change_signal": self._signal} if self._signal else {}
        if template.delimiters != ("{{", "}}"):  # They belong to the text.
            settings |= dict(zip(("left_delimiter", "right_delimiter"), template.delimiters, strict=True))
        return settings

    def _obstacle(self, task: NomadTask, template: NomadBlock) -> str:
        if template.source_path:
            return (
                f"its text is not in the job, but in the file {template.source_path}; `apply` follows one on the host"
            )
        if why := why_left_to_nomad(task, template, self._change_mode(template)):
            helps = not why_left_to_nomad(task, template, "signal")
            return f"{why}; if the task reloads on a signal, add --signal SIGHUP" if helps else why
        try:
            self._interpreter.compile(TemplateSource(template.text, "template", 1, template.delimiters))
        except TemplateError as error:
            return str(error)
        if self._source != "file" and "file" in words_of(template.text, *template.delimiters):
            return f"a template from a {self._source} cannot use the function file; add --source file"
        return ""

    def _cautions(self, group: NomadGroup, task: NomadTask, template: NomadBlock) -> list[str]:
        cautions, mode, words = [], self._change_mode(template), words_of(template.text, *template.delimiters)
        known = variables_of(self._job, group, task)
        for name in sorted({name[1:-1] for word, name in pairwise(words) if word in _ENV and name[0] in '"`'}):
            if why := known.why_unknown(name):
                cautions.append(f"env will fail for {name}, since {why}")
        if {"secret", "secrets"}.intersection(words):
            cautions.append("the daemon reads Vault with the task's token; give it Vault's address, under [vault]")
        if "file" in words:
            cautions.append("the daemon's function file reads the host's paths, and none in the task's folder")
        if why := why_written_again(template, task.templates):
            what = (
                f"edits are refused, because Nomad writes its own version again whenever its data changes, since {why}"
            )
            cautions.append(f"{what}; {ADD_ONCE}. That replaces its allocations one time")
        if mode != "restart" and template.destination in task.mounted():
            cautions.append(
                "the container mounts this one file, so it sees a new version only after a restart. "
                'Set change_mode = "restart" in the declared job, or mount the file\'s folder in the Nomad job'
            )
        elif mode != "signal":
            what = "each edit restarts the task" if mode == "restart" else "the task is not told of an edit"
            cautions.append(f"{what}, as in the Nomad job. If it reloads on a signal, adopt with --signal SIGHUP")
        return cautions


def _as_template(source: dict[str, Any]) -> Template:
    variable = source.get("source_variable")
    return Template("", source_key=source.get("source_key"), source_variable=variable and SourceVariable(**variable))


def _refusal(job_text: str, meant: NomadConfig) -> str:
    """Why the daemon would refuse this job file, or take it for another task's."""
    try:
        [task] = translate(job_text, Path("job"), host_node()).tasks
    except BrokenFileError as error:
        return error.first_cause
    return "" if task.config == meant else "a job file cannot spell the name of its job, group or task; rename it"
