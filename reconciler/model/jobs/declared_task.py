"""What a task in a job file has beyond Nomad's API: its driver's `config`, and its templates. Times are seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from reconciler.model.jobs.environment import interpolate
from reconciler.model.jobs.job import RestartPolicy

ChangeMode: TypeAlias = Literal["noop", "signal", "restart", "script"]
_TASK_FOLDERS = {"NOMAD_TASK_DIR": "local", "NOMAD_SECRETS_DIR": "secrets", "NOMAD_ALLOC_DIR": "../alloc"}


def in_task_folder(destination: str) -> str:
    """Rewrites a destination that begins with one of Nomad's variables for the task's folders as a relative one."""
    first, slash, rest = destination.partition("/")
    return interpolate(first, _TASK_FOLDERS) + slash + rest


class Origin(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True, slots=True)
class SystemdConfig:
    unit: str


@dataclass(frozen=True, slots=True)
class CommandConfig:
    running: tuple[str, ...]
    exec: tuple[str, ...] = ()
    signal: tuple[str, ...] = ()
    restart: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class NomadConfig:
    job: str
    task: str
    namespace: str = "default"
    group: str = ""  # Empty for every group that has the task.


DriverConfig: TypeAlias = SystemdConfig | CommandConfig | NomadConfig


@dataclass(frozen=True, slots=True)
class Wait:
    """Render once the data has been still for `min`, and at the latest after `max`. Zero is off."""

    min: float = 0.0
    max: float = 0.0


@dataclass(frozen=True, slots=True)
class ChangeScript:
    command: str
    args: tuple[str, ...] = ()
    timeout: float = 5.0
    fail_on_error: bool = False


@dataclass(frozen=True, slots=True)
class SourceVariable:
    """An item of a Nomad variable."""

    path: str
    item: str


@dataclass(frozen=True, slots=True)
class Template:
    """Under the `nomad` driver, `${...}` in file paths and commands is left for each allocation.

    Paths are absolute, except that under that driver `destination` may be relative to the task's folder.
    """

    destination: str
    source: str | None = None  # One of these four is set, unless the text is that of a job given to `apply`.
    data: str | None = None
    source_key: str | None = None
    source_variable: SourceVariable | None = None
    # The first line of `data`, else the line of the block. A template that only moves in its file is the same one.
    origin: Origin = field(default=Origin("", 0), compare=False)
    perms: int | None = None
    uid: int | None = None
    gid: int | None = None
    left_delimiter: str = "{{"
    right_delimiter: str = "}}"
    wait: Wait | None = None  # None when the job file has no `wait` block.
    splay: float = 5.0
    error_on_missing_key: bool = False
    change_mode: ChangeMode = "restart"
    change_signal: str = ""  # As in `SIGHUP`.
    change_script: ChangeScript | None = None
    validate: tuple[str, ...] = ()
    given: frozenset[str] = frozenset()  # The settings that the job file names. Nomad's block has the others.

    @property
    def in_task_folder(self) -> bool:
        return not self.destination.startswith("/")


@dataclass(frozen=True, slots=True)
class DeclaredTask:
    job: str
    group: str
    name: str
    config: DriverConfig
    # Nomad's variables and the `env` block. Under the `nomad` driver only the block: the rest is the allocation's.
    env: Mapping[str, str] = field(default_factory=dict)
    node_variables: Mapping[str, str] = field(default_factory=dict)  # `node.unique.name`, `attr.*` and the like.
    templates: tuple[Template, ...] = ()
    restart: RestartPolicy = field(default_factory=RestartPolicy)
    user: str = ""  # Whom its scripts run as, if the job file says.
    applied: bool = False  # It stands for a task of a job given to `apply`, and has no job file here.

    @property
    def key(self) -> str:
        return f"{self.job}/{self.group}/{self.name}"
