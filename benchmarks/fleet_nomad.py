"""A stand-in for the Nomad servers of a fleet. Its answers are a real Nomad's, recorded and copied with other IDs."""

import json
import multiprocessing
from contextlib import contextmanager

from aiohttp import web

from reconciler.sandbox.api import ApiError
from reconciler.sandbox.wait import until
from tests.support.sandbox.api import Api
from tests.support.sandbox.jobs import web_job

PER_NODE = 25  # Allocations, each with one entry.


def node_name(node):
    return f"node{node:04}"


def node_id(node):
    return f"{node:08x}-1111-4111-8111-111111111111"


def allocation_id(number):
    return f"{number:08x}-2222-4222-8222-222222222222"


def is_finished(number):
    return number % 5 == 0


def record(box):
    """The answers about one node, and about one allocation while it runs and once it has finished."""
    api, job = box.nomad.api, web_job("recorded")
    [allocation] = box.run_job(job)

    def answers():
        stubs = {str(states).lower(): api.get("/v1/allocations", task_states=states)[0] for states in (True, False)}
        return stubs | {"whole": api.get(f"/v1/allocation/{allocation['ID']}")}

    live = answers()
    [entry, *_] = (box.consul.catalog(box.host.name)[key] for key in sorted(box.entries(allocation)))
    box.nomad.stop_job(job)
    box.nomad.wait_for(job, "complete")
    return {
        "live": live,
        "finished": answers(),
        "entry": entry,
        "node": box.host.nomad.node(),
        "node_stub": api.get("/v1/nodes")[0],
        "members": api.get("/v1/agent/members"),
    }


def _encode(value):
    return json.dumps(value, separators=(",", ":")).encode()


class _Region:
    """Everything is rendered once, so that the stand-in's own speed flatters no ratio."""

    def __init__(self, recorded, nodes):
        self.recorded, self.nodes, self.index, self.rendered = recorded, nodes, 10_000, {}
        self.whole = {
            state: _encode(recorded[state]["whole"] | {"ID": "@id", "NodeID": "@node"})
            for state in ("live", "finished")
        }

    def answer(self, body, status=200, following=None):
        headers = {"X-Nomad-Index": str(self.index)} | ({"X-Nomad-NextToken": str(following)} if following else {})
        return web.Response(body=body, status=status, headers=headers)

    def once(self, request, render):
        key = (request.path, *(request.query.get(name) for name in ("per_page", "task_states", "filter")))
        key += (request.query.get("next_token") or "",)
        if key not in self.rendered:
            self.rendered[key] = _encode(render())
        return self.rendered[key]

    def page(self, request, numbers, render):
        at, size = int(request.query.get("next_token") or 0), int(request.query["per_page"])
        body = self.once(request, lambda: [render(number) for number in numbers[at : at + size]])
        return self.answer(body, following=at + size if at + size < len(numbers) else None)

    def node(self, recorded, node):
        return recorded | {"ID": node_id(node), "Name": node_name(node)}

    async def handle(self, request):
        recorded, (_, _, kind, *rest) = self.recorded, request.path.split("/")
        if kind == "change":
            self.index += 1
            return self.answer(b"")
        if kind == "agent":
            return self.answer(_encode(recorded["members"]))
        if kind == "nodes":
            return self.page(request, range(self.nodes), lambda node: self.node(recorded["node_stub"], node))
        if kind == "allocations":
            step, states = 5 if "filter" in request.query else 1, request.query.get("task_states", "true")

            def stub(number):
                ids = {"ID": allocation_id(number), "NodeID": node_id(number // PER_NODE)}
                return recorded["finished" if is_finished(number) else "live"][states] | ids

            return self.page(request, range(0, self.nodes * PER_NODE, step), stub)
        number = int(rest[0][:8], 16)
        if kind == "node":
            attributes = recorded["node"]["Attributes"] | {"unique.consul.name": node_name(number)}
            own = {"Attributes": attributes, "HTTPAddr": f"10.0.{number // 250}.{number % 250}:4646"}
            return self.answer(self.once(request, lambda: self.node(recorded["node"], number) | own))
        if rest[0] != allocation_id(number):
            return self.answer(b"alloc not found", 404)
        body = self.whole["finished" if is_finished(number) else "live"]
        return self.answer(
            body.replace(b"@id", rest[0].encode()).replace(b"@node", node_id(number // PER_NODE).encode())
        )


def _serve(recorded, nodes, port):
    app = web.Application()
    app.router.add_get("/v1/{path:.*}", _Region(recorded, nodes).handle)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None)


@contextmanager
def stand_in(recorded, nodes, port):
    """Gives its API. `GET /v1/change` moves its index."""
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(recorded, nodes, port), daemon=True)
    process.start()
    try:
        api = Api(f"http://127.0.0.1:{port}")
        until(lambda: api.get("/v1/agent/members"), "the stand-in to listen", tolerate=(ApiError,))
        yield api
    finally:
        process.kill()
        process.join()
