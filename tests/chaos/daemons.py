"""The daemons under test. Each reaches its agents through proxies, and reads its tokens from files."""

import json
import re
import signal
import subprocess
import threading
from pathlib import Path

from tests.chaos.judge import REGISTRY
from tests.chaos.servers import with_retries
from tests.support.cli import Cli
from tests.support.policies import policy
from tests.support.proxy import Proxy
from tests.support.sandbox.api import Api
from tests.support.unprivileged import USER
from tests.support.wait import eventually

PROBE = Path(__file__).parent / "probe"


class Daemon:
    def __init__(self, name, sandbox, host, server, judge, source, logs):
        """Node scope inside `host`, or cluster scope beside the servers if that is None.

        `server` is the index of the servers that it is given: behind the host's client, or ahead of the next server.
        """
        self.name, self.sandbox, self.host = name, sandbox, host
        nomads = sandbox.nomad.servers
        self.proxies = {
            "consul": Proxy(host.consul if host else sandbox.consul.servers[server], record=False),
            "nomad": Proxy(host.nomad if host else nomads[server], record=False),
        }
        self.proxies["consul"].witness = judge.witness(name, self.proxies["consul"].agent.name)
        # Faults leave the second address alone, but the judge must see what goes there.
        self.second_nomad = Proxy(nomads[server if host else server + 1], record=False)
        self.proxies["nomad"].witness = self.second_nomad.witness = judge.witness(name, REGISTRY)
        self.inner_ports = {agent: sandbox.ports.one() for agent in self.proxies}
        self.boot_id = None
        urls = {a: f"http://127.0.0.1:{self.inner_ports[a]}" if host else p.url for a, p in self.proxies.items()}
        self.cli = Cli(sandbox, host, source=source, reveal=[PROBE])
        self.tasks_file = self.cli.folder / "tasks"
        self.cli.env = {
            "CONSUL_HTTP_ADDR": urls["consul"],
            "PYTHONPATH": f"{source}:{PROBE}",
            "CHAOS_TASKS_FILE": self.tasks_file,
        }
        addresses = [urls["nomad"], self.second_nomad.agent.url if host else self.second_nomad.url]
        self.config = self.cli.folder / "config.toml"
        self.config.write_text(
            f"status_page = true\nreadiness_checks = {json.dumps(bool(host))}\n"
            f'[consul]\ntoken_file = "{self.cli.folder}/consul.token"\n'
            f'[nomad]\ntoken_file = "{self.cli.folder}/nomad.token"\naddresses = {json.dumps(addresses)}\n'
            # Destroyed hosts would add up, and open the breaker until someone resets it.
            "[cluster]\nbreaker_percent = 100\n"
        )
        self.tokens = {}
        self.address = f"{host.address if host else sandbox.network.address}:{sandbox.ports.one()}"
        self.log_file = logs / f"{name}.log"
        self.process = None
        self.samples = []
        for agent in self.proxies:
            with_retries(lambda agent=agent: self.issue_token(agent))

    def issue_token(self, agent):
        if agent == "consul":
            rules = policy("consul-node") if self.host else policy("consul-cluster", "consul-prune-nodes")
        else:
            deletes = "nomad-registry" if self.sandbox.nomad.version >= (1, 11, 2) else "nomad-registry-old"
            rules = policy("nomad-read") if self.host else policy("nomad-read", deletes)
        self.tokens[agent] = getattr(self.sandbox, agent).create_token(rules)
        fresh = self.cli.folder / "fresh.token"
        fresh.write_text(self.tokens[agent].secret)
        fresh.replace(self.cli.folder / f"{agent}.token")

    def start(self):
        if self.process:
            return
        if self.host and (boot_id := self.host.machine.boot_file.read_text()) != self.boot_id:
            self.boot_id = boot_id
            for agent, port in self.inner_ports.items():
                self.proxies[agent].listen_inside(self.host.machine, port)
        flags = ["--config", self.config, "--scope", "node" if self.host else "cluster", "--grace", "5s"]
        flags += ["--interval", "5s", "--listen", self.address]
        flags += [] if self.host else ["--sweep-nomad-registry", "--prune-nodes", "5s"]
        # A pipe, so that the log goes on while the daemon may write no file.
        self.process = self.cli.popen(
            "run", *flags, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        threading.Thread(target=self._keep_log, args=(self.process.stdout,), daemon=True).start()
        # Until then the process is still one of the programs that lead into the machine.
        command = Path(f"/proc/{self.process.pid}/cmdline")
        eventually(lambda: command.read_text().startswith(self.cli.python), f"{self.name} to start", timeout=120)

    def _keep_log(self, pipe):
        with pipe, self.log_file.open("a", buffering=1) as log:
            log.writelines(pipe)

    def send(self, signum):
        if self.process:
            self.process.send_signal(signum)

    def limit_file_size(self, limit):
        """As the daemon's own user: root may lack the capability to change the limits of another's process."""
        if process := self.process:
            user = {"user": USER.pw_uid, "group": USER.pw_gid} if self.host else {}
            done = subprocess.run(["prlimit", f"--pid={process.pid}", f"--fsize={limit}:"], check=False, **user)
            assert done.returncode == 0 or process.poll() is not None, f"cannot limit {self.name}'s files"

    def kill(self):
        process, self.process = self.process, None
        if process:
            process.kill()
            process.wait()

    def is_healthy(self):
        if (code := self.process.poll()) is not None:
            raise RuntimeError(f"the daemon {self.name} exited by itself with {code}")
        Api(f"http://{self.address}", timeout=5).request("GET", "/health")
        return True

    def sample(self):
        """Note memory in MB, asyncio tasks and open files: the least of three looks, since a pass may be under way."""
        looks = [self._look() for _ in range(3)]
        self.samples.append((self.process.pid, *map(min, zip(*looks, strict=True))))

    def _look(self):
        self.tasks_file.unlink(missing_ok=True)
        self.send(signal.SIGRTMIN)
        tasks = int(eventually(self.tasks_file.read_text, f"{self.name} to count its tasks", timeout=120))
        proc = Path(f"/proc/{self.process.pid}")
        kilobytes = int(re.search(r"VmRSS:\s+(\d+)", (proc / "status").read_text())[1])
        return round(kilobytes / 1024, 1), tasks, len(list((proc / "fd").iterdir()))

    def close(self):
        self.kill()
        for proxy in (*self.proxies.values(), self.second_nomad):
            proxy.close()
