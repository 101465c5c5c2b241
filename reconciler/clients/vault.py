"""Reads secrets from Vault, and renews their leases. Only templates use it."""

import math
from functools import cached_property
from typing import Generic, TypeVar
from urllib.parse import quote

import msgspec

from reconciler.clients.http.transport import Query, Response, Transport
from reconciler.config.credentials import Credentials
from reconciler.config.loading import with_vault_variables
from reconciler.config.settings import VaultSettings
from reconciler.model.errors import ConfigError
from reconciler.model.read import Absent, Fault, Found, FoundOrUnknown, Read, Unknown

T = TypeVar("T")
_TIMEOUT = 30.0  # A secrets engine may have to wait for a database or a cloud.
_TOKEN = "VAULT_TOKEN or vault.token_file"
_ADDRESS = "VAULT_ADDR or vault.address"
KV_MOUNTS = {"kv", "generic", "cubbyhole"}
NOT_READ = Unknown(Fault.LOCAL, "a dry run does not read it, because that could make a credential", source="vault")


class Secret(msgspec.Struct):
    data: msgspec.Raw  # Left as JSON, so that a number keeps its digits.
    request_id: str = ""
    lease_id: str = ""
    lease_duration: int = 0
    renewable: bool = False
    warnings: list[str] | None = None
    mount_type: str = ""


class _Mount(msgspec.Struct):
    path: str = ""
    type: str = ""
    options: dict[str, str] | None = None


class _Keys(msgspec.Struct):
    keys: list[str] | None = None


class _Answer(msgspec.Struct, Generic[T]):
    data: T


class _Capabilities(msgspec.Struct):
    capabilities: list[str]


class _Renewal(msgspec.Struct):
    lease_duration: int


class _Refusal(msgspec.Struct):
    errors: list[str] | None = None
    data: dict[str, object] | None = None


