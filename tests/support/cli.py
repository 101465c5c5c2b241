"""Runs the real command, as a process of its own, against a sandbox."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from uuid import uuid4

from click import Context
from prometheus_client.parser import text_string_to_metric_families

from reconciler.cli.main import cli as commands
from reconciler.sandbox import processes
from tests.support import unprivileged
from tests.support.needs import unavailable
from tests.support.sandbox.api import Api
from tests.support.sandbox.machine import PATH
from tests.support.unprivileged import BOOT_ID
from tests.support.wait import eventually, retry_unless

ROOT = Path(__file__).parents[2]


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str
    seconds: float

    @property
    def json(self):
        retry_unless(self.stdout.strip(), f"no output: {self}")
        return json.loads(self.stdout)

    @property
    def findings(self):
        """The findings of `--json`, by entry ID."""
        return {finding["id"]: finding for finding in self.json["findings"]}

    def verdicts(self, ids):
        """The distinct (verdict, reason) pairs of these entries."""
        return {(self.findings[entry]["verdict"], self.findings[entry]["reason"]) for entry in ids}


@cache
def _takes_state_dir(command):
    found = commands.get_command(Context(commands), command)
    return bool(found) and any("--state-dir" in parameter.opts for parameter in found.params)


def _with_boot_id(boot_file, argv):
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    return [*unshare, "sh", "-c", f'mount --bind "$0" {BOOT_ID} && exec "$@"', str(boot_file), *argv]


@cache
def can_change_boot_id():
    try:
        return subprocess.run(_with_boot_id(BOOT_ID, ["true"]), capture_output=True, check=False).returncode == 0
    except OSError:
        return False


class Cli:
    """`cli("sync", "--json")`. It has a state folder of its own, and sees only the agents of one sandbox host.

    `env` adds variables, and removes those set to None. After `reboot()`, commands see another boot ID.
    `python` names another interpreter, which then runs the product that is installed in it.

    On a host with containers it runs inside that machine, as a user with no privilege. Put its files in `cli.folder`,
    or name their folders in `reveal`. `hidepid` hides the processes of other users from it.
    """

    def __init__(
        self, sandbox, host=None, *, env=None, state_dir=None, source=None, python=None, hidepid=False, reveal=()
    ):
        self.sandbox = sandbox
        self.machine = host.machine if host else None
        assert self.machine or not hidepid, "hidepid needs a host with containers"
        self.folder = sandbox.folder / f"cli-{uuid4().hex[:8]}"
        self.folder.mkdir()
        self.state_dir = state_dir or self.folder / "state"
        self.source = source or (None if python else ROOT)
        self.python = str(python or sys.executable)
        self.hidepid = hidepid
        self.reveal = [*reveal, self.folder, *filter(None, [self.source, state_dir])]
        if self.machine:
            self.reveal += unprivileged.folders_of(self.python)
            for folder in filter(None, [self.folder, state_dir]):
                unprivileged.give(folder)
            if self.source:
                unprivileged.compile_source(self.source)
        self.boot_id = None
        self.daemons = []
        # An agent that the sandbox lacks gets a closed port: the default address might be a real one.
        nowhere = f"http://127.0.0.1:{sandbox.ports.one()}"
        self.env = {"CONSUL_HTTP_ADDR": nowhere, "NOMAD_ADDR": nowhere} | sandbox.environment(host) | (env or {})

    def reboot(self):
        if not can_change_boot_id():
            unavailable("needs root or user namespaces, to give a command another boot ID")
        self.boot_id = str(uuid4())

    def argv(self, *args):
        return self.machine.argv(self._command(args)) if self.machine else self._command(args)

    def _command(self, args):
        args = [str(argument) for argument in args]
        if args and self.state_dir and "--state-dir" not in args and _takes_state_dir(args[0]):
            args[1:1] = ["--state-dir", str(self.state_dir)]
        argv = [self.python, "-P", "-m", "reconciler", *args]
        boot_file = None
        if self.boot_id:
            boot_file = self.folder / f"boot-{self.boot_id}"
            boot_file.write_text(f"{self.boot_id}\n")
        if self.machine:
            boot_file = boot_file or self.machine.boot_file
            return unprivileged.command(
                argv, reveal=self.reveal, boot_file=boot_file, hidepid=self.hidepid, cwd=self.folder
            )
        return _with_boot_id(boot_file, argv) if boot_file else argv

    def environment(self, env=None):
        own = {processes.MARK: str(self.folder), "PYTHONPATH": self.source, "HOME": str(self.folder)}
        own["CONSUL_RECONCILER_CONFIG"] = os.devnull  # The machine may have the product installed.
        if self.machine:
            own["PATH"] = PATH
        unset = dict.fromkeys(["PYTHONDONTWRITEBYTECODE", "XDG_STATE_HOME", "FORCE_COLOR"])
        variables = processes.clean_environment() | own | unset | self.env | (env or {})
        return {name: str(value) for name, value in variables.items() if value is not None}

    def __call__(self, *args, env=None, timeout=120, stdin=""):
        started, pipes = time.monotonic(), dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with self.popen(*args, env=env, **pipes) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout)
            finally:
                process.kill()
        assert "Traceback (most recent call last)" not in stderr, stderr
        return Result(process.returncode, stdout, stderr, time.monotonic() - started)

    def popen(self, *args, env=None, **options):
        if self.machine:
            return self.machine.popen(self._command(args), env=self.environment(env), text=True, **options)
        return subprocess.Popen(self.argv(*args), env=self.environment(env), text=True, **options)

    def daemon(self, *args, env=None, wait=True):
        """Start `run` on a port of its own. With `wait`, return once /health is 200."""
        daemon = Daemon(self, args, env, self.sandbox.ports.one())
        self.daemons.append(daemon)
        if wait:
            daemon.wait_healthy()
        return daemon

    def close(self):
        processes.cut_power(self.folder)
        for daemon in self.daemons:
            daemon.kill()


class Daemon:
    def __init__(self, cli, args, env, port):
        self.port = port
        address = f"{cli.machine.address if cli.machine else '127.0.0.1'}:{port}"
        self.url = f"http://{address}"
        self.log_file = cli.folder / f"daemon-{len(cli.daemons)}.log"
        with self.log_file.open("w") as log:
            self.process = cli.popen(
                "run", "--listen", address, *args, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    @property
    def running(self):
        return self.process.poll() is None

    def get(self, path):
        """The status and the text of a page."""
        connection = Api(self.url, timeout=30).connection()
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def health(self):
        return self.get("/health")

    def wait_healthy(self, status=200):
        def answers():
            if not self.running:
                raise RuntimeError(f"the daemon exited with {self.process.returncode}:\n{self.log}")
            code, text = self.health()
            retry_unless(code == status, text)
            return True

        eventually(answers, f"/health to be {status}")

    def metrics(self):
        """Every sample, each with `.name`, `.labels` and `.value`."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples with these labels; `consul_reconciler_` may be left out of the name."""
        names = (name, f"consul_reconciler_{name}")
        return sum(s.value for s in self.metrics() if s.name in names and labels.items() <= s.labels.items())

    def send(self, signum):
        self.process.send_signal(signum)

    def stop(self, timeout=30):
        """SIGTERM; returns the exit code."""
        self.send(signal.SIGTERM)
        try:
            return self.process.wait(timeout)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
