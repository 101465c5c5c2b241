"""deploy/prometheus/alerts.yml, through `promtool test rules`. Each case names every alert that fires in it."""

import re
import subprocess

import pytest
import yaml

from tests.support.cli import ROOT
from tests.support.needs import needs

FILE = ROOT / "deploy/prometheus/alerts.yml"
RULES = {r["alert"].removeprefix("ConsulReconciler"): r for r in yaml.safe_load(FILE.read_text())["groups"][0]["rules"]}

ACTS = 'info{scope="node",dry_run="false"}'
DRY_RUN = 'info{scope="node",dry_run="true"}'
REPLICA = 'info{scope="cluster",dry_run="false"}'
PASSING, FAILING = 'stale_entries{passing="true"}', 'stale_entries{passing="false"}'
MISSING = 'entries{verdict="missing",reason="not_registered"}'
RETURNED = 'removals_total{reason="allocation_finished",outcome="returned"}'
REMOVED = 'removals_total{reason="allocation_finished",outcome="removed"}'
REVOKED, PRUNED = 'revocations_total{outcome="removed"}', 'leftover_removals_total{kind="node",outcome="removed"}'
PROVEN = 'entries{verdict="remove",reason="allocation_finished"}'
NATIVE = 'leftovers{kind="nomad_service",verdict="%s",reason="%s"}'
KEPT = 'entries{verdict="keep",reason="%s"}'
STARTED = "process_start_time_seconds"
WELL = {
    STARTED: "-3600+0x180",
    "up": 1,
    "healthy": 1,
    "degraded": 0,
    "journal_behind": 0,
    "services_without_traffic": 0,
    "standby": 0,
    "paused": 0,
    "breaker_open": 0,
    "oldest_hold_seconds": 0,
    PASSING: 0,
    FAILING: 0,
    RETURNED: 0,
    'problems{fault="token"}': 0,
    'templates{state="ok"}': 2,
    'templates{state="failing"}': 0,
    'entries{verdict="keep",reason="allocation_live"}': 9,
    'entries{verdict="hold",reason="unconfirmed"}': 1,
    REMOVED: 40,
    REVOKED: 3,
    PRUNED: 1,
}
NONE_YET = {REVOKED: 0, PRUNED: 0}

