"""Whether each declared Connect service has a token that Consul still knows. It takes no ACL right to tell."""

from pathlib import Path

from pydantic import SecretStr

from reconciler.clients.agents import connect
from reconciler.clients.consul import Consul
from reconciler.clients.consul_identities import own_token
from reconciler.config.settings import Settings
from reconciler.core.errors import ReconcilerError
from reconciler.core.read import Absent, Fault, Unknown
from reconciler.declared.identities import declared_identities, stored_secret, token_file
from reconciler.declared.jobs import read_jobs
from reconciler.doctor.check import Check, failed, fault, ok, skipped
from reconciler.state.database import Database

_FIX = 'run `consul-reconciler identities` with a token that has acl = "write"'


async def check_identities(settings: Settings, consul: Consul | None, database: Database) -> list[Check]:
    """The job files, and one line for each identity."""
    if settings.jobs is None:
        return []
    try:
        snapshot = await read_jobs(settings, consul, database)
    except ReconcilerError as error:
        return [skipped("job files", str(error))]
    checks = [fault("job files", error, "`consul-reconciler validate` checks them") for error in snapshot.errors]
    checks = checks or [ok("job files", f"{len(snapshot.jobs)} jobs in {settings.jobs}")]
    identities = declared_identities(snapshot)
    if not identities or consul is None or isinstance(await own_token(consul), Absent):
        return checks
    return checks + [await _check(settings, service, token_file(database, key)) for key, service in identities.items()]


async def _check(settings: Settings, service: str, file: Path) -> Check:
    name = f"identity of {service}"
    try:
        secret, private = stored_secret(file)
    except FileNotFoundError:
        secret, private = "", True
    except OSError as error:
        return skipped(name, f"{file} cannot be read: {error.strerror}; run doctor as the user who ran `identities`")
    if not secret:
        return fault(name, f"its token is missing from {file}", _FIX)
    as_service = settings.consul.model_copy(update={"token": SecretStr(secret), "token_file": None})
    async with connect(settings.model_copy(update={"consul": as_service})) as agents:
        assert agents.consul is not None
        token = await own_token(agents.consul)
    if isinstance(token, Unknown) and token.fault is not Fault.TOKEN:
        return failed(name, token)
    if isinstance(token, Unknown | Absent):
        return fault(name, f"the token in {file} is revoked, or was never Consul's", _FIX)
    if not token.value.is_only(service):
        return fault(name, f"the token in {file} is not the identity of {service} alone", _FIX)
    return ok(name, str(file)) if private else fault(name, f"the mode of {file} is not 0600", _FIX)
