"""The daemons under test. Each reaches its agents through proxies, and reads its tokens from files."""

import re
import signal
import subprocess
import threading
from pathlib import Path

from reconciler.sandbox.api import Api
from tests.support.cli import ROOT, Cli
from tests.support.proxy import Proxy
from tests.support.wait import eventually


class Daemon:
    def __init__(self, name, sandbox, host, judge, source, logs):
        """Node scope on `host`; cluster scope beside the servers if that is None."""
        self.name, self.sandbox, self.host = name, sandbox, host
        self.proxies = {
            "consul": Proxy(host.consul if host else sandbox.consul.server, record=False),
            "nomad": Proxy(host.nomad if host else sandbox.nomad.server, record=False),
        }
        self.proxies["consul"].witness = judge.witness(name, self.proxies["consul"].agent.name)
        self.cli = Cli(sandbox, host, source=source)
        self.tasks_file = self.cli.folder / "tasks"
        self.cli.env = {
            "CONSUL_HTTP_ADDR": self.proxies["consul"].url,
            "NOMAD_ADDR": self.proxies["nomad"].url,
            "PYTHONPATH": f"{source}:{Path(__file__).parent / 'probe'}",
            "CHAOS_TASKS_FILE": self.tasks_file,
        }
        self.config = self.cli.folder / "config.toml"
        self.config.write_text("".join(f'[{a}]\ntoken_file = "{self.cli.folder}/{a}.token"\n' for a in self.proxies))
        self.tokens = {}
        self.port = sandbox.ports.one()
        self.log_file = logs / f"{name}.log"
        self.process = None
        self.samples = []
        for agent in self.proxies:
            self.issue_token(agent)

    def issue_token(self, agent):
        policy = "nomad-read" if agent == "nomad" else "consul-node" if self.host else "consul-cluster"
        rules = (ROOT / "deploy" / "policies" / f"{policy}.hcl").read_text()
        self.tokens[agent] = getattr(self.sandbox, agent).create_token(rules)
        fresh = self.cli.folder / "fresh.token"
        fresh.write_text(self.tokens[agent].secret)
        fresh.replace(self.cli.folder / f"{agent}.token")

    def start(self):
        if self.process:
            return
        flags = ["--config", self.config, "--scope", "node" if self.host else "cluster", "--grace", "5s"]
        flags += ["--interval", "5s", "--listen", f"127.0.0.1:{self.port}"]
        # A pipe, so that the log goes on while the daemon may write no file.
        self.process = self.cli.popen("run", *flags, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        threading.Thread(target=self._keep_log, args=(self.process.stdout,), daemon=True).start()

    def _keep_log(self, pipe):
        with pipe, self.log_file.open("a", buffering=1) as log:
            log.writelines(pipe)

    def send(self, signum):
        if self.process:
            self.process.send_signal(signum)

    def kill(self):
        process, self.process = self.process, None
        if process:
            process.kill()
            process.wait()

    def is_healthy(self):
        if (code := self.process.poll()) is not None:
            raise RuntimeError(f"the daemon {self.name} exited by itself with {code}")
        Api(f"http://127.0.0.1:{self.port}", timeout=5).request("GET", "/health")
        return True

    def sample(self):
        """Note memory in MB, asyncio tasks and open files: the least of three looks, since a pass may be under way."""
        looks = [self._look() for _ in range(3)]
        self.samples.append((self.process.pid, *map(min, zip(*looks, strict=True))))

    def _look(self):
        self.tasks_file.unlink(missing_ok=True)
        self.send(signal.SIGRTMIN)
        tasks = int(eventually(self.tasks_file.read_text, f"{self.name} to count its tasks"))
        proc = Path(f"/proc/{self.process.pid}")
        kilobytes = int(re.search(r"VmRSS:\s+(\d+)", (proc / "status").read_text())[1])
        return round(kilobytes / 1024, 1), tasks, len(list((proc / "fd").iterdir()))

    def close(self):
        self.kill()
        for proxy in self.proxies.values():
            proxy.close()
