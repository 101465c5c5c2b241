"""The boot and shutdown hooks. Each runs the pass once, so it retries before it exits."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace

from reconciler.clients.consul import Consul
from reconciler.host.boot import host_stopping
from reconciler.model.duration import format_duration
from reconciler.model.finding import Outcome
from reconciler.model.mode import Mode
from reconciler.model.observation import ThisHost
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown
from reconciler.model.report import Report
from reconciler.sweep.observe.this_host import agent_runs_here
from reconciler.sweep.sweep import Sweep

log = logging.getLogger(__name__)

_CATALOG_POLL = 0.1
_RESERVED_FOR_PASS = 3.0
_TRIES = 3
_BETWEEN_TRIES = 0.5


async def start_up(sweep: Sweep, consul: Consul | None, deadline: float) -> Report:
    """Runs the pass even if the catalog never shows the node: an entry removed now cannot reach the catalog later."""
    left = deadline - time.monotonic()
    with suppress(TimeoutError):
        async with asyncio.timeout(None if left == math.inf else left - min(left / 5, _RESERVED_FOR_PASS)):
            if consul:
                await _wait_for_own_node(consul)
    return await run_with_retries(sweep, Mode(before_nomad=True), deadline)


async def shut_down(sweep: Sweep, consul: Consul | None, deadline: float, *, force: bool, delay: float) -> Report:
    stopping = Found(True) if force else await _stopping_with_its_agent(consul)
    if isinstance(stopping, Unknown):
        return _warned(await sweep.run(), f"this was an ordinary pass: {stopping}")
    if not stopping.value:
        log.info("the host is not going down, so this is an ordinary pass")
        return await sweep.run()

    report = await run_with_retries(sweep, Mode(host_stopping=True), deadline)
    if not (delay and any(finding.outcome for finding in report.findings)):
        return report
    # Refusing a delay that does not fit would leave every entry behind.
    wait = min(delay, max(0.0, deadline - time.monotonic()))
    log.info("waiting for load balancers", extra={"delay": format_duration(wait)})
    await asyncio.sleep(wait)
    return _warned(report, "--delay was cut short; raise --deadline, which includes it") if wait < delay else report


async def run_with_retries(sweep: Sweep, mode: Mode, deadline: float) -> Report:
    """Runs the pass, and retries if Consul was electing a leader or was briefly at its connection limit."""
    report = await sweep.run(mode)
    for _ in range(_TRIES - 1):
        outage = any((p.source, p.fault) == ("consul", Fault.UNREACHABLE) for p in report.problems)
        failed = any(finding.outcome is Outcome.FAILED for finding in report.failures)
        if not (outage or failed) or deadline - time.monotonic() < 2 * _BETWEEN_TRIES:
            break
        await asyncio.sleep(_BETWEEN_TRIES)
        report = combined(report, await sweep.run(mode))
    return report


def combined(earlier: Report, later: Report) -> Report:
    """Returns the later report, plus the earlier pass's outcomes for entries that are now gone."""
    seen = {finding.id for finding in later.entries}
    # A missing entry proves that a failed removal took effect only if all of Consul was read.
    whole = later.observation is not None and not any(problem.source == "consul" for problem in later.problems)
    done = tuple(
        replace(finding, outcome=Outcome.REMOVED) if whole else finding
        for finding in earlier.entries
        if finding.outcome and finding.id not in seen
    )
    warnings = tuple(dict.fromkeys((*earlier.warnings, *later.warnings)))
    return replace(later, findings=(*done, *later.findings), warnings=warnings)


async def _stopping_with_its_agent(consul: Consul | None) -> FoundOrUnknown[bool]:
    """A replica of cluster scope may be configured with another host's agent, whose tasks go on running."""
    stopping = await host_stopping()
    if stopping != Found(True) or consul is None:
        return stopping
    agent = await consul.agent()
    for _ in range(_TRIES - 1):
        if isinstance(agent, Unknown) and agent.fault is Fault.UNREACHABLE:
            await asyncio.sleep(_BETWEEN_TRIES)
            agent = await consul.agent()
    here = agent if isinstance(agent, Unknown) else agent_runs_here(consul, agent.value)
    if isinstance(here, Unknown) and here.fault is Fault.DENIED and isinstance(agent, Found):
        return replace(here, fix="if it is, use --force")
    return here if isinstance(here, Unknown) else stopping


async def _wait_for_own_node(consul: Consul) -> None:
    """Waits until the catalog has the agent at its present address, or the name is plainly another agent's."""
    while True:
        if isinstance(read := await consul.agent(), Found):
            agent = read.value
            if isinstance(listed := await consul.catalog_node(agent.config.node_name), Found):
                node = listed.value.node
                if node.id not in {"", agent.config.node_id} or ThisHost(agent_runs_here(consul, agent)).clash:
                    return
                if node.address == agent.member.addr or not node.id:
                    return
        await asyncio.sleep(_CATALOG_POLL)


def _warned(report: Report, warning: str) -> Report:
    return replace(report, warnings=(*report.warnings, warning))
