"""Resumable logs keep provider blocks, citations and files larger than a Valkey item."""

import base64
import random
import threading

import pytest

from tests.support.grammar import assert_event_grammar
from tests.support.response_builders import encode_frame, encode_gemini_chunk
from tests.support.resumable_streams import (
    create_stream,
    extract_events,
    fetch_stream_status,
    read_frames,
)
from tests.support.server import find_free_port
from tests.support.ui_chat import CHAT_PATH, build_chat_body, build_stream_path, parse_chunks
from tests.support.upstream import Reply

IMAGE_DATA = base64.b64encode(random.Random(0).randbytes(1_500_000)).decode()
GROUNDING = {
    "groundingChunks": [{"web": {"uri": "https://example.com/", "title": "Example"}}],
    "groundingSupports": [
        {"segment": {"endIndex": 6, "text": "Drawn."}, "groundingChunkIndices": [0]}
    ],
}
FRAMES = (
    encode_gemini_chunk({"executableCode": {"language": "PYTHON", "code": "draw()"}}),
    encode_gemini_chunk({"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "1\n"}}),
    encode_gemini_chunk({"inlineData": {"mimeType": "image/png", "data": IMAGE_DATA}}),
    encode_gemini_chunk({"text": "Drawn."}),
    encode_frame({"candidates": [{"finishReason": "STOP", "groundingMetadata": GROUNDING}]}),
)


@pytest.fixture
def script(upstream):
    return upstream.add_script(Reply(*FRAMES), api="google-generative-ai")


def _assert_stream_is_whole(server, stream):
    frames = read_frames(server, stream["url"])
    message = assert_event_grammar(extract_events(frames))["message"]
    blocks = {block["type"]: block for block in message["content"]}
    assert blocks.keys() >= {"providerToolCall", "providerToolResult", "file", "text"}
    assert blocks["file"]["data"] == IMAGE_DATA
    assert [citation["url"] for citation in message["citations"]] == ["https://example.com/"]
    assert fetch_stream_status(server, stream)["message"] == message
    assert read_frames(server, stream["url"], frames[4][0]) == frames[5:]
    return frames


def test_every_store_returns_the_same_events(replica_pair, script):
    stream = create_stream(replica_pair.owner, script)

    frames = _assert_stream_is_whole(replica_pair.other, stream)

    assert read_frames(replica_pair.owner, stream["url"]) == frames


def test_a_chat_replays_a_large_file(replica_pair, script):
    resume_event = threading.Event()
    script.replies[:] = [Reply(resume_event, *FRAMES)]
    body = build_chat_body(script.model)
    with replica_pair.owner.http.stream("POST", CHAT_PATH, json=body):
        pass

    with replica_pair.other.http.stream("GET", build_stream_path(body)) as response:
        resume_event.set()
        response.read()

    [url] = [chunk["url"] for chunk in parse_chunks(response) if chunk["type"] == "file"]
    assert url == f"data:image/png;base64,{IMAGE_DATA}"
    assert replica_pair.owner.http.get(build_stream_path(body)).status_code == 204


def test_the_events_and_a_compatible_response_survive_a_restart(start_gateway, script):
    server = start_gateway(port=find_free_port())
    stream = create_stream(server, script)
    frames = _assert_stream_is_whole(server, stream)
    request = {
        "url": "/v1/responses",
        "json": {"model": script.model, "input": "Draw.", "stream": True},
        "headers": {"idempotency-key": "k"},
    }
    body = server.http.post(**request).content
    server.stop()

    server = start_gateway(home=server.home, port=server.port)

    assert _assert_stream_is_whole(server, stream) == frames
    assert (server.http.post(**request).content, len(script.requests)) == (body, 2)
