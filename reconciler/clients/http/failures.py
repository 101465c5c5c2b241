"""Describes a failed connection, and names the fix."""

import os
import ssl

import aiohttp

from reconciler.clients.http.bodies import MIB, TooLarge
from reconciler.model.read import Fault, Unknown

_ADDRESS = {
    "consul": "CONSUL_HTTP_ADDR or consul.address",
    "nomad": "NOMAD_ADDR or nomad.addresses",
    "vault": "VAULT_ADDR or vault.address",
}
_NAME_MISMATCH = {62, 64}  # OpenSSL's codes for a host name and an IP address.


def connection_failure(source: str, url: str, error: Exception) -> Unknown:
    agent = f"{source.capitalize()} at {url}"
    check = f"check that the agent runs, and that {_ADDRESS[source]} is right"
    variables = f"{source.upper()}_CLIENT_CERT and {source.upper()}_CLIENT_KEY"
    present = f"present a certificate that its CA signed: {variables}, or cert_file and key_file"

    def unknown(fault: Fault, cause: str, fix: str) -> Unknown:
        return Unknown(fault, f"{agent} {cause}", fix, source)

    if isinstance(error, TimeoutError):
        return unknown(Fault.UNREACHABLE, "did not answer in time", "check its load, and that it reaches its servers")
    if isinstance(tls := _ssl_cause(error), ssl.SSLCertVerificationError):
        fix = f"set {source.upper()}_CACERT or {source}.ca_file to the CA that signed it, or renew it"
        if tls.verify_code in _NAME_MISMATCH:
            fix = f"set {source.upper()}_TLS_SERVER_NAME or tls_server_name to a name in it"
        return unknown(Fault.TLS, f"has a certificate that is not trusted: {tls.verify_message.rstrip('.')}", fix)
    if tls:
        reason = str(getattr(tls, "reason", None) or "failed")
        plain = reason in {"WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"}
        fix = "it seems to speak plain HTTP: use http://" if plain else present
        return unknown(Fault.TLS, f"ended the TLS handshake: {reason.lower().replace('_', ' ')}", fix)
    if isinstance(error, aiohttp.ClientConnectorError) and not isinstance(error.os_error, ConnectionResetError):
        number = error.os_error.errno or 0
        cause = os.strerror(number).lower() if number > 0 else "its name does not resolve"
        return unknown(Fault.UNREACHABLE, f"cannot be reached: {cause}", check)
    if isinstance(error, aiohttp.ClientResponseError):
        return unknown(Fault.BAD_ANSWER, "did not answer in HTTP", f"if it speaks TLS use https://; else {check}")
    fix = "it may be restarting" if source == "vault" else "it may be restarting, or at its http_max_conns_per_client"
    if url.startswith("https://"):
        fix += f"; if it verifies clients, {present}"
    return unknown(Fault.UNREACHABLE, "closed the connection", fix)


def too_large(source: str, url: str, limit: int) -> TooLarge:
    cause = f"{source.capitalize()} at {url} sent an answer of more than {limit // MIB} MiB"
    return TooLarge(Fault.BAD_ANSWER, cause, f"check that {_ADDRESS[source]} is right, and any proxy before it", source)


def _ssl_cause(error: BaseException | None) -> ssl.SSLError | None:
    found = None
    while error is not None:  # The innermost one: aiohttp's wrappers are SSLErrors too.
        found = error if isinstance(error, ssl.SSLError) else found
        error = error.__cause__
    return found
