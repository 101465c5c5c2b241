"""What a host shows of the way from an advertised address to a task."""

from typing import NamedTuple

from reconciler.model.address import Address, Dial
from reconciler.model.read import Fault, FoundOrUnknown, Unknown

NOT_READ = Unknown(Fault.LOCAL, "it was not read")


class Namespace(NamedTuple):
    """A network namespace: the host's, or a task's."""

    interfaces: frozenset[str]
    listening: frozenset[Address]  # TCP.
    udp: frozenset[int]


class NatRule(NamedTuple):
    """A port that the CNI `portmap` plugin forwards."""

    allocation: str
    chain: str
    host: str  # "" for every address.
    port: int


class Network(NamedTuple):
    dial: Dial = Dial.UNTRIED
    on_this_host: bool | None = None  # Whether the host has the address. None from another host.
    host: Namespace | None = None
    tasks: tuple[Namespace, ...] = ()  # Those of the tasks whose processes show.
    rules: FoundOrUnknown[tuple[NatRule, ...]] = NOT_READ  # In the order in which they match.
