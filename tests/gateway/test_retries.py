import socket

import pytest

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    build_frames,
    build_stream_body,
    encode_frame,
    encode_named_frame,
)
from tests.support.upstream import APIS, DROP, HANG, Reply, build_error_reply

API, _, CHAT, _ = APIS
SUCCESS_BODY = build_stream_body(API, TextSpec("Fine"))
START, BLOCK, DELTA, *_ = build_frames(API, TextSpec("So far"))
OVERLOADED = encode_named_frame("error", error={"type": "overloaded_error", "message": "Busy."})


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    return start_module_gateway(
        "[retry]\nbase_delay = 0.01\nmax_delay = 2\n"
        f'[models.smart]\ntargets = ["groq/unkeyed", "{API}/smart-1", "{CHAT}/smart-2"]'
    )


@pytest.fixture(scope="module")
def short_timeout_gateway(start_module_gateway):
    return start_module_gateway(
        "[retry]\nbase_delay = 0.01\n[timeouts]\nconnect = 1\nfirst_content = 2\nidle = 1"
    )


def fetch_terminal_event(gateway, script, **fields):
    return assert_event_grammar(gateway.fetch_events(script.model, **fields))


@pytest.mark.parametrize(
    "failure",
    [
        build_error_reply(429),
        build_error_reply(500),
        build_error_reply(529),
        Reply(before_headers=DROP),
        Reply(START, BLOCK, DROP),
        Reply(START, OVERLOADED),
    ],
)
def test_transient_error_before_first_content_is_retried(gateway, upstream, failure):
    script = upstream.add_script(failure, failure, SUCCESS_BODY)

    message = fetch_terminal_event(gateway, script)["message"]

    assert (get_message_text(message), message["timing"]["attempts"]) == ("Fine", 3)
    assert message["usage"]["totalTokens"] == 46


def test_last_error_is_returned_after_max_attempts(gateway, upstream):
    script = upstream.add_script(
        build_error_reply(500), build_error_reply(500), build_error_reply(429)
    )

    assert fetch_terminal_event(gateway, script)["error"]["code"] == "rate_limit"
    assert len(script.requests) == 3


@pytest.mark.parametrize(
    "failure",
    [
        build_error_reply(400),
        build_error_reply(400, {"error": {"message": "prompt is too long"}}),
        build_error_reply(401),
        build_error_reply(429, {"error": {"type": "insufficient_quota"}}),
        build_error_reply(429, retry_after="60"),
        build_error_reply(500, x_should_retry="false"),
        Reply(START, DROP, headers={"x-should-retry": "false"}),
    ],
)
def test_permanent_error_falls_back_without_a_retry(gateway, upstream, failure):
    first, second = upstream.add_script(failure), upstream.add_script(SUCCESS_BODY)

    message = fetch_terminal_event(gateway, first, fallbacks=[second.model])["message"]

    assert (message["model"], len(first.requests)) == (second.name, 1)


@pytest.mark.parametrize(
    "failure",
    [
        Reply(START, BLOCK, DELTA, OVERLOADED),
        build_error_reply(400, {"error": {"code": "content_filter"}}),
    ],
)
def test_no_retry_follows_content_or_a_content_filter(gateway, upstream, failure):
    first, second = upstream.add_script(failure, SUCCESS_BODY), upstream.add_script(SUCCESS_BODY)

    assert fetch_terminal_event(gateway, first, fallbacks=[second.model])["type"] == "error"
    assert (len(first.requests), len(second.requests)) == (1, 0)


def test_retry_delay_follows_retry_after(gateway, upstream):
    script = upstream.add_script(build_error_reply(429, retry_after_ms="400"), SUCCESS_BODY)

    fetch_terminal_event(gateway, script)

    assert script.requests[1].received_at - script.requests[0].received_at >= 0.39


def test_an_alias_falls_back_across_apis_and_then_avoids_the_failing_target(gateway, upstream):
    first = upstream.add_script(build_error_reply(503), name="smart-1")
    upstream.add_script(build_stream_body(CHAT, TextSpec("Fine")), api=CHAT, name="smart-2")

    messages = [assert_event_grammar(gateway.fetch_events("smart"))["message"] for _ in range(2)]

    assert [(message["provider"], message["timing"]["attempts"]) for message in messages] == [
        (CHAT, 4),
        (CHAT, 1),
    ]
    assert len(first.requests) == 3


def test_a_target_in_cooldown_is_still_tried_when_the_others_fail(gateway, upstream):
    first, second = (
        upstream.add_script(build_error_reply(401), SUCCESS_BODY),
        upstream.add_script(SUCCESS_BODY, build_error_reply(401)),
    )
    fetch_terminal_event(gateway, first, fallbacks=[second.model])

    assert (
        fetch_terminal_event(gateway, first, fallbacks=[second.model])["message"]["model"]
        == first.name
    )


