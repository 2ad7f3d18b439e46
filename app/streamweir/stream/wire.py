"""The base of all wire types: camelCase names, immutability, omitted nulls, input coercion."""

import operator
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticUseDefault

T = TypeVar("T")

JsonObject = dict[str, Any]
# The predicate runs for each such field of each event, and `partial` avoids a Python call.
Omittable = Annotated[T | None, Field(exclude_if=partial(operator.is_, None))]


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


# 100.0 and "100" are coerced to 100, but `true` must not be coerced to 1.
NotBoolean = BeforeValidator(_reject_boolean)


QUOTED_KEY_HINT = "remove them, since `docker run --env-file` keeps them in the value"
_QUOTES = "\"'\u2018\u2019\u201c\u201d"


def is_quoted(value: str) -> bool:
    """Detect an API key that was copied with its quotes. The server and the client both check."""
    return len(value) > 1 and value[0] in _QUOTES and value[-1] in _QUOTES


def coerce_to_list(value: Any) -> Any:
    """Wraps a single string in a list."""
    return [value] if isinstance(value, str) else value


def _use_default_if_null(value: Any) -> Any:
    if value is None:
        raise PydanticUseDefault
    return value


DefaultIfNull = BeforeValidator(_use_default_if_null)


class WireModel(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        # A process uses few of the types, and builds each validator at its first use.
        defer_build=True,
    )

    def to_json(self) -> bytes:
        """Returns the wire encoding: UTF-8 JSON on one line."""
        return self.__pydantic_serializer__.to_json(self)
