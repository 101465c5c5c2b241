"""A new text, and any restart, goes through the group's `update` block. Real Nomad."""

import itertools
import json

import pytest

from tests.jobs.apply.edited_job import READER, RESTART, SIGNAL, client_tokens, follow_edits
from tests.jobs.templates.declaring import declare, put_variable, reports, template, tokens
from tests.support.wait import consistently, eventually

HEALTHY = 1.0  # No allocation's turn is shorter.


def turns(app, kind):
    """When each task last had such an event."""
    return sorted(max(e["Time"] for e in state["Events"] if e["Type"] == kind) / 1e9 for state in app.states())


def were_one_at_a_time(app, kind="Restart Signaled"):
    return all(later - earlier >= HEALTHY for earlier, later in itertools.pairwise(turns(app, kind)))


@pytest.fixture
def start(box, new_cli):
    cli = new_cli(box, env=client_tokens(box))
    return lambda: follow_edits(cli)


def test_a_text_that_ends_the_task_reaches_one_allocation_which_gets_the_last_good_one_back(app, start):
    start()
    app.run("one", count=3, block=RESTART, healthy="3s")  # Time for a slow task to start and fail.
    app.applies("two")
    app.has_read("two")
    assert app.reads() == [["one", "two"]] * 3 and were_one_at_a_time(app)

    failed = app.apply("bad")
    assert failed.code == 1 and "the edit was taken back" in failed.stderr and "the task t exited" in failed.stderr
    app.has_read("two")
    assert sum("bad" in reads for reads in app.reads()) == 1 and app.reads().count(["one", "two"]) == 2
    assert [(reads[-1], state["State"]) for reads, state in zip(app.reads(), app.states(), strict=True)] == [
        ("two", "running")
    ] * 3


@pytest.mark.full
def test_changed_data_restarts_one_at_a_time_and_signals_all_at_once(box, new_app, start):
    start()
    restarted, signalled = new_app(box), new_app(box)
    restarted.run(restarted.set_data("0"), count=3, block=RESTART)
    signalled.run(signalled.set_data("0"), count=3, healthy="1m", deadline="2m")
    for app in (restarted, signalled):
        app.applies()
        app.set_data("1")
        app.has_read("1")
        assert app.reads() == [["0", "1"]] * 3
    eventually(lambda: all(state["Restarts"] for state in restarted.states()))
    assert were_one_at_a_time(restarted)


@pytest.mark.full
def test_a_text_that_fails_the_allocation_does_not_reach_its_replacement(app, start):
    start()
    app.run("one", count=2, block=RESTART, attempts=0)
    assert "the edit was taken back" in app.apply("bad").stderr
    app.settle()
    consistently(lambda: app.reads() == [["one"]] * 2, "the job's text", seconds=2)


@pytest.mark.full
def test_an_edit_waits_for_the_deployment_that_it_could_fail(app, start):
    start()
    app.run("one", count=2, block=RESTART, attempts=0, healthy="15s")
    result = app.apply("bad")
    assert "the edit was taken back" in result.stderr
    assert app.box.nomad.api.get(f"/v1/job/{app.name}/deployment")["Status"] == "successful"
    app.settle()
    assert app.reads() == [["one"]] * 2


@pytest.mark.full
def test_an_edit_is_refused_if_the_deployment_goes_on(app, start):
    start()
    app.run("one", healthy="5m", deadline="6m")
    result = app.apply("two")
    assert result.code == 1
    assert "Waiting for the job's deployment" in result.stdout
    assert "nothing was changed, because the job's deployment has not ended" in result.stderr
    assert (app.reads(), app.records()) == ([["one"]], [])


@pytest.mark.full
def test_an_edit_is_refused_if_the_job_changes_during_the_wait(app, start, tmp_path):
    start()
    app.run("one", healthy="5m", deadline="6m")
    app.write("two")
    with (tmp_path / "log").open("w") as log, app.operator.start_applying(app.file, log) as applying:
        eventually(lambda: "Waiting for the job's deployment" in (tmp_path / "log").read_text())
        app.run("three", healthy="100ms")
        assert applying.wait(120) == 1
    assert "the job has changed meanwhile" in (tmp_path / "log").read_text()
    assert (app.reads(), app.records()) == ([["three"]], [])


