"""Turns the drain unit on. It drains only when it stops with the host, so starting it does nothing to the node."""

from pathlib import Path

from reconciler.install import units
from reconciler.install.steps import InstallStep, link, make_folder

_UNIT = Path("/etc/systemd/system") / units.DRAIN
_WANTS = _UNIT.with_name("multi-user.target.wants")


def is_on() -> bool:
    return units.is_enabled(units.DRAIN) or units.is_active(units.DRAIN)


def enable_steps() -> list[InstallStep]:
    """With a link, since systemd does not run while an image is being built."""
    if units.is_enabled(units.DRAIN):
        return []
    return [*([] if _WANTS.is_dir() else [make_folder(_WANTS)]), link(_WANTS / units.DRAIN, _UNIT)]


def start_steps() -> list[InstallStep]:
    return [] if units.is_active(units.DRAIN) else units.systemctl("start", units.DRAIN)
