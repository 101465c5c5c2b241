"""Parses and formats `host:port` as Go does."""

import ipaddress
from enum import Enum
from typing import NamedTuple

WILDCARDS = frozenset({"0.0.0.0", "::"})


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Dial(Enum):
    """What came of a connection to an address. The value says it after the address."""

    ACCEPTED = "accepts connections"
    REFUSED = "is closed"
    NO_TCP = "may serve UDP"  # TCP was refused, and a datagram was not.
    FAILED = "does not answer"
    UNTRIED = "could not be tried from here"  # As with no route, or no free file descriptor.


def parse_address(text: str) -> Address | None:
    host, colon, port = text.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        return None
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    if "[" in host or "]" in host or (":" in host) != bracketed:
        return None
    return Address(host, int(port))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