class Vault:
    """Looks at the VAULT_* variables on first use, so that a bad one fails only the templates that read a secret."""

    def __init__(self, settings: VaultSettings, deadline: float = math.inf) -> None:
        self.interval = settings.interval
        self._settings, self._deadline = settings, deadline
        self.headers: dict[str, str] = {}  # They replace the transport's.

    @cached_property
    def transport(self) -> Transport | Unknown:
        try:
            settings = with_vault_variables(self._settings)
        except ConfigError as error:
            return Unknown(Fault.LOCAL, str(error))
        if not settings.endpoints:
            return Unknown(Fault.LOCAL, "Vault's address is not set", f"set {_ADDRESS}")
        transport = Transport("vault", settings.endpoints, Credentials("vault", settings))
        transport.deadline = self._deadline
        # Vault Agent's and Vault Proxy's listeners can require the first.
        transport.headers = {"X-Vault-Request": "true", "X-Vault-Namespace": settings.namespace}
        return transport

    def token(self) -> FoundOrUnknown[str]:
        return self.transport if isinstance(self.transport, Unknown) else self.transport.credentials.token()

    async def close(self) -> None:
        if isinstance(transport := vars(self).get("transport"), Transport):
            await transport.close()

    async def read(self, path: str, query: Query, *, dry_run: bool = False) -> Read[Secret]:
        """A dry run reads only KV, since any other read may make a credential. It gives NOT_READ for those."""
        mount = await self._mount(path)
        if isinstance(mount, Unknown):
            return mount
        if dry_run and mount.type not in KV_MOUNTS:
            return await self._why_denied(path, mount) or NOT_READ
        path = self._in_version_2(path, mount, "data", "metadata", "subkeys")
        answer = await self._send("GET", path, query)
        if _is_absent(answer):
            return Absent()
        read = self._decode(answer, Secret, _rule(path, mount, "read"))
        if isinstance(read, Found):
            read.value.mount_type = mount.type  # Older servers do not say.
            token, data = self.token(), bytes(read.value.data)
            if isinstance(token, Found) and token.value and f'"id":"{token.value}"'.encode() in data:  # A lookup.
                return Unknown(Fault.DENIED, "the answer holds the reconciler's own token, which no template may read")
        return read

    async def names(self, path: str) -> FoundOrUnknown[list[str]]:
        mount = await self._mount(path)
        if isinstance(mount, Unknown):
            return mount
        path = self._in_version_2(path, mount, "metadata")
        answer = await self._send("GET", path, {"list": "true"})
        if _is_absent(answer):
            return Found([])
        read = self._decode(answer, _Answer[_Keys], _rule(f"{path}/", mount, "list"))
        return read if isinstance(read, Unknown) else Found(sorted(read.value.data.keys or ()))

    async def renew(self, lease_id: str, seconds: int) -> FoundOrUnknown[int]:
        """Returns the seconds that the lease now has."""
        answer = await self._send("PUT", "sys/leases/renew", body={"lease_id": lease_id, "increment": seconds})
        read = self._decode(answer, _Renewal, 'path "sys/leases/renew" { capabilities = ["update"] }')
        return read if isinstance(read, Unknown) else Found(read.value.lease_duration)

    async def _why_denied(self, path: str, mount: _Mount) -> Unknown | None:
        needs = _rule(path, mount, "read")
        answer = await self._send("POST", "sys/capabilities-self", body={"paths": [path]})
        if isinstance(read := self._decode(answer, _Capabilities, needs), Unknown):
            return read
        allowed = {"read", "root"}.intersection(read.value.capabilities)
        return None if allowed else self._failure(Response(403, {}, b""), needs)

    async def _mount(self, path: str) -> _Mount | Unknown:
        """Any right on a mount lets a token ask for this. After a refusal, the read itself says what is wrong."""
        answer = await self._send("GET", f"sys/internal/ui/mounts/{path}")
        if isinstance(answer, Response) and answer.status in {400, 403, 404}:
            return _Mount()
        read = self._decode(answer, _Answer[_Mount], "")
        return read if isinstance(read, Unknown) else read.value.data

    def _in_version_2(self, path: str, mount: _Mount, *folders: str) -> str:
        """As in consul-template, a path of KV version 2 that names none of these folders gets the first."""
        if mount.type != "kv" or (mount.options or {}).get("version") != "2":
            return path
        assert isinstance(self.transport, Transport)
        prefix, namespace = mount.path, (self.transport.headers | self.headers)["X-Vault-Namespace"]
        if not f"{path}/".startswith(prefix):  # Vault may put the namespace before the mount.
            prefix = prefix.removeprefix(namespace.strip("/") + "/")
        rest = f"{path}/".removeprefix(prefix)
        # To a read, `kv/data` is the secret called data. To a list, `kv/metadata` is the top folder.
        named = rest.partition("/")[0] in folders and (rest.count("/") > 1 or folders[0] == "metadata")
        return path if named else f"{prefix}{folders[0]}/{rest}".rstrip("/")

    async def _send(
        self, method: str, path: str, query: Query | None = None, body: object = None
    ) -> Response | Unknown:
        if isinstance(self.transport, Unknown):
            return self.transport
        return await self.transport.request(method, f"/v1/{quote(path)}", query, body, _TIMEOUT, headers=self.headers)

    def _decode(self, answer: Response | Unknown, shape: type[T], needs: str) -> FoundOrUnknown[T]:
        if isinstance(answer, Unknown):
            return answer
        if answer.status != 200:
            return self._failure(answer, needs)
        try:
            return Found(msgspec.json.decode(answer.body, type=shape))
        except (ValueError, RecursionError):  # Its text may quote the body.
            return _unknown(Fault.BAD_ANSWER, "Vault's answer is not what its API sends", f"check {_ADDRESS}")

    def _failure(self, answer: Response, needs: str) -> Unknown:
        """Never quotes the answer: a secrets engine's error can hold a password."""
        text, status = answer.text, answer.status
        if status == 403 and self.token() == Found(""):
            return _unknown(
                Fault.DENIED, "Vault needs a token, and none is set", f"set {_TOKEN} to one with: {needs}", needs
            )
        if status == 403 and "invalid token" in text:
            cause = "Vault does not know the token: it is wrong, revoked or expired"
            return _unknown(Fault.TOKEN, cause, f"put a valid one in {_TOKEN}")
        if status == 403:
            return _unknown(
                Fault.DENIED, "the Vault token is denied, or has expired", f"add to its policy: {needs}", needs
            )
        if "Vault is sealed" in text:
            return _unknown(Fault.UNREACHABLE, "Vault is sealed", "unseal it")
        if "HTTP request to an HTTPS server" in text:
            return _unknown(Fault.TLS, "Vault speaks TLS", "use https:// in its address")
        if status == 307:
            cause = "Vault redirects to its active node, and redirects are never followed"
            return _unknown(Fault.UNREACHABLE, cause, f"set {_ADDRESS} to that node, or turn request forwarding on")
        if status >= 500 or status in {412, 429}:
            return _unknown(Fault.UNREACHABLE, f"Vault cannot answer now ({status})", "`vault read` shows the cause")
        return _unknown(Fault.BAD_ANSWER, f"Vault answered {status}", "check the path; `vault read` shows the cause")


def _unknown(fault: Fault, cause: str, fix: str, needs: str = "") -> Unknown:
    return Unknown(fault, cause, fix, "vault", needs)


def _rule(path: str, mount: _Mount, capability: str) -> str:
    rule = f'path "{path}" {{ capabilities = ["{capability}"] }}'
    folder = "metadata" if capability == "list" else "data"
    return rule if mount.type or f"/{folder}/" in path else f"{rule}, with {folder}/ after the mount for KV version 2"


def _is_absent(answer: Response | Unknown) -> bool:
    """Vault's own 404 has no errors, or the metadata of a deleted version. A wrong mount's or a proxy's does not."""
    if isinstance(answer, Unknown) or answer.status != 404:
        return False
    try:
        refusal = msgspec.json.decode(answer.body, type=_Refusal)
    except (ValueError, RecursionError):
        return False
    return refusal.errors == [] or "metadata" in (refusal.data or {})
