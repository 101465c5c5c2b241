"""An accident to the jobs folder harms nothing and is reported, and a deliberate deletion removes. On a real Consul.

The accidents run with no grace period, so that it cannot hide a wrong verdict.
"""

import json
import shutil
import socket
import subprocess

import pytest

from reconciler.jobs.files.folder import JobFolder, read_paths
from reconciler.jobs.files.host_node import host_node
from tests.jobs.declared.declared_host import job, script, service, write
from tests.jobs.declared.test_identities import NATIVE, identities, issued
from tests.support.needs import needs
from tests.support.wait import consistently, eventually

NO_GRACE = ("--grace", "0s")
KEPT, HELD, REMOVED = ("keep", "task_running"), ("hold", "unconfirmed"), ("removed", "service_undeclared")
ROLE = 'variable "role" { default = "replica" }\n'


def declare_db_and_web(host):
    """`db` has a var file and a template, and `web` a script check. Both have identities."""
    template = f'template {{\ndata = "${{var.role}}"\ndestination = "{host.folder}/role"\nchange_mode = "noop"\n}}'
    write(host.jobs / "db.vars", 'role = "primary"\n')
    write(host.jobs / "db.hcl", ROLE + job("db", service("db-${var.role}", NATIVE), host.task("t", template)))
    host.declare("web", host.task("t", service("web", NATIVE, script("probe", f"date +%s >> {host.folder}/runs"))))


class Watch:
    """Holds what Consul and the template's file had before an accident."""

    def __init__(self, host):
        self.host = host
        host.wait_for_services("db-primary", "web")
        host.wait_for_statuses(probe="passing")
        eventually((host.folder / "role").exists)
        self.before = self.now()

    def now(self):
        return self.host.catalog(), (self.host.folder / "role").read_text(), issued(self.host)

    def unharmed(self, seconds=0.5):
        consistently(lambda: self.now() == self.before, seconds=seconds)

    def script_runs(self):
        runs = len(self.host.times("runs"))
        eventually(lambda: len(self.host.times("runs")) > runs + 2, "the script check to go on")


def reports(daemon, words):
    eventually(lambda: words in daemon.health()[1] and words in daemon.log, f"/health and the log to say {words!r}")
    assert json.loads(daemon.health()[1])["status"] == "degraded"


def recovers(daemon):
    eventually(lambda: json.loads(daemon.health()[1])["status"] == "ok", "/health to be ok")


def commands_report(host, words):
    for result in (host("sync", *NO_GRACE), host.cli("validate", "--jobs", host.jobs)):
        assert result.code == 2 and words in result.stderr, result
    assert any(c["status"] == "fault" and words in c["detail"] for c in host("doctor").json["checks"])
    assert "revoke" not in dict(identities(host, code=2)).values()


@pytest.fixture
def in_namespace(declared_host, monkeypatch):
    """Puts the commands in a mount namespace of their own, and runs a program there."""
    needs("root", "unshare", "nsenter")
    argv, pipes = (
        ["unshare", "--mount", "sh", "-c", "echo; exec cat"],
        dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
    )
    with subprocess.Popen(argv, **pipes) as holder:
        assert holder.stdout.readline()
        enter, plain = ["nsenter", "--mount", f"--target={holder.pid}"], declared_host.cli.argv
        monkeypatch.setattr(declared_host.cli, "argv", lambda *args: [*enter, *plain(*args)])
        yield lambda *args: subprocess.run([*enter, *args], check=True)


@pytest.mark.full
def test_an_unmounted_folder_harms_nothing_even_after_a_restart_or_with_the_state_lost(declared_host, in_namespace):
    host = declared_host
    declare_db_and_web(host)
    disk = host.jobs.rename(host.folder / "disk")
    host.jobs.mkdir(mode=0o755)
    in_namespace("mount", "--bind", disk, host.jobs)
    daemon = host.daemon(*NO_GRACE)
    identities(host)
    watch = Watch(host)

    in_namespace("umount", "--lazy", host.jobs)
    reports(daemon, "has no job files")
    commands_report(host, f"touch {host.jobs}/no-jobs")
    for lose_state in (False, True):
        daemon.stop()
        if lose_state:
            shutil.rmtree(host.cli.state_dir)
        daemon = host.daemon(*NO_GRACE)
        reports(daemon, "has no job files")
        if not lose_state:
            watch.script_runs()
        watch.unharmed()
    in_namespace("mount", "--bind", disk, host.jobs)
    recovers(daemon)
    watch.script_runs()
    watch.unharmed()


