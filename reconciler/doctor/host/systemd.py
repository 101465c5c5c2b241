"""The host's units, as systemd has loaded them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from reconciler.host import child_processes
from reconciler.install.units import DAEMON, DRAIN, HOOKS, ORDER_OF
from reconciler.model.read import Absent, Fault, Found, Read, Unknown

_PROPERTIES = "Id,LoadState,ActiveState,WantedBy,After,ExecStart,KillSignal,TimeoutStopUSec,User,ProtectProc"
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800}


@dataclass(frozen=True, slots=True)
class Unit:
    name: str
    active: bool
    enabled: bool
    after: frozenset[str]  # Also what names this unit in its `Before`.
    command: str
    kill_signal: str
    stop_timeout: float
    user: str
    hides_processes: bool


@dataclass(frozen=True, slots=True)
class Units:
    by_name: Mapping[str, Unit]

    def running(self, program: str) -> list[Unit]:
        """The units of Consul's or Nomad's agent, whatever they are called. A server beside a client does not count."""
        runs = re.compile(rf"[=/ ]{program} agent\b")
        found = [u for u in self.by_name.values() if u.name == f"{program}.service" or runs.search(u.command)]
        found = [unit for unit in found if unit.active] or found
        return [unit for unit in found if "server" not in unit.name] or found

    @property
    def drains(self) -> bool:
        """The drain unit is installed with the others, and optional."""
        unit = self.by_name.get(DRAIN)
        return unit is not None and (unit.active or unit.enabled)

    def starts_after(self, later: str, earlier: str) -> bool:
        """Whether `later` is ordered after `earlier`, directly or through other units."""
        seen: set[str] = set()
        queue = [later]
        while queue:
            unit = self.by_name.get(queue.pop())
            new = unit.after - seen if unit else frozenset()
            seen |= new
            queue += new
        return earlier in seen


def edit_unit(name: str, line: str) -> str:
    return f"run `systemctl edit {name}`, and add under [Unit]: {line}"


async def read_units() -> Read[Units]:
    """Absent on a host without systemd."""
    if not Path("/run/systemd/system").is_dir():
        return Absent()
    # A pattern matches only the units that are in memory.
    names = ["*.service", "*.target", HOOKS, DAEMON, DRAIN, *ORDER_OF.values(), "consul.service", "nomad.service"]
    done = await child_processes.run(["systemctl", "show", f"--property={_PROPERTIES}", *names], 10, limit=16 << 20)
    if isinstance(done, Unknown):
        return done
    if not done.value.ok:
        return Unknown(Fault.LOCAL, f"systemctl {done.value}", "run doctor as root")
    blocks = [dict(re.findall(r"^(\w+)=(.*)", block, re.MULTILINE)) for block in done.value.output.split("\n\n")]
    return Found(Units({block["Id"]: _unit(block) for block in blocks if block.get("LoadState") == "loaded"}))


def _unit(shown: Mapping[str, str]) -> Unit:
    parts = re.findall(r"([\d.]+)([a-z]+)", shown.get("TimeoutStopUSec", ""))
    return Unit(
        name=shown["Id"],
        active=shown.get("ActiveState") in {"active", "reloading"},
        enabled=bool(shown.get("WantedBy")),
        after=frozenset(shown.get("After", "").split()),
        command=shown.get("ExecStart", ""),
        kill_signal=shown.get("KillSignal", ""),
        stop_timeout=sum(float(number) * _SECONDS.get(unit, math.inf) for number, unit in parts) or math.inf,
        user=shown.get("User", ""),
        hides_processes=shown.get("ProtectProc", "default") != "default",
    )
