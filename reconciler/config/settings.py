"""Every setting, in the shape of the configuration file. docs/configuration.md describes them."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    PrivateAttr,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from yarl import URL

from reconciler.model.address import Address, parse_address
from reconciler.model.duration import parse_duration
from reconciler.model.policy import Patterns, Policy, Scope

_MAX_LENGTH = 4096  # Linux's limit for a path.
NUMBER_TOO_LARGE = "the number is too large; write one of at most 18 digits"


def _check_size(value: object) -> None:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str | Path) and len(str(item)) > _MAX_LENGTH:
            raise ValueError(f"the value is too long; write one of at most {_MAX_LENGTH:,} characters")
        if isinstance(item, int | float) and abs(item) >= 10**18:
            raise ValueError(NUMBER_TOO_LARGE)


def _listen(value: object) -> Address:
    if address := parse_address(str(value)):
        return address
    raise ValueError(f"{value!r} is not an address; write HOST:PORT, as in 127.0.0.1:9746 or [::1]:9746")


def _url(value: str) -> str:
    if value.startswith("unix://") and value != "unix://" and value.isprintable():
        return value
    # The value is not echoed: it may hold a password.
    hint = "write http://HOST:PORT, https://HOST:PORT or unix:///PATH"
    try:
        url = URL(value if "://" in value else f"http://{value}")
        good = url.scheme in {"http", "https"} and url.host and url.port and url.host.encode("idna")
    except ValueError:
        raise ValueError(f"not an address; {hint}") from None
    if "@" in value:
        raise ValueError("an address may not hold a user or password; use CONSUL_HTTP_AUTH or NOMAD_HTTP_AUTH")
    if not good or re.search(r"[?# ]|://.*://", value) or not value.isprintable():
        raise ValueError(f"not an address; {hint}")
    return value.rstrip("/")


def _path(value: Path) -> Path:
    if "\0" in str(value) or not value.parts:
        raise ValueError("not a path; name a file or folder, or leave the setting out")
    return value


def _not_a_token(value: Path) -> Path:
    """Messages show the path, so a token given here by mistake would leak."""
    uuid, jwt = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", r"eyJ[\w-]+\.[\w-]+\.[\w-]+"
    if re.fullmatch(rf"{uuid}|{jwt}|(hv)?[sb]\.[\w-]{{24,}}(\.\w+)?", str(value)):
        raise ValueError("this looks like a token; give the path of a file that holds it")
    return value


def _schedule(value: str) -> str:
    if value:
        from reconciler.config.schedule import Schedule  # APScheduler is slow to import.

        Schedule(value)
    return value


def _default_only(value: str) -> str:
    if value not in {"", "default"}:
        raise ValueError(f"{value!r} is not supported, only Consul's default namespace and partition are; unset it")
    return value


def _header(value: str) -> str:
    if not re.fullmatch("[!-~]*", value):
        raise ValueError("not a namespace; write its path, as in team/shop")
    return value


Duration = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Url = Annotated[str, AfterValidator(_url)]
FilePath = Annotated[Path, AfterValidator(_path)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _within_limits(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name != "token":  # A JWT can be longer.
            _check_size(value)
        return value


class Selection(Section):
    services: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()


class Endpoint(Section):
    url: Url
    tls_server_name: str = ""

    @model_validator(mode="before")
    @classmethod
    def _plain_string(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @property
    def socket(self) -> str | None:
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else None

    @property
    def origin(self) -> str:
        """What a request's path is appended to."""
        return "http://localhost" if self.socket else str(URL(self.url)).rstrip("/")


class AgentSettings(Section):
    token: SecretStr | None = None
    token_file: Annotated[FilePath, AfterValidator(_not_a_token)] | None = None
    http_auth: SecretStr | None = None
    ca_file: FilePath | None = None
    ca_path: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    tls_server_name: str = ""
    tls_skip_verify: bool = False

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("a client key is given without its certificate; set cert_file too")
        return self


class ConsulSettings(AgentSettings):
    address: Url = "127.0.0.1:8500"
    ssl: bool = False
    namespace: Annotated[str, AfterValidator(_default_only)] = ""
    partition: Annotated[str, AfterValidator(_default_only)] = ""

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        # As in Consul's own CLI, `http://` does not turn CONSUL_HTTP_SSL off.
        url = self.address.removeprefix("http://")
        if "://" not in url:
            url = f"{'https' if self.ssl else 'http'}://{url}"
        return (Endpoint(url=url, tls_server_name=self.tls_server_name),)