def test_a_folder_that_is_deleted_and_copied_file_by_file_harms_nothing(declared_host):
    host = declared_host
    declare_db_and_web(host)
    source = shutil.copytree(host.jobs, host.folder / "source")
    daemon = host.daemon(*NO_GRACE)
    watch = Watch(host)

    shutil.rmtree(host.jobs)
    reports(daemon, "the jobs folder cannot be read")
    host.jobs.mkdir(mode=0o755)
    reports(daemon, "has no job files")
    shutil.copy(source / "db.hcl", host.jobs)
    reports(daemon, "db.vars: this var file is missing")
    shutil.copy(source / "db.vars", host.jobs)
    watch.unharmed(seconds=1)
    shutil.copy(source / "web.hcl", host.jobs)
    recovers(daemon)
    watch.script_runs()
    watch.unharmed()


@pytest.mark.full
def test_a_blank_or_vanished_var_file_renames_nothing_even_with_the_state_lost(declared_host):
    host, var_file = declared_host, declared_host.jobs / "db.vars"
    declare_db_and_web(host)
    daemon = host.daemon(*NO_GRACE)
    identities(host)
    watch = Watch(host)

    var_file.write_text("")
    reports(daemon, f"{var_file}: this var file is blank")
    watch.unharmed()
    var_file.unlink()
    reports(daemon, f"{var_file}: this var file is missing")
    commands_report(host, f"{var_file}: this var file is missing")
    daemon.stop()
    shutil.rmtree(host.cli.state_dir)
    daemon = host.daemon(*NO_GRACE)
    reports(daemon, f"{var_file}: this var file is missing")
    assert host("render").code == 2
    watch.unharmed()

    write(var_file, "# defaults\n")
    host.wait_for_services("db-replica", "web")
    recovers(daemon)


@pytest.mark.parametrize("same_state", [True, False])
def test_another_folder_removes_registers_and_revokes_nothing(declared_host, same_state):
    host, own = declared_host, declared_host.jobs
    declare_db_and_web(host)
    host.verdicts()
    identities(host)
    before = host.catalog(), issued(host)
    host.jobs = shutil.copytree(own, host.folder / "other")
    write(host.jobs / "db.vars", 'role = "replica"')
    (host.jobs / "web.hcl").unlink()
    if not same_state:
        host.cli.state_dir = host.folder / "other-state"

    for _ in range(2):  # The first must not make the folder this host's.
        result = host("sync", *NO_GRACE)
        assert result.code == 2 and f"another jobs folder, {own}, registered 2 entries" in result.stderr
    assert identities(host, code=2) == [("db-primary", "hold"), ("web", "hold")]
    assert (host.catalog(), issued(host)) == before

    # The policy for `identities` shows no entries, and so no marks.
    (host.jobs / "db.vars").write_text('role = "primary"')
    token = host.box.consul.create_token('acl = "write"\nagent_prefix "" { policy = "read" }')
    assert ("web", "hold") in identities(host, code=2, token=token.secret)
    assert issued(host) == before[1]


def test_a_deleted_job_goes_once_its_port_closes_or_else_after_the_grace_period(declared_host):
    host, ran = declared_host, script("probe", f"date +%s >> {declared_host.folder}/runs")
    with socket.create_server(("127.0.0.1", 0)) as stays, socket.create_server(("127.0.0.1", 0)) as closes:
        for name, server in {"stays": stays, "closes": closes}.items():
            host.declare(name, service(name, 'port = "p"'), host.task("t"), p=server.getsockname()[1])
        host.declare("portless", host.task("t", service("portless", ran)))
        daemon = host.daemon("--grace", "1h")
        host.wait_for_statuses(probe="passing")
        write(host.jobs / "no-jobs", "")
        for file in host.jobs.glob("*.hcl"):
            file.unlink()
        eventually(lambda: daemon.metric("entries", verdict="hold", reason="still_serving") == 2)
        closes.close()
        eventually(lambda: "closes" not in host.catalog())
        runs = len(host.times("runs"))
        eventually(lambda: len(host.times("runs")) > runs + 5, "the script check to go on")
        assert host.catalog().keys() == {"stays", "portless"}
        daemon.stop()

        shutil.rmtree(host.cli.state_dir)
        daemon = host.daemon("--grace", "2s")
        host.wait_for_services()
        recovers(daemon)


