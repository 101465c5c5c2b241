"""Looks up a task's `user` on this host."""

import asyncio
import grp
import os
import pwd

from reconciler.host.child_processes import User
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown


async def find_user(written: str) -> FoundOrUnknown[User | None]:
    """Takes `user` or `user:group`, as names or numbers. Finds None if the task names no user."""
    if not written:
        return Found(None)
    try:
        return Found(await asyncio.to_thread(_user, *written.split(":", 1)))  # The lookup may ask a directory server.
    except (KeyError, OverflowError):
        return Unknown(Fault.LOCAL, f"this host has no user {written!r}", "create it, or correct the task's `user`")


def _user(name: str, group: str = "") -> User:
    gid = _id(group) if group.isdecimal() else grp.getgrnam(group).gr_gid if group else None
    if name.isdecimal() and gid is not None:
        return User(_id(name), gid, (), {})
    entry = pwd.getpwuid(_id(name)) if name.isdecimal() else pwd.getpwnam(name)
    gid = entry.pw_gid if gid is None else gid
    env = {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}
    return User(entry.pw_uid, gid, tuple(os.getgrouplist(entry.pw_name, gid)), env)


def _id(digits: str) -> int:
    if len(digits) > 10 or int(digits) >= 2**32 - 1:  # The kernel takes the last as "leave it as it is".
        raise OverflowError
    return int(digits)
