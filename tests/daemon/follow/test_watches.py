"""Which topics get the blocking queries. The agent is a stand-in that never changes, on a virtual clock."""

import asyncio
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import async_solipsism
import pytest

from reconciler.clients.http.rate_limits import BLOCKING
from reconciler.clients.http.transport import Response
from reconciler.clients.watches import Topic, Watches


@pytest.mark.parametrize("streams", [0, 1])
def test_a_slow_topic_gives_its_blocking_query_to_quicker_ones_and_takes_it_back(streams):
    seen = SimpleNamespace(parked=set(), polled=[])

    async def send(_method, path, query, **_):
        if "index" in query:
            seen.parked.add(path)
            try:
                await asyncio.Future()
            finally:
                seen.parked.remove(path)
        seen.polled.append(path)
        return Mock(Response, status=200, body=b"[]")

    async def play():
        api, of_slow, of_quick = Mock(source="consul", send=send, index=lambda _: 7), Mock(), Mock()
        quick = {f"/quick/{n}" for n in range(BLOCKING - streams)}
        async with asyncio.TaskGroup() as tasks:
            with closing(Watches(tasks)) as watches:
                if streams:
                    watches.reserve(api)
                watches.follow(of_slow, [Topic(api, "/slow", gap=1.0)])
                await asyncio.sleep(5)
                assert seen.parked == {"/slow"}

                watches.follow(of_quick, [Topic(api, path) for path in quick])
                await asyncio.sleep(5)
                assert seen.parked == quick and seen.polled.count("/slow") > 3

                watches.follow(of_quick, [])
                await asyncio.sleep(5)
                assert seen.parked == {"/slow"}

    with closing(async_solipsism.EventLoop()) as loop:
        loop.run_until_complete(play())
