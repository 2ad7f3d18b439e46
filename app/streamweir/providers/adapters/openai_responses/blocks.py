"""Converts Responses tool items and annotations to native blocks and citations, and back."""

import mimetypes
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, Final

from streamweir.providers.block_signatures import BlockSigner, has_account_state, select_fields
from streamweir.providers.decoding.coercion import (
    extract_text,
    format_arguments,
    generate_call_id,
    parse_text,
)
from streamweir.providers.decoding.provider_content import (
    UNKNOWN_MEDIA_TYPE,
    build_citation,
    convert_arguments,
    convert_image_url,
)
from streamweir.providers.encoding.media import detect_media_type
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
from streamweir.stream.json_codec import parse_arguments
from streamweir.stream.messages import AtomicBlock
from streamweir.stream.wire import JsonObject

# The result of `restore_item` for an item that is omitted, together with its reasoning.
OMITTED_ITEM: Final[JsonObject] = {}

# By item type.
BILLED_TOOL_NAMES: Final = {
    "web_search_call": "webSearch",
    "code_interpreter_call": "codeExecution",
    "image_generation_call": "imageGeneration",
    "file_search_call": "file_search",
}
_TOOL_NAMES: Final = {**BILLED_TOOL_NAMES, "tool_search_call": "tool_search", "mcp_call": "mcp"}
_ARGUMENT_FIELDS: Final = ("code", "queries", "prompt", "revised_prompt")
_ACTION_FIELDS: Final = ("query", "queries", "url", "pattern")
_IMAGE_FIELDS: Final = ("id", "status", "revised_prompt")
# What a client may send without an HMAC. A code item would select a container for reuse.
_ITEM_FIELDS: Final[Mapping[str, tuple[str, ...]]] = {
    "web_search_call": ("id", "status", "action", "results"),
    "image_generation_call": _IMAGE_FIELDS,
    "tool_search_call": ("id", "status", "call_id", "execution", "arguments"),
    "tool_search_output": ("id", "status", "call_id", "execution", "tools"),
    "compaction": ("id", "encrypted_content"),
}
# The API rejects these without the client's output, which a native request cannot express.
_CLIENT_CALL_TYPES: Final = (
    "custom_tool_call",
    "computer_call",
    "local_shell_call",
    "apply_patch_call",
)


def create_signer(provider: Provider | None = None) -> BlockSigner:
    return BlockSigner(provider, _restrict_item)


def start_item(item: JsonObject) -> AtomicBlock | None:
    """The block of an item that has begun, or None for a result, which arrives whole."""
    if name := _get_tool_name(item):
        return ProviderToolCall(id=_get_item_id(item), name=name, arguments=None)
    item_type = parse_text(item.get("type")) or "unknown"
    # If the response is truncated, the block ends with a signature that is not replayed.
    return (
        None if item_type == "tool_search_output" else ProviderData(name=item_type, signature="{}")
    )


def convert_item(
    item: JsonObject, signer: BlockSigner, call_id: str | None = None
) -> list[AtomicBlock]:
    """Converts any finished item but a message, reasoning or a function call.

    `call_id` replaces the item's id. For a `tool_search_output`, it is the id of the search.
    """
    item_type = parse_text(item.get("type")) or "unknown"
    if item_type == "tool_search_output" and call_id and item.get("execution") != "client":
        names = [tool.get("name") for tool in parse_objects(item.get("tools"))]
        result = ProviderToolResult(
            tool_call_id=call_id,
            name="tool_search",
            result=parse_text(extract_text(names, "\n")),
            signature=signer.encode(item),
        )
        return [result]
    name = _get_tool_name(item)
    if name is None:
        return [ProviderData(name=item_type, signature=signer.encode(item))]
    files, remainder = _extract_files(item, signer)
    call = ProviderToolCall(
        id=call_id or _get_item_id(item),
        name=name,
        arguments=_extract_arguments(item),
        signature=signer.encode(remainder) if remainder else None,
    )
    if item_type == "tool_search_call":
        return [call]
    result = ProviderToolResult(
        tool_call_id=call.id,
        name=name,
        result=parse_text(_extract_result_text(item)),
        sources=_list_sources(item) or None,
        is_error=bool(item.get("status") == "failed" or item.get("error")) or None,
    )
    return [call, result, *files]


def restore_item(signer: BlockSigner, block: AtomicBlock) -> JsonObject | None:
    if not block.signature:
        return None
    item = signer.decode(block.signature)
    if block.type == "file":
        is_image = item and item["type"] == "image_generation_call" and block.data
        return item | {"result": block.data} if item and is_image else None
    if (
        item is None
        or item["type"] in (*_CLIENT_CALL_TYPES, "image_generation_call")
        or item.get("execution") == "client"
    ):
        return OMITTED_ITEM
    return item


