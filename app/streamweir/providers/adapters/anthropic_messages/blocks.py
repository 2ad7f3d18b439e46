"""Converts Anthropic's server tool blocks and citations to native blocks, and back."""

from collections.abc import Mapping
from typing import Any, Final

from streamweir.providers.block_signatures import BlockSigner, has_account_state, select_fields
from streamweir.providers.decoding.coercion import (
    extract_text,
    generate_call_id,
    parse_text,
)
from streamweir.providers.decoding.provider_content import (
    UNKNOWN_MEDIA_TYPE,
    convert_arguments,
)
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import parse_count, parse_object, parse_objects
from streamweir.stream import (
    Citation,
    File,
    ProviderData,
    ProviderToolCall,
    ProviderToolResult,
    Source,
)
from streamweir.stream.messages import AtomicBlock
from streamweir.stream.wire import JsonObject

CALL_TYPES: Final = ("server_tool_use", "mcp_tool_use")
# The `providerData` block that holds the response's `container`, which is not a content block.
CONTAINER_TYPE: Final = "container"

# Some compatible hosts generate these, but an assistant turn cannot hold them.
_UNREPLAYED_TYPES: Final = (CONTAINER_TYPE, "tool_result", "image", "document")
_RESULT_SUFFIX: Final = "_tool_result"
_PORTABLE_NAMES: Final = {
    "web_search": "webSearch",
    "web_fetch": "webFetch",
    "code_execution": "codeExecution",
    "bash_code_execution": "codeExecution",
    "text_editor_code_execution": "codeExecution",
}
_RESULT_FIELDS: Final = ("tool_use_id", "content", "caller", "is_error")
# What a client may send without an HMAC. A compaction's `tool_changes` could add any tool.
_BLOCK_FIELDS: Final[Mapping[str, tuple[str, ...]]] = {
    **dict.fromkeys(CALL_TYPES, ("id", "name", "input", "caller", "server_name")),
    **{
        name + _RESULT_SUFFIX: _RESULT_FIELDS
        for name in (*_PORTABLE_NAMES, "tool_search", "mcp", "advisor")
    },
    "compaction": ("content", "encrypted_content", "signature"),
}
_DOCUMENT_FIELDS: Final = ("cited_text", "document_index", "document_title")
CITATION_FIELDS: Final[Mapping[str, tuple[str, ...]]] = {
    "char_location": (*_DOCUMENT_FIELDS, "start_char_index", "end_char_index"),
    "page_location": (*_DOCUMENT_FIELDS, "start_page_number", "end_page_number"),
    "content_block_location": (*_DOCUMENT_FIELDS, "start_block_index", "end_block_index"),
    "web_search_result_location": ("cited_text", "url", "title", "encrypted_index"),
}


def create_signer(provider: Provider | None = None) -> BlockSigner:
    return BlockSigner(provider, _restrict_block)


def convert_block(
    block: JsonObject, signer: BlockSigner, call_names: Mapping[str, str]
) -> list[AtomicBlock]:
    """Converts any block but text, thinking and `tool_use`. `call_names` is keyed by call id."""
    block_type = parse_text(block.get("type")) or "unknown"
    source = parse_object(block.get("source"))
    if block_type == "image" and (data := parse_text(source.get("data"))):
        mime_type = parse_text(source.get("media_type")) or UNKNOWN_MEDIA_TYPE
        return [File(mime_type=mime_type, data=data)]
    signature = signer.encode(block)
    if block_type in CALL_TYPES:
        arguments = convert_arguments(block.get("input"))
        return [build_call(block, arguments, signature)]
    call_id = parse_text(block.get("tool_use_id"))
    if not (call_id and block_type.endswith(_RESULT_SUFFIX)):
        return [ProviderData(name=block_type, signature=signature)]
    tool_name, content = block_type.removesuffix(_RESULT_SUFFIX), block.get("content")
    details = parse_object(content)
    result = ProviderToolResult(
        tool_call_id=call_id,
        name=call_names.get(call_id) or _PORTABLE_NAMES.get(tool_name, tool_name),
        result=parse_text(_extract_result_text(content)),
        sources=_list_sources(content) or None,
        is_error=bool(
            block.get("is_error") or details.get("error_code") or details.get("return_code")
        )
        or None,
        signature=signature,
    )
    file_ids = (parse_text(item.get("file_id")) for item in parse_objects(details.get("content")))
    files = [File(mime_type=UNKNOWN_MEDIA_TYPE, file_id=value) for value in file_ids if value]
    return [result, *files]


def restore_block(signer: BlockSigner, block: AtomicBlock) -> JsonObject | None:
    value = None if block.type == "file" else signer.decode(block.signature)
    return None if value is None or value["type"] in _UNREPLAYED_TYPES else value


def build_call(
    block: JsonObject, arguments: JsonObject | None = None, signature: str | None = None
) -> ProviderToolCall:
    name = parse_text(block.get("name")) or "unknown"
    return ProviderToolCall(
        id=parse_text(block.get("id")) or generate_call_id(),
        name=_PORTABLE_NAMES.get(name, name) if block["type"] == "server_tool_use" else name,
        arguments=arguments,
        signature=signature,
    )


def convert_citation(
    citation: JsonObject, content_index: int | None, page_urls: Mapping[str, str]
) -> Citation:
    """`page_urls` has the fetched pages by title, since these are cited as documents."""
    title = parse_text(citation.get("title") or citation.get("document_title"))
    url = parse_text(citation.get("url") or citation.get("source"))
    return Citation(
        url=url or page_urls.get(title or ""),
        title=title,
        document_index=parse_count(citation.get("document_index")),
        cited_text=parse_text(citation.get("cited_text")),
        content_index=content_index,
    )


def _list_sources(content: Any) -> list[Source]:
    return [
        Source(
            url=url,
            title=parse_text(page.get("title") or parse_object(page.get("content")).get("title")),
        )
        for page in parse_objects(content) or [parse_object(content)]
        if (url := parse_text(page.get("url")))
    ]


def _extract_result_text(content: Any) -> Any:
    if not isinstance(content, dict):
        return extract_text(content, "\n")
    if error_code := content.get("error_code"):
        return content.get("error_message") or error_code
    if content.get("type") == "web_fetch_result":
        return parse_object(content.get("content")).get("title")
    if references := parse_objects(content.get("tool_references")):
        return extract_text([reference.get("tool_name") for reference in references], "\n")
    if content.get("file_type") in ("image", "pdf"):
        return None
    return extract_text([content.get("stdout"), content.get("stderr")]) or extract_text(content)


def _restrict_block(block: JsonObject) -> JsonObject | None:
    allowed_block = select_fields(block, _BLOCK_FIELDS)
    if allowed_block is None or not has_account_state(allowed_block):
        return allowed_block
    # A program's result stays valid without its list of output files.
    content = allowed_block.get("content")
    if isinstance(content, dict) and isinstance(content.get("content"), list):
        allowed_block["content"] = content | {"content": []}
    return None if has_account_state(allowed_block) else allowed_block
