"""What the provider and the client receive when a request is forwarded."""

import json
import threading

import pytest
from anthropic import Anthropic
from openai import OpenAI

from tests.support.passthrough import (
    ANTHROPIC,
    MESSAGES_ROUTE,
    RESPONSES,
    RESPONSES_ROUTE,
    build_json_reply,
    build_unstreamed_body,
    build_vendor_providers_toml,
    get_warnings,
    parse_named_events,
)
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    build_frames,
    build_stream_body,
    encode_named_frame,
)
from tests.support.upstream import DROP, HANG, UPSTREAM_KEY, Reply, build_error_reply

CONFIG = """
[retry]
max_attempts = 2
base_delay = 0.001
cooldown = 0
[models.to-translated]
targets = ["anthropic/first-forwarded", "openai-chat/second-translated"]
[models.to-forwarded]
targets = ["openai-chat/first-translated", "openai/second-forwarded"]
[models.hedged]
targets = ["anthropic/hedge-loser", "anthropic-2/hedge-winner"]
hedge_after_ms = 50
[models.continued]
targets = ["anthropic/not-continued"]
recovery = "continue"
"""
UNKNOWN_FRAME = encode_named_frame("hologram.delta", beam={"한": [1.5, None, True]})
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}
CODEX_HEADERS = {"x-openai-internal-codex-responses-lite": "true", "session-id": "session-1"}
CODEX_RESPONSE_HEADERS = {"x-codex-turn-state": "state", "x-reasoning-included": "true"}


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream):
    disabled = (
        f'[providers.disabled]\nhost = "anthropic"\nbase_url = "{upstream.url}"\n'
        "passthrough = false\n"
    )
    return start_module_gateway(CONFIG + disabled + build_vendor_providers_toml(upstream))


def build_text_frames(api):
    return build_frames(api, TextSpec("Hel", "lo", " 🌍"))


@pytest.fixture(scope="module")
def pinging_gateway(start_module_gateway, upstream):
    config = CONFIG + build_vendor_providers_toml(upstream)
    return start_module_gateway(config, STREAMWEIR_TIMEOUTS__PING="0.05")


def remove_pings(events):
    return [event for event in events if event["type"] not in ("ping", "response.in_progress")]


@pytest.mark.parametrize("chunk_size", [7, 100_000])
def test_unknown_fields_and_events_pass_both_ways(gateway, upstream, route, chunk_size):
    frames = build_text_frames(route.api)
    stream = b"".join([frames[0], UNKNOWN_FRAME, *frames[1:3], UNKNOWN_FRAME, *frames[3:]])
    chunks = [stream[start : start + chunk_size] for start in range(0, len(stream), chunk_size)]
    reply = Reply(*chunks, headers={route.request_id_header: "req_provider"})
    script, model = route.add_script(upstream, reply)
    fields = {
        route.conversation_field: [{"role": "user", "content": [{"type": "hologram", "n": 2**60}]}],
        "tools": [{"type": "teleport_20990101", "name": "teleport"}],
        "future_field": {"enabled": True},
    }

    response = route.post(gateway, model, **fields)

    assert script.requests[0].body == route.build_body(script.name, **fields)
    assert remove_pings(parse_named_events(response.content)) == parse_named_events(stream)
    assert response.headers[route.request_id_header] == "req_provider"


def test_protocol_headers_are_forwarded_with_the_operators_key(gateway, upstream):
    script, model = MESSAGES_ROUTE.add_script(upstream)
    forwarded = {"anthropic-version": "2023-06-01", "x-claude-code-session-id": "session-1"}
    private = {"x-api-key": "client-key", "cookie": "client-key", "anthropic-workspace-id": "other"}
    headers = forwarded | private | {"anthropic-beta": "one,oauth-2025-04-20,two"}

    MESSAGES_ROUTE.post(gateway, model, headers, "?beta=true&other=1")

    received = script.requests[0]
    assert received.path == "/v1/messages?beta=true"
    assert forwarded.items() <= received.headers.items()
    assert received.headers["anthropic-beta"] == "one,two"
    assert received.headers["x-api-key"] == UPSTREAM_KEY
    assert not {"client-key", "other"} & set(received.headers.values())


def test_codex_headers_are_forwarded_both_ways(gateway, upstream):
    reply = Reply(build_stream_body(RESPONSES, TextSpec("Hi")), headers=CODEX_RESPONSE_HEADERS)
    script, model = RESPONSES_ROUTE.add_script(upstream, reply)

    response = RESPONSES_ROUTE.post(gateway, model, CODEX_HEADERS | {"openai-project": "other"})

    assert CODEX_HEADERS.items() <= script.requests[0].headers.items()
    assert "openai-project" not in script.requests[0].headers
    assert CODEX_RESPONSE_HEADERS.items() <= dict(response.headers).items()


