"""Truncates every fixture after each of its events, and continues it on each API."""

import json
import re
from itertools import accumulate, pairwise

import pytest

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.replay import Replayer
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
    load_fixture_cases,
)
from tests.support.search_streams import IMAGE_STREAM, SEARCH_STREAMS
from tests.support.upstream import ALL_APIS

MIXED_BLOCKS = (
    ThinkingSpec("Two cities.", signature="c2lnbmF0dXJl"),
    TextSpec("Checking ", "both."),
    ToolCallSpec("get_weather", '{"city":', '"Oslo"}'),
    ToolCallSpec("get_weather", '{"city":', '"Rome"}'),
)


def split_events(body):
    offsets = [match.end() for match in re.finditer(rb"\r\n\r\n|\n\n|\r\r", body)]
    return [body[start:end] for start, end in pairwise([0, *offsets])] or [body]


# Each with its API and its frames.
CASES = {
    **{name: (api, split_events(body)) for name, (api, body, _) in load_fixture_cases().items()},
    **{f"{api}/search": (api, split_events(body)) for api, body in SEARCH_STREAMS.items()},
    **{f"{api}/mixed": (api, build_frames(api, *MIXED_BLOCKS)) for api in ALL_APIS},
    "image": ("google-generative-ai", split_events(IMAGE_STREAM)),
}
NEW_TEXT = "¶ Continued."


@pytest.fixture(scope="module")
def replayer():
    replayer = Replayer()
    yield replayer
    replayer.close()


def list_finished_calls(message):
    return [
        (block["name"], block["arguments"])
        for block in message["content"]
        if block["type"] == "toolCall" and block["arguments"] is not None
    ]


def build_repeating_body(api, partial_message):
    """A model that repeats all of the partial message, and then adds a text and a call."""
    text = get_message_text(partial_message)
    repeated_calls = [
        ToolCallSpec(name, json.dumps(arguments))
        for name, arguments in list_finished_calls(partial_message)
    ]
    return build_stream_body(
        api,
        ThinkingSpec("Where was I?"),
        TextSpec(text + NEW_TEXT if text.strip() else NEW_TEXT),
        *repeated_calls,
        ToolCallSpec("last_tool", '{"done":', "true}"),
    )


@pytest.mark.parametrize("name", CASES)
def test_truncated_response_is_continued_without_loss_or_repetition(replayer, name):
    api, frames = CASES[name]
    body = b"".join(frames)
    for offset in accumulate(map(len, frames)):
        first_terminal = assert_event_grammar(replayer(api, body[:offset]))
        partial = first_terminal["message"]
        is_recoverable = (
            first_terminal["type"] == "error"
            and first_terminal["error"]["retryable"]
            and partial["content"]
        )
        if not is_recoverable:
            unchanged = assert_event_grammar(replayer(api, body[:offset], recovery="continue"))
            assert (unchanged["reason"], get_message_text(unchanged["message"])) == (
                first_terminal["reason"],
                get_message_text(partial),
            )
            continue
        for next_api in ALL_APIS:
            responses = [[body[:offset]], [build_repeating_body(next_api, partial)]]
            events = replayer.replay_attempts(
                api, responses, recovery="continue", fallbacks=[f"{next_api}/next"]
            )

            terminal = assert_event_grammar(events)
            message = terminal["message"]
            assert terminal["reason"] == "toolUse", (offset, next_api)
            assert get_message_text(message) == get_message_text(partial) + NEW_TEXT
            expected_calls = [*list_finished_calls(partial), ("last_tool", {"done": True})]
            assert list_finished_calls(message) == expected_calls
            assert [join["provider"] for join in message["joins"]] == [next_api]
            assert message.get("citations") == partial.get("citations")
            sent = json.dumps(replayer.request_bodies[1])
            for block in partial["content"]:
                for value in filter(None, (block.get("thinking"), block.get("signature"))):
                    assert json.dumps(value) not in sent
