"""docker-compose.yml and the Dockerfile, with no container engine.

Compose itself reads the file. Then a stand-in for the engine runs each service's command, in one network namespace,
with folders in place of the volumes and this machine's programs in place of the images. Grafana is left out.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from reconciler.sandbox import binaries, processes
from tests.support.cli import ROOT
from tests.support.prometheus import prometheus
from tests.support.wait import eventually


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    """Only for its folder, and for ending what runs in it."""
    return new_module_sandbox(start=False)


@pytest.fixture(scope="module")
def services():
    argv = [binaries.fetch("docker-compose"), "--file", ROOT / "docker-compose.yml", "config", "--format", "json"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_compose_accepts_the_file_and_publishes_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert {service.get("network_mode") for service in services.values()} == {None, "service:host"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", ()) if mount["type"] == "bind"]
    assert all(Path(mount["source"]).is_file() and mount["read_only"] for mount in mounts)


def test_the_image_s_user_is_not_root():
    last_stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert int(re.findall(r"^USER (\d+)", last_stage, re.MULTILINE)[-1]) > 0


def test_the_build_context_is_enough_for_a_wheel_with_the_page(tmp_path):
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    [wheel] = (tmp_path / "dist").iterdir()
    assert all(
        f"reconciler/daemon/web/page/{name}".encode() in wheel.read_bytes() for name in ("index.html", "page.js")
    )


class Engine:
    def __init__(self, services, namespace):
        self._services, self._namespace, self._folder = services, namespace, namespace.folder
        self._running = {}
        programs = self._folder / "bin"
        programs.mkdir()
        (programs / "consul").symlink_to(binaries.fetch("consul", binaries.CONSUL_VERSION))
        (programs / "nomad").symlink_to(binaries.fetch("nomad", binaries.NOMAD_VERSION))
        (programs / "prometheus").symlink_to(prometheus())
        httpd = f'exec {shlex.quote(sys.executable)} -m http.server --bind "${{4%:*}}" "${{4#*:}}"'
        (programs / "busybox").write_text(f"#!/bin/sh\n{httpd}\n")
        (programs / "busybox").chmod(0o755)
        self._path = f"{programs}:{Path(sys.executable).parent}:{os.environ['PATH']}"

    def volume(self, name):
        (folder := self._folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def up(self):
        order = TopologicalSorter({name: service.get("depends_on", {}) for name, service in self._services.items()})
        for name in order.static_order():
            for other, link in self._services[name].get("depends_on", {}).items():
                if link["condition"] == "service_completed_successfully":
                    self.wait(other)
            if name not in {"host", "grafana"}:
                self.start(name)

    def wait(self, name):
        assert self._running[name].wait(180) == 0, (self._folder / f"{name}.log").read_text()

    def start(self, name):
        service, root = self._services[name], self._folder / name
        tops = "|".join({mount["target"].split("/")[1] for mount in service["volumes"]})

        def rooted(text):
            return re.sub(rf"(?<![\w/.:-])/({tops})\b", rf"{root}/\1", text)

        for mount in service["volumes"]:
            target = Path(rooted(mount["target"]))
            target.parent.mkdir(parents=True, exist_ok=True)
            if mount["type"] == "bind":
                target.write_text(rooted(Path(mount["source"]).read_text()))
            elif not target.exists():
                target.symlink_to(self.volume(mount["source"]))
        default = re.split("[/:]", service["image"])[1] if "image" in service else "consul-reconciler"
        argv = [
            rooted(word).replace("$$", "$") for word in (*(service["entrypoint"] or [default]), *service["command"])
        ]
        environment = processes.clean_environment() | {processes.MARK: str(root), "PATH": self._path}
        environment |= {key: rooted(value) for key, value in service.get("environment", {}).items()}
        with (self._folder / f"{name}.log").open("a") as log:
            command = [*self._namespace.enter, *argv]
            self._running[name] = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def kill(self, name):
        processes.cut_power(self._folder / name)
        self._running[name].wait(30)


@pytest.mark.full
def test_the_services_wire_themselves_up_and_the_tour_works(services, namespace):
    engine = Engine(services, namespace)

    def get(port, path, token=None):
        code, text = namespace.get(port, path, {"Authorization": f"Bearer {token}"} if token else {})
        assert code == 200, text
        return json.loads(text)

    def web_is(state):
        return [row["state"] for row in get(9746, "/v1/status?filter=web")["findings"]["rows"]] == [state] * 2

    def wait_for(probe):
        return eventually(probe, interval=0.5, timeout=120)

    engine.up()
    engine.wait("example-job")
    wait_for(lambda: web_is("kept") and get(9746, "/health")["status"] == "ok")
    wait_for(lambda: get(9090, "/api/v1/query?query=consul_reconciler_healthy==1")["data"]["result"])
    management = (engine.volume("management-tokens") / "consul.token").read_text()
    assert (len(get(8500, "/v1/catalog/service/web", management)), get(8500, "/v1/catalog/service/web")) == (2, [])
    assert namespace.get(4646, "/v1/jobs")[0] == 403

    for name in ("consul-tokens", "nomad-tokens"):  # As a second `up` does.
        engine.start(name)
        engine.wait(name)

    engine.kill("nomad-client")
    wait_for(lambda: not get(8500, "/v1/catalog/service/web", management))
    assert {row["reason"] for row in get(9746, "/v1/status")["removals"]["rows"]} == {"allocation_quiet"}
    engine.start("nomad-client")
    wait_for(lambda: web_is("kept"))
