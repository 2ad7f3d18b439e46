"""For each provider API, a streamed response with a web search and a citation."""

from tests.support.provider_tool_streams import build_anthropic_body
from tests.support.response_builders import (
    encode_chat_chunk,
    encode_frame,
    encode_gemini_chunk,
    encode_named_frame,
)

QUERY = "Tokyo weather"
URL = "https://example.com/tokyo"
TITLE = "Forecast"
PREFIX, CITED_TEXT, SUFFIX = "🌦 Today ", "東京 is sunny", "."
TEXT = PREFIX + CITED_TEXT + SUFFIX
START, END = len(PREFIX), len(PREFIX + CITED_TEXT)
SEARCH_ITEM = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search", "query": QUERY, "sources": [{"type": "url", "url": URL}]},
}
ANTHROPIC_CITATION = {
    "type": "web_search_result_location",
    "url": URL,
    "title": TITLE,
    "cited_text": "Sunny all day.",
    "encrypted_index": "aW5kZXg=",
}
_PAGE = {"type": "web_search_result", "url": URL, "title": TITLE, "encrypted_content": "cGFnZQ=="}
ANTHROPIC_BLOCKS = [
    {
        "type": "server_tool_use",
        "id": "srvtoolu_1",
        "name": "web_search",
        "input": {"query": QUERY},
    },
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [_PAGE]},
    {"type": "text", "text": PREFIX},
    {"type": "text", "text": CITED_TEXT, "citations": [ANTHROPIC_CITATION]},
    {"type": "text", "text": SUFFIX},
]
_URL_CITATION = {"url": URL, "title": TITLE, "start_index": START, "end_index": END}


def _build_responses_stream():
    annotations = [{"type": "url_citation", **_URL_CITATION}]
    part = {"type": "output_text", "text": TEXT, "annotations": annotations}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
    frames = [
        encode_named_frame("response.output_item.done", output_index=index, item=item)
        for index, item in enumerate((SEARCH_ITEM, message))
    ]
    response = {"status": "completed", "usage": {"input_tokens": 10, "output_tokens": 5}}
    return b"".join([*frames, encode_named_frame("response.completed", response=response)])


def _build_gemini_stream():
    """The signature ends the text block before the grounding arrives."""
    segment = {
        "startIndex": len(PREFIX.encode()),
        "endIndex": len((PREFIX + CITED_TEXT).encode()),
        "text": CITED_TEXT,
    }
    metadata = {
        "webSearchQueries": [QUERY],
        "groundingChunks": [{"web": {"uri": URL, "title": TITLE}}],
        "groundingSupports": [{"segment": segment, "groundingChunkIndices": [0]}],
    }
    final_candidate = {"groundingMetadata": metadata, "finishReason": "STOP"}
    return encode_gemini_chunk({"text": TEXT, "thoughtSignature": "c2ln"}) + encode_frame(
        {"candidates": [final_candidate]}
    )


def _build_chat_stream():
    annotation = {"type": "url_citation", "url_citation": _URL_CITATION}
    return (
        encode_chat_chunk({"content": TEXT})
        + encode_chat_chunk({"annotations": [annotation]}, finish="stop")
        + b"data: [DONE]\n\n"
    )


SEARCH_STREAMS = {
    "anthropic-messages": build_anthropic_body(ANTHROPIC_BLOCKS),
    "openai-responses": _build_responses_stream(),
    "google-generative-ai": _build_gemini_stream(),
    "openai-chat": _build_chat_stream(),
}
IMAGE_DATA = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5E"
    "rkJggg=="
)
IMAGE_PART = {
    "inlineData": {"mimeType": "image/png", "data": IMAGE_DATA},
    "thoughtSignature": "aW1hZ2U=",
}
IMAGE_STREAM = encode_gemini_chunk({"text": "Here."}) + encode_gemini_chunk(
    IMAGE_PART, finish="STOP"
)
