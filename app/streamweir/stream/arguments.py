"""Tool call arguments that arrive as JSON text, which may be encoded more than once."""

from typing import Any, Final

from streamweir.stream.json_codec import embedded_json_parser, parse_arguments
from streamweir.stream.wire import JsonObject

_MAX_EXTRA_ENCODINGS: Final = 3
# `rawArguments` is decoded after a request's JSON limits are checked, so these bound its memory.
_MAX_RAW_CHARS: Final = 2**20
_MIN_CHARS_PER_CONTAINER: Final = 8
_BASE_CONTAINER_COUNT: Final = 64


def decode_arguments(text: str, *, finished: bool = True) -> JsonObject | None:
    """Like `parse_arguments`, but also decodes an object that is wrapped in JSON strings."""
    for _ in range(_MAX_EXTRA_ENCODINGS):
        if not text.lstrip().startswith('"'):
            break
        try:
            text = embedded_json_parser.get()(text)
        except ValueError:
            return None
    return parse_arguments(text, finished=finished)


def coerce_arguments(value: Any) -> Any:
    """Decodes a string that encodes an object, and returns any other value for validation."""
    if type(value) is not str:
        return value
    arguments = decode_arguments(value, finished=False)
    return value if arguments is None else arguments


def recover_raw_arguments(text: str) -> JsonObject | None:
    """The object in a call's `rawArguments`, if the call was only encoded twice, not truncated."""
    if len(text) > _MAX_RAW_CHARS or not text.lstrip().startswith('"'):
        return None
    container_count = text.count("{") + text.count("[")
    if container_count > _BASE_CONTAINER_COUNT + len(text) // _MIN_CHARS_PER_CONTAINER:
        return None
    return decode_arguments(text, finished=False)
