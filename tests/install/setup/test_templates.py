"""`setup --templates` is all that a client needs for `apply`."""

import pytest

from tests.install.setup.shell import Shell
from tests.jobs.apply.edited_job import EditedJob
from tests.support.systemd import DAEMON, needs_systemd
from tests.support.wait import eventually

pytestmark = [needs_systemd, pytest.mark.full]


def test_after_setup_with_templates_an_edit_reaches_the_task(new_sandbox, new_cli, machine, tmp_path):
    shell = Shell(machine, box := new_sandbox())
    shell.setup("--yes")
    done = shell.setup("--yes", "--templates")
    assert "it can take turns and report" in done.stdout and shell.config()["templates"] is True
    assert shell.policies("nomad") == {"consul-reconciler-read", "consul-reconciler-edits"}
    assert shell.setup("--templates").stdout.startswith("Nothing to change.")
    shell.start_units()
    assert machine.systemctl("show", "--value", "--property=User", DAEMON).strip() == "root"

    app = EditedJob(box, new_cli, tmp_path)
    app.run("one")
    eventually(lambda: "current" in app.apply("two", "--dry-run").stdout, "the daemon's first report")
    app.applies(None, "--yes")
    assert app.reads() == [["one", "two"]]

    shell.setup("--yes", "--remove")
    assert not machine.path(f"/etc/systemd/system/{DAEMON}.d/templates.conf").exists()
