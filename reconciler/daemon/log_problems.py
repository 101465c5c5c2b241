"""Logs why passes are incomplete. An agent that is out of reach is an error only once that has lasted."""

import logging
import time

from reconciler.model.read import Fault, Found, Unknown
from reconciler.model.report import Report

log = logging.getLogger(__name__)

_RESTART_TIME = 60.0
_BOOT_TIME = 300.0  # For an agent that has not answered yet: the daemon may start long before it.


class ProblemLog:
    def __init__(self) -> None:
        self._logged: set[Unknown] = set()
        self._away_since: dict[str, float] = {}  # By agent.
        self._answered: set[str] = set()

    def note(self, report: Report) -> None:
        now, observation = time.monotonic(), report.observation
        if report.complete and (self._logged or self._away_since):
            log.info("passes complete again")
        away = {problem.source: problem for problem in report.problems if problem.fault is Fault.UNREACHABLE}
        for source, problem in away.items():
            if source not in self._away_since:
                log.info("waiting for an agent", extra={"cause": problem.cause})
        self._away_since = {source: self._away_since.get(source, now) for source in away}
        if observation and "consul" not in away:
            self._answered.add("consul")
        if observation and "nomad" not in away and isinstance(observation.nomad.index, Found):
            self._answered.add("nomad")

        due = [problem for problem in report.problems if self._is_due(problem, now)]
        for problem in due:
            if problem not in self._logged:
                log.error("pass incomplete", extra={"cause": problem.cause, "fix": problem.fix})
        self._logged = set(due)

    def _is_due(self, problem: Unknown, now: float) -> bool:
        if problem.fault is not Fault.UNREACHABLE:
            return True
        patience = _RESTART_TIME if problem.source in self._answered else _BOOT_TIME
        return now - self._away_since[problem.source] >= patience
