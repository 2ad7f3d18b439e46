"""Coerces JSON that a decoder's event type rejects, where the intended value is unambiguous."""

import json
import secrets
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Final

import msgspec
from msgspec import inspect

from streamweir.stream.json_codec import dumps, repair_surrogates

# Generated text. Some hosts send a token such as `40` or `true` as that JSON value.
ContentText = Annotated[str, msgspec.Meta(extra={"is_content": True})]

_MAX_INTEGER_DIGITS: Final = 4000
_get_type_info: Final = cache(inspect.type_info)


class LenientJson:
    """A JSON text, parsed more leniently than by msgspec: it may hold NaN or a lone surrogate.

    Raises `ValueError` if `text` is not JSON, and `RecursionError` on extreme nesting.
    """

    def __init__(self, text: str) -> None:
        # The spelling of each float, so that the token `2.50` does not become "2.5".
        self._float_texts: dict[float, str] = {}
        self.value: Any
        try:
            # Several times faster on a large body, which is parsed on the event loop.
            self.value = msgspec.json.Decoder(float_hook=self._parse_float).decode(text)
        except (msgspec.DecodeError, UnicodeEncodeError):
            self.value = self._parse_leniently(text)

    def _parse_leniently(self, text: str) -> Any:
        return json.loads(
            text,
            parse_constant=lambda _: None,
            parse_float=self._parse_float,
            parse_int=lambda digits: int(digits) if len(digits) < _MAX_INTEGER_DIGITS else None,
        )

    def coerce(self, value: Any, event_type: Any) -> Any:
        """Returns `value` with its members coerced to `event_type`, and null members removed."""
        return self._coerce(value, _get_type_info(event_type))

    def _parse_float(self, text: str) -> float:
        value = float(text)
        self._float_texts.setdefault(value, text)
        return value

    def _coerce(self, value: Any, expected: inspect.Type) -> Any:
        """Returns None for a value to omit, and `value` itself if no coercion applies."""
        if value is None or isinstance(expected, inspect.AnyType):
            return value
        if isinstance(expected, inspect.RawType):
            return msgspec.Raw(encode_signature(value).encode())
        options = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
        by_class: Mapping[type[inspect.Type], Any] = {type(option): option for option in options}
        is_content, list_type = inspect.Metadata in by_class, by_class.get(inspect.ListType)
        if isinstance(value, dict) and (struct := by_class.get(inspect.StructType)):
            members = (
                (field.encode_name, self._coerce(value.get(field.encode_name), field.type))
                for field in struct.fields
            )
            return {name: member for name, member in members if member is not None}
        if list_type and value and isinstance(value, list | dict):
            items = value if isinstance(value, list) else [value]
            coerced = (self._coerce(item, list_type.item_type) for item in items)
            return [item for item in coerced if item is not None]
        if is_content or inspect.StrType in by_class:
            if isinstance(value, bool):
                return json.dumps(value) if is_content else None
            if isinstance(value, int | float):
                return self._float_texts[value] if isinstance(value, float) else str(value)
        return value if value or (type(value) is int and inspect.IntType in by_class) else None


def coerce_text(value: Any) -> str:
    """Returns the generated text in an untyped member: a string, a number or a boolean."""
    if isinstance(value, str):
        return value
    return json.dumps(value) if isinstance(value, int | float) else ""


def parse_text(value: Any) -> str | None:
    """Returns an untyped member as a field of a block or a citation: None unless it is a string."""
    return repair_surrogates(value) if value and type(value) is str else None


def parse_list(value: Any) -> list[Any]:
    """For a member that may hold a single item in place of a list."""
    return value if type(value) is list else [] if value is None else [value]


def generate_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def encode_signature(value: Any) -> str:
    """Serializes a provider's own block, so that the next request can send it back."""
    try:
        return dumps(value)
    except UnicodeEncodeError:
        return repair_surrogates(format_json(value))


def extract_text(value: Any, separator: str = "") -> str:
    """Returns the text in a scalar, a content part or a list of either."""
    if isinstance(value, list):
        return separator.join(filter(None, map(extract_text, value)))
    if isinstance(value, dict):
        for name in ("text", "refusal", "thinking", "summary", "reasoning", "content"):
            if text := extract_text(value.get(name)):
                return text
    return coerce_text(value)


def format_json(value: Any) -> str:
    """Serializes a value from an event, which may hold a lone surrogate."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def format_arguments(value: Any) -> str:
    """Returns a call's arguments as JSON text, whether the host sent text or a parsed value."""
    if isinstance(value, str):
        return value
    # PHP and Lua serialize an empty object as `[]`.
    return "" if value is None or value == [] else format_json(value)
