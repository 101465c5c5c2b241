"""Whether each address of an agent answers, over sound TLS, and has a leader behind it."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import urlsplit

from reconciler.clients.api import Api
from reconciler.clients.diagnosis import leader
from reconciler.clients.transport import Answer, Transport
from reconciler.config.credentials import Credentials
from reconciler.config.settings import ConsulSettings, Endpoint, NomadSettings
from reconciler.core.read import Fault, Found, Unknown
from reconciler.doctor.check import Check, Status, failed, fault, ok, warning
from reconciler.doctor.expiry import expires_soon

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_DER_TIME = re.compile(rb"\x17\x0d(\d{12})Z|\x18\x0f(\d{14})Z")
_HANDSHAKE_TIMEOUT = 3.0
_ONLY_CONSULS = "/v1/catalog/datacenters"


async def check_reach(api: Api, settings: ConsulSettings | NomadSettings) -> tuple[list[Check], bool]:
    """The checks, and whether some address leads to a leader."""
    # Without the token, so that a bad one cannot hide that the agent is well.
    credentials = Credentials(api.source, settings.model_copy(update={"token": None, "token_file": None}))
    results = await asyncio.gather(*(_address(api, endpoint, credentials, settings) for endpoint in settings.endpoints))
    usable = any(led for _, led in results)
    checks = [check for found, _ in results for check in found]
    if usable:  # Another address stands in for one that fails.
        checks = [warning(c.name, c.detail, c.fix) if c.status is Status.FAULT else c for c in checks]
    return [*dict.fromkeys(checks), *_client_certificate(api.source, settings)], usable


async def _address(
    shared: Api, endpoint: Endpoint, credentials: Credentials, settings: ConsulSettings | NomadSettings
) -> tuple[list[Check], bool]:
    source, api = shared.source, Api(Transport(shared.source, [endpoint], credentials))
    api.transport.deadline, api.always = shared.transport.deadline, shared.always
    path = "/v1/status/leader"
    try:
        answer = await api.send("GET", path)
        read = api.decode(answer, path, str, "")
        if isinstance(read, Unknown) and read.fault is Fault.DENIED:  # Nomad's task socket always wants a token.
            read = await leader(shared)
        if source == "consul" and isinstance(read, Found) and read.value:  # Nomad has that path too, and not this.
            other = await api.send("GET", _ONLY_CONSULS)
            if isinstance(other, Answer) and other.status == 404:
                read = api.strange(_ONLY_CONSULS, "404")
    finally:
        await api.transport.close()
    leaderless = isinstance(answer, Answer) and answer.status == 500 and answer.outage
    if isinstance(read, Unknown) and not leaderless:
        return [failed(f"{source} tls" if read.fault is Fault.TLS else source, read)], False

    checks = [ok(source, f"answers at {endpoint.url}")]
    checks += [check async for check in _tls(api, endpoint, settings.tls_skip_verify)]
    if isinstance(read, Found) and read.value:
        return [*checks, ok(f"{source} leader", read.value)], True
    said = f" ({answer.text})" if leaderless and isinstance(answer, Answer) else ""
    fix = f"start enough {api.name} servers for a quorum, and check that this agent reaches them"
    if source == "nomad" and "region" in said:
        fix = "set NOMAD_REGION or nomad.region to a region that exists"
    return [*checks, fault(f"{source} leader", f"the agent at {endpoint.url} knows no leader{said}", fix)], False


async def _tls(api: Api, endpoint: Endpoint, skip_verify: bool) -> AsyncIterator[Check]:
    name, context = f"{api.source} tls", api.transport.credentials.tls() if endpoint.url.startswith("https:") else None
    if not isinstance(context, Found):
        if not api.transport.local:
            detail = f"{endpoint.url} is plain HTTP, and not on loopback: a token crosses the network in the clear"
            yield warning(name, detail, "use https://, or the agent on this host")
        return
    if skip_verify:
        yield warning(name, "the agent's certificate is not verified", "set ca_file, and drop tls_skip_verify")
    if soon := expires_soon(_not_after(await _certificate_of(endpoint, context.value))):
        yield warning(name, f"the certificate of {endpoint.url} {soon}", "renew it, and reload the agent")
    elif not skip_verify:
        yield ok(name, f"the certificate of {endpoint.url} is verified")


def _client_certificate(source: str, settings: ConsulSettings | NomadSettings) -> list[Check]:
    """An agent that refuses an expired certificate only closes the connection."""
    with suppress(OSError, ValueError):  # The connection has reported a file that does not load.
        pem = _PEM.search(settings.cert_file.read_text()) if settings.cert_file else None
        if pem and (soon := expires_soon(_not_after(ssl.PEM_cert_to_DER_cert(pem[0])))):
            detail = f"the client certificate {settings.cert_file} {soon}"
            return [warning(f"{source} tls", detail, "replace it and its key; no restart is needed")]
    return []


async def _certificate_of(endpoint: Endpoint, context: ssl.SSLContext) -> bytes:
    url = urlsplit(endpoint.url)
    with suppress(OSError):
        async with asyncio.timeout(_HANDSHAKE_TIMEOUT):
            name = endpoint.tls_server_name or url.hostname
            _, stream = await asyncio.open_connection(url.hostname, url.port or 443, ssl=context, server_hostname=name)
        certificate: bytes = stream.get_extra_info("ssl_object").getpeercert(binary_form=True)
        stream.transport.abort()
        return certificate
    return b""


def _not_after(der: bytes) -> datetime | None:
    """The second time in a certificate. The standard library decodes only a peer's, and only once it is verified."""
    times = _DER_TIME.findall(der)
    if len(times) < 2:
        return None
    short, long = times[1]
    return datetime.strptime((long or b"20" + short).decode(), "%Y%m%d%H%M%S").replace(tzinfo=UTC)
