"""Finds and ends what a sandbox started.

Nomad's tasks outlive their agent and are adopted by init, so parent IDs alone lose them. Every agent therefore gets a
mark in its environment, unique to it, which all its descendants inherit.

Run as a script, this file is the clean-up process. It acts when its standard input closes, so it works even if the
sandbox's owner is killed. It imports only the standard library, so that it starts quickly.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

MARK = "SANDBOX_OWNER"


def clean_environment() -> dict[str, str]:
    """This process's environment, without whatever could lead to a real cluster."""
    foreign = ("CONSUL_", "NOMAD_", "VAULT_", "NOTIFY_SOCKET", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
    return {name: value for name, value in os.environ.items() if not name.upper().startswith(foreign)}


def marked(folder: Path) -> set[int]:
    """The living processes whose mark is `folder` or lies below it, and their descendants."""
    mark = os.fsencode(f"\0{MARK}={folder}")
    found: set[int] = set()
    parents: dict[int, int] = {}
    for process in Path("/proc").iterdir():
        if not process.name.isdigit():
            continue
        with contextlib.suppress(OSError, ValueError):
            state, parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state == b"Z":
                continue
            parents[int(process.name)] = int(parent)
            environment = b"\0" + (process / "environ").read_bytes()
            if mark + b"\0" in environment or mark + b"/" in environment:
                found.add(int(process.name))
    while children := {pid for pid, parent_id in parents.items() if parent_id in found} - found:
        found |= children
    return found


def send(pids: set[int], signum: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signum)


def cut_power(*folders: Path) -> None:
    """Kill the marked processes. All are frozen first, so that none sees another die and reports it."""
    frozen: set[int] = set()
    while fresh := set().union(*map(marked, folders)) - frozen:
        send(fresh, signal.SIGSTOP)
        frozen |= fresh
    send(frozen, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while any(map(_holds_files, frozen)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _holds_files(pid: int) -> bool:
    # A dying process's sockets close with its last thread, which may be after it shows as a zombie.
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return "State:\tZ" not in status or "Threads:\t1\n" not in status


def remove_folder(folder: Path) -> None:
    # As root, Nomad mounts a tmpfs for each task's secrets.
    points = [line.split()[1].replace("\\040", " ") for line in Path("/proc/mounts").read_text().splitlines()]
    if mounts := [point for point in points if point.startswith(f"{folder}/")]:
        subprocess.run(["umount", "--lazy", *reversed(mounts)], check=False, capture_output=True)
    shutil.rmtree(folder, ignore_errors=True)


class CleanupProcess:
    """Runs `script`, which kills a sandbox's processes and deletes its folder. Ctrl-C does not reach its session."""

    def __init__(self, script: Path, folder: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script, folder], stdin=subprocess.PIPE, start_new_session=True
        )

    def finish(self) -> None:
        if self._process.returncode is None:
            # Send a line too, because a forked child of the owner may hold the pipe open.
            self._process.communicate(b"\n", timeout=120)


def wait_for_owner() -> None:
    """Block until the sandbox's owner calls `CleanupProcess.finish` or ends."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.readline()


if __name__ == "__main__":
    wait_for_owner()
    cut_power(Path(sys.argv[1]))
    remove_folder(Path(sys.argv[1]))
