"""Caches an answer until the index that was read before it changes."""

import time
from typing import Generic, TypeVar

from reconciler.clients.api import Api

T = TypeVar("T")
_MAX_AGE = 600.0  # A change to the token's policy moves no index.


class IndexCache(Generic[T]):
    def __init__(self, api: Api) -> None:
        self._credentials = api.transport.credentials
        self._kept: tuple[object, float, T] | None = None
        self._asked: object = None

    def at(self, *indexes: int) -> T | None:
        """Returns the value cached for these indexes and the current token, if any. An index of 0 means unknown."""
        self._asked = (indexes, self._credentials.token())
        if self._kept and all(indexes) and self._kept[0] == self._asked and time.monotonic() < self._kept[1]:
            return self._kept[2]
        self._kept = None
        return None

    def keep(self, value: T) -> None:
        """Caches the value for the indexes last given to `at`."""
        self._kept = (self._asked, time.monotonic() + _MAX_AGE, value)
