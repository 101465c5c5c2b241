"""The lock that chooses the active replica in cluster scope. Each delete checks it, so timing here is not critical."""

import asyncio
import logging
import os
import socket
import time
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from reconciler.clients import consul_locks
from reconciler.clients.consul import Consul
from reconciler.clients.consul_locks import KEY_PREFIX, SESSION_TTL, LockedKey
from reconciler.clients.nomad import Nomad, Region
from reconciler.daemon.context import DaemonContext
from reconciler.host.waiting import happens
from reconciler.model.mode import HeldLock
from reconciler.model.read import Absent, Fault, Found, Unknown

log = logging.getLogger(__name__)

_RENEW_INTERVAL = SESSION_TTL / 3


class _Holder(BaseModel):
    """The key's value."""

    replica: str
    nomad_servers: list[str]


def _holder(lock: LockedKey) -> _Holder | None:
    try:
        return _Holder.model_validate_json(lock.value or b"")
    except ValidationError:
        return None


class Lock:
    def __init__(self, context: DaemonContext, consul: Consul, nomad: Nomad) -> None:
        self._context, self._consul, self._nomad = context, consul, nomad
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._region: Region | Unknown = Unknown(Fault.UNREACHABLE, "Nomad has not named its region yet")
        self._session = ""
        self._session_name = f"consul-reconciler {self._name} {uuid4()}"  # Containers can share a host name and a PID.
        self._session_may_exist = False  # The request that creates it got no clear answer.
        self._held: HeldLock | None = None
        self._held_until = 0.0
        self._leader = ""  # Another replica's name.
        self._changed = asyncio.Event()
        self.tried = asyncio.Event()

    @property
    def held_lock(self) -> HeldLock | None:
        """None while this replica stands by."""
        return self._held if time.monotonic() < self._held_until else None

    async def keep(self) -> None:
        try:
            await self._read_region()
            async with asyncio.TaskGroup() as tasks:  # Two tasks, so that a hung Nomad cannot block the renewal.
                tasks.create_task(self._follow_region(), name="region")
                tasks.create_task(self._contend(), name="lock")
        finally:
            self._context.status.lead("")  # The next configuration may need no lock.
            if self._session:
                await consul_locks.destroy_session(self._consul, self._session)

    async def _read_region(self) -> None:
        read = await self._nomad.region()
        if isinstance(read, Found) and read.value != self._region:
            self._region = read.value
            self._changed.set()
        elif isinstance(read, Unknown) and isinstance(self._region, Unknown):
            self._region = read

    async def _follow_region(self) -> None:
        while True:
            await asyncio.sleep(1 if self._context.status.lock_problem else SESSION_TTL)
            await self._read_region()

    async def _contend(self) -> None:
        status, last = self._context.status, None
        while True:
            self._changed.clear()
            problem = await self._renew_or_acquire()
            state = (self.held_lock, self._leader, problem)
            if state != last:
                last = state
                if self.held_lock:
                    status.lead(self._name)
                else:
                    status.stand_by(self._leader, problem)
                if problem:
                    level = logging.INFO if problem.fault is Fault.UNREACHABLE else logging.ERROR  # Passes log outages.
                    log.log(level, "cannot keep the lock", extra={"cause": problem.cause, "fix": problem.fix})
                self._context.wake.set()
            self.tried.set()
            await happens(self._changed, _RENEW_INTERVAL)

    async def _renew_or_acquire(self) -> Unknown | None:
        consul, region, started = self._consul, self._region, time.monotonic()
        if isinstance(region, Unknown):
            return region
        key = self._context.settings.cluster.lock_key or KEY_PREFIX + region.name
        self._context.watches.follow(self._changed.set, [consul.key_topic(key)])

        if self._session_may_exist:
            found = await consul_locks.find_session(consul, self._session_name)
            if isinstance(found, Unknown):
                return found
            self._session, self._session_may_exist = found.value, False
        if self._session:
            renewed = await consul_locks.renew_session(consul, self._session)
            if isinstance(renewed, Unknown):
                return renewed
            if isinstance(renewed, Absent):
                self._session, self._held = "", None
        lock = await consul_locks.read_lock(consul, key)
        if isinstance(lock, Unknown):
            return lock
        if lock.value.session not in {"", self._session}:
            return self._stand_by(key, lock.value, region)

        value = _Holder(replica=self._name, nomad_servers=sorted(region.servers)).model_dump_json().encode()
        if not lock.value.session:
            self._held, self._leader = None, ""
            if lock.value.value and not _holder(lock.value):  # Taking it would overwrite it, and later delete it.
                return Unknown(Fault.LOCAL, f"the key {key} holds other data", "name a free key in cluster.lock_key")
        if not lock.value.session or lock.value.value != value:
            taken = await self._take(key, value)
            if taken != Found(True):  # If another replica was faster, the watch says so.
                return taken if isinstance(taken, Unknown) else None
        if self._held is None:
            log.info("took the lock", extra={"key": key})
        self._held, self._held_until = HeldLock(key, self._session), started + SESSION_TTL
        return None

    async def _take(self, key: str, value: bytes) -> Found[bool] | Unknown:
        if not self._session:
            session = await consul_locks.create_session(self._consul, self._session_name)
            if isinstance(session, Unknown):
                self._session_may_exist = session.fault is not Fault.DENIED
                return session
            self._session = session.value
        return await consul_locks.acquire(self._consul, HeldLock(key, self._session), value)

    def _stand_by(self, key: str, lock: LockedKey, region: Region) -> Unknown | None:
        holder = _holder(lock) or _Holder(replica="another program", nomad_servers=[])
        if holder.replica != self._leader:
            log.info("standing by", extra={"key": key, "leader": holder.replica})
        self._held, self._leader = None, holder.replica
        if holder.nomad_servers and region.servers and region.servers.isdisjoint(holder.nomad_servers):
            cause = f"the lock {key} is held by {holder.replica} for another Nomad cluster, so this one is not cleaned"
            return Unknown(Fault.LOCAL, cause, f"give each cluster its own cluster.lock_key, as in {KEY_PREFIX}NAME")
        return None
