"""Nomad's variables under consul-reconciler/, each with one item, changed by compare-and-set.

They are not Consul keys, because the usual policy for tasks lets every task read every key.
"""

from dataclasses import dataclass
from urllib.parse import quote

from reconciler.clients.api import quoted
from reconciler.clients.http.transport import Response
from reconciler.clients.nomad import Nomad
from reconciler.clients.watches import Topic
from reconciler.model.payload import FastPayload
from reconciler.model.read import Absent, Found, FoundOrUnknown, Unknown

_TOP, _ITEM = "consul-reconciler", "record"
LIMIT = 64 * 1024 - len(_ITEM)


@dataclass(frozen=True, slots=True)
class Place:
    folder: str  # Policies grant rights by it.
    namespace: str
    name: str  # Fit for a variable's path.

    def __str__(self) -> str:
        return f"the variable {_TOP}/{self.folder}/{self.name}@{self.namespace}"

    @property
    def path(self) -> str:
        return f"/v1/var/{_TOP}/{self.folder}/{quote(self.name)}"

    def rule(self, capability: str) -> str:
        variables = f'variables {{ path "{_TOP}/{self.folder}/*" {{ capabilities = ["{capability}"] }} }}'
        return f'namespace {quoted(self.namespace)} {{ capabilities = ["read-job"] {variables} }}'


class _Variable(FastPayload):
    modify_index: int
    path: str
    namespace: str
    items: dict[str, str] | None = None


def variable_topic(nomad: Nomad, place: Place) -> Topic:
    return Topic(nomad, place.path, (("namespace", place.namespace),), by_body=True)


def folder_topic(nomad: Nomad, folder: str) -> Topic:
    return Topic(nomad, "/v1/vars", (("namespace", "*"), ("prefix", f"{_TOP}/{folder}/")), by_body=True)


async def list_variables(nomad: Nomad, folder: str) -> FoundOrUnknown[list[Place]]:
    """ACLs shorten it silently."""
    query, needs = dict(folder_topic(nomad, folder).query), Place(folder, "*", "").rule("list")
    if isinstance(read := await nomad.get("/v1/vars", list[_Variable], needs=needs, query=query), Unknown):
        return read
    return Found([Place(folder, each.namespace, each.path.rpartition("/")[2]) for each in read.value])


async def read_variable(nomad: Nomad, place: Place) -> FoundOrUnknown[str]:
    """Empty, with the index 0, if there is none."""
    read = await nomad.find(
        place.path,
        _Variable,
        needs=place.rule("read"),
        absent=lambda answer: "X-Nomad-Index" in answer.headers,
        query={"namespace": place.namespace},
    )
    if isinstance(read, Found):
        return Found((read.value.items or {}).get(_ITEM, ""), read.value.modify_index)
    return Found("") if isinstance(read, Absent) else read


async def write_variable(nomad: Nomad, place: Place, text: str, index: int | None = None) -> FoundOrUnknown[bool]:
    """An empty text deletes it. With `index`, returns False and changes nothing if the variable has another."""
    query = {"namespace": place.namespace} | ({} if index is None else {"cas": str(index)})
    method, body = ("PUT", {"Items": {_ITEM: text}}) if text else ("DELETE", None)
    answer = await nomad.send(method, place.path, query, body)
    if isinstance(answer, Response) and answer.status in {200, 204, 409}:
        return Found(answer.status != 409)
    return nomad.failure(answer, place.path, place.rule("write" if text else "destroy"))
