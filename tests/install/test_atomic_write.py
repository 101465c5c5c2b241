"""The one atomic write, which the installer, `adopt`, the state folder and templates share."""

import errno
import os
import stat

import pytest

from reconciler.host.atomic_write import create_file, replace_file


@pytest.mark.parametrize("write", [create_file, replace_file])
@pytest.mark.parametrize("name", ["a", "\N{GRINNING FACE}" * 63], ids=["short", "longest"])
def test_a_file_has_its_mode_whatever_the_umask_and_nothing_is_left_beside_it(tmp_path, write, name):
    write(tmp_path / name, b"new", 0o666)
    [file] = tmp_path.iterdir()
    assert (file.name, file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (name, b"new", 0o666)


def test_nothing_is_written_through_a_link_and_creating_replaces_nothing(tmp_path):
    link = tmp_path / "link"
    link.symlink_to("target")
    with pytest.raises(FileExistsError):
        create_file(link, b"new", 0o600)
    assert link.is_symlink()
    replace_file(link, b"new", 0o600)
    assert list(tmp_path.iterdir()) == [link] and not link.is_symlink()


def test_a_write_that_does_not_reach_the_disk_leaves_only_the_old_file(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = tmp_path / "a"
    file.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(OSError, match="No space"):
        replace_file(file, b"new", 0o600)
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"old"
