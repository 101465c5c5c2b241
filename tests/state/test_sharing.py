"""Daemons, dry runs and commands that share one state folder."""

import re
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest

from reconciler.model.finding import Finding, Outcome, Reason, Verdict
from reconciler.model.memory import Memory
from reconciler.model.mode import FleetCount, Mode
from reconciler.plan.result import Plan
from reconciler.state.database import Database
from reconciler.state.documents import Document
from reconciler.sweep.memory import MemoryStore
from tests.support.cluster_scope import CLUSTER, HEARTBEAT, QUICK, config, fleet_env, more_passes, wait_dead
from tests.support.sandbox.jobs import web_job
from tests.support.wait import eventually

NAME, QUIET, PRUNE = "memory", "service/host1/NO_TASK_RUNS@a", "node/host2/DOWN_IN_NOMAD+NO_CLIENT_ANSWERS@17"


@pytest.fixture(scope="module")
def box(new_module_sandbox):
    """host2 and host3 have died, each with an allocation."""
    box = new_module_sandbox(hosts=3, heartbeat=HEARTBEAT)
    jobs = [web_job(host=host.name) for host in box.hosts[1:]]
    for job in jobs:
        box.run_job(job)
    for host in box.hosts[1:]:
        host.power_cut()
    wait_dead(box, *box.hosts[1:])
    for job in jobs:
        box.nomad.wait_for(job, "lost")
    return box


def only(cli, node):
    return config(cli, f'{QUICK}[include]\nnodes = ["{node}"]')


def stored(cli):
    with closing(sqlite3.connect(cli.state_dir / "state.db")) as connection:
        [(name,)] = connection.execute("SELECT name FROM documents WHERE name LIKE 'memory/%'")
    return Document(Database(cli.state_dir), name, Memory).load()


def test_a_daemons_grace_periods_end_beside_a_dry_run_with_another_include(box, new_cli):
    cli = new_cli(box, env=fleet_env(box))
    dry_run = cli.daemon(*CLUSTER, "--dry-run", "--interval", "200ms", *only(cli, "host1"))
    daemon = cli.daemon(*CLUSTER, "--grace", "3s", "--interval", "1s", *only(cli, "host2"))
    eventually(lambda: not box.consul.catalog("host2"), "the entries to go", timeout=30)
    assert dry_run.running and box.consul.catalog("host3")
    daemon.stop()  # Frees the lock.


@pytest.mark.full
def test_a_wait_to_prune_goes_on_through_other_commands_and_a_restart(box, new_cli):
    cli = new_cli(box, env=fleet_env(box, "consul-prune-nodes"))
    flags = (*CLUSTER, "--grace", "1h", "--prune-nodes", "72h")
    daemon = cli.daemon(*flags, "--interval", "500ms")
    before = eventually(lambda: (memory := stored(cli)).timers and memory, "the waits to begin")
    [wait] = (key for key in before.timers if key.startswith("node/host3/"))

    blind = {"NOMAD_TOKEN": box.nomad.create_token('agent { policy = "read" } node { policy = "read" }').secret}
    cli("sync", *CLUSTER)
    cli("sync", *CLUSTER, *only(cli, "host1"))
    cli("sync", *flags, env=blind)
    more_passes(daemon)
    assert (stored(cli).timers, stored(cli).links) == (before.timers, before.links)
    shown = cli("plan", *CLUSTER, "--grace", "1h").stdout
    assert re.search(r"59m\w* of grace left", " ".join(shown.split())), shown

    daemon.stop()
    cli("sync", *CLUSTER)
    more_passes(cli.daemon(*flags, "--interval", "500ms"))
    assert stored(cli).timers[wait] == before.timers[wait]


class Process:
    """A pass with no agents: it is told which conditions hold, and times them as the planner does."""

    def __init__(self, folder, coverage="all", *, daemon=False, **mode):
        self.store, self.mode = MemoryStore(Database(folder), coverage, daemon=daemon), Mode(**mode)

    def sees(self, *conditions, complete=True, findings=(), meanwhile=lambda: None, **evidence):
        """Returns when each began."""
        memory, now = self.store.load(NAME, self.mode), time.monotonic()
        timers = {key: memory.timers.get(key, now) for key in conditions}
        meanwhile()
        planned = Plan(findings, replace(memory, timers=timers, **evidence), "", {}, FleetCount())
        self.store.save(planned, now, self.mode, complete=complete)
        return timers

    def stop(self):
        self.store.close()

    @property
    def memory(self):
        return self.store.load(NAME, self.mode)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*coverage, **kind):
        started.append(Process(tmp_path, *coverage, **kind))
        return started[-1]

    yield start
    for process in started:
        process.stop()


