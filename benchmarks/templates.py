"""100 templates over 1,000 keys and 200 services, beside the same templates as Nomad tasks.

Each template reads ten keys and two services of its own, with `wait` off. First the daemon renders all of them. Then it
is stopped, and each template becomes a Nomad job, one after another, until one no longer starts: Consul's default
limit of 200 connections per address is in force. Connections are the process's established sockets to Consul, sampled
throughout. A change is timed from just before its request to Consul until the file has it, polling every 2 ms; each
kind of change is made in turn, 0.4 s apart, in templates spread over those that run.
"""

import base64
import http.client
import json
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from benchmarks.table import Row
from reconciler.sandbox.wait import SandboxError, until
from tests.jobs.templates.declaring import HostTask, template, text_of
from tests.support.cli import Cli
from tests.support.sandbox.cluster import Layout, Sandbox
from tests.support.sandbox.jobs import group, job, task

TEMPLATES, KEYS_EACH, SERVICES_EACH, CHANGES = 100, 10, 2, 30
SERVICE, NEW, GONE = "a service's change", "a new instance", "an instance's removal"
UNCHECKED = "a new instance with no check"
NODE = {"Node": "backend", "Address": "192.0.2.1"}
NO_WAIT = {"Min": 0, "Max": 0}


def text(n: int) -> str:
    keys = [f'{{{{ key "bench/{n}/{k}" }}}}' for k in range(KEYS_EACH)]
    instance = "port {{ .Port }}; {{ range .Checks }}{{ .Output }}{{ end }}{{ end }}"
    services = [f'{{{{ range service "s{n}-{s}" }}}}{instance}' for s in range(SERVICES_EACH)]
    return "\n".join([*keys, *services])


