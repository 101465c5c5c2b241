"""Files in the folder of a task that real Nomad runs, beside Nomad's own blocks."""

from uuid import uuid4

import pytest

from tests.doctor.diagnosis import diagnose
from tests.jobs.templates.declaring import (
    AT_ONCE,
    QUICKLY,
    becomes,
    declare,
    hup,
    nomad_block,
    put_variable,
    reports,
    template,
    text_of,
    tokens,
)
from tests.support.policies import policy
from tests.support.proxy import Proxy, respond, rewrite
from tests.support.sandbox.jobs import group, job, task
from tests.support.wait import consistently, eventually, retry_unless

# Writes down what its file holds at its start and at each SIGHUP.
READER = 'note() { echo "$(cat local/app.conf)" >>local/read; }; trap note HUP; note; while :; do sleep 0.1; done'


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    return new_module_sandbox(consul=False)


class App:
    def __init__(self, box, cli, jobs):
        self.box, self.cli, self.jobs, self.name = box, cli, jobs, f"app-{uuid4().hex[:8]}"
        self.spec = job(self.name)
        self.source = {"path": f"templates/{self.name}", "item": "text"}

    def run(self, *blocks, count=1, **fields):
        reader = task("t", command=["/bin/sh", "-c", READER], Templates=list(blocks), **fields)
        self.spec = job(self.name, group(tasks=[reader], count=count, Update=QUICKLY))
        self.ids = [allocation["ID"] for allocation in self.box.run_job(self.spec)]
        self.folders = [self.box.host.nomad.data_dir / "alloc" / each / "t" for each in self.ids]
        self.file = self.folders[0] / "local/app.conf"
        eventually(lambda: all((folder / "local/read").exists() for folder in self.folders), "the task's first read")

    def declare(self, *blocks):
        declare(self.jobs, "a", "nomad", {"job": self.name, "task": "t"}, *blocks)

    def edit(self, text):
        put_variable(self.box, self.source["path"], text=text)

    def set_data(self, value):
        """Returns a template that reads it, which the job's own identity may."""
        put_variable(self.box, f"nomad/jobs/{self.name}", value=value)
        return f'{{{{ with nomadVar "nomad/jobs/{self.name}" }}}}{{{{ .value }}}}{{{{ end }}}}'

    def reads(self, index=0):
        return (self.folders[index] / "local/read").read_text().splitlines()

    def has_read(self, text):
        eventually(lambda: self.reads()[-1] == text, f"the task to read {text!r}")

    def render(self, *flags, **options):
        return self.cli("render", "--no-consul", "--jobs", self.jobs, *flags, **options)

    def daemon(self):
        return self.cli.daemon("--no-consul", "--jobs", self.jobs)


@pytest.fixture
def app(box, new_cli, tmp_path):
    app = App(box, new_cli(box, env=tokens(box)), tmp_path / "jobs")
    yield app
    box.nomad.stop_job(app.spec)


def test_nomads_file_stays_until_the_variable_is_written_and_the_last_good_one_after_that(app):
    app.declare(hup("local/app.conf", source_variable=app.source))
    daemon = app.daemon()
    app.run(nomad_block("local/app.conf", "first"), count=2)
    eventually(lambda: daemon.log.count("does not exist yet, so the job's own text stays") == 2, "both to wait")
    reports(daemon)

    app.edit('{{ env "NOMAD_ALLOC_ID" }}')
    eventually(lambda: [app.reads(0), app.reads(1)] == [["first", each] for each in app.ids], "one signal each")
    eventually(lambda: daemon.log.count("healthy after a template change") == 2, "the rollout's end")
    app.edit("{{ if }}")
    reports(daemon, f"{app.source['path']}[text]:1:")
    app.box.nomad.api.delete(f"/v1/var/{app.source['path']}")
    reports(daemon, "has been deleted")
    assert [text_of(folder / "local/app.conf") for folder in app.folders] == app.ids

    app.box.nomad.stop_job(app.spec)
    reports(daemon)
    assert "overwritten" not in daemon.log


