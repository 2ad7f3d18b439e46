"""`recovery: "continue"` through real sockets."""

import json
import threading

import pytest

from tests.support.grammar import assert_event_grammar, get_calls, get_message_text
from tests.support.key_helpers import (
    PRICES_TOML,
    build_auth_headers,
    build_key_toml,
    fetch_usage_report,
)
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    UsageSpec,
    build_frames,
    build_stream_body,
    encode_chat_chunk,
    encode_named_frame,
)
from tests.support.server import iter_frames, read_until
from tests.support.upstream import APIS, DROP, HANG, RESET, Reply, build_error_reply

API = "anthropic-messages"
FIRST_HALF, SECOND_HALF = "Rivers carry sediment to the sea, where", " it settles in layers."
FULL_TEXT = FIRST_HALF + SECOND_HALF
OVERLOAD = encode_named_frame("error", error={"type": "overloaded_error", "message": "Overloaded"})
TOOLS = [{"name": "get_weather"}, {"name": "get_time"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "rank": {"type": "integer"}},
    "required": ["city", "rank"],
}
CONFIG = f"""
[retry]
max_attempts = 2
base_delay = 0.01
cooldown = 0
[timeouts]
idle = 1.5
[catalog."prefill-*"]
prefill = true
[models.recovering]
targets = ["{API}/aliased"]
recovery = "continue"
[models.recovering-chat]
targets = ["openai-chat/parallel"]
recovery = "continue"
{PRICES_TOML}
{build_key_toml("unlimited")}
{build_key_toml("billed")}
{build_key_toml("low-budget", usd_per_day=0.001)}
"""


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    gateway = start_module_gateway(CONFIG)
    gateway.http.headers.update(build_auth_headers("unlimited"))
    return gateway


def build_truncated_reply(*blocks, ending=DROP, api=API):
    """Ends inside the last block."""
    frames = build_frames(api, *blocks)
    last_delta = json.dumps(blocks[-1].deltas[-1]).encode()
    count = next(index for index, frame in enumerate(frames) if last_delta in frame) + 1
    return Reply(*frames[:count], 0.02, ending)


def build_text_body(text, api=API, **counts):
    return build_stream_body(api, TextSpec(text), counts=UsageSpec(**counts))


def fetch_terminal(gateway, script, **fields):
    return assert_event_grammar(gateway.fetch_events(script.model, recovery="continue", **fields))


def get_turn_text(message):
    content = message["content"]
    return content if isinstance(content, str) else get_message_text(message)


@pytest.mark.parametrize(
    "ending", [DROP, RESET, OVERLOAD, HANG], ids=["drop", "reset", "overload", "idle"]
)
def test_text_continues_in_the_same_block(gateway, upstream, ending):
    script = upstream.add_script(
        build_truncated_reply(TextSpec(FIRST_HALF), ending=ending),
        build_text_body(FULL_TEXT[-52:], input=100, output=7),
    )

    terminal = fetch_terminal(gateway, script)

    message = terminal["message"]
    assert (terminal["reason"], message["content"]) == (
        "stop",
        [{"type": "text", "text": FULL_TEXT}],
    )
    assert message["timing"]["attempts"] == 2
    assert (message["usage"]["input"], message["usage"]["output"]) == (112, 17)
    assert message["joins"] == [
        {"contentIndex": 0, "offset": len(FIRST_HALF), "provider": API, "model": script.name}
    ]
    assert f"at character {len(FIRST_HALF)} of block 0" in message["warnings"][0]
    _, partial, instruction = script.requests[1].body["messages"]
    assert (partial["role"], get_turn_text(partial)) == ("assistant", FIRST_HALF)
    assert "sediment to the sea, where</last_characters>" in get_turn_text(instruction)


def test_nothing_is_generated_twice_by_default(gateway, upstream):
    script = upstream.add_script(
        build_truncated_reply(TextSpec(FIRST_HALF)), build_text_body("No.")
    )

    assert gateway.fetch_events(script.model)[-1]["error"]["code"] == "upstream_disconnected"
    assert len(script.requests) == 1


def test_error_that_is_not_retryable_is_not_continued(gateway, upstream):
    error = {"type": "invalid_request_error", "message": "Output blocked."}
    ending = encode_named_frame("error", error=error)
    script = upstream.add_script(build_truncated_reply(TextSpec(FIRST_HALF), ending=ending))

    terminal = fetch_terminal(gateway, script)

    assert (terminal["type"], get_message_text(terminal["message"])) == ("error", FIRST_HALF)
    assert len(script.requests) == 1


