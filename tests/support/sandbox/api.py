"""Adds TLS and Unix sockets to the sandbox's HTTP client."""

import http.client
import socket
import ssl
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from reconciler.sandbox import api


@dataclass(frozen=True)
class Tls:
    """One certificate for every agent and caller. It must name 127.0.0.1, and `server.` and `client.global.nomad`."""

    ca_file: Path
    cert_file: Path
    key_file: Path
    mutual: bool = True

    @cached_property
    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca_file)
        context.load_cert_chain(self.cert_file, self.key_file)
        return context


@dataclass(frozen=True)
class Api(api.Api):
    tls: Tls | None = None

    def post(self, path: str, body: object) -> Any:
        return self._json("POST", path, body, {})

    def connection(self) -> http.client.HTTPConnection:
        url = urlsplit(self.url)
        if url.scheme == "unix":
            return _UnixConnection(url.path, self.timeout)
        if url.scheme == "https" and self.tls:
            return http.client.HTTPSConnection(url.netloc, timeout=self.timeout, context=self.tls.context)
        return super().connection()


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)
