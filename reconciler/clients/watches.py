"""The hub of blocking queries that passes, templates and check_restart share. Watches only wake; short reads fetch."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from reconciler.clients.api import Api
from reconciler.clients.http.rate_limits import BLOCKING
from reconciler.clients.http.transport import Response
from reconciler.model.read import Fault

Wake = Callable[[], None]

_WAIT = 120
_QUICK_RETURNS = 3
_GAP = 0.05  # Between two queries of one topic, so that a busy one cannot spin.
_POLL = 0.5  # For topics beyond the budget of blocking queries.
_REDIAL = 0.15  # A local agent's return should be seen at once, and asking costs nothing.
_MAX_BACK_OFF = 10.0


@dataclass(frozen=True, slots=True)
class Topic:
    api: Api
    path: str
    query: tuple[tuple[str, str], ...] = ()
    by_body: bool = False  # Its index also moves with changes that the answer does not show.
    gap: float = _GAP


class Watches:
    """Wakes a topic's followers when it is first reached, when its index moves, and when it fails or recovers."""

    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        self._topics: dict[Wake, frozenset[Topic]] = {}
        self._running: dict[Topic, asyncio.Task[None]] = {}
        self._blocking: Counter[str] = Counter()
        self._closed = False

    def follow(self, wake: Wake, topics: Iterable[Topic]) -> None:
        """Replaces what `wake` followed before. Equal topics share one query."""
        self._topics[wake] = frozenset(() if self._closed else topics)
        if not self._topics[wake]:
            del self._topics[wake]
        wanted = {topic for followed in self._topics.values() for topic in followed}
        for topic in self._running.keys() - wanted:
            self._running.pop(topic).cancel()
        for topic in wanted - self._running.keys():
            self._start(topic)

    def _start(self, topic: Topic) -> None:
        self._running[topic] = self._tasks.create_task(self._watch(topic), name=f"watch {topic.path}")

    def restart(self, api: Api) -> None:
        """Asks again, and wakes the followers: the queries may be parked on a server that has been cut off."""
        for topic in [topic for topic in self._running if topic.api is api]:
            self._running[topic].cancel()
            self._start(topic)

    def reserve(self, api: Api) -> None:
        """Takes one blocking query out of the budget, for the event stream."""
        self._blocking[api.source] += 1

    def close(self) -> None:
        self._closed = True
        for wake in list(self._topics):
            self.follow(wake, ())

    async def _watch(self, topic: Topic) -> None:
        api = topic.api
        index, seen = 0, None  # The index is 0 while it fails.
        back_off, quick_returns = _REDIAL, 0
        while True:
            blocks = bool(index) and self._blocking[api.source] < BLOCKING
            polls, started = bool(index) and not blocks, time.monotonic()
            self._blocking[api.source] += blocks
            try:
                query = {**dict(topic.query), **({"index": str(index), "wait": f"{_WAIT}s"} if blocks else {})}
                # The agent may hold its reply a sixteenth longer than asked.
                answer = await api.send("GET", topic.path, query, timeout=10 + blocks * _WAIT * 17 / 16)
            finally:
                self._blocking[api.source] -= blocks
            good = answer if isinstance(answer, Response) and answer.status in {200, 404} else None
            latest = api.index(good) if good else 0
            # A restore ends the query early with the old answer, and the next would wait for an index that is gone.
            restored = blocks and latest == index and time.monotonic() - started < _WAIT
            index = 0 if restored else latest
            if seen != (seen := hash(good.body) if good and latest and topic.by_body else latest):
                quick_returns = 0
                for wake in [wake for wake, topics in self._topics.items() if topic in topics]:
                    wake()
            elif blocks and latest and not restored and (quick_returns := quick_returns + 1) % (_QUICK_RETURNS + 1):
                continue  # After a gap the index would have moved again, and the query would never block.
            if latest:
                back_off = _REDIAL
                await asyncio.sleep(max(topic.gap, _POLL * polls))
            elif api.transport.local and (
                answer.outage if isinstance(answer, Response) else answer.fault is Fault.UNREACHABLE
            ):
                await asyncio.sleep(_REDIAL)
            else:
                back_off = min(back_off * 2, _MAX_BACK_OFF)
                await asyncio.sleep(back_off * random.uniform(0.5, 1))
