"""Keeps traffic off a service that has no check of its own, while its task is not running.

It does not wait for passes: after a boot, Nomad's client registers group services long before its servers answer.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass

from reconciler.clients.consul import Consul
from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.readiness_checks import (
    add_readiness_check,
    checks_on_agent,
    clear_readiness_checks,
    is_readiness,
    readiness_check_id,
)
from reconciler.daemon.context import DaemonContext
from reconciler.daemon.readiness_witness import ReadinessWitness
from reconciler.daemon.status import DaemonStatus
from reconciler.host.waiting import woken
from reconciler.model.back_off import BackOff
from reconciler.model.entry import Entry, Layer
from reconciler.model.observation import PAUSE_KEY
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Unknown
from reconciler.plan.readiness import without_checks
from reconciler.sweep.observe.this_host import OwnAgent

log = logging.getLogger(__name__)

_TICK = 0.5  # How soon the end of a task or a pass is noticed.
_FIRST_LOOK, _LAST_LOOK = 0.25, 2.0  # Between two looks at a task that has not started.
_CLEAR_TIMEOUT = 5.0  # systemd allows the whole stop 15 s.


@dataclass(frozen=True, slots=True)
class _Services:
    """What Consul has on this node."""

    node: str
    eligible: list[Entry]
    on_agent: frozenset[str]  # The IDs of readiness checks.
    in_catalog: frozenset[str]


async def serve(context: DaemonContext) -> None:
    assert context.agents.consul is not None
    checks = _ReadinessChecks(context, context.agents.consul)
    try:
        await checks.follow()
    finally:
        await checks.clear()


async def clear_leftovers(context: DaemonContext) -> None:
    """With the setting off. A daemon that had it on may have been killed."""
    consul, retry = context.agents.consul, BackOff(_TICK, context.settings.interval)
    assert consul is not None
    _report(context.status, None)
    while True:
        await asyncio.sleep(retry.next())
        report = context.status.report
        # The passes report what is wrong with Consul or the token.
        if report and report.observation and all(problem.source != "consul" for problem in report.problems):
            failure = await clear_readiness_checks(consul, report.observation.nodes[0].name)
            _report(context.status, failure)
            if failure is None:
                return


class _ReadinessChecks:
    def __init__(self, context: DaemonContext, consul: Consul) -> None:
        self._context, self._consul, self._dry_run = context, consul, context.settings.dry_run
        self._policy = context.settings.policy
        self._own_agent, self._witness = OwnAgent(consul), ReadinessWitness(context.status)
        self._wake = asyncio.Event()
        self._node = ""
        self._added: dict[str, Entry] = {}  # By check ID.
        self._may_exist = False

    async def follow(self) -> None:
        retry = BackOff(_FIRST_LOOK, self._context.settings.interval)
        while True:
            last_pass, read = self._context.status.last_attempt, await self._read()
            if isinstance(read, Unknown):
                await woken(self._wake, retry.next())
                continue
            services = read.value
            wanted = await self._wanted(services)
            _report(self._context.status, failure := await self._apply(services, wanted))
            if failure is None:
                retry.reset()
            with suppress(TimeoutError):
                async with asyncio.timeout(retry.next() if failure else None):
                    await self._until_change(services, wanted, last_pass)

    async def clear(self) -> None:
        self._context.status.part_problems.pop("readiness", None)
        if not self._may_exist:
            return
        try:
            async with asyncio.timeout(_CLEAR_TIMEOUT):
                failure = await clear_readiness_checks(self._consul, self._node)
        except TimeoutError:
            failure = Unknown(Fault.UNREACHABLE, "Consul did not answer in time")
        if failure:
            log.warning("readiness checks may stay until the daemon starts again", extra={"cause": failure.cause})

    async def _read(self) -> FoundOrUnknown[_Services]:
        """The passes report a read that fails."""
        consul = self._consul
        if not self._node:
            self._context.watches.follow(self._wake.set, [consul.agent_topic()])
        if isinstance(agent := await consul.agent(), Unknown):
            return agent
        self._node = node = agent.value.config.node_name
        self._context.watches.follow(self._wake.set, [consul.node_services_topic(node)])
        held, listed, pause, in_catalog = await asyncio.gather(
            consul.agent_services(), consul.catalog_node(node), consul.key_note(PAUSE_KEY), consul.node_checks(node)
        )
        # After the services, so that a service cannot seem to lack the checks that came with it.
        if isinstance(checks := await checks_on_agent(consul), Unknown):
            return checks
        if isinstance(held, Unknown):
            return held
        ours = frozenset(check.check_id for check in checks.value if is_readiness(check))
        entries = [Entry.of(node, agent.value.member.addr, service, (Layer.AGENT,)) for service in held.value.values()]
        eligible = without_checks(entries, (check for check in checks.value if not is_readiness(check)), self._policy)

        here = self._own_agent.node(agent.value, listed.value.node if isinstance(listed, Found) else None)
        if isinstance(pause, Found) or isinstance(here, Unknown):
            eligible = []
        elif isinstance(listed, Found) and (isinstance(pause, Absent) or pause.fault is Fault.DENIED):
            # Writing a check would erase a mark, which cluster scope takes for a sign that Nomad's own token works.
            copies = listed.value.services
            eligible = [entry for entry in eligible if entry.id in copies and not copies[entry.id].mark]
        else:
            eligible = [entry for entry in eligible if readiness_check_id(entry) in ours]
        catalog_checks = in_catalog.value if isinstance(in_catalog, Found) else []
        return Found(_Services(node, eligible, ours, frozenset(c.check_id for c in catalog_checks if is_readiness(c))))

    async def _wanted(self, services: _Services) -> dict[str, Entry]:
        return {readiness_check_id(entry): entry for entry in await self._witness.not_ready(services.eligible)}

    async def _apply(self, services: _Services, wanted: dict[str, Entry]) -> Unknown | None:
        if self._dry_run:
            for key in wanted.keys() - self._added.keys():
                _log("would add a readiness check", wanted[key])
            self._added = wanted
            return None
        # One that an earlier daemon left is added anew: it has that daemon's token.
        present = services.on_agent & self._added.keys() & wanted.keys()
        kept = {key for key in present if self._added[key].address == wanted[key].address}
        unwanted = (services.on_agent | services.in_catalog) - wanted.keys()
        self._may_exist = bool(wanted or unwanted)
        answers = await for_each(wanted.keys() - kept, lambda key: add_readiness_check(self._consul, wanted[key]))
        for key in (key for key, failure in answers.items() if failure is None):
            self._added[key] = wanted[key]
            _log("readiness check added", wanted[key])
        if unwanted and (failure := await clear_readiness_checks(self._consul, services.node, wanted.keys())):
            return failure
        for key in self._added.keys() - wanted.keys():
            _log("readiness check removed", self._added.pop(key))
        return next((answer for answer in answers.values() if isinstance(answer, Unknown)), None)

    async def _until_change(self, services: _Services, wanted: dict[str, Entry], last_pass: float) -> None:
        """Asks Consul nothing, so a task that waits for hours adds no load to its servers."""
        pause = BackOff(_FIRST_LOOK, _LAST_LOOK)
        look_at = time.monotonic() + pause.next() if self._witness.some_wait else math.inf
        while not await woken(self._wake, min(_TICK, max(0, look_at - time.monotonic()))):
            if self._context.status.last_attempt != last_pass or self._witness.a_task_has_ended():
                return
            if time.monotonic() >= look_at:
                if (await self._wanted(services)).keys() != wanted.keys():
                    return
                look_at = time.monotonic() + pause.next() if self._witness.some_wait else math.inf


def _report(status: DaemonStatus, failure: Unknown | None) -> None:
    problems, cause = status.part_problems, f"readiness checks cannot be changed: {failure}"
    if failure is None:
        problems.pop("readiness", None)
    elif failure.fault is not Fault.UNREACHABLE and problems.get("readiness") != (cause,):
        log.warning("readiness checks cannot be changed", extra={"cause": failure.cause, "fix": failure.fix})
        problems["readiness"] = (cause,)


def _log(message: str, entry: Entry) -> None:
    log.info(message, extra={"id": entry.id, "service": entry.service, "address": str(entry.address)})
