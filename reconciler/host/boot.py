"""Which boot this is, and whether the host is going down. For that, only systemd's answer counts."""

import os
from pathlib import Path

from reconciler.host.child_processes import run
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

# Without D-Bus only root can ask, so the units do that just before the command, and leave the answer here.
_ANSWERS = Path("/run")
_STATES = {"initializing", "starting", "running", "degraded", "maintenance", "stopping", "offline"}
_TIMEOUT = 2.0


def boot_id() -> str:
    """Returns an empty string if the kernel does not provide one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


async def host_stopping() -> FoundOrUnknown[bool]:
    return await _system_is("stopping")


async def host_starting() -> bool:
    """Only for a process that systemd has started."""
    return "INVOCATION_ID" in os.environ and await _system_is("starting") == Found(True)


async def _system_is(wanted: str) -> FoundOrUnknown[bool]:
    state = _state_saved_by_unit()
    if state not in _STATES:
        asked = await run(["systemctl", "is-system-running"], _TIMEOUT)
        if isinstance(asked, Unknown):
            return _unknown(asked.cause)
        # It exits 1 in every state but `running`, and may warn before it answers.
        state = asked.value.output.strip().rpartition("\n")[2]
    return Found(state == wanted) if state in _STATES else _unknown(f"systemctl said {state[:200]!r}")


def _state_saved_by_unit() -> str:
    """The file is named for the invocation, so that an earlier stop's answer is never read as this one's."""
    invocation = os.environ.get("INVOCATION_ID", "")
    try:
        return (_ANSWERS / f"consul-reconciler.{invocation}").read_text().strip() if invocation.isalnum() else ""
    except (OSError, UnicodeError):
        return ""


def _unknown(cause: str) -> Unknown:
    fix = "use the units that `install-units` writes, or run as root"
    return Unknown(Fault.LOCAL, f"could not learn from systemd whether the host is going down: {cause}", fix)
