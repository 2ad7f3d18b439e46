"""JSON encoding and parsing that tolerates incomplete text and lone surrogates."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import msgspec
import pydantic_core

from streamweir.stream.wire import JsonObject

# Also matches an escaped backslash and a surrogate pair, so that neither is misread as a lone
# surrogate. A literal first character makes the search several times faster.
_ESCAPES = re.compile(rb"\\(?i:(\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|ud[89a-f][0-9a-f]{2})")
# A high surrogate at the end of incomplete text, whose low surrogate may be in the next delta.
_TRAILING_HIGH_SURROGATE = re.compile(
    rb"(\\\\)|\\u(?i:d[89ab][0-9a-f]{2})(?:\\(?:u[0-9a-fA-F]{0,3})?)?\Z"
)
# Deeper arguments could not be serialized again inside an event.
MAX_ARGUMENT_DEPTH = 100


def repair_surrogates(text: str) -> str:
    """Combines surrogate pairs, and replaces lone surrogates with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def loads(text: bytes | bytearray | msgspec.Raw) -> Any:
    """Parses strictly, but reads a lone surrogate escape as U+FFFD.

    Raises `ValueError`, or `RecursionError` on extreme nesting.
    """
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return msgspec.json.decode(_replace_lone_surrogates(text))


def _loads_text(text: str) -> Any:
    return loads(text.encode())


# Parses the JSON in a string. Request validation sets a parser that enforces the JSON limits.
embedded_json_parser = ContextVar[Callable[[str], Any]]("embedded_json_parser", default=_loads_text)


def _replace_lone_surrogates(text: bytes | bytearray | msgspec.Raw) -> bytes:
    return _ESCAPES.sub(lambda match: match[0] if match[1] else rb"\ufffd", text)


def dumps(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def is_deeper_than(value: Any, depth: int) -> bool:
    """Whether objects and arrays nest more than `depth` levels in a parsed JSON value."""
    level = [value] if type(value) in (dict, list) else []
    for _ in range(depth):
        if not level:
            break
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
    return bool(level)


def parse_arguments(text: str, *, finished: bool = True) -> JsonObject | None:
    """Parses a tool call's arguments. Returns None unless `text` is a complete JSON object.

    Blank text or `null` means an empty object, but only if the call is `finished`.
    """
    if text.strip() in ("", "null"):
        return {} if finished else None
    try:
        value = embedded_json_parser.get()(text)
    except (ValueError, RecursionError):
        return None
    is_valid = isinstance(value, dict) and not is_deeper_than(value, MAX_ARGUMENT_DEPTH)
    return value if is_valid else None


def parse_streaming_json(text: str | None) -> Any:
    """Parses possibly incomplete JSON, and returns `{}` on failure. Never raises.

    For previews only: a truncated tool call is indistinguishable from a complete one.
    """
    encoded = repair_surrogates(text or "").encode()
    try:
        return loads(encoded)
    except (ValueError, RecursionError):
        encoded = _replace_lone_surrogates(_TRAILING_HIGH_SURROGATE.sub(rb"\1", encoded))
    try:
        return pydantic_core.from_json(
            encoded, allow_partial="trailing-strings", allow_inf_nan=False
        )
    except ValueError:
        return {}
