"""Valid requests and provider responses, taken from the tests. A response is a list of frames."""

import json
from itertools import groupby
from pathlib import Path

from fuzz.gateway import MODEL
from streamweir.providers.adapters.bedrock_converse.framing import EventStreamFraming
from streamweir.stream import SSEParser
from tests.api.compat.test_malformed_bodies import AG_UI_BODY, GEMINI_BODY, PI_BODY
from tests.api.compat.test_requests import COMPAT_REQUESTS, NATIVE_REQUEST
from tests.api.compat.test_ui_chat_requests import INCOMPLETE_CALL_PART
from tests.providers.decoding import (
    test_anthropic_and_responses_content,
    test_converse_events,
    test_gemini_and_chat_content,
    test_interactions_events,
)
from tests.providers.decoding.helpers import iterate_members
from tests.providers.encoding.test_parameters import CASES
from tests.providers.encoding.test_request_bodies import build_conversation
from tests.providers.json_schema.test_conversion import EXAMPLES
from tests.support.converse_interactions_frames import encode_binary_frame
from tests.support.mixed_turns import IMAGE_DATA
from tests.support.provider_streams import STREAMS
from tests.support.request_factory import ONE_MODEL_PER_API, WEATHER_TOOL
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_stream_body,
)
from tests.support.sdk_clients import CLIENTS
from tests.support.search_streams import IMAGE_STREAM, SEARCH_STREAMS
from tests.support.ui_chat import build_ui_message

TESTS_DIRECTORY = Path(__file__).parent.parent / "tests"
CONVERSE = "bedrock-converse"
_MAX_RESPONSE_BYTES = 12_000
_MAX_STRING_CHARS = 100
MIXED_BLOCKS = (
    ThinkingSpec("Hm", ".", signature="c2ln"),
    TextSpec("안녕, the quick ", "brown fox 😀"),
    ToolCallSpec("weather", '{"a"', ":1}"),
)
USER_MESSAGE = {"role": "user", "content": "Hello."}
# The smallest request in each protocol.
MINIMAL_BODIES = {
    "native": {"model": MODEL, "messages": [USER_MESSAGE], "coalesceMs": 0},
    "chat": {"model": MODEL, "stream": True, "messages": [USER_MESSAGE]},
    "responses": {"model": MODEL, "stream": True, "input": [USER_MESSAGE]},
    "messages": {"model": MODEL, "stream": True, "max_tokens": 999, "messages": [USER_MESSAGE]},
    "gemini": {"contents": [{"role": "user", "parts": [{"text": "Hello."}]}]},
    "ui": {"model": MODEL, "messages": [build_ui_message("user", "Hello.")], "coalesceMs": 0},
    "ag-ui": {
        "threadId": "t",
        "runId": "r",
        "messages": [USER_MESSAGE | {"id": "1"}],
        "forwardedProps": {"model": MODEL},
    },
    "pi": {
        "model": {"provider": "streamweir", "id": MODEL},
        "context": {"messages": [USER_MESSAGE]},
    },
}
_UI_FILE = {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{IMAGE_DATA}"}
_UI_MESSAGES = [
    build_ui_message("system", "Be brief."),
    build_ui_message("user", "Hello.", _UI_FILE),
    build_ui_message(
        "assistant",
        {"type": "step-start"},
        {"type": "reasoning", "text": "Hm."},
        "Checking.",
        INCOMPLETE_CALL_PART,
        {"type": "tool-weather", "toolCallId": "c", "state": "output-available", "output": {}},
    ),
]


def list_request_bodies(protocol):
    match protocol:
        case "native":
            bodies = [NATIVE_REQUEST, *map(build_conversation, ONE_MODEL_PER_API)]
            bodies += [fields for _, fields, *_ in CASES]
            for schema, *_ in EXAMPLES:
                bodies.append(
                    {"outputSchema": schema, "tools": [{"name": "t", "parameters": schema}]}
                )
        case "gemini":
            return [MINIMAL_BODIES[protocol], GEMINI_BODY]
        case "ui":
            bodies = [{"messages": _UI_MESSAGES, "tools": [WEATHER_TOOL]}]
        case "ag-ui":
            bodies = [AG_UI_BODY | {"forwardedProps": {"model": MODEL, "maxTokens": 99}}]
        case "pi":
            return [
                MINIMAL_BODIES[protocol],
                PI_BODY | {"model": MINIMAL_BODIES[protocol]["model"]},
            ]
        case _:
            bodies = [COMPAT_REQUESTS[protocol] | {"tools": CLIENTS[protocol].tools}]
    return [MINIMAL_BODIES[protocol] | body | {"model": MODEL} for body in [{}, *bodies]]


def iterate_responses(api):
    """The first has thinking, text and a call. Those that follow it have provider tools."""
    tool_bodies = {
        CONVERSE: b"".join(test_converse_events.SEARCH_FRAMES),
        "google-interactions": b"".join(test_interactions_events.SEARCH_FRAMES),
        **test_anthropic_and_responses_content.BODIES,
        **test_gemini_and_chat_content.BODIES,
    }
    bodies = [build_stream_body(api, *MIXED_BLOCKS), tool_bodies[api], SEARCH_STREAMS.get(api)]
    bodies.append(IMAGE_STREAM if api == "google-generative-ai" else None)
    paths = (path.with_suffix(".sse") for path in STREAMS.values() if path.parent.name == api)
    bodies += [path.read_bytes() for path in paths if path.exists()]
    responses = (_decode_frames(api, body) for body in bodies if body)
    return (frames for frames in responses if len(json.dumps(frames)) < _MAX_RESPONSE_BYTES)


def _decode_frames(api, body):
    framing = EventStreamFraming(2**20) if api == CONVERSE else SSEParser()
    frames = [
        {"event": frame.event, "data": _parse_data(frame.data)} for frame in framing.feed(body)
    ]
    if len(body) < _MAX_RESPONSE_BYTES:
        return frames
    # A long recording keeps the first frame of each run of deltas, and the start of each string.
    frames = [next(run) for _, run in groupby(frames, _get_frame_shape)]
    for parent, key in iterate_members(frames):
        if isinstance(parent[key], str):
            parent[key] = parent[key][:_MAX_STRING_CHARS]
    return frames


def _get_frame_shape(frame):
    return [parent[key] if key == "type" else key for parent, key in iterate_members(frame)]


def _parse_data(data):
    try:
        return json.loads(data)
    except ValueError:
        return data


def encode_frames(api, frames):
    """Yields a chunk for each frame. Converse's get valid checksums, to reach the decoder."""
    for frame in frames if isinstance(frames, list) else ():
        if isinstance(frame, dict):
            name, data = str(frame.get("event"))[:100].encode(errors="replace"), frame.get("data")
            data = (data if isinstance(data, str) else json.dumps(data)).encode(errors="replace")
            if api == CONVERSE:
                yield encode_binary_frame({":event-type": name.decode()}, data)
            else:
                yield b"event: %b\ndata: %b\n\n" % (name, data)
