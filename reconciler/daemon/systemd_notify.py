"""systemd's notify protocol, and its watchdog."""

import asyncio
import os
import socket
from contextlib import suppress


def notify(message: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            channel.sendto(message.encode(), "\0" + path[1:] if path.startswith("@") else path)


async def feed_watchdog() -> None:
    """From the event loop, so that a loop that is stuck gets the daemon restarted. An agent's outage does not."""
    period, pid = os.environ.get("WATCHDOG_USEC", ""), os.environ.get("WATCHDOG_PID", str(os.getpid()))
    while period.isdigit() and int(period) and pid == str(os.getpid()):
        notify("WATCHDOG=1")
        await asyncio.sleep(int(period) / 2e6)
