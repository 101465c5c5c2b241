"""A cgroup for one machine in each version 1 hierarchy, so that its Docker and Nomad see no other's."""

from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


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
