"""Encodes a call of a client's tool as the item type that the tool's declaration requires."""

from streamweir.api.compat.openai_common import get_custom_input
from streamweir.api.compat.openai_responses.client_tools import CLIENT_TOOLS, get_client_tool_name
from streamweir.api.compat.openai_responses.item_writer import OutputItemWriter
from streamweir.api.compat.openai_responses.provider_items import generate_item_id
from streamweir.api.compat.openai_responses.tools import TOOL_SEARCH, DeclaredTool
from streamweir.api.compat.response_encoder import format_call_arguments
from streamweir.stream import ToolCall
from streamweir.stream.wire import JsonObject


def open_call_item(
    writer: OutputItemWriter, tool: DeclaredTool, call_id: str, native_id: str
) -> bytes:
    """`native_id` may end in the item id that a Responses provider assigned."""
    item: JsonObject = {"call_id": call_id, "status": "in_progress"}
    if tool_name := get_client_tool_name(tool.type):
        client_tool = CLIENT_TOOLS[tool_name]
        item |= {"type": f"{tool_name}_call", "id": generate_item_id(client_tool.id_prefix)}
        # This item is not valid without its arguments, so `close_call_item` sends it.
        writer.item = item | client_tool.item_fields
        return b""
    if tool.type == TOOL_SEARCH:
        item |= {"type": "tool_search_call", "id": generate_item_id("tsc")}
        item |= {"execution": "client", "arguments": {}}
    elif tool.type == "custom":
        item |= {"type": "custom_tool_call", "id": generate_item_id("ctc"), "input": ""}
    else:
        item_id = native_id.partition("|")[2] or generate_item_id("fc")
        item |= {"type": "function_call", "id": item_id, "arguments": ""}
    item["name"] = tool.name
    return writer.open_item(item | {"namespace": tool.namespace} if tool.namespace else item)


def close_call_item(
    writer: OutputItemWriter, call: ToolCall, streamed_arguments: str, signature: str | None
) -> bytes:
    item = writer.item | {"status": "incomplete" if call.arguments is None else "completed"}
    if signature:
        item["signature"] = signature
    frames = b""
    if item["type"] == "function_call":
        item["arguments"] = streamed_arguments or format_call_arguments(call)
        frames = writer.encode_item_event(
            "response.function_call_arguments.done", arguments=item["arguments"], name=item["name"]
        )
    elif item["type"] == "custom_tool_call":
        text = item["input"] = get_custom_input(call)
        frames = writer.encode_delta(text) if text else b""
        frames += writer.encode_item_event("response.custom_tool_call_input.done", input=text)
    elif item["type"] == "tool_search_call":
        item["arguments"] = call.arguments or {}
    elif call.arguments is None:
        # Such an item cannot hold truncated arguments. The response's `status` reports this.
        return b""
    else:
        tool = CLIENT_TOOLS[item["type"].removesuffix("_call")]
        item[tool.arguments_field] = tool.default_arguments | call.arguments
        return writer.encode_whole_item(item)
    return frames + writer.close_item(item)
