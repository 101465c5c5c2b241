"""Job files for tests. A task is a file that holds the exit code of `running`, and restarts are lines in another."""

import json
import time

from tests.support.observer import Observer
from tests.support.wait import eventually, retry_unless


def write(path, text):
    """Atomically, and with the mode that job files need whatever the umask."""
    temporary = path.with_name(f".{path.name}")
    temporary.write_text(text)
    temporary.chmod(0o644)
    temporary.replace(path)
    return path


def script(name, shell, *, interval="200ms", timeout="20s", more=""):
    return f"""
      check {{
        name     = "{name}"
        type     = "script"
        command  = "/bin/sh"
        args     = ["-c", {json.dumps(str(shell))}]
        interval = "{interval}"
        timeout  = "{timeout}"
        {more}
      }}"""


def service(name, *body):
    return "\n".join(["service {", f'name = "{name}"', *body, "}"])


def job(name, *body, **ports):
    network = "".join(f'port "{label}" {{ static = {number} }}\n' for label, number in ports.items())
    return "\n".join([f'job "{name}" {{', 'group "g" {', f"network {{\n{network}}}", *body, "}", "}", ""])


class DeclaredHost:
    def __init__(self, box, cli, folder):
        self.box, self.cli, self.folder, self.jobs = box, cli, folder, folder / "jobs"
        self.api, self.observer = box.host.consul.api, Observer(box.host.consul)
        self.jobs.mkdir(mode=0o755)

    def task(self, name, *body):
        self.set(name, 0)
        running = ["sh", "-c", f"read code < {self.folder / name}; exit $code"]
        restart = ["sh", "-c", f"date +%s.%N >> {self.folder / name}.restarts"]
        config = f'running = {json.dumps(running)}\nexec = ["env"]\nrestart = {json.dumps(restart)}'
        return "\n".join([f'task "{name}" {{', 'driver = "command"', f"config {{\n{config}\n}}", *body, "}"])

    def set(self, name, code):
        """Returns a time before which nothing can have seen it."""
        before = time.time()
        write(self.folder / name, f"{code}\n")
        return before

    def exits_with(self, name):
        """A script whose exit code `set` changes."""
        self.set(name, 0)
        return f"read code < {self.folder / name}; exit $code"

    def restarts(self, name):
        return self.times(f"{name}.restarts")

    def times(self, name):
        file = self.folder / name
        return [float(line) for line in file.read_text().split()] if file.exists() else []

    def declare(self, name, *body, **ports):
        return write(self.jobs / f"{name}.hcl", job(name, *body, **ports))

    def __call__(self, command, *args, **options):
        return self.cli(command, "--json", "--jobs", self.jobs, "--no-nomad", *args, **options)

    def verdicts(self, command="sync", *args, code=0, **options):
        """By service name: the outcome or else the verdict, and the reason."""
        result = self(command, *args, **options)
        assert result.code == code, result
        ours = [f for f in result.json["findings"] if f["id"].startswith("_reconciler-")]
        return {f["service"]: (f["outcome"] or f["verdict"], f["reason"]) for f in ours}

    def daemon(self, *args, **options):
        return self.cli.daemon("--jobs", self.jobs, "--no-nomad", "--interval", "10m", *args, **options)

    def catalog(self):
        """Declared entries, by service name."""
        return {s["Service"]: s for key, s in self.observer.catalog().items() if key.startswith("_reconciler-")}

    def checks(self):
        return {check["Name"]: check for check in self.observer.client.agent.checks().values()}

    def statuses(self):
        return {name: check["Status"] for name, check in self.checks().items()}

    def wait_for_services(self, *names):
        eventually(lambda: self.catalog().keys() == set(names), f"the catalog to have just {names}")

    def wait_for_statuses(self, **statuses):
        def reached():
            found = self.statuses()
            retry_unless(found == statuses, found)
            return True

        eventually(reached, f"the checks to be {statuses}")