def test_output_limit_that_is_reported_as_an_error_is_a_complete_stream(gateway, upstream, route):
    message = "Could not finish the message because max_tokens or model output limit was reached."
    _, model = route.add_script(upstream, build_error_reply(400, {"error": {"message": message}}))

    events = parse_named_events(route.post(gateway, model).content)

    assert (events[0]["type"], events[-1]["type"]) in [
        ("message_start", "message_stop"),
        ("response.created", "response.incomplete"),
    ]


@pytest.mark.parametrize(
    ("provider", "is_forwarded"),
    [("anthropic-2", True), ("disabled", False), (ANTHROPIC, False)],
)
def test_passthrough_is_the_default_for_the_vendors_host(gateway, upstream, provider, is_forwarded):
    script, _ = MESSAGES_ROUTE.add_script(upstream)

    MESSAGES_ROUTE.post(gateway, f"{provider}/{script.name}", future_field=1)

    assert ("future_field" in script.requests[0].body) == is_forwarded


@pytest.fixture(scope="module")
def short_timeout_gateway(start_module_gateway, upstream):
    config = "[timeouts]\nping = 0.05\nfirst_content = 0.2\n"
    return start_module_gateway(config + build_vendor_providers_toml(upstream))


def test_unstreamed_request_stays_unstreamed_past_the_first_content_timeout(
    short_timeout_gateway, upstream, route
):
    body = build_unstreamed_body(route.api)
    reply = build_json_reply(body, 0.6, **{route.request_id_header: "req_provider"})
    script, model = route.add_script(upstream, reply)

    response = route.post(short_timeout_gateway, model, stream=False)

    assert script.requests[0].body["stream"] is False
    assert script.requests[0].headers["accept"] == "application/json"
    assert response.json() == body
    assert response.headers[route.request_id_header] == "req_provider"


def test_response_in_the_other_format_is_translated(gateway, upstream, route):
    _, streaming_model = route.add_script(upstream)
    _, json_model = route.add_script(upstream, build_json_reply(build_unstreamed_body(route.api)))

    unstreamed = route.post(gateway, streaming_model, stream=False)
    events = parse_named_events(route.post(gateway, json_model).content)

    assert '"text":"Hi"' in json.dumps(unstreamed.json(), separators=(",", ":"))
    assert events[-1]["type"] in ("message_stop", "response.completed")
    assert any(
        event.get("delta") in ("Hi", {"type": "text_delta", "text": "Hi"}) for event in events
    )


def test_frames_are_forwarded_before_the_response_ends(gateway, upstream, route):
    frames, release = build_text_frames(route.api), threading.Event()
    _, model = route.add_script(upstream, Reply(*frames[:4], release, *frames[4:]))

    with gateway.http.stream("POST", route.path, json=route.build_body(model)) as response:
        received = b""
        for chunk in response.iter_bytes():
            received += chunk
            if frames[3] in received:
                release.set()

    assert remove_pings(parse_named_events(received)) == parse_named_events(b"".join(frames))


def test_disconnect_closes_the_providers_connection(gateway, upstream, route):
    script, model = route.add_script(upstream, Reply(*build_text_frames(route.api)[:3], HANG))

    with gateway.http.stream("POST", route.path, json=route.build_body(model)) as response:
        next(response.iter_bytes())

    assert script.requests[0].disconnect_event.wait(10)


def test_stream_truncated_after_any_content_frame_ends_in_the_protocols_error(
    gateway, upstream, route
):
    frames = build_text_frames(route.api)
    error_types = ["error"] if route.api == ANTHROPIC else ["error", "response.failed"]
    # Anthropic's content is complete with its stop reason, one frame before the last.
    for frame_count in range(3, len(frames) - (route.api == ANTHROPIC)):
        script, model = route.add_script(
            upstream, Reply(*frames[:frame_count], frames[frame_count][:30], DROP)
        )

        events = remove_pings(parse_named_events(route.post(gateway, model).content))

        assert events[:frame_count] == parse_named_events(b"".join(frames[:frame_count]))
        assert [event["type"] for event in events[frame_count:]] == error_types
        assert len(script.requests) == 1


