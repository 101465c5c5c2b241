"""The main job on the oldest Python that the product allows, and on the newest that there is."""

import os
import subprocess
from uuid import uuid4

import pytest

from tests.support.certificates import make_tls
from tests.support.cli import ROOT
from tests.support.ghosts import make_nomad_ghost
from tests.support.needs import needs
from tests.support.sandbox.api import Tls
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
        return make_nomad_ghost(cluster, f"_nomad-task-{uuid4()}-server-ghost-", "ghost")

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


def test_a_state_folder_that_is_closed_is_not_taken_for_an_empty_one(python, tmp_path):
    (tmp_path / "state").mkdir(mode=0)
    not_root = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    argv = [*not_root, python, "-m", "reconciler", "history", "--state-dir", tmp_path / "state"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "cannot be read: Permission denied" in done.stderr


@pytest.mark.full
def test_a_plain_openssl_authority_is_trusted_as_the_official_clis_trust_it(python, openssl_agent, new_cli, tmp_path):
    """It has no key usage, which Python demands by default from 3.13."""
    cli = new_cli(openssl_agent, python=python, source=ROOT)
    done = cli("plan", "--no-nomad")
    assert done.code == 0, done
    assert cli("plan", "--no-nomad", env={"CONSUL_CACERT": make_tls(tmp_path).ca_file}).code == 1


@pytest.fixture(scope="module")
def openssl_agent(new_module_sandbox, tmp_path_factory):
    needs("openssl")
    folder = tmp_path_factory.mktemp("tls")
    new = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for arguments in (
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=agent -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1",
    ):
        subprocess.run(f"{new} {arguments}".split(), cwd=folder, capture_output=True, check=True)
    return new_module_sandbox(nomad=False, tls=Tls(folder / "ca.pem", folder / "cert.pem", folder / "key.pem", True))
