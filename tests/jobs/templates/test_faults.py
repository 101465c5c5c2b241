"""Every fault keeps the last good file, sends no signal, shows in /health and the metrics, and heals by itself."""

import subprocess
from contextlib import contextmanager

from tests.jobs.templates.conftest import Keys
from tests.jobs.templates.declaring import becomes, has_rendered, hup, replace, reports, template, text_of, tokens
from tests.support.needs import needs
from tests.support.policies import policy
from tests.support.wait import eventually

SECRET = "hunter2-do-not-log"


@contextmanager
def failing(daemon, task, out, *words):
    """Entered once the fault is made; its body mends it."""
    reports(daemon, *words)
    kept, told = text_of(out), task.told
    assert daemon.health()[0] == 200 and '"degraded"' in daemon.health()[1]
    assert daemon.metric("templates", state="failing") == 1
    yield kept, told
    reports(daemon)
    assert daemon.metric("templates", state="failing") == 0


def test_bad_input_keeps_the_last_good_file_and_no_text_is_logged(task, start, keys, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    good = f"good {SECRET}"
    keys.put("k", good)
    source.write_text(keys.read("k"))
    out.write_text(good)
    task.declare(hup(out, source=source, validate=["sh", "-c", 'cat "$0"; grep -q ^good "$0"']))
    daemon = start("--log-level", "debug")
    pages = []

    for fault, words in [
        (lambda: replace(source, "\n {{ if }}"), f"{source}:2:8: missing value"),
        (source.unlink, "No such file"),
        (lambda: source.write_text(""), "the template is empty"),
        (lambda: replace(source, keys.read("k").replace("}}", "| parseInt }}")), "not a whole number"),
        (lambda: (keys.delete("k"), replace(source, keys.read("k"))), "does not exist"),
        (lambda: keys.put("k", f"bad {SECRET}"), "validate refused the new text: sh exited with 1"),
    ]:
        fault()
        reports(daemon, words)
        assert text_of(out) == good
        pages += [daemon.get(path)[1] for path in ("/", "/health", "/metrics")]
    assert task.settled() == []

    with failing(daemon, task, out, "validate"):
        keys.put("k", "good again")
    assert text_of(out) == "good again" and eventually(lambda: task.told) == ["SIGHUP"]
    assert not [text for text in [daemon.log, *pages] if SECRET in text]
    assert "template recovered" in daemon.log
    assert not list(tmp_path.glob(".out*"))


def test_a_full_disk_keeps_the_file_until_there_is_room(task, start, keys, tmp_path):
    needs("root")
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", disk], check=True)
    try:
        keys.put("k", "old")
        (disk / "out").write_text("old")
        (disk / "filler").write_bytes(b"x" * 60 * 1024)
        task.declare(hup(disk / "out", data=keys.read("k")))
        daemon = start()
        keys.put("k", "new")
        with failing(daemon, task, disk / "out", "No space left") as seen:
            assert seen == ("old", [])
            (disk / "filler").unlink()
        assert [(file.name, file.read_text()) for file in disk.iterdir()] == [("out", "new")]
        eventually(lambda: task.told == ["SIGHUP"])
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_an_agent_that_is_gone_is_not_an_empty_catalog(new_sandbox, new_cli, task, tmp_path):
    box, out = new_sandbox(nomad=False), tmp_path / "out"
    keys = Keys(box.consul.api)
    keys.put("k", "")
    out.write_text("true 1")
    task.declare(hup(out, data=keys.read("k", "keyExists") + ' {{ len (service "consul|any") }}'))
    daemon = new_cli(box, env=tokens(box)).daemon("--no-nomad", "--jobs", task.jobs)
    has_rendered(daemon)

    box.host.consul.kill()
    reports(daemon, "Consul at")
    assert task.settled() == [] and text_of(out) == "true 1"
    box.host.consul.start()
    eventually(lambda: keys.delete("k") or True)
    becomes(out, "false 1")
    reports(daemon)


def test_a_right_that_is_taken_away_is_an_error_and_not_a_missing_key(consul_only, task, start, keys, tmp_path):
    out, api = tmp_path / "out", consul_only.consul.api
    token = consul_only.consul.create_token(policy("consul-node", "consul-templates"))
    keys.put("k", "")
    out.write_text("true")
    task.declare(hup(out, data=keys.read("k", "keyExists")))
    daemon = start(env={"CONSUL_HTTP_TOKEN": token.secret})
    has_rendered(daemon)
    path = f"/v1/acl/policy/{api.get(f'/v1/acl/token/{token.accessor}')['Policies'][0]['ID']}"
    whole = api.get(path)

    api.put(path, whole | {"Rules": policy("consul-node")})
    keys.put("other", "wakes the watch")
    with failing(daemon, task, out, f'key "{keys.prefix}/k" {{ policy = "read" }}') as seen:
        assert seen == ("true", [])
        api.put(path, whole)


def test_a_runaway_template_stalls_neither_the_sweep_nor_other_templates(task, start, keys, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    source.write_text("{{ range loop 9999999999 }}{{ end }}")
    keys.put("k", "one")
    task.declare(template(tmp_path / "runaway", source=source), template(out, data=keys.read("k")))
    daemon = start("--interval", "200ms")
    becomes(out, "one")
    keys.put("k", "two")
    becomes(out, "two")
    passes = daemon.metric("pass_duration_seconds_count")
    eventually(lambda: daemon.metric("pass_duration_seconds_count") >= passes + 3)
    assert daemon.metric("templates", state="failing") == 0, "all of that happened while it still ran"

    with failing(daemon, task, out, "5 s of processor time"):
        replace(source, "calm")
    assert text_of(tmp_path / "runaway") == "calm"
