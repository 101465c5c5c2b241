"""Choosing the steps of a run: by Hypothesis, or by a plain generator, whose runs differ more from each other."""

import random

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.plan.machine.fleet import DRIVERS, LEAKS, SHAPES
from tests.plan.machine.observe import FAULTS
from tests.plan.machine.run import Run

STEPS = 20
WHICH = (" @0", " @0", " @0", " @1", " @2")  # A host or a task. Faults must meet on one to be of interest.
SETTINGS = ("wake", "hide", "leak catalog", "hide, leak catalog", "sleep", "use_cgroups", "share_agent", "nohup")
STARTS = tuple(f"start {d} {s}{q}" for d in DRIVERS for s in SHAPES for q in ("", " old-port", " lingers", " waits"))
# A run begins with one, since a healthy fleet tests little.
TROUBLES = (
    "wipe_client, wait 1",
    "partition, wait 30",
    "crash_client, wait 30",
    "crash_client, kill",
    "restore, wait 1, disown",
    "snapshot",
    "partition, lose_gossip, wait 30",
    "power_cut, wait 30",
    "kill_executor",
    "stop, wait 1",
    "rename, wait 1",
)
# By rule, what it may do. Several steps at once reach a deep state sooner.
RULES = {
    "start": STARTS,
    "change_job": ("stop", "purge", "rename"),
    "harm_task": ("kill", "kill_executor", "close_socket", "restart", "drop_check"),
    "disown": ("disown", "restore, wait 1, disown"),
    "change_servers": ("collect", "collect_nodes", "snapshot", "restore"),
    "lose_host": ("partition", "partition, wait 30", "lose_gossip", "partition, lose_gossip", "lose_serf_health"),
    "harm_client": ("crash_client", "crash_client, wait 30", "wipe_client", "wipe_client, wait 1", "hang_reports"),
    "cut_power": ("reboot", "power_cut", "shut_down", "reboot, start_client", "reboot, start_up"),
    "recover": ("heal", "start_client", "power_on", "heal, power_on, start_client"),
    "change_host": ("hide", "reveal", "promote", "nohup", "offer_kata", *(f"leak {where}" for where in LEAKS)),
    "change_token": ("revoke_token", "revoke_token, renew", "renew", "renew client-too", "flap_client_check"),
    "fail_read": tuple(f"fail {read}{end}" for read in FAULTS for end in ("", ", mend", ", wait 121, mend")),
    "harm_daemon": ("lose_state", "sleep"),
    "mend_daemon": ("mend", "wake", "mend, wake"),
    "wait": ("wait 1", "wait 30", "wait 61", "wait 119"),
    "outwait_grace": ("wait 1, wait 120", "wait 30, wait 121", "wait 660"),
}


def _take(run, choice, which=""):
    for step in choice.split(", "):
        run.step(step + which)


class _Machine(RuleBasedStateMachine):
    def __init__(self, place):
        super().__init__()
        self.run = Run(place)

    @initialize(
        setting=st.sampled_from(SETTINGS),
        starts=st.lists(st.tuples(st.sampled_from(STARTS), st.sampled_from(WHICH)), min_size=2, max_size=4),
        trouble=st.sampled_from(TROUBLES),
    )
    def begin(self, setting, starts, trouble):
        for choice in ((setting,), *starts, (trouble,)):
            self.take(*choice)

    def take(self, *choice):
        run, self.run = self.run, None  # A run that has failed is not finished.
        _take(run, *choice)
        self.run = run

    def teardown(self):
        if self.run:
            self.run.finish()


def _rule(name, choices):
    def take(self, choice, which):
        self.take(choice, which)

    take.__name__ = name
    return rule(choice=st.sampled_from(choices), which=st.sampled_from(WHICH))(take)


Machine = type("Machine", (_Machine,), {name: _rule(name, choices) for name, choices in RULES.items()})


def walk(place, seed):
    """The same run for a seed, whatever the version of Hypothesis. Each leaves some rules out, as Hypothesis does."""
    rng, run = random.Random(seed), Run(place)
    _take(run, rng.choice(SETTINGS))
    for start in rng.choices(STARTS, k=3):
        _take(run, start, rng.choice(WHICH))
    _take(run, rng.choice(TROUBLES))
    for choices in rng.choices(rng.sample(list(RULES.values()), 8), k=STEPS):
        _take(run, rng.choice(choices), rng.choice(WHICH))
    run.finish()
    return run
