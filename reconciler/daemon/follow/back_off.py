"""How long to wait before a pass that failed is tried again."""

_FIRST = 0.5


class BackOff:
    def __init__(self, longest: float) -> None:
        self._longest, self._wait = longest, _FIRST / 2

    def next(self) -> float:
        self._wait = min(self._wait * 2, self._longest)
        return self._wait

    def reset(self) -> float:
        """Returns the longest wait."""
        self._wait = _FIRST / 2
        return self._longest
