"""Job files for these tests, and a task of this host that writes down what is done to it."""

import json
import os
import time
from pathlib import Path

from tests.support.policies import policy, without
from tests.support.wait import eventually, retry_unless

# One policy may have only one `agent` rule.
NOMAD_RULES = without('agent { policy = "read" }', "nomad-templates") + policy("nomad-read", "nomad-edits")


def block(name, **fields):
    lines = [
        block(key, **value) if isinstance(value, dict) else f"{key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in fields.items()
    ]
    return "\n".join([f"{name} {{", *lines, "}"])


def template(destination, **fields):
    paths = {name: str(value) for name, value in fields.items() if isinstance(value, Path)}
    return block("template", **{"destination": str(destination), "change_mode": "noop", "splay": "0s"} | fields | paths)


def hup(destination, **fields):
    return template(destination, **{"change_mode": "signal", "change_signal": "SIGHUP"} | fields)


def declare(jobs, name, driver, config, *blocks):
    jobs.mkdir(exist_ok=True)
    body = "\n".join([f'driver = "{driver}"', block("config", **config), *blocks])
    replace(jobs / f"{name}.hcl", f'job "{name}" {{\ngroup "g" {{\ntask "t" {{\n{body}\n}}\n}}\n}}\n')
    return jobs


def replace(path, text):
    staged = path.with_name(f".{path.name}.new")
    staged.write_bytes(text.encode())
    os.replace(staged, path)  # noqa: PTH105


def text_of(path):
    return path.read_text() if path.exists() else None


def tokens(box):
    """An environment with the shipped policies and nothing more."""
    env = {}
    if box.layout.consul and box.layout.consul_acls:
        env["CONSUL_HTTP_TOKEN"] = box.consul.create_token(policy("consul-node", "consul-templates")).secret
    if box.layout.nomad and box.layout.nomad_acls:
        env["NOMAD_TOKEN"] = box.nomad.create_token(NOMAD_RULES).secret
    return env


class HostTask:
    """Under the `command` driver. It is stopped while `stopped` exists, and cannot be reached while `deaf` does."""

    def __init__(self, folder, name="edge"):
        self.name, self.jobs = name, folder / "jobs"
        self.stopped, self.deaf, self._log = (folder / f"{name}.{end}" for end in ("stopped", "deaf", "log"))
        self._log.touch()

    def declare(self, *blocks):
        record = ["sh", "-c", f'test ! -e {self.deaf} && echo "$@" >> {self._log}', "sh"]
        config = {
            "running": ["test", "!", "-e", str(self.stopped)],
            "signal": record,
            "restart": [*record, "restart"],
            "exec": ["env"],
        }
        return declare(self.jobs, self.name, "command", config, *blocks)

    @property
    def told(self):
        return self._log.read_text().split()

    def settled(self):
        """What it has been told, once any signal that was on its way would have come."""
        time.sleep(1.5)
        return self.told


def becomes(path, text):
    __tracebackhide__ = True

    def has_it():
        found = text_of(path)
        retry_unless(found == text, found)
        return True

    eventually(has_it, f"{path.name} to be rendered", interval=0.02)


def reports(daemon, *words):
    """Waits until /health is degraded with all of these words, or with none given until it is well."""
    __tracebackhide__ = True

    def it_does():
        code, text = daemon.health()
        health = json.loads(text)
        retry_unless(words or (code, health["status"]) == (200, "ok"), text)
        causes = " ".join(cause for cause in health["causes"] if cause.startswith("template "))
        retry_unless(all(word in causes for word in words), text)
        return True

    eventually(it_does, f"/health to say {words or 'ok'}")


def has_rendered(daemon, count=1):
    """Waits for the first render, which leaves no trace where the file was already right."""

    def rendered():
        return [row for row in json.loads(daemon.get("/v1/status")[1])["templates"]["rows"] if row["last_render"]]

    eventually(lambda: len(rendered()) == count, "the first render")


AT_ONCE = {"Min": 10**7, "Max": 10**8}  # As `Wait`. Otherwise Nomad lets new data lie for 5 seconds.


def nomad_block(destination, text, **fields):
    """A `template` block of a Nomad job, in the API's JSON."""
    return {"DestPath": destination, "EmbeddedTmpl": text, "ChangeMode": "noop", "Splay": 0} | fields


# As `Update`. By default an allocation must be healthy for 10 seconds after each change.
QUICKLY = {"MaxParallel": 1, "MinHealthyTime": 10**8, "HealthyDeadline": 60 * 10**9, "ProgressDeadline": 0}


def put_variable(box, path, **items):
    box.nomad.api.put(f"/v1/var/{path}", {"Items": items})
