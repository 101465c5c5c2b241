"""A TCP relay between a daemon and its agents, which counts what passes. It holds nothing back, so streams flow."""

import asyncio
import contextlib
import re
import resource
import threading
from collections import Counter
from urllib.parse import urlsplit

_VARIABLES = {"nomad": "NOMAD_ADDR", "consul": "CONSUL_HTTP_ADDR"}
_REQUEST_LINE = re.compile(rb"(?:GET|PUT|POST|DELETE) /\S* HTTP/1\.1\r\n")
_BLOCKING_QUERY = re.compile(rb"GET (/[^?\s]*)\?\S*\bwait=(\d+)s")


class Relay:
    """Give a daemon `relay.env` in place of `env`.

    With `copies`, the agents get each connection that many times, and so do the work of that many daemons. The answers
    to the extra copies are thrown away, and are not counted.
    """

    def __init__(self, env, copies=1):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.env, self._copies = dict(env), copies
        self._counts = Counter({(agent, what): 0 for agent in _VARIABLES for what in ("requests", "bytes")})
        self._waits = {agent: {} for agent in _VARIABLES}
        self._listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="relay", daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._listening.wait(30), "the relay did not start"
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def reset(self):
        self._counts = Counter(dict.fromkeys(self._counts, 0))

    def requests(self, *agents):
        return sum(self._counts[agent, "requests"] for agent in agents or _VARIABLES)

    def renewals(self, agent):
        """How many blocking queries a second time out and are sent again, while nothing changes."""
        return sum(1 / int(wait) for wait in self._waits[agent].values())

    def bytes_read(self):
        """Of the answers, with their headers."""
        return sum(self._counts[agent, "bytes"] for agent in _VARIABLES)

    async def _serve(self):
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        async with contextlib.AsyncExitStack() as servers:
            for agent, variable in _VARIABLES.items():
                server = await asyncio.start_server(self._handler(agent, urlsplit(self.env[variable])), "127.0.0.1")
                servers.callback(server.close)
                self.env[variable] = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            self._listening.set()
            await self._closing.wait()

    def _handler(self, agent, target):
        async def ask(reader, writers):
            while data := await reader.read(1 << 16):
                self._counts[agent, "requests"] += len(_REQUEST_LINE.findall(data))
                self._waits[agent].update(_BLOCKING_QUERY.findall(data))
                for writer in writers:
                    writer.write(data)

        async def answer(reader, writer):
            while data := await reader.read(1 << 16):
                self._counts[agent, "bytes"] += len(data)
                writer.write(data)
                await writer.drain()

        async def handle(reader, writer):
            with contextlib.ExitStack() as opened, contextlib.suppress(OSError, asyncio.CancelledError):
                opened.callback(writer.close)
                upstream_reader, upstream = await asyncio.open_connection(target.hostname, target.port)
                opened.callback(upstream.close)
                writers = [upstream]
                for _ in range(self._copies - 1):
                    # The plain protocol ignores what it receives.
                    copy, _ = await self._loop.create_connection(asyncio.Protocol, target.hostname, target.port)
                    opened.callback(copy.close)
                    writers.append(copy)
                directions = [
                    asyncio.create_task(ask(reader, writers)),
                    asyncio.create_task(answer(upstream_reader, writer)),
                ]
                for direction in directions:
                    opened.callback(direction.cancel)
                ended, _ = await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*ended)

        return handle
