"""The content blocks of a Messages request, and the translation of input blocks."""

import base64
from typing import Any

from streamweir.api.compat.anthropic_messages.tools import Tool
from streamweir.api.compat.request_builder import Content, RequestBuilder
from streamweir.api.compat.request_schema import (
    NO_FILES_MESSAGE,
    CacheableStruct,
    RequestStruct,
    build_media_block,
    build_unsupported_type_error,
    require_field,
    validate_body,
)
from streamweir.stream.wire import JsonObject


class ToolChange(RequestStruct):
    name: str | None = None
    definition: Tool | None = None


class _Source(RequestStruct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class Block(CacheableStruct, kw_only=True):
    type: str
    text: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | str | None = None
    tool_use_id: str | None = None
    # This field is an object in the result of a provider-executed tool.
    content: Any = None
    is_error: bool | None = None
    status: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None
    citations: Any = None
    transformations: Any = None


class _NestedContent(RequestStruct):
    content: list[Block]


def parse_nested_content(builder: RequestBuilder, block: Block) -> Content:
    if block.content is None or isinstance(block.content, str):
        return block.content or ""
    return parse_content(
        builder, validate_body({"content": block.content}, _NestedContent, {}).content
    )


def parse_content(builder: RequestBuilder, content: str | list[Block]) -> Content:
    if isinstance(content, str):
        return content
    return [native for block in content for native in parse_input_block(builder, block)]


def parse_input_block(builder: RequestBuilder, block: Block) -> list[JsonObject]:
    if block.type == "text":
        native_blocks = [_build_text_block(require_field(block.text, "text"))]
    elif block.type in ("image", "document"):
        native_blocks = [_build_text_block(block.context)] if block.context else []
        native_blocks += _parse_media_block(builder, block)
    elif block.type == "search_result":
        content = _convert_to_blocks(parse_nested_content(builder, block))
        title = f"{block.title} ({block.source})"
        native_blocks = _build_text_source(content, title, _are_citations_enabled(block))
    elif block.type in ("tool_addition", "tool_removal"):
        native_blocks = []
    elif block.type == "tool_reference":
        builder.mark_tool_loaded(require_field(block.tool_name, "tool_name"))
        native_blocks = [_build_text_block(f"The tool {block.tool_name} can be called.")]
    else:
        raise build_unsupported_type_error(
            "A block", block.type, "Send text, images and documents."
        )
    if _are_citations_enabled(block) and not (native_blocks and "citations" in native_blocks[-1]):
        builder.add_warning(
            f"The `citations` of a {block.type} block was not sent: the answer has none."
        )
    if block.transformations:
        builder.warn_field_dropped("transformations", "an image")
    if block.cache_control and native_blocks:
        last_block = native_blocks[-1]
        # A plain-text document is base64 in `native_blocks`, but text in the upstream body.
        data = block.source.data if isinstance(block.source, _Source) else None
        builder.add_content_cache_marker(
            block,
            data or last_block.get("text") or last_block.get("data") or last_block.get("url", ""),
        )
    return native_blocks


def _are_citations_enabled(block: Block) -> bool:
    citations = block.citations
    return bool(citations.get("enabled") if isinstance(citations, dict) else citations)


def _parse_media_block(builder: RequestBuilder, block: Block) -> list[JsonObject]:
    source = require_field(
        block.source if isinstance(block.source, _Source) else None, "source.type"
    )
    has_citations = _are_citations_enabled(block)
    if source.type == "content":
        content = parse_content(builder, require_field(source.content, "source.content"))
        return _build_text_source(_convert_to_blocks(content), block.title, has_citations)
    if source.type == "text":
        text = require_field(source.data, "source.data")
        return [_build_text_document(text, block.title, has_citations)]
    if source.type == "url":
        location, mime_type = require_field(source.url, "source.url"), ""
    elif source.type == "base64":
        location, mime_type = require_field(source.data, "source.data"), source.media_type or ""
    else:
        raise build_unsupported_type_error("A source", source.type, NO_FILES_MESSAGE)
    return [
        build_media_block(block.type, location, block.title, mime_type, citations=has_citations)
    ]


def _build_text_source(
    content: list[JsonObject], title: str | None, has_citations: bool
) -> list[JsonObject]:
    """Only a document can be cited, so text that requests citations becomes one."""
    if has_citations and all(block["type"] == "text" for block in content):
        text = "\n\n".join(block["text"] for block in content)
        if text:
            return [_build_text_document(text, title, has_citations=True)]
    return [_build_text_block(title), *content] if title else content


def _build_text_document(text: str, title: str | None, has_citations: bool) -> JsonObject:
    data = base64.b64encode(text.encode()).decode()
    return build_media_block("document", data, title, "text/plain", citations=has_citations)


def _build_text_block(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _convert_to_blocks(content: Content) -> list[JsonObject]:
    return [_build_text_block(content)] if isinstance(content, str) else content
