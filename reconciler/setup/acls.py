"""Consul's and Nomad's policies and tokens. Every write can be repeated, and by many hosts at once."""

import socket
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from reconciler.clients.api import Api, quoted, segment
from reconciler.clients.consul import ACL_WRITE, FROM_THE_LEADER
from reconciler.clients.http.transport import Response
from reconciler.config.redaction import register_secret
from reconciler.model.errors import ReconcilerError
from reconciler.model.read import Fault, Found, FoundOrUnknown, Read, Unknown

Json = dict[str, Any]
_DESCRIPTION = "Created by consul-reconciler setup"


@dataclass(frozen=True, slots=True)
class HostToken:
    accessor: str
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
    async def find_token(self) -> HostToken | None: ...

    @abstractmethod
    async def _create_policy(self, name: str, rules: str) -> FoundOrUnknown[None]: ...

    @abstractmethod
    async def _create_token(self, policies: Sequence[str]) -> FoundOrUnknown[None]: ...

    @abstractmethod
    async def _attach(self, token: HostToken, policies: Sequence[str]) -> FoundOrUnknown[None]: ...

    async def ensure_policy(self, name: str, rules: str) -> None:
        if await self.rules(name) is None:
            written = await self._create_policy(name, rules)
            if isinstance(written, Unknown) and await self.rules(name) is None:  # Else another host was quicker.
                self._require(written)

    async def ensure_token(self, policies: Sequence[str]) -> str:
        """Returns the secret. A write whose answer is lost may have been carried out, so only the read counts."""
        if (token := await self.find_token()) is None:
            written = await self._create_token(policies)
            if (token := await self.find_token()) is None:
                self._require(written)
                raise ReconcilerError(f"{self.api.name} does not list the new token yet")
        if missing := [name for name in policies if name not in token.policies]:
            self._require(await self._attach(token, missing))
        if (secret := str(token.fields.get("SecretID", ""))) in {"", "<hidden>"}:
            raise self._denied()
        return register_secret(secret)

    def _require(self, read: Read[Any]) -> Any:
        """Returns the value, or None if it is absent."""
        if isinstance(read, Unknown):
            raise self._denied() if read.fault in {Fault.DENIED, Fault.TOKEN} else ReconcilerError(str(read))
        return read.value if isinstance(read, Found) else None

    def _denied(self) -> ReconcilerError:
        variable = {"consul": "CONSUL_HTTP_TOKEN", "nomad": "NOMAD_TOKEN"}[self.api.source]
        return ReconcilerError(
            f"creating this host's {self.api.name} token takes {self.needs}; put one in {variable}, "
            f"or name a token that was made elsewhere with --{self.api.source}-token-file"
        )


class ConsulAcls(Acls):
    """The token's accessor is the host's ID, so Consul itself refuses a second one."""

    needs = f"a valid token with {ACL_WRITE}"

    def as_host_token(self, fields: Json) -> HostToken | None:
        if fields.get("AccessorID") != str(self.host_id):
            return None
        return HostToken(str(self.host_id), frozenset(link["Name"] for link in fields.get("Policies") or ()), fields)

    async def rules(self, policy: str) -> str | None:
        # Consul 1.7 cannot read a policy by its name.
        listed = self._require(await self.api.get("/v1/acl/policies", list[Json], needs="", query=FROM_THE_LEADER))
        for stub in listed:
            if str(stub.get("Name")).lower() == policy:
                path = f"/v1/acl/policy/{segment(stub['ID'])}"
                return str(self._require(await self.api.get(path, Json, needs="", query=FROM_THE_LEADER))["Rules"])
        return None

    async def find_token(self) -> HostToken | None:
        answer = await self.api.send("GET", path := f"/v1/acl/token/{self.host_id}", FROM_THE_LEADER)
        # Consul says the same when it does not know the operator's token, but then the next write fails too.
        if isinstance(answer, Response) and answer.status in {403, 404} and "not found" in answer.text:
            return None
        return self.as_host_token(self._require(self.api.decode(answer, path, Json, "")))

    async def _create_policy(self, name: str, rules: str) -> FoundOrUnknown[None]:
        body = {"Name": name, "Description": _DESCRIPTION, "Rules": rules}
        return await self.api.write("PUT", "/v1/acl/policy", body, needs="")

    async def _create_token(self, policies: Sequence[str]) -> FoundOrUnknown[None]:
        links = [{"Name": name} for name in policies]
        body = {"AccessorID": str(self.host_id), "Description": self.token_name, "Policies": links}
        return await self.api.write("PUT", "/v1/acl/token", body, needs="")

    async def _attach(self, token: HostToken, policies: Sequence[str]) -> FoundOrUnknown[None]:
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
        return HostToken(fields["AccessorID"], frozenset(fields.get("Policies") or ()), fields)

    async def rules(self, policy: str) -> str | None:
        path = f"/v1/acl/policy/{segment(policy)}"
        found = self._require(await self.api.find(path, Json, needs="", absent=lambda a: "not found" in a.text))
        return None if found is None else str(found["Rules"])

    async def find_token(self) -> HostToken | None:
        if not (accessors := await self._accessors()):
            return None
        path = f"/v1/acl/token/{segment(accessors[0])}"
        return self.as_host_token(self._require(await self.api.get(path, Json, needs="")))

    async def ensure_token(self, policies: Sequence[str]) -> str:
        secret = await super().ensure_token(policies)
        for accessor in (await self._accessors())[1:]:  # A proxy sent the request twice.
            self._require(await self.api.write("DELETE", f"/v1/acl/token/{segment(accessor)}", needs=""))
        return secret

    async def _accessors(self) -> list[str]:
        """Oldest first."""
        query = {"filter": f"Name contains {quoted(str(self.host_id))}"}
        stubs = self._require(await self.api.get("/v1/acl/tokens", list[Json], needs="", query=query))
        return [
            stub["AccessorID"] for stub in sorted(filter(self.as_host_token, stubs), key=lambda s: s["CreateIndex"])
        ]

    async def _create_policy(self, name: str, rules: str) -> FoundOrUnknown[None]:
        body = {"Name": name, "Description": _DESCRIPTION, "Rules": rules}
        return await self.api.write("POST", f"/v1/acl/policy/{segment(name)}", body, needs="")

    async def _create_token(self, policies: Sequence[str]) -> FoundOrUnknown[None]:
        # aiohttp sends a PUT again after a dropped connection, but not a POST.
        body = {"Name": self.token_name, "Type": "client", "Policies": list(policies)}
        return await self.api.write("POST", "/v1/acl/token", body, needs="")

    async def _attach(self, token: HostToken, policies: Sequence[str]) -> FoundOrUnknown[None]:
        body = token.fields | {"Policies": [*sorted(token.policies), *policies]}
        return await self.api.write("POST", f"/v1/acl/token/{segment(token.accessor)}", body, needs="")
