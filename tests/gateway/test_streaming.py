import json
import socket
import subprocess
import threading

import pytest

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, ToolCallSpec, build_frames, build_stream_body
from tests.support.server import build_request, iter_frames, parse_events, read_until
from tests.support.services import require_executable
from tests.support.upstream import (
    APIS,
    DROP,
    HANG,
    RESET,
    UPSTREAM_KEY,
    RawBytes,
    Reply,
    build_error_reply,
)

API = APIS[0]
WEATHER = {
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def list_deltas(events):
    return [event["delta"] for event in events if event["type"].endswith("_delta")]


def test_start_event_and_no_buffering_headers_precede_the_providers_response(gateway, upstream):
    script = upstream.add_script(Reply(before_headers=HANG))

    with gateway.open_stream(script.model, headers={"accept-encoding": "gzip"}) as response:
        _, start = next(iter_frames(response))

    assert start == {"type": "start", "id": response.headers["x-stream-id"], "model": script.model}
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.headers["cache-control"] == "no-cache, no-transform"
    assert response.headers["x-accel-buffering"] == "no"
    assert "content-encoding" not in response.headers


def test_a_burst_is_merged_after_its_first_delta_unless_coalescing_is_off(gateway, upstream):
    words = [f"{number} " for number in range(50)]
    script = upstream.add_script(build_stream_body(API, TextSpec(*words)))

    assert list_deltas(gateway.fetch_events(script.model, coalesceMs=1000)) == [
        "0 ",
        "".join(words[1:]),
    ]
    assert list_deltas(gateway.fetch_events(script.model, coalesceMs=0)) == words


def test_buffered_deltas_are_flushed_while_the_provider_is_idle(gateway, upstream):
    script = upstream.add_script(
        Reply(b"".join(build_frames(API, TextSpec("a", "b", "c"))[:5]), HANG)
    )

    with gateway.open_stream(script.model) as response:
        frame_iterator = iter_frames(response)
        received_frames = read_until(frame_iterator, "text_delta") + read_until(
            frame_iterator, "text_delta"
        )

    assert list_deltas(event for _, event in received_frames) == ["a", "bc"]


def test_partial_arguments_are_sent_only_when_requested(gateway, upstream):
    script = upstream.add_script(
        build_stream_body(API, ToolCallSpec("weather", '{"city": "Os', 'lo", "da', 'ys": 2}'))
    )

    def fetch_partial_arguments(**fields):
        events = gateway.fetch_events(script.model, coalesceMs=0, **fields)
        return [event.get("arguments") for event in events if event["type"] == "toolcall_delta"]

    assert fetch_partial_arguments() == [None] * 3
    assert fetch_partial_arguments(partialArguments=True) == [
        {"city": "Os"},
        {"city": "Oslo"},
        {"city": "Oslo", "days": 2},
    ]


def test_pings_are_sent_while_the_stream_is_idle(start_gateway, upstream):
    gateway = start_gateway("[timeouts]\nping = 0.05")
    script, received = upstream.add_script(Reply(before_headers=HANG)), b""

    with gateway.open_stream(script.model) as response:
        for chunk in response.iter_bytes():
            if (received := received + chunk).count(b"\n\n: ping") == 3:
                break

    assert [event["type"] for event in parse_events(received)] == ["start"]


@pytest.mark.parametrize("final_step", [DROP, RESET, RawBytes(b"not a chunk size\r\n")])
@pytest.mark.parametrize("api", APIS)
def test_a_broken_connection_ends_in_one_error_that_keeps_the_text(
    gateway, upstream, api, final_step
):
    written, is_read = build_frames(api, TextSpec("kept", "lost")), threading.Event()
    before = written[: next(n for n, one in enumerate(written) if b"lost" in one)]
    script = upstream.add_script(Reply(*before, is_read, final_step, HANG), api=api)

    with gateway.open_stream(script.model) as response:
        frame_iterator = iter_frames(response)
        received_frames = read_until(frame_iterator, "text_delta")
        is_read.set()
        terminal = assert_event_grammar([event for _, event in (*received_frames, *frame_iterator)])

    assert terminal["error"]["code"] == "upstream_disconnected"
    assert get_message_text(terminal["message"]) == "kept"


def test_an_anthropic_response_is_complete_after_its_stop_reason(gateway, upstream):
    script = upstream.add_script(Reply(*build_frames(API, TextSpec("Hi"))[:-1], DROP))

    assert assert_event_grammar(gateway.fetch_events(script.model))["reason"] == "stop"


def test_connect_error_names_the_unreachable_provider(start_gateway):
    gateway = start_gateway(OLLAMA_BASE_URL="http://127.0.0.1:1")

    error = assert_event_grammar(gateway.fetch_events("ollama/any"))["error"]

    assert (error["code"], error["provider"]) == ("upstream_error", "ollama")
    assert "127.0.0.1:1" in error["message"]


@pytest.mark.parametrize("api", APIS)
def test_upstream_connection_is_reused(gateway, upstream, api):
    script = upstream.add_script(Reply(build_stream_body(api, TextSpec("Hi")), 0.01), api=api)

    for _ in range(30):
        gateway.fetch_events(script.model)
        if len({request.port for request in script.requests}) < len(script.requests):
            return

    pytest.fail("every request took a new connection")


def test_a_redirect_is_not_followed(gateway, upstream):
    redirect_target = upstream.add_script(build_stream_body(API, TextSpec("Hi")), name="/elsewhere")
    script = upstream.add_script(build_error_reply(307, location=f"{upstream.url}/elsewhere"))

    assert assert_event_grammar(gateway.fetch_events(script.model))["error"]["status"] == 307
    assert not redirect_target.requests


def test_a_key_that_the_provider_quotes_reaches_neither_the_client_nor_the_log(gateway, upstream):
    quoted = f"Bad key {UPSTREAM_KEY}, or upstr*****-key. {'x' * 1950}{UPSTREAM_KEY}"
    script = upstream.add_script(
        build_error_reply(401, {"error": {"message": quoted}}, request_id=UPSTREAM_KEY)
    )

    body = gateway.post(script.model).text

    assert "Bad key [redacted], or [redacted]." in body
    assert "upstr" not in body
    assert UPSTREAM_KEY not in gateway.output


def test_get_takes_the_request_from_the_query(gateway):
    query = {"model": "demo/echo", "prompt": "één twee drie", "max_tokens": "2", "coalesceMs": "0"}

    terminal = assert_event_grammar(
        parse_events(gateway.http.get("/v1/stream", params=query).content)
    )

    assert (terminal["reason"], get_message_text(terminal["message"])) == ("length", "één twee ")


def test_get_takes_a_prompt_that_was_not_percent_encoded(gateway):
    url = f"{gateway.url}/v1/stream?model=demo/echo&prompt=héllo"

    printed = subprocess.check_output([require_executable("curl"), "-s", url], env={})

    assert get_message_text(assert_event_grammar(parse_events(printed))["message"]) == "héllo"


def test_a_client_that_offers_http2_is_served_in_http1(gateway):
    upgrade_headers = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "",
    }

    assert (
        get_message_text(
            assert_event_grammar(gateway.fetch_events("demo/echo", headers=upgrade_headers))[
                "message"
            ]
        )
        == "Hello."
    )


