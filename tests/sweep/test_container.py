"""Where the host's ports are not visible, every port looks closed. No row may take that for evidence.

The container is a network namespace that reaches the agents through unix sockets. It gets a copy of the host's state,
so it knows that the ports were once open and the client once up: all that a removal needs besides a closed port.
"""

import shutil
import socket
import socketserver
import threading
from contextlib import ExitStack, closing, suppress

import pytest

from tests.support.namespace import Namespace
from tests.support.sandbox.jobs import web_job

HELD = {("hold", "unconfirmed")}


def pour(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def unix_socket_to(agent, stack):
    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", agent.port)) as target:
                threading.Thread(target=pour, args=(self.request, target), daemon=True).start()
                pour(target, self.request)

    path = agent.folder / "relay.sock"
    server = stack.enter_context(socketserver.ThreadingUnixStreamServer(str(path), Forward))
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    return f"unix://{path}"


class Sides:
    """The verdicts on one lost allocation, from the host and from the container."""

    def __init__(self, box, new_cli, stack):
        self._box, self._new_cli = box, new_cli
        self._namespace = stack.enter_context(closing(Namespace(box)))
        self._sockets = {
            "CONSUL_HTTP_ADDR": unix_socket_to(box.host.consul, stack),
            "NOMAD_ADDR": unix_socket_to(box.nomad.server, stack),
        }
        self.job = web_job()
        self.entries = box.entries(*box.run_job(self.job))
        self._earlier = new_cli(box)
        assert self._earlier("sync").code == 0

    def _cli(self, env, rebooted):
        cli = self._new_cli(self._box, env=env)
        shutil.copytree(self._earlier.state_dir, cli.state_dir)
        if rebooted:
            cli.reboot()
        return cli

    def on_the_host(self, *, rebooted=False, nomad=None):
        cli = self._cli({"NOMAD_ADDR": (nomad or self._box.nomad.server).url}, rebooted)
        return cli("plan", "--json", "--grace", "0").verdicts(self.entries)

    def in_the_container(self, *, rebooted=False):
        result = self._namespace.take(self._cli(self._sockets, rebooted))("sync", "--json", "--grace", "0")
        assert self.entries <= self._box.host.consul.services().keys()
        assert all("is not on this host" in result.findings[entry]["detail"] for entry in self.entries)
        return result.verdicts(self.entries)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_what_needs_the_host_as_a_witness_is_held_in_a_container(new_sandbox, new_cli, stack):
    box = new_sandbox(heartbeat="2s")
    sides, client = Sides(box, new_cli, stack), box.host.nomad

    client.kill()  # Its tasks serve on.
    box.nomad.wait_for(sides.job, "lost")
    assert sides.on_the_host() == {("hold", "still_serving")}
    assert sides.in_the_container() == HELD
    assert sides.in_the_container(rebooted=True) == HELD

    client.power_cut()
    assert sides.on_the_host() == {("remove", "task_dead")}
    assert sides.in_the_container() == HELD
    assert sides.on_the_host(rebooted=True) == {("remove", "host_rebooted")}
    assert sides.in_the_container(rebooted=True) == HELD

    box.nomad.stop_job(sides.job)
    client.wipe()
    client.start()
    assert sides.on_the_host(nomad=client) == {("remove", "allocation_forgotten")}
    assert sides.in_the_container() == HELD
