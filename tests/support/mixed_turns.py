"""First responses of a tool loop that have every kind of block, in the form that is replayed."""

from tests.support.provider_tool_streams import build_anthropic_body
from tests.support.response_builders import (
    TextSpec,
    build_stream_body,
    encode_gemini_chunk,
)
from tests.support.tool_loop import FINAL_TEXT

SOURCE_URL, SOURCE_TITLE = "https://example.com/oslo", "Oslo"
# Its characters take one, two and four bytes.
LEADING_TEXT, CITED_TEXT = "Søk 🔎: ", "It is mild."
IMAGE_DATA = "iVBORw0KGgr7/+8="
_SOURCE = {"url": SOURCE_URL, "title": SOURCE_TITLE}
ANTHROPIC_BLOCKS = [
    {"type": "thinking", "thinking": "I will search.", "signature": "c2lnbmVk"},
    {"type": "redacted_thinking", "data": "aGlkZGVu"},
    {
        "type": "server_tool_use",
        "id": "srvtoolu_1",
        "name": "web_search",
        "input": {"query": "Oslo"},
    },
    {
        "type": "web_search_tool_result",
        "tool_use_id": "srvtoolu_1",
        "content": [{"type": "web_search_result", **_SOURCE, "encrypted_content": "cGFnZQ=="}],
    },
    {"type": "text", "text": LEADING_TEXT},
    {
        "type": "text",
        "text": CITED_TEXT,
        "citations": [
            {
                "type": "web_search_result_location",
                **_SOURCE,
                "cited_text": "Mild",
                "encrypted_index": "aW5kZXg=",
            }
        ],
    },
    {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}},
]
GEMINI_PARTS = [
    {"executableCode": {"language": "PYTHON", "code": "plot()"}, "thoughtSignature": "Y29kZQ=="},
    {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "done"}},
    {"inlineData": {"mimeType": "image/png", "data": IMAGE_DATA}, "thoughtSignature": "ZmlsZQ=="},
    {"text": "A plot.", "thoughtSignature": "dGV4dA=="},
    {
        "functionCall": {"id": "call_1", "name": "weather", "args": {"city": "Oslo"}},
        "thoughtSignature": "Y2FsbA==",
    },
]


def add_anthropic_turn_script(upstream):
    body = build_anthropic_body(ANTHROPIC_BLOCKS, "tool_use", {"output_tokens": 20})
    return _add_script(upstream, "anthropic-messages", [body])


def add_gemini_turn_script(upstream):
    frames = [*map(encode_gemini_chunk, GEMINI_PARTS), encode_gemini_chunk(finish="STOP")]
    return _add_script(upstream, "google-generative-ai", frames)


def get_replayed_blocks(script):
    """The assistant turn of the second request, without cache markers."""
    body = script.requests[1].body
    turn = (body.get("messages") or body["contents"])[1]
    blocks = turn.get("content") or turn["parts"]
    return [{key: block[key] for key in block if key != "cache_control"} for block in blocks]


def _add_script(upstream, api, frames):
    final_body = build_stream_body(api, TextSpec(FINAL_TEXT))
    return upstream.add_script(b"".join(frames), final_body, api=api)
