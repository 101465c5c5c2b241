"""Reads the folder of job files. A file that cannot be read never makes its services count as undeclared."""

import errno
import hashlib
import json
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from reconciler.config.files import Stamp, read_text, stamp
from reconciler.declared.parse.errors import BrokenFileError, quoted
from reconciler.declared.parse.syntax import VAR_FILE_SUFFIX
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
_WITH_INPUTS = "\0"  # Begins a saved copy that is more than a text. No job file begins with it.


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


def _stray_var_files(folder: Path, names: Iterable[str]) -> tuple[str, ...]:
    """Only warnings: deleting a job file but not its var file must still undeclare its services."""
    expected = [Path(name).with_suffix(VAR_FILE_SUFFIX).name for name in names]
    with suppress(OSError):  # _names reports a folder that cannot be read.
        return tuple(
            f"{file}: it is not read, because no job file has its name; {_rename(file.name, expected)}, or delete it"
            for file in sorted(folder.glob("[!.#]*"))
            if file.suffix.lower() == VAR_FILE_SUFFIX and file.name not in expected
        )
    return ()


def _rename(name: str, expected: list[str]) -> str:
    alike = (other for other in expected if other.partition(".")[0] == name.partition(".")[0])
    return f"name it {next(alike, f'as its job file, but ending in {VAR_FILE_SUFFIX}')}"


def read_job_text(path: Path) -> str:
    with _trusted(path):
        return read_text(path, MAX_SIZE)


@contextmanager
def _trusted(path: Path, *, any_folder: bool = False) -> Iterator[None]:
    """Checks who can write the file, and turns the errors of reading it into ConfigError."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            fix = "name a file" if any_folder else "move it out of the jobs folder"
            raise ConfigError(f"{path}: it is not a regular file; {fix}")
        require_trusted(status, path)
        # Whoever can write the folder of a link's target can replace the target, unless the folder is sticky.
        folders = [path.resolve().parent] * (any_folder or path.is_symlink()) + [path.parent] * any_folder
        for folder in folders:
            if not folder.stat().st_mode & stat.S_ISVTX:
                require_trusted(folder.stat(), folder)
        yield
    except OSError as error:
        raise ConfigError(f"{path}: it cannot be read: {error.strerror}; check its path and mode") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


class _Inputs:
    """Reads a job file's var file, and the files that it names in `file()`."""

    def __init__(self, stamps: dict[Path, Stamp]) -> None:
        self.texts: dict[str, str | None] = {}
        self._stamps = stamps

    def __call__(self, path: Path) -> str | None:
        if str(path) not in self.texts:
            self._stamps.setdefault(path, stamp(path))
            try:
                self.texts[str(path)] = self._read(path)
            except ConfigError:
                self._stamps.setdefault(path.parent, stamp(path.parent))  # The fix may be the folder's mode.
                raise
        return self.texts[str(path)]

    @staticmethod
    def _read(path: Path) -> str | None:
        # A var file that cannot be read must not count as absent: the defaults may name other services.
        if stamp(path) == (errno.ENOENT,) and not path.is_symlink():
            return None
        with _trusted(path, any_folder=True), path.open("rb") as file:
            if len(data := file.read(MAX_SIZE + 1)) > MAX_SIZE:
                raise ValueError(f"it is larger than {MAX_SIZE // 1024} KiB; give a long template as `source`")
            try:
                return data.decode()  # As in Nomad, line ends stay as they are.
            except UnicodeDecodeError:
                raise ValueError("it is not UTF-8 text; save it as UTF-8") from None


class _Version(NamedTuple):
    """A job file, with the files that it read. A file that did not exist has no text."""

    text: str
    inputs: tuple[tuple[str, str | None], ...] = ()

    def read_file(self, path: Path) -> str | None:
        if str(path) not in (texts := dict(self.inputs)):
            raise ConfigError(f"{path}: it could not be read")
        return texts[str(path)]

    def saved(self) -> str:
        return _WITH_INPUTS + json.dumps(self) if self.inputs else self.text

    @classmethod
    def load(cls, saved: str) -> "_Version":
        with suppress(ValueError, TypeError):
            if saved.startswith(_WITH_INPUTS):
                text, inputs = json.loads(saved.removeprefix(_WITH_INPUTS))
                return cls(text, tuple((path, content) for path, content in inputs))
        return cls(saved)


