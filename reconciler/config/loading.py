"""Builds the Settings from the file, the environment and the flags. Each overrides the one before."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from reconciler.config import settings as model
from reconciler.config.files import read_text
from reconciler.config.settings import Settings
from reconciler.model.errors import ConfigError

DEFAULT_FILE = Path("/etc/consul-reconciler/config.toml")
PREFIX = "CONSUL_RECONCILER_"
_LIMIT = 1024 * 1024
_MAX_ERRORS = 20

Key = tuple[str, ...]
_SECTIONS: dict[str, type[model.Section]] = {
    "consul": model.ConsulSettings,
    "nomad": model.NomadSettings,
    "vault": model.VaultSettings,
    "cluster": model.ClusterSettings,
    "include": model.Selection,
    "exclude": model.Selection,
    "addresses": model.Endpoint,
}
VARIABLES: dict[str, Key] = {
    "CONSUL_HTTP_ADDR": ("consul", "address"),
    "CONSUL_HTTP_TOKEN": ("consul", "token"),
    "CONSUL_HTTP_TOKEN_FILE": ("consul", "token_file"),
    "CONSUL_HTTP_AUTH": ("consul", "http_auth"),
    "CONSUL_HTTP_SSL": ("consul", "ssl"),
    "CONSUL_HTTP_SSL_VERIFY": ("consul", "tls_skip_verify"),
    "CONSUL_CACERT": ("consul", "ca_file"),
    "CONSUL_CAPATH": ("consul", "ca_path"),
    "CONSUL_CLIENT_CERT": ("consul", "cert_file"),
    "CONSUL_CLIENT_KEY": ("consul", "key_file"),
    "CONSUL_TLS_SERVER_NAME": ("consul", "tls_server_name"),
    "CONSUL_NAMESPACE": ("consul", "namespace"),
    "CONSUL_PARTITION": ("consul", "partition"),
    "NOMAD_ADDR": ("nomad", "addresses"),
    "NOMAD_TOKEN": ("nomad", "token"),
    "NOMAD_TOKEN_FILE": ("nomad", "token_file"),
    "NOMAD_REGION": ("nomad", "region"),
    "NOMAD_HTTP_AUTH": ("nomad", "http_auth"),
    "NOMAD_CACERT": ("nomad", "ca_file"),
    "NOMAD_CAPATH": ("nomad", "ca_path"),
    "NOMAD_CLIENT_CERT": ("nomad", "cert_file"),
    "NOMAD_CLIENT_KEY": ("nomad", "key_file"),
    "NOMAD_TLS_SERVER_NAME": ("nomad", "tls_server_name"),
    "NOMAD_SKIP_VERIFY": ("nomad", "tls_skip_verify"),
    **{PREFIX + name.upper(): (name,) for name in Settings.model_fields if name not in _SECTIONS},
}
# These are applied only when a template reads a secret. Many hosts have them set for other programs.
VAULT_VARIABLES = {
    "VAULT_ADDR": "address",
    "VAULT_TOKEN": "token",
    "VAULT_TOKEN_FILE": "token_file",
    "VAULT_NAMESPACE": "namespace",
    "VAULT_CACERT": "ca_file",
    "VAULT_CAPATH": "ca_path",
    "VAULT_CLIENT_CERT": "cert_file",
    "VAULT_CLIENT_KEY": "key_file",
    "VAULT_TLS_SERVER_NAME": "tls_server_name",
    "VAULT_SKIP_VERIFY": "tls_skip_verify",
}
_OPPOSITE = {"true": "false", "t": "false", "1": "false", "false": "true", "f": "true", "0": "true"}


def load_settings(file: Path | None, flags: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    """Flags are named as the top-level settings, and are None when not given."""
    named = file or environ.get(PREFIX + "CONFIG")
    path = Path(named) if named else DEFAULT_FILE
    text = _read(path, optional=not named)
    try:
        values = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", str(error))
        line = place[1] if place and place[1] else len(text.splitlines())
        cause = str(error)[: place.start()] if place else "nested too deeply"
        raise ConfigError(f'{path}:{line}: not valid TOML ({cause}); write key = "value", one to a line') from None
    except ValueError:  # Python refuses to read an integer of thousands of digits, and tomllib does not say where.
        longest = max(re.finditer("[0-9_]+", text), key=lambda digits: len(digits[0]))
        line = text.count("\n", 0, longest.start()) + 1
        raise ConfigError(f"{path}:{line}: {model.NUMBER_TOO_LARGE}") from None

    origins: dict[Key, str] = {}
    for origin, key, value in _overrides(flags, environ):
        table = values.setdefault(key[0], {}) if len(key) > 1 else values
        if isinstance(table, dict):
            if key[-1] == "token":
                table.pop("token_file", None)  # Or the file's setting would override the variable.
            table[key[-1]], origins[key] = value, origin
    try:
        return Settings.of(values, blank_file=None if text.strip() else path)
    except ValidationError as error:
        mistakes = {_key(details): details for details in reversed(error.errors()[:_MAX_ERRORS])}
        # A list whose one item is bad is also reported as too short.
        keys = [key for key in mistakes if not any(other != key == other[: len(key)] for other in mistakes)]
        keys.sort(key=lambda key: _line_of(key, text))
        raise ConfigError("\n".join(_explain(mistakes[key], origins, path, text) for key in keys)) from None


def with_vault_variables(settings: model.VaultSettings, environ: Mapping[str, str] = os.environ) -> model.VaultSettings:
    """Raises ConfigError."""
    given = {key: value for name, key in VAULT_VARIABLES.items() if (value := environ.get(name, "").strip())}
    # As for the agents, a token in the environment beats a token file in the configuration.
    left_out = {"interval", "token_file"} if "token" in given else {"interval"}
    values = settings.model_dump(exclude_unset=True, exclude=left_out)
    try:
        return model.VaultSettings.model_validate(values | given).model_copy(update={"interval": settings.interval})
    except ValidationError as error:
        origins: dict[Key, str] = {(key,): name for name, key in VAULT_VARIABLES.items()}
        raise ConfigError(_explain(error.errors()[0], origins, DEFAULT_FILE, "")) from None


def _read(path: Path, *, optional: bool) -> str:
    try:
        return read_text(path, _LIMIT)
    except OSError as error:
        if optional and isinstance(error, FileNotFoundError):
            return ""
        # A file that exists may say dry_run or exclude, so going on without it is not safe.
        raise ConfigError(f"{path}: {error.strerror}; name a readable file with --config (/dev/null: none)") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _overrides(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Iterator[tuple[str, Key, Any]]:
    for name in (name for name in environ if name.startswith(PREFIX) and name not in VARIABLES):
        # Others may set such names too. But a slip in DRY_RUN must not turn removals on.
        known = Settings.model_fields.keys() - _SECTIONS.keys()
        if close := difflib.get_close_matches(name.removeprefix(PREFIX).lower(), known, n=1, cutoff=0.85):
            raise ConfigError(f"{name} is not a setting; did you mean {PREFIX}{close[0].upper()}?")
    for name, key in VARIABLES.items():
        if value := environ.get(name, "").strip():
            yield name, key, _OPPOSITE.get(value.lower(), value) if name == "CONSUL_HTTP_SSL_VERIFY" else value
    for name, flag in flags.items():
        if flag is not None:
            yield "--" + name.replace("_", "-"), (name,), flag


def _key(error: ErrorDetails) -> Key:
    return tuple(part for part in error["loc"] if isinstance(part, str))


def _explain(error: ErrorDetails, origins: Mapping[Key, str], path: Path, text: str) -> str:
    key = _key(error)
    cause = error["msg"].removeprefix("Value error, ")
    if not key:
        return cause
    if origin := origins.get(key[:2]) or origins.get(key[:1]):
        return f"{origin}: {cause}"
    line = _line_of(key, text)
    where = f"{path}:{line}: " if line else ""
    if error["type"] == "extra_forbidden":
        return f"{where}unknown setting {'.'.join(key)[:64]!r}; {_suggestion(key)}"
    fixes = {
        "tuple_type": 'write a list, as in ["a", "b"]',
        "model_type": f"write a table, as in [{key[-1]}]",
        "bool_parsing": "write true or false",
        "path_type": "write a path in quotes",
        "missing": "it is required; add it",
    }
    return f"{where}{'.'.join(key)}: {fixes.get(error['type'], cause)}"


def _suggestion(key: Key) -> str:
    known = list((_SECTIONS[key[-2]] if len(key) > 1 else Settings).model_fields)
    if len(key) > 1 and key[-1] in Settings.model_fields:
        return "move it to the top of the file, above the first [table]"
    if close := difflib.get_close_matches(key[-1], known, n=1):
        return f"did you mean {close[0]!r}?"
    if sections := [f"[{name}]" for name, section in _SECTIONS.items() if key[-1] in section.model_fields]:
        return f"it belongs under {' or '.join(sections[:2])}"
    return f"remove it, or use one of {', '.join(known)}"


def _line_of(key: Key, text: str) -> int:
    """tomllib keeps no positions, so look for each part of the key in turn."""
    lines, found = text.splitlines(), 0
    for part in key:
        pattern = re.compile(rf"""^[^#]*(?<![\w-]){re.escape(part)}["']?\s*[=.\]]""")
        start = max(found, 1)
        found = next((n for n, line in enumerate(lines[start - 1 :], start) if pattern.match(line)), found)
    return found