def test_oversized_request_headers_are_rejected(gateway):
    client = socket.create_connection(("127.0.0.1", gateway.port), timeout=30)

    with client, pytest.raises(ConnectionError):
        client.sendall(b"GET /healthz HTTP/1.1\r\nx: " + b"y" * 30_000_000)


def test_chunks_end_with_usage_and_finish_on_post_and_get(gateway):
    posted = gateway.post("demo/echo", path="/v1/stream?format=chunks").content
    fetched = gateway.http.get("/v1/stream?model=demo/echo&prompt=Hello.&format=chunks").content

    assert parse_events(posted) == parse_events(fetched)
    assert [chunk["type"] for chunk in parse_events(posted)] == [
        "block-start",
        "text-delta",
        "block-end",
        "usage",
        "finish",
    ]


def test_the_demo_models_think_call_a_tool_and_take_its_result(gateway):
    messages = [{"role": "user", "content": "Oslo"}]

    first = assert_event_grammar(
        gateway.fetch_events("demo/tools", messages=messages, tools=[WEATHER])
    )
    thinking, call = first["message"]["content"]
    result = {"role": "toolResult", "toolCallId": call["id"], "content": "Snow."}
    history = [*messages, first["message"], result]
    second = assert_event_grammar(
        gateway.fetch_events("demo/tools", messages=history, tools=[WEATHER])
    )

    assert (first["reason"], thinking["type"]) == ("toolUse", "thinking")
    assert (call["name"], call["arguments"]) == ("weather", {"city": "Oslo"})
    assert get_message_text(second["message"]) == "The tool answered: Snow."


