"""Reads the folder of job files. A file that cannot be read never makes its services count as undeclared."""

import errno
import re
import stat
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from reconciler.config.files import Stamp, read_text, stamp
from reconciler.declared.folder_marks import FolderMark, FolderMarks, has_moved, is_same, marked, name_of
from reconciler.declared.last_good import LastGood, Version
from reconciler.declared.parse.errors import BrokenFileError, quoted
from reconciler.declared.parse.syntax import VAR_FILE_SUFFIX
from reconciler.declared.parse.translate import translate
from reconciler.declared.private_files import require_trusted
from reconciler.model.allocation import NomadNode
from reconciler.model.errors import ConfigError
from reconciler.model.jobs.declared_job import DeclaredJob, Snapshot
from reconciler.model.jobs.declared_task import NomadConfig, Origin
from reconciler.model.plural import plural

MAX_SIZE = 256 * 1024
MAX_FILES = 1000
_SUFFIXES = {".hcl", ".nomad", ".json"}
NO_JOBS = "no-jobs"  # A file of this name says that the folder is meant to have no job files.
_COMMENTS = re.compile(r"(?:#|//)[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_DEFAULTS = "# defaults"  # Any other comment may be the header of a var file that was cut short.
_RESTORE_VARS = f"restore it, or make `{_DEFAULTS}` its only line to use the defaults"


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


def _empty(folder: Path, names: list[str]) -> str:
    """The error of a folder that has no job files and does not say that this is meant."""
    if names or stamp(folder / NO_JOBS)[1:]:
        return ""
    fix = f"mount or restore it, or run `touch {folder / NO_JOBS}` if this host is to have no jobs"
    return f"{folder}: the jobs folder has no job files (*.hcl, *.nomad, *.json); {fix}"


def _var_file(job_file: Path) -> Path:
    return job_file.with_suffix(VAR_FILE_SUFFIX).absolute()


def _warnings(folder: Path, names: list[str]) -> tuple[str, ...]:
    stray = _stray_var_files(folder, names)
    if names and stamp(folder / NO_JOBS)[1:]:
        return (*stray, f"{folder / NO_JOBS}: with this file, losing every job file would count as meant; delete it")
    return stray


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

    def __init__(self, job_file: Path, stamps: dict[Path, Stamp], had_text: Set[str] = frozenset()) -> None:
        self._var_file = _var_file(job_file)
        self.texts: dict[str, str | None] = {}
        self._stamps, self._had_text = stamps, had_text

    def __call__(self, path: Path) -> str | None:
        if str(path) not in self.texts:
            self._stamps.setdefault(path, stamp(path))
            try:
                self.texts[str(path)] = self._read(path)
            except ConfigError:
                self._stamps.setdefault(path.parent, stamp(path.parent))  # The fix may be the folder's mode.
                raise
        return self.texts[str(path)]

    def _read(self, path: Path) -> str | None:
        # A var file that cannot be read must not count as absent: the defaults may name other services.
        if stamp(path) == (errno.ENOENT,) and not path.is_symlink():
            return None
        with _trusted(path, any_folder=True), path.open("rb") as file:
            if len(data := file.read(MAX_SIZE + 1)) > MAX_SIZE:
                raise ValueError(f"it is larger than {MAX_SIZE // 1024} KiB; give a long template as `source`")
            try:
                text = data.decode()  # As in Nomad, line ends stay as they are.
            except UnicodeDecodeError:
                raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
            if path == self._var_file and not text.removeprefix("\ufeff").strip():
                raise ValueError(f"this var file is blank; {_RESTORE_VARS}")
            if not text and str(path) in self._had_text:
                raise ValueError('it is empty, and it had text; restore it, or write "" in place of its `file()`')
            return text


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
    """Uses a file's last good version while the file is broken. They are kept under `state`, if that is given."""

    def __init__(self, path: Path, state: Path | None = None, *, daemon: bool = False) -> None:
        self.path, self._daemon = path, daemon
        self._in_use = False  # Consul has shown an entry that a last good version declared.
        self._copies = LastGood(path, state) if state else None
        self._good: dict[str, Version] | None = None  # By file name.
        self._unmarked: set[str] = set()  # Entries with no mark that a version of these files has declared.
        self._translated: dict[tuple[str, Version], DeclaredJob] = {}
        self._inputs: dict[Path, Stamp] = {}  # Each as it was just before it was last read.
        self._node: NomadNode | None = None

    def age(self) -> float:
        """The seconds since the folder or a file in it last changed, by the file system's times."""
        paths = [self.path, *self._inputs]
        with suppress(ConfigError):
            paths += [self.path / name for name in _names(self.path)]
        changed = [each[-1] for each in map(stamp, paths) if each[1:]]
        return time.time() - max(changed, default=0) / 1e9

    def stamps(self) -> Stamps:
        """Returns a value that changes whenever the job files, or the files that they read, may have changed."""
        try:
            names = _names(self.path)
            files = [(name, stamp(self.path / name)) for name in (*names, NO_JOBS)]
            job_files: object = files, _stray_var_files(self.path, names)
        except ConfigError as error:
            job_files = str(error)
        return Stamps(job_files, {path: stamp(path) for path in self._inputs})

    def as_read(self, before: Stamps) -> Stamps:
        """Given the stamps from before a read, returns what they are after it if nothing has changed."""
        return Stamps(before.job_files, {path: before.inputs.get(path, own) for path, own in self._inputs.items()})

    def read(
        self, node: NomadNode, marks: FolderMarks | None = None, *, settled: bool = True, remember: bool = False
    ) -> Snapshot:
        """`marks` is None if Consul's entries were not read. Until the folder has `settled`, no file counts as gone."""
        if node != self._node:
            self._node, self._translated = node, {}
        if self._good is None:
            self._good, self._unmarked = self._copies.load() if self._copies else ({}, set())
        before, last_jobs, seen = self._good, self._jobs(self._good, node), marks or {}
        folder = name_of(self.path, {mark.folder for mark in seen.values()})
        with_vars = {job.name for name, job in last_jobs.items() if self._has_values(name, before[name])}
        with_vars |= {mark.vars_of for mark in seen.values()}
        errors: dict[str, str] = {}
        try:
            names = _names(self.path)
            problem = _empty(self.path, names)
            if problem and (before or seen):  # Otherwise nothing is at stake, as just after the install.
                errors[""] = problem
        except ConfigError as error:
            names, problem = [], str(error)
            errors[""] = problem
        good, whole = self._choose(names, with_vars, node, errors, complete=not problem and settled)
        jobs = self._jobs(good, node)

        declared = _entry_ids(jobs.values())
        declared_before = _entry_ids(last_jobs.values())
        self._in_use |= not declared_before.isdisjoint(seen)
        self._unmarked |= declared_before
        if self._daemon:  # A command may have been given any checkout of the same files.
            self._unmarked |= declared
        if marks is not None:
            self._unmarked &= {key for key, mark in marks.items() if not mark.folder}
        foreign = {key: mark for key, mark in seen.items() if not self._owns(folder, key, mark, declared)}
        # Where all that is registered is another folder's, this is the wrong one, and none of it may be used.
        wrong = bool(foreign) and len(foreign) == len(seen) and not self._in_use
        usable = {name: job for name, job in jobs.items() if not wrong and not _entry_ids([job]) & foreign.keys()}
        whole = whole and not wrong and len(usable) == len(jobs)
        if not wrong and marks is not None:
            # A last good version is a claim to its entries, so one that is not in use does not become it.
            kept = {name: before[name] for name in good.keys() & before.keys()}
            self._good = kept | {name: good[name] for name in usable}
            if remember and self._copies:
                self._copies.save(self._good, self._unmarked)
        # A broken file may be the one that declares an entry with no mark.
        reported = {key: mark for key, mark in foreign.items() if mark.folder or not errors}
        vars_of = {name: job.name for name, job in usable.items() if self._has_values(name, good[name])}
        return Snapshot(
            tuple(marked(job, FolderMark(folder, vars_of.get(name, ""))) for name, job in usable.items()),
            (*(errors[name] for name in sorted(errors)), *_foreign_errors(self.path, reported)),
            whole,
            () if "" in errors else (*filter(None, [problem]), *_warnings(self.path, names)),
            frozenset(foreign),
            waits=not (settled or problem) and bool(good.keys() - names or seen.keys() - foreign.keys() - declared),
            foreign_jobs=tuple(job for name, job in jobs.items() if name not in usable),
        )

    def _owns(self, folder: str, entry_id: str, mark: FolderMark, declared: Set[str]) -> bool:
        if not mark.folder:
            return entry_id in self._unmarked
        if mark.folder == folder or is_same(mark.folder, self.path):
            return True
        return entry_id in declared and has_moved(mark.folder)

    def _choose(
        self, names: list[str], with_vars: Set[str], node: NomadNode, errors: dict[str, str], *, complete: bool
    ) -> tuple[dict[str, Version], bool]:
        """Returns the version of each file to use, and whether they account for everything. Adds to `errors`."""
        before = self._good or {}
        versions: dict[str, Version] = {}
        inputs: dict[Path, Stamp] = {}
        had_text = {path for version in before.values() for path, text in version.inputs if text}
        for name in names:
            try:
                read_file = _Inputs(self.path / name, inputs, had_text)
                versions[name] = self._current(name, before.get(name), node, read_file)
            except ConfigError as error:
                first, *more = _messages(error)
                errors[name] = first + (f" (`validate` lists {len(more)} more)" if more else "")
        self._inputs = inputs

        unique, good = UniqueNames(), {}

        def accept(name: str, version: Version) -> None:
            nonlocal complete
            job = self._job(name, version, node)
            try:
                if job.name in with_vars:
                    self._require_values(name, version, node)
            except ConfigError:
                complete = False  # The folder has lost one file, so it may have lost others.
                raise
            unique.add(job)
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
        whole = complete and len(good) == len(names)
        # A missing file may be about to return, or have been renamed to the one that cannot be read.
        for name in sorted(before.keys() - names) if not whole else ():
            fall_back(name)
        in_use = {*versions.items(), *good.items()}
        self._translated = {key: job for key, job in self._translated.items() if key in in_use}
        return good, whole

    def _has_values(self, name: str, version: Version) -> bool:
        text = dict(version.inputs).get(str(_var_file(self.path / name))) or ""
        return bool(_COMMENTS.sub("", text.removeprefix("\ufeff")).strip())

    def _require_values(self, name: str, version: Version, node: NomadNode) -> None:
        """Raises ConfigError if the job has variables, and no var file sets one or asks for the defaults."""
        var_file = _var_file(self.path / name)
        text = dict(version.inputs).get(str(var_file), _DEFAULTS)  # A job in JSON reads none.
        if self._has_values(name, version) or (text or "").removeprefix("\ufeff").strip() == _DEFAULTS:
            return
        what = "is missing, and the job had one" if text is None else "has only comments, and the job had values"

        def read_file(path: Path) -> str | None:
            if path == var_file:
                raise ConfigError(f"{path}: this var file {what}; {_RESTORE_VARS}")
            return version.read_file(path)

        translate(version.text, self.path / name, node, read_file)

    def _jobs(self, versions: dict[str, Version], node: NomadNode) -> dict[str, DeclaredJob]:
        jobs = {}
        for name in sorted(versions):
            with suppress(ConfigError):  # A saved copy may be damaged.
                jobs[name] = self._job(name, versions[name], node)
        return jobs

    def _current(self, name: str, last: Version | None, node: NomadNode, inputs: _Inputs) -> Version:
        """Returns the file as it is now, or raises ConfigError if that is not a good version."""
        text = read_job_text(self.path / name)
        with suppress(ConfigError):
            if last and last.text == text and all(inputs(Path(path)) == old for path, old in last.inputs):
                self._job(name, last, node)
                return last
        job = translate(text, self.path / name, node, inputs)
        version = Version(text, tuple(inputs.texts.items()))
        self._translated[name, version] = job
        return version

    def _job(self, name: str, version: Version, node: NomadNode) -> DeclaredJob:
        if (name, version) not in self._translated:
            self._translated[name, version] = translate(version.text, self.path / name, node, version.read_file)
        return self._translated[name, version]


def _entry_ids(jobs: Iterable[DeclaredJob]) -> set[str]:
    return {key for job in jobs for entry in job.entries for key in entry.names}


def _foreign_errors(folder: Path, foreign: FolderMarks) -> Iterator[str]:
    for other in sorted({mark.folder for mark in foreign.values()}):
        ids = sorted(key for key, mark in foreign.items() if mark.folder == other)
        what = f"{plural(len(ids), 'entry', 'entries')}, starting with {ids[0]}"
        remove = "or clear each with `consul-reconciler remove --force ID`"
        if not other:
            fix = f"correct --jobs, start the daemon if this folder declares them, {remove}"
            yield f"{folder}: nothing shows that this folder registered {what}; {fix}"
        elif has_moved(other):
            yield f"{folder}: {other}, which is gone, registered {what}; restore it, put its job files here, {remove}"
        else:
            fix = f"use --jobs {other}, or move that folder away if this one replaces it"
            yield f"{folder}: another jobs folder, {other}, registered {what}; {fix}"


def read_paths(paths: Iterable[Path], node: NomadNode) -> Snapshot:
    """Reads files and folders as if they were one folder. It uses no last good versions."""
    files: dict[Path, None] = {}
    unique, jobs, errors, stray = UniqueNames(), [], list[str](), list[str]()
    for path in paths:
        try:
            if path.is_dir():
                names = _names(path)
                files |= {path / name: None for name in names}
                stray += _warnings(path, names)
                errors += filter(None, [_empty(path, names)])
            else:
                files[path] = None
        except (ConfigError, OSError) as error:
            errors.append(str(error))
    for file in files:
        try:
            job = translate(read_job_text(file), file, node, _Inputs(file, {}))
            unique.add(job)
            jobs.append(job)
        except ConfigError as error:
            errors += _messages(error)
    return Snapshot(tuple(jobs), tuple(errors), not errors, tuple(stray))


def errors_since_last_good(folder: Path, state: Path, node: NomadNode) -> tuple[str, ...]:
    """Includes what only the last good versions show: that a var file or another input has lost its text."""
    return JobFolder(folder, state).read(node).errors if LastGood(folder, state).load()[0] else ()


def _messages(error: ConfigError) -> tuple[str, ...]:
    return error.messages if isinstance(error, BrokenFileError) else (str(error),)
