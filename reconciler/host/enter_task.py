"""A program that runs a command in a task's container or chroot: enter_task.py TASK_FOLDER COMMAND...

The command is the task's own, so it gets the task's user and no capability. It runs in a PID namespace of its own:
in the task's, the task could reach this interpreter through /proc, and in the host's it could signal any process.
Nothing is imported after the first `setns`, because files are then the task's.
"""

import ctypes
import os
import re
import sys
import warnings  # noqa: F401  # os.execvpe imports it.
from contextlib import suppress
from pathlib import Path

NO_PROCESS, CANNOT_RUN = 123, 125
PREFIX = "FOR_TASK_"  # Before the name of each variable for the command. Without it, one could act on this program.
_NAMESPACES = ("ipc", "uts", "net", "mnt")
_CLONE_NEWPID = 0x2000_0000
_PR_SET_PDEATHSIG, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 1, 24, 38
_CAPABILITY_VERSION = 0x2008_0522
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _first_process(folder: Path) -> int:
    """Opens the oldest process that has the task's `local` as /local. No other task can pass for that."""
    own, found = (folder / "local").lstat(), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            descriptor = os.open(process, os.O_PATH)
            try:
                if os.path.samestat(os.stat("root/local", dir_fd=descriptor, follow_symlinks=False), own):
                    started = int(_read(descriptor, "stat").rpartition(")")[2].split()[19])
                    found.append((started, int(process.name), os.dup(descriptor)))
            finally:
                os.close(descriptor)
    if not found:
        raise ProcessLookupError(0, "none of its processes can be seen")
    return min(found)[2]


def _read(process: int, name: str) -> str:
    with os.fdopen(os.open(name, os.O_RDONLY, dir_fd=process), "rb") as file:
        return os.fsdecode(file.read())


def _environment(process: int) -> dict[str, str]:
    """Only the image's paths are taken from the process. HAProxy, for one, keeps its own state in the others."""
    paths = re.findall(r"(?:\A|\0)(\w*(?:PATH|HOME))=([^\0]*)", _read(process, "environ"))
    given = {name.removeprefix(PREFIX): value for name, value in os.environ.items() if name.startswith(PREFIX)}
    return {"PATH": _PATH} | dict(paths) | given


def _enter(process: int) -> None:
    status = dict(line.partition(":")[::2] for line in _read(process, "status").split("\n"))
    uid, gid = (int(status[name].split()[1]) for name in ("Uid", "Gid"))
    last_capability = int(Path("/proc/sys/kernel/cap_last_cap").read_bytes())
    root, folder = (os.open(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=process) for name in ("root", "cwd"))
    _call("unshare", _CLONE_NEWPID)
    for namespace in [os.open(f"ns/{name}", os.O_RDONLY, dir_fd=process) for name in _NAMESPACES]:
        _call("setns", namespace, 0)
    os.fchdir(root)
    os.chroot(".")
    os.fchdir(folder)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    for capability in range(last_capability + 1):
        _call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
    os.setgroups([int(group) for group in status["Groups"].split()])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())


def main(folder: str, *command: str) -> int:
    try:
        process = _first_process(Path(folder))
        environment = _environment(process)
        _enter(process)
        if not (child := os.fork()):
            _call("prctl", _PR_SET_PDEATHSIG, 9, 0, 0, 0)
            os.execvpe(command[0], command, environment)
    except OSError as error:
        os.write(2, f"{error.strerror}\n".encode())
        return NO_PROCESS if isinstance(error, ProcessLookupError) else CANNOT_RUN
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
