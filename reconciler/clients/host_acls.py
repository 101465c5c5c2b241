"""The policies and tokens that `setup` makes. Every write can be repeated, and by many hosts at once."""

import asyncio
import socket
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from reconciler.clients.api import Api, quoted, segment
from reconciler.clients.consul import ACL_WRITE, FROM_THE_LEADER
from reconciler.clients.http.transport import Response
from reconciler.config.redaction import register_secret
from reconciler.model.errors import ReconcilerError
from reconciler.model.read import Fault, Found, Read, Unknown

Json = dict[str, Any]
_DESCRIPTION = "Created by consul-reconciler setup"
_REPLICATION_TIMEOUT = 120.0
_REPLICATION_POLL = 0.25


class OperatorTokenError(ReconcilerError):
    """The operator's token is missing, or may not do what `setup` needs."""


@dataclass(frozen=True, slots=True)
class HostToken:
    accessor: str
    name: str
    policies: frozenset[str]
    fields: Json = field(repr=False)


class Acls(ABC):
    """`api` has the operator's token. `host_id` marks this host's token, since host names repeat."""

    needs: str

    def __init__(self, api: Api, host_id: uuid.UUID) -> None:
        self.api, self.host_id = api, host_id
        self.token_name = f"consul-reconciler on {socket.gethostname()[:64]} ({host_id})"

    @abstractmethod
    def as_host_token(self, fields: Json) -> HostToken | None:
        """Returns None for a token that setup did not make for this host."""

    @abstractmethod
    async def rules(self, policy: str) -> str | None: ...

    @abstractmethod
    async def tokens(self) -> list[HostToken]:
        """Those with this host's ID, newest first. There are several during a rotation."""

    @abstractmethod
    async def _policy_is_here(self, name: str) -> bool: ...

    @abstractmethod
    async def _token_is_here(self, policies: Sequence[str]) -> bool: ...

    @abstractmethod
    async def _create_policy(self, name: str, rules: str) -> Unknown | None: ...

    @abstractmethod
    async def _create_token(self, policies: Sequence[str]) -> Unknown | None: ...

    @abstractmethod
    async def _attach(self, token: HostToken, policies: Sequence[str]) -> Unknown | None: ...

    async def ensure_policy(self, name: str, rules: str) -> None:
        if await self.rules(name) is None:
            written = await self._create_policy(name, rules)
            if written and await self.rules(name) is None:  # Else another host was quicker.
                self._require(written)

    async def ensure_token(self, policies: Sequence[str], in_use: HostToken | None) -> str:
        """Returns the secret once it works here. `in_use` is the one in the host's file, which is preferred."""
        for name in policies:
            await self._replicated(f"the policy {name}", partial(self._policy_is_here, name))
        tokens = await self.tokens()
        token = next((token for token in tokens if in_use and token.accessor == in_use.accessor), None)
        token = token or (tokens[0] if tokens else await self._new_token(policies))
        if missing := [name for name in policies if name not in token.policies]:
            self._require(await self._attach(token, missing))
        await self._replicated("the token", partial(self._token_is_here, policies))
        return self.secret(token)

    def secret(self, token: HostToken) -> str:
        secret = str(token.fields.get("SecretID", ""))
        if secret in {"", "<hidden>"}:
            raise self._denied()
        return register_secret(secret)

    async def revoke(self, token: HostToken) -> None:
        written = await self.api.write("DELETE", f"/v1/acl/token/{segment(token.accessor)}", needs="")
        if any(other.accessor == token.accessor for other in await self.tokens()):
            self._require(written)
            raise ReconcilerError(f"{self.api.name} still lists the token {token.accessor}")

    async def _new_token(self, policies: Sequence[str]) -> HostToken:
        """A write whose answer is lost may have been carried out, so only the read counts."""
        written = await self._create_token(policies)
        if not (tokens := await self.tokens()):
            self._require(written)
            raise ReconcilerError(f"{self.api.name} does not list the new token yet")
        for twin in tokens[1:]:  # A proxy sent the request twice. There was none before, so no file has it.
            await self.revoke(twin)
        return tokens[0]

    async def _replicated(self, what: str, is_here: Callable[[], Awaitable[bool]]) -> None:
        """Waits by the operator's token: an agent that is shown a token too soon remembers it as unknown."""
        deadline = time.monotonic() + _REPLICATION_TIMEOUT
        while not await is_here():
            if time.monotonic() > deadline:
                raise ReconcilerError(f"{what} has not reached these {self.api.name} servers; check ACL replication")
            await asyncio.sleep(_REPLICATION_POLL)

    def _require(self, read: Read[Any] | None) -> Any:
        """Returns the value, or None if it is absent."""
        if isinstance(read, Unknown):
            raise self._denied() if read.fault in {Fault.DENIED, Fault.TOKEN} else ReconcilerError(str(read))
        return read.value if isinstance(read, Found) else None

    def _denied(self) -> OperatorTokenError:
        variable = {"consul": "CONSUL_HTTP_TOKEN", "nomad": "NOMAD_TOKEN"}[self.api.source]
        return OperatorTokenError(
            f"creating this host's {self.api.name} token takes {self.needs}; put one in {variable}, "
            f"or name a token that was made elsewhere with --{self.api.source}-token-file"
        )


