"""What a Consul agent says of its own configuration."""

from pydantic import Field

from reconciler.model.payload import Payload, Slice


class AgentSettings(Payload):
    """Consul promises no format for these, so each has the default that rules nothing out."""

    acls: bool = Field(True, alias="ACLsEnabled")
    dns_addresses: Slice[str] = Field((), alias="DNSAddrs")  # As udp://host:port.
    dns_domain: str = Field("consul.", alias="DNSDomain")
    discard_check_output: bool = False
