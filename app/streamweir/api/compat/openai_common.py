"""Request options, custom tools and the error format shared by both OpenAI protocols."""

from collections.abc import Mapping
from typing import Final, Literal

from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.api.compat.request_schema import (
    CompatRequestBody,
    Effort,
    RequestStruct,
    build_media_block,
    require_field,
)
from streamweir.common.errors import get_error_status
from streamweir.stream import Citation, ErrorCode, ErrorInfo, ToolCall
from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject

ToolMode = Literal["auto", "none", "required"]

_CUSTOM_INPUT_SCHEMA: Final = {
    "type": "string",
    "description": "The tool's whole free-form input, as raw text.",
}
_CUSTOM_TOOL_PARAMETERS: Final = {
    "type": "object",
    "properties": {"input": _CUSTOM_INPUT_SCHEMA},
    "required": ["input"],
}
_ERROR_CODES: Final[Mapping[ErrorCode, str]] = {
    "context_overflow": "context_length_exceeded",
    "rate_limit": "rate_limit_exceeded",
    "quota": "insufficient_quota",
    "overloaded": "server_is_overloaded",
}
_ERROR_TYPES: Final[Mapping[ErrorCode, str]] = {
    "rate_limit": "rate_limit_error",
    "quota": "insufficient_quota",
}


class ReasoningOptions(RequestStruct):
    effort: Effort | None = None
    # OpenRouter's alternatives to `effort`.
    enabled: bool | None = None
    max_tokens: int | None = None


class InputAudio(RequestStruct):
    data: str
    format: str | None = None


class JsonSchemaFormat(RequestStruct):
    name: str | None = None
    description: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class ResponseFormat(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"
    # Chat Completions nests the schema.
    json_schema: JsonSchemaFormat | None = None


class _CacheOptions(RequestStruct):
    mode: str | None = None
    ttl: str | None = None
    prewarm: bool | None = None


class OpenAIBody(CompatRequestBody, kw_only=True):
    reasoning: ReasoningOptions | None = None
    parallel_tool_calls: bool | None = None
    prompt_cache_options: _CacheOptions | None = None
    prompt_cache_retention: str | None = None
    # Declared so that it is not forwarded as an unknown field.
    store: bool | None = None


def parse_openai_options(
    builder: RequestBuilder,
    values: JsonObject,
    body: OpenAIBody,
    response_format: ResponseFormat | None,
    effort: Effort | None = None,
) -> None:
    _parse_reasoning_options(builder, body.reasoning or ReasoningOptions(), effort)
    builder.compat_options.disable_parallel_tool_calls = body.parallel_tool_calls is False
    _parse_cache_options(
        builder, body.prompt_cache_options or _CacheOptions(), body.prompt_cache_retention
    )
    builder.forward_unknown_fields(values, "prompt_cache_options", *_CacheOptions.__struct_fields__)
    if response_format and response_format.type != "text":
        schema_format = response_format.json_schema or response_format
        builder.compat_options.is_non_strict_json = not schema_format.strict
        if response_format.type == "json_schema":
            builder.fields["outputSchema"] = require_field(schema_format.schema, "schema")
            labels = {
                "name": schema_format.name or "answer",
                "description": schema_format.description,
            }
            builder.compat_options.schema_labels = {
                key: text for key, text in labels.items() if text
            }


def _parse_cache_options(
    builder: RequestBuilder, options: _CacheOptions, retention: str | None
) -> None:
    cache = builder.compat_options.cache
    cache.retention, builder.compat_options.is_prewarm = retention, bool(options.prewarm)
    if options.mode:
        cache.options["mode"] = options.mode
    if ttl := options.ttl or (retention == "24h" and "12h"):
        cache.options["ttl"] = ttl
    if options.mode == "explicit":
        builder.fields["cache"] = "none"
    elif options.ttl == "12h" or retention == "24h":
        builder.fields["cache"] = "long"


def _parse_reasoning_options(
    builder: RequestBuilder, reasoning: ReasoningOptions, effort: Effort | None
) -> None:
    if reasoning.enabled is False or reasoning.max_tokens == 0:
        builder.set_reasoning_effort(effort or "off")
    elif effort or reasoning.effort or not reasoning.max_tokens:
        builder.set_reasoning_effort(
            effort or reasoning.effort or ("medium" if reasoning.enabled else None)
        )
    else:
        builder.set_reasoning_budget(reasoning.max_tokens)


def build_audio_block(audio: InputAudio) -> JsonObject:
    subtype = "mpeg" if audio.format == "mp3" else audio.format or "wav"
    return build_media_block("audio", audio.data, mime_type=f"audio/{subtype}")


def restrict_tools(builder: RequestBuilder, names: set[str], mode: ToolMode | None) -> None:
    """Implements `allowed_tools` by removing every tool that is not in `names`."""
    builder.tools = {name: tool for name, tool in builder.tools.items() if name in names}
    builder.fields["toolChoice"] = mode


class Grammar(RequestStruct):
    syntax: str | None = None
    definition: str | None = None


def add_custom_tool(
    builder: RequestBuilder, name: str, description: str | None, grammar: Grammar | None
) -> None:
    """Declares a free-form `custom` tool as a function with one string parameter."""
    parts = [description, "Call it with its free-form text as the `input` argument."]
    if grammar and grammar.definition:
        parts += [f"That text must fit this {grammar.syntax} grammar:", grammar.definition]
        builder.add_warning(
            "A custom tool's grammar was added to its description and is not enforced."
        )
    builder.add_tool(name, "\n\n".join(filter(None, parts)), _CUSTOM_TOOL_PARAMETERS, strict=False)


def get_custom_input(call: ToolCall) -> str:
    """Returns "" for a truncated call, so that a client cannot apply a partial patch."""
    arguments = call.arguments or {"input": ""}
    # Models sometimes use another name for the single argument.
    value = arguments.get("input", next(iter(arguments.values())) if len(arguments) == 1 else None)
    return value if isinstance(value, str) else dumps(arguments)


def build_url_citation(citation: Citation, block_offset: int) -> JsonObject:
    source = {"url": citation.url, "title": citation.title or citation.url}
    return source | _build_text_range(citation, block_offset)


def build_document_citation(citation: Citation, block_offset: int) -> JsonObject:
    """Returns an entry of `citations`, the extra field for a source that has no URL."""
    source = citation.model_dump(exclude={"content_index", "start", "end"})
    return source | _build_text_range(citation, block_offset)


def _build_text_range(citation: Citation, block_offset: int) -> JsonObject:
    """A source that is tied to no text has an empty range at `block_offset`."""
    return {
        "start_index": block_offset + (citation.start or 0),
        "end_index": block_offset + (citation.end or 0),
    }


def build_openai_error(error: ErrorInfo) -> JsonObject:
    status = get_error_status(error)
    error_type = "invalid_request_error" if status < 499 else "server_error"
    code = "invalid_api_key" if status == 401 else _ERROR_CODES.get(error.code, error.code)
    error_type = _ERROR_TYPES.get(error.code, error_type)
    return {"message": error.message, "type": error_type, "param": None, "code": code}


def build_error_event_fields(error_object: JsonObject) -> JsonObject:
    """A Responses `error` event has the error both nested and at its top level."""
    top_level_fields = {name: error_object[name] for name in ("code", "message", "param")}
    return {"error": error_object, **top_level_fields}


def encode_openai_error(error: ErrorInfo) -> tuple[int, JsonObject]:
    body = {"error": build_openai_error(error), "request_id": error.request_id}
    return get_error_status(error), body
