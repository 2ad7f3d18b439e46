import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamweir.sessions.compaction.truncation import find_cut_index
from streamweir.stream import AssistantTurn, ToolCall, ToolResultMessage, UserMessage
from tests.support.response_builders import TextSpec, ThinkingSpec, UsageSpec, build_stream_body
from tests.support.session_client import (
    API,
    LOOKUP_TOOL,
    SessionClient,
    assert_calls_have_results,
    build_blocks_body,
    build_call_spec,
    build_text_body,
    dump_sent_messages,
    get_error_message,
    parse_run,
)
from tests.support.upstream import build_error_reply

OVERFLOW = build_error_reply(
    400, {"error": {"type": "invalid_request_error", "message": "prompt is too long"}}
)


def is_summary_request(received):
    return "Summarize the conversation" in str(received.body.get("system"))


def build_conversation(turns, size=400):
    return [
        {"role": role, "content": f"{role}-{turn} {'x' * size}"}
        for turn in range(turns)
        for role in ("user", "assistant")
    ]


class SmallModel:
    """Counts one token per three bytes, which exceeds the gateway's estimate.

    Its summaries list every `factN` marker in the request.
    """

    def __init__(self, window):
        self.window, self.overflow_count, self.turn_counter = window, 0, itertools.count()

    def __call__(self, received):
        tokens = len(json.dumps(received.body)) // 3
        if tokens > self.window:
            self.overflow_count += 1
            return OVERFLOW
        if is_summary_request(received):
            return build_text_body(
                " ".join(sorted(set(re.findall(r"fact\d+", dump_sent_messages(received)))))
                or "Nothing"
            )
        index = next(self.turn_counter)
        blocks = [TextSpec("y" * 200)]
        if index % 5 < 4:
            blocks += [
                build_call_spec("generate_text", f"c{index}_{n}", size=150 * n + 10)
                for n in range(index % 3 + 1)
            ]
        return build_stream_body(API, *blocks, counts=UsageSpec(input=tokens))


def test_500_turns_in_small_window_never_overflow_or_split_a_call(session_gateway, upstream):
    model = SmallModel(8000)
    script = upstream.add_script(model)
    options = {"compaction": {"contextWindow": model.window}, "mcpServers": ["web"]}
    session = SessionClient.create(session_gateway, script.model, **options)

    runs = [session.send_prompt(f"fact{index}") for index in range(100)]

    assert {run.status for run in runs} == {"completed"}
    assert sum(len(run.filter_by_type("turn_start")) for run in runs) == 500
    end_events = [event for run in runs for event in run.filter_by_type("auto_compaction_end")]
    assert sum(map(is_summary_request, script.requests)) > 10
    assert all(event["tokensAfter"] < event["tokensBefore"] for event in end_events)
    assert model.overflow_count == 0
    # The translator would warn of a call without its result, or a result without its call.
    assert not [message for run in runs for message in run.messages if "warnings" in message]
    assert len(set(re.findall(r"fact\d+", dump_sent_messages(script.requests[-1])))) == 100
    view = session.fetch_view()
    assert view["messages"] == [message for run in runs for message in run.messages]
    assert_calls_have_results(view)


def test_old_tool_results_are_stubbed_before_summarizing(session_gateway, upstream):
    thinking = ThinkingSpec("Hm.", signature="bound")
    script = upstream.add_script(
        build_blocks_body(thinking, build_call_spec("lookup", "a", query="")),
        build_blocks_body(build_call_spec("lookup", "b", query="")),
        build_text_body("Ok"),
    )
    options = {"tools": [LOOKUP_TOOL], "compaction": {"contextWindow": 4000}}
    session = SessionClient.create(session_gateway, script.model, **options)
    session.send_prompt()
    session.send_tool_results({"a": "old " * 2500})

    run = session.send_tool_results({"b": "new " * 700})

    assert [event["reason"] for event in run.filter_by_type("auto_compaction_start")] == [
        "threshold"
    ]
    before, after = map(dump_sent_messages, script.requests[1:])
    assert ["bound" in before, "bound" in after, "old old" in after] == [True, False, False]
    assert "new " * 700 in after
    assert ("toolResult", "old " * 2500) in session.fetch_transcript()


