"""Formats pydantic's errors with the path as the user wrote it, and the closest valid name."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from streamweir.common.errors import GatewayError

_MAX_ISSUES = 5
_MAX_NAME_CHARS = 64
ModelT = TypeVar("ModelT", bound=BaseModel)

# `ValidationError.errors` formats every error in one call, which blocks the other streams.
_MAX_FORMATTED_ERRORS = 10_000
# Field names of other APIs that differ too much from the gateway's for a spelling match.
_FIELD_SYNONYMS = {
    "system": "systemPrompt",
    "instructions": "systemPrompt",
    "input": "prompt",
    "max_completion_tokens": "maxTokens",
    "max_output_tokens": "maxTokens",
    "reasoning_effort": "reasoning",
    "response_format": "outputSchema",
    "stop_sequences": "stop",
    "input_schema": "parameters",
    "media_type": "mimeType",
    "api_key": "api_key_env",
}
_MESSAGE_BY_ERROR_TYPE = {
    "model_type": "should be an object",
    "model_attributes_type": "should be an object",
    "dict_type": "should be an object",
}


class ValidationIssue(NamedTuple):
    path: tuple[str | int, ...]
    message: str

    @property
    def location(self) -> str:
        steps = (
            f"[{step}]" if isinstance(step, int) else f".{step[:_MAX_NAME_CHARS]}"
            for step in self.path
        )
        return "".join(steps).removeprefix(".")


def find_closest_name(name: str, candidates: Iterable[str], cutoff: float = 0.7) -> str | None:
    by_normalized_name = {_normalize_name(candidate): candidate for candidate in candidates}
    if _FIELD_SYNONYMS.get(name) in by_normalized_name.values():
        return _FIELD_SYNONYMS[name]
    matches = difflib.get_close_matches(
        _normalize_name(name[:_MAX_NAME_CHARS]), by_normalized_name, 1, cutoff
    )
    return by_normalized_name[matches[0]] if matches else None


def format_suggestion(name: str, candidates: Iterable[str], list_prefix: str) -> str:
    """Suggests the closest candidate, or else lists all candidates after `list_prefix`."""
    names = list(candidates)
    if match := find_closest_name(name, names):
        return f"Did you mean `{match}`?"
    return f"{list_prefix}: {', '.join(names)}."


def list_validation_issues(
    validation_error: ValidationError, model: type[BaseModel], data: Any
) -> list[ValidationIssue]:
    """Returns at most `_MAX_ISSUES` issues from the validation of `data` against `model`."""
    if (count := validation_error.error_count()) > _MAX_FORMATTED_ERRORS:
        return [ValidationIssue((), f"has {count} unknown names or wrong values.")]
    messages_by_path: dict[tuple[str | int, ...], list[str]] = {}
    for error in validation_error.errors(include_url=False)[: _MAX_ISSUES * 4]:
        path, parent_model = _resolve_error_path(error, model, data)
        messages_by_path.setdefault(path, []).append(_describe_error(error, path, parent_model))
    # Among a union's errors, the one with the longest path belongs to the intended member.
    deepest_paths = [
        path
        for path in messages_by_path
        if not any(other != path and other[: len(path)] == path for other in messages_by_path)
    ]
    return [
        ValidationIssue(path, " Or it ".join(dict.fromkeys(messages_by_path[path])))
        for path in deepest_paths[:_MAX_ISSUES]
    ]


def _normalize_name(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def _iterate_model_types(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iterate_model_types(argument)


def _get_union_tags(model: type[BaseModel]) -> tuple[Any, ...]:
    field = model.model_fields.get("role") or model.model_fields.get("type")
    return get_args(field.annotation) if field else ()


def _has_item(data: Any, step: str | int) -> bool:
    return step in data if isinstance(data, dict) else isinstance(data, list) and type(step) is int


def _resolve_error_path(
    error: ErrorDetails, model: type[BaseModel], data: Any
) -> tuple[tuple[str | int, ...], type[BaseModel]]:
    """Returns the error's path in `data`, without union tags, and the model that has the field."""
    path: list[str | int] = []
    parent_model, choices = model, [model]
    for position, step in enumerate(error["loc"], 1):
        if len(choices) > 1 and (
            tagged := [member for member in choices if step in _get_union_tags(member)]
        ):
            choices = tagged
            continue
        if _has_item(data, step):
            data = data[step]
        elif error["type"] != "missing" or position < len(error["loc"]):
            continue
        path.append(step)
        if len(choices) == 1:
            parent_model = choices[0]
            for name, field in parent_model.model_fields.items():
                if step in (name, field.alias):
                    choices = list(_iterate_model_types(field.annotation))
    return tuple(path), parent_model


def _describe_error(
    error: ErrorDetails, path: tuple[str | int, ...], parent_model: type[BaseModel]
) -> str:
    context = error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden":
            fields = {
                field.alias or name: name for name, field in parent_model.model_fields.items()
            }
            if path[-1] in fields.values():
                return "is given twice, in both spellings."
            return (
                f"is not a known name. {format_suggestion(str(path[-1]), fields, 'The names are')}"
            )
        case "missing":
            return "is required."
        case "union_tag_invalid":
            tags = context["expected_tags"].replace("'", "").split(", ")
            hint = format_suggestion(str(context["tag"]), tags, "The choices are")
            tag = reprlib.repr(context["tag"])
            return f"has an unknown {_format_discriminator(error)}, {tag}. {hint}"
        case "union_tag_not_found":
            return f"needs a {_format_discriminator(error)}."
        case "literal_error" if match := find_closest_name(
            str(error["input"]), re.findall("'(.+?)'", context["expected"])
        ):
            return f"should be {context['expected']}. Did you mean `{match}`?"
        case "value_error":
            return f"is not usable: {context['error']}."
        case kind:
            expected = _MESSAGE_BY_ERROR_TYPE.get(kind) or error["msg"]
            if kind.startswith(("too_", "string_too")):
                return f"has the wrong length. {expected}."
            return f"{expected.removeprefix('Input ').removeprefix('String ')}."


def _format_discriminator(error: ErrorDetails) -> str:
    return str(error["ctx"]["discriminator"]).replace("'", "`")


def validate_model(model: type[ModelT], values: Any) -> ModelT:
    try:
        return model.model_validate(values)
    except ValidationError as validation_error:
        sentences = (
            f"`{issue.location}` {issue.message}" if issue.path else f"The request {issue.message}"
            for issue in list_validation_issues(validation_error, model, values)
        )
        raise GatewayError("invalid_request", " ".join(sentences)) from None
