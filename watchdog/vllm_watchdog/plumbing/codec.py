"""JSON for the project's frozen dataclasses."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


@cache
def _adapter(shape: type) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def to_json(value: object, *, indent: int | None = None) -> bytes:
    shape: type = type(value)
    return _adapter(shape).dump_json(value, indent=indent)


def from_json(shape: type[T], data: bytes | str) -> T:
    """Reads a `shape`, or raises ValueError. Unknown fields are ignored and missing ones take their defaults."""
    key: type = shape
    value: T = _adapter(key).validate_json(data)
    return value
