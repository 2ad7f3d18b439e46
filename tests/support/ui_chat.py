"""Requests and chunks of the AI SDK's UI message stream."""

import json
import uuid

CHAT_PATH = "/v1/ui/chat"


def build_ui_message(role, *parts, message_id="m"):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"id": message_id, "role": role, "parts": parts}


def build_chat_body(model, *messages, **fields):
    messages = messages or [build_ui_message("user", "Hello.")]
    body = {"id": uuid.uuid4().hex, "model": model, "messages": messages, "coalesceMs": 0}
    return body | {"trigger": "submit-message"} | fields


def build_stream_path(body):
    return f"{CHAT_PATH}/{body['id']}/stream"


def parse_chunks(response):
    """Asserts that the stream is complete."""
    assert response.status_code == 200, response.text
    *lines, last_line = [line for line in response.text.split("\n") if line.startswith("data: ")]
    assert last_line == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def get_chunk_text(chunks):
    return "".join(chunk["delta"] for chunk in chunks if chunk["type"] == "text-delta")


def start_and_disconnect(server, body, **options):
    """Disconnects after the first text delta, and returns the stream id."""
    with server.http.stream("POST", CHAT_PATH, json=body, **options) as response:
        assert any("text-delta" in line for line in response.iter_lines())
    return response.headers["x-stream-id"]
