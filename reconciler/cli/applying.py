"""What `apply` does once it has read the file: show, ask, publish and watch."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

from reconciler.cli.context import CommandContext
from reconciler.cli.output import columns, confirm, printable, say, say_difference, say_warnings
from reconciler.jobs.apply.comparison import other_differences, texts_in
from reconciler.jobs.apply.proposal import Proposal, Proposer
from reconciler.jobs.apply.running_job import NO_DAEMON, AllocationRow, RunningJob
from reconciler.model.errors import ConfigError, ReconcilerError
from reconciler.model.jobs.edits import Edit, Progress
from reconciler.model.plural import few_of, plural

_SET_UP = "run `consul-reconciler setup --templates` there, and start the daemon"


@dataclass
class Applying:
    file: dict[str, Any]
    preserve_counts: bool
    remove: bool
    yes: bool
    as_json: bool
    dry_run: bool
    published: bool = False
    document: dict[str, Any] = field(default_factory=dict)

    async def run(self, context: CommandContext) -> int:
        file = self.file
        running = await RunningJob.read(context.agents, file["Namespace"], file["ID"], file.get("Region") or "")
        self.document = {"job": running.id, "outcome": "refused", "changes": [], "allocations": []}
        if self.remove and running.edit is None:
            return self._end("unchanged", "The job is already Nomad's alone.")
        if self.remove and running.edit and (running.job is None or running.job.stop):
            return 3 if self.dry_run else await self._hand_back(running, running.edit, asked=False)
        proposer = Proposer(await running.require_editable(), running.edit, running.rollout)
        proposal = await self._propose(running, proposer)
        rows = await running.rows({*proposal.edit.groups, *(running.edit.groups if running.edit else ())})
        self._show(running, proposal, rows)
        if not (proposal.edit.groups or running.edit):
            return self._end("unchanged", "Nothing differs, and no block has data that a daemon must follow.")
        # A new edit also gives a failing allocation another try.
        is_needed = self.remove or proposer.is_needed(proposal) or any(row.state == Progress.FAILING for row in rows)
        if self.dry_run:
            is_new = self.remove or proposal.changes or running.edit is None
            differs = is_new or any(row.state != Progress.CURRENT for row in rows)
            return self._end("differs" if differs else "unchanged", "Nothing was changed.", 3 if differs else 0)
        if self.remove and running.edit and all(row.state == NO_DAEMON for row in rows):
            say_warnings(f"{row.id[:8]} may keep the edit until you replace it: `nomad alloc stop`" for row in rows)
            return await self._hand_back(running, running.edit, asked=False)
        edit = await self._publish(running, proposal, rows) if is_needed or running.edit is None else running.edit
        rows = await self._watch(running, edit)
        alone = [row.node for row in rows if row.state == NO_DAEMON and (row.has or not self.remove)]
        if self.remove and not alone:
            return await self._hand_back(running, edit, asked=True)
        if alone:
            self.document["outcome"] = "incomplete"
            raise ReconcilerError(f"no daemon follows the job on {few_of(alone)}; {_SET_UP}")
        done = f"The file's texts are in {plural(len(rows), 'allocation')}."
        return self._end("applied" if self.published else "unchanged", done)

    async def _propose(self, running: RunningJob, proposer: Proposer) -> Proposal:
        assert running.job
        if self.remove:
            return proposer.propose({})
        if others := await other_differences(
            running.nomad, self.file, running.job, preserve_counts=self.preserve_counts
        ):
            only_counts = all(path.endswith("/Count") for path in others)
            fix = "use `nomad job run`" + (", or add -preserve-counts" if only_counts else "")
            raise ReconcilerError(
                f"nothing was changed, because more than template text differs: {few_of(others)}; {fix}"
            )
        proposal = proposer.propose(texts_in(self.file))
        if proposal.mistakes:
            raise ConfigError(
                "\n".join([*proposal.mistakes, "nothing was changed; lines count from the template's start"])
            )
        if proposal.obstacles:
            fix = "nothing was changed, because that cannot be done in place; use `nomad job run`"
            raise ReconcilerError("\n".join([*proposal.obstacles, fix]))
        running.require_room(proposal.edit)
        return proposal

    def _show(self, running: RunningJob, proposal: Proposal, rows: list[AllocationRow]) -> None:
        changes = [{"block": change.block, "diff": "\n".join(change.difference())} for change in proposal.changes]
        self.document |= {"changes": changes, "allocations": list(map(asdict, rows))}
        if self.remove:
            proposal.warnings = [
                f"{name} has once = true, so it will stop following its data" for name in proposal.followed
            ]
        say_warnings(proposal.warnings)
        if self.as_json:
            return
        if edit := running.edit:
            when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(edit.at))
            failure = running.rollout.failed.get(edit.id)
            self._say(f"The last edit is {edit.id}, by {edit.by} at {when}.")
            if failure:
                self._say(f"It was taken back: {failure}")
        elif proposal.followed:
            self._say(f"The daemons will keep these up to date, despite once = true: {', '.join(proposal.followed)}")
        for change in proposal.changes:
            say_difference(change.difference())
        table = [[row.id[:8], row.node, _has(row), _state(row)] for row in rows]
        if rows:
            say("\n".join(columns([["ALLOCATION", "NODE", "HAS", "STATE"], *table])))

    async def _publish(self, running: RunningJob, proposal: Proposal, rows: list[AllocationRow]) -> Edit:
        if rows and all(row.state == NO_DAEMON for row in rows) and not self.remove:
            nodes = few_of(row.node for row in rows)
            raise ReconcilerError(f"nothing was changed, because no daemon follows edits on {nodes}; {_SET_UP}")
        self._ask("Hand the job back to Nomad?" if self.remove else "Apply this?")
        if proposal.replaces_a_text and await running.active_deployment():
            self._say("Waiting for the job's deployment to end.")
            await running.wait_for_deployment()
        await running.require_same_job()
        await running.publish(proposal.edit)
        self.published = True
        self.document["outcome"] = "incomplete"
        self._say(f"Published the edit {proposal.edit.id}.")
        return proposal.edit

    async def _watch(self, running: RunningJob, edit: Edit) -> list[AllocationRow]:
        said: dict[str, str] = {}
        async for latest in running.watch(edit):
            self.document["allocations"] = list(map(asdict, latest.rows))
            for row in latest.rows if self.published or not latest.is_last else ():
                done = f"has {_has(row)}" if row.state == Progress.CURRENT else ""
                if (line := f"{row.id[:8]} on {row.node}: {done or _state(row)}") != said.get(row.id):
                    self._say(line)
                    said[row.id] = line
        if latest.failure:
            self.document["outcome"] = "taken_back"
            raise ReconcilerError(f"the edit was taken back: {latest.failure}")
        if failing := [row for row in latest.rows if row.state == Progress.FAILING]:
            self.document["outcome"] = "incomplete"
            raise ReconcilerError("\n".join(f"{row.id[:8]} on {row.node}: {printable(row.detail)}" for row in failing))
        return latest.rows

    async def _hand_back(self, running: RunningJob, edit: Edit, *, asked: bool) -> int:
        if not asked:
            self._ask("No daemon follows the job. Delete its edit?")
        await running.hand_back(edit)
        return self._end("removed", "The job is Nomad's alone again.")

    def _ask(self, question: str) -> None:
        if not self.yes:
            confirm(question, "nothing was changed; answer y, or pass --yes")

    def _say(self, line: str) -> None:
        if not self.as_json:
            say(printable(line))

    def _end(self, outcome: str, line: str, code: int = 0) -> int:
        self.document["outcome"] = outcome
        self._say(line)
        return code


def _has(row: AllocationRow) -> str:
    return "unknown" if row.has is None else f"the edit {row.has}" if row.has else "the job's text"


def _state(row: AllocationRow) -> str:
    return f"{row.state}: {row.detail}" if row.detail else row.state
