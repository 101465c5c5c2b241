"""The daemon follows sources and data, and tells the task. Real Consul; the task is a command that keeps a log."""

import base64
import os
import signal
import stat
import time

import pytest

from tests.jobs.templates.declaring import becomes, has_rendered, hup, replace, reports, template, text_of
from tests.support.proxy import Proxy
from tests.support.wait import consistently, eventually


def test_the_source_is_followed_however_it_is_replaced(task, start, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    source.write_text("\ufefffirst\r\n")
    task.declare(template(out, source=source))
    start()
    eventually(lambda: out.read_bytes() == b"first\r\n")

    replace(source, "renamed")
    becomes(out, "renamed")

    for version in ("one", "two"):  # As Kubernetes and Nix do: only a link on the way to the file changes.
        (tmp_path / version).mkdir()
        (tmp_path / version / "file").write_text(version)
    (tmp_path / "current").symlink_to("one")
    source.unlink()
    source.symlink_to("current/file")
    becomes(out, "one")
    (tmp_path / "next").symlink_to("two")
    (tmp_path / "next").replace(tmp_path / "current")
    becomes(out, "two")


def test_a_source_written_in_steps_is_rendered_only_when_whole(task, start, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    source.write_text("old")
    out.write_text("old")
    task.declare(hup(out, source=source))
    daemon = start()
    has_rendered(daemon)

    with source.open("w") as file:
        file.write("half")
        file.flush()
        consistently(lambda: text_of(out) == "old", "the old file, while the writer has it open", seconds=2.5)
    for _ in range(4):  # And then as a script does, with >>.
        with source.open("a") as file:
            file.write("+")
        consistently(lambda: text_of(out) == "old", "the old file, between two steps", seconds=0.3)
    becomes(out, "half++++")
    assert eventually(lambda: task.told) and task.settled() == ["SIGHUP"]


def test_keys_services_nodes_and_files_are_followed(consul_only, task, start, keys, tmp_path):
    out, included, api, name = tmp_path / "out", tmp_path / "included", consul_only.consul.api, keys.prefix
    included.write_text("a")
    parts = [
        keys.read("k", "keyExists"),
        f'{{{{ range tree "{name}/t" }}}}{{{{ .Value }}}}{{{{ end }}}}',
        f'{{{{ range service "{name}" }}}}{{{{ .Port }}}}{{{{ end }}}}',
        f'{{{{ range nodes }}}}{{{{ if eq .Node "{name}" }}}}{{{{ .Address }}}}{{{{ end }}}}{{{{ end }}}}',
        f'{{{{ file "{included}" }}}}',
    ]
    task.declare(template(out, data="|".join(parts)))
    start()
    becomes(out, "false||||a")

    def register(port, **more):
        service = {"ID": "s", "Service": name, "Port": port}
        api.put("/v1/catalog/register", {"Node": name, "Address": "192.0.2.1", "Service": service, **more})

    # Each well within the 30 s after which everything is read anyway.
    for change, text in [
        (lambda: keys.put("k", ""), "true||||a"),
        (lambda: keys.put("t/deep/er", "v"), "true|v|||a"),
        (lambda: keys.delete("k"), "false|v|||a"),
        (lambda: register(1), "false|v|1|192.0.2.1|a"),
        (lambda: register(2), "false|v|2|192.0.2.1|a"),
        (lambda: register(2, Check={"Name": "c", "ServiceID": "s", "Status": "warning"}), "false|v||192.0.2.1|a"),
        (lambda: register(2, Check={"Name": "c", "ServiceID": "s", "Status": "passing"}), "false|v|2|192.0.2.1|a"),
        (lambda: api.put("/v1/catalog/deregister", {"Node": name}), "false|v|||a"),
        (lambda: included.write_text("b"), "false|v|||b"),
    ]:
        change()
        eventually(lambda text=text: text_of(out) == text, text, timeout=20)


def test_changes_that_come_together_cause_one_signal_and_equal_text_none(task, start, keys, tmp_path):
    outs = [tmp_path / f"out{n}" for n in range(5)]
    for n, out in enumerate(outs):
        keys.put(n, "old")
        out.write_text("old")
    task.declare(*(hup(out, data=keys.read(n)) for n, out in enumerate(outs)))
    daemon = start()
    has_rendered(daemon, 5)
    inodes = [out.stat().st_ino for out in outs]
    keys.put(0, "old")
    assert task.settled() == [] and inodes == [out.stat().st_ino for out in outs]

    value = base64.b64encode(b"new").decode()
    keys.api.put("/v1/txn", [{"KV": {"Verb": "set", "Key": f"{keys.prefix}/{n}", "Value": value}} for n in range(5)])
    eventually(lambda: task.told)
    assert [text_of(out) for out in outs] == ["new"] * 5
    assert task.settled() == ["SIGHUP"]


def test_a_signal_that_is_due_survives_its_failure_and_the_daemons_death(task, start, keys, tmp_path):
    out = tmp_path / "out"
    keys.put("k", "one")
    task.deaf.touch()
    task.declare(hup(out, data=keys.read("k")))
    daemon = start()
    reports(daemon, "its task was not told")
    task.deaf.unlink()
    eventually(lambda: task.told == ["SIGHUP"])
    reports(daemon)

    task.deaf.touch()
    keys.put("k", "two")
    becomes(out, "two")
    daemon.send(signal.SIGKILL)
    daemon.kill()
    task.deaf.unlink()
    start()
    eventually(lambda: len(task.told) > 1)
    assert task.settled() == ["SIGHUP"] * 2


@pytest.mark.full
def test_wait_holds_a_busy_file_back_until_its_maximum(task, start, keys, tmp_path):
    patient, eager = tmp_path / "patient", tmp_path / "eager"
    keys.put("k", "0")
    wait = {"min": "3s", "max": "5s"}
    task.declare(template(patient, data=keys.read("k"), wait=wait), template(eager, data=keys.read("k")))
    start()
    becomes(patient, "0")
    started, count = time.monotonic(), 0

    def changes_until_written():
        nonlocal count
        keys.put("k", str(count := count + 1))
        return text_of(patient) != "0"

    eventually(changes_until_written, interval=0.2)
    assert time.monotonic() - started >= 5 and text_of(eager) != "0"


@pytest.mark.full
def test_an_edited_job_file_and_a_deleted_destination_are_noticed(task, start, tmp_path):
    out = tmp_path / "new" / "folder" / "out"
    task.declare(template(out, data="one", perms="0600"))
    daemon = start()
    becomes(out, "one")
    assert stat.S_IMODE(out.stat().st_mode) == 0o600

    task.declare(hup(out, data="one", perms="0640"))
    eventually(lambda: stat.S_IMODE(out.stat().st_mode) == 0o640)
    assert task.settled() == []
    out.unlink()
    becomes(out, "one")

    task.declare()
    eventually(lambda: daemon.metric("templates") == 0)
    assert os.listdir(out.parent) == ["out"]  # noqa: PTH208


def test_a_dry_run_daemon_writes_nothing(task, start, tmp_path):
    task.declare(hup(tmp_path / "out", data="text"), hup(tmp_path / "bad", data="{{ end }}"))
    reports(start("--dry-run"), "/bad")
    assert task.settled() == [] and not (tmp_path / "out").exists()


def test_a_hundred_templates_follow_their_keys_on_at_most_eight_connections(consul_only, task, start, keys, tmp_path):
    count = 100

    def set_all(text):
        value = base64.b64encode(text.encode()).decode()
        names = [f"{keys.prefix}/{n}/{k}" for n in range(count) for k in range(5)]
        for at in range(0, len(names), 64):
            keys.api.put("/v1/txn", [{"KV": {"Verb": "set", "Key": k, "Value": value}} for k in names[at : at + 64]])

    def text(n):
        paths = [f'"{keys.prefix}/{n}/{k}"' for k in range(5)]
        return "".join(f"{{{{ if keyExists {path} }}}}{{{{ key {path} }}}}{{{{ end }}}}" for path in paths)

    task.declare(*(template(tmp_path / f"out{n}", data=text(n)) for n in range(count)))
    set_all("a")
    with Proxy(consul_only.host.consul) as proxy:
        daemon = start(env={"CONSUL_HTTP_ADDR": proxy.url})
        for value in "ab":
            set_all(value)
            for n in range(count):
                becomes(tmp_path / f"out{n}", value * 5)
        assert proxy.peak_connections <= 8
        reports(daemon)
        assert daemon.stop() == 0


@pytest.mark.full
def test_a_check_that_changes_has_only_its_own_service_read_again(consul_only, task, start, keys, tmp_path):
    out, names = tmp_path / "out", [f"{keys.prefix}-{n}" for n in "aBc"]

    def register(**what):
        keys.api.put("/v1/catalog/register", {"Node": keys.prefix, "Address": "192.0.2.1", **what})

    def set_check(service, status):
        register(Check={"Name": f"of-{service}", "ServiceID": service, "Status": status})

    for name in names:
        register(Service={"Service": name})
    task.declare(template(out, data="".join(f'{{{{ len (service "{name}") }}}}' for name in names)))
    with Proxy(consul_only.host.consul) as proxy:
        start(env={"CONSUL_HTTP_ADDR": proxy.url})
        becomes(out, "111")
        for turn in range(12):
            set_check(names[1], ("critical", "passing")[turn % 2])
            eventually(lambda turn=turn: text_of(out) == f"1{turn % 2}1", timeout=20, interval=0.02)
        assert proxy.count(f"/health/service/{names[0]}") < 8 <= proxy.count(f"/health/service/{names[1]}")
        set_check("", "critical")
        eventually(lambda: text_of(out) == "000", "a node's own check to count for all", timeout=20)
    keys.api.put("/v1/catalog/deregister", {"Node": keys.prefix})
