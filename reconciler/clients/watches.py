"""The hub of blocking queries that passes, templates and check_restart share. Watches only wake; short reads fetch."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from reconciler.clients.api import Api
from reconciler.clients.http.rate_limits import BLOCKING
from reconciler.clients.http.transport import TIMEOUT, Response
from reconciler.model.back_off import BackOff
from reconciler.model.read import Fault, Unknown

Wake = Callable[[], None]

_WAIT = 120
_QUICK_RETURNS = 3
_GAP = 0.05  # Between two queries of one topic, so that a busy one cannot spin.
_POLL = 0.5  # For topics beyond the budget of blocking queries.
_REDIAL = 0.15  # A local agent's return should be seen at once, and asking costs nothing.


@dataclass(frozen=True, slots=True)
class Topic:
    api: Api
    path: str
    query: tuple[tuple[str, str], ...] = ()
    by_body: bool = False  # Its index also moves with changes that the answer does not show.
    gap: float = _GAP
    bytes_per_second: float = math.inf  # A large answer makes the gap longer.


class Watches:
    """Wakes a topic's followers when it is first reached, when its index moves, and when it fails or recovers."""

    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks = tasks
        self._topics: dict[Wake, frozenset[Topic]] = {}
        self._running: dict[Topic, asyncio.Task[None]] = {}
        self._budget: defaultdict[str, int] = defaultdict(lambda: BLOCKING)
        self._blocking: Counter[str] = Counter()
        self._giving_way: set[Topic] = set()
        self._closed = False

    def follow(self, wake: Wake, topics: Iterable[Topic]) -> None:
        """Replaces what `wake` followed before. Equal topics share one query."""
        self._topics[wake] = frozenset(() if self._closed else topics)
        if not self._topics[wake]:
            del self._topics[wake]
        wanted = {topic for followed in self._topics.values() for topic in followed}
        before, self._giving_way = self._giving_way, {topic for topic in wanted if self._gives_way(topic, wanted)}
        displaced = self._giving_way - before  # Each starts again, or its query would stay parked.
        for topic in (self._running.keys() - wanted) | (self._running.keys() & displaced):
            self._running.pop(topic).cancel()
        for topic in wanted - self._running.keys():
            self._start(topic)

    def _gives_way(self, topic: Topic, topics: Iterable[Topic]) -> bool:
        """Whether quicker topics need the whole budget. One with a long gap loses the least by being polled."""
        source = topic.api.source
        return sum(other.api.source == source and other.gap < topic.gap for other in topics) >= self._budget[source]

    def _start(self, topic: Topic) -> None:
        self._running[topic] = self._tasks.create_task(self._watch(topic), name=f"watch {topic.path}")

    def restart(self, api: Api) -> None:
        """Asks again, and wakes the followers: the queries may be parked on a server that has been cut off."""
        for topic in [topic for topic in self._running if topic.api is api]:
            self._running[topic].cancel()
            self._start(topic)

    def reserve(self, api: Api) -> None:
        """Takes one blocking query out of the budget, for the event stream."""
        self._budget[api.source] -= 1

    def close(self) -> None:
        self._closed = True
        for wake in list(self._topics):
            self.follow(wake, ())

    async def _watch(self, topic: Topic) -> None:
        api = topic.api
        index, seen = 0, None  # The index is 0 while it fails.
        retry, quick_returns = BackOff(2 * _REDIAL, 10.0, jitter=True), 0
        while True:
            has_room = self._blocking[api.source] < self._budget[api.source]
            blocks = bool(index) and has_room and topic not in self._giving_way
            polls, started = bool(index) and not blocks, time.monotonic()
            answer = await self._block(topic, index) if blocks else await api.send("GET", topic.path, dict(topic.query))
            good = answer if isinstance(answer, Response) and answer.status in {200, 404} else None
            latest = api.index(good) if good else 0
            # A restore ends the query early with the old answer, and the next would wait for an index that is gone.
            restored = blocks and latest == index and time.monotonic() - started < _WAIT
            index = 0 if restored else latest
            current = hash(good.body) if good and latest and topic.by_body else latest
            if current != seen:
                seen, quick_returns = current, 0
                for wake in [wake for wake, topics in self._topics.items() if topic in topics]:
                    wake()
            elif blocks and latest and not restored:
                quick_returns += 1
                if quick_returns % (_QUICK_RETURNS + 1):
                    continue  # After a gap the index would have moved again, and the query would never block.
            if latest:
                retry.reset()
                size = len(good.body) if good else 0
                await asyncio.sleep(max(topic.gap, size / topic.bytes_per_second, _POLL if polls else 0))
            elif api.transport.local and isinstance(answer, Unknown) and answer.fault is Fault.UNREACHABLE:
                await asyncio.sleep(_REDIAL)
            else:  # The agent logs each failure. If it lacks a leader, the probe for one ends this wait.
                await asyncio.sleep(retry.next())

    async def _block(self, topic: Topic, index: int) -> Response | Unknown:
        query = {**dict(topic.query), "index": str(index), "wait": f"{_WAIT}s"}
        self._blocking[topic.api.source] += 1
        try:
            # The agent may hold its reply a sixteenth longer than asked.
            return await topic.api.send("GET", topic.path, query, timeout=TIMEOUT + _WAIT * 17 / 16)
        finally:
            self._blocking[topic.api.source] -= 1
