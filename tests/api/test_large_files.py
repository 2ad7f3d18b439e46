"""A large output file takes separate code paths, whose results must equal the usual ones."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamweir.providers.decoding.framing import SseFraming
from streamweir.storage.streams.frame_log import iter_frame_entries, split_frames
from streamweir.stream import SSEParser
from tests.support.cited_responses import GEMINI, encode_gemini_ending
from tests.support.grammar import assert_event_grammar
from tests.support.response_builders import encode_gemini_chunk
from tests.support.server import parse_events, parse_frames

# The base64 of 20 MiB.
DATA = "AbC/" * (20 * 2**20 // 3)
CONTENT = [
    {"type": "text", "text": "😀"},
    {"type": "file", "mimeType": "image/png", "data": DATA},
    {"type": "text", "text": "Done."},
]
BODY = encode_gemini_chunk(
    {"text": "😀"}, {"inlineData": {"mimeType": "image/png", "data": DATA}}
) + encode_gemini_ending({"text": "Done."})


@pytest.mark.parametrize("is_resumable", [False, True])
def test_large_image_streams_within_the_default_limits(gateway, upstream, is_resumable):
    response = gateway.post(upstream.add_script(BODY, api=GEMINI).model, resumable=is_resumable)

    frame_ids, events = zip(*parse_frames(response.content), strict=True)
    is_content_equal = assert_event_grammar(events)["message"]["content"] == CONTENT
    assert is_content_equal
    positions = [str(index) for index in range(len(events))]
    positions[-1] += ".end" if is_resumable else ""
    assert [frame_id.partition(":")[2] for frame_id in frame_ids] == positions


def test_large_image_is_returned_by_complete(gateway, upstream):
    response = gateway.post(upstream.add_script(BODY, api=GEMINI).model, "/v1/complete")

    is_content_equal = response.json()["content"] == CONTENT
    assert is_content_equal


def test_large_image_keeps_the_order_of_a_sessions_events(gateway, upstream):
    session = gateway.http.post(
        "/v1/sessions", json={"model": upstream.add_script(BODY, api=GEMINI).model}
    )

    url = f"/v1/sessions/{session.json()['id']}/prompt"
    events = parse_events(gateway.http.post(url, json={"prompt": "Draw."}).content)

    updates = [event.get("assistantMessageEvent", event) for event in events]
    assert [update["type"] for update in updates[-8:]] == [
        "block_start", "block_end", "text_start", "text_delta", "text_end",
        "message_end", "turn_end", "agent_end",
    ]  # fmt: skip
    is_content_equal = [updates[-7]["block"], events[-3]["message"]["content"]] == [
        CONTENT[1],
        CONTENT,
    ]
    assert is_content_equal


def test_large_image_is_one_frame_of_a_chat_stream(gateway, upstream):
    message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Draw."}]}
    model = upstream.add_script(BODY, api=GEMINI).model

    response = gateway.post(model, "/v1/ui/chat", id=model.partition("/")[2], messages=[message])

    *frames, last_frame, _ = response.content.split(b"\n\n")
    chunks = [json.loads(frame.removeprefix(b"data: ")) for frame in frames]
    assert (chunks[-1]["type"], last_frame) == ("finish", b"data: [DONE]")
    urls = [chunk["url"] for chunk in chunks if chunk["type"] == "file"]
    is_url_equal = urls == [f"data:image/png;base64,{DATA}"]
    assert is_url_equal


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/responses", {"input": "Draw."}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Draw."}]}),
        ("/v1beta/models/{model}:generateContent", {"contents": [{"parts": [{"text": "Draw."}]}]}),
    ],
)
def test_large_image_is_in_an_unstreamed_response(gateway, upstream, path, fields):
    model = upstream.add_script(BODY, api=GEMINI).model
    body = fields if "{model}" in path else {"model": model, **fields}

    response = gateway.http.post(path.format(model=model), json=body)

    text_without_data = response.text.replace(DATA, "<data>")
    assert (response.status_code, response.headers["content-type"]) == (200, "application/json")
    assert json.dumps(json.loads(text_without_data)).count('<data>"') == 1


@pytest.mark.parametrize("is_streamed", [False, True])
def test_large_image_is_repeated_for_an_idempotency_key(gateway, upstream, is_streamed):
    script = upstream.add_script(BODY, api=GEMINI)
    body = {"model": script.model, "input": "Draw.", "stream": is_streamed}
    headers = {"idempotency-key": script.name}

    first, second = (gateway.http.post("/v1/responses", json=body, headers=headers) for _ in "12")

    is_repeated = first.content == second.content and DATA in first.text
    assert (is_repeated, len(script.requests)) == (True, 1)
    if is_streamed:
        frame_ids, events = zip(*parse_frames(first.content), strict=True)
        assert [int(frame_id.partition(":")[2]) for frame_id in frame_ids] == [
            *range(1, len(events) + 1)
        ]
        assert events[-1]["type"] == "response.completed"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.text("a\n", max_size=4).map(str.encode), max_size=6))
def test_pieces_give_the_same_log_entries_as_the_joined_body(pieces):
    assert list(iter_frame_entries(pieces)) == split_frames(b"".join(pieces))


LONG_VALUE = "é".encode() * 300_000 + b"\xff"
LINES = [b"", b"", b"event: a", b": data: b", b"data: c", b"data", b"id: 1"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(LINES), max_size=3),
    st.sampled_from([b"data:", b"data: ", b"data:  ", b": data:"]),
    st.lists(st.sampled_from(LINES), max_size=3),
)
def test_very_long_line_gives_the_same_frames_as_the_plain_parser(before, prefix, after):
    body = b"\n".join([*before, prefix + LONG_VALUE, *after]) + b"\n\n"
    framing, parser = SseFraming(2**21), SSEParser()
    chunks = [b"data: 0\n\n", body[:-1], body[-1:]]

    frames = [frame for chunk in chunks for frame in framing.feed(chunk)]

    expected = [event for chunk in chunks for event in parser.feed(chunk)]
    is_equal = [(frame.event, frame.data) for frame in frames] == [
        (event.event, event.data) for event in expected
    ]
    assert is_equal
