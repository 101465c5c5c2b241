"""Lists and reads the job files of a folder and their inputs, if only trusted users can write them."""

import errno
import os
import re
import stat
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from reconciler.config.files import Stamp, read_text, stamp
from reconciler.jobs.files.parse.syntax import VAR_FILE_SUFFIX
from reconciler.jobs.files.private_files import require_trusted
from reconciler.model.errors import ConfigError

MAX_SIZE = 256 * 1024
MAX_FILES = 1000
_SUFFIXES = {".hcl", ".nomad", ".json"}
NO_JOBS = "no-jobs"  # A file of this name says that the folder is meant to have no job files.
DEFAULTS = "# defaults"  # Any other comment may be the header of a var file that was cut short.
RESTORE_VARS = f"restore it, or make `{DEFAULTS}` its only line to use the defaults"


def job_file_names(folder: Path) -> list[str]:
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


def error_if_empty(folder: Path, names: list[str]) -> str:
    """The error of a folder that has no job files and does not say that this is meant."""
    if names or stamp(folder / NO_JOBS)[1:]:
        return ""
    fix = f"mount or restore it, or run `touch {folder / NO_JOBS}` if this host is to have no jobs"
    return f"{folder}: the jobs folder has no job files (*.hcl, *.nomad, *.json); {fix}"


def var_file_of(job_file: Path) -> Path:
    return job_file.with_suffix(VAR_FILE_SUFFIX).absolute()


def named_like_a_var_file(name: str) -> bool:
    return bool(re.search(r"[._-](tf|pkr|hcl|nomad)?vars?\Z", name, re.IGNORECASE))


def var_file_advice(file: Path) -> str:
    """Gives the name under which the job file that is named most like `file` would read it."""
    try:
        names = [name for name in job_file_names(file.parent) if name != file.name]
    except ConfigError:
        names = []
    return _advice(file, names)


def _advice(file: Path, job_files: list[str]) -> str:
    def shared(name: str) -> int:
        return len(os.path.commonprefix([name, file.name]))  # noqa: RUF071

    stems = {Path(name).stem for name in job_files if name.partition(".")[0] == file.name.partition(".")[0]}
    alike = sorted((f"{stem}." for stem in stems if not named_like_a_var_file(stem)), key=shared, reverse=True)
    if not alike or (alike[1:] and shared(alike[0]) == shared(alike[1])):
        return f"name it as its job file, but ending in {VAR_FILE_SUFFIX}"
    return f"name it {alike[0].removesuffix('.')}{VAR_FILE_SUFFIX}"


def folder_warnings(folder: Path, names: list[str]) -> Iterator[str]:
    """A stray var file is only a warning: deleting a job file but not its var file must undeclare its services."""
    expected = [Path(name).with_suffix(VAR_FILE_SUFFIX).name for name in names]
    with suppress(OSError):  # job_file_names reports a folder that cannot be read.
        for file in sorted(folder.glob("[!.#]*")):
            if named_like_a_var_file(file.name) and file.name not in expected and not file.is_dir():
                yield f"{file}: it is not read, because it is no job's var file; {_advice(file, names)}, or delete it"
    if names and stamp(folder / NO_JOBS)[1:]:
        yield f"{folder / NO_JOBS}: with this file, losing every job file would count as meant; delete it"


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
        folders = [path.resolve().parent] if any_folder or path.is_symlink() else []
        if any_folder:
            folders.append(path.parent)
        for folder in folders:
            if not folder.stat().st_mode & stat.S_ISVTX:
                require_trusted(folder.stat(), folder)
        yield
    except OSError as error:
        raise ConfigError(f"{path}: it cannot be read: {error.strerror}; check its path and mode") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


class Inputs:
    """Reads a job file's var file, and the files that it names in `file()`."""

    def __init__(self, job_file: Path, stamps: dict[Path, Stamp], had_text: Set[str] = frozenset()) -> None:
        self._var_file = var_file_of(job_file)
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
            data = file.read(MAX_SIZE + 1)
            if len(data) > MAX_SIZE:
                raise ValueError(f"it is larger than {MAX_SIZE // 1024} KiB; give a long template as `source`")
            try:
                text = data.decode()  # As in Nomad, line ends stay as they are.
            except UnicodeDecodeError:
                raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
            if path == self._var_file and not text.removeprefix("\ufeff").strip():
                raise ValueError(f"this var file is blank; {RESTORE_VARS}")
            if not text and str(path) in self._had_text:
                raise ValueError('it is empty, and it had text; restore it, or write "" in place of its `file()`')
            return text