@pytest.mark.full
def test_a_text_that_fails_a_check_is_taken_back_also_from_those_that_were_healthy_with_it(app, start):
    """The task serves its `local` folder, and the second allocation's check wants a file that "two" deletes."""
    start()
    serve = "python3 -m http.server -b 127.0.0.1 -d local $NOMAD_PORT_http"
    note = """note() {
      cat local/app.conf >>local/read; echo >>local/read; touch local/ok
      grep -q two local/app.conf && ! mkdir ../../first && rm local/ok
    }"""
    command = json.dumps(f"{serve} & {note}; trap note HUP; note; while :; do sleep 0.1; done")
    check = 'check {\ntype = "http"\npath = "/ok"\ninterval = "1s"\ntimeout = "1s"\n}'
    service = (
        f'network {{\nport "http" {{}}\n}}\nservice {{\nname = "s"\nprovider = "nomad"\nport = "http"\n{check}\n}}'
    )
    app.run("one", count=3, command=command, in_group=service, deadline="8s")
    try:
        failed = app.apply("two")
    finally:
        app.path(app.ids[0], "../../first").rmdir()
    assert failed.code == 1 and "not healthy within 8s" in failed.stderr and "has the status failure" in failed.stderr
    assert sorted(app.reads()) == [["one"], ["one", "two", "one"], ["one", "two", "one"]]


@pytest.mark.full
def test_a_daemon_that_is_killed_in_mid_rollout_goes_on_and_a_restart_tells_no_task(app, start, tmp_path):
    daemon = start()
    app.run("one", count=3, block=RESTART, healthy="2s")
    app.write("two{{ if timestamp }}{{ end }}")
    with (tmp_path / "log").open("w") as log, app.operator.start_applying(app.file, log) as applying:
        eventually(lambda: ["one", "two"] in app.reads(), "the first allocation's turn")
        eventually(lambda: "must stay healthy" in (tmp_path / "log").read_text())
        daemon.kill()
        daemon = start()
        assert applying.wait(120) == 0
    assert app.reads() == [["one", "two"]] * 3 and were_one_at_a_time(app)

    app.applies("{{ timestamp }}", healthy="2s")
    before = app.reads()
    daemon.stop()
    daemon = start()
    eventually(lambda: daemon.metric("templates", state="ok") == 3 and app.apply(None, "--dry-run").code == 0)
    consistently(lambda: app.reads() == before, "no restart", seconds=4)


@pytest.mark.parametrize(
    "mode", ["restart", *(pytest.param(m, marks=pytest.mark.full) for m in ("signal", "combined"))]
)
def test_a_restart_of_nomads_client_neither_restarts_nor_signals_an_edited_task(new_sandbox, new_app, new_cli, mode):
    """The task reads its file all the time, as a web server does. A combined agent is slow to reach its templates."""
    box = new_sandbox(consul=False, combined=mode == "combined")
    daemon = follow_edits(new_cli(box, env=client_tokens(box)))
    app = new_app(box)
    data, reader = app.set_data("0"), READER.replace("do sleep", "do cat local/app.conf; sleep")
    app.run(f"one {data}", command=json.dumps(reader), block=SIGNAL if mode == "signal" else RESTART)
    app.applies(f"two {data}")
    app.has_read("two 0")

    box.host.nomad.stop()
    box.host.nomad.start()
    eventually(lambda: app.path(app.ids[0]).read_text() == "two 0", "the edit to return")
    consistently(lambda: app.reads() == [["one 0", "two 0"]], "the task's peace", seconds=3)
    assert "its own version stands in" in daemon.log
    if mode != "signal":
        return

    # A task that dies meanwhile starts with Nomad's version, and must be told.
    box.host.nomad.kill()
    box.host.kill_tasks(app.ids[0])
    box.host.nomad.start()
    eventually(lambda: len(app.reads()[0]) > 2, "the task to start again")
    app.has_read("two 0")


