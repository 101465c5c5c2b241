"""Which boot this is."""

from pathlib import Path


def boot_id() -> str:
    """Returns an empty string if the kernel does not provide one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
