"""The folder of job files, and their last good versions."""

import asyncio
import errno
import json
import os
from pathlib import Path

import pytest

from reconciler.config.settings import Settings
from reconciler.jobs.files.folder import JobFolder, read_paths
from reconciler.jobs.files.folder_marks import FolderMark
from reconciler.jobs.files.host_node import host_node
from reconciler.jobs.files.job_files import MAX_SIZE
from reconciler.jobs.files.private_files import PrivateFolder
from reconciler.jobs.services.declared_jobs import Jobs
from reconciler.state.database import Database
from tests.jobs.declared.declared_host import job, service, write
from tests.jobs.declared.samples import HCL
from tests.support.needs import needs

NODE = host_node()
TASK = 'task "t" {\ndriver = "systemd"\nconfig { unit = "t" }\n}'


@pytest.fixture
def jobs(tmp_path):
    (folder := tmp_path / "jobs").mkdir(mode=0o755)
    return folder


def declare(folder, file, name=None, service_name=None):
    return write(folder / f"{file}.hcl", job(name or file, service(service_name or file), TASK))


def read(jobs):
    """As a process that has just started, and finds nothing registered."""
    return read_with(jobs, {})


def read_with(jobs, marks):
    return JobFolder(jobs, jobs.parent / "state").read(NODE, marks, remember=True)


def summary(snapshot):
    return [entry.service.name for entry in snapshot.entries], len(snapshot.errors), snapshot.whole


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(jobs, encoding):
    file = write(jobs / "a.hcl", HCL)
    plain = read(jobs)
    file.write_bytes(HCL.rstrip().replace("\n", "\r\n").encode(encoding))
    assert read(jobs) == plain and plain.entries


def test_only_job_files_are_read(jobs):
    declare(jobs, "a")
    for name in ("a.hcl~", ".#a.hcl", "a.hcl.dpkg-old", "haproxy.cfg.tmpl"):
        write(jobs / name, "not a job")
    assert summary(read(jobs)) == (["a"], 0, True)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: file.write_text(""), "no job in this file"),
        (lambda file: file.write_bytes(b"# \xe9\n"), "line 1 is not UTF-8"),
        (lambda file: file.write_text("#" * (MAX_SIZE + 1)), "larger than 256 KiB"),
        (lambda file: (declare(file.parent, "a", service_name="evil"), file.chmod(0o664)), "chmod go-w"),
        (lambda file: (declare(file.parent, "a", service_name="evil"), file.chmod(0o646)), "chmod go-w"),
        (lambda file: (needs("root"), os.chown(declare(file.parent, "a", service_name="evil"), 1, 0)), "chown root"),
        (lambda file: (file.unlink(), file.symlink_to("gone")), "cannot be read"),
        (lambda file: (file.unlink(), os.mkfifo(file)), "not a regular file"),
        (lambda file: declare(file.parent, "a", "b"), 'duplicate job "b"'),
    ],
)
def test_a_file_that_cannot_be_used_keeps_its_last_good_version_and_the_others_go_on(jobs, damage, words):
    file, _ = declare(jobs, "a"), declare(jobs, "b")
    read(jobs)
    damage(file)
    declare(jobs, "c")
    snapshot = read(jobs)
    assert summary(snapshot) == (["a", "b", "c"], 1, True)
    assert snapshot.errors[0].startswith(str(file)) and words in snapshot.errors[0]


def test_a_file_that_is_renamed_and_broken_at_once_stays_declared(jobs):
    file = declare(jobs, "a")
    read(jobs)
    write(file.rename(jobs / "b.hcl"), "job {")
    assert summary(read(jobs)) == (["a"], 1, False)
    declare(jobs, "b", "a")
    assert summary(read(jobs)) == (["b"], 0, True)


def test_a_folder_that_is_missing_or_that_others_can_write_keeps_everything(jobs):
    file = declare(jobs, "a")
    read(jobs)
    file.unlink()
    jobs.chmod(0o777)
    assert summary(read(jobs)) == (["a"], 1, False)
    jobs.rmdir()
    assert summary(read(jobs)) == (["a"], 1, False)
    jobs.mkdir(mode=0o755)
    assert summary(read(jobs)) == (["a"], 1, False)
    assert read(jobs).errors == read_paths([jobs], NODE).errors
    write(jobs / "no-jobs", "")
    assert summary(read(jobs)) == summary(read_paths([jobs], NODE)) == ([], 0, True)
    declare(jobs, "a")
    assert "no-jobs: with this file" in read(jobs).warnings[0]


