"""One daemon over one fleet. A pass follows every step, with the brakes off, and is judged against the truth."""

from collections import Counter
from dataclasses import fields, replace
from inspect import signature

from reconciler.model.entry import Mark
from reconciler.model.finding import Outcome
from reconciler.model.memory import Memory
from reconciler.model.mode import Mode
from reconciler.model.policy import Policy, Scope
from reconciler.plan.memory import remember_removals
from reconciler.plan.planner import plan
from tests.plan.machine import limits
from tests.plan.machine.fleet import Fleet
from tests.plan.machine.marks import FULL_SYNC, CatalogCopies
from tests.plan.machine.must_remove import MUST_REMOVE
from tests.plan.machine.observe import check_id, id_of, observe
from tests.plan.machine.visibility import Visibility

GRACE = Policy().grace
PRUNE_AFTER = 300
TALLY = Counter()
_BLANK = Memory()
_FIELDS = [field.name for field in fields(Memory)]


class Broken(AssertionError):
    pass


class LiveEntryRemoved(Broken):
    pass


class ForgettingRemoved(Broken):
    pass


class StaleEntryStayed(Broken):
    pass


def play(story):
    """A story is a place and then steps, with commas between. Every failure is reported as one."""
    place, *steps = story.split(", ")
    run = Run(place)
    for step in steps:
        run.step(step)
    run.finish()
    return run


def shortest(story):
    """Shortens a failing story by dropping each step that the failure does not need."""
    steps = story.split(", ")
    for at in reversed(range(1, len(steps))):
        try:
            play(", ".join(steps[:at] + steps[at + 1 :]))
        except Broken:
            del steps[at]
    return ", ".join(steps)


