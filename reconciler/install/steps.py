"""The changes that `install-units` and `setup` make, as values, so a dry run shows exactly what a real run does."""

import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from reconciler.host.atomic_write import replace_file
from reconciler.host.child_processes import child_environment
from reconciler.model.errors import ReconcilerError

_COMMAND_TIMEOUT = 180  # Stopping the units runs their hooks.


@dataclass(frozen=True)
class InstallStep:
    description: str
    action: Callable[[], object] = field(compare=False)
    text: str = ""  # What the step writes, if that is no secret.
    writes_unit: bool = False
    saves_edit: bool = False

    def apply(self) -> None:
        try:
            self.action()
        except (OSError, LookupError, subprocess.SubprocessError, ReconcilerError) as error:
            fix = "fix that and run the command again, which is safe"
            raise ReconcilerError(f"could not {self.description}: {error}; {fix}") from error


def write(path: Path, text: str) -> InstallStep:
    return InstallStep(f"write {path}", lambda: replace_file(path, text.encode(), 0o644), text)


def make_folder(path: Path, mode: int = 0o755, owner: str = "root", group: str = "") -> InstallStep:
    def action() -> None:
        path.mkdir(mode, parents=True, exist_ok=True)
        shutil.chown(path, owner, group or owner)
        path.chmod(mode)

    return InstallStep(f"create {path}/ ({owner}{group and ':'}{group}, {mode:04o})", action)


def link(path: Path, target: Path) -> InstallStep:
    return InstallStep(f"link {path} to {target}", lambda: path.symlink_to(target))


def back_up(path: Path) -> InstallStep:
    copy = path.with_name(f"{path.name}.edited")
    return InstallStep(
        f"save {path}, which was edited, as {copy.name}", lambda: shutil.copy2(path, copy), saves_edit=True
    )


def delete(path: Path) -> InstallStep:
    return InstallStep(
        f"delete {path}", lambda: path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
    )


def run(*argv: str) -> InstallStep:
    def action() -> None:
        done = subprocess.run(argv, env=child_environment(), capture_output=True, timeout=_COMMAND_TIMEOUT, check=False)
        if done.returncode:
            raise subprocess.SubprocessError(done.stderr.decode(errors="replace").strip() or done.returncode)

    return InstallStep(f"run {shlex.join(argv)}", action)
