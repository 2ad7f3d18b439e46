"""Refusals and content filter stops, from each provider API through each vendor's SDK."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.response_builders import (
    TextSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
    encode_frame,
    encode_named_frame,
)
from tests.support.sdk_clients import (
    ChatSdkClient,
    MessagesSdkClient,
    parse_frame_payloads,
)
from tests.support.upstream import APIS, UPSTREAM_KEY, Reply, build_error_reply

# The stop fields of a normal response in each API, and those of a filtered one.
FILTER_STOPS = {
    "anthropic-messages": [
        (b'"end_turn"', b'"refusal"'),
        (b'reason": "tool_use"', b'reason": "refusal"'),
    ],
    "openai-responses": [
        (b"response.completed", b"response.incomplete"),
        (
            b'"status": "completed"',
            b'"status": "incomplete", "incomplete_details": {"reason": "content_filter"}',
        ),
    ],
    "openai-chat": [
        (b'"stop"', b'"content_filter"'),
        (b'reason": "tool_calls"', b'reason": "content_filter"'),
    ],
    "google-generative-ai": [(b'"STOP"', b'"SAFETY"')],
}
CALL_END_EVENTS = ("content_block_stop", "response.output_item.done", "arguments.done")


def create_filtered_reply(api, *blocks, frame_delay=0.0):
    steps = []
    for chunk in build_frames(api, *blocks):
        for normal, filtered in FILTER_STOPS[api]:
            chunk = chunk.replace(normal, filtered)
        steps += [chunk, frame_delay]
    return Reply(*steps)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("text", ["", "First, you"])
@pytest.mark.parametrize("api", APIS)
def test_filter_stop_has_status_200_and_usage(client, upstream, api, text, stream):
    script = upstream.add_script(
        create_filtered_reply(api, *([TextSpec(text)] if text else [])), api=api
    )

    result = client.send_request(script.model, stream=stream)

    assert (result.finish_reason, result.text) == ("filtered", text)
    assert (result.usage["input"], result.usage["output"]) == (12, 34)
    assert len(script.requests) == 1


@pytest.mark.parametrize("stream", [True, False])
def test_gemini_blocked_prompt_is_a_filter_stop(client, upstream, stream):
    blocked = {"promptFeedback": {"blockReason": "OTHER"}, "usageMetadata": {"promptTokenCount": 9}}
    script = upstream.add_script(encode_frame(blocked), api="google-generative-ai")

    result = client.send_request(script.model, stream=stream)

    assert (result.finish_reason, result.text, result.usage["input"]) == ("filtered", "", 9)


@pytest.mark.parametrize("stream", [True, False])
def test_provider_policy_error_stays_an_error(client, upstream, stream):
    error = {"message": "Rejected.", "code": "content_policy_violation"}
    failed = encode_named_frame("response.failed", response={"status": "failed", "error": error})

    for reply in (build_error_reply(400, {"error": error}), failed):
        with pytest.raises(client.errors.BadRequestError, match="Rejected"):
            client.send_request(
                upstream.add_script(reply, api="openai-responses").model, stream=stream
            )


def get_final_message(client, model, stream):
    if not stream:
        return client.sdk.messages.create(**client.build_body(model))
    with client.sdk.messages.stream(**client.build_body(model)) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [True, False])
def test_stop_details_are_passed_on_and_redacted(clients, upstream, stream):
    def get_details(explanation):
        details = {"type": "refusal", "category": "cyber", "explanation": explanation}
        stop = encode_named_frame(
            "message_delta", delta={"stop_reason": "refusal", "stop_details": details}
        )
        script = upstream.add_script(
            Reply(build_frames(APIS[0])[0], stop, encode_named_frame("message_stop"))
        )
        return get_final_message(clients["messages"], script.model, stream).stop_details

    expected = {"type": "refusal", "category": "cyber", "explanation": "Exploit code."}
    assert get_details("Exploit code.").to_dict() == expected
    assert get_details(None).explanation is None
    assert UPSTREAM_KEY not in get_details(f"Key {UPSTREAM_KEY} is flagged.").explanation


@pytest.mark.parametrize("frame_delay", [0.0, 0.06])
@pytest.mark.parametrize(
    ("api", "arguments"),
    [
        *((api, arguments) for api in APIS[:3] for arguments in ("", '{"city":"Os')),
        *((api, '{"city":"Oslo"}') for api in APIS),
    ],
)
def test_filtered_call_is_not_runnable(clients, gateway, upstream, api, arguments, frame_delay):
    reply = create_filtered_reply(api, ToolCallSpec("weather", arguments), frame_delay=frame_delay)
    script = upstream.add_script(reply, api=api)

    def post_request(client):
        return gateway.http.post(client.path, json=client.build_body(script.model, stream=True))

    # Concurrently, so that the frame delays of the three protocols overlap.
    with ThreadPoolExecutor(len(clients)) as executor:
        responses = dict(zip(clients, executor.map(post_request, clients.values()), strict=True))

    for protocol, response in responses.items():
        assert response.status_code == 200, protocol
        assert [event for event in CALL_END_EVENTS if event in response.text] == [], protocol
        if not frame_delay:
            result = clients[protocol].send_request(script.model, stream=False)
            assert (result.finish_reason, result.calls) == ("filtered", []), protocol
    assert parse_frame_payloads(responses["responses"])[-1]["response"]["output"] == []
    assert '"refusal"' in responses["messages"].text
    assert "content_filter" in responses["chat"].text


def test_blocks_before_a_filtered_call_are_kept(client, upstream):
    blocks = (
        TextSpec("Checking."),
        ToolCallSpec("weather", '{"city":"Oslo"}'),
        ToolCallSpec("weather", '{"ci'),
    )
    script = upstream.add_script(create_filtered_reply(APIS[0], *blocks))

    result = client.send_request(script.model, stream=False)

    assert (result.finish_reason, result.text) == ("filtered", "Checking.")
    assert [call[2] for call in result.calls] == [{"city": "Oslo"}]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_openai_refusal_text_stays_a_refusal(client, upstream, api, stream):
    body = build_stream_body(api, TextSpec("I cannot", " help."))
    if api == "openai-chat":
        body = body.replace(b'{"content"', b'{"refusal"')
    else:
        body = body.replace(b'"output_text", "text"', b'"refusal", "refusal"')
        body = body.replace(b"output_text.delta", b"refusal.delta")

    result = client.send_request(upstream.add_script(body, api=api).model, stream=stream)

    (turn,) = result.assistant_items
    if isinstance(client, MessagesSdkClient):
        assert (result.finish_reason, result.text) == ("filtered", "I cannot help.")
    elif isinstance(client, ChatSdkClient):
        assert (result.finish_reason, turn["refusal"]) == ("stop", "I cannot help.")
        assert not turn["content"]
    else:
        assert turn["content"] == [{"type": "refusal", "refusal": "I cannot help."}]
