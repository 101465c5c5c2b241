"""Keeps one answer of Vault's up to date. Vault has no watches, so each answer has a time at which it is due."""

import logging
import math
import random
import time
from dataclasses import dataclass
from typing import Any

import msgspec

from reconciler.clients.templates.query import Kind, Query
from reconciler.clients.vault import KV_MOUNTS, Secret, Vault
from reconciler.jobs.templates.data.kept_leases import KeptLeases
from reconciler.model.back_off import BackOff
from reconciler.model.jobs.nomad_job import digest
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Unknown

log = logging.getLogger(__name__)

_FIRST_RETRY, _MAX_RETRY = 1.0, 30.0
_WITHOUT_LEASE = 300.0  # As in Nomad. Outside KV, each read may make a new value, and so signal the task.


@dataclass
class _Lease:
    id: str
    seconds: int
    renewable: bool
    ends: float
    token: FoundOrUnknown[str]  # Vault revokes the lease when this token ends.


class _StaticRole(msgspec.Struct):
    last_vault_rotation: str
    ttl: int  # Seconds until Vault rotates the password.


class FollowedSecret:
    def __init__(self, vault: Vault, query: Query, kept: KeptLeases | None, *, dry_run: bool) -> None:
        self._vault, self._query, self._kept, self._dry_run = vault, query, kept, dry_run
        self._answer: Any = None  # The last good one. It returns after an outage, if its lease has lasted.
        self._lease: _Lease | None = None
        self._due_at, self._retry = 0.0, BackOff(_FIRST_RETRY, min(_MAX_RETRY, vault.interval))
        self._token: FoundOrUnknown[str] | None = None  # At the last attempt.

    def is_due(self, token: FoundOrUnknown[str]) -> bool:
        return time.monotonic() >= self._due_at or token != self._token

    async def refresh(self) -> Any:
        """Returns the answer, None for a secret that does not exist, or Unknown."""
        first, self._token, started = self._token is None, self._vault.token(), time.monotonic()
        left = self._resume() if first else None
        wait = left or await self._renew(started) or await self._read(started, self._token)
        if isinstance(wait, Unknown):
            left = self._lease.ends - time.monotonic() if self._lease else 0.0
            self._due_at = time.monotonic() + min(self._retry.next(), left / 2 if left > _FIRST_RETRY else math.inf)
            return wait
        self._due_at = started + wait
        self._retry.reset()
        self._keep()
        return self._answer

    def drop(self) -> None:
        if self._kept and self._lease:
            self._kept.drop(self._name())

    def _name(self) -> str:
        token = self._token.value if isinstance(self._token, Found) else ""
        return digest(token, self._query.name, repr(self._query.parameters))

    def _keep(self) -> None:
        if self._kept and (lease := self._lease):
            ends = time.time() + lease.ends - time.monotonic()
            fields = {"id": lease.id, "seconds": lease.seconds, "renewable": lease.renewable, "ends": ends}
            self._kept.save(self._name(), fields | {"answer": self._answer})

    def _resume(self) -> float | None:
        """Takes up the lease of an earlier run. Returns the seconds until it is due, unless it is due now."""
        if not (self._kept and self._token and (kept := self._kept.load(self._name()))):
            return None
        left, self._answer = kept["ends"] - time.time(), kept["answer"]
        self._lease = _Lease(kept["id"], kept["seconds"], kept["renewable"], time.monotonic() + left, self._token)
        spare = left - kept["seconds"] / 4
        return spare if spare > 0 and not kept["renewable"] else None

    async def _renew(self, now: float) -> float | Unknown | None:
        """Returns the seconds until it is due again, or None if the secret must be read."""
        lease = self._lease
        if not lease or not lease.renewable or lease.token != self._token or now >= lease.ends:
            return None
        renewed = await self._vault.renew(lease.id, lease.seconds)
        if isinstance(renewed, Unknown):
            if renewed.fault is Fault.UNREACHABLE and time.monotonic() < lease.ends - lease.seconds / 5:
                return renewed
            log.warning("cannot renew a lease; reading the secret again", extra={"cause": str(renewed)})
            return None
        # Less than was asked for means that it has reached its max_ttl.
        lease.ends, lease.renewable = now + renewed.value, renewed.value >= lease.seconds
        return _before_the_end(renewed.value, renewable=lease.renewable)

    async def _read(self, now: float, token: FoundOrUnknown[str]) -> float | Unknown:
        query, interval = self._query, self._vault.interval
        if query.kind is Kind.SECRETS:
            names = await self._vault.names(query.name)
            if isinstance(names, Unknown):
                return names
            self._answer = names.value
            return interval
        read = await self._vault.read(query.name, dict(query.parameters), dry_run=self._dry_run)
        if isinstance(read, Unknown):
            return read
        if isinstance(read, Absent):
            self._answer = self._lease = None
            return min(interval, _MAX_RETRY)
        secret = read.value
        answer = msgspec.structs.asdict(secret) | {"data": bytes(secret.data).decode(errors="replace")}
        if not self._answer or self._answer | {"request_id": secret.request_id} != answer:
            self._answer = answer
        if secret.lease_id and secret.lease_duration:
            seconds = secret.lease_duration
            self._lease = _Lease(secret.lease_id, seconds, secret.renewable, now + seconds, token)
            return _before_the_end(seconds, renewable=secret.renewable)
        self._lease = None
        return _without_lease(secret, interval)


def _before_the_end(seconds: float, *, renewable: bool) -> float:
    """A renewal changes nothing for the task, so it comes early. A new secret signals the task, so it comes late."""
    return seconds * (random.uniform(0.4, 0.5) if renewable else random.uniform(0.7, 0.8))


def _without_lease(secret: Secret, interval: float) -> float:
    advised = _before_the_end(secret.lease_duration, renewable=False) or math.inf
    if secret.mount_type in KV_MOUNTS:
        return min(interval, advised)
    try:
        return min(interval, max(msgspec.json.decode(secret.data, type=_StaticRole).ttl, 0) + 1)
    except ValueError:
        return min(max(interval, _WITHOUT_LEASE), advised)