def test_prefill_is_used_where_the_catalog_allows_it(gateway, upstream):
    script = upstream.add_script(
        build_truncated_reply(TextSpec(f"{FIRST_HALF} ")),
        build_text_body(SECOND_HALF),
        name="prefill-1",
    )

    assert get_message_text(fetch_terminal(gateway, script)["message"]) == FULL_TEXT
    last_turn = script.requests[1].body["messages"][-1]
    assert (last_turn["role"], get_turn_text(last_turn)) == ("assistant", FIRST_HALF)


def test_rejected_prefill_is_replaced_by_an_instruction(gateway, upstream):
    script = upstream.add_script(
        build_truncated_reply(TextSpec(FIRST_HALF)),
        build_error_reply(400, {"error": {"message": "This model does not support prefill."}}),
        build_text_body(SECOND_HALF),
        name="prefill-2",
    )

    assert get_message_text(fetch_terminal(gateway, script)["message"]) == FULL_TEXT
    roles = [request.body["messages"][-1]["role"] for request in script.requests]
    assert roles == ["user", "assistant", "user"]


def test_next_target_continues_after_the_same_one_fails(gateway, upstream):
    signed = ThinkingSpec("Geology.", signature="first-signature")
    first = upstream.add_script(
        build_truncated_reply(signed, TextSpec(FIRST_HALF)), build_error_reply(529)
    )
    second = upstream.add_script(build_text_body(SECOND_HALF, "openai-chat"), api="openai-chat")

    message = fetch_terminal(gateway, first, fallbacks=[second.model])["message"]

    assert (get_message_text(message), message["provider"]) == (FULL_TEXT, "openai-chat")
    assert (len(first.requests), len(second.requests)) == (2, 1)
    for request in (first.requests[1], second.requests[0]):
        assert b"first-signature" not in request.raw_body
        assert b"Geology" not in request.raw_body


@pytest.mark.parametrize("api", APIS)
def test_joined_message_is_valid_history(gateway, upstream, api):
    first = upstream.add_script(
        build_truncated_reply(
            ThinkingSpec("Plan.", signature="first-signature"),
            ToolCallSpec("get_weather", '{"city": "Par', id="truncated"),
        ),
        build_error_reply(400),
    )
    second = upstream.add_script(
        build_stream_body(api, ToolCallSpec("get_weather", '{"city": "Paris"}', id="whole")),
        build_text_body("Sunny.", api),
        api=api,
    )
    message = fetch_terminal(gateway, first, tools=TOOLS, fallbacks=[second.model])["message"]
    result = {"role": "toolResult", "toolCallId": message["content"][-1]["id"], "content": "21"}
    messages = [{"role": "user", "content": "Weather?"}, message, result]

    reply = gateway.fetch_events(second.model, messages=messages, tools=TOOLS)[-1]["message"]

    assert "warnings" not in reply
    sent = second.requests[1].raw_body
    assert b"first-signature" not in sent
    assert b'"truncated"' not in sent
    assert sent.count(b"Paris") == 1


def test_original_error_ends_a_response_that_cannot_be_continued(gateway, upstream):
    first = upstream.add_script(
        build_truncated_reply(TextSpec(FIRST_HALF), ending=OVERLOAD), build_error_reply(500)
    )
    second = upstream.add_script(build_error_reply(401), api="openai-chat")

    terminal = fetch_terminal(gateway, first, fallbacks=[second.model])

    message = terminal["message"]
    assert (terminal["error"]["code"], message["provider"]) == ("overloaded", API)
    assert (get_message_text(message), message["timing"]["attempts"]) == (FIRST_HALF, 3)
    assert "joins" not in message
    assert "could not continue" in message["warnings"][-1]


