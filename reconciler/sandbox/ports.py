"""Loopback ports that no other sandbox on this machine uses, and that the kernel never hands out by itself."""

import random
import socket
from collections.abc import Iterator
from pathlib import Path

from reconciler.sandbox.wait import SandboxError

BLOCK = 100
# Consul numbers its sidecars from 21000.
_STARTS = (*range(10000, 21000, BLOCK), *range(21300, 65400, BLOCK))


class Ports:
    """Holds blocks of ports. The lock on each is an abstract socket, which the kernel frees when its owner dies."""

    def __init__(self) -> None:
        self._locks: list[socket.socket] = []
        self._spare: Iterator[int] = iter(())

    def one(self) -> int:
        while (port := next(self._spare, None)) is None:
            self._spare = iter(self.block())
        return port

    def block(self) -> range:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        starts = [start for start in _STARTS if start + BLOCK <= low or start > high] or list(_STARTS)
        random.SystemRandom().shuffle(starts)
        for start in starts:
            block = range(start, start + BLOCK)
            lock = socket.socket(socket.AF_UNIX)
            if _binds(lock, f"\0consul-reconciler-sandbox-{start}") and all(map(_is_free, block)):
                self._locks.append(lock)
                return block
            lock.close()
        raise SandboxError("no block of free ports is left; stop some other sandboxes")

    def close(self) -> None:
        while self._locks:
            self._locks.pop().close()


def _binds(sock: socket.socket, address: str | tuple[str, int]) -> bool:
    try:
        sock.bind(address)
    except OSError:
        return False
    return True


def _is_free(port: int) -> bool:
    with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        return _binds(tcp, ("127.0.0.1", port)) and _binds(udp, ("127.0.0.1", port))
