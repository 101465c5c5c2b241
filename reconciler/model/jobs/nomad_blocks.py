"""Nomad's own `template` blocks: when Nomad writes one again, and which can be changed while the task runs."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

from reconciler.model.duration import NANOSECONDS
from reconciler.model.jobs.declared_task import ChangeMode, Template, Wait
from reconciler.model.jobs.environment import references
from reconciler.model.jobs.nomad_job import NomadBlock, NomadTask

ADD_ONCE = "add once = true to that block in the Nomad job (before Nomad 1.10.2, remove the block), and run the job"
VALIDATE_PREFIX = "reconciler_validate_"
# Nomad's own least wait. It hides the moment in which a restarted Consul agent has no passing checks.
_BEFORE_A_RESTART = Wait(5.0, 20.0)

_DATA_FUNCTION = re.compile(
    r"caLeaf|caRoots|connect|datacenters|(?:ex|im)portedServices|file|key|keyExists|keyOrDefault|ls|nodes?"
    r"|nomadServices?|nomadVar\w*|partitions|peerings|pkiCert|safeLs|safeTree|secrets?|services?|tree"
)
_SECRET_FUNCTIONS = {"caLeaf", "nomadVar", "pkiCert", "secret"}
_LITERAL = r'"(?:\\.|[^"\\\n])*+"?|`[^`]*+`?|\'(?:\\.|[^\'\\\n])*+\'?|/\*.*?(?:\*/|\Z)'


def words_of(text: str, left: str, right: str) -> list[str]:
    """The words, fields, strings and comments of a template's actions. It need not be one that can be compiled here."""
    action = f"{re.escape(left or '{{')}((?:{_LITERAL}|(?!{re.escape(right or '}}')}).)*+)"
    actions = re.findall(action, text, re.DOTALL)
    return [word for each in actions for word in re.findall(rf"{_LITERAL}|[$.]?\w+", each, re.DOTALL)]


def reads_data(text: str, left: str = "{{", right: str = "}}") -> bool:
    """Whether a template calls a function whose answer Nomad watches."""
    return any(map(_DATA_FUNCTION.fullmatch, words_of(text, left, right)))


def why_written_again(block: NomadBlock, of_its_task: Iterable[NomadBlock]) -> str:
    """Empty if Nomad leaves the file alone while the task runs. New data for one block makes it render them all."""
    for each in () if block.once else (block, *of_its_task):
        which = "its own block" if each is block else f"the task's block for {each.dest_path}"
        if not each.once and each.source_path:
            return f"{which} has a source, which may read data"
        if not each.once and reads_data(each.embedded_tmpl, each.left_delim, each.right_delim):
            return f"{which} reads data"
    return ""


def reads_secrets(block: NomadBlock) -> bool:
    """A `source` may."""
    return bool(block.source_path or _SECRET_FUNCTIONS.intersection(words_of(block.text, *block.delimiters)))


def must_be_followed(block: NomadBlock) -> bool:
    """Whether its file should change although nobody edits it, and Nomad will not change it."""
    return block.once and bool(block.source_path or reads_data(block.text, *block.delimiters))


def why_left_to_nomad(task: NomadTask, block: NomadBlock, change_mode: str = "") -> str:
    """Empty if the block's file can be changed while the task runs. `change_mode` stands in for the block's."""
    mode = change_mode or block.change_mode
    if block.envvars:
        return "it sets the task's environment, which only Nomad can do"
    if block.source_path and not block.source_path.startswith("/"):
        return f"its text is in the task's own file {block.source_path}"
    # The job could change those in place, after Nomad has checked the path, and so have root read any file.
    if any(not name.startswith(("node.", "attr.", "meta.")) for name in references(block.source_path)):
        return "its source depends on the job's own variables"
    if task.lifecycle and not task.lifecycle.sidecar:
        return f"a {task.lifecycle.hook} task runs only once, and its files are written only while it runs"
    if sum(other.destination == block.destination for other in task.templates) > 1:
        return "another block of the task writes the same file; keep one in the Nomad job"
    if mode == "script":
        return "only Nomad can run its change_script"
    if mode == "restart" and task.restart_policy and task.restart_policy.render_templates:
        return "with render_templates, the restart after an edit would undo it"
    return ""


def validate_key(block: NomadBlock) -> str:
    """The key of the task's `meta` that has the command which checks the block's file."""
    return VALIDATE_PREFIX + re.sub(r"\W", "_", block.destination.rpartition("/")[2], flags=re.ASCII)


def validate_command(task: NomadTask, block: NomadBlock) -> tuple[str, ...]:
    """Raises ValueError for an unclosed quote."""
    return tuple(shlex.split(task.meta.get(validate_key(block), "")))


def with_settings_of(block: NomadBlock, template: Template) -> Template:
    """Takes from Nomad's block what the template does not say. The file's mode is no wider than either says."""
    wait = block.wait and block.wait.min is not None and Wait(block.wait.min / NANOSECONDS, block.longest_wait)
    nomads = replace(
        template,
        uid=None if block.uid == -1 else block.uid,
        gid=None if block.gid == -1 else block.gid,
        left_delimiter=block.delimiters[0],
        right_delimiter=block.delimiters[1],
        wait=wait or None,
        splay=block.splay / NANOSECONDS,
        error_on_missing_key=block.err_missing_key,
        change_mode=cast(ChangeMode, "restart" if block.change_mode == "script" else block.change_mode),
        change_signal=block.change_signal,
    )
    merged = replace(nomads, **{name: getattr(template, name) for name in template.given})
    return replace(
        merged,
        perms=block.mode if template.perms is None else block.mode & template.perms,
        wait=merged.wait or (_BEFORE_A_RESTART if merged.change_mode == "restart" else None),
    )
