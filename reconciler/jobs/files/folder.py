"""Reads the folder of job files. A file that cannot be read never makes its services count as undeclared."""

import re
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from reconciler.config.files import Stamp, stamp
from reconciler.jobs.files.folder_marks import FolderMark, FolderMarks, has_moved, is_same, marked, name_of
from reconciler.jobs.files.job_files import (
    DEFAULTS,
    NO_JOBS,
    RESTORE_VARS,
    Inputs,
    error_if_empty,
    folder_warnings,
    job_file_names,
    read_job_text,
    var_file_of,
)
from reconciler.jobs.files.last_good import LastGood, Version
from reconciler.jobs.files.parse.errors import BrokenFileError
from reconciler.jobs.files.parse.translate import translate
from reconciler.jobs.files.unique_names import UniqueNames
from reconciler.model.allocation import NomadNode
from reconciler.model.errors import ConfigError
from reconciler.model.jobs.declared_job import DeclaredJob, Snapshot
from reconciler.model.plural import plural

_COMMENTS = re.compile(r"(?:#|//)[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)


class Stamps(NamedTuple):
    job_files: object
    inputs: dict[Path, Stamp]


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
            paths += [self.path / name for name in job_file_names(self.path)]
        changed = [each[-1] for each in map(stamp, paths) if each[1:]]
        return time.time() - max(changed, default=0) / 1e9

    def stamps(self) -> Stamps:
        """Returns a value that changes whenever the job files, or the files that they read, may have changed."""
        try:
            names = job_file_names(self.path)
            files = [(name, stamp(self.path / name)) for name in (*names, NO_JOBS)]
            job_files: object = files, list(folder_warnings(self.path, names))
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
        names, problem = self._list(errors, may_be_empty=not (before or seen))
        good, whole = self._choose(names, with_vars, node, errors, complete=not problem and settled)
        jobs = self._jobs(good, node)

        declared = _entry_ids(jobs.values())
        self._note_claims(_entry_ids(last_jobs.values()), declared, marks)
        foreign = {key: mark for key, mark in seen.items() if not self._owns(folder, key, mark, declared)}
        # Where all that is registered is another folder's, this is the wrong one, and none of it may be used.
        wrong = bool(foreign) and len(foreign) == len(seen) and not self._in_use
        usable = {name: job for name, job in jobs.items() if not wrong and not _entry_ids([job]) & foreign.keys()}
        whole = whole and not wrong and len(usable) == len(jobs)
        if not wrong and marks is not None:
            self._keep(before, good, usable.keys(), save=remember)
        # A broken file may be the one that declares an entry with no mark.
        reported = {key: mark for key, mark in foreign.items() if mark.folder or not errors}
        vars_of = {name: job.name for name, job in usable.items() if self._has_values(name, good[name])}
        present = seen.keys() - foreign.keys()
        turned_off = [replace(job, entries=job.turned_off) for job in usable.values() if job.turned_off]
        gone = good.keys() - names or present - declared or any(e.id in present for j in turned_off for e in j.entries)
        return Snapshot(
            tuple(marked(job, FolderMark(folder, vars_of.get(name, ""))) for name, job in usable.items()),
            (*(errors[name] for name in sorted(errors)), *_foreign_errors(self.path, reported)),
            whole,
            () if "" in errors else (*filter(None, [problem]), *folder_warnings(self.path, names)),
            frozenset(foreign),
            waits=not (settled or problem) and bool(gone),
            foreign_jobs=(*(job for name, job in jobs.items() if name not in usable), *turned_off),
        )

    def _list(self, errors: dict[str, str], *, may_be_empty: bool) -> tuple[list[str], str]:
        """Returns the names of the job files, or why there are none. Adds to `errors`."""
        try:
            names = job_file_names(self.path)
        except ConfigError as error:
            errors[""] = str(error)
            return [], str(error)
        problem = error_if_empty(self.path, names)
        if problem and not may_be_empty:  # Otherwise nothing is at stake, as just after the install.
            errors[""] = problem
        return names, problem

    def _note_claims(self, declared_before: Set[str], declared: Set[str], marks: FolderMarks | None) -> None:
        """Notes whether this folder is in use, and which entries with no mark are its own."""
        self._in_use |= not declared_before.isdisjoint(marks or {})
        self._unmarked |= declared_before
        if self._daemon:  # A command may have been given any checkout of the same files.
            self._unmarked |= declared
        if marks is not None:
            self._unmarked &= {key for key, mark in marks.items() if not mark.folder}

    def _keep(self, before: dict[str, Version], good: dict[str, Version], usable: Set[str], *, save: bool) -> None:
        """A last good version is a claim to its entries, so one that is not in use does not become it."""
        kept = {name: before[name] for name in good.keys() & before.keys()}
        self._good = kept | {name: good[name] for name in usable}
        if save and self._copies:
            self._copies.save(self._good, self._unmarked)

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
                read_file = Inputs(self.path / name, inputs, had_text)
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
        text = dict(version.inputs).get(str(var_file_of(self.path / name))) or ""
        return bool(_COMMENTS.sub("", text.removeprefix("\ufeff")).strip())

    def _require_values(self, name: str, version: Version, node: NomadNode) -> None:
        """Raises ConfigError if the job has variables, and no var file sets one or asks for the defaults."""
        var_file = var_file_of(self.path / name)
        text = dict(version.inputs).get(str(var_file), DEFAULTS)  # A job in JSON reads none.
        if self._has_values(name, version) or (text or "").removeprefix("\ufeff").strip() == DEFAULTS:
            return
        what = "is missing, and the job had one" if text is None else "has only comments, and the job had values"

        def read_file(path: Path) -> str | None:
            if path == var_file:
                raise ConfigError(f"{path}: this var file {what}; {RESTORE_VARS}")
            return version.read_file(path)

        translate(version.text, self.path / name, node, read_file, in_use=True)

    def _jobs(self, versions: dict[str, Version], node: NomadNode) -> dict[str, DeclaredJob]:
        jobs = {}
        for name in sorted(versions):
            with suppress(ConfigError):  # A saved copy may be damaged.
                jobs[name] = self._job(name, versions[name], node)
        return jobs

    def _current(self, name: str, last: Version | None, node: NomadNode, inputs: Inputs) -> Version:
        """Returns the file as it is now, or raises ConfigError if that is not a good version."""
        text = read_job_text(self.path / name)
        with suppress(ConfigError):
            same = last and last.text == text and all(inputs(Path(path)) == old for path, old in last.inputs)
            if last and same and not self._job(name, last, node).has_errors:
                return last
        job = translate(text, self.path / name, node, inputs)
        version = Version(text, tuple(inputs.texts.items()))
        self._translated[name, version] = job
        return version

    def _job(self, name: str, version: Version, node: NomadNode) -> DeclaredJob:
        if (name, version) not in self._translated:
            job = translate(version.text, self.path / name, node, version.read_file, in_use=True)
            self._translated[name, version] = job
        return self._translated[name, version]


def _entry_ids(jobs: Iterable[DeclaredJob]) -> set[str]:
    """Includes those of groups with count = 0, which the folder may have registered before."""
    return {key for job in jobs for entry in (*job.entries, *job.turned_off) for key in entry.names}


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
                names = job_file_names(path)
                files |= {path / name: None for name in names}
                stray += folder_warnings(path, names)
                errors += filter(None, [error_if_empty(path, names)])
            else:
                files[path] = None
        except (ConfigError, OSError) as error:
            errors.append(str(error))
    for file in files:
        try:
            job = translate(read_job_text(file), file, node, Inputs(file, {}))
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
