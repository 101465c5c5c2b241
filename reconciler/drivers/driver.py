"""The interface of a driver. No method raises: a failure is an `Unknown` with its cause."""

from collections.abc import Sequence
from typing import Protocol

from reconciler.core.read import Fault, Found, Listing, Unknown
from reconciler.host.processes import Exit

QUERY_TIMEOUT = 10.0
RESTART_TIMEOUT = 180.0  # systemd allows 90 s to stop and as much to start.


class Driver(Protocol):
    async def running(self) -> Listing[bool]: ...

    async def exec(self, argv: Sequence[str], timeout: float) -> Listing[Exit]:
        """Run a command inside the task. Any exit, and a timeout, is `Found`."""

    async def signal(self, name: str) -> Listing[None]:
        """`name` is as in `SIGHUP`."""

    async def restart(self) -> Listing[None]: ...


def succeeded(what: str, result: Listing[Exit]) -> Listing[None]:
    if isinstance(result, Unknown):
        return result
    return Found(None) if result.value.ok else Unknown(Fault.LOCAL, f"{what} {result.value}")
