"""Shows that the safety tests can fail: each guard is taken out of a copy of the code, and a test must notice.

These are the guards outside the planner. Its proofs are data, and tests/plan/test_weakened_proofs.py weakens them.
"""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import ROOT

REMOVAL, READS, STAY = (f"tests/sweep/test_{name}.py" for name in ("removal", "failed_reads", "must_stay"))
EVENTS = "tests/daemon/follow/test_any_events.py"

# The guard's name: its file, its text, what replaces it, and the tests that must then fail.
GUARDS = {
    "Nomad's own 404": ("clients/nomad.py", 'answer.text == "alloc not found" and ', "", f"{READS} -k nomads_own"),
    "its index": ("clients/nomad.py", ' and "X-Nomad-Index" in answer.headers', "", f"{READS} -k nomads_own"),
    "the client's own 404": (
        "clients/nomad_client.py",
        '"Unknown allocation" in answer.text',
        "True",
        f"{STAY} -k clients_own",
    ),
    "no redirects": (
        "clients/http/transport.py",
        "allow_redirects=False",
        "allow_redirects=True",
        f"{READS} -k redirect",
    ),
    "a blind token": ("sweep/observe/shared_reads.py", " and all(allowed.value)", "", f"{READS} -k consul_token"),
    "verify": ("sweep/apply/entries.py", "elif entry.id in ids:", "elif False:", f"{REMOVAL} -k agents_200"),
    "compare-and-set": (
        "clients/consul_transactions.py",
        '"Verb": "delete-cas"',
        '"Verb": "delete"',
        f"{REMOVAL} -k changed_since",
    ),
    "a client that has started": (
        "sweep/apply/entries.py",
        "if new & of_client if of_client else new:",
        "if False:",
        "tests/scenarios/test_deaths.py -k has_started",
    ),
    "real sockets": ("host/sockets.py", "socket.state == _LISTEN,", "True,", "tests/host/test_ports.py"),
    "fresh reads": ("sweep/sweep.py", "while mode.focus and (", "while False and (", f"{EVENTS} -k afresh"),
    "the node's other allocations": (
        "plan/cached_reads.py",
        "cached = focus.cached(doubted)",
        "cached = {}",
        f"{EVENTS} -k afresh",
    ),
    "the audit of allocations": (
        "daemon/follow/audit.py",
        "self._fleet.compare_allocations(",
        "dict(",
        f"{EVENTS} -k event_was_lost",
    ),
    "a node's audit": ("daemon/follow/node.py", "if audit or ", "if ", f"{EVENTS} -k event_was_lost"),
    "the whole fleet's count": (
        "plan/brakes.py",
        "others.stale.union(",
        "frozenset(",
        f"{EVENTS} -k other_passes",
    ),
}
each_guard = pytest.mark.parametrize(("file", "guard", "without", "tests"), GUARDS.values(), ids=GUARDS)


def test_every_guard_is_still_where_this_table_says():
    counts = {name: (ROOT / "reconciler" / row[0]).read_text().count(row[1]) for name, row in GUARDS.items()}
    assert {name: count for name, count in counts.items() if count != 1} == {}


@pytest.mark.full
@each_guard
def test_a_test_fails_without_the_guard(file, guard, without, tests, tmp_path):
    for part in ("reconciler", "tests", "deploy"):
        shutil.copytree(ROOT / part, tmp_path / part)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    source = tmp_path / "reconciler" / file
    source.write_text(source.read_text().replace(guard, without))
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    plugins = ["--disable-plugin-autoload", "-p", "pytest_timeout"]  # The others take longer to load than these tests.
    argv = [sys.executable, "-m", "pytest", *plugins, "-xq", "--tb=short", "-m", "not full", *tests.split()]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stdout + done.stderr
    assert " 1 failed" in f" {done.stdout.splitlines()[-1]}", done.stdout
