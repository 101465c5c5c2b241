"""Tells whether this host's Nomad client runs, by the lock that it holds on its state file.

A client that is restarted is down for only a tenth of a second. One that starts waits 5 s for the lock.
"""

import asyncio
import fcntl
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

LONGEST_HOLD = 1.0
_RETRY = 15.0


def client_is_down(state_file: str) -> bool:
    with suppress(OSError), Path(state_file).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


@asynccontextmanager
async def client_down(state_file: str) -> AsyncIterator[None]:
    """Waits until the client is down, and keeps the next one waiting until the block ends, a second at most."""
    loop, down, done = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def hold() -> None:
        while not done.is_set():
            with suppress(OSError, RuntimeError), Path(state_file).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                loop.call_soon_threadsafe(down.set)
                done.wait(LONGEST_HOLD)
                return
            done.wait(_RETRY)

    threading.Thread(target=hold, name="nomad-lock", daemon=True).start()  # A wait for a lock cannot be cancelled.
    try:
        await down.wait()
        yield
    finally:
        done.set()
