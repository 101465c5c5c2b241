"""Consul's sessions, and the keys that they lock."""

from pydantic import Base64Bytes

from reconciler.clients.api import segment
from reconciler.clients.consul import FROM_THE_LEADER, Consul, key_path, rule
from reconciler.model.mode import HeldLock
from reconciler.model.payload import Payload
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Read, Unknown

KEY_PREFIX = "consul-reconciler/leader/"
SESSION_WRITE = 'session_prefix "" { policy = "write" }'
SESSION_TTL = 10  # Consul's default minimum. It may wait twice as long before it ends a session.


class LockedKey(Payload):
    session: str = ""
    value: Base64Bytes | None = None


class _Session(Payload):
    id: str
    name: str = ""


def _needs(key: str) -> str:
    return rule("key_prefix", KEY_PREFIX, "write") if key.startswith(KEY_PREFIX) else rule("key", key, "write")


async def create_session(consul: Consul, name: str) -> FoundOrUnknown[str]:
    # A lock delay would let an old holder's writes finish. None is needed, because those writes check the lock.
    body = {"Name": name, "TTL": f"{SESSION_TTL}s", "LockDelay": "1ms", "Behavior": "delete"}
    path = "/v1/session/create"
    read = consul.decode(await consul.send("PUT", path, body=body), path, _Session, SESSION_WRITE)
    return Found(read.value.id) if isinstance(read, Found) else read


async def find_session(consul: Consul, name: str) -> FoundOrUnknown[str]:
    """Returns the ID of the session with this name, or "" if there is none."""
    read = await consul.get("/v1/session/list", list[_Session], needs=SESSION_WRITE, query=FROM_THE_LEADER)
    return Found(next((s.id for s in read.value if s.name == name), "")) if isinstance(read, Found) else read


async def renew_session(consul: Consul, session: str) -> Read[object]:
    answer = await consul.send("PUT", f"/v1/session/renew/{segment(session)}")
    if not isinstance(answer, Unknown) and answer.status == 404:
        return Absent()
    return consul.decode(answer, "/v1/session/renew", list[_Session], SESSION_WRITE)


async def destroy_session(consul: Consul, session: str) -> None:
    """If this fails, the session expires."""
    await consul.send("PUT", f"/v1/session/destroy/{segment(session)}", timeout=2)


async def read_lock(consul: Consul, key: str) -> FoundOrUnknown[LockedKey]:
    read = await consul.find(
        key_path(key),
        tuple[LockedKey],
        needs=_needs(key),
        absent=lambda answer: consul.index(answer) > 0,
        query=FROM_THE_LEADER,
    )
    return read if isinstance(read, Unknown) else Found(read.value[0] if isinstance(read, Found) else LockedKey())


async def acquire(consul: Consul, held_lock: HeldLock, value: bytes) -> FoundOrUnknown[bool]:
    answer = await consul.send("PUT", key_path(held_lock.key), {"acquire": held_lock.session}, value)
    return consul.decode(answer, key_path(held_lock.key), bool, _needs(held_lock.key))


async def check_lock_is_held(consul: Consul, held_lock: HeldLock) -> Unknown | None:
    """For writes that cannot share a transaction with the check."""
    read = await read_lock(consul, held_lock.key)
    if isinstance(read, Found) and read.value.session != held_lock.session:
        cause = f"the lock {held_lock.key} is no longer held"
        return Unknown(Fault.DENIED, cause, "its new holder takes over", "consul")
    return read if isinstance(read, Unknown) else None