def test_an_empty_folder_that_never_had_a_job_is_only_a_warning_and_proves_nothing(jobs):
    snapshot = read(jobs)
    assert summary(snapshot) == ([], 0, False) and "has no job files" in snapshot.warnings[0]


def test_copies_that_the_hooks_user_could_have_written_are_not_used(jobs):
    needs("root")
    file = declare(jobs, "a")
    read(jobs)
    write(file, "job {")
    [copies] = (jobs.parent / "state").iterdir()
    os.chown(copies, 1, 1)
    assert summary(read(jobs)) == ([], 1, False)


def test_an_outdated_copy_never_stands_in_for_a_version_that_could_not_be_kept(jobs, monkeypatch):
    """It would make what the later version added look undeclared. A failing write stands in for a full disk."""

    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = declare(jobs, "a", service_name="old")
    read(jobs)
    monkeypatch.setattr(PrivateFolder, "write", no_room)
    declare(jobs, "a", service_name="live")
    read(jobs)
    write(file, "")
    assert summary(read(jobs)) == ([], 1, False)


def following(jobs):
    """As the daemon reads the folder."""
    state = jobs.parent / "state"
    daemon = Jobs(Settings(jobs=jobs), None, Database(state))

    async def refresh():
        return summary(await daemon.refresh(NODE, remember=True))

    return refresh


def test_a_folder_that_is_still_changing_proves_nothing_undeclared(jobs):
    file, _ = declare(jobs, "a"), declare(jobs, "b")

    async def story():
        refresh = following(jobs)
        await refresh()
        file.unlink()
        reading = asyncio.create_task(refresh())
        while not reading.done():
            declare(jobs, "b")
            await asyncio.sleep(0.01)
        assert reading.result() == (["a", "b"], 0, False)
        assert await refresh() == (["a", "b"], 0, False)
        async with asyncio.timeout(60):
            while await refresh() != (["b"], 0, True):
                await asyncio.sleep(0.1)

    asyncio.run(story())


def test_a_file_that_is_moved_away_just_as_the_folder_is_read_is_not_undeclared(jobs, monkeypatch):
    file, _, real = declare(jobs, "a"), declare(jobs, "b"), JobFolder.read

    def read_in_mid_deployment(*args, **options):
        file.unlink()
        snapshot = real(*args, **options)
        declare(jobs, "a")
        return snapshot

    monkeypatch.setattr("reconciler.jobs.services.declared_jobs.SETTLE_TIME", 0)
    monkeypatch.setattr(JobFolder, "read", read_in_mid_deployment)
    assert asyncio.run(following(jobs)()) == (["b"], 0, False)


WITH_INPUTS = 'variable "name" { default = "usual" }\n' + job("a", service('${var.name}-${file("more/end")}'), TASK)


def declare_with_inputs(jobs):
    (jobs / "more").mkdir(mode=0o755)
    return write(jobs / "a.hcl", WITH_INPUTS), write(jobs / "a.vars", 'name = "own"'), write(jobs / "more/end", "1")


