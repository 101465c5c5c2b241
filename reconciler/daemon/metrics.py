"""Prometheus metrics. No label holds an ID or a name."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from reconciler.core.finding import Verdict
from reconciler.core.report import Report
from reconciler.daemon.status import Status

_PREFIX = "consul_reconciler_"
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._removals = Counter(
            _PREFIX + "removals", "Removals that were tried.", ["reason", "outcome"], registry=self.registry
        )
        self._duration = Histogram(
            _PREFIX + "pass_duration_seconds", "How long a pass took.", buckets=_BUCKETS, registry=self.registry
        )

    def count(self, report: Report) -> None:
        self._duration.observe(report.duration)
        for finding in report.findings:
            if finding.verdict is Verdict.REMOVE and finding.outcome:
                self._removals.labels(finding.reason, finding.outcome).inc()

    def collect(self) -> Iterator[Metric]:
        status, report = self._status, self._status.report
        entries = GaugeMetricFamily(_PREFIX + "entries", "Findings of the last pass.", labels=["verdict", "reason"])
        for labels, count in sorted(report.counts.items()) if report else ():
            entries.add_metric(labels, count)
        yield entries
        for name, meaning, value in (
            ("last_success_timestamp_seconds", "When the last complete pass ended.", status.last_success),
            ("last_attempt_timestamp_seconds", "When the last pass ended.", status.last_attempt),
            ("paused", "Whether the pause key exists.", bool(report and report.paused)),
            ("breaker_open", "Whether the breaker holds removals.", bool(report and report.breaker)),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
