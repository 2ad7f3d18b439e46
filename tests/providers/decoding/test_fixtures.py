import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.providers.decoding.helpers import (
    iterate_members,
    split_chunks,
)
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
    load_fixture_cases,
)
from tests.support.upstream import APIS

CASES = load_fixture_cases()
ALL_BLOCK_KINDS = (
    ThinkingSpec("Let me ", "see. 🤔", signature="c2ln"),
    TextSpec("안녕", "하세요"),
    ToolCallSpec("go", '{"a"', ":1}"),
)
BODIES = {name: case[:2] for name, case in CASES.items() if "http" not in case[2]} | {
    f"{api}/rich": (api, build_stream_body(api, *ALL_BLOCK_KINDS)) for api in APIS
}


@pytest.mark.parametrize("size", [1, 7, 1 << 20])
@pytest.mark.parametrize("name", CASES)
def test_each_fixture_decodes_to_its_expected_result(replay, name, size):
    api, body, case = CASES[name]
    expected, http = case["expect"], case.get("http", {})
    chunks = split_chunks(body, size)

    events = replay(api, *chunks, status=http.get("status", 200), headers=http.get("headers"))

    terminal = assert_event_grammar(events)
    message, error = terminal["message"], terminal.get("error", {})
    assert (terminal["reason"], error.get("code")) == (
        expected["finish"],
        expected.get("errorCode"),
    )
    assert error.get("retryAfterMs") == expected.get("retryAfterMs")
    assert get_message_text(message) == expected["text"]
    assert (
        "".join(block.get("thinking", "") for block in message["content"]) == expected["thinking"]
    )
    calls = [
        {key: block[key] for key in ("name", "arguments", "rawArguments") if key in block}
        for block in message["content"]
        if block["type"] == "toolCall"
    ]
    assert calls == expected["toolCalls"]
    signatures = "".join(block.get("signature", "") for block in message["content"])
    assert all(signature in signatures for signature in expected.get("signatures", ()))
    if "usage" in expected and not error:
        assert expected["usage"].items() <= message["usage"].items()


def _list_truncation_lengths(name, body):
    """Every length of a rich body. In others, all cuts within one quoted word are equivalent."""
    words = () if name.endswith("/rich") else re.finditer(rb'(?<=")[\w+/=.-]+(?=")', body)
    skipped_lengths = {length for word in words for length in range(word.start() + 2, word.end())}
    return [length for length in range(len(body)) if length not in skipped_lengths]


@pytest.mark.parametrize("name", BODIES)
def test_response_truncated_at_any_byte_keeps_the_grammar_and_is_not_reported_complete(
    replay, name
):
    api, body = BODIES[name]
    complete = assert_event_grammar(replay(api, body))
    delivered_text = ""

    for length in _list_truncation_lengths(name, body):
        terminal = assert_event_grammar(replay(api, body[:length]))

        text = get_message_text(terminal["message"]).removesuffix("\ufffd")
        assert get_message_text(complete["message"]).startswith(text)
        if terminal["type"] == "done":
            assert terminal["reason"] == complete["reason"]
            assert text == get_message_text(complete["message"])
        else:
            has_same_error = terminal["error"]["code"] == complete.get("error", {}).get("code")
            assert terminal["error"]["code"] == "upstream_disconnected" or has_same_error, length
        if body[:length].endswith((b"\n\n", b"\r\r", b"\r\n\r\n")):
            delivered_text = text
        assert text.startswith(delivered_text)


IRREGULAR_VALUES = st.sampled_from(
    [None, True, -1, 2**70, 1.5, "", "x", "\ud83d", [], [{}], {}, {"a": 1}]
)


@settings(max_examples=600)
@given(st.sampled_from(APIS), st.data())
def test_mutated_events_end_in_one_terminal_event_without_an_internal_error(replay, api, data):
    texts = [frame.partition(b"data: ")[2] for frame in build_frames(api, *ALL_BLOCK_KINDS)]
    payloads = [json.loads(text) for text in texts if b"[DONE]" not in text]
    for _ in range(data.draw(st.integers(1, 3))):
        container, key = data.draw(st.sampled_from(list(iterate_members(payloads))))
        replacement = data.draw(IRREGULAR_VALUES | st.sampled_from(payloads))
        container[key] = json.loads(json.dumps(replacement))

    events = replay(api, *(f"data: {json.dumps(payload)}\n\n".encode() for payload in payloads))

    assert assert_event_grammar(events).get("error", {}).get("code") != "internal"