def test_truncated_call_is_generated_again_and_a_finished_call_is_not(gateway, upstream):
    paris = ToolCallSpec("get_weather", '{"city": "Paris"}', id="one")
    script = upstream.add_script(
        build_truncated_reply(
            TextSpec("Checking."), paris, ToolCallSpec("get_weather", '{"city": "Ro')
        ),
        build_stream_body(
            API,
            TextSpec("Checking."),
            ToolCallSpec("get_weather", '{"city":', '"Paris"}'),
            ToolCallSpec("get_weather", '{"city": "Rome"}', id="one"),
        ),
    )

    events = gateway.fetch_events(script.model, recovery="continue", tools=TOOLS)

    cities = [arguments and arguments["city"] for _, arguments in get_calls(events)]
    assert (events[-1]["reason"], cities) == ("toolUse", ["Paris", None, "Rome"])
    assert get_message_text(events[-1]["message"]) == "Checking."
    body = script.requests[1].body
    assert body["tool_choice"] == {"type": "any"}
    assert [block["type"] for block in body["messages"][1]["content"]] == ["text", "tool_use"]
    assert b'\\"Ro' not in script.requests[1].raw_body


def test_failure_in_thinking_repeats_the_original_request(gateway, upstream):
    script = upstream.add_script(
        build_truncated_reply(ThinkingSpec("Let me")),
        build_stream_body(API, ThinkingSpec("Again.", signature="sig"), TextSpec("Yes.")),
    )

    content = fetch_terminal(gateway, script)["message"]["content"]

    assert [block.get("thinking") or block["text"] for block in content] == [
        "Let me",
        "Again.",
        "Yes.",
    ]
    assert script.requests[0].body == script.requests[1].body


@pytest.mark.parametrize("repeated", ["", FIRST_HALF[-20:] + " EN"])
def test_stop_sequence_matches_across_the_join(gateway, upstream, repeated):
    script = upstream.add_script(
        build_truncated_reply(TextSpec(FIRST_HALF, " EN")), build_text_body(f"{repeated}D and more")
    )

    message = fetch_terminal(gateway, script, stop=["END"])["message"]

    assert (get_message_text(message), message["stopSequence"]) == (f"{FIRST_HALF} ", "END")


def test_start_of_a_stop_sequence_is_delivered_if_it_does_not_complete(gateway, upstream):
    script = upstream.add_script(build_truncated_reply(TextSpec("The EN")), build_text_body("TRY"))

    assert get_message_text(fetch_terminal(gateway, script, stop=["END"])["message"]) == "The ENTRY"


def test_max_tokens_bounds_the_whole_response(gateway, upstream):
    truncated_reply = build_truncated_reply(TextSpec("x" * 40))
    continued, exhausted = (
        upstream.add_script(truncated_reply, build_text_body("y")) for _ in range(2)
    )

    assert fetch_terminal(gateway, continued, maxTokens=25)["reason"] == "stop"
    assert [request.body["max_tokens"] for request in continued.requests] == [25, 15]
    assert fetch_terminal(gateway, exhausted, maxTokens=10)["reason"] == "length"
    assert len(exhausted.requests) == 1


@pytest.mark.parametrize(
    ("second_half", "expected_type"),
    [('is", "rank": 1}', "done"), ('is", "rank": "1"}', "error"), ('is"', "error")],
)
def test_joined_text_must_match_the_output_schema(gateway, upstream, second_half, expected_type):
    script = upstream.add_script(
        build_truncated_reply(TextSpec('{"city": "Par')), build_text_body(second_half)
    )

    terminal = fetch_terminal(gateway, script, outputSchema=SCHEMA)

    assert terminal["type"] == expected_type
    assert expected_type == "done" or "`outputSchema`" in terminal["error"]["message"]
    assert ["output_config" in request.body for request in script.requests] == [True, False]
    assert '"rank"' in get_turn_text(script.requests[1].body["messages"][-1])


def test_every_attempt_is_billed(gateway, upstream):
    script = upstream.add_script(
        build_truncated_reply(TextSpec(FIRST_HALF)),
        build_text_body(SECOND_HALF, input=100, output=7),
    )

    headers = build_auth_headers("billed")
    usage = fetch_terminal(gateway, script, headers=headers)["message"]["usage"]

    (row,) = fetch_usage_report(gateway, "billed")["data"]
    assert (row["requests"], row["input"], row["output"]) == (2, 112, 17)
    assert row["cost"] == pytest.approx(usage["cost"]) == pytest.approx(0.01812)


def test_exhausted_budget_prevents_the_continuation(gateway, upstream):
    script = upstream.add_script(
        build_truncated_reply(TextSpec(FIRST_HALF)), build_text_body("No.")
    )

    terminal = fetch_terminal(gateway, script, headers=build_auth_headers("low-budget"))

    assert (terminal["error"]["code"], len(script.requests)) == ("upstream_disconnected", 1)
    assert "usd_per_day" in terminal["message"]["warnings"][0]


