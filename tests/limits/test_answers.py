"""Answers past the limits, which no real agent can be made to give: one line, exit 1, and bounded memory."""

import gzip
import itertools
import json
import re
import socketserver
import threading
import zlib
from contextlib import suppress

import pytest

from reconciler.clients.http.rate_limits import CONNECTIONS
from tests.support.capped import MIB
from tests.support.cluster_scope import CLUSTER
from tests.support.proxy import Proxy, Response, respond, rewrite
from tests.sweep.test_failed_reads import refused

GZIP = {"Content-Encoding": "gzip"}


@pytest.fixture
def consul(cluster, capped):
    with Proxy(cluster.host.consul) as proxy:
        capped.env["CONSUL_HTTP_ADDR"] = proxy.url
        yield proxy


@pytest.fixture
def nomad(cluster, capped):
    with Proxy(cluster.nomad.server) as proxy:
        capped.env["NOMAD_ADDR"] = proxy.url
        yield proxy


class Endless(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            self.request.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            while True:
                self.request.sendall(b"10000\r\n" + b" " * 0x10000 + b"\r\n")


def test_an_endless_answer_is_dropped(capped):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Endless) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            result = capped("plan", env={"CONSUL_HTTP_ADDR": f"127.0.0.1:{server.server_address[1]}"})
        finally:
            server.shutdown()
    assert refused(result, "more than 256 MiB", "CONSUL_HTTP_ADDR") == result.stderr.splitlines()


def bomb():
    """4 GiB of spaces, in 4 MB."""
    packer = zlib.compressobj(wbits=31)
    first, block = (packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return respond(200, first + block * 4095, GZIP)


def test_a_hugely_compressed_answer_is_dropped(capped, nomad):
    nomad.on("^GET /v1/agent/members", bomb())
    refused(capped("plan", *CLUSTER), "Nomad", "more than 256 MiB")


@pytest.mark.full
def test_a_fleet_of_hugely_compressed_answers_shares_the_memory_and_is_not_read_to_its_end(capped, consul):
    consul.on("^GET /v1/catalog/nodes", rewrite(lambda _: [{"Node": f"node{n}"} for n in range(10_000)]))
    consul.on("^GET /v1/catalog/node-services/", bomb())
    refused(capped("plan", *CLUSTER), "more than 256 MiB")
    assert consul.count("/node-services/") < 2 * CONNECTIONS


@pytest.mark.full
def test_an_answer_just_within_the_limit_is_read(capped, consul):
    def padded(request, forward):
        return Response(200, gzip.compress(forward().body.ljust(256 * MIB), 1), GZIP)

    consul.on("^GET /v1/agent/self", padded)
    assert capped("plan", "--json").json["complete"]


def pages(tokens, items=()):
    body = json.dumps(items).encode()
    return lambda request, forward: Response(200, body, {"X-Nomad-Index": 1, "X-Nomad-NextToken": next(tokens)})


def test_page_tokens_in_a_circle_are_refused(capped, nomad):
    nomad.on(r"^GET /v1/nodes\?", pages(itertools.cycle("abc")))
    refused(capped("plan", *CLUSTER), "/v1/nodes with the same page again")


@pytest.mark.parametrize("size", [0, *(pytest.param(size, marks=pytest.mark.full) for size in (1000, 20_000))])
def test_endless_pages_are_refused(capped, nomad, size):
    capped.memory = 1024 * MIB
    nomad.on(r"^GET /v1/nodes\?", pages(itertools.count(), [{"ID": "a" * 36, "ModifyIndex": 1}] * size))
    refused(capped("plan", *CLUSTER), "more than 1,000 pages or 1,000,000 items")


def test_an_index_of_5000_digits_in_a_header_is_refused(capped, consul, nomad):
    nomad.on("^GET /v1/allocation/", rewrite(headers={"X-Nomad-Index": "9" * 5000}))
    consul.on("^GET /v1/catalog/", rewrite(headers={"X-Consul-Index": "9" * 5000}))
    result = capped("plan", *CLUSTER)
    for agent in ("Consul", "Nomad"):
        refused(result, f"{agent} answered", "an index that is not a number of at most 20 digits")


@pytest.mark.full
@pytest.mark.parametrize("agent", ["consul", "nomad"])
def test_an_index_of_5000_digits_in_a_body_is_refused(capped, request, agent):
    def lengthen(request, forward):
        response = forward()
        response.body = re.sub(rb'(Index": ?)\d+', rb"\g<1>" + b"9" * 5000, response.body)
        return response

    request.getfixturevalue(agent).on("^GET /v1/(catalog|node)", lengthen)
    refused(capped("plan", *CLUSTER), f"{agent.capitalize()} answered")
