"""The shipped unit writes into a task's folder: a real systemd, and Nomad as root with a data_dir of mode 0700."""

import pytest

from tests.jobs.templates.declaring import declare, hup, nomad_block, text_of, tokens
from tests.support.manual import examples
from tests.support.sandbox.jobs import group, job, task
from tests.support.systemd import CONFIG, DAEMON, HOOKS, Machine, needs_systemd
from tests.support.systemd_agents import ETC, install, start_agents, write_secret
from tests.support.wait import eventually

pytestmark = [needs_systemd, pytest.mark.full]

DATA_DIR = "/opt/nomad/data"
FILES = ("local/a", "secrets/b", "../alloc/c")
READER = f'note() {{ echo "$(cat {" ".join(FILES)})" >local/read; }}; trap note HUP; note; while :; do sleep 0.1; done'


def test_the_manuals_steps_let_the_unit_write_each_of_a_tasks_folders(new_sandbox, tmp_path):
    box = new_sandbox(start=False)
    nomad = box.host.nomad
    nomad.config["data_dir"] = DATA_DIR
    nomad.write_config()

    def app(count):
        blocks = [nomad_block(path, "-") for path in ("local/a", "secrets/b", "${NOMAD_ALLOC_DIR}/c")]
        reader = task("t", command=["/bin/sh", "-c", READER], Templates=blocks)
        return job("app", group(tasks=[reader], count=count))

    with Machine(tmp_path / "disk") as machine:

        def each_reads(allocations, text):
            files = [nomad.data_dir / "alloc" / each["ID"] / "t/local/read" for each in allocations]
            eventually(lambda: {text_of(file) for file in files} == {f"{text}\n"}, f"each task to read {text}")

        machine.run("install", "-d", "-m", "700", DATA_DIR)
        nomad.data_dir = machine.path(DATA_DIR)
        start_agents(machine, box, nomad_as_root=True)
        first = box.run_job(app(1))
        install(machine, box, f'jobs = "{ETC}/jobs"')
        write_secret(machine, "consul.token", tokens(box)["CONSUL_HTTP_TOKEN"])
        write_secret(machine, "nomad.token", tokens(box)["NOMAD_TOKEN"])
        box.consul.api.put("/v1/kv/text", b"1")
        blocks = [hup(path, source_key="text", validate=["test", "-s"]) for path in FILES]
        declare(machine.path(f"{ETC}/jobs"), "a", "nomad", {"job": "app", "task": "t"}, *blocks)
        eventually(lambda: "Nomad's folder is root's, so run as root" in machine.log(DAEMON), "the refusal")
        each_reads(first, "---")

        machine.write(CONFIG, machine.path(CONFIG).read_text().replace(f'jobs = "{ETC}/jobs"', ""))
        [steps] = examples("nomad-templates.md", "Write into the task's folder")
        machine.run("sh", "-ec", f"yes | {{\n{steps}}}")
        each_reads(first, "111")
        both = box.run_job(app(2))  # Its secrets/ is mounted after the daemon has started.
        each_reads(both, "111")
        box.consul.api.put("/v1/kv/text", b"2")
        each_reads(both, "222")

        for allocation in both:
            secret = f"{DATA_DIR}/alloc/{allocation['ID']}/t/secrets/b"
            assert machine.run("stat", "--file-system", "--format=%T", secret).stdout == "tmpfs\n"
        assert machine.path(DATA_DIR).stat().st_mode & 0o777 == 0o700
        # The hooks are not root, and share the state that the daemon now writes as root.
        machine.systemctl("restart", HOOKS)
        assert "warning" not in machine.log(HOOKS)
        box.nomad.stop_job(app(2))
        box.nomad.wait_for(app(2), "complete", 2)
