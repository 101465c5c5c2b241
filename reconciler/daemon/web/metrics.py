"""Prometheus metrics. No label holds an ID or a name."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from reconciler import __version__
from reconciler.config.settings import Settings
from reconciler.daemon.status import DaemonStatus
from reconciler.model.finding import Kind, Outcome, Reason, Verdict
from reconciler.model.read import Fault
from reconciler.model.report import Report
from reconciler.plan.planner import SUBJECTS

Labels = TypeVar("Labels", bound=tuple[str, ...])

_PREFIX = "consul_reconciler_"
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OF_ENTRIES = {proof.reason for rules in SUBJECTS if rules.kind is Kind.SERVICE for proof in rules.proofs}
_REMOVAL_REASONS = sorted(_OF_ENTRIES - {Reason.HOST_STOPPING})  # That one is the shutdown hook's.
_LEFTOVERS = [kind for kind in Kind if kind not in {Kind.SERVICE, Kind.TOKEN}]


class Metrics(Collector):
    def __init__(self, status: DaemonStatus) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._status = status
        self._info: dict[str, str] = {}
        self._returned: set[tuple[str, str]] = set()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._removals = self._counter(
            "removals",
            "Removals that were tried.",
            reason=_REMOVAL_REASONS,
            outcome=(Outcome.REMOVED, Outcome.FAILED, Outcome.RETURNED),
        )
        self._registrations = self._counter(
            "registrations",
            "Registrations of declared services that were tried.",
            reason=(Reason.NOT_REGISTERED, Reason.SERVICE_CHANGED),
            outcome=(Outcome.REGISTERED, Outcome.FAILED),
        )
        self._revocations = self._counter(
            "revocations", "Revocations of leaked tokens that were tried.", outcome=(Outcome.REMOVED, Outcome.FAILED)
        )
        self._leftover_removals = self._counter(
            "leftover_removals",
            "Removals of checks, nodes and records of Nomad's registry that were tried.",
            kind=_LEFTOVERS,
            outcome=(Outcome.REMOVED, Outcome.FAILED),
        )
        self._duration = Histogram(
            _PREFIX + "pass_duration_seconds", "How long a pass took.", buckets=_BUCKETS, registry=self.registry
        )

    def _counter(self, name: str, meaning: str, **labels: Sequence[str]) -> Counter:
        """`increase()` misses the first step of a series that appears with it, so these start at 0."""
        counter = Counter(_PREFIX + name, meaning, list(labels), registry=self.registry)
        for values in product(*labels.values()):
            counter.labels(*values)
        return counter

    def configure(self, settings: Settings) -> None:
        self._info = {"version": __version__, "scope": settings.scope, "dry_run": str(settings.dry_run).lower()}

    def count(self, report: Report) -> None:
        self._duration.observe(report.duration)
        returned = set()
        for finding in (finding for finding in report.findings if finding.outcome):
            if finding.kind is Kind.TOKEN:
                self._revocations.labels(finding.outcome).inc()
            elif finding.kind in _LEFTOVERS:
                if finding.outcome is not Outcome.RETURNED:
                    self._leftover_removals.labels(finding.kind, finding.outcome).inc()
            elif finding.verdict is Verdict.REGISTER:
                self._registrations.labels(finding.reason, finding.outcome).inc()
            elif finding.outcome is not Outcome.RETURNED or (finding.node, finding.id) not in self._returned:
                self._removals.labels(finding.reason, finding.outcome).inc()
            if finding.outcome is Outcome.RETURNED:  # Every pass reports it, and none tries again.
                returned.add((finding.node, finding.id))
        self._returned = returned | {key for key in self._returned if not report.complete or key[0] in report.unjudged}

    def collect(self) -> Iterator[Metric]:
        status, report = self._status, self._status.report
        yield _gauge("info", "The version and mode of this daemon.", list(self._info), {tuple(self._info.values()): 1})
        yield _gauge("entries", "Findings of the last pass.", ["verdict", "reason"], report.counts if report else {})
        findings = report.findings if report else ()
        left = (f for f in findings if f.kind in _LEFTOVERS and f.outcome is not Outcome.REMOVED)
        leftovers = collections.Counter((f.kind, f.verdict, f.reason) for f in left)
        yield _gauge("leftovers", "Checks, nodes and Nomad's own records.", ["kind", "verdict", "reason"], leftovers)

        stale = [report.passing(f) for f in report.notable if f.entry and f.stale] if report else []
        held = [report.passing(f) for f in report.held] if report else []
        for name, meaning, passing in (
            ("stale_entries", "Known to be stale, and still in Consul.", stale),
            ("held_entries", "Not known to be live or stale, and still in Consul.", held),
        ):
            yield _gauge(name, meaning, ["passing"], {("true",): passing.count(True), ("false",): passing.count(False)})

        faults = [problem.fault for problem in status.problems]
        problems = {(fault,): faults.count(fault) for fault in Fault}
        yield _gauge("problems", "What keeps the last pass from being complete.", ["fault"], problems)

        failing = [bool(state.error) for state in status.templates]
        templates = {("ok",): failing.count(False), ("failing",): failing.count(True)}
        yield _gauge("templates", "Templates of declared jobs.", ["state"], templates)

        leaked = sum(f.kind is Kind.TOKEN and f.leaked for f in findings)
        down = len(status.diagnosis.without_traffic) if report and report.observation else 0
        unfollowed = len(status.part_problems.get("unfollowed", ()))
        for name, meaning, value in (
            ("unfollowed_allocations", "Allocations of edited jobs whose client has no daemon.", unfollowed),
            ("services_without_traffic", "Services that should run, of which no instance takes traffic.", down),
            ("leaked_tokens", "Identity tokens of allocations that have ended.", leaked),
            ("oldest_hold_seconds", "The age of the oldest hold on an entry that takes traffic.", status.oldest_hold),
            ("last_success_timestamp_seconds", "When the last complete pass ended.", status.last_success),
            ("last_attempt_timestamp_seconds", "When the last pass ended.", status.last_attempt),
            ("healthy", "Whether /health answers 200.", not status.failures),
            ("degraded", "Whether something needs a person although passes complete.", bool(status.degraded)),
            ("journal_behind", "Whether the journal lacks records that it could not take.", bool(status.unjournalled)),
            ("standby", "Whether this daemon waits for the cluster's lock.", status.standby),
            ("paused", "Whether the pause key exists.", bool(report and report.paused)),
            ("breaker_open", "Whether the breaker holds removals.", status.breaker_open),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Labels, int]) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, meaning, labels=labels)
    for key in sorted(values):
        family.add_metric(key, values[key])
    return family
