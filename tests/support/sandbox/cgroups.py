"""A cgroup for one machine in each version 1 hierarchy, so that its Docker and Nomad see no other's."""

import contextlib
import os
import time
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
# This file in a machine's folder lists its cgroups, one on each line.
CGROUP_LIST = "cgroups"


def hierarchies() -> dict[str, Path]:
    """This process's cgroup in each mounted hierarchy, by mount option: "cpu,cpuacct", "name=systemd" and so on."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {option: ROOT / option.removeprefix("name=") / path.lstrip("/") for _, option, path in rows if option}
    return {option: folder for option, folder in own.items() if folder.is_dir()}


def create(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # A new cpuset is empty, and takes no process.
    for name in ("cpuset.cpus", "cpuset.mems"):
        if (folder / name).exists():
            (folder / name).write_text((folder.parent / name).read_text())
    # By default the whole machine would weigh as much as one thread outside, and starve under load.
    if (shares := folder / "cpu.shares").exists():
        shares.write_text("4096")


def thaw(freezer: Path) -> None:
    """runc freezes a container for a moment now and then, and SIGKILL does not end a frozen process."""
    for folder, _, _ in os.walk(freezer):
        with contextlib.suppress(OSError):
            if (state := Path(folder, "freezer.state")).exists():
                state.write_text("THAWED")


def remove(machine: Path) -> None:
    """Remove a machine's cgroups after its processes were killed. A cgroup is busy until they have all ended."""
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
