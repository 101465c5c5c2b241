"""What a daemon lets go of. benchmarks/churn_memory.py measures the whole."""

import asyncio
import os
from pathlib import Path

from reconciler.clients.agents import connect
from reconciler.clients.nomad_events import EventStream
from reconciler.config.loading import load_settings
from tests.support.certificates import make_tls

STREAMS = 10


def open_files():
    return len(list(Path("/proc/self/fd").iterdir()))


def test_an_event_stream_that_is_replaced_leaves_no_tls_connection_open(new_sandbox, tmp_path, monkeypatch):
    for name, value in new_sandbox(tls=make_tls(tmp_path)).environment().items():
        monkeypatch.setenv(name, value)

    async def left_open():
        async with (
            connect(load_settings(Path(os.devnull), {})) as agents,
            asyncio.timeout(60),
            asyncio.TaskGroup() as tasks,
        ):
            opened, before = asyncio.Event(), open_files()
            stream = EventStream(agents.nomad, tasks, lambda _: None, lambda: stream.failed or opened.set())
            stream.follow(["Job:web"])
            for _ in range(STREAMS):
                opened.clear()
                stream.restart()
                await opened.wait()
            count = open_files() - before
            stream.follow([])
        return count

    assert asyncio.run(left_open()) < STREAMS / 2
