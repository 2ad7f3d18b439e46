"""Converts provider tool calls, their results and citations to the Messages form, and back."""

import secrets
from collections.abc import Iterable
from typing import Any, Final

from streamweir.api.compat.anthropic_messages.content import Block
from streamweir.api.compat.provider_output import (
    GENERATED_ID_MARKER,
    get_executed_code,
    get_fetched_url,
    get_search_queries,
)
from streamweir.api.compat.request_schema import matches_schema
from streamweir.providers.adapters.anthropic_messages.blocks import (
    convert_block,
    create_signer,
)
from streamweir.providers.block_signatures import read_unverified_block
from streamweir.providers.decoding.coercion import encode_signature
from streamweir.providers.token_counts import parse_objects
from streamweir.stream.messages import (
    AtomicBlock,
    Citation,
    ProviderToolCall,
    ProviderToolResult,
    Source,
    Text,
)
from streamweir.stream.wire import JsonObject

API: Final = "anthropic-messages"
GENERATED_ID_PREFIX: Final = f"srvtoolu{GENERATED_ID_MARKER}"
# Fills `encrypted_content` and `encrypted_index`, which only Anthropic can produce.
PLACEHOLDER_TOKEN: Final = "sw1."
DIRECT_CALLER: Final = {"type": "direct"}
_TOOL_NAMES: Final = {
    "webSearch": "web_search",
    "webFetch": "web_fetch",
    "codeExecution": "code_execution",
}


class ServerToolConverter:
    """Converts the calls and results of another vendor's portable tools, in order."""

    def __init__(self) -> None:
        # The generated id and the call, by native id, until the call's result arrives.
        self._pending_calls: dict[str, tuple[str, ProviderToolCall]] = {}

    def convert_call(self, call: ProviderToolCall) -> JsonObject | None:
        if call.name not in _TOOL_NAMES or call.arguments is None:
            return None
        call_id = GENERATED_ID_PREFIX + secrets.token_hex(12)
        self._pending_calls[call.id] = call_id, call
        if call.name == "webSearch":
            arguments = {"query": "; ".join(get_search_queries(call))}
        elif call.name == "webFetch":
            arguments = {"url": get_fetched_url(call)}
        else:
            arguments = {"code": get_executed_code(call)}
        return {
            "type": "server_tool_use",
            "id": call_id,
            "name": _TOOL_NAMES[call.name],
            "input": arguments,
            "caller": DIRECT_CALLER,
        }

    def convert_result(self, result: ProviderToolResult) -> JsonObject | None:
        if result.tool_call_id not in self._pending_calls:
            return None
        call_id, call = self._pending_calls.pop(result.tool_call_id)
        block_type = f"{_TOOL_NAMES[call.name]}_tool_result"
        block = {"type": block_type, "tool_use_id": call_id}
        if call.name == "codeExecution":
            return {**block, "content": _build_execution_result(result)}
        content: JsonObject | list[JsonObject]
        if result.is_error:
            content = {"type": f"{block_type}_error", "error_code": "unavailable"}
        elif call.name == "webSearch":
            content = list(map(_build_search_result, result.sources or ()))
        else:
            content = _build_fetch_result(call, result)
        return {**block, "content": content, "caller": DIRECT_CALLER}

    def convert_sources(self, sources: Iterable[Source]) -> list[JsonObject]:
        """Returns a search call and its result, for sources that no provider's result listed."""
        call = ProviderToolCall(id="", name="webSearch", arguments={})
        result = ProviderToolResult(tool_call_id="", name="webSearch", sources=list(sources))
        return list(filter(None, (self.convert_call(call), self.convert_result(result))))


def convert_citation(citation: Citation, text: str) -> JsonObject:
    """`text` is the cited block. A citation in this protocol always covers its whole block."""
    cited_text = citation.cited_text or text[citation.start or 0 : citation.end or 0]
    if citation.url:
        return {
            "type": "web_search_result_location",
            "url": citation.url,
            "title": citation.title,
            "cited_text": cited_text,
            "encrypted_index": PLACEHOLDER_TOKEN,
        }
    # The range within the document is unknown, so it is empty.
    return {
        "type": "char_location",
        "cited_text": cited_text,
        "document_index": citation.document_index or 0,
        "document_title": citation.title,
        "start_char_index": 0,
        "end_char_index": 0,
        "file_id": None,
    }


def is_converted_citation(citation: JsonObject) -> bool:
    is_empty_range = citation.get("end_char_index") == 0
    return is_empty_range or citation.get("encrypted_index") == PLACEHOLDER_TOKEN


def _build_search_result(source: Source) -> JsonObject:
    return {
        "type": "web_search_result",
        "url": source.url,
        "title": source.title or source.url,
        "encrypted_content": PLACEHOLDER_TOKEN,
        "page_age": None,
    }


def _build_fetch_result(call: ProviderToolCall, result: ProviderToolResult) -> JsonObject:
    source = result.sources[0] if result.sources else Source(url=get_fetched_url(call))
    document = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": result.result or ""},
        "title": source.title,
        "citations": None,
    }
    return {
        "type": "web_fetch_result",
        "url": source.url,
        "retrieved_at": None,
        "content": document,
    }


def _build_execution_result(result: ProviderToolResult) -> JsonObject:
    output = result.result or ""
    return {
        "type": "code_execution_result",
        "stdout": "" if result.is_error else output,
        "stderr": output if result.is_error else "",
        "return_code": 1 if result.is_error else 0,
        "content": [],
    }


def is_converted_block(block: JsonObject) -> bool:
    call_id = block.get("tool_use_id") or block.get("id")
    return isinstance(call_id, str) and call_id.startswith(GENERATED_ID_PREFIX)


def get_vendor_block(block: AtomicBlock) -> JsonObject | None:
    """Returns the block as Anthropic's API sent it, unless it is malformed or needs a beta."""
    is_stable = isinstance(block, ProviderToolCall | ProviderToolResult) and (
        block.name in _TOOL_NAMES or block.name.startswith("tool_search")
    )
    fields = read_unverified_block(block.signature) if is_stable else None
    return fields if fields and matches_schema(fields, Block) else None


def get_vendor_citations(block: Text) -> list[JsonObject]:
    return parse_objects((read_unverified_block(block.signature) or {}).get("citations"))


def build_text_signature(citations: list[Any]) -> str | None:
    """Returns the native signature that holds the citations that Anthropic's API wrote."""
    citations = [item for item in parse_objects(citations) if not is_converted_citation(item)]
    return encode_signature({"citations": citations}) if citations else None


def parse_vendor_block(block: JsonObject) -> list[AtomicBlock]:
    """The signer has no provider, so a client's block cannot refer to account state."""
    return convert_block(block, create_signer(), {})
