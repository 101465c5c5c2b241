"""The steps of `demo`. It runs the real commands as processes, with tokens that can only sweep."""

import contextlib
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from click import style

from reconciler.model.duration import NANOSECONDS
from reconciler.sandbox import processes
from reconciler.sandbox.agent import LOOPBACK, Json
from reconciler.sandbox.api import Api, ApiError
from reconciler.sandbox.cluster import Sandbox
from reconciler.sandbox.wait import SandboxError, until

Say = Callable[[str], None]
_COUNT = 2
_ANY_CONSUL = """constraint {
     attribute = "${attr.consul.version}"
     semver    = ">= 1.7.0"
   }"""
# A web server starts only while this Nomad variable exists, because its page is a template that reads it.
_VARIABLE = "nomad/jobs/web"
_PAGE = {
    "EmbeddedTmpl": f'{{{{ with nomadVar "{_VARIABLE}" }}}}{{{{ .text }}}}{{{{ end }}}}',
    "DestPath": "local/index.html",
    "ChangeMode": "noop",
}
_SERVE = ["-I", "-S", "-m", "http.server", "-d", "local", "-b", LOOPBACK, "${NOMAD_PORT_http}"]
_CHECK = {"Type": "tcp", "Interval": NANOSECONDS, "Timeout": NANOSECONDS}
# From 1.7 Nomad asks for Consul 1.8, unless both the group and the task have a constraint of their own.
_CONSTRAINT = {"LTarget": "${attr.consul.version}", "Operand": "semver", "RTarget": ">= 1.7.0"}
_TASK = {
    "Name": "server",
    "Driver": "raw_exec",
    "Config": {"command": sys.executable, "args": _SERVE},
    "Services": [{"Name": "web", "PortLabel": "http", "Checks": [_CHECK]}],
    "Constraints": [_CONSTRAINT],
    "Resources": {"CPU": 10, "MemoryMB": 128},
    "KillSignal": "SIGTERM",
    "LogConfig": {"Disabled": True, "MaxFiles": 1, "MaxFileSizeMB": 1},  # Saves a logmon process for each task.
    "Templates": [_PAGE],
}
_GROUP = {
    "Name": "app",
    "Count": _COUNT,
    "Networks": [{"DynamicPorts": [{"Label": "http"}]}],
    "Tasks": [_TASK],
    "Constraints": [_CONSTRAINT],
    "EphemeralDisk": {"SizeMB": 10},
}
_JOB = {"ID": "web", "Name": "web", "Type": "service", "Datacenters": ["*"], "TaskGroups": [_GROUP]}


def run_demo(say: Say, *, keep: bool) -> None:
    # SIGTERM and SIGHUP stop the demo in the same way as Ctrl-C.
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.default_int_handler)
    say(style("1. Start Consul and Nomad on loopback, with ACLs", bold=True) + " (the first run downloads them)")
    with Sandbox() as sandbox:
        demo = _Demo(sandbox, say)
        demo.run_steps()
        if keep:
            demo.keep()
    say("\nEverything has been stopped and deleted." + ("" if keep else " To look around, run `demo --keep`."))


