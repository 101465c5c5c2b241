"""The one loop that journals, deletes, verifies and logs. One removal's failure never stops the others."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from reconciler.clients.agents import Agents
from reconciler.clients.consul import Consul
from reconciler.clients.consul_locks import check_lock_is_held
from reconciler.model.entry import Checks
from reconciler.model.finding import WORDS, Finding, Outcome
from reconciler.model.mode import HeldLock
from reconciler.model.observation import Observation
from reconciler.model.read import Fault, Unknown
from reconciler.plan.result import Removal
from reconciler.state.journal import Journal
from reconciler.sweep.progress import Progress

log = logging.getLogger(__name__)

Failures = Mapping[str, Unknown | None]  # By the finding's key. None is no failure.

STILL_THERE = Unknown(Fault.BAD_ANSWER, "it is still there", "the next pass checks it again")
CHANGED = Unknown(Fault.BAD_ANSWER, "it has changed meanwhile", "the next pass checks it again")


@dataclass
class Remover(ABC):
    """Deletes one kind of thing, for one pass."""

    agents: Agents
    observation: Observation
    held_lock: HeldLock | None = None
    progress: Progress = field(default_factory=Progress)
    notes: dict[str, str] = field(default_factory=dict, init=False)  # For the operator, on what is gone.

    @abstractmethod
    async def delete(self, removals: Sequence[Removal]) -> Failures: ...

    @abstractmethod
    async def still_there(self, removals: Sequence[Removal]) -> Failures:
        """Why each is not known to be gone. Only this counts: an answer of 200 proves nothing."""

    async def checks(self, removals: Sequence[Removal]) -> Checks:
        """The checks that go with them, for the journal."""
        return {}

    @property
    def consul(self) -> Consul:
        assert self.agents.consul is not None
        return self.agents.consul

    async def each(
        self, step: str, removals: Sequence[Removal], act: Callable[[Removal], Awaitable[Unknown | None]]
    ) -> Failures:
        by_key = {removal.finding.key: removal for removal in removals}
        return await self.progress.for_each(step, by_key, lambda key: act(by_key[key]))

    async def lock_lost(self) -> Unknown | None:
        """For just before a delete that cannot share a transaction with this test."""
        return await check_lock_is_held(self.consul, self.held_lock) if self.held_lock else None


async def apply(remover: Remover, journal: Journal, removals: Sequence[Removal]) -> list[Finding]:
    """Returns the findings with their outcomes."""
    findings = [removal.finding for removal in removals]
    checks = await remover.checks(removals)
    journal.begin(findings, checks)
    refused = await remover.delete(removals)
    left = await remover.still_there(removals)
    results = []
    for finding in findings:
        if failure := _failure(refused.get(finding.key), left.get(finding.key)):
            results.append(finding.ended(Outcome.FAILED, str(failure)))
        else:
            results.append(finding.ended(Outcome.REMOVED, remover.notes.get(finding.key, "")))
            _log_removal(results[-1])
    # One whose delete was refused may have been gone already when its checks were read.
    journal.finish(results, checks_in_doubt={key for key in refused if refused[key] and not checks.get(key)})
    return results


def unverified(failure: Unknown) -> Unknown:
    return Unknown(failure.fault, f"it could not be verified: {failure.cause}", failure.fix, failure.source)


def _failure(refusal: Unknown | None, left: Unknown | None) -> Unknown | None:
    # A token that is refused a write may have lost its read rights too, and then all only looks clean.
    if refusal and (left or refusal.fault in {Fault.DENIED, Fault.TOKEN}):
        return refusal
    return left


def _log_removal(finding: Finding) -> None:
    if log.isEnabledFor(logging.INFO):
        names = "kind", "service", "node", "id", "reason", "detail", "registration"
        log.info(WORDS[finding.kind].removed, extra={name: getattr(finding, name) for name in names})