class Run:
    def __init__(self, place):
        """`place` is `node`, `cluster`, or `foreign`: node scope on another cluster's host."""
        self.fleet, self.faults, self.story = Fleet(), set(), [place]
        self.home = {"node": self.fleet.hosts[0], "cluster": None, "foreign": self.fleet.hosts[-1]}[place]
        self.policy = Policy() if self.home else Policy(Scope.CLUSTER, revoke_tokens=True, prune_nodes=PRUNE_AFTER)
        self.mode, self.copies = Mode(force=True), CatalogCopies(self.fleet)
        self.visibility = Visibility(self.fleet, self.home, self.faults, GRACE)
        self.memory, self.awake = _BLANK, True
        self.reasons, self.limits_met = set(), set()
        self.pruned, self.revoked, self.unchecked = set(), set(), set()

    def step(self, text):
        """Such as `kill` or `start docker nat`. `@N` picks a host or task; else it is the daemon's, or the newest."""
        self.story.append(text)
        name, *words = text.split()
        which = int(words.pop()[1:]) if words and words[-1].startswith("@") else None
        action, fleet = getattr(self.fleet, name, None) or getattr(self, name), self.fleet
        match _subject(action):
            case "host":
                action(self.home or fleet.hosts[which or 0], *words)
            case "task" if fleet.tasks:
                action(fleet.tasks[-1 - (which or 0) % len(fleet.tasks)])
            case "seconds":
                action(int(*words))
            case "other":
                action(*words)
        TALLY["steps"] += 1
        self._pass()

    # What matters only to cluster scope's marks.

    def revoke_token(self, host):
        if not self.home:
            self.fleet.revoke(host)

    def flap_client_check(self, host):
        self.copies.flap_client_check(host)

    # What happens to the daemon.

    def fail(self, read):
        self.faults.add(read)

    def mend(self):
        self.faults.clear()

    def sleep(self):
        self.awake = False

    def wake(self):
        self.awake = True

    def lose_state(self):
        self.memory = _BLANK

    def shut_down(self):
        """The hook takes every allocation's entry that it can read, running or not."""
        if self.home and self.home.on:
            seen = observe(self.fleet, self.home, self.faults, self.memory.in_boot(str(self.home.boot)))
            removed = _removals(plan(seen, self.policy, replace(self.mode, host_stopping=True)))
            if {(e.node, e.id) for e in seen.nodes[0].entries if e.allocation} - removed.keys():
                self._fail(StaleEntryStayed, "the shutdown hook left an entry")
            self._apply(removed)
            self.fleet.power_cut(self.home)

    def start_up(self):
        """The hook, which Nomad waits for."""
        if self.home and self.home.on and not self.home.client_ran:
            awake, self.awake, self.mode = self.awake, True, replace(self.mode, before_nomad=True)
            self._pass()
            self.awake, self.mode = awake, replace(self.mode, before_nomad=False)

    def finish(self):
        """Reads work again and time passes. Crashed clients, hidden tables and other hosts' power cuts stay."""
        self.mend()
        self.wake()
        for host in self.fleet.hosts:
            self.fleet.heal(host)
        if self.home:
            self.fleet.power_on(self.home)
        removed = set()  # In cluster scope, an entry that its agent holds is put back.
        for seconds in (0, 70, 1, GRACE, 1, *(() if self.home else (FULL_SYNC, FULL_SYNC, 2 * FULL_SYNC))):
            self.fleet.wait(seconds)
            removed |= self._pass(erasing=seconds == GRACE)
        for key, (_, task, service) in self._entries().items():
            if task and key not in removed and (duty := _first(MUST_REMOVE, self.visibility, task, service)):
                self._fail(StaleEntryStayed, f"task {task.number}'s entry is {duty}")
        TALLY["examples"] += 1

    def _pass(self, erasing=True):
        self.copies.follow()
        if not self.awake or (self.home and not self.home.on):
            return set()
        boot = str(self.home.boot) if self.home else "1"
        seen = observe(self.fleet, self.home, self.faults, self.memory.in_boot(boot), self.copies)
        self.visibility.before_pass()
        planned = plan(seen, self.policy, self.mode)
        removed, entries = _removals(planned), self._entries()
        for key, finding in removed.items():
            self._judge(finding, *entries[key])
        others = _other_removals(planned)
        for kind, name in others:
            if kind == "token":
                self._judge_token(self.fleet.tasks[int(name)], removed)
            else:
                self._judge_node(name) if kind == "node" else self._judge_check(name)
        if erasing:
            self._forget_each_field(seen, boot, removed, others)
        done = [finding.ended(Outcome.REMOVED) for finding in removed.values()]
        self.memory = remember_removals(planned.memory, done, self.mode, seen.now)
        self._apply(removed)
        for marking in planned.markings:
            self._mark(marking, entries)
        TALLY["passes"] += 1
        return set(removed)

    def _mark(self, marking, entries):
        control = marking.control.id if marking.control else ""
        marked = filter(None, (*marking.entries, marking.control))
        marks = {entries[e.node, e.id][1:]: Mark(e.catalog_index, control) for e in marked}
        self.copies.mark(entries[marking.entries[0].node, marking.entries[0].id][0], marks)
        TALLY["marked"] += len(marking.entries)

    def _judge(self, finding, host, task, service):
        if task is None:
            if host.client_up and not limits.host_looks_dead(self.visibility, host):
                self._fail(LiveEntryRemoved, f"a running client's entry went as {finding.reason}")
        elif self.visibility.is_live(task, service):
            limit = _first(limits.LIMITS, self.visibility, task, service)
            if not limit:
                self._fail(LiveEntryRemoved, f"task {task.number} runs, and its entry went as {finding.reason}")
            self.limits_met.add(limit)
            TALLY[f"limit: {limit}"] += 1

    def _judge_check(self, name):
        [key] = [key for key in self.home.catalog if check_id(key) == name]
        if key[0].has_check and key in self.home.agent:
            self._fail(LiveEntryRemoved, f"task {key[0].number}'s check went, and its agent has it")
        self.unchecked.add(key[0].number)

    def _judge_node(self, name):
        fleet, [host] = self.fleet, [host for host in self.fleet.hosts if host.name == name]
        dead = limits.host_looks_dead(self.visibility, host) and fleet.now - host.gossip_lost_at >= PRUNE_AFTER
        if not dead or host.catalog or host.consul_server:
            self._fail(LiveEntryRemoved, f"node {name} was pruned")
        TALLY["pruned"] += name not in self.pruned
        self.pruned.add(name)

    def _judge_token(self, task, removed):
        """A running task's token may go only where its host looks dead, and its entry has gone."""
        host = task.host
        listed = any(key[0] is task and (host.name, id_of(key)) not in removed for key in host.catalog)
        if task.runs and (listed or not limits.host_looks_dead(self.visibility, host)):
            self._fail(LiveEntryRemoved, f"task {task.number} runs, and its token was revoked")
        TALLY["revoked"] += task.number not in self.revoked
        self.revoked.add(task.number)

    def _forget_each_field(self, seen, boot, removed, others):
        memory = seen.memory
        erased = {name: replace(memory, **{name: getattr(_BLANK, name)}) for name in _FIELDS}
        for name, less in {"everything": _BLANK, **erased}.items():
            if less == memory:
                continue
            TALLY["erasures"] += 1
            planned = plan(replace(seen, memory=less.in_boot(boot)), self.policy, self.mode)
            if more := _other_removals(planned) - others:
                self._fail(ForgettingRemoved, f"without {name}, {more} go")
            for key, finding in _removals(planned).items():
                if key not in removed:
                    self._fail(ForgettingRemoved, f"without {name}, {finding.id} goes as {finding.reason}")

    def _entries(self):
        return {
            (host.name, id_of(key)): (host, *key)
            for host in ([self.home] if self.home else self.fleet.hosts)
            for key in host.catalog | (host.agent if self.home else set())
        }

    def _apply(self, removed):
        self.reasons |= {finding.reason for finding in removed.values() if finding.allocation}
        TALLY.update(f"removed: {finding.reason}" for finding in removed.values())
        for key, (host, *entry) in self._entries().items():
            if key in removed:
                if self.home:
                    host.agent.discard(tuple(entry))
                if not self.home or host.gossip_lost_at is None:
                    host.catalog.discard(tuple(entry))

    def _fail(self, kind, what):
        raise kind(f"{what}, after: {', '.join(self.story)}")


def _removals(planned):
    return {(f.node, f.id): f for f in planned.findings if f.verdict == "remove" and f.kind == "service"}


def _other_removals(planned):
    return {(f.kind, f.id) for f in planned.findings if f.verdict == "remove" and f.kind != "service"}


def _first(predicates, *truth):
    return next((predicate.__name__ for predicate in predicates if predicate(*truth)), None)


def _subject(action):
    first = next(iter(signature(action).parameters), "")
    return first if first in {"host", "task", "seconds"} else "other"
