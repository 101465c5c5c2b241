"""Nomad's own service registry, as one pass read it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Registry:
    pass