def test_an_edit_of_a_var_file_or_of_a_file_that_was_read_is_noticed(jobs, monkeypatch):
    monkeypatch.setattr("reconciler.jobs.services.declared_jobs.SETTLE_TIME", 0)
    _, var_file, end = declare_with_inputs(jobs)

    async def story():
        refresh = following(jobs)
        assert await refresh() == (["own-1"], 0, True)
        write(end, "2")
        assert await refresh() == (["own-2"], 0, True)
        var_file.unlink()
        assert await refresh() == (["own-2"], 1, False)
        write(var_file, "# defaults")
        assert await refresh() == (["usual-2"], 0, True)
        var_file.unlink()
        assert await refresh() == (["usual-2"], 0, True)
        var_file.write_bytes(b'\xef\xbb\xbfname = "new"\r\n')
        var_file.chmod(0o644)
        end.parent.chmod(0o777)
        assert await refresh() == (["usual-2"], 1, True)
        end.parent.chmod(0o755)
        assert await refresh() == (["new-2"], 0, True)

    asyncio.run(story())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda var_file, _: write(var_file, 'name = "own'), "a.vars:1: syntax error"),
        (lambda var_file, _: write(var_file, '\nnaem = "own"'), 'a.vars:2: unknown variable "naem"; did you mean'),
        (lambda var_file, _: write(var_file, "name = []"), "a.vars:1: this does not fit the type"),
        (lambda var_file, _: write(var_file, ""), "a.vars: this var file is blank"),
        (lambda var_file, _: var_file.write_bytes(b"\xef\xbb\xbf \t\r\n"), "a.vars: this var file is blank"),
        (lambda var_file, _: var_file.write_bytes(bytes(12)), "a.vars:1: syntax error"),
        (lambda var_file, _: var_file.chmod(0o666), "chmod go-w"),
        (lambda var_file, _: (var_file.unlink(), var_file.symlink_to("gone")), "cannot be read"),
        (lambda _, end: end.unlink(), "there is no file"),
        (lambda _, end: write(end, ""), "it is empty, and it had text"),
        (lambda _, end: end.chmod(0o666), "chmod go-w"),
        (lambda _, end: (end.unlink(), os.mkfifo(end)), "not a regular file"),
        (lambda _, end: end.write_bytes(b"\xe9"), "not UTF-8"),
        (lambda _, end: end.write_text("a" * (MAX_SIZE + 1)), "larger than 256 KiB"),
    ],
)
def test_the_last_good_version_has_the_values_that_it_was_read_with(jobs, damage, words):
    file, *inputs = declare_with_inputs(jobs)
    read(jobs)
    damage(*inputs)
    snapshot = read(jobs)
    assert summary(snapshot) == (["own-1"], 1, True) and words in snapshot.errors[0]
    write(file, "job {")
    assert summary(read(jobs)) == (["own-1"], 1, True)


def test_while_a_var_file_is_missing_no_job_file_counts_as_deleted(jobs):
    (_, var_file, _), other = declare_with_inputs(jobs), declare(jobs, "b")
    read(jobs)
    var_file.unlink()
    other.unlink()
    snapshot = read(jobs)
    assert summary(snapshot) == (["own-1", "b"], 1, False) and "a.vars: this var file is missing" in snapshot.errors[0]


@pytest.mark.parametrize("rest", ["#", "# managed by", "# defaults are in a.hcl\n", "# defaults\n# but"])
def test_a_var_file_that_is_cut_to_a_comment_keeps_its_values(jobs, rest):
    _, var_file, _ = declare_with_inputs(jobs)
    read(jobs)
    write(var_file, rest)
    for snapshot in (read(jobs), read(jobs)):
        assert summary(snapshot) == (["own-1"], 1, False) and "this var file has only comments" in snapshot.errors[0]
    write(var_file, "# defaults\r\n")
    assert summary(read(jobs)) == (["usual-1"], 0, True)


def test_inputs_that_never_had_values_may_be_a_comment_or_empty(jobs):
    _, var_file, end = declare_with_inputs(jobs)
    write(var_file, "# managed by ansible\n")
    write(end, "")
    write(jobs / "a.hcl", WITH_INPUTS.replace("}-$", "}$"))
    assert summary(read(jobs)) == summary(read(jobs)) == (["usual"], 0, True)


@pytest.mark.parametrize(("first", "files"), [(None, "b"), (None, "ab"), ({}, "b")])
def test_a_wrong_folder_stays_wrong_after_a_pass_that_saw_no_entry(jobs, first, files):
    for name in files:
        declare(jobs, name)
    read_with(jobs, first)
    snapshot = read_with(jobs, {"_reconciler-a-g-a": FolderMark(str(jobs.parent))})
    assert summary(snapshot) == ([], 1, False) and "another jobs folder" in snapshot.errors[0]


def test_a_folder_in_use_keeps_its_other_jobs_when_another_folder_has_marked_every_entry(jobs):
    declare(jobs, "a")
    declare(jobs, "b")
    read(jobs)
    for _ in range(2):
        assert summary(read_with(jobs, {"_reconciler-a-g-a": FolderMark(str(jobs.parent))})) == (["b"], 1, False)


