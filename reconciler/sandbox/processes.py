"""Finds and ends what a sandbox started.

Nomad's tasks outlive their agent and are adopted by init, so parent IDs alone lose them. Every agent therefore gets a
mark in its environment, unique to it, which all its descendants inherit.

Run as a script, this file is the janitor: it cleans up when its standard input closes, however the owner ended. It
imports only the standard library, so that it starts at once.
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
# In a machine's folder: its cgroups, one a line.
CGROUP_LIST = "cgroups"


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


def thaw(freezer: Path) -> None:
    """runc freezes a container for a moment now and then, and SIGKILL does not end a frozen process."""
    for folder, _, _ in os.walk(freezer):
        with contextlib.suppress(OSError):
            if (state := Path(folder, "freezer.state")).exists():
                state.write_text("THAWED")


def remove_cgroups(machine: Path) -> None:
    """Its processes must have been killed. A cgroup is busy until the last of them has gone."""
    deadline = time.monotonic() + 30
    left = [Path(line) for line in (machine / CGROUP_LIST).read_text().splitlines()]
    while True:
        for top in left:
            thaw(top)
            for folder, _, _ in os.walk(top, topdown=False):
                with contextlib.suppress(OSError):
                    Path(folder).rmdir()
        if not (left := [top for top in left if top.exists()]) or time.monotonic() > deadline:
            return
        time.sleep(0.02)


def remove_folder(folder: Path) -> None:
    # As root, Nomad mounts a tmpfs for each task's secrets.
    points = [line.split()[1].replace("\\040", " ") for line in Path("/proc/mounts").read_text().splitlines()]
    if mounts := [point for point in points if point.startswith(f"{folder}/")]:
        subprocess.run(["umount", "--lazy", *reversed(mounts)], check=False, capture_output=True)
    shutil.rmtree(folder, ignore_errors=True)


class Janitor:
    """A process of its own session, out of Ctrl-C's reach, that ends all below `folder` and then removes it."""

    def __init__(self, folder: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, folder], stdin=subprocess.PIPE, start_new_session=True
        )

    def finish(self) -> None:
        if self._process.returncode is None:
            # A line as well as the end of input: a forked child of the owner may hold the pipe open.
            self._process.communicate(b"\n", timeout=120)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.readline()
    cut_power(Path(sys.argv[1]))
    for listed in Path(sys.argv[1]).glob(f"machine-*/{CGROUP_LIST}"):
        remove_cgroups(listed.parent)
    remove_folder(Path(sys.argv[1]))
