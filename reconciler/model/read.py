"""The result of any read. A failed or filtered read is a value of its own, never an empty one."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, TypeAlias, TypeVar

import msgspec

from reconciler.model.errors import ReconcilerError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Fault(StrEnum):
    UNREACHABLE = "unreachable"  # No connection, no answer in time, no leader, or overloaded.
    TLS = "tls"
    TOKEN = "token"  # Unknown, expired or unreadable.
    DENIED = "denied"  # The token is valid and lacks a right.
    BAD_ANSWER = "bad_answer"
    CLASH = "node_clash"  # Another Consul agent has this one's node name.
    LOCAL = "local"  # A file, process or socket of this host.


class Found(msgspec.Struct, Generic[T_co], frozen=True):  # A frozen dataclass is ten times as slow to make.
    value: T_co
    index: int = 0
    filtered: bool = False  # Consul 1.11 and later say so when ACLs shortened a list.


@dataclass(frozen=True, slots=True)
class Absent:
    """The agent or server that would know answered that the thing does not exist."""

    index: int = 0


@dataclass(frozen=True, slots=True)
class Unknown:
    fault: Fault
    cause: str
    fix: str = ""
    source: str = ""  # "consul" or "nomad" when an agent was asked.
    needs: str = ""  # The ACL rule that the token lacks, when that is the fix.

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}" if self.fix else self.cause


Read: TypeAlias = Found[T] | Absent | Unknown
FoundOrUnknown: TypeAlias = Found[T] | Unknown  # For what cannot be absent.


def require(read: FoundOrUnknown[T]) -> T:
    """Returns the value, or raises ReconcilerError. For commands that cannot continue without it."""
    if isinstance(read, Unknown):
        raise ReconcilerError(str(read))
    return read.value
