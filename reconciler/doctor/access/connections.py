"""Consul's limit on connections from one address, which Nomad's templates use up."""

import math
from urllib.parse import urlsplit

from reconciler.clients.diagnosis import ConsulAgentWithLimits, ConsulLimits
from reconciler.clients.http.rate_limits import CONNECTIONS
from reconciler.doctor.check import CheckResult, fault, ok, skipped, warning
from reconciler.host.ports import own_addresses
from reconciler.host.sockets import connections_by_peer
from reconciler.model.address import parse_address
from reconciler.model.read import Found

_DEFAULT_LIMIT = 200
_WARN_AT_SHARE = 0.8
_NAME = "connections"
_EFFECT = "templates hang, and Nomad cannot register or deregister"


def check_connections(url: str, agent: ConsulAgentWithLimits | None, *, answers: bool) -> CheckResult:
    """Counts this host's sockets, since an agent at its limit does not answer."""
    address, config = urlsplit(url), agent.debug_config if agent else ConsulLimits()
    if address.scheme != "unix" and own_addresses([address.hostname or ""]) == Found(frozenset()):
        return skipped(_NAME, "connections can only be counted on the Consul agent's own host")
    listeners = (parse_address(text.partition("://")[2]) for text in config.http_addrs + config.https_addrs)
    counts = connections_by_peer({listener.port for listener in listeners if listener} or {address.port or 0})
    if not counts:
        return skipped(_NAME, "no connection to the Consul agent is visible from here")
    [(source, count)] = counts.most_common(1)
    holds, limit = f"{source} holds {count} to Consul", config.http_max_conns_per_client
    if limit is None:
        if answers or count < _DEFAULT_LIMIT - CONNECTIONS:
            return skipped(_NAME, f"{holds}, which did not say what its http_max_conns_per_client is")
        return fault(_NAME, f"{holds}, which takes no more: {_EFFECT}", _raise_limit(count))
    if limit <= 0:
        return ok(_NAME, f"{holds}, which sets no limit")
    if count > limit:  # Some releases go on reporting the limit that they started with.
        return ok(_NAME, f"{holds}, whose limit has been raised from {limit} by a reload")
    detail = f"{holds}, whose limit is {limit}"
    near = warning(_NAME, f"{detail}; at the limit, {_EFFECT}", _raise_limit(limit))
    return ok(_NAME, detail) if count < limit * _WARN_AT_SHARE else near


def _raise_limit(limit: int) -> str:
    """Advises twice the limit, since a deployment runs the old tasks and the new ones side by side."""
    return (
        f"set limits {{ http_max_conns_per_client = {math.ceil(2 * limit / 100) * 100} }} on this Consul agent and "
        "reload it (SIGHUP); each task's templates hold one connection for each key or service that they read, so "
        "allow twice their sum, and keep the agent's LimitNOFILE above that"
    )
