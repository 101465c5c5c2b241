"""Judges the record of the witness that runs on the host. Neither asks the product, or Nomad, what is alive."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise


@dataclass(frozen=True)
class Sample:
    """It holds until the next one."""

    boot: str
    at: float  # On the host's monotonic clock.
    nomad_gone: bool  # The host is going down, and Nomad has stopped.
    listed: frozenset[str] | None  # None while the catalog cannot be read.
    offered: frozenset[str]  # Listed, with no critical check.
    answering: frozenset[str]


@dataclass(frozen=True)
class Record:
    samples: tuple[Sample, ...]

    @classmethod
    def parse(cls, text):
        samples = []
        for line in text.splitlines():
            with suppress(json.JSONDecodeError):  # Cut short by a power cut, or still being written.
                fields = json.loads(line).items()
                samples.append(Sample(**{k: frozenset(v) if isinstance(v, list) else v for k, v in fields}))
        return cls(tuple(samples))

    def of_boot(self, boot):
        return Record(tuple(sample for sample in self.samples if sample.boot == boot))

    def harmed(self, now, *, grace):
        """The entries that left the catalog although their services went on answering.

        Nomad removes an entry just before it ends the task, so a service that is silent within `grace` is not counted.
        Nor is one that went at shutdown after Nomad had stopped.
        """
        harmed = set()
        for boot, group in groupby(self.samples, lambda sample: sample.boot):
            samples = list(group)
            end = now if boot == self.samples[-1].boot else samples[-1].at
            for before, after in pairwise(sample for sample in samples if sample.listed is not None):
                lost = set() if after.nomad_gone else (before.listed - after.listed) & after.answering
                for entry in lost:
                    silent = (s.at for s in samples if s.at > after.at and entry not in s.answering)
                    if next(silent, end) - after.at > grace:
                        harmed.add(entry)
        return harmed

    def seconds_offered_dead(self):
        """For each entry of one boot, how long Consul offered it while nothing answered, up to the last sample."""
        seconds = {}
        for sample, following in pairwise(self.samples):
            for entry in sample.offered - sample.answering:
                seconds[entry] = seconds.get(entry, 0) + following.at - sample.at
        return seconds
