"""What a Consul agent says of itself at /v1/agent/self."""

from collections.abc import Callable

from pydantic import Field, field_validator

from reconciler.model.agent_settings import AgentSettings
from reconciler.model.payload import Payload, Slice


class AgentConfig(Payload):
    node_name: str
    datacenter: str
    node_id: str = ""
    version: str = ""
    partition: str = ""

    @property
    def enterprise(self) -> bool:
        return "ent" in self.version.partition("+")[2]


class Member(Payload):
    addr: str
    port: int


class _Gossip(Payload):
    members: int = Field(0, alias="members")


class _Stats(Payload):
    serf_lan: _Gossip = Field(default_factory=_Gossip, alias="serf_lan")


class Listeners(Payload):
    """Where the agent has bound its sockets, as tcp://host:port or unix://path."""

    gossip: str | None = Field(None, alias="SerfBindAddrLAN")
    http: Slice[str] = Field((), alias="HTTPAddrs")
    https: Slice[str] = Field((), alias="HTTPSAddrs")


class ConsulAgent(Payload):
    config: AgentConfig
    member: Member
    stats: _Stats = Field(default_factory=_Stats)
    listeners: Listeners = Field(default_factory=Listeners, alias="DebugConfig")
    settings: AgentSettings = Field(default_factory=AgentSettings, alias="DebugConfig")

    @field_validator("listeners", "settings", mode="wrap")
    @classmethod
    def _if_readable(cls, value: object, read: Callable[[object], Payload]) -> Payload:
        """Consul promises no format for DebugConfig, and only a host behind NAT and the reports need it."""
        try:
            return read(value)
        except ValueError:
            return read({})
