"""One Consul or Nomad process, with its configuration and its data."""

import json
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from reconciler.sandbox import processes
from reconciler.sandbox.api import Api, ApiError, Tls
from reconciler.sandbox.machine import Machine
from reconciler.sandbox.network import Network
from reconciler.sandbox.ports import Ports
from reconciler.sandbox.wait import SandboxError, until

T = TypeVar("T")
Json = dict[str, Any]
LOOPBACK = "127.0.0.1"


def merged(base: Mapping[str, Any], *overrides: Mapping[str, Any] | None) -> Json:
    """A copy of `base` with each override laid over it, table by table."""
    result = deepcopy(dict(base))
    for override in overrides:
        for key, value in (override or {}).items():
            both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = merged(result[key], value) if both else deepcopy(value)
    return result


@dataclass(frozen=True)
class Site:
    """What all agents of a sandbox share."""

    folder: Path
    ports: Ports
    tls: Tls | None
    network: Network | None = None

    @property
    def address(self) -> str:
        """Where the servers listen, and whatever else the hosts must reach."""
        return self.network.address if self.network else LOOPBACK


@dataclass(frozen=True)
class Token:
    accessor: str
    secret: str
    policy: str


class Agent(ABC):
    """`config` may be changed at any time; it is written again at each start."""

    config_flag: str

    def __init__(
        self,
        site: Site,
        binary: Path,
        folder: Path,
        config: Json,
        management_token: str | None,
        machine: Machine | None = None,
    ) -> None:
        self.site = site
        self.machine = machine
        self.address = machine.address if machine else site.address
        self.paused = False
        self.binary = binary
        self.folder = folder
        self.data_dir = folder / "data"
        self.config_file = folder / "config.json"
        self.log_file = folder / "agent.log"
        self.config = {**config, "data_dir": str(self.data_dir)}
        self._management_token = management_token
        self._process: subprocess.Popen[bytes] | None = None
        folder.mkdir(parents=True)
        self.write_config()

    @abstractmethod
    def wait_ready(self) -> None: ...

    @property
    def _http_key(self) -> str:
        return "http"

    @property
    def port(self) -> int:
        return int(self.config["ports"][self._http_key])

    @property
    def url(self) -> str:
        return f"{'https' if self.site.tls else 'http'}://{self.address}:{self.port}"

    @property
    def local_url(self) -> str:
        """Its address for a program on its own host."""
        return f"http://{LOOPBACK}:{self.port}" if self.machine else self.url

    @property
    def api(self) -> Api:
        """This agent's API, with the management token."""
        return Api(self.url, self._management_token, self.site.tls)

    @property
    def argv(self) -> list[str]:
        return [str(self.binary), "agent", f"{self.config_flag}={self.config_file}"]

    @property
    def environment(self) -> dict[str, str]:
        """Whoever else runs `argv` must pass this on, for `power_cut` and the clean-up to find the process."""
        return {processes.MARK: str(self.folder)}

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def exit_code(self) -> int | None:
        """Set if it ended without `stop` or `kill`. A Go panic is 2."""
        process = self._process
        return process.poll() if process else None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self.running else None

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def write_config(self) -> None:
        self.config_file.write_text(json.dumps(self.config, indent=2))

    def start(self, *, wait: bool = True) -> None:
        """Start the agent on whatever data it has, unless it runs already."""
        if not self.running:
            self.write_config()
            self.paused = False
            environment = processes.clean_environment()
            if self.machine:
                self.machine.boot()
                environment = self.machine.environment
            with self.log_file.open("ab") as log:
                self._process = (self.machine.popen if self.machine else subprocess.Popen)(
                    self.argv,
                    env=environment | self.environment,
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        if wait:
            self.wait_ready()

    def stop(self, timeout: float = 20) -> None:
        """SIGTERM, with a SIGKILL behind it: a graceful stop of Nomad can hang."""
        if self._process:
            self.send(signal.SIGTERM)
            self.resume()
            try:
                self._process.wait(timeout)
            except subprocess.TimeoutExpired:
                self.kill()
            self._process = None

    def kill(self) -> None:
        """SIGKILL for the agent alone: a Nomad client's tasks go on serving."""
        if self._process:
            self._process.kill()
            self._process.wait(60)
            self._process = None

    def power_cut(self) -> None:
        """SIGKILL for the agent and for all that it ever started. Containers are Docker's, and go on."""
        processes.cut_power(self.folder)
        self.kill()

    def restart(self, *, new_port: bool = False, wait: bool = True) -> None:
        """Kill the agent alone and start it again, if asked with its HTTP API on another port."""
        self.kill()
        if new_port:
            self.config["ports"][self._http_key] = self.site.ports.one()
        self.start(wait=wait)

    def wipe(self) -> None:
        self.power_cut()
        processes.remove_folder(self.data_dir)

    def pause(self) -> None:
        self.paused = True
        self.send(signal.SIGSTOP)

    def resume(self) -> None:
        self.send(signal.SIGCONT)
        self.paused = False

    def send(self, signum: int) -> None:
        if self._process:
            self._process.send_signal(signum)

    def until(self, probe: Callable[[], T | None], what: str) -> T:
        """Wait for `probe`, but give up at once, with the agent's last words, if the agent exits."""

        def checked() -> T | None:
            if self._process and not self.running:
                last_words = "\n".join(self.log.splitlines()[-10:])
                raise SandboxError(f"{self.folder.name} exited with {self._process.returncode}:\n{last_words}")
            return probe()

        return until(checked, f"{self.folder.name} {what}", tolerate=(ApiError,))
