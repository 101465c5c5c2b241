"""The verdicts on the records of Nomad's own registry."""

from collections.abc import Iterator

from reconciler.model.finding import Finding
from reconciler.model.memory import Timers
from reconciler.model.observation import Observation
from reconciler.model.policy import Policy


def judge_registry(observation: Observation, policy: Policy, timers: Timers) -> Iterator[Finding]:
    yield from ()