def test_a_command_does_not_come_to_own_an_unmarked_entry_by_being_repeated(jobs):
    declare(jobs, "a")
    declare(jobs, "b")
    marks = {"_reconciler-a-g-a": FolderMark(), "_reconciler-b-g-b": FolderMark(str(jobs))}
    for _ in range(2):
        assert summary(read_with(jobs, marks)) == (["b"], 1, False)


def test_a_job_file_that_is_renamed_without_its_var_file_keeps_its_values(jobs):
    file, *_ = declare_with_inputs(jobs)
    read(jobs)
    file.rename(jobs / "b.hcl")
    assert summary(read(jobs)) == (["own-1"], 1, False)


def test_a_job_that_loses_its_variables_needs_no_var_file(jobs):
    _, var_file, _ = declare_with_inputs(jobs)
    read(jobs)
    var_file.unlink()
    declare(jobs, "a")
    assert summary(read(jobs)) == (["a"], 0, True)


def test_a_relative_path_keeps_the_link_that_the_shell_came_through(jobs, monkeypatch):
    declare(jobs, "a")
    (current := jobs.parent / "current").symlink_to(jobs.parent)
    monkeypatch.chdir(current)
    monkeypatch.setenv("PWD", str(current))
    [entry] = JobFolder(Path("jobs")).read(NODE).entries
    assert entry.request["Meta"] == {"reconciler-folder": str(current / "jobs")}


@pytest.mark.parametrize("stored", [str, lambda text: "\0" + json.dumps([text, []])], ids=["bare", "with inputs"])
def test_a_last_good_version_of_0_1_0_stays_in_use_and_is_saved_in_the_one_format(jobs, stored):
    file = declare(jobs, "a")
    read(jobs)
    [copy] = jobs.parent.rglob("jobs-*/a.hcl")
    text = file.read_text()
    copy.write_text(stored(text))
    write(file, "job {")
    for _ in range(2):
        assert summary(read(jobs)) == (["a"], 1, True)
        assert copy.read_text() == "\0" + json.dumps([text, []])


def test_a_damaged_last_good_version_proves_nothing_undeclared(jobs):
    file = declare(jobs, "a")
    read(jobs)
    [copy] = jobs.parent.rglob("jobs-*/a.hcl")
    copy.write_text(copy.read_text()[:-9])
    write(file, "job {")
    assert summary(read(jobs)) == ([], 1, False)


def test_a_folder_of_copies_that_cannot_be_trusted_is_named_with_the_fix(jobs, caplog):
    declare(jobs, "a")
    read(jobs)
    [copies] = jobs.parent.rglob("jobs-*")
    copies.chmod(0o777)
    assert summary(read(jobs)) == (["a"], 0, True)
    [record] = caplog.records
    assert record.path == str(copies) and "delete that folder" in record.fix


def test_a_var_file_with_a_wrong_name_is_named_with_the_right_one(jobs):
    _, var_file, _ = declare_with_inputs(jobs)
    assert read(jobs).warnings == ()
    before = JobFolder(jobs).stamps()
    write(jobs / "a.hcl.vars", 'name = "other"')
    write(jobs / "gone.VARS", "")
    assert JobFolder(jobs).stamps() != before
    for snapshot in (read(jobs), read_paths([jobs], NODE)):
        misnamed, orphan = snapshot.warnings
        assert "a.hcl.vars: it is not read" in misnamed and "name it a.vars," in misnamed and "gone.VARS" in orphan
        assert summary(snapshot) == (["own-1"], 0, True)
    var_file.rename(jobs / "a.vars.hcl")
    assert read(jobs).errors[-1].endswith("name it a.vars")


def test_a_var_file_that_is_moved_away_just_as_it_is_read_proves_nothing_undeclared(jobs, monkeypatch):
    (_, var_file, _), real = declare_with_inputs(jobs), JobFolder.read

    def read_in_mid_deployment(*args, **options):
        var_file.unlink()
        snapshot = real(*args, **options)
        write(var_file, 'name = "own"')
        return snapshot

    monkeypatch.setattr("reconciler.jobs.services.declared_jobs.SETTLE_TIME", 0)
    monkeypatch.setattr(JobFolder, "read", read_in_mid_deployment)
    assert asyncio.run(following(jobs)()) == (["usual-1"], 0, False)
