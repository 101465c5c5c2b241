import time
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import click

from reconciler.cli.context import settings_from
from reconciler.cli.options import options
from reconciler.cli.output import columns, printable, say, say_json
from reconciler.model.duration import parse_duration
from reconciler.model.errors import ConfigError
from reconciler.model.finding import Reason
from reconciler.model.read import require
from reconciler.state.database import Database
from reconciler.state.journal import LIMIT, Journal, Record


def _parse_time(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return time.time() - parse_duration(text)
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()  # As the table prints it.
    except ValueError:
        raise click.BadParameter("write how long ago, as in 90m or 48h, or a time, as in 2026-03-01T14:00Z") from None


def format_time(record: Record) -> str:
    return datetime.fromtimestamp(record.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def record_json(record: Record) -> dict[str, Any]:
    return asdict(record) | {"time": format_time(record)}


@click.command()
@click.option("--since", metavar="TIME", callback=_parse_time, help="From this time (UTC), or this long ago.")
@click.option("--until", metavar="TIME", callback=_parse_time, help="Up to this time (UTC), or this long ago.")
@click.option("--service", metavar="PATTERN", help="Only services whose name matches, as in 'web-*'.")
@click.option("--reason", metavar="REASON", help="Only this reason, as in allocation_finished.")
@click.option("--limit", type=click.IntRange(0, 10**9), default=100, metavar="N", help="The newest N; 0 for all. [100]")
@options("json", "state_dir")
def command(
    since: float | None,
    until: float | None,
    service: str | None,
    reason: str | None,
    limit: int,
    as_json: bool,
    **flags: Any,
) -> None:
    """It reads the journal in the state file, and needs no agent. With --json, each record has the whole registration
    and the checks.

    \b
    Example:
      consul-reconciler history --since 24h --service 'web-*'
    """
    if reason is not None and reason not in list(Reason):
        raise ConfigError(f"--reason: {reason!r} is not a reason; use one of {', '.join(sorted(Reason))}")
    if since is not None and until is not None and since > until:
        raise ConfigError("--since is later than --until; swap them")
    database, limit = Database(settings_from(flags).state_dir), limit or LIMIT
    pattern = service and service.encode(errors="replace").decode()
    read = Journal(database).records(since=since, until=until, service=pattern, reason=reason, limit=limit + 1)
    found = require(read)
    records, more = found[:limit], len(found) > limit
    if as_json:
        say_json({"more": more, "records": list(map(record_json, records))})
        return
    if not records:
        path = database.path
        say(f"No matching records in {path}." if path.exists() else f"{path} does not exist.")
        return
    rows = [[format_time(r), r.outcome or "interrupted", r.kind, r.service, r.node, r.reason, r.id] for r in records]
    header, *lines = columns([["TIME", "OUTCOME", "KIND", "SERVICE", "NODE", "REASON", "ID"], *rows])
    say(click.style(header, bold=True))
    for record, line in zip(records, lines, strict=True):
        say(f"{line}\n{' ' * header.index('OUTCOME')}{click.style(printable(record.detail), dim=True)}")
    if more:
        say("... and older ones; --limit 0 shows them all")
