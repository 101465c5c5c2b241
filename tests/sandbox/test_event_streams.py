"""The proxy's faults on Nomad's event stream, as a plain reader sees them."""

import json
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from uuid import uuid4

import pytest

from tests.support.proxy import Proxy
from tests.support.sandbox.api import Api
from tests.support.sandbox.jobs import group, job, task
from tests.support.wait import eventually


class Reader:
    def __init__(self, url, token):
        connection = Api(url).connection()
        connection.request("GET", "/v1/event/stream?topic=Job", headers={"X-Nomad-Token": token})
        self.socket, self.lines = connection.sock, []
        self.answer = connection.getresponse()
        self.thread = threading.Thread(target=self._read, daemon=True)
        self.thread.start()

    def _read(self):
        with self.answer:
            for line in self.answer:
                self.lines.append(line)

    @property
    def jobs(self):
        return [event["Key"] for line in list(self.lines) for event in json.loads(line).get("Events", ())]

    def close(self):
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self.socket.close()


@pytest.fixture
def proxy(cluster):
    with Proxy(cluster.host.nomad) as proxy:
        yield proxy


@pytest.fixture
def streams(proxy):
    return proxy.streams


@pytest.fixture
def submit(cluster):
    """Registers a job that runs nothing, and returns its ID, which is its event's key."""
    with ExitStack() as stack:

        def submit(prefix="job"):
            spec = job(f"{prefix}-{uuid4()}", group(tasks=[task()], ports=[], count=0))
            cluster.nomad.submit(spec)
            stack.callback(cluster.nomad.stop_job, spec, purge=True)
            return spec["ID"]

        yield submit


@pytest.fixture
def connect(cluster, proxy):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(Reader(proxy.url, cluster.nomad.api.token)))


@pytest.fixture
def reader(connect, submit):
    return receiving(connect(), submit)


def receiving(reader, submit):
    """Nomad may answer before it has subscribed, so one event may be too early."""
    keys = []
    eventually(lambda: keys.append(submit()) or set(keys) & set(reader.jobs), "an event to arrive", interval=0.2)
    eventually(lambda: keys[-1] in reader.jobs, "the last event to arrive")
    return reader


def test_a_stream_ends_when_its_reader_leaves(reader, streams, proxy):
    assert len(streams.open) == 1
    reader.close()
    eventually(lambda: not streams.open and not proxy.open_sockets, "the proxy to close its side")


def test_a_cut_stream_ends_and_new_ones_are_refused_until_cleared(reader, streams, connect, submit):
    streams.refuse(403, "Permission denied")
    streams.cut(b'{"Ind')

    eventually(lambda: not reader.thread.is_alive(), "the stream to end")
    assert reader.lines[-1] == b'{"Ind'
    assert connect().answer.status == 403
    streams.clear()
    receiving(connect(), submit)
    assert [streams.counts[what] for what in ("opened", "cut", "refused")] == [2, 1, 1]


def test_delayed_events_arrive_late_and_in_order(reader, streams, submit):
    streams.delay(0.5)
    started = time.monotonic()
    keys = [submit(), submit()]

    eventually(lambda: keys[0] in reader.jobs, "the first event")
    assert time.monotonic() - started >= 0.5
    eventually(lambda: keys[1] in reader.jobs, "the second event")
    assert list(dict.fromkeys(key for key in reader.jobs if key in keys)) == keys


def test_a_stalled_stream_stays_open_and_silent_while_a_new_one_works(reader, streams, connect, submit):
    streams.stall(new=False)
    key = submit()
    streams.clear()
    receiving(connect(), submit)

    assert key not in reader.jobs
    assert reader.thread.is_alive()
    assert (len(streams.open), streams.counts["stalled"]) == (2, 1)


def test_only_the_chosen_events_are_dropped(reader, streams, submit):
    streams.drop(lambda event: event["Key"].startswith("lost"))
    lost, kept = submit("lost"), submit()

    eventually(lambda: kept in reader.jobs, "the later event")
    assert lost not in reader.jobs
    assert streams.counts["dropped"]