def test_result_larger_than_window_is_truncated_in_the_middle(session_gateway, upstream):
    script = upstream.add_script(
        build_blocks_body(build_call_spec("lookup", "a", query="")), build_text_body("Ok")
    )
    options = {"tools": [LOOKUP_TOOL], "compaction": {"contextWindow": 4000}}
    session = SessionClient.create(session_gateway, script.model, **options)
    session.send_prompt()

    assert session.send_tool_results({"a": f"head {'é' * 100_000} tail"}).status == "completed"
    assert re.search("head é+.*left out.*é+ tail", dump_sent_messages(script.requests[-1]))
    assert len(dump_sent_messages(script.requests[-1]).encode()) < 12_000


def test_overflow_compacts_once_even_if_window_is_unknown(session_gateway, upstream):
    script = upstream.add_script(SmallModel(3000))
    session = SessionClient.create(
        session_gateway, script.model, messages=build_conversation(100), maxTurns=1
    )
    overflowing_script = upstream.add_script(
        lambda received: build_text_body("Short") if is_summary_request(received) else OVERFLOW
    )

    run = session.send_prompt()
    failed_run = SessionClient.create(
        session_gateway, overflowing_script.model, messages=build_conversation(10)
    ).send_prompt()

    assert run.filter_by_type("message_discarded") == [
        {"type": "message_discarded", "reason": "context_overflow"}
    ]
    assert [event["reason"] for event in run.filter_by_type("auto_compaction_start")] == [
        "overflow"
    ]
    assert (failed_run.status, failed_run.end_event["error"]["code"]) == (
        "failed",
        "context_overflow",
    )
    assert sum(not is_summary_request(request) for request in overflowing_script.requests) == 2


def test_second_manual_compaction_extends_first_summary(session_gateway, upstream):
    summarizer, script = (
        upstream.add_script(build_text_body("FIRST"), build_text_body("SECOND")),
        upstream.add_script(build_text_body("Ok")),
    )
    options = {"messages": build_conversation(6), "compaction": {"model": summarizer.model}}
    session = SessionClient.create(session_gateway, script.model, **options)

    compacted = session_gateway.http.post(f"{session.path}/compact").json()
    session.post("compact", instructions="Dwell on names.")
    session.send_prompt()

    assert compacted["tokensAfter"] < compacted["tokensBefore"]
    assert compacted["usage"]["totalTokens"] == 46
    first, second = map(dump_sent_messages, summarizer.requests)
    assert "FIRST" in second
    assert "Dwell on names." in str(summarizer.requests[1].body["system"])
    sent_markers = re.findall(
        r"(?:user|assistant)-\d", first + second + dump_sent_messages(script.requests[0])
    )
    assert sent_markers == [message["content"].split()[0] for message in build_conversation(6)]
    view = session.fetch_view()
    assert (view["summary"], len(view["messages"]), view["usage"]["input"]) == ("SECOND", 14, 36)


def test_failed_summary_leaves_context_unchanged(session_gateway, upstream):
    script = upstream.add_script(
        lambda received: (
            build_error_reply(400) if is_summary_request(received) else build_text_body("Ok")
        )
    )
    options = {"messages": build_conversation(8), "compaction": {"contextWindow": 2000}}
    session = SessionClient.create(session_gateway, script.model, **options)

    get_error_message(session.post("compact"), 400)
    run = session.send_prompt()

    assert run.filter_by_type("auto_compaction_end")[0]["error"]["code"] == "invalid_request"
    assert run.status == "completed"
    assert "user-0" in dump_sent_messages(script.requests[-1])