def convert_annotation(annotation: JsonObject, content_index: int | None) -> Citation | None:
    title = annotation.get("title") or annotation.get("filename")
    citation = build_citation(annotation.get("url"), title)
    start = parse_count(annotation.get("start_index", annotation.get("index"))) or 0
    end = parse_count(annotation.get("end_index", annotation.get("index")))
    # Some hosts list their sources with no range, or with a range from 0 to 0.
    if not (citation and end):
        return citation
    return citation.model_copy(update={"content_index": content_index, "start": start, "end": end})


def convert_file_annotation(annotation: JsonObject) -> File | None:
    """The file that an annotation links to, if the model's code wrote it."""
    file_id, name = parse_text(annotation.get("file_id")), parse_text(annotation.get("filename"))
    if not file_id or annotation.get("type") not in ("container_file_citation", "file_path"):
        return None
    extension = PurePosixPath(name or "").suffix.lower()
    mime_type = mimetypes.types_map.get(extension, UNKNOWN_MEDIA_TYPE)
    return File(mime_type=mime_type, file_id=file_id, name=name)


def _get_tool_name(item: JsonObject) -> str | None:
    item_type = parse_text(item.get("type")) or ""
    if item.get("execution") == "client":
        return None
    tool_name = parse_text(item.get("name")) if item_type == "mcp_call" else None
    return tool_name or _TOOL_NAMES.get(item_type)


def _get_item_id(item: JsonObject) -> str:
    return parse_text(item.get("id")) or generate_call_id()


def _extract_arguments(item: JsonObject) -> JsonObject | None:
    if item.get("status") in ("in_progress", "incomplete"):
        return None
    if "arguments" in item:
        return parse_arguments(parse_text(format_arguments(item["arguments"])) or "")
    action = parse_object(item.get("action"))
    source, names = (action, _ACTION_FIELDS) if action else (item, _ARGUMENT_FIELDS)
    arguments = {name: source[name] for name in names if source.get(name)}
    if "queries" in arguments and action and "query" not in arguments:
        arguments["query"] = extract_text(arguments["queries"], "; ")
    return convert_arguments(arguments)


def _extract_files(item: JsonObject, signer: BlockSigner) -> tuple[list[File], JsonObject | None]:
    """Returns the item's files and the rest of it, so that no signature repeats a file's data."""
    if item["type"] == "image_generation_call" and (data := parse_text(item.get("result"))):
        fields = {name: item[name] for name in ("type", *_IMAGE_FIELDS) if item.get(name)}
        # The finished item may still have the status `generating`.
        signature = signer.encode(fields | {"status": "completed"})
        image_format = parse_text(item.get("output_format")) or "png"
        mime_type = detect_media_type(data) or f"image/{image_format.replace('svg', 'svg+xml')}"
        return [File(mime_type=mime_type, data=data, signature=signature)], None
    files, outputs = [], []
    for output in parse_objects(item.get("outputs")):
        if url := parse_text(output.get("url")):
            files.append(convert_image_url(url))
        if not (url and files[-1].data):
            outputs.append(output)
    return files, item | {"outputs": outputs} if files else item


def _extract_result_text(item: JsonObject) -> Any:
    if error := item.get("error"):
        return parse_object(error).get("message") or extract_text(error)
    logs = [output.get("logs") for output in parse_objects(item.get("outputs"))]
    file_names = [result.get("filename") for result in parse_objects(item.get("results"))]
    return extract_text([item.get("output"), *logs, *file_names], "\n")


def _list_sources(item: JsonObject) -> list[Source]:
    action = parse_object(item.get("action"))
    pages = [action, *parse_objects(action.get("sources")), *parse_objects(item.get("results"))]
    titles = {parse_text(page.get("url")): parse_text(page.get("title")) for page in pages}
    return [Source(url=url, title=title) for url, title in titles.items() if url]


def _restrict_item(item: JsonObject) -> JsonObject | None:
    allowed_item = select_fields(item, _ITEM_FIELDS)
    if allowed_item is None or has_account_state(allowed_item):
        return None
    # With only an id, the provider would look the item up in the account's stored responses.
    has_content = item["type"] == "image_generation_call" or any(
        map(allowed_item.get, ("action", "arguments", "tools", "encrypted_content"))
    )
    return allowed_item if has_content and _has_only_functions(allowed_item) else None


def _has_only_functions(item: JsonObject) -> bool:
    """A tool search's output declares tools, which must not include one that the provider runs."""
    tools = item.get("tools", [])
    return isinstance(tools, list) and all(
        parse_object(tool).get("type") in ("function", "custom", "namespace")
        and _has_only_functions(tool)
        for tool in tools
    )
