"""Child processes: bounded in time and output, and given none of this process's credentials."""

import asyncio
import os
import re
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any, NamedTuple

from reconciler.host.waiting import happens
from reconciler.model.duration import format_duration
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

OUTPUT_LIMIT = 4096  # What Consul keeps of a check's output.
_WITHHELD = re.compile(
    r"\A(CONSUL_|NOMAD_|VAULT_|WATCHDOG_|LISTEN_|NOTIFY_SOCKET|CREDENTIALS_DIRECTORY)|TOKEN|SECRET|PASSWORD", re.I
)
_OUTPUT_WAIT = 0.1  # A child left in the background may hold the pipe open for ever.
_KILL_WAIT = 2.0  # A process in uninterruptible sleep outlives SIGKILL.


@dataclass(frozen=True, slots=True)
class Exit:
    code: int  # Negative for a signal.
    output: str  # Standard output and error together; the end of it, if it was over the limit.
    timed_out_after: float | None = None

    @property
    def ok(self) -> bool:
        return self.code == 0 and self.timed_out_after is None

    @property
    def ending(self) -> str:
        """Describes how it ended, without the output, which may hold secrets."""
        if self.timed_out_after is not None:
            return f"timed out after {format_duration(self.timed_out_after)}"
        return f"exited with {self.code}" if self.code >= 0 else f"was ended by signal {-self.code}"

    def __str__(self) -> str:
        last_line = self.output.strip().rpartition("\n")[2][:200]
        return f"{self.ending}: {last_line}" if last_line else self.ending


class User(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]
    env: Mapping[str, str]  # HOME and the like.


def child_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _WITHHELD.search(name)} | dict(extra or {})


class _Child(asyncio.SubprocessProtocol):
    def __init__(self, limit: int) -> None:
        self.limit, self.output = limit, b""
        self.exited, self.closed = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        self.output = (self.output + data)[-self.limit :]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.closed.set()

    def process_exited(self) -> None:
        self.exited.set()


async def run(
    argv: Sequence[str],
    timeout: float,
    env: Mapping[str, str] | None = None,
    limit: int = OUTPUT_LIMIT,
    user: User | None = None,
) -> FoundOrUnknown[Exit]:
    """Unknown if it could not be started. A timeout or a cancellation kills its whole process group."""
    ids: dict[str, Any] = {}
    if user and (user.uid, user.gid) != (os.geteuid(), os.getegid()):
        if os.geteuid() != 0:
            fix = "run as root, as `install-units --jobs` sets up"
            return Unknown(Fault.LOCAL, f"cannot run {argv[0]} as user {user.uid}", fix)
        ids = {"user": user.uid, "group": user.gid, "extra_groups": user.groups}
    try:
        transport, child = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Child(limit),
            *argv,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            env=child_environment(env),
            start_new_session=True,
            **ids,
        )
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        return Unknown(Fault.LOCAL, f"cannot run {argv[0]}: {why}", "check the command's path and mode")
    try:
        in_time = await happens(child.exited, timeout)
        if in_time:
            await happens(child.closed, _OUTPUT_WAIT)
    finally:
        try:
            if not child.exited.is_set():
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(transport.get_pid(), signal.SIGKILL)
                await happens(child.exited, _KILL_WAIT)
        finally:
            with suppress(PermissionError):
                transport.close()
    code = transport.get_returncode()
    output = child.output.decode(errors="replace")
    return Found(Exit(-signal.SIGKILL if code is None else code, output, None if in_time else timeout))