class NomadSettings(AgentSettings):
    addresses: Annotated[
        tuple[Endpoint, ...],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        Field(min_length=1),
    ] = Field(default_factory=lambda: (Endpoint(url="http://127.0.0.1:4646"),))
    region: str = ""

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        return tuple(
            Endpoint(
                url=endpoint.url if "://" in endpoint.url else f"http://{endpoint.url}",
                tls_server_name=endpoint.tls_server_name or self.tls_server_name,
            )
            for endpoint in self.addresses
        )


class VaultSettings(AgentSettings):
    address: Url | None = None
    namespace: Annotated[str, AfterValidator(_header)] = ""
    interval: Annotated[Duration, Field(ge=1)] = 60.0

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        if not self.address:
            return ()
        url = self.address if "://" in self.address else f"https://{self.address}"
        return (Endpoint(url=url, tls_server_name=self.tls_server_name),)


class ClusterSettings(Section):
    min_gap: Duration = 0.05
    schedule: Annotated[str, AfterValidator(_schedule)] = ""
    lock_key: str = ""
    breaker_nodes: Annotated[int, Field(ge=0)] = 3
    breaker_percent: Annotated[float, Field(ge=0, le=100)] = 20.0
    nomad_cluster_id: str = ""


class Settings(Section):
    scope: Scope = Scope.NODE
    dry_run: bool = False
    grace: Duration = 120.0
    interval: Annotated[Duration, Field(gt=0)] = 30.0
    listen: Annotated[Address, PlainValidator(_listen)] = Address("127.0.0.1", 9746)
    status_page: bool | None = None  # Unset: on loopback only.
    state_dir: FilePath | None = None
    jobs: FilePath | None = None
    templates: bool = False
    trusted_jobs: tuple[str, ...] = ()
    no_consul: bool = False
    no_nomad: bool = False
    restore_eligibility: bool | None = None  # Unset: only after the drain unit's own drain.
    readiness_checks: bool = False
    own_all_nodes: bool = False
    revoke_tokens: bool = False
    sweep_nomad_registry: bool = False
    prune_nodes: Annotated[Duration, Field(gt=0)] | None = None
    rate_limit: Annotated[float, Field(ge=0)] = 0.0
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    include: Selection = Field(default_factory=Selection)
    exclude: Selection = Field(default_factory=Selection)
    consul: ConsulSettings = Field(default_factory=ConsulSettings)
    nomad: NomadSettings = Field(default_factory=NomadSettings)
    vault: VaultSettings = Field(default_factory=VaultSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    _blank_file: Path | None = PrivateAttr(None)

    @property
    def blank_file(self) -> Path | None:
        """The configuration file, if it was missing or held only white space."""
        return self._blank_file

    @classmethod
    def of(cls, values: dict[str, Any], blank_file: Path | None) -> Self:
        settings = cls.model_validate(values)
        settings._blank_file = blank_file
        return settings

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.templates and self.no_nomad:
            raise ValueError("templates are those of Nomad's jobs; drop the setting, or drop --no-nomad")
        if self.scope is Scope.CLUSTER and self.no_nomad:
            raise ValueError("cluster scope needs Nomad; drop --no-nomad")
        if self.scope is Scope.CLUSTER and self.no_consul and (self.revoke_tokens or self.prune_nodes):
            raise ValueError("revoke_tokens and prune_nodes need Consul; drop them, or drop --no-consul")
        if self.scope is Scope.CLUSTER and (self.jobs or self.restore_eligibility):
            raise ValueError("jobs and restore_eligibility concern one host; drop them, or use --scope node")
        return self

    @property
    def policy(self) -> Policy:
        return Policy(
            scope=self.scope,
            grace=self.grace,
            include=Patterns(self.include.services, self.include.nodes),
            exclude=Patterns(self.exclude.services, self.exclude.nodes),
            own_all_nodes=self.own_all_nodes,
            breaker_nodes=self.cluster.breaker_nodes,
            breaker_percent=self.cluster.breaker_percent,
            revoke_tokens=self.revoke_tokens,
            sweep_nomad_registry=self.sweep_nomad_registry,
            prune_nodes=self.prune_nodes,
        )