# The alerts, the minute by which they fire, and how each daemon differs from a well one. Values are a minute apart.
CASES = {
    "all is well": ([], 170, {ACTS: 1}),
    "down": (["Down"], 11, {"up": 0}),
    "a restart": ([], 11, {"up": "1 0 0 1x20"}),
    "no pass": (["NoCompletePass"], 11, {"healthy": 0, 'problems{fault="unreachable"}': 1}),
    "an election": ([], 11, {"healthy": "1 0 0 1x20"}),
    "a revoked token is one alert": (["TokenTrouble"], 11, {"healthy": 0, 'problems{fault="token"}': 1}),
    "a lacking right": (["TokenTrouble"], 6, {"healthy": 0, 'problems{fault="denied"}': 1}),
    "a rotation": ([], 6, {'problems{fault="token"}': "0 1 0x20"}),
    "a leader and a standby": ([], 11, {REPLICA: 1}, {REPLICA: 1, "standby": 1}),
    "only standbys": (["NoLeader"], 11, {REPLICA: 1, "standby": 1}, {ACTS: 1}),
    "stale and passing on two hosts": (["StaleEntriesTakeTraffic"], 6, {ACTS: 1, PASSING: 2}, {ACTS: 1, PASSING: 1}),
    "stale and failing": (["StaleEntriesStaying"], 16, {ACTS: 1, FAILING: 2}),
    "stale for a moment": ([], 16, {ACTS: 1, PASSING: "0x13 1 1 1", FAILING: "0x13 1 1 1"}),
    "stale in a dry run": ([], 16, {DRY_RUN: 1, PASSING: 2, FAILING: 2}),
    "a pause on purpose": ([], 110, {"paused": 1, PASSING: 2, FAILING: 2}),
    "a pause that all hosts see": (["PauseForgotten"], 121, {"paused": 1}, {"paused": 1}),
    "the breaker holds dead hosts": (["BreakerOpen"], 16, {"breaker_open": 1, FAILING: 40}),
    "the breaker holds traffic": (["BreakerOpen", "StaleEntriesTakeTraffic"], 6, {"breaker_open": 1, PASSING: 1}),
    "the breaker closes by itself": ([], 6, {"breaker_open": "0 1 1 0x20"}),
    "a hold that lasts": (["EntriesHeld"], 16, {"oldest_hold_seconds": "0+60x180"}),
    "a hold for the grace period": ([], 16, {"oldest_hold_seconds": "0x13 0 60 120 0x20"}),
    "an outage holds all, and is one alert": (
        ["NoCompletePass"],
        16,
        {"healthy": 0, "oldest_hold_seconds": "0+60x180"},
    ),
    "missing": (["ServicesMissing"], 11, {MISSING: 1}),
    "declared and not registered": (["ServicesMissing"], 11, {'entries{verdict="register",reason="task_running"}': 1}),
    "missing during a deployment": ([], 11, {MISSING: "_x9 1 1 1"}),
    "one entry returns": (["EntriesReturning"], 5, {RETURNED: "0 0 1x20"}),
    "it returned long ago": ([], 40, {RETURNED: "0 0 1x60"}),
    "a template fails": (["TemplateFailing"], 6, {'templates{state="failing"}': 1}),
    "a broken job file": (["Degraded"], 61, {"degraded": 1}),
    "a full state folder": (["JournalBehind"], 6, {"degraded": 1, "journal_behind": 1}),
    "one that stays full is one alert": (["JournalBehind"], 61, {"degraded": 1, "journal_behind": 1}),
    "a state file that was locked for a moment": ([], 6, {"journal_behind": "0 1 0x20"}),
    "degraded by a pause": ([], 61, {"degraded": 1, "paused": 1}),
    "a client has no daemon": (["AllocationUnfollowed"], 70, {"unfollowed_allocations": 1, "degraded": 1}),
    "a template is mended": ([], 6, {'templates{state="failing"}': "1 1 0x20"}),
    "only the agent has it": (["ServicesMissing"], 11, {'entries{verdict="missing",reason="not_in_catalog"}': 1}),
    "no instance takes traffic, as two daemons see": (
        ["ServiceWithoutTraffic"],
        6,
        {"services_without_traffic": 1, KEPT % "check_failing": 1},
        {"services_without_traffic": 1, KEPT % "check_failing": 2},
    ),
    "its only instance restarts": ([], 6, {"services_without_traffic": "0 1 1 0x20"}),
    "one instance of several fails": ([], 60, {KEPT % "check_failing": 1}),
    "one of several waits to start": ([], 60, {'entries{verdict="missing",reason="task_waiting"}': 1}),
    "the catalog contradicts the agent": (["CatalogDisagrees"], 6, {KEPT % "catalog_disagrees": 2}),
    "it catches up": ([], 6, {KEPT % "catalog_disagrees": "_ 2 stale"}),
    "another port": (["ServicesDiffer"], 31, {KEPT % "service_differs": 1}),
    "no longer declared": (["ServicesDiffer"], 31, {KEPT % "service_undeclared": 1}),
    "a dead task that Nomad calls running": (["DeadTaskRegistered"], 3, {KEPT % "allocation_stuck": 2}),
    "Nomad notices it soon": ([], 3, {KEPT % "allocation_stuck": "_ _ 2 2"}),
    "maintenance on purpose": ([], 110, {KEPT % "in_maintenance": 2}),
    "maintenance that lasts": (["MaintenanceForgotten"], 121, {KEPT % "in_maintenance": 2}),
    "a lost host": (["HostLost"], 61, {KEPT % "host_lost": 2}),
    "stale in Nomad, not swept": (["NomadServicesStale"], 16, {ACTS: 1, NATIVE % ("hold", "not_enabled"): 1}),
    "stale in Nomad, and its removal fails": (
        ["NomadServicesStale"],
        61,
        {ACTS: 1, "degraded": 1, NATIVE % ("remove", "allocation_finished"): 1},
    ),
    "live in Nomad": ([], 16, {ACTS: 1, NATIVE % ("keep", "allocation_live"): 1}),
    "a removal": (["Removed"], 5, {REMOVED: "40 40 40 42x60"}),
    "a removal long ago": ([], 15, {REMOVED: "40 40 40 42x60"}),
    "a removal before the first scrape": (["Removed"], 5, {STARTED: "_ _ 100x60", REMOVED: "_ _ 2x60", **NONE_YET}),
    "a node is pruned": (["RemovedLeftovers"], 5, {PRUNED: "1 1 1 2x60"}),
    "a token is revoked": (["RemovedLeftovers"], 5, {REVOKED: "3 3 3 4x60"}),
    "a dry run finds an entry for a moment": (["WouldRemove"], 9, {DRY_RUN: 1, PROVEN: "_ _ 1 stale"}),
    "it found one long ago": ([], 15, {DRY_RUN: 1, PROVEN: "_ _ 1 stale"}),
    "a dry run finds a record in Nomad": (
        ["WouldRemove"],
        20,
        {DRY_RUN: 1, NATIVE % ("remove", "allocation_finished"): "_ _ 1x60"},
    ),
    "a failed removal is no dry run": ([], 4, {ACTS: 1, PROVEN: 1}),
}


