"""Builds Nomad jobs in the API's JSON."""

from collections.abc import Sequence

from reconciler.sandbox.agent import Json, merged

SECOND = 1_000_000_000

# From 1.7 Nomad asks for Consul 1.8, unless both the group and the task have a constraint of their own.
ANY_CONSUL = {"LTarget": "${attr.consul.version}", "Operand": "semver", "RTarget": ">= 1.7.0"}


def service(name: str, port: str | None = "http", *, check: str | None = None, **fields: object) -> Json:
    """`check` is "tcp" or "http". Here and below, `fields` are the API's own and override everything."""
    checks = [{"Type": check, "Path": "/" if check == "http" else "", "Interval": SECOND, "Timeout": SECOND}]
    return merged({"Name": name, "PortLabel": port or "", "Checks": checks if check else []}, fields)


def task(name: str, command: Sequence[str], *, services: Sequence[Json] = (), **fields: object) -> Json:
    program, *arguments = command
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
    tasks: Sequence[Json],
    services: Sequence[Json] = (),
    ports: Sequence[str] = ("http",),
    count: int = 1,
    **fields: object,
) -> Json:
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


def job(name: str, *groups: Json, **fields: object) -> Json:
    return merged(
        {"ID": name, "Name": name, "Type": "service", "Datacenters": ["*"], "TaskGroups": list(groups)}, fields
    )


def _constraints(services: Sequence[Json]) -> list[Json]:
    return [ANY_CONSUL] if any(s.get("Provider", "consul") == "consul" for s in services) else []
