"""A small blocking client for the agents' HTTP APIs. It shares no code with the product's, which it helps to test."""

import http.client
import json
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import urlencode, urlsplit

from reconciler.sandbox.wait import SandboxError


class ApiError(SandboxError):
    """An agent answered with an error, or not at all (`status` is None)."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Api:
    url: str
    token: str | None = None
    timeout: float = field(default=60, kw_only=True)

    def using(self, token: str | None) -> Self:
        return replace(self, token=token)

    def get(self, path: str, **query: object) -> Any:
        return self._json("GET", path, None, query)

    def put(self, path: str, body: object = None, **query: object) -> Any:
        return self._json("PUT", path, body, query)

    def delete(self, path: str, **query: object) -> Any:
        return self._json("DELETE", path, None, query)

    def _json(self, method: str, path: str, body: object, query: dict[str, object]) -> Any:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        text = urlencode(
            {name: str(value).lower() if isinstance(value, bool) else value for name, value in query.items()}
        )
        answer = self.request(method, f"{path}?{text}" if text else path, data)
        return json.loads(answer) if answer.strip() else None

    def request(self, method: str, target: str, body: bytes | None = None) -> bytes:
        # Both agents take a bearer token.
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        connection = self.connection()
        try:
            connection.request(method, target, body, headers)
            response = connection.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise ApiError(f"{method} {self.url}{target}: {error!r}") from error
        finally:
            connection.close()
        if response.status >= 300:
            text = answer[:500].decode(errors="replace")
            raise ApiError(f"{method} {self.url}{target}: {response.status} {text}", response.status)
        return answer

    def connection(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=self.timeout)
