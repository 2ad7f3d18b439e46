"""The atomic blocks of Chat Completions hosts: images, unknown parts and Groq's executed tools."""

from collections.abc import Iterator
from typing import Any, Final

import msgspec

from streamweir.providers.decoding.coercion import (
    LenientJson,
    encode_signature,
    format_arguments,
    generate_call_id,
    parse_text,
)
from streamweir.providers.decoding.provider_content import (
    convert_image_url,
)
from streamweir.providers.token_counts import parse_count, parse_object, parse_objects
from streamweir.stream.json_codec import parse_arguments
from streamweir.stream.messages import (
    AtomicBlock,
    File,
    ProviderData,
    ProviderToolCall,
    ProviderToolResult,
    Source,
)
from streamweir.stream.wire import JsonObject

_TOOL_NAMES: Final = {
    "search": "webSearch",
    "browser_search": "webSearch",
    "browser.search": "webSearch",
    "visit": "webFetch",
    "browser.open": "webFetch",
    "python": "codeExecution",
}
_BASE64_SEPARATOR: Final = b";base64,"
# The JSON before and after the base64 of a single image is shorter than this.
_MAX_WRAPPER_BYTES: Final = 512


def convert_images(images: msgspec.Raw) -> list[File | ProviderData]:
    """Copies a single image once. Parsing and then removing its URL prefix takes twice as long."""
    view = memoryview(images)
    if len(view) > 2 * _MAX_WRAPPER_BYTES:
        head, tail = bytes(view[:_MAX_WRAPPER_BYTES]), bytes(view[-_MAX_WRAPPER_BYTES:])
        prefix, separator, _ = head.partition(_BASE64_SEPARATOR)
        suffix = b"".join(tail.partition(b'"')[1:])
        if separator and suffix:
            data = str(view[len(prefix + separator) : -len(suffix)], "utf-8", "replace")
            if '"' not in data and "\\" not in data:
                match _parse_images(prefix + separator + suffix):
                    case [File(data="") as file]:
                        return [file.model_copy(update={"data": data})]
    return _parse_images(view)


def _parse_images(encoded: bytes | memoryview) -> list[File | ProviderData]:
    return list(map(convert_part, parse_objects(LenientJson(str(encoded, errors="replace")).value)))


def convert_part(part: JsonObject) -> File | ProviderData:
    """Converts an entry of `images`, or a content part that is neither text nor thinking."""
    image = part.get("image_url")
    if url := parse_text(image.get("url") if isinstance(image, dict) else image):
        return convert_image_url(url)
    name = parse_text(part.get("type")) or "part"
    return ProviderData(name=name, signature=encode_signature(part))


class ExecutedToolTracker:
    """Groq sends a tool when it starts, and again with its output. A retry reuses its index."""

    def __init__(self) -> None:
        # By index: the latest call, and the text of its arguments.
        self._calls: dict[int, tuple[ProviderToolCall, str]] = {}
        self._completed_call_ids: set[str] = set()

    def iter_new_blocks(self, tools: Any) -> Iterator[AtomicBlock]:
        for position, tool in enumerate(parse_objects(tools)):
            index = parse_count(tool.get("index", position)) or 0
            arguments = parse_text(format_arguments(tool.get("arguments"))) or ""
            call, previous_arguments = self._calls.get(index, (None, None))
            if call is None or arguments != previous_arguments:
                if call and call.id not in self._completed_call_ids:
                    yield ProviderToolResult(tool_call_id=call.id, name=call.name, is_error=True)
                call = _build_call(tool, arguments)
                self._calls[index] = call, arguments
                yield call
            sources = _list_sources(tool)
            if (
                sources or tool.get("output") is not None
            ) and call.id not in self._completed_call_ids:
                self._completed_call_ids.add(call.id)
                yield ProviderToolResult(
                    tool_call_id=call.id,
                    name=call.name,
                    result=parse_text(tool.get("output")),
                    sources=sources or None,
                )
                for result in parse_objects(tool.get("code_results")):
                    if chart := parse_text(result.get("png")):
                        yield File(mime_type="image/png", data=chart)


def _build_call(tool: JsonObject, arguments: str) -> ProviderToolCall:
    name = parse_text(tool.get("name") or tool.get("type")) or "tool"
    parsed_arguments = parse_arguments(arguments)
    return ProviderToolCall(
        id=generate_call_id(),
        name=_TOOL_NAMES.get(name) or _TOOL_NAMES.get(str(tool.get("type")), name),
        # Groq does not escape the code in its arguments, so they may not be JSON.
        arguments={"input": arguments} if parsed_arguments is None else parsed_arguments,
    )


def _list_sources(tool: JsonObject) -> list[Source]:
    results = parse_objects(parse_object(tool.get("search_results")).get("results"))
    return [
        Source(url=url, title=parse_text(result.get("title")))
        for result in results + parse_objects(tool.get("browser_results"))
        if (url := parse_text(result.get("url")))
    ]