@pytest.mark.full
def test_one_source_on_the_host_serves_many_groups_and_a_script_that_rewrites_it_is_enough(
    new_sandbox, new_app, new_cli, tmp_path
):
    box = new_sandbox(consul=False, client_config={"client": {"template": {"disable_file_sandbox": True}}})
    daemon = new_cli(box, env=client_tokens(box)).daemon("--no-consul", "--templates")
    (source := tmp_path / "app.tmpl").write_text("one, and long")
    app, inline = new_app(box), new_app(box)
    groups = [f"g{number}" for number in range(14)]
    app.run(origin=f'source = "{source}"', groups=groups)
    app.applies()

    source.write_text("tw")  # A script that pauses between two appends.
    consistently(lambda: app.reads() == [["one, and long"]] * 14, "the old text", seconds=2.5)
    with source.open("a") as file:
        file.write("o")
    app.has_read("two")
    assert app.reads() == [["one, and long", "two"]] * 14

    source.chmod(0o666)
    source.write_text("by anyone")
    reports(daemon, "other users can write to it", "chmod go-w")
    assert app.reads() == [["one, and long", "two"]] * 14
    box.nomad.stop_job(app.spec)

    inline.run("one", groups=groups)
    inline.applies("two")
    assert inline.reads() == [["one", "two"]] * 14


@pytest.mark.full
def test_a_client_with_no_daemon_is_shown_by_apply_and_by_the_other_daemons(new_sandbox, new_app, new_cli):
    box = new_sandbox(hosts=2, consul=False)
    app = new_app(box)
    app.run("one", count=2, in_group="constraint { distinct_hosts = true }")
    nowhere = app.apply("two")
    assert nowhere.code == 1 and "no daemon follows edits on host1, host2" in nowhere.stderr and app.records() == []

    def start(host, *flags):
        cli = new_cli(box, host, env=client_tokens(box))
        return cli.daemon("--no-consul", "--templates", "--interval", "1s", *flags)

    watchers = [start(box.hosts[0]), start(box.hosts[0], "--scope", "cluster")]
    eventually(lambda: "current" in app.apply(None, "--dry-run").stdout, "the daemon's first report")
    result = app.apply()
    assert result.code == 1 and "on host2: no daemon" in result.stdout and "setup --templates" in result.stderr
    assert sorted(app.reads()) == [["one"], ["one", "two"]]
    for watcher in watchers:
        eventually(lambda watcher=watcher: watcher.metric("unfollowed_allocations") == 1, "the metric")
        assert "on host2; run `setup --templates`" in watcher.health()[1]

    start(box.hosts[1])
    app.has_read("two")
    eventually(lambda: not any(watcher.metric("unfollowed_allocations") for watcher in watchers), "the metric's end")


@pytest.mark.full
def test_a_plain_put_for_a_declared_task_is_as_safe_and_nomads_job_wins_too(box, app, new_cli, tmp_path):
    app.run("one", count=3, block=RESTART, command=json.dumps(READER))
    source = {"path": f"templates/{app.name}", "item": "text"}
    block = template("local/app.conf", source_variable=source, change_mode="restart")
    jobs = declare(tmp_path / "jobs", "a", "nomad", {"job": app.name, "task": "t"}, block)
    daemon = new_cli(box, env=tokens(box)).daemon("--no-consul", "--jobs", jobs)

    put_variable(box, source["path"], text="two")
    app.has_read("two")
    eventually(lambda: daemon.log.count("healthy after a template change") == 3, "the rollout's end")
    assert were_one_at_a_time(app)
    put_variable(box, source["path"], text="bad")
    reports(daemon, "was taken back", "the task t exited")
    app.has_read("two")
    assert sum("bad" in reads for reads in app.reads()) == 1

    put_variable(box, source["path"], text="three")
    app.has_read("three")
    app.run("Nomad's")
    eventually(lambda: daemon.log.count("Nomad's counts") >= 3, "each new allocation to be left alone")
    assert app.reads() == [["Nomad's"]] * 3
    put_variable(box, source["path"], text="four")
    app.has_read("four")
    reports(daemon)
