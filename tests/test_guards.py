"""Shows that the safety tests can fail: each guard is taken out of a copy of the code, and a test must notice."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import ROOT

PLANNER, RESTORES = "tests/core/test_verdicts.py", "tests/core/test_restores.py"
ROWS, SERVING, BRAKES = "core/verdicts/allocations.py", "core/serving.py", "core/brakes.py"
EVIDENCE = "core/verdicts/evidence.py"
REMOVAL, READS, STAY = (f"tests/sweep/test_{name}.py" for name in ("removal", "failed_reads", "must_stay"))

# The guard's name: its file, its text, what replaces it, and the tests that must then fail.
GUARDS = {
    "1: only while the host stops": ("core/planner.py", "local and evidence.policy.host_stopping:", "local:", PLANNER),
    "1: only our entries": ("core/planner.py", "if entry.owner is Owner.OTHER:", "if False:", PLANNER),
    "2: every task is dead": ("core/allocation.py", 'task.state == "dead"', "True", PLANNER),
    "2: the allocation has ended": ("core/allocation.py", "if allocation.ended and all(", "if all(", PLANNER),
    "3: it was recorded": (SERVING, " and allocation in memory.recorded", "", PLANNER),
    "3: in an earlier boot": (SERVING, 'not in {"", memory.boot}', '!= ""', PLANNER),
    "3: the client has not been up": ("core/remembering.py", "(serving.any_client_up or", "(False or", PLANNER),
    "3: not even briefly": (SERVING, "if self.registered_again:", "if False:", RESTORES),
    "3: the client refuses": (SERVING, "return refused and ", "return ", PLANNER),
    "3: no other client is up": (SERVING, "refused and self.at(self._any_clients) == Found(False)", "refused", PLANNER),
    "3: it does not serve": (ROWS, "and serving.serves(allocation_id) == Found(False)", "", PLANNER),
    "4: an error holds": (
        ROWS,
        "    if isinstance(read, Unknown):\n        reason",
        "    if False:\n        reason",
        PLANNER,
    ),
    "5: the agent lacks it": (ROWS, "        if evidence.node.agent_lacks(entry.id):", "        if True:", PLANNER),
    "5: every name is resolved": (ROWS, " and not desired.unresolved", "", PLANNER),
    "5: it is undeclared": (ROWS, "entry.id in r.names for", "False for", PLANNER),
    "5a: it was told to stop": (SERVING, ' and read.value.desired_status != "run"', "", RESTORES),
    "5a: Nomad has withdrawn it": (SERVING, " and self._node.agent_lacks(entry.id)", "", RESTORES),
    "5a: it had a socket": (ROWS, "allocation.id in evidence.observation.memory.had_sockets", "True", RESTORES),
    "5a: it is quiet": (ROWS, "evidence.serving.serves(allocation.id) == Found(False)", "True", RESTORES),
    "5a: and has been": (ROWS, 'evidence.timers.left(f"quiet/{allocation.id}")', "0", RESTORES),
    "6: live is kept": (ROWS, "Found) and standing is Standing.LIVE", "Found) and False", PLANNER),
    "7: the node is linked": (ROWS, "if not lost and not evidence.linked", "if False", PLANNER),
    "7: not by coincidence": ("core/links.py", "addresses &= advertised", "pass", PLANNER),
    "8: every list was read": (ROWS, "if not node.whole:", "if False:", PLANNER),
    "8: Nomad's nodes were read": (ROWS, "(nomad.index, nomad.nodes)", "()", PLANNER),
    "8: only a 404 is absence": ("core/observation.py", "get(entry_id), Absent)", "get(entry_id), object)", PLANNER),
    "9: it serves": (ROWS, "if serves.value:", "if False:", PLANNER),
    "9: on a port that was given away": (SERVING, "memory.survivors | vanished", "memory.survivors", RESTORES),
    "9: by a socket": (SERVING, "address.port in self._ports or dial", "dial", PLANNER),
    "9: by a NAT rule": (SERVING, " or dial is Dial.ACCEPTED", "", PLANNER),
    "9: the ports are visible": (SERVING, "return self._host.ports\n", "return Found(False)\n", PLANNER),
    "9: the dial was refused": (SERVING, "return doubt or ", "return ", PLANNER),
    "10: a client is ready": (EVIDENCE, "bool(self.ready_clients) and ", "", PLANNER),
    "10: on another node": (EVIDENCE, "read.value.node_id in self.ready_clients", "False", PLANNER),
    "10: the client is up": (ROWS, " and evidence.serving.client_address", "", PLANNER),
    "10: the client does not run it": (ROWS, "if runs.value:", "if False:", PLANNER),
    "10: it did not vanish": (ROWS, " and not vanished", "", PLANNER),
    "10: not under a watching daemon": (ROWS, "(vanished or allocation_id", "(allocation_id", RESTORES),
    "10: even with no entry": ("core/remembering.py", "newest | unaccounted", "newest", RESTORES),
    "10: it did not serve meanwhile": (ROWS, " or allocation_id in memory.survivors", "", RESTORES),
    "10: it was not lost on a live host": (ROWS, "if survived and", "if False and", RESTORES),
    "10: no check passes": (ROWS, "not _may_serve(allocation_id, evidence)", "True", PLANNER),
    "10: after the grace period": (ROWS, "if not left:", "if True:", PLANNER),
    "11: a socket was seen": (ROWS, "allocation_id in memory.had_sockets", "True", PLANNER),
    "11: after the grace period": (ROWS, 'evidence.timers.left(f"quiet/{allocation_id}")', "0", PLANNER),
    "12: the host is dead": (EVIDENCE, " or self.node.dead_since is None", "", PLANNER),
    "12: after the grace period": (ROWS, "if evidence.dead_in == 0:", "if evidence.dead_in is not None:", PLANNER),
    "exclude": ("core/planner.py", "if not evidence.policy.covers(entry", "if False and (entry", PLANNER),
    "pause": (BRAKES, "if isinstance(pause, Found):", "if False:", PLANNER),
    "an unreadable pause": (BRAKES, "if isinstance(pause, Unknown) and", "if False and", PLANNER),
    "breaker": (BRAKES, "if breaker and", "if False and", PLANNER),
    "returned": (BRAKES, "if tries >= TRIES", "if False", PLANNER),
    "Nomad's own 404": ("clients/nomad.py", 'answer.text == "alloc not found" and ', "", f"{READS} -k nomads_own"),
    "its index": ("clients/nomad.py", ' and "X-Nomad-Index" in answer.headers', "", f"{READS} -k nomads_own"),
    "the client's own 404": ("clients/nomad.py", "w in answer.text.lower() for", "True for", f"{STAY} -k clients_own"),
    "no redirects": ("clients/transport.py", "allow_redirects=False", "allow_redirects=True", f"{READS} -k redirect"),
    "a blind token": ("sweep/sight.py", "not all(allowed.value)", "False", f"{READS} -k consul_token"),
    "verify": ("sweep/removal.py", " or entry.id in ids", "", f"{REMOVAL} -k agents_200"),
    "compare-and-set": ("clients/consul.py", '"Verb": "delete-cas"', '"Verb": "delete"', f"{REMOVAL} -k changed_since"),
    "real sockets": ("host/ports.py", "if state != _LISTEN and", "if False and", "tests/sweep/test_ports.py"),
    "UDP behind NAT": (ROWS, "allocation_id in memory.had_sockets", "True", f"{STAY} -k cut_off"),
    "a restored server": (ROWS, "if runs.value:", "if False:", f"{STAY} -k restored"),
    "a client that disowns": (ROWS, "(vanished or allocation_id", "(allocation_id", f"{STAY} -k disowns"),
    "a lost task": (ROWS, "if survived and", "if False and", "tests/fleet/test_restore.py -k collected"),
    "another cluster": (ROWS, "if not lost and not evidence.linked", "if False", f"{STAY} -k another_nomad"),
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
