import asyncio
import socket
import subprocess

from reconciler.host.ports import dial, own_addresses
from reconciler.host.sockets import open_ports
from reconciler.model.address import Address, Dial


def test_listening_and_udp_sockets_are_open_ports_and_an_outgoing_connection_is_not(own_network):
    with (
        socket.create_server(("127.0.0.1", 0)) as listening,
        socket.create_connection(listening.getsockname()),
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        assert open_ports().value == {listening.getsockname()[1], udp.getsockname()[1]}


def test_only_configured_addresses_are_this_hosts_own(own_network):
    for address in ("192.0.2.1/24", "2001:db8::1/64"):
        subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
    own = {"192.0.2.1", "2001:db8::1", "127.0.0.9", "localhost"}
    assert own_addresses({*own, "192.0.2.2", "2001:db8::2", "db.example", ""}).value == own


def test_addresses_that_cannot_be_listed_are_unknown_not_foreign(monkeypatch, tmp_path):
    monkeypatch.setattr("reconciler.host.ports._NET", tmp_path)
    assert "addresses cannot be listed" in own_addresses({"192.0.2.1"}).cause


def test_a_dial_tells_a_listener_from_a_closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listening, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        addresses = [Address(*listening.getsockname()), Address(*closed.getsockname())]
        assert asyncio.run(dial(addresses)) == dict(zip(addresses, [Dial.ACCEPTED, Dial.REFUSED], strict=True))


def test_a_dial_with_no_route_was_not_tried(own_network):
    assert asyncio.run(dial([address := Address("192.0.2.1", 80)])) == {address: Dial.UNTRIED}


def test_only_a_closed_udp_port_refuses(own_network):
    with socket.socket(type=socket.SOCK_DGRAM) as bound:
        bound.bind(("127.0.0.1", 2000))
        silent, closed = Address("127.0.0.1", 2000), Address("127.0.0.1", 2001)
        assert asyncio.run(dial([silent, closed], udp=True)) == {silent: Dial.FAILED, closed: Dial.REFUSED}
