"""Translates a Responses request to a native request."""

from typing import Any, Final

from msgspec import UNSET, UnsetType

from streamweir.api.compat.compaction import request_summary
from streamweir.api.compat.openai_common import (
    OpenAIBody,
    ReasoningOptions,
    ResponseFormat,
    ToolMode,
    parse_openai_options,
)
from streamweir.api.compat.openai_responses.compaction import (
    CompactedResponseEncoder,
    CompactionItemEncoder,
)
from streamweir.api.compat.openai_responses.input_items import (
    NO_STORAGE_MESSAGE,
    InputParser,
    list_user_texts,
)
from streamweir.api.compat.openai_responses.item_schema import Item
from streamweir.api.compat.openai_responses.provider_items import API
from streamweir.api.compat.openai_responses.response import ResponsesResponseEncoder
from streamweir.api.compat.openai_responses.tools import Tool, ToolChoice, ToolParser
from streamweir.api.compat.request_builder import RequestBuilder, parse_items
from streamweir.api.compat.request_schema import (
    NO_LOGPROBS_MESSAGE,
    NO_MODERATION_MESSAGE,
    RequestStruct,
    TokenLimit,
    UnsupportedField,
)
from streamweir.stream.wire import JsonObject

_MAX_TOOL_USES: Final = 1000
_UNSUPPORTED_FIELDS: Final = {
    "previous_response_id": UnsupportedField(NO_STORAGE_MESSAGE, ("",)),
    "conversation": UnsupportedField(NO_STORAGE_MESSAGE),
    "prompt": UnsupportedField("The gateway stores no prompts. Send `instructions`."),
    "background": UnsupportedField(
        "For a response that outlives its request, use /v1/streams.", (False,)
    ),
    "top_logprobs": UnsupportedField(NO_LOGPROBS_MESSAGE, (0,)),
    "moderation": UnsupportedField(NO_MODERATION_MESSAGE),
}


class _TextOptions(RequestStruct):
    format: ResponseFormat | None = None


class _Reasoning(ReasoningOptions):
    summary: str | UnsetType | None = UNSET
    # The deprecated name of `summary`.
    generate_summary: str | None = None


class _RequestBody(OpenAIBody, kw_only=True):
    reasoning: _Reasoning | None = None
    input: str | list[Item]
    instructions: str | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolMode | ToolChoice | None = None
    max_output_tokens: TokenLimit | None = None
    text: _TextOptions | None = None
    max_tool_calls: TokenLimit | None = None
    include: Any = None
    stream_options: Any = None


def parse_responses_request(
    values: JsonObject, builder: RequestBuilder
) -> tuple[ResponsesResponseEncoder, bool]:
    body, tools, has_compaction_trigger = _parse_body(values, builder)
    if has_compaction_trigger:
        request_summary(builder)
    encoder_class = CompactionItemEncoder if has_compaction_trigger else ResponsesResponseEncoder
    return encoder_class(body.model, values, tools.declared_tools), bool(body.stream)


def parse_compact_request(
    values: JsonObject, builder: RequestBuilder
) -> tuple[CompactedResponseEncoder, bool]:
    body, _, _ = _parse_body(values, builder)
    request_summary(builder)
    user_texts = [[body.input]] if isinstance(body.input, str) else list_user_texts(body.input)
    return CompactedResponseEncoder(body.model, user_texts), False


def _parse_body(
    values: JsonObject, builder: RequestBuilder
) -> tuple[_RequestBody, ToolParser, bool]:
    """Also returns whether the input has a compaction trigger."""
    body = builder.parse_common_fields(values, _RequestBody, _UNSUPPORTED_FIELDS, (API,))
    text = body.text or _TextOptions()
    parse_openai_options(builder, values, body, text.format)
    builder.compat_options.use_provider_strict_default = True
    # Everything else that `include` can name is always included.
    if isinstance(body.include, list) and "message.output_text.logprobs" in body.include:
        builder.add_warning(f"`include` names message.output_text.logprobs. {NO_LOGPROBS_MESSAGE}")
    builder.fields["maxTokens"] = body.max_output_tokens
    builder.forward_unknown_fields(values, "text", "format")
    if reasoning := body.reasoning:
        builder.compat_options.reasoning_summary = (
            reasoning.summary or reasoning.generate_summary or reasoning.summary
        )
    builder.forward_unknown_fields(values, "reasoning", *_Reasoning.__struct_fields__)
    tools = ToolParser(builder)
    parse_items("tools", body.tools or (), tools.parse_tool)
    if body.instructions:
        builder.add_system_message(body.instructions)
    input_parser = InputParser(builder, tools)
    if isinstance(body.input, str):
        builder.add_user_message(body.input)
    else:
        input_parser.parse_input(body.input, values["input"])
    tools.parse_tool_choice(body.tool_choice)
    if body.max_tool_calls and "webSearch" in builder.provider_tools:
        builder.provider_tools["webSearch"]["maxUses"] = min(body.max_tool_calls, _MAX_TOOL_USES)
    elif body.max_tool_calls:
        builder.compat_options.passthrough_fields["max_tool_calls"] = body.max_tool_calls
    return body, tools, input_parser.has_compaction_trigger
