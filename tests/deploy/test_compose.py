"""docker-compose.yml and the Dockerfile, as far as they can be checked with no container engine."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reconciler.sandbox import binaries
from tests.support.cli import ROOT


@pytest.fixture(scope="module")
def services():
    argv = [binaries.fetch("docker-compose"), "--file", ROOT / "docker-compose.yml", "config", "--format", "json"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_compose_accepts_the_file_and_publishes_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert {service.get("network_mode") for service in services.values()} == {None, "service:host"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", ()) if mount["type"] == "bind"]
    assert all(Path(mount["source"]).is_file() and mount["read_only"] for mount in mounts)


def test_the_build_context_is_enough_for_a_wheel_with_the_page(tmp_path):
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    [wheel] = (tmp_path / "dist").iterdir()
    assert all(
        f"reconciler/daemon/web/page/{name}".encode() in wheel.read_bytes() for name in ("index.html", "page.js")
    )
