"""The host's process table, with a real Nomad's executors and tasks. tests/scenarios has containers."""

import os
import signal
from pathlib import Path

from reconciler.host.process_table import read_process_table
from reconciler.model.processes import pid_of
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually


def pids(allocation):
    return set(map(pid_of, read_process_table().value.tasks.get(allocation, {}).get("server", ())))


def test_a_task_shows_and_the_executor_that_outlives_it_is_only_a_trace(new_sandbox):
    box = new_sandbox()
    [allocation] = (stub["ID"] for stub in box.run_job(web_job()))
    [task] = eventually(lambda: pids(allocation), "the task to show")
    assert f"NOMAD_ALLOC_ID={allocation}" in Path(f"/proc/{task}/environ").read_text()

    box.host.nomad.kill()
    os.kill(task, signal.SIGKILL)
    eventually(lambda: not pids(allocation), "the task to go")
    assert allocation in read_process_table().value.traces


def test_a_table_that_cannot_be_listed_is_unknown_and_not_empty(monkeypatch, tmp_path):
    monkeypatch.setattr("reconciler.host.process_table.PROC", str(tmp_path / "absent"))
    assert "cannot be listed" in read_process_table().cause
