"""Plays a story to the real daemon on a virtual clock, and checks its promises.

A story is its scope, and then steps as `NAME TARGET WAIT`. The next step comes after WAIT seconds, or for `Nr` right
after the Nth request from then on, which puts it in the middle of a pass or an audit. The step `audit` waits for the
next audit and compares the verdicts; every story ends with it.
"""

import asyncio
import random
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import async_solipsism

from reconciler.clients.agents import connect
from reconciler.clients.watches import Watches
from reconciler.config.settings import Settings
from reconciler.daemon import passes
from reconciler.daemon.context import DaemonContext
from reconciler.daemon.status import DaemonStatus
from reconciler.daemon.web.metrics import Metrics
from reconciler.host.waiting import happens
from reconciler.model.entry import owner_of
from reconciler.model.finding import Outcome, Reason
from reconciler.model.mode import Mode
from reconciler.state.database import Database
from reconciler.sweep.sweep import Sweep
from tests.daemon.follow.stand_in import PASS_LOG, Request, StandIn
from tests.daemon.follow.world import DELAYING, World, ended, entry_id

INTERVAL, GRACE = 5, 8
HOSTS = {"node": 1, "cluster": 5}
AUDIT = {"node": 11 * INTERVAL, "cluster": INTERVAL + 1}  # The longest time until an audit has begun and ended.
MARK = {"node": 0, "cluster": 2 + GRACE}  # From a mark to the removal.


def play(story):
    """Returns the Run. Raises AssertionError if a promise is broken."""
    scope, *steps = story.split(", ")
    ticks = count()
    random.seed(0)
    with (
        TemporaryDirectory() as folder,
        closing(async_solipsism.EventLoop()) as loop,
        # As on a real clock, no two readings are equal: a wait for the last rounding error would never end.
        patch("time.monotonic", lambda: 1000 + loop.time() + next(ticks) * 1e-7),
    ):
        run = Run(scope, Path(folder))
        loop.run_until_complete(run.play(steps))
    assert not run.broken, f"{run.broken[0]}\nin the story: {story}"
    return run


def shortest(story):
    """Shortens a failing story by dropping each step that the failure does not need."""
    steps = story.split(", ")
    for at in reversed(range(1, len(steps))):
        try:
            play(", ".join(steps[:at] + steps[at + 1 :]))
        except AssertionError:
            del steps[at]
    return ", ".join(steps)