def test_complete_returns_the_final_message(gateway, upstream):
    script = upstream.add_script(build_stream_body(API, TextSpec("Hel", "lo")))

    message = gateway.post(script.model, path="/v1/complete").json()

    assert (get_message_text(message), message["stopReason"]) == ("Hello", "stop")
    assert (message["provider"], message["model"]) == (API, script.name)


def test_complete_returns_the_partial_message_with_an_error(gateway):
    response = gateway.post("demo/fail", path="/v1/complete")

    assert (response.status_code, response.json()["error"]["code"]) == (
        502,
        "upstream_disconnected",
    )
    assert get_message_text(response.json()["message"]).startswith("This answer")


@pytest.mark.parametrize(
    ("provider_status", "expected_status"),
    [(400, 400), (401, 502), (403, 502), (429, 429), (500, 502), (529, 503)],
)
def test_complete_maps_a_provider_error_to_an_http_status(
    gateway, upstream, provider_status, expected_status
):
    script = upstream.add_script(build_error_reply(provider_status, retry_after="3"))

    response = gateway.http.post("/v1/complete", content=json.dumps(build_request(script.model)))

    assert (response.status_code, response.headers["retry-after"]) == (expected_status, "3")


def test_a_very_large_request_reaches_the_provider_as_a_small_one_would(gateway, upstream):
    script = upstream.add_script(build_stream_body(APIS[2], TextSpec("Hi")), api=APIS[2])
    turns = [
        {"role": role, "content": f"{number} é\n" * 100}
        for number, role in enumerate(["user", "assistant"] * 1000 + ["user"])
    ]
    body = json.dumps(build_request(script.model, messages=turns, systemPrompt="half \ud83d"))

    for content in (body, body.replace("\\ud83d", "\\ufffd")):
        assert gateway.http.post("/v1/complete", content=content).status_code == 200

    expected = [{"role": "system", "content": "half \ufffd"}, *turns]
    assert [request.body["messages"] for request in script.requests] == [expected] * 2


def test_a_stop_sequence_just_before_the_end_keeps_the_true_usage(gateway, upstream):
    api = "openai-responses"
    *tool_result_text, completed = build_frames(
        api, TextSpec("42. END", " and more"), ToolCallSpec("late", "{")
    )
    script = upstream.add_script(Reply(b"".join(tool_result_text), completed), api=api)

    terminal = assert_event_grammar(gateway.fetch_events(script.model, stop=["other", "END"]))

    message = terminal["message"]
    assert (terminal["reason"], message["stopSequence"]) == ("stop", "END")
    assert [block["text"] for block in message["content"]] == ["42. "]
    assert (message["usage"]["output"], "estimated" in message["usage"]) == (34, False)


@pytest.mark.parametrize("next_step", [HANG, DROP, b"data: {broken\n\n"])
def test_upstream_events_after_a_stop_sequence_are_ignored(gateway, upstream, next_step):
    api = "openai-responses"
    script = upstream.add_script(
        Reply(*build_frames(api, TextSpec("42. END"))[:-1], next_step, HANG), api=api
    )

    terminal = assert_event_grammar(gateway.fetch_events(script.model, stop="END"))

    assert (terminal["reason"], get_message_text(terminal["message"])) == ("stop", "42. ")
    assert terminal["message"]["usage"]["estimated"]


def test_unreported_reasoning_tokens_are_estimated_from_elapsed_time(gateway, upstream):
    api = "openai-responses"
    first, *rest = build_frames(api, TextSpec("42"))[:-1]
    script = upstream.add_script(Reply(first, 2.5, *rest, DROP), api=api, name="gpt-6-sol-slow")

    usage = assert_event_grammar(gateway.fetch_events(script.model, maxTokens=20))["message"][
        "usage"
    ]

    assert (usage["output"], usage["estimated"]) == (21, True)
