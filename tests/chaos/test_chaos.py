import json
import shutil
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest

from tests.chaos.faults import FAULTS
from tests.chaos.schedule import deck_of, waves
from tests.support.cli import ROOT
from tests.support.needs import needs_containers

# What the usual clean-up script does.
TAKES_LOST_FOR_FINISHED = """
_state_of = state_of
def state_of(*args):
    return AllocationState.FINISHED if _state_of(*args) is AllocationState.LOST else _state_of(*args)
"""
ONLY_CLAIMS_TO_REMOVE = """
async def _nothing(*args):
    return {}
EntryRemover.delete = EntryRemover.still_there = _nothing
"""
TAKES_EVERY_RECORD_FOR_STALE = """
NomadRecord.observed = lambda _: {F.FINISHED: True}
"""


def chaos(folder, *args):
    needs_containers()
    command = [sys.executable, "-m", "tests.chaos", "--logs", folder / "logs", *args]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    return done.returncode, json.loads(done.stdout)


def mutant(parent, module, addition):
    # Not `parent` itself, which pytest closes to the daemons' user.
    folder = parent / "source"
    shutil.copytree(ROOT / "reconciler", folder / "reconciler")
    with (folder / "reconciler" / module).open("a") as source:
        source.write(addition)
    return folder


def test_a_seed_decides_the_whole_schedule_and_every_fault_comes_up():
    first, again, other = (list(islice(waves(seed), len(FAULTS))) for seed in (1, 1, 2))
    assert first == again != other
    assert {step.kind for wave in first for step in wave.faults} == FAULTS.keys()


def test_a_fault_can_be_left_out_or_dealt_often():
    deck = deck_of(without=("power_cut",), often=("client_crash",))
    dealt = Counter(step.kind for wave in islice(waves(1, deck), 200) for step in wave.faults)

    assert dealt.keys() == FAULTS.keys() - {"power_cut"}
    assert 0.15 < dealt["client_crash"] / dealt.total() < 0.25


def test_a_short_run_removes_no_live_entry_and_leaves_no_stale_one(tmp_path):
    # Eight kinds of fault, with a power cut, a purge, a failover, a partition and lost events among them.
    code, result = chaos(tmp_path, "--seed", "19377", "--waves", "3", "--without", "client_crash")

    assert [result[key] for key in ("wrong_removals", "stale", "missing", "errors")] == [[], [], [], []]
    assert code == 0
    assert sum(result["faults"].values()) == 8
    assert result["removed"] > result["records_removed"] + result["nodes_pruned"]
    assert (result["hosts_destroyed"], result["nodes_pruned"]) == (1, 1) and result["records_removed"] > 0


@pytest.mark.full
def test_the_judge_catches_a_product_that_removes_lost_allocations_which_still_serve(tmp_path):
    source = mutant(tmp_path, "model/allocation.py", TAKES_LOST_FOR_FINISHED)

    code, result = chaos(tmp_path, "--source", source, "--seed", "3", "--waves", "1", "--only", "client_cut_off")

    assert code == 1
    assert any("serves; Nomad says stop/lost" in line for line in result["wrong_removals"])


@pytest.mark.full
def test_the_judge_catches_a_product_that_removes_live_records_from_nomads_registry(tmp_path):
    source = mutant(tmp_path, "plan/kinds/nomad_records.py", TAKES_EVERY_RECORD_FOR_STALE)

    code, result = chaos(tmp_path, "--source", source, "--seed", "3", "--waves", "1", "--only", "streams_delayed")

    assert code == 1
    assert any("from Nomad's registry" in line and "run/running" in line for line in result["wrong_removals"])


@pytest.mark.full
def test_the_judge_catches_a_product_that_only_claims_to_remove(tmp_path):
    source = mutant(tmp_path, "sweep/apply/entries.py", ONLY_CLAIMS_TO_REMOVE)

    # This wave drains a host while its Nomad has no Consul token, so Nomad is certain to leave entries behind.
    only = ["--only", "nomad_token_revocation", "--patience", "20"]
    code, result = chaos(tmp_path, "--source", source, "--seed", "1168", "--waves", "1", *only)

    assert code == 1
    assert result["removals_by_reason"] and result["removed"] == result["records_removed"]
    assert any("remove allocation_finished" in line for line in result["stale"])
