"""Nomad jobs, in the API's JSON, whose tasks really listen on their ports."""

import sys
from collections.abc import Sequence
from uuid import uuid4

from reconciler.sandbox.agent import Json
from tests.support.sandbox import docker
from tests.support.sandbox.agent import merged

SECOND = 1_000_000_000

# From 1.7 Nomad asks for Consul 1.8, unless both the group and the task have a constraint of their own.
ANY_CONSUL = {"LTarget": "${attr.consul.version}", "Operand": "semver", "RTarget": ">= 1.7.0"}

SHAPES = ("raw_exec", "exec", "docker_ports", "bridge", "alloc_address", "no_port")

# What a task with a network namespace of its own listens on.
INNER_PORT = 8080

# Answers with its allocation's ID: over HTTP on each `tcp:LABEL`, and in a datagram on each `udp:LABEL`.
_LISTENER = """
import os, select, socket, sys
name, sockets = os.environ["NOMAD_ALLOC_ID"].encode(), []
for kind, label in (argument.split(":") for argument in sys.argv[1:]):
    s = socket.socket(type=socket.SOCK_STREAM if kind == "tcp" else socket.SOCK_DGRAM)
    s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    label = label.replace("-", "_")
    s.bind((os.environ["NOMAD_IP_" + label], int(os.environ["NOMAD_PORT_" + label])))
    kind == "tcp" and s.listen()
    sockets.append(s)
while True:
    for s in select.select(sockets, [], [])[0]:
        try:
            if s.type == socket.SOCK_DGRAM:
                s.sendto(name, s.recvfrom(512)[1])
                continue
            with s.accept()[0] as peer:
                peer.settimeout(1)
                peer.recv(4096)
                peer.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Length: 36\\r\\n\\r\\n" + name)
        except OSError:
            pass
"""


def service(name: str, port: str | None = "http", *, check: str | None = None, **fields: object) -> Json:
    """`check` is "tcp" or "http". Here and below, `fields` are the API's own and override everything."""
    checks = [{"Type": check, "Path": "/" if check == "http" else "", "Interval": SECOND, "Timeout": SECOND}]
    return merged({"Name": name, "PortLabel": port or "", "Checks": checks if check else []}, fields)


def task(
    name: str = "server",
    *,
    services: Sequence[Json] = (),
    tcp: Sequence[str] = ("http",),
    udp: Sequence[str] = (),
    command: Sequence[str] | None = None,
    **fields: object,
) -> Json:
    """A task that listens on the ports with these labels, or that runs `command` instead."""
    labels = [*(f"tcp:{label}" for label in tcp), *(f"udp:{label}" for label in udp)]
    program, *arguments = command or [sys.executable, "-I", "-S", "-c", _LISTENER, *labels]
    base = {
        "Name": name,
        "Driver": "raw_exec",
        "Config": {"command": program, "args": arguments},
        "Services": list(services),
        "Constraints": _constraints(services),
        "Resources": {"CPU": 10, "MemoryMB": 128},
        "KillSignal": "SIGTERM",
        # Saves a logmon process for each task.
        "LogConfig": {"Disabled": True, "MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    return merged(base, fields)


def group(
    name: str = "app",
    *,
    tasks: Sequence[Json] | None = None,
    services: Sequence[Json] = (),
    ports: Sequence[str] = ("http",),
    count: int = 1,
    **fields: object,
) -> Json:
    """Without `tasks`, the group has one task that listens on the port `http`."""
    tasks = [task()] if tasks is None else tasks
    base = {
        "Name": name,
        "Count": count,
        "Networks": [{"DynamicPorts": [{"Label": label} for label in ports]}] if ports else [],
        "Services": list(services),
        "Tasks": list(tasks),
        "Constraints": _constraints([*services, *(s for member in tasks for s in member["Services"])]),
        "EphemeralDisk": {"SizeMB": 10},
    }
    return merged(base, fields)


def job(name: str, *groups: Json, host: str | None = None, **fields: object) -> Json:
    """`host` pins the job to the Nomad client of that name."""
    pin = [{"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": host}] if host else []
    base = {"ID": name, "Name": name, "Type": "service", "Datacenters": ["*"], "TaskGroups": list(groups)}
    return merged(base, {"Constraints": pin}, fields)


def _constraints(services: Sequence[Json]) -> list[Json]:
    return [ANY_CONSUL] if any(s.get("Provider", "consul") == "consul" for s in services) else []


def web_job(name: str | None = None, *, count: int = 1, host: str | None = None, **fields: object) -> Json:
    """The usual job: a task service called `name`, and a group service called `<name>-group`, on one TCP port."""
    name = name or f"web-{uuid4().hex[:8]}"
    server = task(services=[service(name, check="tcp")])
    return job(name, group(tasks=[server], services=[service(f"{name}-group")], count=count), host=host, **fields)


def shaped_job(
    shape: str, name: str | None = None, *, host: str | None = None, count: int = 1, **fields: object
) -> Json:
    """A job of one of `SHAPES`, for a sandbox with containers. Its task answers HTTP with its allocation's ID."""
    name = name or f"{shape.replace('_', '-')}-{uuid4().hex[:8]}"
    return job(name, shaped_group(shape, name, count=count), host=host, **fields)


def shaped_group(shape: str, name: str, *, count: int = 1) -> Json:
    """Its services are `name`, with a check unless it has no port, and `<name>-group`, with none.

    The first belongs to the task, except in bridge mode, where the port is the group's.
    """
    if shape not in SHAPES:
        raise ValueError(f"{shape!r} is not one of {', '.join(SHAPES)}")
    port = None if shape == "no_port" else "http"
    own, shared = service(name, port, check="tcp" if port else None), service(f"{name}-group", port)
    if shape == "alloc_address":
        for addressed in (own, shared, *own["Checks"]):
            addressed |= {"AddressMode": "alloc", "PortLabel": str(INNER_PORT)}
    bridged = shape in ("bridge", "alloc_address")
    mapped = [{"Label": "http", "To": INNER_PORT}]
    networks = {
        "raw_exec": [{"DynamicPorts": [{"Label": "http"}]}],
        "exec": [{"DynamicPorts": [{"Label": "http"}]}],
        "docker_ports": [{"DynamicPorts": mapped}],
        "bridge": [{"Mode": "bridge", "DynamicPorts": mapped}],
        "alloc_address": [{"Mode": "bridge"}],
        "no_port": [],
    }
    server = _busybox_task(shape, [] if bridged else [own])
    return group(tasks=[server], services=[own, shared] if bridged else [shared], count=count, Networks=networks[shape])


def _busybox_task(shape: str, services: Sequence[Json]) -> Json:
    driver = shape if shape in ("raw_exec", "exec") else "docker"
    port = INNER_PORT if driver == "docker" else "$NOMAD_PORT_http"
    script = f"cd $NOMAD_TASK_DIR && printf $NOMAD_ALLOC_ID >index.html && exec {docker.BUSYBOX} httpd -f -p {port}"
    # As PID 1, httpd would ignore SIGTERM. Docker gets an init, not another signal: Nomad never gives up sending a
    # signal of the job's choice to a container that a power cut has ended, and keeps its services meanwhile.
    config: Json = {"image": docker.IMAGE, "init": True} if driver == "docker" else {}
    kill_signal = "SIGKILL" if driver == "exec" else ""
    if shape == "docker_ports":
        config["ports"] = ["http"]
    command = [docker.BUSYBOX, "sh", "-c", script]
    return task(services=services, command=command, Driver=driver, Config=config, KillSignal=kill_signal)
