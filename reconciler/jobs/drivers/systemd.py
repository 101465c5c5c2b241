"""The `systemd` driver: reaches a task that is a systemd unit."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from reconciler.host.child_processes import Exit, User, run
from reconciler.jobs.drivers.driver import QUERY_TIMEOUT, RESTART_TIMEOUT, succeeded
from reconciler.jobs.drivers.users import find_user
from reconciler.model.jobs.declared_task import SystemdConfig
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

_SYSTEMCTL = ("systemctl", "--no-ask-password")
_RUNNING = {"active", "reloading", "refreshing"}
_STOPPED = {"inactive", "failed", "activating", "deactivating"}
# The user namespace is left out: from outside it, the IDs that /proc shows are the right ones to use.
_NAMESPACES = {"mnt": "--mount", "net": "--net", "pid": "--pid", "ipc": "--ipc", "uts": "--uts", "cgroup": "--cgroup"}


@dataclass(frozen=True, slots=True)
class SystemdDriver:
    config: SystemdConfig
    env: Mapping[str, str]
    user: str = ""

    async def running(self) -> FoundOrUnknown[bool]:
        shown = await self._show()
        if isinstance(shown, Unknown):
            return shown
        state, loaded = shown.value.get("ActiveState"), shown.value.get("LoadState")
        if state in _RUNNING:
            return Found(True)
        if loaded == "not-found":
            return Unknown(Fault.LOCAL, f"systemd has no unit {self.config.unit}", "install it, or correct `unit`")
        if state in _STOPPED:
            return Found(False)
        return Unknown(Fault.LOCAL, f"systemd gives {self.config.unit} the state {state}")

    async def exec(self, argv: Sequence[str], timeout: float) -> FoundOrUnknown[Exit]:
        shown = await self._show()
        if isinstance(shown, Unknown):
            return shown
        pid = shown.value.get("MainPID", "0")
        if pid == "0":
            return Unknown(Fault.LOCAL, f"{self.config.unit} has no main process, so the script cannot enter it")
        if isinstance(found := await find_user(self.user), Unknown):
            return found
        user = found.value
        try:
            entering = _entering(pid, user)
        except OSError as error:
            fix = "run as root, as `install-units --jobs` sets up" if isinstance(error, PermissionError) else ""
            return Unknown(Fault.LOCAL, f"cannot enter {self.config.unit}: {error.strerror}", fix)
        return await run([*entering, *argv], timeout, {**user.env, **self.env} if user else self.env)

    async def signal(self, name: str) -> FoundOrUnknown[None]:
        # systemd 252 renamed the option to --kill-whom, of which this is still a prefix.
        result = await self._systemctl(QUERY_TIMEOUT, "kill", "--kill-who=main", f"--signal={name}")
        return succeeded(f"systemctl kill {self.config.unit}", result)

    async def restart(self) -> FoundOrUnknown[None]:
        # `restart` would also start a unit that an operator has just stopped.
        result = await self._systemctl(RESTART_TIMEOUT, "try-restart")
        return succeeded(f"systemctl try-restart {self.config.unit}", result)

    async def _show(self) -> FoundOrUnknown[dict[str, str]]:
        result = await self._systemctl(QUERY_TIMEOUT, "show", "--property=LoadState,ActiveState,MainPID")
        if isinstance(result, Unknown):
            return result
        if not result.value.ok:
            return Unknown(Fault.LOCAL, f"systemctl show {self.config.unit} {result.value}")
        return Found(dict(line.partition("=")[::2] for line in result.value.output.splitlines()))

    async def _systemctl(self, timeout: float, *arguments: str) -> FoundOrUnknown[Exit]:
        return await run([*_SYSTEMCTL, *arguments, "--", self.config.unit], timeout)


def _entering(pid: str, user: User | None) -> list[str]:
    """Returns a command prefix that enters a process's namespaces, root and folder, as `user` or else as its own."""
    process, own = Path("/proc", pid), Path("/proc/self")
    status = dict(line.partition(":")[::2] for line in (process / "status").read_text(errors="replace").splitlines())
    uid, gid, groups = status["Uid"].split()[1], status["Gid"].split()[1], status["Groups"].split()
    if user:
        uid, gid, groups = str(user.uid), str(user.gid), list(map(str, user.groups))
    # Enter only the namespaces that differ, because even entering one's own takes privileges.
    nsenter = [
        flag
        for name, flag in _NAMESPACES.items()
        if (own / "ns" / name).exists() and not (process / "ns" / name).samefile(own / "ns" / name)
    ]
    if "--mount" in nsenter or not (process / "root").samefile("/"):
        nsenter.append("--root")
    if int(uid) != os.geteuid():
        nsenter.append(f"--setuid={uid}")
    setpriv = []
    # setpriv runs first: nsenter would drop the supplementary groups, and after it setpriv is the task's own file.
    if int(gid) != os.getegid():
        setpriv += [f"--regid={gid}", "--keep-groups"]
    if set(map(int, groups)) != set(os.getgroups()):
        setpriv[1 if setpriv else 0 :] = [f"--groups={','.join(groups)}" if groups else "--clear-groups"]
    entering = ["nsenter", f"--target={pid}", "--wd", *nsenter, "--"]
    return ["setpriv", *setpriv, "--", *entering] if setpriv else entering
