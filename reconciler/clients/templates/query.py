"""One read that a template asks for."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """Each value is the name of the template function that makes the query."""

    SOURCE = "source"  # A template's own text, in a file. It has no function.
    FILE = "file"
    KEY = "key"
    TREE = "tree"
    SERVICE = "service"
    CONNECT = "connect"
    SERVICES = "services"
    NODE = "node"
    NODES = "nodes"
    DATACENTERS = "datacenters"
    REACHABLE_DATACENTERS = "datacenters true"
    CA_ROOTS = "caRoots"
    CA_LEAF = "caLeaf"
    SECRET = "secret"
    SECRETS = "secrets"
    NOMAD_SERVICE = "nomadService"
    NOMAD_SERVICES = "nomadServices"
    NOMAD_VAR = "nomadVar"
    NOMAD_VAR_LIST = "nomadVarList"

    @property
    def asks_nomad(self) -> bool:
        return self.startswith("nomad")

    @property
    def asks_vault(self) -> bool:
        return self in {Kind.SECRET, Kind.SECRETS}

    @property
    def is_secret(self) -> bool:
        """Whether the answer may reach only the template's destination."""
        return self in {Kind.SECRET, Kind.CA_LEAF, Kind.NOMAD_VAR}


Parameters = tuple[tuple[str, str], ...]


class Query(NamedTuple):
    """One read. Templates that differ only in the tag or health that they select share it."""

    kind: Kind
    name: str = ""
    parameters: Parameters = ()

    def __str__(self) -> str:
        where = ", ".join(f"{name} {value}" for name, value in self.parameters if name != "choose")
        return f"{self.kind}{f' {self.name!r}' if self.name else ''}{f' ({where})' if where else ''}"


class PrivateQuery(Query):
    """A query that the template may have built from a secret, so no message names it. It equals the plain query."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"{self.kind} [redacted]"