class _Demo:
    def __init__(self, sandbox: Sandbox, say: Say) -> None:
        self._sandbox = sandbox
        self._say = say
        # Without this file, the commands would read this machine's real configuration.
        config = sandbox.folder / "config.toml"
        config.write_text(f'state_dir = "{sandbox.folder / "state"}"\n')
        self._variables = {
            "CONSUL_HTTP_ADDR": sandbox.host.consul.url,
            "CONSUL_HTTP_TOKEN": sandbox.consul.reconciler_token,
            "NOMAD_ADDR": sandbox.host.nomad.url,
            "NOMAD_TOKEN": sandbox.nomad.reconciler_token,
            "CONSUL_RECONCILER_CONFIG": str(config),
        }

    def run_steps(self) -> None:
        sandbox, nomad = self._sandbox, self._sandbox.nomad
        self._note(f"Consul {sandbox.consul.release} is at {sandbox.host.consul.url}")
        self._note(f"Nomad {nomad.release} is at {sandbox.host.nomad.url}")

        self._step(f"2. Run a job with {_COUNT} web servers")
        old = self._run_job()
        self._show_catalog()

        self._step("3. Cut the host's power, and boot it again")
        sandbox.host.power_cut()
        self._note("Its Consul agent, its Nomad client and both web servers are dead.")
        nomad.wait_for(_JOB, "lost", _COUNT)
        self._note("Nomad has marked the allocations lost.")
        # A returning client may restart an old task before it learns that the allocation must stop. It would then
        # deregister that service itself, and leave nothing stale. Without the variable, no task can start.
        nomad.api.delete(f"/v1/var/{_VARIABLE}")
        sandbox.host.start()
        nomad.wait_for(_JOB, "complete", _COUNT)
        new = self._run_job()
        stale, live = sandbox.entries(*old), sandbox.entries(*new)
        self._note("The host is back and runs new ones, but Consul still lists the dead ones:\n")
        self._show_catalog()

        self._step("4. Ask what is stale")
        self._run("plan", expect=3)
        self._note(style("(It keeps the new web servers' entries, and the Nomad client's own.)", dim=True))

        self._step("5. Clean up")
        seconds = self._run("sync", expect=0)
        if sandbox.entries(*old, *new) != live:
            raise SandboxError("after `sync`, Consul does not hold exactly the live entries; please report this")

        self._step("6. Consul is true again")
        self._show_catalog()
        result = f"Removed {len(stale)} stale entries and kept {len(live)} live ones in {seconds:.1f} s."
        self._say(f"\n{style(result, fg='green', bold=True)} That includes starting the command.")
        self._say("Nomad alone waits a minute after it starts, and never cleans up if it stays down.")

    def keep(self) -> None:
        address = f"{LOOPBACK}:{self._sandbox.ports.one()}"
        with contextlib.suppress(KeyboardInterrupt):
            self._step("7. Run the daemon")
            daemon = self._start("run", "--listen", address, output=None)
            health = Api(f"http://{address}")
            until(lambda: [health.request("GET", "/health")], "the daemon to be healthy", tolerate=(ApiError,))
            self._say(f"\nStatus page: {style(f'http://{address}/', bold=True)}")
            self._say("\nTo try `plan`, `doctor` or `history` in another terminal:\n")
            for name, value in self._variables.items():
                self._note(f"export {name}={shlex.quote(value)}")
            self._say(
                "\nThose tokens can only sweep. For keys, jobs, `drain` and the rest, take the management ones:\n"
            )
            for name, part in (("CONSUL_HTTP_TOKEN", self._sandbox.consul), ("NOMAD_TOKEN", self._sandbox.nomad)):
                file = self._sandbox.folder / name.lower()
                file.write_text(part.management_token)
                self._note(f'export {name}="$(cat {shlex.quote(str(file))})"')
            if self._sandbox.consul.version < (1, 8):
                self._say("\nNomad wants Consul 1.8 for a service, so give its group and its task this:\n")
                self._note(_ANY_CONSUL)
            self._say("\nThe daemon logs here. Ctrl-C stops everything.")
            raise SandboxError(f"the daemon exited with {daemon.wait()}")

    def _run_job(self) -> list[Json]:
        nomad = self._sandbox.nomad
        nomad.api.put(f"/v1/var/{_VARIABLE}", {"Items": {"text": "Hello from the demo.\n"}})
        allocations = nomad.run(_JOB)
        self._sandbox.wait_for_entries(allocations, _COUNT)
        return allocations

    def _step(self, title: str) -> None:
        self._say("\n" + style(title, bold=True))

    def _note(self, text: str) -> None:
        self._say(f"   {text}".rstrip(" "))

    def _show_catalog(self) -> None:
        sandbox = self._sandbox
        catalog = sandbox.consul.catalog(sandbox.host.name)
        self._note(style("SERVICE  ADDRESS          ALLOCATION  IN NOMAD", dim=True))
        for allocation in sandbox.nomad.allocations(_JOB):
            for entry in sandbox.entries(allocation) & catalog.keys():
                self._note(_row(catalog[entry], allocation))

    def _start(self, *arguments: str, output: int | None) -> subprocess.Popen[str]:
        mark = {processes.MARK: str(self._sandbox.folder)}
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "reconciler", *arguments],
            env=processes.clean_environment() | self._variables | mark,
            stdin=subprocess.DEVNULL,
            stdout=output,
            text=True,
            start_new_session=True,
        )

    def _run(self, command: str, *, expect: int) -> float:
        self._note(style(f"$ consul-reconciler {command}", fg="cyan"))
        started = time.monotonic()
        process = self._start(command, "--log-level", "warning", output=subprocess.PIPE)
        output = process.communicate()[0]
        seconds = time.monotonic() - started
        for line in output.splitlines():
            self._note(line)
        if process.returncode != expect:
            raise SandboxError(f"`{command}` exited with {process.returncode}, not {expect}; please report this")
        return seconds


def _row(entry: Json, allocation: Json) -> str:
    status = allocation["ClientStatus"]
    mark = style("live", fg="green") if status == "running" else style("STALE", fg="red", bold=True)
    address = f"{entry['Address']}:{entry['Port']}"
    return f"{entry['Service']:<9}{address:<17}{allocation['ID'][:8]:<12}{status:<10}{mark}"
