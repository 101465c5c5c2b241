"""This host's addresses and bridges, and whether an address accepts a connection."""

import asyncio
import errno
import ipaddress
import re
import socket
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from reconciler.model.address import Address, Dial
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

_NET = Path("/proc/thread-self/net")
_NO_ANSWER = {errno.EHOSTUNREACH, errno.EHOSTDOWN}  # As for a dead host on the same network.
_DIAL_TIMEOUT = 1.0
_UNNOTICED_AT_ONCE = 32  # The kernel holds the last packet back for only 0.2 s.
DIALS_AT_ONCE = 256  # A quarter of the usual limit on open files.


def own_addresses(hosts: Iterable[str]) -> FoundOrUnknown[frozenset[str]]:
    """Returns those of `hosts` that are this host's addresses. Names are not resolved, and so never match."""
    try:
        configured = _configured_addresses()
    except OSError as error:
        return Unknown(Fault.LOCAL, f"this host's addresses cannot be listed: {error.strerror}")
    own = set()
    for host in set(hosts):
        with suppress(ValueError):
            address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
            if address.is_loopback or address.is_unspecified or address in configured:
                own.add(host)
    return Found(frozenset(own))


def _configured_addresses() -> set[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """Reads /proc. A test by binding would not work: load balancers run with ip_nonlocal_bind."""
    addresses: set[ipaddress.IPv4Address | ipaddress.IPv6Address] = set()
    routes = (_NET / "fib_trie").read_text()
    addresses.update(map(ipaddress.IPv4Address, re.findall(r"-- (\S+)\n(?: +/.*\n)*? +/32 host LOCAL", routes)))
    with suppress(FileNotFoundError):  # A kernel without IPv6.
        rows = (_NET / "if_inet6").read_text().splitlines()
        addresses.update(ipaddress.IPv6Address(bytes.fromhex(row[:32])) for row in rows)
    return addresses


def on_own_bridges(hosts: Iterable[str]) -> FoundOrUnknown[frozenset[str]]:
    """Returns those of `hosts` that are on a bridge with no gateway, as containers' own IPv4 addresses are."""
    try:
        routes = [row.split() for row in (_NET / "route").read_text().splitlines()[1:]]
    except OSError as error:
        return Unknown(Fault.LOCAL, f"this host's routes cannot be listed: {error.strerror}")
    uplinks = {device for device, _, gateway, *_ in routes if int(gateway, 16)}
    networks = [
        (socket.ntohl(int(row[1], 16)), socket.ntohl(int(row[7], 16)))
        for row in routes
        if row[0] not in uplinks and int(row[7], 16) and Path("/sys/class/net", row[0], "bridge").is_dir()
    ]
    bridged = set()
    for host in set(hosts):
        with suppress(ValueError):
            if any(int(ipaddress.IPv4Address(host)) & mask == network for network, mask in networks):
                bridged.add(host)
    return Found(frozenset(bridged))


async def dial(
    addresses: Iterable[Address], timeout: float = _DIAL_TIMEOUT, udp: bool = False, *, unnoticed: bool = False
) -> dict[Address, Dial]:
    """With `udp` it sends an empty datagram. A closed port refuses that, and an open one need not answer.

    `unnoticed` is for live services. It holds back the handshake's last packet and sends a reset instead, as HAProxy's
    checks do, so the program is never handed a connection. MySQL would block a host after a hundred empty ones.
    """
    loop, kind = asyncio.get_running_loop(), socket.SOCK_DGRAM if udp else socket.SOCK_STREAM
    slots = asyncio.Semaphore(_UNNOTICED_AT_ONCE if unnoticed else DIALS_AT_ONCE)

    async def one(address: Address) -> tuple[Address, Dial]:
        async with slots:
            try:
                with socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET, kind) as connection:
                    connection.setblocking(False)
                    if unnoticed:
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
                        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    async with asyncio.timeout(timeout):
                        await loop.sock_connect(connection, address)
                        if udp:
                            connection.send(b"")
                            await loop.sock_recv(connection, 1)
            except ConnectionRefusedError:
                return address, Dial.REFUSED
            except TimeoutError:
                return address, Dial.FAILED
            except OSError as error:
                return address, Dial.FAILED if error.errno in _NO_ANSWER else Dial.UNTRIED
            except OverflowError:
                return address, Dial.UNTRIED
            return address, Dial.ACCEPTED

    return dict(await asyncio.gather(*map(one, addresses)))


async def with_udp(dialled: Mapping[Address, Dial], addresses: Iterable[Address]) -> dict[Address, Dial]:
    """Tries those that refused TCP. A host refuses only a few datagrams a second, so give the same order each time."""
    udp = await dial([address for address in addresses if dialled.get(address) is Dial.REFUSED], udp=True)
    return {**dialled, **{address: Dial.NO_TCP for address, result in udp.items() if result is not Dial.REFUSED}}
