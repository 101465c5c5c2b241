"""The process: its signals, its configuration, and the parts that run under it."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack
from typing import Any

from reconciler import __version__
from reconciler.clients.agents import Agents, connect
from reconciler.clients.watches import Watches
from reconciler.config.credentials import Credentials
from reconciler.config.logs import configure_logging
from reconciler.config.settings import Settings
from reconciler.daemon import boot_summary, passes, readiness
from reconciler.daemon.context import DaemonContext
from reconciler.daemon.status import DaemonStatus
from reconciler.daemon.systemd_notify import feed_watchdog, notify
from reconciler.daemon.web.endpoints import endpoints
from reconciler.daemon.web.metrics import Metrics
from reconciler.host.allocator import keep_heap_small
from reconciler.host.boot import host_starting
from reconciler.model.errors import ReconcilerError
from reconciler.model.policy import Scope
from reconciler.model.read import require
from reconciler.state.database import Database
from reconciler.state.journal import Journal
from reconciler.sweep.observe.node import DeclaredJobs

log = logging.getLogger(__name__)

_JOURNAL_RETRY = 5.0
Part = Callable[[DaemonContext], Coroutine[Any, Any, None]]
OpenJobs = Callable[[Settings, Agents, Database], DeclaredJobs | None]


class Daemon:
    def __init__(self, settings: Settings, reload: Callable[[], Settings], open_jobs: OpenJobs) -> None:
        self._settings, self._reload, self._open_jobs = settings, reload, open_jobs
        self._status = DaemonStatus()
        self._metrics = Metrics(self._status)
        self._signals: asyncio.Queue[signal.Signals] = asyncio.Queue()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._signals.put_nowait, number)
        if (blank := self._settings.blank_file) and blank.is_file():
            log.warning("the configuration file is empty, so the defaults apply", extra={"file": str(blank)})
        settings: Settings | None = self._settings
        while settings:
            try:
                settings = await self._run_with(settings)
            except ReconcilerError as error:
                if settings is self._settings:
                    raise
                self._keep_old_settings(error)
                settings = self._settings
        log.info("stopped")

    async def _run_with(self, settings: Settings) -> Settings | None:
        """Runs the parts until the daemon stops or reloads. Returns the new settings, or None to stop."""
        async with AsyncExitStack() as stack:
            parts = list(_parts(settings))
            agents, wake = await stack.enter_async_context(connect(settings)), asyncio.Event()
            if settings is self._settings and await host_starting():  # Then the agents have only just started too.
                for api in filter(None, (agents.consul, agents.nomad)):
                    api.transport.down_at = time.monotonic()
            await stack.enter_async_context(endpoints(settings, self._status, self._metrics, agents, wake))
            database = Database(settings.state_dir, self._status.unjournalled)
            declared = self._open_jobs(settings, agents, database)

            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            watches = Watches(tasks)
            context = DaemonContext(settings, agents, database, watches, self._status, self._metrics, declared, wake)
            running = [tasks.create_task(part(context), name=part.__module__) for part in parts]
            running.append(tasks.create_task(feed_watchdog(), name="watchdog"))
            if settings.scope is Scope.NODE:  # It costs system calls for each read, and a fleet takes many.
                running.append(tasks.create_task(keep_heap_small(), name="heap"))
            if settings is not self._settings:
                log.info("configuration reloaded", extra={"changed": True})
                self._settings = settings
                self._status.part_problems.clear()
            configure_logging(settings.log_level, settings.log_format)
            fields = {"version": __version__, "scope": settings.scope, "dry_run": settings.dry_run}
            log.info("running", extra={**fields, "listen": str(settings.listen)})
            notify("READY=1")

            following = await self._next_settings(context)
            watches.close()
            for task in running:
                task.cancel()
        return following

    async def _next_settings(self, context: DaemonContext) -> Settings | None:
        while await self._signals.get() is signal.SIGHUP:
            try:
                settings = self._reload()
                _refuse_emptied_file(settings, context.settings)
                _try_credentials(settings, context.settings)
            except ReconcilerError as error:
                self._keep_old_settings(error)
                continue
            if settings != context.settings:
                return settings
            log.info("configuration reloaded", extra={"changed": False})
            self._status.part_problems.pop("configuration", None)
            context.wake.set()
        notify("STOPPING=1")
        return None

    def _keep_old_settings(self, error: ReconcilerError) -> None:
        log.error("keeping the old configuration", extra={"cause": str(error)})
        self._status.part_problems["configuration"] = (f"the old configuration is still in force: {error}",)


def _refuse_emptied_file(new: Settings, old: Settings) -> None:
    """A full disk or a write in progress leaves the file empty, and the defaults would drop dry_run and exclude."""
    if new.blank_file and not old.blank_file:
        fix = "restore it and reload, or put a comment in it to ask for the defaults"
        raise ReconcilerError(f"{new.blank_file} is empty or gone; {fix}")


def _try_credentials(new: Settings, old: Settings) -> None:
    """Raises if new credentials do not load, so that a mistyped path cannot replace those that work."""
    for source, agent, before, unused in (
        ("consul", new.consul, old.consul, new.no_consul),
        ("nomad", new.nomad, old.nomad, new.no_nomad),
        ("vault", new.vault, old.vault, not (new.jobs or new.templates)),
    ):
        if agent != before and not unused:
            credentials = Credentials(source, agent)
            require(credentials.token())
            if any(endpoint.url.startswith("https:") for endpoint in agent.endpoints):
                require(credentials.tls())


def _parts(settings: Settings) -> Iterator[Part]:
    """Each part is imported only if it is used: the job parser and the template engine are large."""
    yield passes.serve
    yield _catch_up_journal
    if settings.scope is Scope.NODE and not (settings.dry_run or settings.no_consul):
        yield boot_summary.serve
    if settings.scope is Scope.NODE and not settings.no_consul:
        if settings.readiness_checks:
            yield readiness.serve
        elif not settings.dry_run:
            yield readiness.clear_leftovers
    elif settings.readiness_checks:
        log.warning("readiness_checks does nothing here: it needs node scope and Consul")
    if settings.restore_eligibility is not False:
        from reconciler.daemon import eligibility

        yield eligibility.serve
    if settings.jobs:
        from reconciler.daemon import declared

        yield declared.serve
    if settings.jobs or settings.templates:
        from reconciler.daemon import templates

        yield templates.serve


async def _catch_up_journal(context: DaemonContext) -> None:
    """Writes what the journal could not take, as soon as it can. An idle daemon may run no pass for long."""
    while True:
        await asyncio.sleep(_JOURNAL_RETRY)
        if context.database.backlog and Journal(context.database).catch_up():
            log.info("journal written again")
