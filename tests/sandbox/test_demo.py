import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from reconciler.sandbox import binaries, processes
from tests.support.cli import ROOT
from tests.support.sandbox.api import Api
from tests.support.wait import eventually

# Root becomes nobody. It keeps only the right to read, since Python and the checkout may lie in root's home.
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
AS_NOBODY += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


class Demo:
    """The command as a terminal would run it, in a process group of its own, and never as root."""

    def __init__(self, folder):
        self.folder = folder
        folder.chmod(0o777)
        self.env = processes.clean_environment() | {"TMPDIR": str(folder), "HOME": str(folder), "PYTHONPATH": str(ROOT)}
        for program, version in (("consul", binaries.CONSUL_VERSION), ("nomad", binaries.NOMAD_VERSION)):
            self.env[f"SANDBOX_{program.upper()}"] = shutil.copy(binaries.fetch(program, version), folder)
        self.process = None

    def start(self, *args, **env):
        user = AS_NOBODY if os.geteuid() == 0 else []
        if user and subprocess.run([*user, "true"], check=False).returncode:
            # Containers lack that capability, and there Python is readable anyway.
            user = user[:4]
        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [*user, sys.executable, "-m", "reconciler", "demo", *args],
                env=self.env | env,
                cwd=self.folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def wait_for(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None, repr(text), timeout=120)
        assert text in self.output

    def interrupt(self):
        assert processes.marked(self.folder)
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)

    def left_behind(self):
        return [*processes.marked(self.folder), *self.folder.glob("sandbox-*")]


@pytest.fixture
def demo():
    with tempfile.TemporaryDirectory() as folder:
        demo = Demo(Path(folder))
        yield demo
        if demo.process:
            demo.process.kill()
            demo.process.wait()
        eventually(lambda: not demo.left_behind())


def test_the_demo_cleans_up_after_a_power_cut_within_a_minute_and_without_root(demo):
    started = time.monotonic()
    # The user's own settings must not reach the demo's commands.
    demo.start(CONSUL_RECONCILER_DRY_RUN="true", CONSUL_HTTP_TOKEN="the-users-own")

    assert demo.process.wait(120) == 0, demo.output
    assert time.monotonic() - started < 60
    before, after = demo.output.split("3. Cut")[1].split("5. Clean up")
    assert (before.count("STALE\n"), before.count("live\n")) == (2, 2)
    assert (after.count("STALE\n"), after.count("live\n")) == (0, 2)
    assert "Removed 2 stale entries and kept 2 live ones" in after
    assert not demo.left_behind()


def test_ctrl_c_leaves_nothing_behind(demo):
    demo.start()
    demo.wait_for("IN NOMAD")

    assert demo.interrupt() == 1
    assert not demo.left_behind()
    assert "Traceback" not in demo.output


@pytest.mark.full
def test_keep_serves_the_page_and_prints_variables_that_work(demo):
    demo.start("--keep")
    demo.wait_for("Ctrl-C stops everything")

    page = re.search(r"Status page: (\S+)/", demo.output)[1]
    assert b"<html" in Api(page).request("GET", "/")
    exports = "\n".join(re.findall(r"export .*", demo.output))
    history = subprocess.run(
        ["sh", "-c", f'{exports}\n"$0" -m reconciler plan && "$0" -m reconciler history', sys.executable],
        env=demo.env,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Nothing is stale" in history.stdout
    assert "allocation_finished" in history.stdout

    assert demo.interrupt() == 0
    assert not demo.left_behind()


def test_a_binary_that_does_not_exist_gives_one_line(demo):
    demo.start(SANDBOX_NOMAD="/no/such/nomad")

    assert demo.process.wait(60) == 1
    assert demo.output.splitlines()[-1].startswith("error: SANDBOX_NOMAD=/no/such/nomad is not a program")
    assert not demo.left_behind()
