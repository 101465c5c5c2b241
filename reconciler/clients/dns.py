"""One question to a Consul agent's DNS: whether a name has any record."""

import asyncio
import re
import secrets
import socket
import struct

from reconciler.model.address import Address
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
_HEADER = struct.Struct("!6H")
_SRV_IN = struct.pack("!2H", 33, 1)  # An A record is lacking also for a service at an IPv6 address or a host name.
_NO_ERROR, _NO_SUCH_NAME = 0, 3
_TIMEOUT = 1.0


async def resolves(server: Address, service: str, domain: str) -> FoundOrUnknown[bool]:
    labels = [service, "service", *domain.strip(".").split(".")]
    if not all(map(_LABEL.fullmatch, labels)):
        return Unknown(Fault.LOCAL, "its name is not one that DNS can ask for")
    number, loop = secrets.randbits(16), asyncio.get_running_loop()
    name = b"".join(bytes([len(label)]) + label.encode() for label in [*labels, ""])
    try:
        with socket.socket(socket.AF_INET6 if ":" in server.host else socket.AF_INET, socket.SOCK_DGRAM) as connection:
            connection.setblocking(False)
            async with asyncio.timeout(_TIMEOUT):
                await loop.sock_connect(connection, server)
                connection.send(_HEADER.pack(number, 0, 1, 0, 0, 0) + name + _SRV_IN)
                answered, flags, _, records, _, _ = _HEADER.unpack_from(await loop.sock_recv(connection, 512))
    except (OSError, struct.error):
        return Unknown(Fault.UNREACHABLE, f"the agent's DNS at {server} does not answer")
    if answered != number or flags & 15 not in {_NO_ERROR, _NO_SUCH_NAME}:
        return Unknown(Fault.UNREACHABLE, f"the agent's DNS at {server} answers with the error {flags & 15}")
    return Found(records > 0)
