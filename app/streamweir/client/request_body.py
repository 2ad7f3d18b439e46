"""Builds JSON request bodies from Python arguments, for HTTP and in-process streams alike."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar
from uuid import uuid4

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from streamweir.client.tools import ClientToolRegistry
from streamweir.stream.wire import JsonObject

T = TypeVar("T")


def build_stream_body(
    model: str, prompt: str | None, fields: Mapping[str, Any]
) -> tuple[JsonObject, str | None]:
    """Returns the body and the idempotency key, which is generated unless `resumable` is false."""
    body: JsonObject = drop_none_values({"model": model, "prompt": prompt, **fields})
    if body.get("format", "events") != "events":
        raise ValueError("`format` must be 'events'. For chunks, apply `ChunkProjection` to them.")
    if "tools" in body:
        body["tools"] = ClientToolRegistry(body["tools"]).declarations
    generated_key = uuid4().hex if body.get("resumable", True) else None
    idempotency_key = body.pop("idempotency_key", generated_key)
    return body, idempotency_key


def encode_body(body: Mapping[str, Any]) -> bytes:
    # Escaped to ASCII, because a lone surrogate, as in a file name, has no UTF-8 encoding.
    return json.dumps(body, default=_convert_to_json, separators=(",", ":")).encode()


def drop_none_values(values: Mapping[str, T | None]) -> dict[str, T]:
    return {name: value for name, value in values.items() if value is not None}


def _convert_to_json(value: Any) -> Any:
    """A pydantic class is converted to its JSON Schema."""
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    return to_jsonable_python(value)
