"""The demo models that succeed: echo, tool call, web search and image."""

import math
import struct
import zlib
from base64 import b64encode
from collections.abc import Iterator
from functools import cache
from typing import Final, NamedTuple

from streamweir.providers.transport.demo.events import (
    build_atomic_block,
    build_block,
    build_call_block,
    build_start_event,
    build_stop_events,
    build_text_block,
    build_text_response,
    split_words,
)
from streamweir.providers.transport.demo.prompt import (
    DemoRequestBody,
    build_sample_arguments,
    ends_with_tool_result,
    find_client_tool,
    get_last_user_text,
    select_echo_text,
)
from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject


class _Page(NamedTuple):
    url: str
    title: str
    excerpt: str


# These domains are reserved for examples.
_PAGES: Final = (
    _Page("https://example.com/weirs", "What a weir does", "A weir raises the level upstream."),
    _Page("https://example.org/flow", "Measuring flow", "Depth over the crest gives the flow."),
    _Page("https://example.net/fish", "Fish ladders", "A ladder lets fish pass a weir."),
)
# Each part is a text block, with the page that it cites.
_SEARCH_RESPONSE: Final = (
    ("This demo finds the same pages for every query. They say that ", None),
    ("a weir is a **low barrier** that raises a river's level", _PAGES[0]),
    (", and that ", None),
    ("the depth of the water over its crest gives the rate of flow.", _PAGES[1]),
)
_MAX_QUERY_CHARACTERS: Final = 200
_IMAGE_WIDTH, _IMAGE_HEIGHT, _IMAGE_BAND_HEIGHT = 256, 160, 20


def run_echo_script(body: DemoRequestBody) -> Iterator[JsonObject]:
    return build_text_response(body, select_echo_text(get_last_user_text(body)))


def run_tools_script(body: DemoRequestBody) -> Iterator[JsonObject]:
    user_text, tool = get_last_user_text(body), find_client_tool(body)
    if ends_with_tool_result(body):
        yield from build_text_response(body, f"The tool answered: {user_text}")
    elif tool is None:
        yield from build_text_response(
            body, "I call the first tool that I am offered, and there is none."
        )
    else:
        arguments = build_sample_arguments(tool["input_schema"], select_echo_text(user_text))
        words = split_words(f"This looks like a job for {tool['name']}, so I will call it.")
        yield build_start_event(body)
        yield from build_block(0, {"type": "thinking"}, "thinking_delta", "thinking", words)
        yield from build_call_block(1, {"type": "tool_use", "name": tool["name"]}, arguments)
        yield from build_stop_events("tool_use", len(words) + len(split_words(dumps(arguments))))


def run_search_script(body: DemoRequestBody) -> Iterator[JsonObject]:
    call_id = f"srvtoolu_demo_{len(body['messages'])}"
    call = {"type": "server_tool_use", "id": call_id, "name": "web_search"}
    results = [
        {"type": "web_search_result", "url": url, "title": title, "encrypted_content": "demo"}
        for url, title, _ in _PAGES
    ]
    yield build_start_event(body)
    yield from build_call_block(
        0, call, {"query": get_last_user_text(body)[:_MAX_QUERY_CHARACTERS]}
    )
    yield from build_atomic_block(
        1, {"type": "web_search_tool_result", "tool_use_id": call_id, "content": results}
    )
    for index, (text, page) in enumerate(_SEARCH_RESPONSE, 2):
        *events, stop_event = build_text_block(split_words(text), index)
        yield from events
        if page:
            yield {"type": "content_block_delta", "index": index, "delta": _build_citation(page)}
        yield stop_event
    word_count = sum(len(split_words(text)) for text, _ in _SEARCH_RESPONSE)
    yield from build_stop_events("end_turn", word_count, server_tool_use={"web_search_requests": 1})


def run_image_script(body: DemoRequestBody) -> Iterator[JsonObject]:
    words = split_words("This demo draws the same waves for every prompt.")
    source = {"type": "base64", "media_type": "image/png", "data": _encode_image()}
    yield build_start_event(body)
    yield from build_text_block(words)
    yield from build_atomic_block(1, {"type": "image", "source": source})
    yield from build_stop_events("end_turn", len(words))


def _build_citation(page: _Page) -> JsonObject:
    citation = {
        "type": "web_search_result_location",
        "url": page.url,
        "title": page.title,
        "cited_text": page.excerpt,
        "encrypted_index": "demo",
    }
    return {"type": "citations_delta", "citation": citation}


@cache
def _encode_image() -> str:
    """Returns a base64 PNG of sine waves, with one palette entry for each band."""
    offsets = [round(8 + 8 * math.sin(x / 18)) for x in range(_IMAGE_WIDTH)]
    # Each row starts with its filter type, 0.
    pixels = b"".join(
        bytes([0, *((y + offset) // _IMAGE_BAND_HEIGHT for offset in offsets)])
        for y in range(_IMAGE_HEIGHT)
    )
    palette = b"".join(
        bytes([216 - 24 * band, 240 - 17 * band, 240 - 14 * band]) for band in range(9)
    )
    header = struct.pack(">IIBBBBB", _IMAGE_WIDTH, _IMAGE_HEIGHT, 8, 3, 0, 0, 0)
    chunks = (b"IHDR" + header, b"PLTE" + palette, b"IDAT" + zlib.compress(pixels), b"IEND")
    data = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    return b64encode(b"\x89PNG\r\n\x1a\n" + data).decode()