def test_a_renamed_job_is_replaced_at_once_and_a_renamed_service_keeps_its_old_name_for_a_while(declared_host):
    host = declared_host
    with socket.create_server(("127.0.0.1", 0)) as server:

        def declare(job_name, name):
            text = job(job_name, service(name, 'port = "p"'), host.task("t"), p=server.getsockname()[1])
            write(host.jobs / "a.hcl", text)

        declare("old", "web")
        daemon = host.daemon("--grace", "1h")
        declare("new", "web")
        eventually(lambda: daemon.metric("removals_total", reason="service_undeclared", outcome="removed"))
        assert host.catalog()["web"]["ID"] == "_reconciler-new-g-web-p"
        declare("new", "www")
        eventually(lambda: daemon.metric("entries", verdict="hold", reason="still_serving"))
        assert host.catalog().keys() == {"web", "www"}


def test_a_swapped_link_is_the_same_folder_and_a_moved_folder_takes_its_entries_along(declared_host):
    host, current = declared_host, declared_host.folder / "current"
    for name in "abc":
        host.declare(name, service(name), host.task("t"))
    first, second = host.jobs, shutil.copytree(host.jobs, host.folder / "second")
    (second / "c.hcl").unlink()
    current.symlink_to(first)
    host.jobs = current
    host.verdicts()
    host.jobs = first  # By its own name, it must not take the entries from the link.
    assert host.verdicts() == dict.fromkeys("abc", KEPT)

    current.unlink()
    current.symlink_to(second)
    host.jobs = current
    assert host.verdicts("sync", *NO_GRACE) == {"a": KEPT, "b": KEPT, "c": REMOVED}

    current.unlink()
    host.jobs = second.rename(host.folder / "moved")
    assert host.verdicts() == dict.fromkeys("ab", ("registered", "service_changed"))
    (host.jobs / "b.hcl").unlink()
    assert host.verdicts("sync", *NO_GRACE) == {"a": KEPT, "b": REMOVED}


def test_an_entry_with_no_mark_goes_only_if_this_folders_last_good_version_declared_it(declared_host):
    """Entries and state are as version 0.1.0 left them: plain requests, and a copy of each job file."""
    host = declared_host
    for name in "ab":
        host.declare(name, service(name), host.task("t"))
    for entry in read_paths([host.jobs], host_node()).entries:
        host.api.put("/v1/agent/service/register", entry.request)
    JobFolder(host.jobs, host.cli.state_dir).read(host_node(), {}, remember=True)
    host.wait_for_services("a", "b")
    own, host.jobs = host.jobs, host.folder / "other"
    host.jobs.mkdir(mode=0o755)
    host.declare("c", service("c"), host.task("t"))
    assert host.verdicts("sync", *NO_GRACE, code=2) == {"a": HELD, "b": HELD}

    host.jobs = own
    (own / "b.hcl").unlink()
    assert host.verdicts() == {"a": ("registered", "service_changed"), "b": HELD}
    assert host.verdicts("sync", *NO_GRACE) == {"a": KEPT, "b": REMOVED}


def test_a_checkout_takes_no_unmarked_entry_and_the_daemon_does(declared_host):
    host, own = declared_host, declared_host.jobs
    host.declare("a", service("a"), host.task("t"))
    host.api.put("/v1/agent/service/register", read_paths([own], host_node()).entries[0].request)
    host.wait_for_services("a")
    before, host.jobs = host.catalog(), shutil.copytree(own, host.folder / "checkout")
    for _ in range(2):
        assert host.verdicts("sync", *NO_GRACE, code=2) == {"a": HELD}
    assert host.catalog() == before

    host.jobs = own
    host.daemon(*NO_GRACE)
    eventually(lambda: host.catalog()["a"]["Meta"] == {"reconciler-folder": str(own)})


def test_a_daemon_on_a_copy_of_the_folder_runs_the_script_checks_and_changes_no_entry(declared_host):
    host, old = declared_host, declared_host.jobs
    host.declare("web", host.task("t", service("web", script("probe", "true"))))
    host.verdicts()
    assert host.statuses() == {"probe": "critical"}
    host.jobs = shutil.copytree(old, host.folder / "copy")
    daemon = host.daemon(*NO_GRACE)
    reports(daemon, "another jobs folder")
    host.wait_for_statuses(probe="passing")
    assert host.catalog()["web"]["Meta"] == {"reconciler-folder": str(old)}

    daemon.stop()
    old.rename(host.folder / "away")
    recovers(host.daemon(*NO_GRACE))
    eventually(lambda: host.catalog()["web"]["Meta"] == {"reconciler-folder": str(host.jobs)})
