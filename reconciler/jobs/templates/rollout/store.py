"""Reads and writes the shared records."""

import base64
import zlib
from collections.abc import Callable, Iterable
from typing import TypeVar

from pydantic import BaseModel

from reconciler.clients.http.rate_limits import for_each
from reconciler.clients.nomad import Nomad
from reconciler.clients.nomad_variables import Place, read_variable, write_variable
from reconciler.model.jobs.edits import ClientStatus, Edit, Rollout
from reconciler.model.jobs.names import plain
from reconciler.model.read import Fault, Found, FoundOrUnknown, Unknown

M = TypeVar("M", bound=BaseModel)
EDITS = "edits"
LONGEST_EDIT = 4 * 1024 * 1024  # Before it is compressed.
_TRIES = 8


def edit_place(namespace: str, job: str) -> Place:
    return Place(EDITS, namespace, plain(job))


def rollout_place(namespace: str, job: str) -> Place:
    return Place("rollouts", namespace, plain(job))


def client_place(node_id: str) -> Place:
    return Place("clients", "default", node_id)


def encoded(record: BaseModel) -> str:
    """An edit is compressed, because it has two nearly equal versions of each text."""
    text = record.model_dump_json()
    return base64.b64encode(zlib.compress(text.encode(), 9)).decode() if isinstance(record, Edit) else text


async def read(nomad: Nomad, place: Place, shape: type[M]) -> FoundOrUnknown[M | None]:
    found = await read_variable(nomad, place)
    if isinstance(found, Unknown):
        return found
    try:
        packed = shape is Edit and zlib.decompressobj().decompress(base64.b64decode(found.value), LONGEST_EDIT)
        return Found(shape.model_validate_json(packed or found.value) if found.value else None, found.index)
    except (ValueError, zlib.error):
        return Unknown(Fault.BAD_ANSWER, f"{place} is not as this program writes it", "delete it")


async def write(nomad: Nomad, place: Place, record: BaseModel, index: int | None = None) -> FoundOrUnknown[bool]:
    return await write_variable(nomad, place, encoded(record), index)


async def change_rollout(nomad: Nomad, place: Place, change: Callable[[Rollout], object]) -> FoundOrUnknown[Rollout]:
    """Applies `change` to the latest record, again if another daemon was quicker."""
    for _ in range(_TRIES):
        if isinstance(latest := await read(nomad, place, Rollout), Unknown):
            return latest
        before = latest.value or Rollout()
        change(after := before.model_copy(deep=True))
        after.forget_the_oldest()
        if isinstance(
            done := Found(True) if after == before else await write(nomad, place, after, latest.index), Unknown
        ):
            return done
        if done.value:
            return Found(after)
    return Unknown(Fault.UNREACHABLE, f"{place} keeps changing")


async def read_clients(nomad: Nomad, node_ids: Iterable[str]) -> dict[str, FoundOrUnknown[ClientStatus | None]]:
    return await for_each(set(node_ids), lambda node_id: read(nomad, client_place(node_id), ClientStatus))
