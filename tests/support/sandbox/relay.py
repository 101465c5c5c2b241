"""A TCP relay in front of a Nomad server's RPC port, which can cut single clients off.

Clients learn the server's address from the server, so all of them dial this one relay. It tells them apart by the
process that owns the other end of each connection.
"""

import contextlib
import select
import socket
import socketserver
import threading
from pathlib import Path

from reconciler.sandbox.agent import LOOPBACK
from tests.support.sandbox.agent import AgentProcess


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, port: int, target_port: int) -> None:
        super().__init__((LOOPBACK, port), socketserver.BaseRequestHandler)
        self.port = port
        self.cut_off: frozenset[AgentProcess] = frozenset()
        self._target_port = target_port
        threading.Thread(target=self.serve_forever, args=(0.1,), name="relay", daemon=True).start()

    def finish_request(self, request: socket.socket | tuple[bytes, socket.socket], client_address: object) -> None:
        assert isinstance(request, socket.socket)
        with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, self._target_port)) as server:
            other = {request: server, server: request}
            allowed: frozenset[AgentProcess] = frozenset()
            while True:
                readable = select.select(list(other), [], [], 0.2)[0]
                cut_off = self.cut_off
                if cut_off != allowed:
                    if any(_owns(agent, request.getpeername()[1], self.port) for agent in cut_off):
                        return
                    allowed = cut_off
                for side in readable:
                    if not (data := side.recv(65536)):
                        return
                    other[side].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    other[side].sendall(data)

    def close(self) -> None:
        self.shutdown()
        self.server_close()


def _owns(agent: AgentProcess, local_port: int, remote_port: int) -> bool:
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    ends = (f"{local_port:04X}", f"{remote_port:04X}")
    names = {f"socket:[{row[9]}]" for row in rows if (row[1][-4:], row[2][-4:]) == ends}
    for descriptor in Path(f"/proc/{agent.pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if str(descriptor.readlink()) in names:
                return True
    return False
