"""The product as an operator installs it: outside the checkout, without the test dependencies."""

import subprocess
import sys
from uuid import uuid4

import pytest

from tests.support.cli import ROOT
from tests.support.observer import Observer


def _run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_installed_copy_cleans_a_real_agent(source, new_sandbox, new_cli, tmp_path):
    package = f"git+file://{ROOT}"
    if source == "wheel":
        _run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        [package] = (tmp_path / "dist").glob("*.whl")
    _run(sys.executable, "-m", "venv", tmp_path / "venv")
    _run(tmp_path / "venv/bin/pip", "install", "--constraint", ROOT / "requirements.lock", package)
    [installed] = tmp_path.glob("venv/lib/*/site-packages/reconciler")
    assert list(installed.glob("deploy/systemd/*.service"))
    assert list(installed.glob("deploy/policies/*"))

    box = new_sandbox()
    box.consul.make_ghost(box.host.consul, stale := f"_nomad-task-{uuid4()}-server-web-", "web")
    command, env = tmp_path / "venv/bin/consul-reconciler", new_cli(box).environment({"PYTHONPATH": None})
    assert "1 removed" in _run(command, "sync", "--state-dir", tmp_path, env=env, cwd=tmp_path)
    assert stale not in Observer(box.host.consul).anywhere()
    assert "install-units" in _run(command, "--help", env=env, cwd=tmp_path)
