"""The base of every model in the shape of Nomad's or Consul's JSON."""

from collections.abc import Callable
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, GetPydanticSchema
from pydantic_core import core_schema

T = TypeVar("T")
_ACRONYMS = {"acl", "cpu", "grpc", "http", "id", "ip", "mb", "tcp", "tls", "ttl"}


def go_name(field: str) -> str:
    return "".join(word.upper() if word in _ACRONYMS else word.capitalize() for word in field.split("_"))


def _null_is(empty: Callable[[], object]) -> GetPydanticSchema:
    """Go writes an empty slice or map as null. A before-validator would decode the whole subtree twice."""
    return GetPydanticSchema(
        lambda source, handler: core_schema.no_info_after_validator_function(
            lambda value: empty() if value is None else value, core_schema.nullable_schema(handler(source))
        )
    )


Slice = Annotated[tuple[T, ...], _null_is(tuple)]
Map = Annotated[dict[str, T], _null_is(dict)]


class Payload(BaseModel):
    """Names only the fields that are used; `node_id` reads `NodeID`."""

    model_config = ConfigDict(alias_generator=go_name, populate_by_name=True, frozen=True, defer_build=True)
