"""A task controls its folder. Whatever it does there, nothing outside is read, written or given away."""

import ctypes
import errno
import os
import stat
import threading

import pytest

from reconciler.jobs.templates.render.destination import Destination
from reconciler.model.jobs.declared_task import Template
from tests.support.needs import needs

AT_FDCWD, RENAME_EXCHANGE = -100, 2
TEMPLATE = Template("local/conf/app", perms=0o666)


@pytest.fixture
def outside(tmp_path):
    """A folder that must be the same after the test."""
    folder = tmp_path / "outside"
    folder.mkdir(0o700)
    (folder / "app").write_text("private")
    (folder / "app").chmod(0o600)

    def state():
        return {
            p: (s.st_ino, s.st_mode, s.st_uid, s.st_mtime_ns) for p in (folder, *folder.iterdir()) if (s := p.stat())
        }

    before = state()
    yield folder
    assert state() == before and (folder / "app").read_text() == "private"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "allocation/t/local/conf").mkdir(parents=True)
    return Destination(tmp_path / "allocation/t/local/conf/app", str(tmp_path / "allocation"))


def write(file, template=TEMPLATE):
    file.replace_with(file.stage(b"new", template, file.read()))


@pytest.mark.parametrize("name", ["t", "t/local", "t/local/conf"])
def test_a_symlink_in_place_of_a_folder_is_named_and_not_followed(file, outside, tmp_path, name):
    link = tmp_path / "allocation" / name
    link.rename(tmp_path / "moved")
    link.symlink_to(outside)
    for step in (file.read, lambda: file.stage(b"new", TEMPLATE)):
        with pytest.raises(OSError, match=f"{name} is a symlink"):
            step()


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_link_in_place_of_the_file_is_replaced_and_not_read(file, outside, link):
    needs("root")
    getattr(file.path, link)(outside / "app")
    assert file.read().content is None
    write(file, Template("local/conf/app", perms=0o644, uid=1234))
    assert (file.path.lstat().st_uid, file.path.read_text()) == (1234, "new")


def test_a_pipe_in_place_of_the_file_is_refused_at_once(file):
    os.mkfifo(file.path)
    with pytest.raises(OSError, match="not a regular file"):
        file.read()


def test_a_folder_that_is_moved_away_after_staging_does_not_get_the_file(file, outside, tmp_path):
    staged = file.stage(b"new", TEMPLATE)
    file.path.parent.rename(tmp_path / "moved")
    file.path.parent.symlink_to(tmp_path / "moved")
    with pytest.raises(OSError, match="is a symlink"):
        file.replace_with(staged)
    assert not (tmp_path / "moved/app").exists()


def test_a_folder_that_keeps_turning_into_a_symlink_never_leads_outside(file, outside):
    folder, done = file.path.parent, threading.Event()
    link, libc = folder.with_name("link"), ctypes.CDLL(None)
    link.symlink_to(outside)

    def swap():
        while not done.is_set():
            libc.renameat2(AT_FDCWD, bytes(folder), AT_FDCWD, bytes(link), RENAME_EXCHANGE)

    thread, seen = threading.Thread(target=swap), set()
    thread.start()
    try:
        for attempt in range(3000):
            if attempt >= 300 and errno.ELOOP in seen:
                break
            try:
                seen.add(getattr(file.read(), "content", None))
                write(file)
            except OSError as error:
                seen.add(error.errno)
    finally:
        done.set()
        thread.join()
    assert errno.ELOOP in seen and b"private" not in seen


def test_folders_below_the_tasks_are_made_and_the_tasks_own_is_not(tmp_path):
    file = Destination(tmp_path / "t/local/a/b/app", str(tmp_path))
    with pytest.raises(FileNotFoundError):
        write(file)
    (tmp_path / "t").mkdir()
    write(file)
    assert stat.S_IMODE(file.path.parent.stat().st_mode) == 0o755 and file.path.read_text() == "new"


def test_no_secret_is_written_to_the_disk_under_a_missing_tmpfs(tmp_path):
    needs("root")
    (tmp_path / "t/secrets").mkdir(parents=True)
    with pytest.raises(OSError, match="tmpfs is not mounted"):
        write(Destination(tmp_path / "t/secrets/key", str(tmp_path)))
    assert not list((tmp_path / "t/secrets").iterdir())
