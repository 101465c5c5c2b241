import socket
import subprocess
import sys
from contextlib import ExitStack

from reconciler.host.sockets import open_ports

A_BUSY_RESOLVER = """
import socket, time
print(flush=True)
while True:
    with socket.socket(type=socket.SOCK_DGRAM) as query:
        query.bind(("127.0.0.1", 0))
        time.sleep(0.001)
    time.sleep(0.001)
"""


def test_no_udp_socket_is_missed_while_others_come_and_go():
    with ExitStack() as stack:
        # More than fit into one page of /proc/net/udp.
        steady = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(80)]
        for sock in steady:
            sock.bind(("127.0.0.1", 0))
        resolver = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", A_BUSY_RESOLVER], stdout=subprocess.PIPE)
        )
        stack.callback(resolver.kill)
        resolver.stdout.readline()
        ports = {sock.getsockname()[1] for sock in steady}

        assert all(ports <= open_ports().value for _ in range(100))