OTHERS = {
    "sync": {},
    "sync --force": {"force": True},
    "sync --dry-run": {"dry_run": True},
    "a dry run": {"daemon": True, "dry_run": True},
    "a standby": {"daemon": True, "standby": True},
    "a second daemon": {"daemon": True},
}


@pytest.mark.parametrize("coverage", ["all", "some"])
@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
def test_nothing_resets_a_running_daemons_timers_or_drops_its_evidence(start, other, coverage):
    daemon, evidence = start(daemon=True), {"links": {"host2": frozenset("a")}, "recorded": frozenset("a")}
    began = daemon.sees(QUIET, PRUNE, **evidence)
    start(coverage, **other).sees(links={}, recorded=frozenset())
    assert daemon.sees(QUIET, PRUNE) == began
    assert {name: getattr(daemon.memory, name) for name in evidence} == evidence


@pytest.mark.parametrize("other", [name for name in OTHERS if name != "a second daemon"])
def test_a_daemon_never_takes_over_another_processs_timer(start, other):
    early = start(**OTHERS[other]).sees(QUIET)
    assert start(daemon=True).sees(QUIET)[QUIET] > early[QUIET]


def test_timers_span_runs_of_sync_beside_a_daemon_and_a_sync_that_cover_other_entries(start):
    daemon = start("some", daemon=True)
    daemon.sees()
    began = start().sees(QUIET)
    daemon.sees(PRUNE)
    start("others").sees()
    assert start().sees(QUIET) == began


@pytest.mark.parametrize("witness", [{"daemon": True}, {}], ids=["a daemon", "another sync"])
def test_a_break_that_another_process_saw_ends_the_timer_of_sync(start, witness):
    other = start("some", **witness)
    other.sees(QUIET)
    began = start().sees(QUIET)
    other.sees()
    assert start().sees(QUIET)[QUIET] > began[QUIET]


def test_sync_uses_a_daemons_timer_only_while_that_runs(start):
    began = (daemon := start(daemon=True)).sees(QUIET)
    assert start("some").sees(QUIET) == began
    daemon.stop()
    assert start("others").sees(QUIET)[QUIET] > began[QUIET]


@pytest.mark.parametrize(
    ("coverage", "complete", "goes_on"), [("all", True, False), ("all", False, True), ("some", True, True)]
)
def test_a_stopped_daemons_timer_ends_only_by_a_pass_that_saw_all_that_it_would(start, coverage, complete, goes_on):
    began = (daemon := start(daemon=True)).sees(QUIET)
    daemon.stop()
    start(coverage).sees(complete=complete)
    assert (start(daemon=True).sees(QUIET) == began) is goes_on


def test_a_daemon_whose_settings_change_keeps_its_timers(start):
    began = (daemon := start(daemon=True)).sees(PRUNE)
    daemon.stop()
    assert start("some", daemon=True).sees(PRUNE) == began


@pytest.mark.parametrize("other", [{"daemon": True}, {"daemon": True, "dry_run": True}, {}])
def test_plan_shows_the_grace_that_is_left(start, other):
    began = start(**other).sees(QUIET)
    assert start(read_only=True).sees(QUIET) == began


@pytest.mark.parametrize("daemon", [True, False])
def test_a_wait_to_prune_from_a_file_with_one_set_of_timers_goes_on(start, tmp_path, daemon):
    Document(Database(tmp_path), NAME, Memory).save(Memory(boot=start().memory.boot, timers={PRUNE: 1.5}))
    start("no pruning").sees()
    assert start(daemon=daemon).sees(PRUNE) == {PRUNE: 1.5}


def test_sync_with_force_resets_the_breaker_even_during_a_daemons_pass(start):
    (daemon := start(daemon=True)).sees(highest_index=90, cleaned={"host2": 1.0})
    daemon.sees(meanwhile=lambda: start(force=True).sees(highest_index=40, cleaned={}))
    assert (daemon.memory.highest_index, daemon.memory.cleaned) == (40, {})


def test_what_sync_removes_counts_for_a_daemons_brakes(start):
    (daemon := start(daemon=True)).sees()
    removed = Finding("host2", "_nomad-task-a", "web", "a", Verdict.REMOVE, Reason.HOST_DEAD, "").ended(Outcome.REMOVED)
    start().sees(findings=(removed,))
    assert (list(daemon.memory.removals), list(daemon.memory.cleaned)) == ([removed.key], ["host2"])


def test_a_write_never_undoes_one_that_came_since_its_read(tmp_path):
    mine, theirs = (Document(Database(tmp_path), NAME, list[str]) for _ in range(2))
    theirs.save([])

    def add(names):
        if not names:
            theirs.save(["theirs"])
        return [*names, "mine"]

    assert mine.update(add) and theirs.load() == ["theirs", "mine"]
