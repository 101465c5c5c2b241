"""Whether each token is there, valid, and not about to expire."""

import stat
from collections.abc import Iterator
from contextlib import suppress

from reconciler.clients.api import Api
from reconciler.clients.diagnosis import NomadToken, OwnToken, own_token
from reconciler.clients.nomad import Nomad
from reconciler.config.settings import AgentSettings
from reconciler.doctor.access.expiry import expires_soon
from reconciler.doctor.check import CheckResult, failed, ok, warning
from reconciler.model.read import Absent, Found, Read, Unknown

# ACLs are on, and the agent will not describe the token: none is set, or it is a workload identity.
_OPAQUE_TOKEN = Found(OwnToken(accessor_id=""))


async def check_token(api: Api, settings: AgentSettings) -> tuple[list[CheckResult], Read[OwnToken]]:
    """Returns the checks and the token, which is Absent with ACLs off and Unknown if it cannot be used."""
    name, secret = f"{api.source} token", api.transport.credentials.token()
    if isinstance(secret, Unknown):
        return [failed(name, secret)], secret
    token = await own_token(api, NomadToken if api.source == "nomad" else OwnToken)
    if isinstance(token, Absent):
        return [ok(name, "ACLs are off, so none is needed")], token
    if not secret.value:
        return [ok(name, "none is set, so the agent's default applies")], _OPAQUE_TOKEN
    if isinstance(api, Nomad):
        # Nomad describes no workload identity, and old releases describe an expired token. This read refuses a bad one.
        if isinstance(accepted := await api.allocations_index(), Unknown):
            return [failed(name, accepted)], accepted
        if secret.value.startswith("eyJ"):
            return [ok(name, "a workload identity")], _OPAQUE_TOKEN
    if isinstance(token, Found):
        return list(_valid(name, token.value, settings)), token
    return [failed(name, token)], token


def _valid(name: str, token: OwnToken, settings: AgentSettings) -> Iterator[CheckResult]:
    path = settings.token_file
    if soon := expires_soon(token.expiration_time):
        fix = f"replace it in {path} before then, unless something rotates that file"
        yield warning(name, f"it {soon}", fix if path else "use token_file, which can be rotated with no restart")
    else:
        yield ok(name, f"valid, accessor {token.accessor_id}" + (f", from {path}" if path else ""))
    with suppress(OSError):
        if path and all(part.stat().st_mode & bit for part, bit in ((path, stat.S_IROTH), (path.parent, stat.S_IXOTH))):
            yield warning(name, f"every user of this host may read {path}", f"chmod o-r {path}")
