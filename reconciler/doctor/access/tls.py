"""Whether a connection that works is also safe, and will go on working."""

import asyncio
import re
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from reconciler.clients.api import Api
from reconciler.config.settings import Endpoint
from reconciler.doctor.access.expiry import expires_soon
from reconciler.doctor.check import CheckResult, ok, warning
from reconciler.model.read import require

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_DER_TIME = re.compile(rb"\x17\x0d(\d{12})Z|\x18\x0f(\d{14})Z")
_HANDSHAKE_TIMEOUT = 3.0


async def check_tls(api: Api, endpoint: Endpoint, *, skip_verify: bool) -> list[CheckResult]:
    """`api` has this one address, and has had an answer from it."""
    name, url = f"{api.source} tls", endpoint.url
    if not url.startswith("https:"):
        detail = f"{url} is plain HTTP, and not on loopback: a token crosses the network in the clear"
        return [] if api.transport.local else [warning(name, detail, "use https://, or the agent on this host")]
    checks = []
    if skip_verify:
        checks.append(warning(name, "the agent's certificate is not verified", "set ca_file, and drop tls_skip_verify"))
    if soon := expires_soon(_not_after(await _certificate_of(endpoint, require(api.transport.credentials.tls())))):
        checks.append(warning(name, f"the certificate of {url} {soon}", "renew it, and reload the agent"))
    return checks or [ok(name, f"the certificate of {url} is verified")]


def check_client_certificate(source: str, file: Path | None) -> list[CheckResult]:
    """An agent that refuses an expired certificate only closes the connection."""
    with suppress(OSError, ValueError):  # The connection has reported a file that does not load.
        pem = _PEM.search(file.read_text()) if file else None
        if pem and (soon := expires_soon(_not_after(ssl.PEM_cert_to_DER_cert(pem[0])))):
            fix = "replace it and its key; no restart is needed"
            return [warning(f"{source} tls", f"the client certificate {file} {soon}", fix)]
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
    """Returns the expiry, a certificate's second timestamp. The standard library decodes only a verified peer's."""
    times = _DER_TIME.findall(der)
    if len(times) < 2:
        return None
    short, long = times[1]
    return datetime.strptime((long or b"20" + short).decode(), "%Y%m%d%H%M%S").replace(tzinfo=UTC)
