"""An answer that stands for as long as the index that was read before it has not moved."""

import time
from typing import Generic, TypeVar

from reconciler.clients.api import Api

T = TypeVar("T")
_OLDEST = 600.0  # A change to the token's policy moves no index.


class IndexCache(Generic[T]):
    def __init__(self, api: Api) -> None:
        self._credentials = api.transport.credentials
        self._kept: tuple[object, float, T] | None = None
        self._asked: object = None

    def at(self, *indexes: int) -> T | None:
        """What was kept at these indexes, with this token. 0 stands for an index that is not known."""
        self._asked = (indexes, self._credentials.token())
        if self._kept and all(indexes) and self._kept[0] == self._asked and time.monotonic() < self._kept[1]:
            return self._kept[2]
        self._kept = None
        return None

    def keep(self, value: T) -> None:
        """For the indexes last given to `at`."""
        self._kept = (self._asked, time.monotonic() + _OLDEST, value)
