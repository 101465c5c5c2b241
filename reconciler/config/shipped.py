"""The files of deploy/ that are packed into the wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def shipped(folder: str) -> Path:
    packed = _PACKAGE / "deploy" / folder
    return packed if packed.is_dir() else _PACKAGE.parent / "deploy" / folder


def policy_names() -> list[str]:
    return sorted(path.stem for path in shipped("policies").glob("*.hcl"))


def policy_rules(name: str) -> str:
    return (shipped("policies") / f"{name}.hcl").read_text(encoding="utf-8")
