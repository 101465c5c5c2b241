"""The files of deploy/ that are packed into the wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def shipped(folder: str) -> Path:
    packed = _PACKAGE / "deploy" / folder
    return packed if packed.is_dir() else _PACKAGE.parent / "deploy" / folder