class Writer:
    """Writes from another loopback address, so that it still gets through when Nomad has used up the limit."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, source_address=("127.0.0.2", 0))

    def put(self, path: str, body: object) -> None:
        self._connection.request("PUT", path, json.dumps(body))
        response = self._connection.getresponse()
        assert response.status == 200, response.read()
        response.read()

    def keys(self, names: list[str], value: str) -> None:
        encoded = base64.b64encode(value.encode()).decode()
        self.put("/v1/txn", [{"KV": {"Verb": "set", "Key": name, "Value": encoded}} for name in names])

    def service(self, name: str, port: int) -> None:
        self.put("/v1/catalog/register", {**NODE, "Service": {"Service": name, "Port": port}})

    def instance(self, name: str, port: int, *, checked: bool) -> None:
        key = f"{name}-{port}"
        check = {"Check": {"Name": key, "ServiceID": key, "Status": "passing"}} if checked else {}
        self.put("/v1/catalog/register", {**NODE, "Service": {"ID": key, "Service": name, "Port": port}, **check})

    def remove(self, name: str, port: int) -> None:
        self.put("/v1/catalog/deregister", {"Node": NODE["Node"], "ServiceID": f"{name}-{port}"})

    def check(self, name: str, output: str) -> None:
        check = {"Name": name, "ServiceID": name, "Status": "passing", "Output": output}
        self.put("/v1/catalog/register", {**NODE, "Check": check})


def connections(pid: int, port: int) -> int:
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            own.add(str(descriptor.readlink()))
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return len({r[9] for r in rows if r[2].endswith(f":{port:04X}") and r[3] == "01" and f"socket:[{r[9]}]" in own})


@contextmanager
def sampling(pid: int, port: int) -> Iterator[list[int]]:
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(0.25):
            samples.append(connections(pid, port))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def latencies(writer: Writer, files: list[Path], first_value: int) -> dict[str, list[float]]:
    # The file gains the value, except that a removal takes away that of the change before it.
    changes: dict[str, Callable[[int, int], None]] = {
        "a key's change": lambda n, value: writer.keys([f"bench/{n}/0"], f"port {value};"),
        "a check's change": lambda n, value: writer.check(f"s{n}-1", f"port {value};"),
        SERVICE: lambda n, value: writer.service(f"s{n}-0", value),
        NEW: lambda n, value: writer.instance(f"s{n}-0", value, checked=True),
        GONE: lambda n, value: writer.remove(f"s{n}-0", value),
        UNCHECKED: lambda n, value: writer.instance(f"s{n}-1", value, checked=False),
    }
    times: dict[str, list[float]] = {kind: [] for kind in changes}
    value = first_value
    for turn in range(CHANGES):
        n = turn * len(files) // CHANGES
        for kind, change in changes.items():
            time.sleep(0.4)
            value += kind != GONE
            started = time.monotonic()
            change(n, value)
            wait_for_text(files[n], f"port {value};", present=kind != GONE)
            times[kind].append(time.monotonic() - started)
        time.sleep(0.4)
        writer.remove(f"s{n}-1", value)
    return times


def wait_for_text(file: Path, wanted: str, *, present: bool) -> None:
    until(lambda: (wanted in file.read_text()) == present, "the change", interval=0.002)


def ninth_decile(times: list[float]) -> float:
    return statistics.quantiles(times, n=10, method="inclusive")[-1]


def as_nomad_tasks(box: Sandbox) -> list[Path]:
    files: list[Path] = []
    for n in range(TEMPLATES):
        block = {"EmbeddedTmpl": text(n), "DestPath": f"local/out{n}", "ChangeMode": "noop", "Wait": NO_WAIT}
        spec = job(f"t{n}", group(tasks=[task(command=["/bin/sleep", "600"], Templates=[block])], ports=[]))
        box.nomad.submit(spec)
        pattern = f"*/**/alloc/*/server/local/out{n}"
        try:
            files += until(lambda pattern=pattern: list(box.folder.glob(pattern)), "its file", timeout=10)
        except SandboxError:
            box.nomad.stop_job(spec)
            break
    return files


def run() -> list[Row]:
    no_wait = {"client": {"template": {"wait": {"min": "0s", "max": "0s"}}}}
    # Nomad 1.11 cannot log in to this Consul, so its templates read keys only with ACLs off.
    with Sandbox(Layout(consul_acls=False, nomad_acls=False, client_config=no_wait)) as box:
        port = box.host.consul.port
        writer = Writer(port)
        for n in range(TEMPLATES):
            writer.keys([f"bench/{n}/{k}" for k in range(KEYS_EACH)], "value")
            for s in range(SERVICES_EACH):
                writer.service(f"s{n}-{s}", 1)
                writer.check(f"s{n}-{s}", "")

        with closing(Cli(box)) as cli:
            files = [cli.folder / "out" / str(n) for n in range(TEMPLATES)]
            jobs = HostTask(cli.folder).declare(*(template(file, data=text(n)) for n, file in enumerate(files)))
            daemon = cli.daemon("--jobs", jobs, wait=False)
            with sampling(daemon.pid, port) as ours_held:
                until(lambda: all(map(text_of, files)), "every file")
                time.sleep(3)
                ours = latencies(writer, files, 1000)

        running = as_nomad_tasks(box)
        with sampling(box.host.nomad.pid, port) as theirs_held:
            theirs = latencies(writer, running, 2000)

    nomad = f"Nomad, {len(running)} tasks"
    rows = [
        Row("Templates running on one host", "", len(files), len(running), "Nomad tasks", "100", len(files) == 100),
        Row("Connections to Consul", "", max(ours_held), max(theirs_held), nomad, "at most 8", max(ours_held) <= 8),
    ]
    for kind, times in ours.items():
        for name, of in (("median", statistics.median), ("90th percentile", ninth_decile), ("slowest", max)):
            # One pause of the machine decides the slowest, so only the other two are held to Nomad's.
            as_nomad = kind in (SERVICE, NEW, GONE) and of is not max
            if as_nomad or of is not ninth_decile:
                own, other = of(times), of(theirs[kind])
                target, met = ("ratio at most 1", own <= other) if as_nomad else ("under 0.5 s", own < 0.5)
                rows.append(Row(f"From {kind} to the file, {name} of {CHANGES}", "s", own, other, nomad, target, met))
    return rows
