"""Token files: what counts as a whole token, and what a 403 does."""

import asyncio
import base64
from uuid import uuid4

import pytest

from reconciler.clients.agents import connect
from reconciler.config import credentials as module
from reconciler.config.credentials import Credentials
from reconciler.config.settings import ConsulSettings, Settings
from reconciler.model.read import Fault, Found

UUID = "3f598234-482d-c3f6-7a0d-bb4f046bfe03"
JWT = "eyJhbGciOiJFZERTQSJ9.eyJzdWIiOiJ4In0." + base64.urlsafe_b64encode(bytes(range(64))).decode().rstrip("=")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "token"


@pytest.mark.parametrize("saved", ["{}", "{}\n", "\ufeff{}\r\n", "  {}\n\n"])
def test_a_token_is_the_same_however_it_was_saved(path, saved):
    path.write_bytes(saved.format(UUID).encode())
    assert Credentials("consul", ConsulSettings(token_file=path)).token() == Found(UUID)


@pytest.mark.parametrize(
    ("token", "cuts"), [(UUID, range(36)), (UUID.upper(), range(36)), (JWT, [10, 21, 37, 60, 122])]
)
def test_no_beginning_of_a_token_replaces_the_last_good_one(path, token, cuts):
    path.write_text(good := str(uuid4()))
    credentials = Credentials("consul", ConsulSettings(token_file=path, token="the-variable"))
    assert credentials.token() == Found(good)
    for length in cuts:
        path.write_text(token[:length])
        assert credentials.token() == Found(good), length
    path.write_text(token)
    assert credentials.token() == Found(token)


@pytest.mark.parametrize("content", ["", f"SecretID: {UUID}", f"{UUID}\n{UUID}", "x" * 100_000])
def test_a_file_that_never_held_a_token_is_named_and_not_quoted(path, content):
    path.write_text(content)
    read = Credentials("consul", ConsulSettings(token_file=path)).token()
    assert read.fault is Fault.TOKEN and str(path) in read.cause and UUID not in str(read)


def test_a_403_reads_the_file_again_even_if_it_looks_unchanged(cluster, path, monkeypatch):
    """As on a network file system, whose cached attributes lag. The agent is real."""
    monkeypatch.setattr(module, "stamp", lambda _: (1, 1, 1))
    old = cluster.consul.create_token('agent_prefix "" { policy = "read" }')
    path.write_text(old.secret)

    async def ask_around_a_rotation():
        consul = ConsulSettings(address=cluster.host.consul.url, token_file=path)
        async with connect(Settings(consul=consul, no_nomad=True)) as agents:
            before = await agents.consul.agent()
            path.write_text(cluster.consul.reconciler_token)
            cluster.consul.revoke(old)
            return before, await agents.consul.agent()

    assert all(isinstance(read, Found) for read in asyncio.run(ask_around_a_rotation()))
