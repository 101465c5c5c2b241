"""One Consul or Nomad process, and what a cluster of either kind has in common."""

import json
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar
from uuid import uuid4

from reconciler.sandbox import binaries, processes
from reconciler.sandbox.api import Api, ApiError
from reconciler.sandbox.ports import Ports
from reconciler.sandbox.wait import SandboxError, until

T = TypeVar("T")
A = TypeVar("A", bound="AgentProcess")
Json = dict[str, Any]
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class SharedResources:
    """What all agents of a sandbox share."""

    folder: Path
    ports: Ports


@dataclass(frozen=True)
class AclToken:
    accessor: str
    secret: str
    policy: str


class AgentProcess(ABC):
    """`config` may be changed at any time; it is written again at each start."""

    config_flag: str
    address = LOOPBACK

    def __init__(
        self, shared: SharedResources, binary: Path, folder: Path, config: Json, management_token: str
    ) -> None:
        self.shared = shared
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
    def port(self) -> int:
        return int(self.config["ports"]["http"])

    @property
    def url(self) -> str:
        return f"http://{self.address}:{self.port}"

    @property
    def api(self) -> Api:
        """This agent's API, with the management token."""
        return Api(self.url, self._management_token)

    @property
    def argv(self) -> list[str]:
        return [str(self.binary), "agent", f"{self.config_flag}={self.config_file}"]

    @property
    def environment(self) -> dict[str, str]:
        """A power cut and the clean-up find the process by this variable, so `argv` must always run with it."""
        return {processes.MARK: str(self.folder)}

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def write_config(self) -> None:
        self.config_file.write_text(json.dumps(self.config, indent=2))

    def start(self, *, wait: bool = True) -> None:
        """Start the agent on whatever data it has, unless it runs already."""
        if not self.running:
            self.write_config()
            with self.log_file.open("ab") as log:
                self._process = self._spawn(
                    cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
        if wait:
            self.wait_ready()

    def _spawn(self, **options: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen(self.argv, env=processes.clean_environment() | self.environment, **options)

    def kill(self) -> None:
        """Kill only the agent. A Nomad client's tasks keep running."""
        if self._process:
            self._process.kill()
            self._process.wait(60)
            self._process = None

    def until(self, probe: Callable[[], T | None], what: str) -> T:
        """Wait for `probe`. If the agent exits, fail at once with the end of its log."""

        def checked() -> T | None:
            if self._process and not self.running:
                log_tail = "\n".join(self.log.splitlines()[-10:])
                raise SandboxError(f"{self.folder.name} exited with {self._process.returncode}:\n{log_tail}")
            return probe()

        return until(checked, f"{self.folder.name} {what}", tolerate=(ApiError,))


class Cluster(ABC, Generic[A]):
    """The agents of one Consul datacenter or one Nomad region, with ACLs on."""

    reconciler_policy: str

    def __init__(self, shared: SharedResources, binary: Path) -> None:
        self.shared = shared
        self.binary = binary
        self.version = binaries.version_of(binary)
        self.management_token = str(uuid4())
        self.agents: list[A] = []
        self.servers: list[A] = []

    @abstractmethod
    def create_token(self, rules: str, **fields: object) -> AclToken: ...

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def server(self) -> A:
        return self.servers[0]

    @property
    def api(self) -> Api:
        return self.server.api

    @cached_property
    def reconciler_token(self) -> str:
        """A token that may do what a sweep needs, and no more."""
        return self.create_token(self.reconciler_policy).secret
