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
from reconciler.sandbox.api import Api
from tests.support.needs import unavailable
from tests.support.wait import eventually

ROOT = Path(__file__).parents[2]
BOOT_ID = "/proc/sys/kernel/random/boot_id"


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str
    seconds: float

    @property
    def json(self):
        assert self.stdout.strip(), f"no output: {self}"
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
    """

    def __init__(self, sandbox, host=None, *, env=None, state_dir=None, source=ROOT):
        self.sandbox = sandbox
        self.folder = sandbox.folder / f"cli-{uuid4().hex[:8]}"
        self.folder.mkdir()
        self.state_dir = state_dir or self.folder / "state"
        self.source = source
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
        args = [str(argument) for argument in args]
        if args and self.state_dir and "--state-dir" not in args and _takes_state_dir(args[0]):
            args[1:1] = ["--state-dir", str(self.state_dir)]
        argv = [sys.executable, "-P", "-m", "reconciler", *args]
        if not self.boot_id:
            return argv
        boot_file = self.folder / f"boot-{self.boot_id}"
        boot_file.write_text(f"{self.boot_id}\n")
        return _with_boot_id(boot_file, argv)

    def environment(self, env=None):
        own = {processes.MARK: str(self.folder), "PYTHONPATH": str(self.source), "HOME": str(self.folder)}
        unset = dict.fromkeys(["PYTHONDONTWRITEBYTECODE", "XDG_STATE_HOME", "FORCE_COLOR"])
        variables = processes.clean_environment() | own | unset | self.env | (env or {})
        return {name: str(value) for name, value in variables.items() if value is not None}

    def __call__(self, *args, env=None, timeout=120, stdin=""):
        argv, started = self.argv(*args), time.monotonic()
        done = subprocess.run(
            argv, env=self.environment(env), input=stdin, capture_output=True, text=True, timeout=timeout, check=False
        )
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        return Result(done.returncode, done.stdout, done.stderr, time.monotonic() - started)

    def popen(self, *args, env=None, **options):
        return subprocess.Popen(self.argv(*args), env=self.environment(env), text=True, **options)

    def daemon(self, *args, env=None, wait=True, port=None):
        """Start `run` on a port of its own. With `wait`, return once /health is 200."""
        daemon = Daemon(self, args, env, port or self.sandbox.ports.one())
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
        self.url = f"http://127.0.0.1:{port}"
        self.log_file = cli.folder / f"daemon-{len(cli.daemons)}.log"
        with self.log_file.open("w") as log:
            self.process = cli.popen(
                "run", "--listen", f"127.0.0.1:{port}", *args, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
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
            assert code == status, text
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
