"""Repairs nonconforming MCP responses, and converts tool results to size-limited content."""

import json
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, Final

from streamweir.providers.json_schema.repair import SchemaRepairer
from streamweir.stream import Media, Text
from streamweir.stream.json_codec import dumps, repair_surrogates
from streamweir.stream.messages import InputContent
from streamweir.stream.wire import JsonObject

if TYPE_CHECKING:
    from mcp.types import CallToolResult

_MAX_BLOCKS: Final = 1000


async def repair_response(
    message: Any, call_next: Callable[[Any], Awaitable[JsonObject]]
) -> JsonObject:
    """SDK middleware. It repairs the usable responses that the SDK's validation would reject."""
    result = await call_next(message)
    if message.method == "tools/list" and isinstance(tools := result.get("tools"), list):
        for tool in tools:
            if isinstance(tool, dict):
                _repair_tool(tool)
    elif message.method == "tools/call":
        _repair_call_result(result)
    return result


def _repair_tool(tool: JsonObject) -> None:
    """The SDK rejects a whole list for one `required: true`, or one root without a `type`."""
    schema = tool.get("inputSchema")
    schema = schema if isinstance(schema, dict) else {}
    SchemaRepairer(drop_invalid=True).repair(schema)
    tool["inputSchema"] = schema | {"type": "object"}
    # Results are not validated, so this schema could only cause a rejection.
    tool.pop("outputSchema", None)


def _repair_call_result(result: JsonObject) -> None:
    structured_content = result.get("structuredContent")
    if structured_content is None:
        return
    if result.get("content") is None:
        result["content"] = []
    if not isinstance(structured_content, dict):
        # Older protocol versions allow only an object. The Python SDK's servers wrap the same way.
        result["structuredContent"] = {"result": structured_content}


def convert_mcp_result(result: "CallToolResult", max_bytes: int) -> InputContent:
    blocks: list[Text | Media] = []
    remaining_bytes = max_bytes
    for block in _iter_blocks(result):
        encoded = (block.text if block.type == "text" else block.data or "").encode()
        if len(encoded) > remaining_bytes or len(blocks) == _MAX_BLOCKS:
            if block.type == "text":
                blocks.append(Text(text=encoded[:remaining_bytes].decode(errors="ignore")))
            blocks.append(Text(text=f"[The result was cut off at {max_bytes} bytes.]"))
            break
        remaining_bytes -= len(encoded)
        blocks.append(block)
    texts = [block.text for block in blocks if block.type == "text"]
    return "\n".join(texts) if len(texts) == len(blocks) else blocks


def _iter_blocks(result: "CallToolResult") -> Iterator[Text | Media]:
    for item in result.content:
        source = getattr(item, "resource", item)
        data = getattr(source, "data", None) or getattr(source, "blob", None)
        mime_type = getattr(source, "mime_type", None) or ""
        if (text := getattr(source, "text", None)) is not None:
            yield Text(text=repair_surrogates(text))
        elif data and mime_type.startswith("image/"):
            yield Media(type="image", mime_type=mime_type, data=data)
        elif data and mime_type == "application/pdf":
            yield Media(type="document", mime_type=mime_type, data=data)
        else:
            yield Text(text=f"[{item.type}: {getattr(source, 'uri', mime_type)}]")
    if result.structured_content is not None:
        texts = [item.text for item in result.content if item.type == "text"]
        if not _contains_serialization(texts, result.structured_content):
            yield Text(text=dumps(result.structured_content))


def _contains_serialization(texts: list[str], value: Any) -> bool:
    """Whether the text blocks already hold all of `value`."""
    if any(_is_serialization(text, value) for text in texts):
        return True
    # The Python SDK wraps a value that is not an object, and sends a list as one block per item.
    if isinstance(value, dict) and value.keys() == {"result"}:
        return _contains_serialization(texts, value["result"])
    is_block_per_item = isinstance(value, list) and 0 < len(value) == len(texts)
    return is_block_per_item and all(map(_is_serialization, texts, value))


def _is_serialization(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False
