"""A job file, and an operator who gives it to `nomad job run` and to `apply`."""

import json
import os
import subprocess
from uuid import uuid4

from tests.jobs.templates.declaring import put_variable, text_of
from tests.support.policies import policy
from tests.support.wait import eventually, retry_unless

# Writes down what its file holds at its start and at each SIGHUP, and exits if that is "bad".
READER = (
    'note() { echo "$(cat local/app.conf)" >>local/read; ! grep -q bad local/app.conf || exit 1; };'
    " trap note HUP; note; while :; do sleep 0.1; done"
)
SIGNAL = 'change_mode = "signal"\nchange_signal = "SIGHUP"'
RESTART = 'change_mode = "restart"'
_JOB = """
{top}
job "{name}" {{
{groups}
}}
"""
_GROUP = """
group "{group}" {{
  count = {count}
  update {{
    max_parallel      = {max_parallel}
    min_healthy_time  = "{healthy}"
    healthy_deadline  = "{deadline}"
    progress_deadline = "0s"
  }}
  restart {{
    attempts = {attempts}
    delay    = "1s"
    mode     = "fail"
  }}
  reschedule {{
    delay     = "5s"
    unlimited = true
  }}
  {in_group}
  task "t" {{
    driver = "raw_exec"
    config {{
      command = "/bin/sh"
      args    = ["-c", {command}]
    }}
    logs {{ disabled = true }}
    resources {{ cpu = 10 }}
    {in_task}
    template {{
      destination = "{destination}"
      once        = {once}
      splay       = "0s"
      {origin}
      {block}
    }}
  }}
}}
"""
_DEFAULTS = {
    "count": 1,
    "max_parallel": 1,
    "healthy": "100ms",
    "deadline": "1m",
    "attempts": 5,
    "once": "true",
    "in_group": "",
    "in_task": "",
    "top": "",
    "block": SIGNAL,
    "destination": "local/app.conf",
    "groups": ["g"],
    "command": json.dumps(READER),
}


def client_tokens(box):
    """What `setup --templates` grants."""
    env = {"NOMAD_TOKEN": box.nomad.create_token(policy("nomad-read", "nomad-edits")).secret}
    return env | (
        {"CONSUL_HTTP_TOKEN": box.consul.create_token(policy("consul-node")).secret} if box.layout.consul else {}
    )


def follow_edits(cli, *flags):
    """Starts a daemon. `apply` knows of it by its record in Nomad, which /health does not wait for."""
    daemon = cli.daemon("--no-consul", "--templates", *flags)
    eventually(lambda: cli.sandbox.nomad.api.get("/v1/vars", prefix="consul-reconciler/clients/"), "its record")
    return daemon


class Operator:
    """On a machine that is no client, with the shipped policy for `apply`."""

    def __init__(self, box, new_cli):
        self.box = box
        path = f"{box.nomad.binary.parent}:{os.environ['PATH']}"
        self.cli = new_cli(box, env={"NOMAD_TOKEN": box.nomad.create_token(policy("nomad-apply")).secret, "PATH": path})

    def apply(self, file, *flags, **options):
        return self.cli("apply", *flags, file, **{"timeout": 180} | options)

    def start_applying(self, file, log):
        return self.cli.popen("apply", "--yes", file, stdout=log, stderr=log)

    def nomad(self, *words):
        env = self.box.environment() | {"NOMAD_TOKEN": self.box.nomad.management_token}
        done = subprocess.run(
            [self.box.nomad.binary, *map(str, words)], env=env, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr


class EditedJob:
    def __init__(self, box, new_cli, folder):
        self.box, self.operator, self.name = box, Operator(box, new_cli), f"app-{uuid4().hex[:8]}"
        self.spec, self.file, self._settings = {"ID": self.name}, folder / f"{self.name}.nomad.hcl", dict(_DEFAULTS)

    def write(self, text=None, **settings):
        """The settings last until they are given again."""
        self._settings |= settings | ({} if text is None else {"origin": f"data = {json.dumps(text)}"})
        groups = "".join(_GROUP.format(group=name, **self._settings) for name in self._settings["groups"])
        self.file.write_text(_JOB.format(top=self._settings["top"], name=self.name, groups=groups))

    def run(self, text=None, *flags, **settings):
        self.write(text, **settings)
        self.operator.nomad("job", "run", "-detach", *flags, self.file)
        self.settle()

    def settle(self):
        """Waits until the latest version's allocations run."""

        def has_settled():
            job = self.box.nomad.api.get(f"/v1/job/{self.name}")
            live = [each for each in self.box.nomad.allocations(self.spec) if each["DesiredStatus"] == "run"]
            wanted = [(job["Version"], "running")] * sum(group["Count"] for group in job["TaskGroups"])
            retry_unless([(each["JobVersion"], each["ClientStatus"]) for each in live] == wanted, live)
            self.ids = [each["ID"] for each in live]
            return all(self.reads())

        eventually(has_settled, "the job to run")

    def apply(self, text=None, *flags, **settings):
        self.write(text, **settings)
        return self.operator.apply(self.file, *(flags or ["--yes"]))

    def applies(self, text=None, *flags, **settings):
        result = self.apply(text, *flags, **settings)
        assert result.code == 0, result.stdout + result.stderr
        return result

    def path(self, allocation, name="local/app.conf"):
        [folder] = (each for host in self.box.hosts for each in host.nomad.data_dir.glob(f"alloc/{allocation}/t"))
        return folder / name

    def reads(self):
        """For each allocation, all that its task has read."""
        return [(text_of(self.path(each, "local/read")) or "").splitlines() for each in self.ids]

    def has_read(self, text):
        def last_reads():
            retry_unless({reads[-1] for reads in self.reads()} == {text}, self.reads())
            return True

        eventually(last_reads, f"each task to read {text!r}")

    def states(self):
        return [self.box.nomad.api.get(f"/v1/allocation/{each}")["TaskStates"]["t"] for each in self.ids]

    def set_data(self, value):
        """Returns a template that reads it, which the job's own identity may."""
        put_variable(self.box, f"nomad/jobs/{self.name}", value=value)
        return f'{{{{ with nomadVar "nomad/jobs/{self.name}" }}}}{{{{ .value }}}}{{{{ end }}}}'

    def records(self):
        rows = self.box.nomad.api.get("/v1/vars", prefix="consul-reconciler/")
        return sorted(row["Path"].split("/")[1] for row in rows if row["Path"].endswith(self.name))
