"""A Docker host loses power, and is back as soon as its allocations are lost."""

import subprocess
import sys

import pytest

from tests.scenarios.docker_host import HEARTBEAT, DockerHost
from tests.scenarios.watching import LIVE, PATIENCE, removals
from tests.support.cli import ROOT
from tests.support.cluster_scope import health
from tests.support.layouts import also_with_workload_identity
from tests.support.needs import needs_containers
from tests.support.sandbox.jobs import SHAPES, shaped_job
from tests.support.wait import NotYet, eventually

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

CONTAINERS = ("docker_ports", "bridge", "alloc_address", "no_port")


@also_with_workload_identity
def test_an_ordinary_power_cut_is_cleaned_up_quietly(new_sandbox, new_cli):
    """The client that returns registers entries again while it tears their allocations down."""
    box = new_sandbox(containers=True, heartbeat=HEARTBEAT)
    docker = DockerHost(box, new_cli(box, box.host), change=lambda job: job)  # With the usual restart policy.
    # The more it has to tear down, the more often the client syncs with Consul meanwhile.
    more = [a for shape in ("bridge", "docker_ports") for a in box.run_job(shaped_job(shape, count=3))]
    old = docker.entries_of(SHAPES) | box.entries(*more)
    docker.watcher.wait_for(old, LIVE)
    box.host.power_cut()
    docker.wait_status("lost")
    # As at a boot with no `startup` hook, the daemon and the client start together.
    box.host.consul.start()
    box.host.nomad.start(wait=False)
    docker.watch()

    new = set().union(*docker.replacements().values())
    # Not always to their end: Nomad can try for minutes to kill a bridge-mode container that is already dead.
    docker.wait_status("complete", "failed", "running")
    watcher = docker.watcher

    def left():
        return old & (box.consul.catalog(box.host.name).keys() | box.host.consul.services().keys())

    def gone_for_good():
        if stayed := left():
            raise NotYet(watcher.verdicts(stayed))
        watcher.outlast_grace()
        return not left()

    eventually(gone_for_good, "the old entries to go", timeout=PATIENCE)
    assert watcher.daemon.metric("removals_total", outcome="returned") == 0
    assert "restart that Nomad client" not in watcher.daemon.log
    assert (health(watcher.daemon)["status"], watcher.verdicts(new)) == ("ok", {LIVE})
    removed = removals(docker.cli)
    assert removed and removed.keys() <= old


def _run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_installed_from_a_wheel_the_daemon_cleans_up_after_a_power_cut(new_sandbox, new_cli, tmp_path):
    needs_containers()
    # Before the sandbox, whose network has no way out.
    _run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    _run(sys.executable, "-m", "venv", tmp_path / "venv")
    _run(tmp_path / "venv/bin/pip", "install", "--constraint", ROOT / "requirements.lock", wheel)

    box = new_sandbox(containers=True, heartbeat=HEARTBEAT)
    cli = new_cli(box, box.host, python=tmp_path / "venv/bin/python")
    assert "PYTHONPATH" not in cli.environment()
    docker = DockerHost(box, cli, CONTAINERS)
    docker.reboot_without_nomad()
    assert docker.once_dead() == {shape: {"host_rebooted"} for shape in CONTAINERS}
