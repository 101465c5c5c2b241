"""Whether the second witnesses can be read: this host's ports and processes, and the Nomad clients themselves."""

import os
import pwd
from collections.abc import Iterator, Sequence
from contextlib import suppress

from reconciler.clients.http.rate_limits import CONNECTIONS, for_each
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_client import ask_client
from reconciler.doctor.check import CheckResult, ok, warning
from reconciler.doctor.host.systemd import Units
from reconciler.host.process_table import HIDEPID_FIX, hidden_from, read_process_table
from reconciler.install.units import DAEMON, HOOKS
from reconciler.model.address import is_loopback, parse_address
from reconciler.model.plural import few_of
from reconciler.model.read import Unknown
from reconciler.plan.evidence import Evidence
from reconciler.sweep.observe.own_region import reached_only_through

_NAME = "host"
_EFFECT = "so entries of lost and forgotten allocations may be held indefinitely"


def check_host(evidence: Evidence, nomad: Nomad | None, units: Units | None) -> Iterator[CheckResult]:
    if isinstance(ports := evidence.observation.host.ports, Unknown):
        detail = f"{ports.cause}, so entries of lost and forgotten allocations are held"
        yield warning(_NAME, detail, "run node scope on the agent's own host, in its network namespace")
    elif nomad:
        yield from list(_processes(units)) or [ok(_NAME, "its ports and processes are visible")]
    for client in evidence.link.ready[:1] if nomad and evidence.link else ():
        if nomad and reached_only_through(nomad, client) and not evidence.observation.memory.server_urls:
            detail = "no Nomad server's address is known, so nothing can be judged if the client crashes"
            yield warning("nomad servers", detail, "add a server to nomad.addresses, after the client")


def _processes(units: Units | None) -> Iterator[CheckResult]:
    if isinstance(table := read_process_table(), Unknown):
        yield warning(_NAME, f"{table.cause}, {_EFFECT}", table.fix or "run doctor again")
        return
    # This run may be root's, and see processes that the units cannot.
    own = [units.by_name[name] for name in (DAEMON, HOOKS) if units and name in units.by_name]
    if restricted := [unit.name for unit in own if unit.hides_processes]:
        fix = "drop ProtectProc= from the unit and its drop-ins, and restart the daemon"
        yield warning(_NAME, f"ProtectProc= hides the tasks' processes from {few_of(restricted)}, {_EFFECT}", fix)
    for name in {unit.user for unit in own}:
        with suppress(KeyError):
            if hidden_from(os.getgrouplist(name, pwd.getpwnam(name).pw_gid)):
                yield warning(_NAME, f"hidepid hides the tasks' processes from the user {name}, {_EFFECT}", HIDEPID_FIX)


async def check_clients_answer(nomad: Nomad, nodes: Sequence[Evidence]) -> list[CheckResult]:
    """In a large fleet, only a few clients are tried."""
    name, effect = "nomad clients", "so entries of allocations that Nomad has forgotten are held there"
    ready = [(e, client) for e in nodes if e.link for client in e.link.ready]
    reachable = {client.id: client for e, client in ready if e.host.runs(client)}
    checks = []
    remote = [client for e, client in ready if not e.local and client.id not in reachable]
    if unreachable := [client.name for client in remote if _on_loopback(client.http_addr)]:
        detail = f"{few_of(unreachable)} advertise HTTP on loopback and cannot be asked from here, {effect}"
        checks.append(warning(name, detail, "run node scope on those hosts"))
    answers = await for_each(list(reachable)[:CONNECTIONS], lambda key: ask_client(nomad, reachable[key], ()))
    if failure := next((answer for answer in answers.values() if isinstance(answer, Unknown)), None):
        checks.append(warning(name, f"{failure.cause}, {effect}", failure.fix))
    if answers and not checks:
        checks.append(ok(name, f"{len(answers)} tried, and each answers at its own address"))
    return checks


def _on_loopback(text: str) -> bool:
    address = parse_address(text)
    return address is not None and is_loopback(address.host)
