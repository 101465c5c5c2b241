"""An agent's token and TLS context, read at the moment of use so that rotation needs no restart."""

import base64
import logging
import re
import ssl
from functools import cached_property

from reconciler.config.files import Stamp, read_text, stamp
from reconciler.config.redaction import register_secret
from reconciler.config.settings import AgentSettings
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

log = logging.getLogger(__name__)

_UUID = "00000000-0000-0000-0000-000000000000"
_SIGNATURES = {43, 64, 86, 128, 176, 342, 512, 683}  # The lengths, in base64, that a JWT's algorithms give.
_LIMIT = 64 * 1024
_SECRETS = ("token", "token_file", "http_auth")


class Credentials:
    def __init__(self, source: str, settings: AgentSettings) -> None:
        self._source, self._settings = source, settings
        self._token: FoundOrUnknown[str] | None = None
        self._token_stamp: Stamp = ()
        self._tls: FoundOrUnknown[ssl.SSLContext] | None = None
        self._tls_stamp: tuple[Stamp, ...] = ()
        self.token_file = settings.token_file
        self.authorization = ""
        if settings.http_auth:
            user, _, password = settings.http_auth.get_secret_value().partition(":")
            pair = f"{user}:{register_secret(password)}".encode(errors="surrogateescape")
            self.authorization = "Basic " + register_secret(base64.b64encode(pair).decode())

    @cached_property
    def anonymous(self) -> "Credentials":
        """The same certificates, with no token and no password."""
        return Credentials(self._source, self._settings.model_copy(update=dict.fromkeys(_SECRETS)))

    def token(self, *, afresh: bool = False) -> FoundOrUnknown[str]:
        """Empty when none is configured. A file that is caught empty or half-written leaves the last good token."""
        current = stamp(self.token_file) if self.token_file else ()
        if self._token is None or afresh or current != self._token_stamp:
            changed, self._token_stamp = current != self._token_stamp, current
            token = self._read_token()
            if isinstance(token, Found) or not isinstance(self._token, Found):
                self._token = token
            elif changed:
                log.warning("keeping the last good token", extra={"cause": token.cause})
        return self._token

    def tls(self) -> FoundOrUnknown[ssl.SSLContext]:
        """A certificate and key that do not match yet leave the last good pair."""
        settings = self._settings
        files = (settings.ca_file, settings.ca_path, settings.cert_file, settings.key_file)
        current = tuple(map(stamp, filter(None, files)))
        if self._tls is None or current != self._tls_stamp:
            self._tls_stamp, context = current, self._read_tls()
            if isinstance(context, Found) or not isinstance(self._tls, Found):
                self._tls = context
            else:
                log.warning("keeping the last good certificates", extra={"cause": context.cause})
        return self._tls

    def _read_token(self) -> FoundOrUnknown[str]:
        path, name = self.token_file, self._source.capitalize()
        token = self._settings.token.get_secret_value().strip() if self._settings.token else ""
        where, fix = f"the {name} token", "give the token's secret ID alone"
        if path:
            where, fix = f"the {name} token file {path}", "put the token's secret ID in it, readable by this user"
            try:
                content = read_text(path, _LIMIT).strip()
            except (OSError, ValueError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                fix = "run this as root, or as a user who may read it" if isinstance(error, PermissionError) else fix
                return Unknown(Fault.TOKEN, f"{where} cannot be read: {cause}", fix, self._source)
            # As in Consul's CLI an empty file falls back on the variable, but not in the middle of a rotation.
            token = content or ("" if isinstance(self._token, Found) else token)
            if not token or _is_truncated(token):
                return Unknown(Fault.TOKEN, f"{where} is empty or half-written", fix, self._source)
        if not re.fullmatch(r"[!-~]*", token):
            return Unknown(Fault.TOKEN, f"{where} holds more than a token", fix, self._source)
        return Found(register_secret(token))

    def _read_tls(self) -> FoundOrUnknown[ssl.SSLContext]:
        settings, name = self._settings, self._source.capitalize()
        files = f"CA {settings.ca_file or settings.ca_path}"
        try:
            context = ssl.create_default_context(cafile=settings.ca_file, capath=settings.ca_path)
            # Go reads every file of the folder; OpenSSL only those named by their hash.
            for file in sorted(settings.ca_path.iterdir()) if settings.ca_path else ():
                if file.suffix in {".pem", ".crt"}:
                    context.load_verify_locations(file)
            if settings.cert_file:
                files = f"client certificate {settings.cert_file} with key {settings.key_file or 'in the same file'}"
                # With a password given, OpenSSL never asks the terminal for one.
                context.load_cert_chain(settings.cert_file, settings.key_file, password="")
        except OSError as error:
            cause = "not PEM, or not a pair" if isinstance(error, ssl.SSLError) else error.strerror
            fix = "name readable PEM files, with an unencrypted key"
            return Unknown(Fault.TLS, f"the {name} {files} cannot be loaded: {cause}", fix, self._source)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 refuses some CAs that Go accepts.
        if settings.tls_skip_verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return Found(context)


def _is_truncated(token: str) -> bool:
    """The agents' tokens are UUIDs, or JWTs for a workload identity. Vault's have no fixed length."""
    if token.startswith("eyJ"):
        return token.count(".") < 2 or len(token.rpartition(".")[2]) not in _SIGNATURES
    shape = re.sub("[0-9a-fA-F]", "0", token)
    return shape != _UUID and _UUID.startswith(shape)
