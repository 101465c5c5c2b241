"""The bases of every model in the shape of Nomad's or Consul's JSON, and how an answer is decoded into one."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from pydantic import BaseModel, ConfigDict, GetPydanticSchema, TypeAdapter
from pydantic_core import core_schema

T = TypeVar("T")
_ACRONYMS = {"acl", "cpu", "grpc", "http", "id", "ip", "mb", "tcp", "tls", "ttl"}


@cache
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


class FastPayload(msgspec.Struct, rename=go_name, gc=False):
    """A Payload that a fleet has 50,000 of: several times as fast to decode, and smaller. Never changed."""


@cache
def decoder(shape: Any) -> Callable[[Any], Any]:
    """Returns a function that decodes JSON. It raises a ValueError whose text may quote the JSON."""
    if _is_fast(shape):
        return msgspec.json.Decoder(shape, dec_hook=_nested_payload).decode
    return TypeAdapter(shape).validate_json


def _is_fast(shape: Any) -> bool:
    return any(map(_is_fast, get_args(shape))) or (
        isinstance(shape, type) and issubclass(shape, FastPayload | msgspec.Raw)
    )


def _nested_payload(shape: type, fields: object) -> Payload:
    assert issubclass(shape, Payload)
    return shape.model_validate(fields)
