"""Checks a body against its vendor SDK's own request types, rejecting unknown keys."""

import collections.abc
import types
import typing
from functools import cache

import msgspec
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from google.genai import types as genai
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from tests.support.converse_interactions_types import check_converse_body, check_interactions_body

_REQUEST_TYPES = {
    "anthropic-messages": MessageCreateParamsStreaming,
    "openai-responses": ResponseCreateParamsStreaming,
    "openai-chat": CompletionCreateParamsStreaming,
}
# Fields that compatible hosts add to Chat Completions. They must not be sent to OpenAI.
_CHAT_EXTENSIONS = frozenset(
    {"reasoning", "reasoning_content", "reasoning_details", "thinking", "chat_template_kwargs"}
    | {"extra_content", "cache_control"}
)
_WRAPPERS = (typing.Required, typing.NotRequired, typing.Annotated)


def check_body(target, body):
    provider = target.provider
    body = msgspec.json.decode(msgspec.json.encode(body))
    if check := _BODY_CHECKS.get(provider.api):
        check(body)
        return
    is_compatible = provider.api == "openai-chat" and provider.host.catalog_section != "openai"
    extensions = _CHAT_EXTENSIONS if is_compatible else frozenset()
    mismatch = find_type_mismatch(body, _REQUEST_TYPES[provider.api], extensions)
    assert mismatch is None, mismatch


def _check_gemini(body):
    """The SDK's config is flat. Its models forbid unknown keys, and read bytes as base64."""
    for content in body.pop("contents"):
        genai.Content.model_validate_json(msgspec.json.encode(content))
    generation = body.pop("generationConfig", {})
    genai.GenerationConfig.model_validate(generation)
    assert not body.keys() & {field.alias for field in genai.GenerationConfig.model_fields.values()}
    genai.GenerateContentConfig.model_validate(body)


_BODY_CHECKS = {
    "google-generative-ai": _check_gemini,
    "google-interactions": check_interactions_body,
    "bedrock-converse": check_converse_body,
}


@cache
def _get_field_types(typed_dict):
    return typing_extensions.get_type_hints(typed_dict, include_extras=True)


def find_type_mismatch(value, expected_type, extensions=frozenset(), path="body"):
    """Describes the first mismatch, or returns None. Pydantic would not validate an Iterable."""
    origin, arguments = typing.get_origin(expected_type), typing.get_args(expected_type)
    if hasattr(expected_type, "__value__") and not origin:
        return find_type_mismatch(value, expected_type.__value__, extensions, path)
    if origin in _WRAPPERS:
        return find_type_mismatch(value, arguments[0], extensions, path)
    if origin in (typing.Union, types.UnionType):
        mismatches = []
        for member in arguments:
            mismatches.append(find_type_mismatch(value, member, extensions, path))
            if mismatches[-1] is None:
                return None
        return max(mismatches, key=lambda mismatch: mismatch.count("."))
    if typing_extensions.is_typeddict(expected_type):
        return _find_object_mismatch(value, _get_field_types(expected_type), extensions, path)
    if origin is typing.Literal:
        is_match = value in arguments
    elif origin in (dict, collections.abc.Mapping):
        is_match = isinstance(value, dict)
    elif origin:
        if not isinstance(value, list):
            return f"{path} is not a list"
        return _find_first(
            find_type_mismatch(item, arguments[0], extensions, f"{path}.[]") for item in value
        )
    else:
        is_match = (
            expected_type is object
            or type(value) is expected_type
            or (expected_type is float and type(value) is int)
        )
    return None if is_match else f"{path} is not {expected_type}"


def _find_object_mismatch(value, fields, extensions, path):
    if not isinstance(value, dict):
        return f"{path} is not an object"
    required = {
        name
        for name, expected_type in fields.items()
        if typing.get_origin(expected_type) is typing.Required
    }
    if invalid_keys := (required - value.keys()) | (value.keys() - fields.keys() - extensions):
        return f"{path} has missing or unexpected keys: {sorted(invalid_keys)}"
    return _find_first(
        find_type_mismatch(value[name], fields[name], extensions, f"{path}.{name}")
        for name in value.keys() & fields.keys()
    )


def _find_first(mismatches):
    return next(filter(None, mismatches), None)
