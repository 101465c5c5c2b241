"""The GitHub Actions workflow cannot run here, so it is only linted."""

import subprocess

from reconciler.sandbox.binaries import fetch
from tests.support.cli import ROOT


def test_actionlint_accepts_the_workflow():
    argv = [fetch("actionlint"), ROOT / ".github/workflows/ci.yml"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