def test_failed_summary_is_not_retried_in_every_turn(session_gateway, upstream):
    script = upstream.add_script(
        lambda received: build_text_body(" " if is_summary_request(received) else "Ok")
    )
    options = {"messages": build_conversation(8), "compaction": {"contextWindow": 2000}}
    session = SessionClient.create(session_gateway, script.model, **options)

    compaction_counts = [
        len(session.send_prompt().filter_by_type("auto_compaction_start")) for _ in range(7)
    ]

    assert compaction_counts == [1, 0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("window", [None, 200_000])
def test_files_larger_than_their_estimate_are_compacted(session_gateway, upstream, window):
    def build_reply(received):
        tokens = 90_000 * dump_sent_messages(received).count("base64")
        return (
            OVERFLOW
            if tokens > 200_000
            else build_stream_body(API, TextSpec("Ok"), counts=UsageSpec(input=tokens))
        )

    script = upstream.add_script(build_reply)
    session = SessionClient.create(
        session_gateway, script.model, compaction={"contextWindow": window}
    )
    file = {"type": "document", "mimeType": "application/pdf", "data": "JVBERg=="}

    runs = [parse_run(session.post("prompt", content=[file])) for _ in range(5)]

    assert {run.status for run in runs} == {"completed"}
    assert any(run.filter_by_type("message_discarded") for run in runs) == (window is None)


def test_truncated_summary_is_retried_with_more_tokens_and_never_stored(session_gateway, upstream):
    truncated_body = build_text_body("The user began by").replace(b"end_turn", b"max_tokens")
    script = upstream.add_script(
        truncated_body, truncated_body, truncated_body, build_text_body("Whole")
    )
    session = SessionClient.create(session_gateway, script.model, messages=build_conversation(8))

    assert "cut off" in get_error_message(session.post("compact"), 502)
    assert "summary" not in session.fetch_view()
    session.post("compact")

    assert session.fetch_view()["summary"] == "Whole"
    assert script.requests[1].body["max_tokens"] > script.requests[0].body["max_tokens"]


def test_summary_request_keeps_options_except_response_format(session_gateway, upstream):
    script = upstream.add_script(build_text_body("Short"), name="claude-sonnet-5-6-summary")
    provider_options = {
        "metadata": {"user_id": "ann"},
        "tool_choice": {"disable_parallel_tool_use": True},
    }
    options = {
        "tools": [LOOKUP_TOOL],
        "reasoning": "max",
        "providerOptions": {API: provider_options},
    }

    SessionClient.create(
        session_gateway, script.model, messages=build_conversation(8), **options
    ).post("compact")

    body = script.requests[0].body
    assert (body["metadata"], body["output_config"]) == (
        provider_options["metadata"],
        {"effort": "low"},
    )
    assert "tool_choice" not in body


def test_compaction_can_be_disabled(session_gateway, upstream):
    script = upstream.add_script(OVERFLOW)

    run = SessionClient.create(
        session_gateway, script.model, messages=build_conversation(9), compaction=False
    ).send_prompt()

    assert (run.status, len(script.requests)) == ("failed", 1)


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=8), st.integers(0, 400))
def test_cut_index_never_separates_call_from_result(turns, keep_tokens):
    messages = [UserMessage(content="Go.")]
    for turn, (count, is_interrupted) in enumerate(turns):
        calls = [ToolCall(id=f"{turn}.{n}", name="t", arguments={}) for n in range(count)]
        messages += [AssistantTurn(content=calls), *[UserMessage(content="Hm.")] * is_interrupted]
        messages += [ToolResultMessage(tool_call_id=call.id, content="z" * 90) for call in calls]

    kept_messages = messages[find_cut_index(messages, keep_tokens) :]

    call_ids = {
        block.id
        for message in kept_messages
        if message.role == "assistant"
        for block in message.content
    }
    assert kept_messages
    assert call_ids == {
        message.tool_call_id for message in kept_messages if message.role == "toolResult"
    }
