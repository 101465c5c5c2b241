"""Works out the edit that takes the running job's templates to the texts of its file."""

import difflib
import getpass
import secrets
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from reconciler.jobs.templates.language.interpreter import Interpreter
from reconciler.jobs.templates.language.source import TemplateError
from reconciler.jobs.templates.render.sources import Text
from reconciler.model.jobs.edits import Edit, EditedBlock, Replaced, Rollout
from reconciler.model.jobs.nomad_blocks import (
    ADD_ONCE,
    VALIDATE_PREFIX,
    must_be_followed,
    validate_key,
    why_left_to_nomad,
    why_written_again,
    words_of,
)
from reconciler.model.jobs.nomad_job import NomadBlock, NomadJob, NomadTask, digest


@dataclass(frozen=True)
class Change:
    block: str
    old: str
    new: str

    def difference(self) -> list[str]:
        old, new = (text.removesuffix("\n").split("\n") for text in (self.old, self.new))
        lines = difflib.unified_diff(old, new, f"{self.block} (running)", f"{self.block} (file)", lineterm="")
        return list(lines) or [f"{self.block}: only its last line break differs"]


@dataclass
class Proposal:
    edit: Edit
    changes: list[Change] = field(default_factory=list)
    followed: list[str] = field(default_factory=list)  # The blocks that Nomad renders only once.
    mistakes: list[str] = field(default_factory=list)  # In the file's texts.
    obstacles: list[str] = field(default_factory=list)  # Changes that only `nomad job run` can make.
    warnings: list[str] = field(default_factory=list)
    replaces_a_text: bool = False  # False if every block gets the job's own.


class Proposer:
    def __init__(self, job: NomadJob, current: Edit | None, rollout: Rollout) -> None:
        self._job, self._current, self._rollout = job, current, rollout
        self._interpreter = Interpreter()

    def propose(self, texts: Mapping[str, str]) -> Proposal:
        """`texts` are by block. One that is left out gets the job's own."""
        current, edit = self._current, Edit(job=self._job.id, id=secrets.token_hex(4), by=_who(), at=time.time())
        if current:
            edit.last_good_id = current.id if self._is_good(current.id) else current.last_good_id
        proposal = Proposal(edit, warnings=list(_unused_validate_keys(self._job)))
        for name, task, block in self._job.blocks():
            wanted = block.model_copy(update={"embedded_tmpl": texts.get(name, block.embedded_tmpl)})
            self._add(proposal, name, task, block, wanted)
        return proposal

    def is_needed(self, proposal: Proposal) -> bool:
        """Also with no change, a job must be handed to the daemons, or an edit that no longer holds be cleared."""
        old, new = self._current, proposal.edit
        if old is None or proposal.changes or old.id in self._rollout.failed:
            return True
        blocks = {name: block for name, _, block in self._job.blocks()}
        ended = any(name not in blocks or not self._offers(name, blocks[name]) for name in old.blocks)
        return ended or (old.groups, old.left_to_nomad) != (new.groups, new.left_to_nomad)

    def _is_good(self, revision: str) -> bool:
        return revision in self._rollout.proven and revision not in self._rollout.failed

    def _offers(self, name: str, block: NomadBlock) -> dict[str, str]:
        """The published texts that may be running, by revision and newest first."""
        return {
            revision: text
            for revision, text, replaces in (self._current.offers(name) if self._current else ())
            if revision not in self._rollout.failed
            and self._rollout.applies(revision, name, replaces, block, self._job)
        }

    def _add(self, proposal: Proposal, name: str, task: NomadTask, block: NomadBlock, wanted: NomadBlock) -> None:
        edit, offers, group = proposal.edit, self._offers(name, block), name.partition(f"/{task.name}/")[0]
        running = next(iter(offers.values()), block.text)
        if changes := wanted.text != running:
            proposal.changes.append(Change(name, running, wanted.text))
        obstacle, mistake = _obstacle(task, block, wanted), self._mistake(name, wanted)
        if obstacle or mistake:
            edit.left_to_nomad.append(name)
            if changes and obstacle:
                proposal.obstacles.append(f"{name}: {obstacle}")
            elif changes:
                proposal.mistakes.append(mistake)
            elif must_be_followed(block):
                proposal.warnings.append(f"{name} is left to Nomad, which renders it once: {obstacle or mistake}")
            return
        proposal.replaces_a_text |= wanted.text != block.text
        last_good = offers.get(edit.last_good_id)
        if {wanted.text, running, last_good or block.text} != {block.text}:
            job = self._job
            edit.texts |= {digest(text): text for text in (wanted.text, last_good) if text}
            edit.blocks[name] = EditedBlock(
                replaces=Replaced(digest=block.digest, job_modified=job.job_modify_index, job_created=job.create_index),
                text=digest(wanted.text),
                last_good=digest(last_good) if last_good else None,
            )
        if must_be_followed(wanted):
            proposal.followed.append(name)
        if (name in edit.blocks or must_be_followed(wanted)) and group not in edit.groups:
            edit.groups.append(group)
        if changes and block.change_mode != "restart" and validate_key(block) not in task.meta:
            what = f"{name} is not validated, and a task that ignores a bad file looks healthy"
            proposal.warnings.append(f'{what}; in the task\'s meta, set {validate_key(block)} = "COMMAND"')

    def _mistake(self, name: str, block: NomadBlock) -> str:
        if not block.source_path:
            try:
                self._interpreter.compile(Text.of_block(block, name, "").source)
            except TemplateError as error:
                return str(error)
        return ""


def _obstacle(task: NomadTask, block: NomadBlock, wanted: NomadBlock) -> str:
    if why := why_left_to_nomad(task, block):
        return why
    if why := why_written_again(block, task.templates):
        return f"Nomad would write its own text over the edit, since {why}; {ADD_ONCE}"
    if block.change_mode != "restart" and block.destination in task.mounted():
        return "the container mounts this one file, and would not see a new one; mount its folder"
    if "file" in words_of(wanted.text, *block.delimiters):
        return "only Nomad can run the function file"
    return ""


def _unused_validate_keys(job: NomadJob) -> Iterator[str]:
    for task in (task for group in job.task_groups for task in group.tasks):
        known = sorted(map(validate_key, task.templates))
        for key in (key for key in task.meta if key.lower().startswith(VALIDATE_PREFIX) and key not in known):
            yield f"the meta {key} of the task {task.name} names no template; write one of: {', '.join(known)}"


def _who() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()
