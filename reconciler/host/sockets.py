"""This host's sockets, as the kernel lists them in /proc."""

import ipaddress
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from reconciler.host.boot import boot_id
from reconciler.model.address import WILDCARDS, Address
from reconciler.model.network import Namespace
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

_NET = Path("/proc/thread-self/net")
_LISTEN, _ESTABLISHED = "0A", "01"
_TCP, _UDP = ("tcp", "tcp6"), ("udp", "udp6")
_UDP_READS = 4
# Once its module is loaded, the kernel puts each of these into every namespace.
_TUNNELS = {"tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"}


class _Socket(NamedTuple):
    port: int
    peer: str
    state: str
    inode: str
    host: str
    user: str


def open_ports() -> FoundOrUnknown[frozenset[int]]:
    """The ports of listening TCP sockets and of all UDP sockets."""
    try:
        # A read skips rows when other sockets close meanwhile. A dial makes up for that with TCP, and nothing with UDP.
        udp = (socket for table in _UDP * _UDP_READS for socket in _sockets(table))
        return Found(frozenset(socket.port for socket in (*_listening(), *udp)))
    except OSError as error:
        return _unreadable(error)


def listeners(port: int) -> frozenset[str]:
    """Returns an ID for each socket that listens on the port, if visible. A restarted program has new IDs."""
    with suppress(OSError):
        return frozenset(f"{boot_id()}/{socket.inode}" for socket in _listening() if socket.port == port)
    return frozenset()


def users_listening_at(address: Address) -> FoundOrUnknown[frozenset[str]]:
    """The user IDs of the TCP sockets that are bound to exactly this address."""
    # Go binds 0.0.0.0 as ::.
    hosts = WILDCARDS if address.host in WILDCARDS else {address.host}
    try:
        return Found(frozenset(s.user for s in _listening() if s.port == address.port and _host(s.host) in hosts))
    except OSError as error:
        return _unreadable(error)


def connections_by_peer(ports: set[int]) -> Counter[str]:
    """The connections that this host has accepted on these ports; none if they cannot be seen."""
    with suppress(OSError):
        sockets = (socket for table in _TCP for socket in _sockets(table))
        return Counter(_host(s.peer) for s in sockets if s.state == _ESTABLISHED and s.port in ports)
    return Counter()


def namespace_of(pid: int | None = None) -> Namespace | None:
    """The network of that process, or of this one. Any user may read it. None if the process has ended."""
    net = _NET if pid is None else Path(f"/proc/{pid}/net")
    try:
        interfaces = frozenset(row.partition(":")[0].strip() for row in (net / "dev").read_text().splitlines()[2:])
        listening = frozenset(Address(_host(socket.host), socket.port) for socket in _listening(net))
        udp = frozenset(socket.port for table in _UDP * _UDP_READS for socket in _sockets(table, net))
    except OSError:
        return None
    return Namespace(interfaces - _TUNNELS, listening, udp)


def _unreadable(error: OSError) -> Unknown:
    return Unknown(Fault.LOCAL, f"this host's sockets cannot be listed: {error.strerror}")


def _listening(net: Path | None = None) -> Iterator[_Socket]:
    for table in _TCP:  # Listeners come first, and a busy host has a hundred thousand connections.
        yield from takewhile(lambda socket: socket.state == _LISTEN, _sockets(table, net))


def _sockets(table: str, net: Path | None = None) -> Iterator[_Socket]:
    path = (net or _NET) / table
    if table.endswith("6") and not path.exists():  # A kernel without IPv6.
        return
    with path.open() as rows:
        next(rows, None)
        for fields in map(str.split, rows):
            host, _, port = fields[1].partition(":")
            yield _Socket(int(port, 16), fields[2].partition(":")[0], fields[3], fields[9], host, fields[7])


def _host(text: str) -> str:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    packed = b"".join(int(text[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(text), 8))
    address = ipaddress.ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address)
