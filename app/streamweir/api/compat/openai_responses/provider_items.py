"""Converts provider tool calls and generated files to Responses items, and back."""

import secrets
from typing import Final

from streamweir.api.compat.openai_responses.item_schema import Item
from streamweir.api.compat.provider_output import (
    GENERATED_ID_MARKER,
    encode_file,
    get_executed_code,
    get_fetched_url,
    get_search_queries,
    is_inline_image,
)
from streamweir.api.compat.request_schema import matches_schema
from streamweir.api.compat.signature_envelope import SignatureOrigin
from streamweir.providers.adapters.openai_responses.blocks import convert_item, create_signer
from streamweir.providers.block_signatures import read_unverified_block
from streamweir.stream.messages import AtomicBlock, File, ProviderToolCall, ProviderToolResult
from streamweir.stream.wire import JsonObject

API: Final = "openai-responses"
_IMAGE_FORMATS: Final = ("png", "webp", "jpeg", "gif")


def generate_item_id(prefix: str) -> str:
    return f"{prefix}{GENERATED_ID_MARKER}{secrets.token_hex(12)}"


def get_provider_item_id(item_id: str | None) -> str | None:
    return None if item_id is None or GENERATED_ID_MARKER in item_id else item_id


class ProviderItemConverter:
    """One item holds both a call and its result, so a call waits for its result."""

    def __init__(self) -> None:
        # The files that no item can hold, for the response's extra `files`.
        self.files: list[JsonObject] = []
        self._pending_calls: dict[str, ProviderToolCall] = {}

    def convert_block(self, block: AtomicBlock, origin: SignatureOrigin) -> list[JsonObject]:
        is_vendor_item = origin.api == API and block.type != "file"
        item = read_unverified_block(block.signature) if is_vendor_item else None
        if item and _is_valid_item(item):
            # Every event of an item names its id, which some hosts omit.
            return [item if item.get("id") else item | {"id": generate_item_id("item")}]
        if block.type == "providerToolCall":
            self._pending_calls[block.id] = block
        elif block.type == "providerToolResult" and block.tool_call_id in self._pending_calls:
            return _convert_call(self._pending_calls.pop(block.tool_call_id), block)
        elif block.type == "file" and is_inline_image(block):
            return [_convert_image(block)]
        elif block.type == "file":
            self.files.append(encode_file(block))
        return []

    def flush_calls(self) -> list[JsonObject]:
        """Returns the items of the calls that have no result."""
        calls, self._pending_calls = self._pending_calls.values(), {}
        return [item for call in calls for item in _convert_call(call, None)]


def _is_valid_item(item: JsonObject) -> bool:
    """Whether a client can read the provider's own `item`, and send it back."""
    # xAI's search item lacks the `action` that clients require.
    if item.get("type") == "web_search_call" and "action" not in item:
        return False
    return matches_schema(item, Item)


def _convert_call(call: ProviderToolCall, result: ProviderToolResult | None) -> list[JsonObject]:
    """Returns no item for a tool that is not portable."""
    status = "incomplete" if result is None else "failed" if result.is_error else "completed"
    if call.name == "codeExecution":
        item = {
            "type": "code_interpreter_call",
            "id": generate_item_id("ci"),
            "status": status,
            "code": get_executed_code(call),
            "container_id": "",
            "outputs": [{"type": "logs", "logs": result.result}]
            if result and result.result
            else [],
        }
        return [item]
    action: JsonObject
    if call.name == "webSearch":
        queries, sources = get_search_queries(call), (result and result.sources) or ()
        action = {
            "type": "search",
            "query": queries[0] if queries else "",
            "queries": queries,
            "sources": [{"type": "url", "url": source.url} for source in sources],
        }
    elif call.name == "webFetch":
        action = {"type": "open_page", "url": get_fetched_url(call)}
    else:
        return []
    item_id = generate_item_id("ws")
    return [{"type": "web_search_call", "id": item_id, "status": status, "action": action}]


def _convert_image(image: File) -> JsonObject:
    image_format = image.mime_type.removeprefix("image/")
    return {
        "type": "image_generation_call",
        "id": generate_item_id("ig"),
        "status": "completed",
        "output_format": image_format if image_format in _IMAGE_FORMATS else None,
        "result": image.data,
    }


def parse_vendor_item(item: JsonObject) -> list[AtomicBlock]:
    """The signer has no provider, so a client's item cannot refer to account state."""
    return convert_item(item, create_signer())
