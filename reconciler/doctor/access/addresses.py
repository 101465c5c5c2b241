"""Whether each address of an agent answers as that agent, and has a leader behind it."""

import asyncio
from dataclasses import replace

from reconciler.clients.api import Api
from reconciler.clients.diagnosis import OWN_PATH, separate_client
from reconciler.clients.http.transport import LEADER_PATH, Response
from reconciler.config.credentials import Credentials
from reconciler.config.settings import ConsulSettings, Endpoint, NomadSettings
from reconciler.doctor.access.tls import check_client_certificate, check_tls
from reconciler.doctor.check import CheckResult, Severity, failed, fault, ok
from reconciler.model.read import Fault, Found, Unknown


async def check_reach(api: Api, settings: ConsulSettings | NomadSettings) -> tuple[list[CheckResult], bool]:
    """Returns the checks, and whether some address leads to a leader."""
    tokenless = Credentials(api.source, settings.model_copy(update={"token": None, "token_file": None}))

    async def address(endpoint: Endpoint) -> list[CheckResult]:
        # First without the token, so that a bad one cannot hide that the agent is healthy.
        for credentials in (tokenless, api.transport.credentials):
            async with separate_client(api, [endpoint], credentials) as one:
                answer = await one.send("GET", LEADER_PATH)
                if isinstance(answer, Unknown) or answer.status not in {401, 403}:
                    return await _diagnose(one, endpoint, answer, skip_verify=settings.tls_skip_verify)
                refusal = f"{endpoint.url} refuses every request ({answer.status} {answer.text})"
        fix = "a task's api.sock needs a valid token, even with ACLs off; a proxy may need http_auth"
        return [fault(api.source, refusal, fix)]

    results = await asyncio.gather(*map(address, settings.endpoints))
    usable = any(all(check.status is not Severity.FAULT for check in found) for found in results)
    checks = [check for found in results for check in found]
    if usable:  # One address works, so the others' faults are only warnings.
        checks = [replace(c, status=Severity.WARNING) if c.status is Severity.FAULT else c for c in checks]
    return [*dict.fromkeys(checks), *check_client_certificate(api.source, settings.cert_file)], usable


async def _diagnose(
    api: Api, endpoint: Endpoint, answer: Response | Unknown, *, skip_verify: bool
) -> list[CheckResult]:
    source, read = api.source, api.decode(answer, LEADER_PATH, str, "")
    outage = answer.text if isinstance(answer, Response) and answer.status == 500 and answer.outage else ""
    if isinstance(read, Unknown) and not outage:
        return [failed(f"{source} tls" if read.fault is Fault.TLS else source, read)]
    leader = read.value if isinstance(read, Found) else ""
    # Both agents name a leader, so that alone does not tell them apart.
    other = await api.send("GET", OWN_PATH[source]) if leader else None
    if isinstance(other, Response) and other.status == 404:
        return [failed(source, api.bad_answer(OWN_PATH[source], "404"))]

    checks = [ok(source, f"answers at {endpoint.url}"), *await check_tls(api, endpoint, skip_verify=skip_verify)]
    if leader:
        return [*checks, ok(f"{source} leader", leader)]
    fix = f"start enough {api.name} servers for a quorum, and check that this agent reaches them"
    if source == "nomad" and "region" in outage:
        fix = "set NOMAD_REGION or nomad.region to a region that exists"
    said = f" ({outage})" if outage else ""
    return [*checks, fault(f"{source} leader", f"the agent at {endpoint.url} knows no leader{said}", fix)]