class Run:
    def __init__(self, scope, folder):
        brakes = {"breaker_nodes": 1, "breaker_percent": 35}
        self._settings = Settings(scope=scope, interval=f"{INTERVAL}s", grace=f"{GRACE}s", cluster=brakes)
        self._scope, self._folder, self.status = scope, folder, DaemonStatus()
        self.world = World(HOSTS[scope])
        self._stand_in = StandIn(self.world, random.Random(0))
        self._stand_in.deleting = self._deleting
        self._passes, self._delayed = [], False
        self.broken, self.reasons = [], set()

    async def play(self, steps):
        sweep = Sweep.run
        with self._stand_in.installed(), patch.object(Sweep, "run", lambda *a: self._checked_pass(sweep, *a)):
            async with connect(self._settings) as agents, asyncio.TaskGroup() as tasks:
                watches, status = Watches(tasks), self.status
                database = Database(self._folder)
                context = DaemonContext(self._settings, agents, database, watches, status, Metrics(status), None)
                daemon = tasks.create_task(passes.serve(context))
                await asyncio.sleep(1)
                for step in [*steps, "audit 0 0"]:
                    name, target, wait = step.split()
                    await (self._audit() if name == "audit" else self._step(name, int(target), wait))
                watches.close()
                daemon.cancel()

    async def _step(self, name, target, wait):
        world = self.world
        self._delayed |= name in DELAYING
        before = dict(world.nomad.allocations)
        getattr(world, name)(target)
        world.announce()
        for key, allocation in world.nomad.allocations.items():
            ours = self._scope == "cluster" or world.host_of(allocation) is world.hosts[0]
            if ours and ended(allocation) and before.get(key) != allocation and (entry := self._entry(allocation)):
                asyncio.get_running_loop().call_later(1, self._must_be_gone, allocation, entry)
        if not wait.endswith("r"):
            await asyncio.sleep(float(wait))
            return
        served, enough = count(1), asyncio.Event()
        self._stand_in.served = lambda: next(served) == int(wait[:-1]) and enough.set()
        await happens(enough, INTERVAL)

    def _entry(self, allocation):
        return self.world.consul.catalog.get(self.world.host_of(allocation).name, {}).get(entry_id(allocation))

    def _must_be_gone(self, allocation, entry):
        unchanged = self.world.nomad.allocations.get(allocation["ID"]) is allocation
        if unchanged and self._entry(allocation) is entry and not self._delayed:
            self.broken.append(f"{entry['ID']} is still there a second after its allocation finished")

    async def _audit(self):
        """The event stream stays as it is. What the audit finds may wait for the grace period, and is then removed."""
        self.world.reconnect(0)
        await asyncio.sleep(AUDIT[self._scope] + GRACE + MARK[self._scope] + INTERVAL + 1)
        async with connect(self._settings) as agents:
            full = await Sweep(self._settings, agents, Database(self._folder)).run(Mode(read_only=True), None)
        ours, theirs = _verdicts(self.status.latest.report), _verdicts(full)
        if ours != theirs:
            self.broken.append(f"only the daemon says {ours - theirs}, and only a full pass says {theirs - ours}")

        self._passes, requests = [], self._stand_in.requests
        await asyncio.sleep(INTERVAL)
        nodes, requests = len(self.world.hosts), self._stand_in.requests - requests
        whole, most_whole = self._passes.count(None), 2 if self._scope == "node" else 0
        if len(self._passes) > nodes + 3 or whole > most_whole or requests > 100 + 25 * len(self.world.placed):
            self.broken.append(f"idle, it made {len(self._passes)} passes ({whole} whole) and {requests} requests")

    async def _checked_pass(self, run, sweep, mode, progress):
        if mode.read_only:
            return await run(sweep, mode, progress)
        self._passes.append(mode.focus)
        # One that starts to run again during a pass may lose its entry: no read can exclude that.
        self._live = set(filter(self.world.is_live, map(entry_id, self.world.nomad.allocations.values())))
        token = PASS_LOG.set(log := [])
        try:
            report = await run(sweep, mode, progress)
        except Exception as error:  # The daemon would only log it.
            self.broken.append(f"a pass crashed with {error!r}")
            raise
        finally:
            PASS_LOG.reset(token)
        reasons = {(finding.node, finding.id): finding.reason for finding in report.findings}
        for at, request in enumerate(log):
            if request.method == "DELETE":
                self.reasons.add(reason := reasons[request.body])
                if unread := _not_read_afresh(*request.body, reason, log[:at]):
                    self.broken.append(f"{request.body} was removed as {reason} with no fresh read of {unread}")
        return report

    def _deleting(self, node, key):
        PASS_LOG.get().append(Request("DELETE", "", {}, (node, key), None))
        if key in self._live and self.world.is_live(key):
            self.broken.append(f"{key} was removed while its allocation ran and was wanted")


def _verdicts(report):
    left = (finding for finding in report.findings if finding.outcome is not Outcome.REMOVED)
    verdicts = {(finding.node, finding.id, str(finding.verdict), str(finding.reason)) for finding in left}
    return verdicts | {("breaker", report.breaker), ("complete", report.complete)}


def _not_read_afresh(node, key, reason, log):
    """Names what the removal needs and the pass has not read from a leader, after the entry."""
    reads = [request for request in log if request.method == "GET" and "stale" not in request.query]
    lists = {f"/v1/catalog/node-services/{node}", "/v1/agent/services", f"/v1/agent/service/{key}"}
    with suppress(StopIteration):
        at = next(at for at, r in enumerate(reads) if r.path in lists and f'"{key}"'.encode() in r.answer.body)
        later, needed = reads[at + 1 :], {owner_of(key)[1]}
        if reason is not Reason.ALLOCATION_FINISHED:
            if not any(r.path == "/v1/nodes" or r.path.rpartition("/")[0] == "/v1/node" for r in later):
                return "Nomad's nodes"
            needed |= {owner_of(word)[1] for word in reads[at].answer.body.decode().split('"')}
        listed = b"".join(r.answer.body for r in later if r.path.endswith("/allocations"))
        by_id = {r.path.removeprefix("/v1/allocation/") for r in later}
        return sorted(wanted for wanted in needed - by_id if wanted and wanted.encode() not in listed)
    return "the entry"