def test_each_of_nomads_folders_is_reached_and_nothing_beyond_them(app, tmp_path):
    app.run(nomad_block("${NOMAD_TASK_DIR}/app.conf", "first"), Meta={"up": "../../escaped", "other": "other"})
    [folder], outside = app.folders, tmp_path / "outside"
    outside.mkdir()
    (folder / "local/link").symlink_to(outside)
    good = ["local/app.conf", "local/new/b", "secrets/c", "../alloc/d", "${NOMAD_ALLOC_DIR}/${NOMAD_TASK_NAME}"]
    bad = ["local/link/a", f"{folder}/local/link/b", "local/${NOMAD_META_up}", "../${NOMAD_META_other}/a"]
    check = ["sh", "-c", f'echo "$0" >>{tmp_path}/validated']
    app.declare(
        *(template(path, data="mine", validate=check) for path in (*good, *bad)),
        template("local/read-back", data='{{ file (print (env "NOMAD_TASK_DIR") "/app.conf") }}'),
    )

    dry = app.render("--dry-run")
    assert "-first\n+mine" in dry.stdout and text_of(app.file) == "first"
    denied = app.render(env={"NOMAD_TOKEN": app.box.nomad.create_token(policy("nomad-read")).secret})
    assert denied.code == 1 and 'agent { policy = "read" }' in denied.stderr
    reader = app.box.nomad.create_token(policy("nomad-read")).secret
    found = diagnose(app.cli, "--no-consul", "--jobs", app.jobs, NOMAD_TOKEN=reader)
    found.expect("fault", "templates", 'agent { policy = "read" }')
    assert not list(outside.iterdir())

    result = app.render()
    assert [text_of(folder / path) for path in (*good[:-1], "../alloc/t")] == ["mine"] * 5
    assert result.stderr.count("t/local/link is a symlink") == 2 and not list(outside.iterdir())
    for words in ("out of its folder", "is not in the task's folders", "a task could make it a symlink"):
        assert words in result.stderr
    assert str(folder.parent) not in (tmp_path / "validated").read_text()


def test_a_source_in_the_tasks_folder_is_refused(app, tmp_path):
    app.run(nomad_block("local/app.conf", "first"))
    (tmp_path / "private").write_text("the host's")
    app.file.with_name("source").symlink_to(tmp_path / "private")
    source = app.box.host.nomad.data_dir / "alloc/${NOMAD_ALLOC_ID}/t/local/source"
    app.declare(template("local/app.conf", source=source))
    result = app.render()
    assert text_of(app.file) == "first"
    assert result.code == 1 and f"{app.file.with_name('source')}: a task could make it a symlink" in result.stderr


def test_of_two_templates_that_lead_to_one_file_the_second_fails(app):
    tasks = [task(name, command=["/bin/sleep", "600"]) for name in ("t", "u")]
    app.spec = job(app.name, group(tasks=tasks))
    [allocation] = app.box.run_job(app.spec)
    app.declare(*(template(path, data="first") for path in ("../alloc/x", "local/t", "local/${NOMAD_TASK_NAME}")))
    declare(app.jobs, "b", "nomad", {"job": app.name, "task": "u"}, template("../alloc/x", data="second"))

    def outcomes():
        rows = app.render("--json").json["templates"]
        retry_unless("waiting" not in [row["outcome"] for row in rows], rows)
        return rows

    refused = ["render each file once" in (row["error"] or "") for row in eventually(outcomes)]
    assert refused == [False, False, True, True]
    assert text_of(app.box.host.nomad.data_dir / "alloc" / allocation["ID"] / "alloc/x") == "first"


def test_a_signal_stays_due_while_the_tasks_folder_cannot_be_found(app):
    app.run(nomad_block("local/app.conf", "first"))
    app.declare(hup("local/app.conf", data="mine"))
    with Proxy(app.box.host.nomad) as proxy:
        proxy.on("/signal", respond(500, "the client is down"))
        assert "was not told" in app.render(env={"NOMAD_ADDR": proxy.url}).stderr

        proxy.on("/v1/agent/self", rewrite(lambda agent: agent | {"config": {}}))
        with app.cli.daemon("--no-consul", "--jobs", app.jobs, env={"NOMAD_ADDR": proxy.url}) as daemon:
            reports(daemon, "the task's folder was not found")
            consistently(lambda: app.reads() == ["first"], "no signal", seconds=1.5)
    assert app.render().code == 0
    eventually(lambda: app.reads() == ["first", "mine"], "the signal", timeout=20)


def test_an_edit_to_a_block_that_nomad_writes_again_is_refused_with_the_cure(app):
    app.run(nomad_block("local/app.conf", f"nomad {app.set_data('0')}", Wait=AT_ONCE))
    app.declare(hup("local/app.conf", data="mine"))
    result = app.render()
    assert result.code == 1 and "its own block reads data; add once = true" in result.stderr
    reports(app.daemon(), "the edit is refused", "add once = true")
    for turn in (1, 2):
        app.set_data(str(turn))
        becomes(app.file, f"nomad {turn}")
    consistently(lambda: app.reads() == ["nomad 0"], "no signal", seconds=1.5)


@pytest.mark.full
def test_a_file_that_something_keeps_overwriting_is_left_alone(app):
    app.run(nomad_block("local/app.conf", "first"))
    app.declare(hup("local/app.conf", data="mine"))
    daemon = app.daemon()
    for turn in range(4):
        becomes(app.file, "mine")
        app.file.write_text(str(turn))
    reports(daemon, "left alone for now")
    assert text_of(app.file) == "3" and daemon.log.count("putting it back") == 3