class Stamps(NamedTuple):
    job_files: object
    inputs: dict[Path, Stamp]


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
        self._good: dict[str, _Version] | None = None  # By file name.
        self._translated: dict[tuple[str, _Version], DeclaredJob] = {}
        self._inputs: dict[Path, Stamp] = {}  # Each as it was just before it was last read.
        self._node: NomadNode | None = None

    def stamps(self) -> Stamps:
        """Returns a value that changes whenever the job files, or the files that they read, may have changed."""
        try:
            names = _names(self.path)
            job_files: object = [(name, stamp(self.path / name)) for name in names], _stray_var_files(self.path, names)
        except ConfigError as error:
            job_files = str(error)
        return Stamps(job_files, {path: stamp(path) for path in self._inputs})

    def as_read(self, before: Stamps) -> Stamps:
        """Given the stamps from before a read, returns what they are after it if nothing has changed."""
        return Stamps(before.job_files, {path: before.inputs.get(path, own) for path, own in self._inputs.items()})

    def read(self, node: NomadNode, *, remember: bool = False) -> Snapshot:
        if node != self._node:
            self._node, self._translated = node, {}
        before = self._load_copies() if self._good is None else self._good
        versions: dict[str, _Version] = {}
        inputs: dict[Path, Stamp] = {}
        errors: dict[str, str] = {}
        try:
            names, whole = _names(self.path), True
        except ConfigError as error:
            names, whole, errors[""] = [], False, str(error)
        for name in names:
            try:
                versions[name] = self._current(name, before.get(name), node, _Inputs(inputs))
            except ConfigError as error:
                first, *more = _messages(error)
                errors[name] = first + (f" (`validate` lists {len(more)} more)" if more else "")
        self._inputs = inputs

        unique, good = UniqueNames(), {}

        def accept(name: str, version: _Version) -> None:
            unique.add(self._job(name, version, node))
            good[name] = version

        def fall_back(name: str) -> None:
            with suppress(ConfigError):
                if name in before:
                    accept(name, before[name])

        # Files already in use come first, so that a new file cannot displace one as a duplicate.
        unchanged = {name for name in names if name in errors or versions[name] == before.get(name)}
        for name in sorted(names, key=lambda name: (name not in unchanged, name not in before)):
            if name not in errors:
                try:
                    accept(name, versions[name])
                    continue
                except ConfigError as error:
                    errors[name] = str(error)
            fall_back(name)
        whole = whole and len(good) == len(names)
        # A missing file may have been renamed to the one that cannot be read, so keep its last good version.
        for name in sorted(before.keys() - names) if not whole else ():
            fall_back(name)

        jobs = tuple(self._job(name, good[name], node) for name in sorted(good))
        in_use = {*versions.items(), *good.items()}
        self._translated = {key: job for key, job in self._translated.items() if key in in_use}
        self._good = good
        if remember:
            self._save_copies({name: version.saved() for name, version in good.items()})
        stray = () if "" in errors else _stray_var_files(self.path, names)
        return Snapshot(jobs, tuple(errors[name] for name in sorted(errors)), whole, stray)

    def _current(self, name: str, last: _Version | None, node: NomadNode, inputs: _Inputs) -> _Version:
        """Returns the file as it is now, or raises ConfigError if that is not a good version."""
        text = read_job_text(self.path / name)
        with suppress(ConfigError):
            if last and last.text == text and all(inputs(Path(path)) == old for path, old in last.inputs):
                self._job(name, last, node)
                return last
        job = translate(text, self.path / name, node, inputs)
        version = _Version(text, tuple(inputs.texts.items()))
        self._translated[name, version] = job
        return version

    def _job(self, name: str, version: _Version, node: NomadNode) -> DeclaredJob:
        if (name, version) not in self._translated:
            self._translated[name, version] = translate(version.text, self.path / name, node, version.read_file)
        return self._translated[name, version]

    def _load_copies(self) -> dict[str, _Version]:
        if self._copies is None:
            return {}
        try:
            with private_folder(self._copies) as folder:
                return {name: _Version.load(folder.read(name)) for name in folder.names()}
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
            if isinstance(error, PermissionError):
                fields["fix"] = "delete that folder if the daemon has run as another user"
            log.warning("cannot keep the last good job files", extra=fields)


def read_paths(paths: Iterable[Path], node: NomadNode) -> Snapshot:
    """Reads files and folders as if they were one folder. It uses no last good versions."""
    files: dict[Path, None] = {}
    unique, jobs, errors, stray = UniqueNames(), [], [], list[str]()
    for path in paths:
        try:
            if path.is_dir():
                files |= {path / name: None for name in _names(path)}
                stray += _stray_var_files(path, _names(path))
            else:
                files[path] = None
        except (ConfigError, OSError) as error:
            errors.append(str(error))
    for file in files:
        try:
            job = translate(read_job_text(file), file, node, _Inputs({}))
            unique.add(job)
            jobs.append(job)
        except ConfigError as error:
            errors += _messages(error)
    return Snapshot(tuple(jobs), tuple(errors), not errors, tuple(stray))


def _messages(error: ConfigError) -> tuple[str, ...]:
    return error.messages if isinstance(error, BrokenFileError) else (str(error),)
