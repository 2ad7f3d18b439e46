"""Converts the steps of built-in tools, unknown steps and output media, both ways.

A block's signature is its whole step, as `BlockSigner` encodes it.
"""

from collections.abc import Iterator
from typing import Final

from streamweir.providers.block_signatures import BlockSigner, select_fields
from streamweir.providers.decoding.coercion import (
    extract_text,
    generate_call_id,
    parse_text,
)
from streamweir.providers.decoding.provider_content import (
    convert_arguments,
)
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import parse_object, parse_objects
from streamweir.stream.messages import (
    AtomicBlock,
    File,
    ProviderData,
    ProviderToolCall,
    ProviderToolResult,
    Source,
)
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import JsonObject

BUILT_IN_TOOLS: Final[dict[ProviderToolType, str]] = {
    "webSearch": "google_search",
    "webFetch": "url_context",
    "codeExecution": "code_execution",
}
PORTABLE_NAMES: Final[dict[str, str]] = {name: tool for tool, name in BUILT_IN_TOOLS.items()}
DEFAULT_MEDIA_TYPES: Final = {
    "image": "image/png",
    "audio": "audio/l16",
    "video": "video/mp4",
    "document": "application/pdf",
}
# The signature of a file that is sent back as a part of its tool's result.
_RESULT_FILE_SIGNATURE: Final = "result"
# These tools name no account state, so their steps need no HMAC.
_PUBLIC_TOOL_TYPES: Final = (*BUILT_IN_TOOLS.values(), "tool_search", "google_maps")
_PUBLIC_STEP_FIELDS: Final = {
    f"{tool_type}_{suffix}": fields
    for tool_type in _PUBLIC_TOOL_TYPES
    for suffix, fields in (
        ("call", ("id", "arguments", "search_type", "signature")),
        ("result", ("call_id", "result", "is_error", "signature")),
    )
}


def create_signer(provider: Provider | None) -> BlockSigner:
    return BlockSigner(provider, _restrict_step)


def _restrict_step(step: JsonObject) -> JsonObject | None:
    # The provider would read a `uri` with the operator's permissions.
    has_uri = any("uri" in content for content in parse_objects(step.get("result")))
    return None if has_uri else select_fields(step, _PUBLIC_STEP_FIELDS)


def merge_step(fragments: list[JsonObject]) -> JsonObject:
    """Merges the `step` of a start event with the deltas that follow it."""
    step, *deltas = fragments
    results = [fragment["result"] for fragment in fragments if fragment.get("result")]
    step = dict(step)
    for delta in deltas:
        step |= {
            name: value
            for name, value in delta.items()
            if name != "type" and (value or name not in step)
        }
    # Equal results are a complete copy in the start event and another in a delta.
    if len(results) > 1 and results[0] != results[-1]:
        if all(type(result) is list for result in results):
            step["result"] = [item for result in results for item in result]
        elif all(type(result) is str for result in results):
            step["result"] = "".join(results)
    if not step.get("signature"):
        step.pop("signature", None)
    return step


def build_placeholder(step: JsonObject) -> ProviderToolCall | None:
    """The content with which a truncated response ends a call. Other blocks are omitted."""
    if _get_block_type(step) != "providerToolCall":
        return None
    call_id = parse_text(step.get("id")) or generate_call_id()
    return ProviderToolCall(id=call_id, name=_get_tool_name(step), arguments=None)


def convert_step(step: JsonObject, provider: Provider | None) -> AtomicBlock:
    signature = create_signer(provider).encode(step)
    if call := build_placeholder(step):
        arguments = convert_arguments(parse_object(step.get("arguments")))
        return call.model_copy(update={"arguments": arguments, "signature": signature})
    if _get_block_type(step) == "providerData":
        return ProviderData(name=parse_text(step.get("type")) or "step", signature=signature)
    result = step.get("result")
    entries = [entry for entry in parse_objects(result) if parse_text(entry.get("url"))]
    sources = [
        Source(url=parse_text(entry["url"]) or "", title=parse_text(entry.get("title")))
        for entry in entries
        if entry.get("status") in (None, "success")
    ]
    return ProviderToolResult(
        tool_call_id=parse_text(step.get("call_id")) or generate_call_id(),
        name=_get_tool_name(step),
        # An MCP result wraps its text in an object.
        result=parse_text(extract_text(parse_object(result).get("result") or result, "\n")),
        sources=sources or None,
        is_error=step.get("is_error") is True or (bool(entries) and not sources) or None,
        signature=signature,
    )


def iter_result_files(step: JsonObject) -> Iterator[File]:
    for content in parse_objects(step.get("result")):
        if file := convert_media(content):
            yield file.model_copy(update={"signature": _RESULT_FILE_SIGNATURE})


def convert_media(content: JsonObject) -> File | None:
    default_type = DEFAULT_MEDIA_TYPES.get(str(content.get("type")))
    data, url = parse_text(content.get("data")), parse_text(content.get("uri"))
    if not (default_type and (data or url)):
        return None
    mime_type = parse_text(content.get("mime_type")) or default_type
    # Raw samples cannot be played without their rate.
    if mime_type == "audio/l16" and type(rate := content.get("sample_rate")) is int:
        mime_type += f";rate={rate}"
    return File(mime_type=mime_type, data=data, url=None if data else url)


def restore_block(provider: Provider, block: AtomicBlock) -> JsonObject | None:
    """Returns an empty object for a file that another step already holds."""
    if block.type == "file":
        return {} if block.signature == _RESULT_FILE_SIGNATURE else None
    step = create_signer(provider).decode(block.signature)
    return step if step and _get_block_type(step) == block.type else None


def _get_block_type(step: JsonObject) -> str:
    step_type = str(step.get("type"))
    if step_type.endswith("_call"):
        return "providerToolCall"
    return "providerToolResult" if step_type.endswith("_result") else "providerData"


def _get_tool_name(step: JsonObject) -> str:
    tool_type = (parse_text(step.get("type")) or "").rpartition("_")[0]
    return PORTABLE_NAMES.get(tool_type) or parse_text(step.get("name")) or tool_type or "tool"