@pytest.mark.full
def test_new_data_for_another_block_makes_nomad_write_the_file_unless_it_has_once(app):
    other = nomad_block("local/other", app.set_data("0"))
    app.run(nomad_block("local/app.conf", "first"), nomad_block("local/cured", other["EmbeddedTmpl"], Once=True), other)
    app.declare(template("local/app.conf", data="mine"), template("local/cured", data="mine"))
    errors = app.render().stderr
    assert "the task's block for local/other reads data" in errors and "cured" not in errors

    app.file.write_text("mine")
    app.set_data("1")
    becomes(app.file, "first")
    becomes(app.file.with_name("other"), "1")
    assert text_of(app.file.with_name("cured")) == "mine"


@pytest.mark.full
def test_a_once_block_follows_its_data_before_anything_is_published_and_after_a_typo(app):
    data = app.set_data("0")
    app.run(nomad_block("local/app.conf", f"nomad {data}", Once=True, Perms="0640"))
    app.declare(hup("local/app.conf", source_variable=app.source))
    daemon = app.daemon()
    app.set_data("1")
    app.has_read("nomad 1")
    app.edit(f"mine {data}")
    app.has_read("mine 1")
    eventually(lambda: daemon.log.count("healthy after a template change") >= 1)
    app.edit("{{ if }}")
    reports(daemon, "[text]:1:")
    app.set_data("2")
    app.has_read("mine 2")
    assert app.file.stat().st_mode & 0o777 == 0o640

    app.edit(f"other {data}")
    daemon.stop()
    assert "mine 2" not in (dry := app.render("--dry-run")).stdout and "not shown" in dry.stdout


@pytest.mark.full
def test_nomad_leaves_blocks_that_read_no_data_alone(app):
    app.run(nomad_block("local/app.conf", "first"), nomad_block("local/other", '{{ env "NOMAD_DC" }}'))
    app.declare(template("local/app.conf", data="mine"))
    assert app.render().stderr == ""
    app.box.nomad.api.put(f"/v1/client/allocation/{app.ids[0]}/restart", {"TaskName": "t"})
    app.has_read("mine")
    consistently(lambda: text_of(app.file) == "mine", "the file", seconds=15)


def test_after_a_restart_that_renders_nomads_version_the_last_good_file_is_put_back(app):
    app.run(nomad_block("local/app.conf", "first"), RestartPolicy={"RenderTemplates": True})
    app.declare(template("local/app.conf", data="mine", change_mode="restart"))
    assert "would restart for ever" in app.render().stderr and text_of(app.file) == "first"

    app.declare(hup("local/app.conf", source_variable=app.source))
    app.edit("mine")
    daemon = app.daemon()
    app.has_read("mine")
    eventually(lambda: "healthy after a template change" in daemon.log, "the text to become the last good one")
    app.edit("{{ if }}")
    reports(daemon, "[text]:1:")
    app.box.nomad.api.put(f"/v1/client/allocation/{app.ids[0]}/restart", {"TaskName": "t"})
    eventually(lambda: "putting it back" in daemon.log and len(app.reads()) > 2, "the overwrite to be logged")
    app.has_read("mine")


@pytest.mark.full
def test_after_the_client_restarts_without_the_daemon_the_file_is_put_back_and_the_task_told(app):
    app.run(nomad_block("local/app.conf", "first", ChangeMode="signal", ChangeSignal="SIGHUP"))
    app.declare(hup("local/app.conf", data="mine"))
    with app.daemon():
        app.has_read("mine")

    app.box.host.nomad.kill()
    app.box.host.nomad.start()
    app.has_read("first")
    daemon = app.daemon()
    app.has_read("mine")
    reports(daemon)


def test_nothing_is_written_before_the_task_starts_or_for_another_group(app):
    blocked = nomad_block("local/app.conf", '{{ with nomadVar "nomad/jobs" }}{{ end }}', Once=True)
    groups = [group(name, tasks=[task("t", Templates=[blocked])]) for name in ("one", "two")]
    app.spec = job(app.name, *groups)
    app.box.nomad.submit(app.spec)
    top = app.box.host.nomad.data_dir / "alloc"
    ids = {each["TaskGroup"]: each["ID"] for each in app.box.nomad.wait_for(app.spec, "pending", 2)}
    eventually((top / ids["one"] / "t/local").exists, "the task's folder")
    config = {"job": app.name, "task": "t", "group": "one"}
    declare(app.jobs, "a", "nomad", config, template("local/app.conf", data="mine"))

    [row] = app.render("--json").json["templates"]
    assert (row["destination"], row["outcome"]) == (str(top / ids["one"] / "t/local/app.conf"), "waiting")
    declare(app.jobs, "a", "nomad", config | {"group": "three"}, template("local/app.conf", data="mine"))
    assert "has no group three; it has one, two" in app.render().stderr
