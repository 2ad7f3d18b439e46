"""Translates an Anthropic Messages request to a native request."""

import re
from typing import Annotated, Any, Final, Literal

from msgspec import Meta
from starlette.requests import Request

from streamweir.api.compat.anthropic_messages.compaction import CompactionResponseEncoder
from streamweir.api.compat.anthropic_messages.content import (
    Block,
    parse_content,
    parse_input_block,
    parse_nested_content,
)
from streamweir.api.compat.anthropic_messages.provider_blocks import (
    API,
    PLACEHOLDER_TOKEN,
    build_text_signature,
    is_converted_block,
    parse_vendor_block,
)
from streamweir.api.compat.anthropic_messages.response import (
    MessagesResponseEncoder,
)
from streamweir.api.compat.anthropic_messages.tools import Tool, ToolChoice, ToolParser
from streamweir.api.compat.compaction import add_summary, request_summary
from streamweir.api.compat.request_builder import RequestBuilder, parse_items
from streamweir.api.compat.request_schema import (
    MAX_TOKEN_LIMIT,
    NEEDS_PASSTHROUGH_MESSAGE,
    PROVIDER_CALL_OMITTED_WARNING,
    CacheableStruct,
    CompatRequestBody,
    Effort,
    RequestStruct,
    UnsupportedField,
    build_unsupported_error,
    normalize_stop_sequences,
    parse_call_arguments,
    require_field,
)
from streamweir.api.compat.signature_envelope import ATOMIC_BLOCK_TYPES, is_signature_envelope
from streamweir.api.dependencies import get_header
from streamweir.providers.encoding.parameters import THINKING_BUDGETS
from streamweir.stream.wire import JsonObject

_NO_STORAGE_MESSAGE: Final = "The gateway stores no conversations. Send the whole history."
_UNSUPPORTED_FIELDS: Final = {
    "mcp_servers": UnsupportedField(NEEDS_PASSTHROUGH_MESSAGE, ([],)),
    "thread": UnsupportedField(_NO_STORAGE_MESSAGE),
    "resumption": UnsupportedField(_NO_STORAGE_MESSAGE),
    "inference_geo": UnsupportedField("The gateway cannot guarantee a region.", ("global",)),
}
# An `oauth` beta applies to the client's credentials, which the gateway does not forward.
_BETA_NAME: Final = re.compile(r"(?!oauth)[\w.-]{1,100}", re.ASCII)
_MAX_BETA_COUNT: Final = 64
MIN_THINKING_BUDGET: Final = THINKING_BUDGETS["minimal"]
# Claude Code's first system block changes with each request, which invalidates the prompt cache.
BILLING_HEADER_PREFIX: Final = "x-anthropic-billing-header:"


class _File(RequestStruct):
    data: str | None = None
    signature: str | None = None


class _Message(CacheableStruct, kw_only=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]
    output_config: "_OutputConfig | None" = None
    clear_at: str | None = None
    files: list[_File] | None = None


class _Compaction(RequestStruct):
    type: Literal["summarize"]
    instructions: str | None = None


