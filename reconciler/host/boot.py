"""Which boot this is."""

from pathlib import Path


def boot_id() -> str:
    """Empty where the kernel does not say."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