def test_cancelling_a_continuation_ends_the_open_block(gateway, upstream):
    script = upstream.add_script(
        build_truncated_reply(TextSpec(FIRST_HALF)), Reply(before_headers=threading.Event())
    )
    with gateway.open_stream(script.model, recovery="continue") as response:
        frame_iterator = iter_frames(response)
        frames = read_until(frame_iterator, "text_delta")
        continuation = script.wait_for_request(2)
        gateway.http.delete(f"/v1/streams/{frames[0][1]['id']}").raise_for_status()
        terminal = assert_event_grammar([event for _, event in [*frames, *frame_iterator]])

    assert (terminal["reason"], get_message_text(terminal["message"])) == ("aborted", FIRST_HALF)
    assert continuation.disconnect_event.wait(5)


def test_alias_sets_the_default_on_compatible_routes(gateway, upstream):
    truncated_text = build_truncated_reply(TextSpec(FIRST_HALF))
    truncated_call = build_truncated_reply(ToolCallSpec("get_weather", '{"city'))
    script = upstream.add_script(
        truncated_text, build_text_body(SECOND_HALF), truncated_call, truncated_text, name="aliased"
    )
    body = {"model": "recovering", "messages": [{"role": "user", "content": "Hello."}]}

    continued = gateway.http.post("/v1/chat/completions", json=body).json()
    with_truncated_call = gateway.http.post("/v1/chat/completions", json=body).json()
    overridden = gateway.fetch_events("recovering", recovery="none")[-1]

    assert continued["choices"][0]["message"]["content"] == FULL_TEXT
    assert (
        with_truncated_call["error"]["code"]
        == overridden["error"]["code"]
        == "upstream_disconnected"
    )
    assert len(script.requests) == 4


def test_truncated_call_before_a_finished_one_ends_a_compatible_stream(gateway, upstream):
    calls = [
        {"index": index, "id": f"call_{index}", "function": {"name": "save", "arguments": text}}
        for index, text in enumerate(['{"city": "Ro', '{"city": "Oslo"}'])
    ]
    truncated_reply = Reply(encode_chat_chunk({"tool_calls": calls}), 0.02, DROP)
    script = upstream.add_script(truncated_reply, api="openai-chat", name="parallel")
    body = {"model": "recovering-chat", "messages": [{"role": "user", "content": "Hello."}]}

    error = gateway.http.post("/v1/chat/completions", json=body).json()["error"]

    assert (error["code"], len(script.requests)) == ("upstream_disconnected", 1)


def test_citation_of_buffered_text_is_shifted_by_the_overlap(gateway, upstream):
    text = "Rivers rise. Rivers rise in hills. Rivers rise"
    citation = {"url": "https://example.com", "start_index": 7, "end_index": 11}
    annotations = [{"type": "url_citation", "url_citation": citation}]
    first = upstream.add_script(build_truncated_reply(TextSpec(text)), build_error_reply(529))
    second = upstream.add_script(
        encode_chat_chunk({"content": "Rivers rise"})
        + encode_chat_chunk({"annotations": annotations}, "stop"),
        api="openai-chat",
    )

    message = fetch_terminal(gateway, first, fallbacks=[second.model])["message"]

    (citation,) = message["citations"]
    assert get_message_text(message) == text
    assert (citation["start"], citation["end"]) == (len(text) - 4, len(text))


@pytest.mark.parametrize(("api", "ending"), [("openai-chat", DROP), (API, HANG)])
def test_response_with_a_stop_reason_is_not_continued(gateway, upstream, api, ending):
    frames = build_frames(api, TextSpec(FULL_TEXT))[:-1]
    script = upstream.add_script(Reply(*frames, 0.02, ending), api=api)

    terminal = fetch_terminal(gateway, script)

    assert (terminal["reason"], get_message_text(terminal["message"])) == ("stop", FULL_TEXT)
    assert len(script.requests) == 1


def test_text_before_a_failure_does_not_wait_for_the_continuation(gateway, upstream):
    frames = build_frames(API, TextSpec(FIRST_HALF))[:3]
    script = upstream.add_script(b"".join([*frames, OVERLOAD]), Reply(before_headers=HANG))

    with gateway.open_stream(script.model, recovery="continue") as response:
        assert read_until(iter_frames(response), "text_delta")[-1][1]["delta"] == FIRST_HALF
