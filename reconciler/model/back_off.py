"""How long to wait before something that failed is tried again."""

import random


class BackOff:
    """Each wait is twice the last. Jitter takes up to half off it, so that a fleet does not retry in step."""

    def __init__(self, first: float, longest: float, *, jitter: bool = False) -> None:
        self._first, self._longest, self._jitter = first, longest, jitter
        self._wait = 0.0

    def next(self) -> float:
        self._wait = min(max(self._wait * 2, self._first), self._longest)
        return self._wait * random.uniform(0.5, 1) if self._jitter else self._wait

    def reset(self) -> None:
        self._wait = 0.0
