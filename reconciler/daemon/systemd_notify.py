"""systemd's notify protocol, and its watchdog."""

import asyncio
import os
import socket
from contextlib import suppress

_FEEDS_PER_PERIOD = 10  # With the usual two, a pause of half the period could end the daemon.


def notify(message: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            channel.sendto(message.encode(), "\0" + path[1:] if path.startswith("@") else path)


async def feed_watchdog() -> None:
    """Runs on the event loop, so that systemd restarts the daemon if the loop is stuck, but not if an agent is down."""
    period, pid = os.environ.get("WATCHDOG_USEC", ""), os.environ.get("WATCHDOG_PID", str(os.getpid()))
    while period.isdigit() and int(period) and pid == str(os.getpid()):
        notify("WATCHDOG=1")
        await asyncio.sleep(int(period) / 1e6 / _FEEDS_PER_PERIOD)
