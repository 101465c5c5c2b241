"""Which Nomad region the client speaks to. Nomad's API has no cluster ID, so its servers' IDs stand for one."""

from dataclasses import dataclass

from reconciler.clients.nomad import NODE_READ, Nomad
from reconciler.core.payload import Map, Payload, Slice
from reconciler.core.read import Found, Listing, Unknown


class _Member(Payload):
    tags: Map[str]


class _Members(Payload):
    server_region: str
    members: Slice[_Member]


@dataclass(frozen=True, slots=True)
class Region:
    name: str
    servers: frozenset[str]


async def read_region(nomad: Nomad) -> Listing[Region]:
    read = await nomad.get("/v1/agent/members", _Members, needs=NODE_READ)
    if isinstance(read, Unknown):
        return read
    # This call is not forwarded to another region, but the list has the servers of all that are federated.
    name = nomad.always.get("region") or read.value.server_region
    tags = [member.tags for member in read.value.members]
    return Found(Region(name, frozenset(t["id"] for t in tags if t.get("region") == name and "id" in t)))
