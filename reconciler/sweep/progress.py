"""How far a pass has come. The commands draw it, and the daemon logs it."""

from collections.abc import Awaitable, Callable, Collection, Hashable
from dataclasses import dataclass
from typing import TypeVar

from reconciler.clients.http.rate_limits import for_each
from reconciler.model.read import Unknown

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")


@dataclass(slots=True)
class Progress:
    step: str = ""  # Empty while there is nothing to wait for.
    done: int = 0
    total: int | None = None

    def begin(self, step: str, total: int | None = None) -> None:
        self.step, self.done, self.total = step, 0, total

    async def for_each(self, step: str, keys: Collection[K], ask: Callable[[K], Awaitable[R]]) -> dict[K, R | Unknown]:
        async def counted(key: K) -> R:
            answer = await ask(key)
            self.done += 1
            return answer

        self.begin(step, len(keys))
        return await for_each(keys, counted)
