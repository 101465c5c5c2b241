"""What happens when: a pure function of the seed."""

import random
from dataclasses import dataclass

from tests.chaos.faults import FAULTS
from tests.chaos.workload import CHANGES


@dataclass(frozen=True)
class Step:
    kind: str
    target: str
    # For the choices that the step makes itself.
    seed: int

    def __str__(self):
        return f"{self.kind}({self.target})"


@dataclass(frozen=True)
class Wave:
    """Jobs change, the faults begin, jobs change again, and after `seconds` the faults end."""

    before: list[Step]
    faults: list[Step]
    during: list[Step]
    seconds: float

    def __str__(self):
        before, faults, during = (" ".join(map(str, steps)) for steps in (self.before, self.faults, self.during))
        return f"{faults} for {self.seconds}s; jobs: {before}, then {during}"


def deck_of(only=(), without=(), often=()):
    """The kinds of fault to deal. A seed's schedule depends on them, so `without` a newer fault it is the old one."""
    kinds = [kind for kind in only or FAULTS if kind not in without]
    return (*kinds, *often * max(1, len(kinds) // 4))


def waves(seed, kinds=tuple(FAULTS)):
    rng = random.Random(seed)
    # Faults are dealt like cards, so that every kind comes up equally often.
    deck = []

    def step(kind, table):
        return Step(kind, rng.choice(table[kind].targets), rng.getrandbits(32))

    def changes():
        return [step(rng.choice(list(CHANGES)), CHANGES) for _ in range(rng.randint(1, 2))]

    while True:
        dealt = set()
        for _ in range(rng.randint(1, 4)):
            deck = deck or rng.sample(kinds, len(kinds))
            dealt.add(deck.pop())
        faults = [step(kind, FAULTS) for kind in FAULTS if kind in dealt]
        shortest = max(FAULTS[kind].seconds for kind in dealt)
        yield Wave(changes(), faults, changes(), round(shortest * rng.uniform(1, 2.5), 1))
