"""An HTTP proxy in front of a real agent, for answers that the agent cannot be made to give.

    with Proxy(host.consul) as proxy:
        proxy.on("^GET /v1/catalog/", respond(500, "No cluster leader"))
        cli("sync", env={"CONSUL_HTTP_ADDR": proxy.url})

A rule is `function(request, forward) -> Response`; `forward()` asks the real agent. The newest matching rule acts.
Nomad's event streams pass through line by line, and `proxy.streams` has their faults.
"""

import contextlib
import http.client
import json
import re
import select
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.event_streams import EventStreams
from tests.support.sandbox import namespaces

_HOP_BY_HOP = {"connection", "content-length", "transfer-encoding", "accept-encoding", "host"}


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    def __str__(self):
        return f"{self.method} {self.target}"


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    # Promise the whole body, but hang up after this many bytes.
    cut_at: int | None = None


def respond(status, body="", headers=None):
    data = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
    return lambda request, forward: Response(status, data, dict(headers or {}))


def rewrite(change=None, *, headers=None):
    """Pass a successful answer's JSON through `change`, and add `headers`."""

    def rule(request, forward):
        response = forward()
        if change and response.status == 200:
            response.body = json.dumps(change(json.loads(response.body))).encode()
        response.headers |= headers or {}
        return response

    return rule


def delay(seconds):
    """Hold the answer back, so that it is also out of date when it arrives."""

    def rule(request, forward):
        response = forward()
        time.sleep(seconds)
        return response

    return rule


def cut(request, forward):
    response = forward()
    response.cut_at = len(response.body) // 2
    return response


def garble(request, forward):
    response = forward()
    response.body = response.body[: len(response.body) // 2] + b"\xff<html>"
    return response


def hang_up(request, forward):
    raise ConnectionAbortedError


def lose_the_answer(request, forward):
    """The agent carries the request out, and the connection drops."""
    forward()
    raise ConnectionAbortedError


class Proxy(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, agent, *, record=True):
        super().__init__((agent.shared.address, 0), _Handler)
        self.agent = agent
        self.url = f"http://{agent.shared.address}:{self.server_address[1]}"
        self.rules = []
        self.streams = EventStreams()
        # A rule that sees whatever reaches the agent, whichever other rule acts.
        self.witness = lambda request, forward: forward()
        self.record = record
        self.requests = []
        self.connections = self.peak_connections = 0
        self.open_sockets = set()
        self.lock = threading.Lock()
        self._inner = None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def listen_inside(self, machine, port):
        """Also take requests on a machine's loopback, as a local agent would. Call it again after each boot."""
        self._stop_listening_inside()
        with namespaces.entered("net", Path(f"/proc/{machine.pid}/ns/net")):
            self._inner = socket.create_server(("127.0.0.1", port), backlog=self.request_queue_size)
        threading.Thread(target=self._accept, args=(self._inner,), daemon=True).start()

    def _accept(self, listener):
        with listener, contextlib.suppress(OSError):
            while True:
                self.process_request(*listener.accept())

    def _stop_listening_inside(self):
        if self._inner:
            with contextlib.suppress(OSError):
                self._inner.shutdown(socket.SHUT_RDWR)

    def on(self, pattern, rule):
        """`pattern` is searched for in "METHOD /path?query"."""
        self.rules = [(re.compile(pattern), rule), *self.rules]

    def clear(self):
        self.rules = []

    def count(self, pattern=""):
        return sum(bool(re.search(pattern, str(request))) for request in list(self.requests))

    def drop_connections(self):
        for sock in list(self.open_sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._stop_listening_inside()
        self.shutdown()
        self.server_close()
        self.drop_connections()

    def __exit__(self, *_):
        self.close()


def _still_open(sockets):
    """A caller may have hung up before its handler has had the processor to notice."""
    poll, numbers = select.poll(), {each.fileno() for each in sockets} - {-1}
    for number in numbers:
        poll.register(number, select.POLLRDHUP)
    return len(numbers) - len(poll.poll(0))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        proxy = self.server
        with proxy.lock:
            proxy.open_sockets.add(self.connection)
            proxy.connections += 1
            proxy.peak_connections = max(proxy.peak_connections, _still_open(list(proxy.open_sockets)))
        try:
            with contextlib.suppress(OSError, http.client.HTTPException):
                super().handle()
        finally:
            proxy.open_sockets.discard(self.connection)

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        request = Request(self.command, self.path, _end_to_end(self.headers.items()), body)
        if self.server.record:
            self.server.requests.append(request)
        rule = next((rule for pattern, rule in self.server.rules if pattern.search(str(request))), None)

        def forward():
            return self.server.witness(request, lambda: self.forward(request))

        response = rule(request, forward) if rule else forward()
        self.send_head(response.status, response.headers | {"Content-Length": len(response.body)})
        self.wfile.write(response.body[: response.cut_at])
        self.close_connection |= response.cut_at is not None

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def forward(self, request):
        streams, is_stream = self.server.streams, request.target.startswith("/v1/event/stream")
        if is_stream and (refusal := streams.refusal):
            streams.count("refused")
            return Response(*refusal)
        with contextlib.closing(self.server.agent.api.connection()) as upstream:
            upstream.request(request.method, request.target, request.body or None, request.headers)
            # A blocking query must end when its caller leaves, as it would without the proxy. A write is seen through.
            poller = select.poll()
            poller.register(upstream.sock, select.POLLIN)
            poller.register(self.connection, select.POLLIN)
            if request.method == "GET" and upstream.sock.fileno() not in dict(poller.poll()):
                raise ConnectionAbortedError
            sock = upstream.sock
            sock.settimeout(None)
            answer = upstream.getresponse()
            headers = _end_to_end(answer.getheaders())
            if is_stream and answer.status == 200:
                self.send_head(200, headers | {"Connection": "close"})
                streams.relay(answer, sock, self.connection)
                raise ConnectionAbortedError
            return Response(answer.status, answer.read(), headers)

    def send_head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()


def _end_to_end(headers):
    return {name: value for name, value in headers if name.lower() not in _HOP_BY_HOP}
