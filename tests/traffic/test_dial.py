"""Trying a live service's port must not cost it a connection."""

import asyncio
import socket

import pytest

from reconciler.host.ports import dial
from reconciler.model.address import Address, Dial


def test_the_program_is_handed_no_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(0.3)
        address = Address(*server.getsockname())
        assert asyncio.run(dial([address], unnoticed=True)) == {address: Dial.ACCEPTED}
        with pytest.raises(TimeoutError):
            server.accept()
        asyncio.run(dial([address]))
        server.accept()[0].close()
    assert asyncio.run(dial([address], unnoticed=True)) == {address: Dial.REFUSED}
