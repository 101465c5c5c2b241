"""Answers past the limits, which no real agent can be made to give: one line, exit 1, and bounded memory."""

import gzip
import itertools
import json
import re
import socketserver
import threading
import zlib
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

import pytest

from reconciler.clients.http.rate_limits import CONNECTIONS
from tests.support.capped import MIB
from tests.support.cluster_scope import CLUSTER, entry_id, put_in_catalog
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


NODE = {"ID": "a" * 36, "ModifyIndex": 1}
STUB = {
    **dict.fromkeys(["ID", "NodeID"], "a" * 36),
    **dict.fromkeys(["Name", "JobID", "TaskGroup"], "checkout-frontend"),
    **dict.fromkeys(["CreateIndex", "ModifyIndex"], 1_000_000),
    "Namespace": "default",
    "JobType": "service",
    "DesiredStatus": "run",
    "ClientStatus": "running",
}
RECORD = dict.fromkeys(["ID", "ServiceName", "Namespace", "NodeID", "AllocID"], "web") | {"ModifyIndex": 1}
JOB = {"ID": "a", "Name": "a", "TaskGroups": [{"Name": "a"}] * 40}
ENDLESS, TOO_LARGE = "more than 1,000 pages or 128 MiB of items", "a page that is too large"
# The list, an item, how many a page has, and the refusal.
LISTS = {
    "empty pages": ("nodes", NODE, 0, ENDLESS),
    "nodes": ("nodes", NODE, 1000, ENDLESS),
    "more nodes than were asked for": ("nodes", NODE, 40_000, ENDLESS),
    "far more": ("nodes", NODE, 1_000_000, TOO_LARGE),
    "long nodes": ("nodes", NODE | {"ID": "a" * 7 * MIB}, 1, ENDLESS),
    "wide characters": ("nodes", NODE | {"ID": "a" * 7 * MIB + "\N{GHOST}"}, 1, ENDLESS),
    "numbers": ("nodes", 0, 2_000_000, TOO_LARGE),
    "allocations": ("allocations", STUB, 1000, ENDLESS),
    "many tasks": ("allocations", STUB | {"TaskStates": {n: {"State": "dead"} for n in range(40)}}, 1000, ENDLESS),
    "whole jobs": ("allocations", STUB | {"Job": JOB}, 1000, ENDLESS),
    "many lists at once": ("service/", RECORD | {"Tags": ["ab"] * 200}, 1000, ENDLESS),
}
QUICK = ("empty pages", "long nodes", "far more")


@pytest.fixture
def listed(cluster):
    """An allocation's entry, which gives a pass cause to list the allocations."""
    put_in_catalog(cluster, "listed", entry_id())
    yield
    cluster.consul.api.put("/v1/catalog/deregister", {"Node": "listed"})


@pytest.mark.parametrize("case", [c if c in QUICK else pytest.param(c, marks=pytest.mark.full) for c in LISTS])
def test_endless_pages_are_refused_within_300_mb(measured, nomad, listed, case):
    path, item, size, refusal = LISTS[case]
    if path == "service/":
        names = [{"ServiceName": f"web-{n}"} for n in range(CONNECTIONS)]
        nomad.on(r"^GET /v1/services\?", rewrite(lambda _: [{"Namespace": "default", "Services": names}]))
    nomad.on(rf"^GET /v1/{path}.*next_token", pages(itertools.count(), [item] * size))
    refused(measured("plan", *CLUSTER, "--sweep-nomad-registry", env={"NOMAD_ADDR": nomad.url}), refusal)
    assert measured.peak < 300e6


def paged(item, count):
    """Nomad's paging, over a list that is too long to make on real agents."""

    def page(request, forward):
        query = dict(parse_qsl(urlsplit(request.target).query))
        start = int(query.get("next_token", 0))
        end = min(start + int(query["per_page"]), count)
        following = {"X-Nomad-NextToken": end} if end < count else {}
        served.update(range(start, end))
        return Response(200, json.dumps([item] * (end - start)).encode(), {"X-Nomad-Index": 1, **following})

    page.served = served = set()
    return page


@pytest.mark.parametrize(("padding", "count"), [(0, 150_000), (40_000, 1100)], ids=["a large fleet", "large items"])
def test_a_long_list_that_ends_is_read_whole(capped, nomad, listed, padding, count):
    nomad.on(r"^GET /v1/allocations.*next_token", page := paged(STUB | {"Unused": "a" * padding}, count))
    assert capped("plan", *CLUSTER, "--json").json["complete"]
    assert len(page.served) == count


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