class _Thinking(RequestStruct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None


class _OutputFormat(RequestStruct):
    schema: JsonObject


class _OutputConfig(RequestStruct):
    effort: Effort | None = None
    format: _OutputFormat | None = None


class _RequestBody(CompatRequestBody, kw_only=True):
    messages: list[_Message]
    system: str | list[Block] | None = None
    max_tokens: Annotated[int, Meta(ge=0, le=MAX_TOKEN_LIMIT)] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _OutputFormat | None = None
    compaction: _Compaction | None = None
    container: Any = None


def parse_messages_request(
    values: JsonObject, builder: RequestBuilder
) -> tuple[MessagesResponseEncoder, bool]:
    body = builder.parse_common_fields(values, _RequestBody, _UNSUPPORTED_FIELDS, (API,))
    output_config, stop = (
        body.output_config or _OutputConfig(),
        normalize_stop_sequences(body.stop_sequences),
    )
    output_format = output_config.format or body.output_format
    builder.fields |= {
        "maxTokens": body.max_tokens,
        "stop": stop,
        "outputSchema": output_format and output_format.schema,
    }
    builder.compat_options.is_prewarm = body.max_tokens == 0
    tools = ToolParser(builder)
    parse_items("tools", body.tools or (), tools.parse_tool)
    if isinstance(system := body.system, list):
        system = [
            item for item in system if not (item.text or "").startswith(BILLING_HEADER_PREFIX)
        ]
    if system:
        builder.add_system_message(parse_content(builder, system))
    parse_items(
        "messages", body.messages, _MessageParser(builder, tools, values["messages"]).parse_message
    )
    system_messages = [message for message in body.messages if message.role == "system"]
    _apply_tool_changes(builder, tools, system_messages)
    if body.tool_choice:
        tools.parse_tool_choice(body.tool_choice)
    builder.compat_options.restore_vendor_form = tools.build_vendor_form()
    efforts = (
        item.output_config.effort for item in reversed(system_messages) if item.output_config
    )
    _parse_thinking(builder, body.thinking, next(filter(None, efforts), output_config.effort))
    builder.forward_unknown_fields(values, "thinking", *_Thinking.__struct_fields__)
    builder.forward_unknown_fields(values, "output_config", *_OutputConfig.__struct_fields__)
    if body.container is not None:
        _parse_container(builder, body.container)
    if body.compaction:
        request_summary(builder, body.compaction.instructions)
        return CompactionResponseEncoder(body.model), bool(body.stream)
    builder.mark_turn_paused("pause_turn")
    encoder = MessagesResponseEncoder(
        body.model,
        has_search_tool="webSearch" in builder.provider_tools,
        accepts_compaction=bool(values.get("context_management")),
    )
    return encoder, bool(body.stream)


def parse_beta_header(request: Request, _: JsonObject, builder: RequestBuilder) -> None:
    if get_header(request, b"anthropic-beta") is None:
        return
    names = ",".join(request.headers.getlist("anthropic-beta")).split(",")[:_MAX_BETA_COUNT]
    builder.compat_options.betas = tuple(filter(_BETA_NAME.fullmatch, map(str.strip, names)))


def _parse_container(builder: RequestBuilder, container: Any) -> None:
    """Accepts only the envelope that a translated response had as its container id."""
    if not (isinstance(container, str) and is_signature_envelope(container)):
        raise build_unsupported_error("`container`", NEEDS_PASSTHROUGH_MESSAGE)
    if envelope := builder.parse_signature(container):
        builder.attach_envelope_data(envelope)


def _parse_thinking(
    builder: RequestBuilder, thinking: _Thinking | None, effort: Effort | None
) -> None:
    if thinking is None or thinking.type in ("disabled", "between_tools"):
        builder.set_reasoning_effort("off" if thinking else effort)
        builder.compat_options.effort_without_thinking = effort
    elif effort or thinking.budget_tokens is None:
        builder.set_reasoning_effort(effort or "high")
        builder.compat_options.thinking_budget = thinking.budget_tokens and max(
            thinking.budget_tokens, MIN_THINKING_BUDGET
        )
    else:
        builder.set_reasoning_budget(thinking.budget_tokens)


def _apply_tool_changes(
    builder: RequestBuilder, tools: ToolParser, system_messages: list[_Message]
) -> None:
    """Applies the tool additions and removals in system messages, in order."""
    is_removed = {}
    for message in system_messages:
        for block in message.content if isinstance(message.content, list) else ():
            if change := block.tool:
                if change.definition:
                    tools.parse_tool(change.definition)
                is_removed[(change.definition or change).name] = block.type == "tool_removal"
    builder.tools = {name: tool for name, tool in builder.tools.items() if not is_removed.get(name)}
    for name in filter(None, is_removed):
        tools.mark_tool_added(name)


class _MessageParser:
    def __init__(self, builder: RequestBuilder, tools: ToolParser, raw_messages: Any) -> None:
        self._builder, self._tools = builder, tools
        # The same messages as plain JSON, from which provider blocks are replayed unchanged.
        self._raw_messages = iter(raw_messages)

    def parse_message(self, message: _Message) -> None:
        builder, content, raw_message = self._builder, message.content, next(self._raw_messages)
        if message.role == "system":
            builder.add_system_message(parse_content(builder, content))
            if message.clear_at not in (None, "never"):
                builder.warn_field_dropped("clear_at", "a system message")
        elif message.role == "assistant":
            self._parse_assistant_message(message, raw_message)
        elif isinstance(content, str):
            builder.add_user_message(content)
        else:
            self._parse_user_blocks(content)
        if message.cache_control:
            builder.add_last_block_cache_marker(message)

    def _parse_user_blocks(self, blocks: list[Block]) -> None:
        user_blocks = []
        for block in blocks:
            if block.type == "tool_result":
                self._parse_tool_result(block)
            elif block.type == "compaction" and isinstance(block.content, str):
                add_summary(self._builder, block.content)
            else:
                user_blocks += parse_input_block(self._builder, block)
        if user_blocks:
            self._builder.add_user_message(user_blocks)

    def _parse_tool_result(self, block: Block) -> None:
        builder, call_id = self._builder, require_field(block.tool_use_id, "tool_use_id")
        if block.status == "running":
            raise build_unsupported_error(
                "A tool result with `status` running", NEEDS_PASSTHROUGH_MESSAGE
            )
        is_error = block.is_error or block.status == "failed"
        content = parse_nested_content(builder, block)
        builder.add_tool_result(call_id, content, is_error)
        if isinstance(content, list) and all(
            item["type"] == "tool_reference" for item in block.content
        ):
            self._tools.record_references(call_id, [item["tool_name"] for item in block.content])
        if block.cache_control:
            builder.add_last_block_cache_marker(block)

    def _parse_assistant_message(self, message: _Message, raw_message: JsonObject) -> None:
        builder = self._builder
        if isinstance(message.content, str):
            builder.add_assistant_text(message.content)
        else:
            is_restored, raw_blocks = False, raw_message["content"]
            for index, block in enumerate(message.content):
                is_restored = self._parse_assistant_block(block, raw_blocks[index], is_restored)
                if block.cache_control:
                    builder.add_last_block_cache_marker(block)
        for file in message.files or ():
            if envelope := builder.parse_signature(file.signature):
                builder.add_envelope_block(envelope, file.data)

    def _parse_assistant_block(
        self, block: Block, raw_block: JsonObject, is_restored: bool
    ) -> bool:
        """Returns whether `block` restored an atomic block, which is the next `is_restored`."""
        builder = self._builder
        if block.type == "text":
            self._parse_text(block)
        elif block.type == "tool_use":
            builder.add_tool_call(
                block.id or "", require_field(block.name, "name"), parse_call_arguments(block.input)
            )
        elif block.type in ("thinking", "redacted_thinking"):
            if token := block.signature or block.data:
                is_redacted = block.type == "redacted_thinking"
                envelope = builder.parse_signature(token, API, redacted=is_redacted)
                builder.add_thinking(block.thinking or "", envelope)
                return envelope is not None and envelope.kind in ATOMIC_BLOCK_TYPES
        elif block.type == "compaction" and self._needs_summary_text(block):
            if isinstance(block.content, str):
                builder.discard_conversation()
                add_summary(builder, block.content)
        elif not (is_restored or is_converted_block(raw_block)):
            self._parse_vendor_block(raw_block)
        return False

    def _parse_text(self, block: Block) -> None:
        builder, citations = self._builder, block.citations
        if not (citations and isinstance(citations, list)):
            builder.add_assistant_text(block.text or "")
            return
        signature = build_text_signature(citations)
        builder.add_assistant_text(
            block.text or "", builder.parse_signature(signature, API) if signature else None
        )
        builder.mark_text_cited()

    def _needs_summary_text(self, block: Block) -> bool:
        """Only Anthropic's API accepts a compaction block, and only one that it wrote."""
        is_from_gateway = block.signature == PLACEHOLDER_TOKEN
        return is_from_gateway or not self._builder.has_only_targets_with_api(API)

    def _parse_vendor_block(self, raw_block: JsonObject) -> None:
        builder = self._builder
        origin = builder.find_origin(API)
        if origin or raw_block["type"] == "image":
            for block in parse_vendor_block(raw_block):
                builder.add_atomic_block(block.model_dump(), origin)
        if raw_block["type"].endswith("_tool_use"):
            builder.add_cross_vendor_warning(PROVIDER_CALL_OMITTED_WARNING)
