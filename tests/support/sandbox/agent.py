"""Adds TLS, machines and faults to an agent's process."""

import signal
import subprocess
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reconciler.sandbox import agent, processes
from reconciler.sandbox.agent import LOOPBACK, Json
from tests.support.sandbox.api import Api, Tls
from tests.support.sandbox.machine import Machine
from tests.support.sandbox.network import Network


def merged(base: Mapping[str, Any], *overrides: Mapping[str, Any] | None) -> Json:
    """A copy of `base` with each override applied. Nested mappings are merged too."""
    result = deepcopy(dict(base))
    for override in overrides:
        for key, value in (override or {}).items():
            both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = merged(result[key], value) if both else deepcopy(value)
    return result


@dataclass(frozen=True)
class SharedResources(agent.SharedResources):
    tls: Tls | None
    network: Network | None = None

    @property
    def address(self) -> str:
        """Where the servers listen, and whatever else the hosts must reach."""
        return self.network.address if self.network else LOOPBACK


class AgentProcess(agent.AgentProcess):
    def __init__(
        self,
        shared: SharedResources,
        binary: Path,
        folder: Path,
        config: Json,
        management_token: str | None,
        machine: Machine | None = None,
    ) -> None:
        super().__init__(shared, binary, folder, config, management_token)
        self.machine = machine
        self.address = machine.address if machine else shared.address
        self.paused = False

    @property
    def _http_key(self) -> str:
        return "http"

    @property
    def port(self) -> int:
        return int(self.config["ports"][self._http_key])

    @property
    def url(self) -> str:
        return f"{'https' if self.shared.tls else 'http'}://{self.address}:{self.port}"

    @property
    def local_url(self) -> str:
        """Its address for a program on its own host."""
        return self.url.replace(self.address, LOOPBACK) if self.machine else self.url

    @property
    def api(self) -> Api:
        """This agent's API, with the management token."""
        return Api(self.url, self._management_token, self.shared.tls)

    @property
    def exit_code(self) -> int | None:
        """Set if it ended without `stop` or `kill`. A Go panic is 2."""
        process = self._process
        return process.poll() if process else None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self.running else None

    def _spawn(self, **options: Any) -> subprocess.Popen[bytes]:
        self.paused = False
        if not self.machine:
            return super()._spawn(**options)
        self.machine.boot()
        return self.machine.popen(self.argv, env=self.machine.environment | self.environment, **options)

    def stop(self, timeout: float = 20) -> None:
        """Send SIGTERM, and SIGKILL after `timeout`, because a graceful stop of Nomad can hang."""
        if self._process:
            self.send(signal.SIGTERM)
            self.resume()
            try:
                self._process.wait(timeout)
            except subprocess.TimeoutExpired:
                self.kill()
            self._process = None

    def power_cut(self) -> None:
        """Kill the agent and every process that it started. Containers belong to Docker, and keep running."""
        processes.cut_power(self.folder)
        self.kill()

    def restart(self, *, new_port: bool = False, wait: bool = True) -> None:
        """Kill the agent alone and start it again, if asked with its HTTP API on another port."""
        self.kill()
        if new_port:
            self.config["ports"][self._http_key] = self.shared.ports.one()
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
