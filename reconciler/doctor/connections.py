"""Consul's limit on connections from one address, which Nomad's templates use up."""

import ipaddress
import math
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from reconciler.clients.diagnosis import ConsulAgent
from reconciler.clients.pacing import CONNECTIONS
from reconciler.core.address import parse_address
from reconciler.doctor.check import Check, Status, ok, skipped
from reconciler.host.ports import own_addresses

_DEFAULT_LIMIT = 200
_NEAR = 0.8
_ESTABLISHED = "01"
_NAME = "connections"


def check_connections(url: str, agent: ConsulAgent | None) -> Check:
    """Counted on this host's sockets, since an agent at its limit does not answer."""
    address = urlsplit(url)
    if address.scheme != "unix" and not own_addresses([address.hostname or ""]):
        return skipped(_NAME, "they can only be counted on the Consul agent's own host")
    config = agent.debug_config if agent else None
    listeners = [
        parse_address(text.partition("://")[2]) for text in (config.http_addrs + config.https_addrs if config else ())
    ]
    counts = _established({listener.port for listener in listeners if listener} or {address.port or 0})
    if not counts:
        return skipped(_NAME, "none to the Consul agent is visible from here")
    [(source, count)] = counts.most_common(1)
    known = config.http_max_conns_per_client if config else None
    if known is not None and known <= 0:
        return ok(_NAME, f"{source} holds {count} to Consul, which sets no limit")
    limit = known or _DEFAULT_LIMIT
    detail = f"{source} holds {count} to Consul, whose limit is {limit}" + ("" if known else " by default")
    if count < limit * _NEAR:
        return ok(_NAME, detail)
    full = count > limit - CONNECTIONS / 2
    if full:
        detail += ": templates hang, and Nomad cannot register or deregister"
    # A deployment runs the old tasks and the new ones side by side.
    raised = math.ceil(2 * max(count, limit) / 100) * 100
    fix = (
        f"set limits {{ http_max_conns_per_client = {raised} }} on this Consul agent and run `consul reload`; "
        "each task's templates hold one connection for each key or service that they read, so allow twice "
        "their sum, and keep the agent's LimitNOFILE above that"
    )
    return Check(_NAME, Status.FAULT if full else Status.WARNING, detail, fix)


def _established(ports: set[int]) -> Counter[str]:
    """By the caller's address, the connections that this host has accepted on these ports."""
    counts: Counter[str] = Counter()
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for row in Path("/proc/self/net", table).read_text().splitlines()[1:]:
                _, local, remote, state, _ = row.split(maxsplit=4)
                if state == _ESTABLISHED and int(local.rpartition(":")[2], 16) in ports:
                    counts[_host(remote.partition(":")[0])] += 1
    return counts


def _host(text: str) -> str:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    packed = b"".join(int(text[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(text), 8))
    address = ipaddress.ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address)
