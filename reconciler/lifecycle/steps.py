"""The changes that an installation makes to a host, as values: a dry run shows the very steps that a real one takes."""

import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from reconciler.core.errors import ReconcilerError
from reconciler.host.processes import child_environment

_PATIENCE = 180  # Stopping the units runs their hooks.


@dataclass(frozen=True)
class Write:
    path: Path
    text: str

    def __str__(self) -> str:
        return f"write {self.path}"

    def take(self) -> None:
        # systemd must never read half a unit, and ignores hidden files.
        draft = self.path.with_name(f".{self.path.name}.new")
        try:
            with draft.open("w", encoding="utf-8") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(self.text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class MakeFolder:
    path: Path
    mode: int = 0o755
    owner: str = "root"

    def __str__(self) -> str:
        return f"create {self.path}/ ({self.owner}, {self.mode:04o})"

    def take(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.path.chmod(self.mode)
        shutil.chown(self.path, self.owner, self.owner)


@dataclass(frozen=True)
class Link:
    path: Path
    target: Path

    def __str__(self) -> str:
        return f"link {self.path} to {self.target}"

    def take(self) -> None:
        self.path.symlink_to(self.target)


@dataclass(frozen=True)
class SetAside:
    path: Path

    @property
    def copy(self) -> Path:
        return self.path.with_name(f"{self.path.name}.edited")

    def __str__(self) -> str:
        return f"save {self.path}, which was edited, as {self.copy.name}"

    def take(self) -> None:
        shutil.copy2(self.path, self.copy)


@dataclass(frozen=True)
class Delete:
    path: Path

    def __str__(self) -> str:
        return f"delete {self.path}"

    def take(self) -> None:
        if self.path.is_dir() and not self.path.is_symlink():
            self.path.rmdir()
        else:
            self.path.unlink()


@dataclass(frozen=True)
class Run:
    argv: tuple[str, ...]

    def __str__(self) -> str:
        return f"run {shlex.join(self.argv)}"

    def take(self) -> None:
        environment = child_environment()
        done = subprocess.run(self.argv, env=environment, capture_output=True, timeout=_PATIENCE, check=False)
        if done.returncode:
            raise subprocess.SubprocessError(done.stderr.decode(errors="replace").strip() or done.returncode)


Step: TypeAlias = Write | MakeFolder | Link | SetAside | Delete | Run


def take(step: Step) -> None:
    try:
        step.take()
    except (OSError, LookupError, subprocess.SubprocessError) as error:
        raise ReconcilerError(f"could not {step}: {error}; mend that and run it again, which is safe") from error