def test_lost_message_stop_is_restored(gateway, upstream):
    frames = build_text_frames(ANTHROPIC)
    _, model = MESSAGES_ROUTE.add_script(upstream, Reply(*frames[:-1], DROP))

    response = MESSAGES_ROUTE.post(gateway, model)

    assert parse_named_events(response.content) == parse_named_events(b"".join(frames))


def test_providers_error_event_is_forwarded_without_the_key(gateway, upstream, route):
    error = {"type": "api_error", "message": f"Failed for {UPSTREAM_KEY}.", "future": 1}
    frames = [*build_text_frames(route.api)[:3], encode_named_frame("error", error=error)]
    _, model = route.add_script(upstream, Reply(*frames))

    events = parse_named_events(route.post(gateway, model).content)

    assert events[3]["error"] == error | {"message": "Failed for [redacted]."}
    assert [event["type"] for event in events[4:]] == ["response.failed"] * (route.api == RESPONSES)


def test_malformed_frame_is_not_forwarded(gateway, upstream, route):
    frames = [*build_text_frames(route.api)[:3], b"event: broken\ndata: {not json\n\n"]
    _, model = route.add_script(upstream, Reply(*frames))

    events = parse_named_events(route.post(gateway, model).content)

    assert events[3]["type"] == "error"
    assert "not JSON" in events[3]["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
def test_providers_error_body_status_and_request_id_are_forwarded(gateway, upstream, route, stream):
    body = {"type": "error", "error": {"type": "odd", "message": "No.", "param": "x"}, "more": 1}
    reply = build_error_reply(422, body, **{route.request_id_header: "req_provider"})
    script, model = route.add_script(upstream, reply)

    response = route.post(gateway, model, stream=stream)

    assert (response.status_code, response.json()) == (422, body)
    assert response.headers[route.request_id_header] == "req_provider"
    assert response.headers["x-should-retry"] == "false"
    assert len(script.requests) == 1


def test_last_error_is_forwarded_after_the_retries(gateway, upstream, route):
    script, model = route.add_script(upstream, build_error_reply(529, OVERLOADED))

    response = route.post(gateway, model)

    assert (response.status_code, response.json()) == (529, OVERLOADED)
    assert response.headers["x-should-retry"] == "true"
    assert len(script.requests) == 2


def test_large_and_multiline_frames_are_forwarded(gateway, upstream, route):
    frames = build_text_frames(route.api)
    frames[3:3] = [
        encode_named_frame("hologram.image", data="x" * 3_000_000),
        b'event: hologram.lines\ndata: {"type":\ndata: "hologram.lines"}\n\n',
    ]
    _, model = route.add_script(upstream, Reply(*frames))

    assert b"".join(frames[2:6]) in route.post(gateway, model).content


def test_context_overflow_has_the_phrase_that_triggers_compaction(gateway, upstream):
    error = {"type": "invalid_request_error", "message": "Input is too long for requested model."}
    _, model = MESSAGES_ROUTE.add_script(upstream, build_error_reply(400, {"error": error}))

    response = MESSAGES_ROUTE.post(gateway, model)

    assert response.json()["error"]["message"] == f"prompt is too long: {error['message']}"


def test_rejected_operator_key_is_a_502_without_the_key(gateway, upstream, route):
    body = {"error": {"message": f"Invalid API key {UPSTREAM_KEY}"}}
    _, model = route.add_script(upstream, build_error_reply(401, body))

    response = route.post(gateway, model)

    assert response.status_code == 502
    assert UPSTREAM_KEY not in response.text


def test_retry_forwards_no_frame_of_the_failed_attempt(gateway, upstream, route):
    frames = build_text_frames(route.api)
    failed = frames[0].replace(b'_1"', b'_failed"') + encode_named_frame("error", **OVERLOADED)
    _, model = route.add_script(upstream, failed, b"".join(frames))

    response = route.post(gateway, model)

    assert parse_named_events(response.content) == parse_named_events(b"".join(frames))


def test_pings_keep_a_silent_stream_valid_across_a_retry(pinging_gateway, upstream, route):
    frames, release, received = build_text_frames(route.api), threading.Event(), b""
    _, model = route.add_script(upstream, Reply(frames[0], release, DROP), b"".join(frames))

    with pinging_gateway.http.stream("POST", route.path, json=route.build_body(model)) as response:
        for chunk in response.iter_bytes():
            if (received := received + chunk).count(b"\n\n") >= 2:
                release.set()

    events = parse_named_events(received)
    assert remove_pings(events) == parse_named_events(b"".join(frames))
    assert len(events) > len(frames)
    assert events[0]["type"] == ("ping" if route.api == ANTHROPIC else "response.created")


def test_fallback_from_a_forwarded_to_a_translated_target(gateway, upstream):
    upstream.add_script(build_error_reply(529, OVERLOADED), name="first-forwarded")
    reply = build_stream_body("openai-chat", TextSpec("Translated"))
    upstream.add_script(reply, name="second-translated")
    client = Anthropic(base_url=gateway.url, api_key="unused", max_retries=0)

    with client.messages.stream(model="to-translated", **MESSAGES_ROUTE.default_fields) as stream:
        assert stream.get_final_text() == "Translated"


@pytest.mark.parametrize("delay_seconds", [0, 0.4])
def test_fallback_from_a_translated_to_a_forwarded_target(request, upstream, delay_seconds):
    gateway = request.getfixturevalue("pinging_gateway" if delay_seconds else "gateway")
    failure = Reply(b"{}", status=400, before_headers=delay_seconds)
    upstream.add_script(failure, name="first-translated")
    frames = build_text_frames(RESPONSES)
    script = upstream.add_script(b"".join(frames), name="second-forwarded")

    response = RESPONSES_ROUTE.post(gateway, "to-forwarded", future_field=1)

    events = remove_pings(parse_named_events(response.content))
    assert events[0]["type"] == "response.created"
    assert events[1:] == parse_named_events(b"".join(frames[1:]))
    assert script.requests[0].body["future_field"] == 1


def test_target_that_needs_an_impossible_translation_is_skipped(gateway, upstream):
    translated = upstream.add_script(build_error_reply(500), name="first-translated")
    upstream.add_script(build_stream_body(RESPONSES, TextSpec("Hi")), name="second-forwarded")

    response = RESPONSES_ROUTE.post(gateway, "to-forwarded", previous_response_id="resp_0")

    assert "`previous_response_id` is not supported" in get_warnings(response)[0]
    assert not translated.requests


def test_hedge_forwards_only_the_winner(gateway, upstream):
    frames = build_text_frames(ANTHROPIC)
    upstream.add_script(Reply(frames[0].replace(b"msg_1", b"loser"), HANG), name="hedge-loser")
    upstream.add_script(b"".join(frames), name="hedge-winner")

    response = MESSAGES_ROUTE.post(gateway, "hedged")

    assert b'"loser"' not in response.content
    assert parse_named_events(response.content)[:5] == parse_named_events(b"".join(frames[:5]))


def test_paused_turn_and_failure_are_not_continued(gateway, upstream):
    stream = build_stream_body(ANTHROPIC, ThinkingSpec("Hm", signature="s"), TextSpec("Hi"))
    paused = stream.replace(b"end_turn", b"pause_turn")
    truncated = Reply(*build_text_frames(ANTHROPIC)[:3], DROP)
    script = upstream.add_script(paused, truncated, name="not-continued")
    tools = [{"type": "web_search_20250305", "name": "web_search"}]

    responses = [MESSAGES_ROUTE.post(gateway, "continued", tools=tools) for _ in range(2)]

    assert parse_named_events(responses[0].content) == parse_named_events(paused)
    assert parse_named_events(responses[1].content)[-1]["type"] == "error"
    assert len(script.requests) == 2


def test_token_count_is_the_providers(gateway, upstream):
    script = upstream.add_script(build_json_reply({"input_tokens": 4242}), name="counted")
    client = Anthropic(base_url=gateway.url, api_key="unused", max_retries=0)
    messages = [{"role": "user", "content": [{"type": "hologram"}]}]

    count = client.messages.count_tokens(model="anthropic/counted", messages=messages)

    assert count.input_tokens == 4242
    assert script.requests[0].path == "/v1/messages/count_tokens"
    assert script.requests[0].body == {"model": "counted", "messages": messages}


@pytest.mark.parametrize("reply", [build_error_reply(404), Reply(b"<html>"), Reply(DROP)])
def test_token_count_is_estimated_if_the_provider_has_none(gateway, upstream, reply):
    _, model = MESSAGES_ROUTE.add_script(upstream, reply)

    response = MESSAGES_ROUTE.post(gateway, model, path="/count_tokens")

    assert response.json() == {"input_tokens": 6}


def test_responses_token_count_is_the_providers(gateway, upstream):
    body = {"object": "response.input_tokens", "input_tokens": 77}
    script, model = RESPONSES_ROUTE.add_script(upstream, build_json_reply(body))
    client = OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0)

    assert client.responses.input_tokens.count(model=model, input="Hello").input_tokens == 77
    assert script.requests[0].path == "/v1/responses/input_tokens"
