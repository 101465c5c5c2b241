"""The main job on the oldest Python that the product allows, and on the newest that there is."""

import subprocess
from uuid import uuid4

import pytest

from tests.support.cli import ROOT
from tests.support.ghosts import make_nomad_ghost
from tests.support.sandbox.jobs import web_job
from tests.support.sandbox.pythons import OLDEST, python_with_dependencies
from tests.support.wait import eventually

IMPORT_ALL = """
import importlib, pkgutil, reconciler
for module in pkgutil.walk_packages(reconciler.__path__, "reconciler."):
    if not module.name.endswith("__main__"):
        print(importlib.import_module(module.name).__name__)
"""


@pytest.fixture(scope="module", params=[OLDEST, None], ids=[OLDEST, "newest"])
def python(request):
    return python_with_dependencies(request.param)


def test_every_module_imports_without_a_warning(python):
    done = subprocess.run([python, "-Werror", "-c", IMPORT_ALL], cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert "reconciler.daemon.daemon" in done.stdout.split()


def test_each_command_removes_a_stale_entry_and_keeps_the_live_one(python, cluster, run_job, new_cli, observer):
    cli = new_cli(cluster, python=python, source=ROOT)
    live = cluster.entries(*run_job(web_job()))

    def stale_entry():
        return make_nomad_ghost(cluster, f"_nomad-task-{uuid4()}-server-web-", "web")

    removed = [stale_entry()]
    plan = cli("plan", "--json")
    assert (plan.code, plan.findings[removed[0]]["verdict"]) == (3, "remove")
    assert removed[0] in observer.anywhere()
    for command in ("sync", "startup", "shutdown"):
        assert cli(command).code == 0
        assert removed[-1] not in observer.anywhere(), command
        removed.append(stale_entry())
    daemon = cli.daemon()
    eventually(lambda: removed[-1] not in observer.anywhere(), "the daemon to remove the entry")
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.log
    assert live <= observer.everywhere()
    journal = cli("history", "--json").stdout
    assert [entry for entry in removed if entry not in journal] == []