def series(number, differences):
    for selector, values in (WELL | differences).items():
        name, _, labels = selector.removesuffix("}").partition("{")
        target = f'job="consul-reconciler",instance="host{number}:9746",node="host{number}",datacenter="dc1"'
        yield {
            "series": f"{name if name in ('up', STARTED) else 'consul_reconciler_' + name}{{{target},{labels}}}",
            "values": values if isinstance(values, str) else f"{values}x180",
        }


def expectations(alerts, minute):
    firing = 'count by (alertname) (ALERTS{alertstate="firing"%s})'
    samples = {name: {"labels": f'{{alertname="ConsulReconciler{name}"}}', "value": 1} for name in alerts}
    yield {"expr": firing % "", "eval_time": f"{minute}m", "exp_samples": list(samples.values())}
    yield {"expr": firing % "", "eval_time": "1m", "exp_samples": []}
    for name, sample in samples.items():
        for label in re.findall(r"\$labels\.(\w+)", RULES[name]["annotations"]["summary"]):
            named = f',alertname="ConsulReconciler{name}",{label}!=""'
            yield {"expr": firing % named, "eval_time": f"{minute}m", "exp_samples": [sample]}


@pytest.mark.parametrize("case", CASES)
def test_exactly_these_alerts_fire(case, tmp_path):
    needs("promtool")
    alerts, minute, *daemons = CASES[case]
    test = {
        "interval": "1m",
        "input_series": [row for number, daemon in enumerate(daemons) for row in series(number, daemon)],
        "promql_expr_test": list(expectations(alerts, minute)),
    }
    (file := tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(FILE)], "tests": [test]}))
    done = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_rule_fires_in_some_case():
    assert {name for alerts, *_ in CASES.values() for name in alerts} == RULES.keys()


def test_every_rule_points_to_a_section_that_names_it():
    sections = [text.partition("\n") for text in re.split(r"\n#+ ", (ROOT / "docs/monitoring.md").read_text())]
    by_link = {f"docs/monitoring.md#{title.lower().replace(' ', '-')}": text for title, _, text in sections}
    for rule in RULES.values():
        assert f"`{rule['alert']}`" in by_link[rule["annotations"]["runbook"]]