def test_a_fallback_that_cannot_take_the_request_is_skipped_with_a_warning(gateway, upstream):
    first, last = upstream.add_script(build_error_reply(401)), upstream.add_script(SUCCESS_BODY)
    options = {CHAT: {"models": ["other"]}}

    terminal = fetch_terminal_event(
        gateway, first, fallbacks=[f"{CHAT}/x", last.model], providerOptions=options
    )

    assert terminal["message"]["model"] == last.name
    assert terminal["message"]["warnings"][0].startswith(f"{CHAT}/x was skipped")


def test_a_first_target_that_cannot_take_the_request_is_skipped_too(gateway, upstream):
    text_only, multimodal = f"{CHAT}/gpt-oss-20b", upstream.add_script(SUCCESS_BODY)
    image = {"type": "image", "mimeType": "image/png", "data": "aGk="}
    fields = {"messages": [{"role": "user", "content": [image]}]}

    message = assert_event_grammar(
        gateway.fetch_events(text_only, fallbacks=[multimodal.model], **fields)
    )["message"]
    refused = gateway.post(text_only, fallbacks=[f"{CHAT}/gpt-oss-120b"], **fields)

    assert message["model"] == multimodal.name
    assert message["warnings"][0].startswith(f"{text_only} was skipped")
    assert (refused.status_code, text_only in refused.text) == (400, True)


def test_a_fallbacks_error_does_not_hide_the_first(gateway, upstream):
    first = upstream.add_script(
        build_error_reply(400, {"error": {"message": "prompt is too long"}})
    )

    terminal = fetch_terminal_event(
        gateway, first, fallbacks=[upstream.add_script(build_error_reply(401)).model]
    )

    assert terminal["error"]["code"] == "authentication"
    assert f"{first.model}: prompt is too long" in terminal["error"]["message"]


def test_a_billed_response_without_content_is_not_retried(gateway, upstream):
    usage = {"promptTokenCount": 10, "thoughtsTokenCount": 5000}
    end = {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}], "usageMetadata": usage}
    script = upstream.add_script(encode_frame(end), api=APIS[3])

    assert fetch_terminal_event(gateway, script)["message"]["usage"]["output"] == 5000
    assert len(script.requests) == 1


def test_a_very_large_request_reaches_the_fallback_intact(gateway, upstream):
    first = upstream.add_script(build_error_reply(401))
    second = upstream.add_script(build_stream_body(CHAT, TextSpec("Fine")), api=CHAT)
    prompt = "word " * 400_000 + "end"

    # The second time, the first target is in cooldown and is skipped.
    for _ in range(2):
        assert (
            fetch_terminal_event(gateway, first, fallbacks=[second.model], prompt=prompt)["reason"]
            == "stop"
        )

    assert [request.body["messages"][0]["content"] for request in second.requests] == [prompt] * 2
    assert len(first.requests) == 1


def test_rejected_thinking_is_omitted_in_one_repeated_attempt(gateway, upstream):
    thinking_error = build_error_reply(
        400, {"error": {"message": "The block is bound to a different conversation."}}
    )
    script = upstream.add_script(
        build_stream_body(API, ThinkingSpec("Hm.", signature="c2ln"), TextSpec("Hi")),
        thinking_error,
        SUCCESS_BODY,
    )
    history = [
        {"role": "user", "content": "Hello."},
        fetch_terminal_event(gateway, script)["message"],
    ]

    message = fetch_terminal_event(gateway, script, messages=history, prompt="More.")["message"]

    assert ["c2ln" in str(request.body) for request in script.requests] == [False, True, False]
    assert get_message_text(message) == "Fine"
    assert "thinking" in message["warnings"][0]


def test_first_content_timeout_ignores_pings_and_falls_back_without_a_retry(
    short_timeout_gateway, upstream
):
    first = upstream.add_script(Reply(START, *[encode_named_frame("ping"), 0.1] * 600))
    second = upstream.add_script(SUCCESS_BODY)

    message = fetch_terminal_event(short_timeout_gateway, first, fallbacks=[second.model])[
        "message"
    ]

    assert (message["model"], len(first.requests)) == (second.name, 1)
    assert first.requests[0].disconnect_event.wait(10)


def test_idle_timeout_applies_to_a_stalled_response_but_not_a_slow_one(
    short_timeout_gateway, upstream
):
    script = upstream.add_script(Reply(START, BLOCK, *[DELTA, 0.1] * 25, HANG))

    terminal = fetch_terminal_event(short_timeout_gateway, script)

    assert "timeouts.idle" in terminal["error"]["message"]
    assert (terminal["error"]["code"], get_message_text(terminal["message"])) == (
        "timeout",
        "So far" * 25,
    )


def test_connect_timeout_is_not_billed(start_gateway):
    with socket.create_server(("127.0.0.1", 0)) as silent_script:
        url = f"https://127.0.0.1:{silent_script.getsockname()[1]}"
        gateway = start_gateway(
            "[retry]\nbase_delay = 0\n[timeouts]\nconnect = 0.1\n"
            f'[providers.silent]\napi = "{API}"\nbase_url = "{url}"'
        )

        terminal = assert_event_grammar(gateway.fetch_events("silent/any"))

    assert "timeouts.connect" in terminal["error"]["message"]
    assert terminal["message"]["timing"]["attempts"] == 3
    assert terminal["message"]["usage"]["totalTokens"] == 0
