"""The interface of a driver. No method raises: a failure is an `Unknown` with its cause."""

from collections.abc import Sequence
from typing import Protocol

from reconciler.host.child_processes import Exit
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

QUERY_TIMEOUT = 10.0
RESTART_TIMEOUT = 180.0  # systemd allows 90 s to stop and as much to start.


class Driver(Protocol):
    async def running(self) -> FoundOrUnknown[bool]: ...

    async def exec(self, argv: Sequence[str], timeout: float) -> FoundOrUnknown[Exit]:
        """Run a command inside the task. Any exit, and a timeout, is `Found`."""

    async def signal(self, name: str) -> FoundOrUnknown[None]:
        """`name` is as in `SIGHUP`."""

    async def restart(self) -> FoundOrUnknown[None]: ...


def succeeded(what: str, result: FoundOrUnknown[Exit]) -> FoundOrUnknown[None]:
    if isinstance(result, Unknown):
        return result
    return Found(None) if result.value.ok else Unknown(Fault.LOCAL, f"{what} {result.value}")