class ConsulAcls(Acls):
    """The token's accessor is the host's ID, so Consul itself refuses a second one.

    Writes go to the primary datacenter, and so do the reads that decide on them: a secondary's copy lags.
    """

    needs = f"a valid token with {ACL_WRITE}"
    _primary: dict[str, str] | None = None

    def as_host_token(self, fields: Json) -> HostToken | None:
        if fields.get("AccessorID") != str(self.host_id):
            return None
        policies = frozenset(link["Name"] for link in fields.get("Policies") or ())
        return HostToken(str(self.host_id), str(fields.get("Description")), policies, fields)

    async def rules(self, policy: str) -> str | None:
        query = await self._in_primary()
        if (found := (await self._policy_ids(query)).get(policy)) is None:
            return None
        path = f"/v1/acl/policy/{segment(found)}"
        return str(self._require(await self.api.get(path, Json, needs="", query=query))["Rules"])

    async def tokens(self) -> list[HostToken]:
        token = await self._token(await self._in_primary())
        return [token] if token else []

    async def _policy_is_here(self, name: str) -> bool:
        return name in await self._policy_ids(FROM_THE_LEADER)

    async def _token_is_here(self, policies: Sequence[str]) -> bool:
        token = await self._token(FROM_THE_LEADER)
        return token is not None and token.policies.issuperset(policies)

    async def _in_primary(self) -> dict[str, str]:
        if self._primary is None:
            status = self._require(await self.api.get("/v1/acl/replication", Json, needs="", query=FROM_THE_LEADER))
            self._primary = {"dc": source} if (source := status.get("SourceDatacenter")) else {}
        return FROM_THE_LEADER | self._primary

    async def _policy_ids(self, query: dict[str, str]) -> dict[str, str]:
        """By name. Consul 1.7 cannot read a policy by its name."""
        listed = self._require(await self.api.get("/v1/acl/policies", list[Json], needs="", query=query))
        return {str(stub.get("Name")).lower(): stub["ID"] for stub in listed}

    async def _token(self, query: dict[str, str]) -> HostToken | None:
        path = f"/v1/acl/token/{self.host_id}"
        answer = await self.api.send("GET", path, query)
        if isinstance(answer, Response) and answer.status in {403, 404} and "not found" in answer.text:
            await self._policy_ids(query)  # Raises if it is the operator's token that Consul does not know.
            return None
        return self.as_host_token(self._require(self.api.decode(answer, path, Json, "")))

    async def _create_policy(self, name: str, rules: str) -> Unknown | None:
        body = {"Name": name, "Description": _DESCRIPTION, "Rules": rules}
        return await self.api.write("PUT", "/v1/acl/policy", body, needs="")

    async def _create_token(self, policies: Sequence[str]) -> Unknown | None:
        links = [{"Name": name} for name in policies]
        body = {"AccessorID": str(self.host_id), "Description": self.token_name, "Policies": links}
        return await self.api.write("PUT", "/v1/acl/token", body, needs="")

    async def _attach(self, token: HostToken, policies: Sequence[str]) -> Unknown | None:
        links = [*(token.fields.get("Policies") or ()), *({"Name": name} for name in policies)]
        return await self.api.write(
            "PUT", f"/v1/acl/token/{token.accessor}", token.fields | {"Policies": links}, needs=""
        )


class NomadAcls(Acls):
    """Nomad chooses the accessor, so the token is found by the host's ID in its name."""

    needs = "a valid management token"

    def as_host_token(self, fields: Json) -> HostToken | None:
        if not str(fields.get("Name")).endswith(f"({self.host_id})"):
            return None
        return HostToken(fields["AccessorID"], fields["Name"], frozenset(fields.get("Policies") or ()), fields)

    async def rules(self, policy: str) -> str | None:
        path = f"/v1/acl/policy/{segment(policy)}"
        found = self._require(await self.api.find(path, Json, needs="", absent=lambda a: "not found" in a.text))
        return None if found is None else str(found["Rules"])

    async def tokens(self) -> list[HostToken]:
        query = {"filter": f"Name contains {quoted(str(self.host_id))}"}
        stubs = self._require(await self.api.get("/v1/acl/tokens", list[Json], needs="", query=query))
        tokens = []
        for stub in sorted(filter(self.as_host_token, stubs), key=lambda stub: -stub["CreateIndex"]):
            path = f"/v1/acl/token/{segment(stub['AccessorID'])}"
            tokens.append(self.as_host_token(self._require(await self.api.get(path, Json, needs=""))))
        return [token for token in tokens if token]

    async def _policy_is_here(self, name: str) -> bool:
        return await self.rules(name) is not None

    async def _token_is_here(self, policies: Sequence[str]) -> bool:
        return True  # It is local to this region.

    async def _create_policy(self, name: str, rules: str) -> Unknown | None:
        body = {"Name": name, "Description": _DESCRIPTION, "Rules": rules}
        return await self.api.write("POST", f"/v1/acl/policy/{segment(name)}", body, needs="")

    async def _create_token(self, policies: Sequence[str]) -> Unknown | None:
        # aiohttp sends a PUT again after a dropped connection, but not a POST.
        body = {"Name": self.token_name, "Type": "client", "Policies": list(policies)}
        return await self.api.write("POST", "/v1/acl/token", body, needs="")

    async def _attach(self, token: HostToken, policies: Sequence[str]) -> Unknown | None:
        body = token.fields | {"Policies": [*sorted(token.policies), *policies]}
        return await self.api.write("POST", f"/v1/acl/token/{segment(token.accessor)}", body, needs="")
