"""Injects faults into three Docker hosts, and checks that no live service is removed and no stale one stays."""

import itertools
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import click

from reconciler.sandbox.binaries import NOMAD_VERSION
from reconciler.sandbox.wait import SandboxError
from tests.chaos.faults import FAULTS
from tests.chaos.judge import NODE, REGISTRY
from tests.chaos.schedule import deck_of, waves
from tests.chaos.world import World
from tests.support.cli import ROOT
from tests.support.sandbox.machine import lacking

WAVES_PER_ROUND = 6
# How far one daemon process may rise above its first sample.
GROWTH = {"memory_mb": 15, "tasks": 8, "open_files": 12}
fault_option = partial(click.option, multiple=True, type=click.Choice(list(FAULTS)), metavar="FAULT")


def say(text):
    click.echo(f"{time.strftime('%H:%M:%S')} {text}", err=True)


def play(world, schedule, minutes, patience, result):
    end = time.monotonic() + minutes * 60
    numbered = enumerate(schedule, 1)
    while round_ := list(itertools.islice(numbered, WAVES_PER_ROUND)):
        world.destroyed_hosts.destroy_one()
        for number, wave in round_:
            say(f"wave {number}: {wave}")
            world.play(wave)
            result["waves"] = number
            world.false_alarms.check()
            if world.judge.wrong or world.false_alarms.found:
                return
            if time.monotonic() > end:
                break
        started = time.monotonic()
        with world.until_settled:
            stale, missing = world.settle(patience)
        result["settling_seconds"].append(round(time.monotonic() - started))
        for kind, entries in (("stale", stale), ("missing", missing)):
            result[kind] = [describe(world, *entry) for entry in sorted(entries)]
        if stale or missing:
            return
        say(f"Consul equals the truth after {result['settling_seconds'][-1]}s; {len(world.judge.removed)} removed")
        world.wait_for_daemons()
        world.false_alarms.check()
        for daemon in world.daemons.values():
            daemon.sample()
        if time.monotonic() > end:
            return


def describe(world, node, entry):
    """The entry, with what the product says of it."""
    daemon = world.daemons.get(node) or world.daemons["cluster2"]
    scope = () if daemon.host else ("--scope", "cluster", "--prune-nodes", "5s")
    plan = daemon.cli("plan", "--json", "--config", daemon.config, *scope)
    findings = {f["id"]: f | {"layers": f["kind"]} for f in plan.json["leftovers"]} | plan.findings
    finding = findings.get(node if entry == NODE else entry)
    said = "{layers} {verdict} {reason} {detail}".format(**finding) if finding else plan.stderr.strip()
    return f"{entry} on {node}: {said}"


def inspect_daemons(world, result):
    result["resources"], reasons = {}, Counter()
    for name, daemon in world.daemons.items():
        log = daemon.log_file.read_text()
        reasons.update(re.findall(r"service deregistered.*?reason=(\w+)", log))
        if "Traceback" in log:
            result["errors"].append(f"{daemon.log_file} has a traceback")
        # Of the processes that this daemon has been, the one that lived longest.
        lives = [list(life) for _, life in itertools.groupby(daemon.samples, key=lambda sample: sample[0])]
        columns = list(zip(*max(lives, key=len, default=[]), strict=True))[1:]
        result["resources"][name] = dict(zip(GROWTH, columns, strict=False))
        for what, values in result["resources"][name].items():
            if values[-1] - values[0] > GROWTH[what]:
                result["errors"].append(f"{name}'s {what} grew from {values[0]} to {values[-1]}")
    result["removals_by_reason"] = reasons
    result["event_streams"] = sum(
        (daemon.proxies["nomad"].streams.counts for daemon in world.daemons.values()), Counter()
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--seed", type=int, help="Decides every fault and change of a job.  [default: random]")
@click.option("--minutes", default=10.0, help="Begin no wave after this time.")
@click.option("--waves", "count", type=int, help="Stop after this many waves, however long they take.")
@fault_option("--only", help="Deal only this fault. Repeatable, like the next two.")
@fault_option("--without", help="Leave it out, as to replay a seed from before it was added.")
@fault_option("--often", help="Make it about a fifth of all faults.")
@click.option("--patience", default=150.0, help="Seconds that Consul gets to equal the truth.")
@click.option("--nomad-version", default=NOMAD_VERSION)
@click.option("--source", default=ROOT, type=click.Path(exists=True), help="The folder that holds reconciler/.")
@click.option("--logs", type=click.Path(path_type=Path), help="Where to keep logs.  [default: a temporary folder]")
def main(seed, minutes, count, only, without, often, patience, nomad_version, source, logs):
    if missing := lacking():
        raise click.ClickException(f"the chaos run needs {' and '.join(missing)}")
    seed = random.randrange(1_000_000) if seed is None else seed
    logs = logs or Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-"))
    logs.mkdir(parents=True, exist_ok=True)
    say(f"seed {seed}; logs in {logs}")
    result = {"seed": seed, "waves": 0, "stale": [], "missing": [], "errors": [], "settling_seconds": []}
    schedule = itertools.islice(waves(seed, deck_of(only, without, often)), count)
    with World() as world:
        world.start(nomad_version, Path(source).resolve(), logs)
        started = time.monotonic()
        try:
            play(world, schedule, float("inf") if count else minutes, patience, result)
        except (AssertionError, RuntimeError, SandboxError) as error:
            result["errors"].append(str(error))
        inspect_daemons(world, result)
        result |= {
            "minutes": round((time.monotonic() - started) / 60, 1),
            "faults": world.faults,
            "job_changes": world.changes,
            "removed": len(world.judge.removed),
            "came_back": len(world.judge.came_back),
            "records_removed": sum(node == REGISTRY for node, _ in world.judge.removed),
            "hosts_destroyed": len(world.judge.destroyed),
            "nodes_pruned": sum(entry == NODE for _, entry in world.judge.removed),
            "nodes_pruned_by_hand": len(world.destroyed_hosts.pruned_by_hand),
            "wrong_removals": world.judge.wrong,
            "false_alarms": world.false_alarms.found,
            "traffic_findings": Counter(reason for _, reason in world.false_alarms.reported),
            "excused_removals": world.judge.excused,
            **world.repairs.counts(),
        }
    click.echo(json.dumps(result))
    kinds = ("wrong_removals", "false_alarms", "stale", "missing", "errors")
    problems = [f"{kind}: {line}" for kind in kinds for line in result[kind]]
    for problem in problems:
        say(problem)
    if problems:
        again = [f"--seed {seed} --waves {result['waves'] or 1} --nomad-version {nomad_version}"]
        for flag, faults in (("--only", only), ("--without", without), ("--often", often)):
            again += [f"{flag} {fault}" for fault in faults]
        say(f"FAILED; replay with: make chaos ARGS='{' '.join(again)}'")
        sys.exit(1)
    say(f"passed: {world.faults.total()} faults, {result['removed']} entries removed, none wrongly, none left")


main()
