"""Reads the folder of job files. A file that cannot be read never makes its services count as undeclared."""

import hashlib
import logging
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from reconciler.config.files import read_text, stamp
from reconciler.declared.parse.syntax import quoted
from reconciler.declared.parse.translate import translate
from reconciler.declared.private_files import private_folder, require_trusted
from reconciler.model.allocation import NomadNode
from reconciler.model.errors import ConfigError
from reconciler.model.jobs.declared_job import DeclaredJob, Snapshot
from reconciler.model.jobs.declared_task import NomadConfig, Origin

log = logging.getLogger(__name__)

MAX_SIZE = 256 * 1024
MAX_FILES = 1000
_SUFFIXES = {".hcl", ".nomad", ".json"}


def _names(folder: Path) -> list[str]:
    try:
        require_trusted(folder.stat(), folder)
        files = [file for file in folder.iterdir() if not file.name.startswith((".", "#"))]
    except OSError as error:
        first = "name the folder that holds it" if isinstance(error, NotADirectoryError) else "create it"
        fix = f"{first}, or correct --jobs; until then nothing that it declared is removed"
        raise ConfigError(f"{folder}: the jobs folder cannot be read: {error.strerror}; {fix}") from None
    names = sorted(file.name for file in files if file.suffix.lower() in _SUFFIXES)
    if len(names) > MAX_FILES:
        raise ConfigError(f"{folder}: it has more than {MAX_FILES} job files; is this the right folder?")
    return names


def read_job_text(path: Path) -> str:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ConfigError(f"{path}: it is not a regular file; move it out of the jobs folder")
        require_trusted(status, path)
        # Whoever can write the folder of a link's target can replace the target, unless the folder is sticky.
        if path.is_symlink() and not (folder := path.resolve().parent).stat().st_mode & stat.S_ISVTX:
            require_trusted(folder.stat(), folder)
        return read_text(path, MAX_SIZE)
    except OSError as error:
        raise ConfigError(f"{path}: it cannot be read: {error.strerror}; check its path and mode") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


class UniqueNames:
    """Refuses a job name, service ID or template destination that is declared twice."""

    def __init__(self) -> None:
        self._taken: dict[str, Origin] = {}

    def add(self, job: DeclaredJob) -> None:
        unique: dict[str, Origin] = {}
        for what, origin, fix in self._of(job):
            if first := self._taken.get(what) or unique.get(what):
                raise ConfigError(f"{origin}: duplicate {what}, first declared at {first}; {fix}")
            unique[what] = origin
        self._taken |= unique

    @staticmethod
    def _of(job: DeclaredJob) -> Iterable[tuple[str, Origin, str]]:
        yield f"job {quoted(job.name)}", job.origin, "rename one"
        for entry in job.entries:
            for entry_id, name in entry.names.items():
                yield f"service {quoted(name)} ({entry_id})", entry.origin, "give one another name or port"
        for task in job.tasks:
            for template in task.templates:
                its_own = f" of {task.key}" if "${" in template.destination else ""
                if template.in_task_folder and isinstance(config := task.config, NomadConfig):
                    its_own = f" of {'/'.join(filter(None, [config.namespace, config.job, config.group, config.task]))}"
                yield f"destination {template.destination}{its_own}", template.origin, "render each file once"


class JobFolder:
    """Keeps a copy of each file's last good version under `state`, if that is given."""

    def __init__(self, path: Path, state: Path | None = None) -> None:
        self.path = path
        digest = hashlib.sha256(os.fsencode(path.absolute())).hexdigest()[:12]
        self._copies = state and state / f"jobs-{digest}"
        self._good: dict[str, str] | None = None  # Texts, by file name.
        self._translated: dict[tuple[str, str], DeclaredJob | ConfigError] = {}
        self._node: NomadNode | None = None

    def stamps(self) -> object:
        """Returns a value that changes whenever the folder's content may have changed."""
        try:
            return [(name, stamp(self.path / name)) for name in _names(self.path)]
        except ConfigError as error:
            return str(error)

    def read(self, node: NomadNode, *, remember: bool = False) -> Snapshot:
        if node != self._node:
            self._node, self._translated = node, {}
        before = self._load_copies() if self._good is None else self._good
        texts: dict[str, str] = {}
        errors: dict[str, str] = {}
        try:
            names, whole = _names(self.path), True
        except ConfigError as error:
            names, whole, errors[""] = [], False, str(error)
        for name in names:
            try:
                texts[name] = read_job_text(self.path / name)
                self._job(name, texts[name], node)
            except ConfigError as error:
                errors[name] = str(error)

        unique, good = UniqueNames(), {}

        def accept(name: str, text: str) -> None:
            unique.add(self._job(name, text, node))
            good[name] = text

        def fall_back(name: str) -> None:
            with suppress(ConfigError):
                if name in before:
                    accept(name, before[name])

        # Files already in use come first, so that a new file cannot displace one as a duplicate.
        unchanged = {name for name in names if name in errors or texts[name] == before.get(name)}
        for name in sorted(names, key=lambda name: (name not in unchanged, name not in before)):
            if name not in errors:
                try:
                    accept(name, texts[name])
                    continue
                except ConfigError as error:
                    errors[name] = str(error)
            fall_back(name)
        whole = whole and len(good) == len(names)
        # A missing file may have been renamed to the one that cannot be read, so keep its last good version.
        for name in sorted(before.keys() - names) if not whole else ():
            fall_back(name)

        jobs = tuple(self._job(name, good[name], node) for name in sorted(good))
        in_use = {*texts.items(), *good.items()}
        self._translated = {key: job for key, job in self._translated.items() if key in in_use}
        self._good = good
        if remember:
            self._save_copies(good)
        return Snapshot(jobs, tuple(errors[name] for name in sorted(errors)), whole)

    def _job(self, name: str, text: str, node: NomadNode) -> DeclaredJob:
        if (name, text) not in self._translated:
            try:
                self._translated[name, text] = translate(text, self.path / name, node)
            except ConfigError as error:
                self._translated[name, text] = error
        job = self._translated[name, text]
        if isinstance(job, ConfigError):
            raise ConfigError(str(job))
        return job

    def _load_copies(self) -> dict[str, str]:
        if self._copies is None:
            return {}
        try:
            with private_folder(self._copies) as folder:
                return {name: folder.read(name) for name in folder.names()}
        except OSError:
            return {}

    def _save_copies(self, good: dict[str, str]) -> None:
        if self._copies is None:
            return
        try:
            with private_folder(self._copies, create=True) as folder:
                # Delete first, as a write may fail. An outdated copy would make newer services look undeclared.
                for name in folder.names():
                    if folder.read(name) != good.get(name):
                        folder.delete(name)
                for name in good.keys() - folder.names():
                    folder.write(name, good[name])
        except OSError as error:
            fields = {"path": str(self._copies), "cause": error.strerror}
            log.warning("cannot keep the last good job files", extra=fields)


def read_paths(paths: Iterable[Path], node: NomadNode) -> Snapshot:
    """Reads files and folders as if they were one folder. It uses no last good versions."""
    files: dict[Path, None] = {}
    unique, jobs, errors = UniqueNames(), [], []
    for path in paths:
        try:
            files |= {path / name: None for name in _names(path)} if path.is_dir() else {path: None}
        except (ConfigError, OSError) as error:
            errors.append(str(error))
    for file in files:
        try:
            job = translate(read_job_text(file), file, node)
            unique.add(job)
            jobs.append(job)
        except ConfigError as error:
            errors.append(str(error))
    return Snapshot(tuple(jobs), tuple(errors), not errors)
