"""Validates tool arguments against an untrusted JSON Schema, in bounded time and with no network.

These functions can be slow, and import jsonschema, so call them off the event loop.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import islice
from typing import Any, Final

import msgspec

from streamweir.common.regex import PatternError, compile_pattern
from streamweir.providers.json_schema.repair import SchemaRepairer
from streamweir.stream.wire import JsonObject

# A few `$ref`s can make the work exponential. The step limit grows with the arguments' size.
_BASE_STEPS: Final = 20_000
_STEPS_PER_BYTE: Final = 4
_MAX_ERRORS: Final = 5
_MAX_ERROR_CHARS: Final = 300

KeywordValidator = Callable[[Any, Any, Any, JsonObject], Any]

_remaining_steps: ContextVar[Iterator[int]] = ContextVar("steps")


class InvalidSchemaError(ValueError):
    pass


def check_schema(schema: JsonObject) -> None:
    """Raises `InvalidSchemaError`."""
    _build_validator(msgspec.json.encode(schema), drop_invalid=False)


def list_validation_errors(arguments: Any, schema: JsonObject) -> list[str]:
    from referencing.exceptions import Unresolvable

    step_limit = _BASE_STEPS + _STEPS_PER_BYTE * len(msgspec.json.encode(arguments))
    _remaining_steps.set(iter(range(step_limit, 0, -1)))
    try:
        # An MCP server's schema cannot be rejected, so its invalid keywords are ignored.
        errors = _build_validator(msgspec.json.encode(schema), drop_invalid=True).iter_errors(
            arguments
        )
        return [_format_error(error) for error in islice(errors, _MAX_ERRORS)]
    except Unresolvable:
        cause = "a `$ref` in it points outside it, and those are never fetched"
    except InvalidSchemaError as error:
        cause = str(error)
    except (RecursionError, ArithmeticError, AttributeError, TypeError, ValueError):
        cause = "it has an infinite `$ref` cycle, or a `$ref` to something that is not a schema"
    return [f"they cannot be checked against the schema, as {cause}"]


def _format_error(error: Any) -> str:
    message = error.message
    if len(message) > _MAX_ERROR_CHARS:
        # Keep both ends: jsonschema's message starts with the value and ends with the reason.
        message = f"{message[: _MAX_ERROR_CHARS // 3]}…{message[-_MAX_ERROR_CHARS // 2 :]}"
    return f"{error.json_path[:_MAX_ERROR_CHARS]}: {message}"


@lru_cache(maxsize=512)
def _build_validator(encoded: bytes, *, drop_invalid: bool) -> Any:
    import jsonschema
    from referencing import Registry

    schema = msgspec.json.decode(encoded)
    SchemaRepairer(drop_invalid=drop_invalid).repair(schema)
    # Few schemas name their draft, and many are written for an older one.
    drafts: list[Any] = [
        jsonschema.Draft202012Validator,
        jsonschema.Draft7Validator,
        jsonschema.Draft4Validator,
    ]
    if isinstance(schema.get("$schema"), str):
        # `validator_for` raises `ValueError` if `$schema` is not a URL.
        with suppress(ValueError):
            drafts.insert(0, jsonschema.validators.validator_for(schema, drafts[0]))
    errors = []
    for draft in drafts:
        try:
            draft.check_schema(schema, format_checker=None)
            return _build_bounded_validator_class(draft)(
                _remove_schema_keywords(schema), registry=Registry()
            )
        except jsonschema.SchemaError as error:
            errors.append(_format_error(error))
        except RecursionError:
            raise InvalidSchemaError("it nests too deeply") from None
    raise InvalidSchemaError(f"it is not a JSON Schema ({errors[0]})")


def _remove_schema_keywords(value: Any) -> Any:
    """At each `$schema`, jsonschema would switch to a validator without `_KEYWORD_OVERRIDES`."""
    if isinstance(value, list):
        return [_remove_schema_keywords(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _remove_schema_keywords(item)
        for name, item in value.items()
        if not (name == "$schema" and isinstance(item, str))
    }


@cache
def _build_bounded_validator_class(draft: Any) -> Any:
    from jsonschema.validators import extend

    keywords = draft.VALIDATORS | {
        name: _KEYWORD_OVERRIDES[name] for name in _KEYWORD_OVERRIDES.keys() & draft.VALIDATORS
    }
    limited_keywords = {name: _add_step_limit(keyword) for name, keyword in keywords.items()}
    return extend(draft, limited_keywords)  # type: ignore[no-untyped-call]


def _add_step_limit(keyword: KeywordValidator) -> KeywordValidator:
    def validate_keyword(validator: Any, value: Any, instance: Any, schema: JsonObject) -> Any:
        if not next(_remaining_steps.get(), 0):
            raise InvalidSchemaError("it exceeds the step limit")
        return keyword(validator, value, instance, schema)

    return validate_keyword


def _build_error(message: str) -> Any:
    from jsonschema import ValidationError

    return ValidationError(message)


def _search_pattern(pattern: str, text: str) -> bool | None:
    """Return None if RE2 cannot compile `pattern`, as with a lookahead. It is then ignored."""
    try:
        return compile_pattern(pattern).search(text.encode()) is not None
    except PatternError:
        return None


def _validate_pattern(
    validator: Any, pattern: str, instance: Any, schema: JsonObject
) -> Iterator[Any]:
    if isinstance(instance, str) and _search_pattern(pattern, instance) is False:
        yield _build_error(f"{instance!r} does not match {pattern!r}")


def _validate_pattern_properties(
    validator: Any, subschemas: Any, instance: Any, schema: JsonObject
) -> Iterator[Any]:
    for name in instance if isinstance(instance, dict) else ():
        for pattern, subschema in subschemas.items():
            if _search_pattern(pattern, name):
                yield from validator.descend(instance[name], subschema, path=name)


def _validate_additional_properties(
    validator: Any, subschema: Any, instance: Any, schema: JsonObject
) -> Iterator[Any]:
    properties, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for name in instance if isinstance(instance, dict) else ():
        if name in properties or any(
            _search_pattern(pattern, name) is not False for pattern in patterns
        ):
            continue
        if subschema is False:
            yield _build_error(f"{name!r} is not one of its properties")
        else:
            yield from validator.descend(instance[name], subschema, path=name)


def _validate_unique_items(
    validator: Any, is_required: Any, instance: Any, schema: JsonObject
) -> Iterator[Any]:
    if is_required and isinstance(instance, list):
        distinct = {msgspec.json.encode(item, order="sorted") for item in instance}
        if len(distinct) < len(instance):
            yield _build_error("it has repeated items")


def _skip_keyword(validator: Any, value: Any, instance: Any, schema: JsonObject) -> None:
    pass


# jsonschema's versions of these backtrack in `re`, take quadratic time, or bypass the step limit.
_KEYWORD_OVERRIDES: Final[dict[str, KeywordValidator]] = {
    "pattern": _validate_pattern,
    "patternProperties": _validate_pattern_properties,
    "additionalProperties": _validate_additional_properties,
    "uniqueItems": _validate_unique_items,
    "unevaluatedProperties": _skip_keyword,
    "unevaluatedItems": _skip_keyword,
}
