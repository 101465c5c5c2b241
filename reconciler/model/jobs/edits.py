"""The records that `apply` and the daemons share. Times are Unix times.

Only operators write an Edit, and only it holds text. So a client's token cannot change what another client's tasks get.
"""

from collections.abc import Collection
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict

from reconciler.model.jobs.nomad_job import NomadBlock, NomadJob

HEARTBEAT = 60.0
_SILENT_FOR = 3 * HEARTBEAT
_MOST_REVISIONS, _MOST_BLOCKS = 16, 96  # So that a Rollout fits a Nomad variable.


class Replaced(BaseModel):
    """The block that a text stands in for."""

    model_config = ConfigDict(frozen=True)

    digest: str  # Empty if the job had no such block.
    job_modified: int
    job_created: int = 0  # Zero if the text outlasts a purge of the job.


class EditedBlock(BaseModel):
    replaces: Replaced
    text: str  # These two are keys of Edit.texts.
    last_good: str | None = None  # None for the job's own.


class Edit(BaseModel):
    """What `apply` has published for one job."""

    job: str
    id: str
    by: str = ""
    at: float = 0.0
    last_good_id: str = ""
    blocks: dict[str, EditedBlock] = {}
    texts: dict[str, str] = {}
    groups: list[str] = []  # Those whose allocations need a daemon.
    left_to_nomad: list[str] = []

    def offers(self, name: str) -> list[tuple[str, str, Replaced]]:
        """Each text for the block with its revision, newest first."""
        if (block := self.blocks.get(name)) is None:
            return []
        keys = ((self.id, block.text), (self.last_good_id, block.last_good))
        return [(revision, self.texts[key], block.replaces) for revision, key in keys if key in self.texts]


class Slot(BaseModel):
    group: str
    since: float
    until: float  # Its daemon may never return.


class Rollout(BaseModel):
    """What the daemons of one job know together. A revision names one publication of a text."""

    slots: dict[str, Slot] = {}  # By allocation.
    proven: dict[str, float] = {}  # When an allocation was first healthy with it.
    failed: dict[str, str] = {}  # With the cause.
    # These two are keyed by revision and block.
    bound: dict[str, Replaced] = {}  # For a text that does not say itself what it replaces.
    ended: dict[str, int] = {}  # The JobModifyIndex from which Nomad's job had another text.

    def others(self, allocation: str, group: str) -> list[str]:
        return [holder for holder, slot in self.slots.items() if slot.group == group and holder != allocation]

    def take(self, allocation: str, slot: Slot, max_parallel: int, gone: Collection[str], now: float) -> None:
        self.slots = {key: held for key, held in self.slots.items() if key not in gone and held.until > now}
        if not max_parallel or len(self.others(allocation, slot.group)) < max_parallel:
            self.slots[allocation] = slot

    def applies(self, revision: str, name: str, replaces: Replaced, block: NomadBlock | None, job: NomadJob) -> bool:
        """Whether the text may stand in for that block, in that version of the job."""
        if block is None:  # Nobody else writes the file, unless the block has only moved.
            return all(other.digest != replaces.digest for _, _, other in job.blocks())
        ended = self.ended.get(f"{revision} {name}")
        same_job = replaces.job_created in {0, job.create_index}
        return same_job and block.digest == replaces.digest and (ended is None or job.job_modify_index < ended)

    def forget_the_oldest(self) -> None:
        records: list[tuple[dict[str, Any], int]] = [(self.proven, _MOST_REVISIONS), (self.failed, _MOST_REVISIONS)]
        for entries, most in (*records, (self.bound, _MOST_BLOCKS), (self.ended, _MOST_BLOCKS)):
            for key in list(entries)[:-most]:
                del entries[key]


class Progress(StrEnum):
    CURRENT = "current"
    WAITING = "waiting"
    CHECKING = "checking"
    FAILING = "failing"


class AllocationStatus(BaseModel):
    progress: Progress
    detail: str = ""
    seen: str = ""  # The Edit that its daemon has read.
    has: str = ""  # The Edit whose text is in its files. Empty for the job's own.
    knows_failure: bool = False  # Its daemon has read that `seen` failed.


class ClientStatus(BaseModel):
    """What one client's daemon follows."""

    at: float
    follows_edits: bool
    allocations: dict[str, AllocationStatus] = {}

    def is_alive(self, now: float) -> bool:
        return now - self.at < _SILENT_FOR
