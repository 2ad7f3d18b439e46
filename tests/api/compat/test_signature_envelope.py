import json
import re

import pytest

from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_stream_body,
    encode_gemini_chunk,
)
from tests.support.sdk_clients import USER_MESSAGE, build_next_history, collect_strings
from tests.support.upstream import APIS, build_error_reply

SIGNATURE = "c2lnbmVk"
GEMINI = "google-generative-ai"
TURN = (
    ThinkingSpec("Hmm.", signature=SIGNATURE),
    TextSpec("Looking."),
    ToolCallSpec("weather", '{"city":"Oslo"}'),
)


def _replay_turn(client, script, stream=True, model=None):
    model = model or script.model
    client.send_request(
        model, build_next_history(client, client.send_request(model, stream=stream))
    )
    return script.requests[-1].body


def _replay_native_turn(gateway, script):
    message = gateway.fetch_events(script.model)[-1]["message"]
    results = [
        {"role": "toolResult", "toolCallId": block["id"], "content": "Sunny."}
        for block in message["content"]
        if block["type"] == "toolCall"
    ]
    gateway.fetch_events(script.model, messages=[USER_MESSAGE, message, *results])
    return script.requests[-1].body


@pytest.mark.parametrize("stream", [True, False])
def test_interleaved_thinking_is_replayed_in_order(client, gateway, upstream, stream):
    blocks = (
        *TURN,
        ThinkingSpec(signature="b21pdHRlZA"),
        TextSpec("And Rome."),
        ToolCallSpec("weather", "{}"),
    )
    script = upstream.add_script(build_stream_body("anthropic-messages", *blocks))

    sent = _replay_turn(client, script, stream)

    assert sent["messages"] == _replay_native_turn(gateway, script)["messages"]
    assert len(sent["messages"][1]["content"]) == 6


@pytest.mark.parametrize("stream", [True, False])
def test_responses_items_are_replayed_with_their_ids_and_phase(clients, gateway, upstream, stream):
    api = "openai-responses"
    upstream_body = build_stream_body(api, *TURN).replace(
        b'"id": "msg_1"', b'"id": "msg_1", "phase": "commentary"'
    )
    script = upstream.add_script(upstream_body, api=api)

    sent = _replay_turn(clients["responses"], script, stream)

    assert sent["input"] == _replay_native_turn(gateway, script)["input"]
    assert {"rs_0", "msg_1", "fc_2", "commentary"} <= collect_strings(sent)
    assert (
        clients["responses"].send_request(script.model).assistant_items[1]["phase"] == "commentary"
    )


@pytest.mark.parametrize("stream", [True, False])
def test_gemini_signature_is_replayed_on_its_call(client, upstream, stream):
    signed = {"functionCall": {"name": "weather", "args": {}}, "thoughtSignature": SIGNATURE}
    plain = {"functionCall": {"name": "weather", "args": {"city": "Rome"}}}
    script = upstream.add_script(encode_gemini_chunk(signed, plain, finish="STOP"), api=GEMINI)

    parts = _replay_turn(client, script, stream)["contents"][1]["parts"]

    assert [part.get("thoughtSignature") for part in parts] == [SIGNATURE, None]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("other_api", APIS)
def test_a_signature_reaches_only_its_own_model(client, upstream, api, other_api):
    origin_script = upstream.add_script(build_stream_body(api, *TURN), api=api)
    other_script = upstream.add_script(
        build_stream_body(other_api, TextSpec("Fine.")), api=other_api
    )

    result = client.send_request(origin_script.model)
    for script in (other_script, origin_script):
        client.send_request(script.model, build_next_history(client, result))

    assert re.fullmatch(r"[\w-]{1,40}", result.calls[0][0])
    assert {"Looking.", "Sunny."} <= collect_strings(other_script.requests[0].body)
    assert not re.search(f"{SIGNATURE}|sw1|Hmm", json.dumps(other_script.requests[0].body))
    assert SIGNATURE in collect_strings(origin_script.requests[1].body)


def test_fallback_signature_has_the_fallback_as_its_origin(client, gateway_with_alias, upstream):
    first = upstream.add_script(build_error_reply(500), name="first")
    second = upstream.add_script(build_stream_body("anthropic-messages", *TURN), name="second")
    client = type(client)(gateway_with_alias.url)

    history = build_next_history(client, client.send_request("either"))
    client.send_request(second.model, history)
    with pytest.raises(client.errors.APIError):
        client.send_request(first.model, history)

    assert SIGNATURE in collect_strings(second.requests[-1].body)
    assert SIGNATURE not in collect_strings(first.requests[-1].body)


@pytest.fixture(scope="module")
def gateway_with_alias(start_module_gateway):
    targets = '["anthropic-messages/first", "anthropic-messages/second"]'
    return start_module_gateway(
        f"[retry]\nmax_attempts = 1\ncooldown = 0\n[models.either]\ntargets = {targets}"
    )


def _build_chat_turn(**fields):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    call |= fields.pop("call", {})
    return [{"role": "assistant", "tool_calls": [call], **fields}]


def _build_messages_turn(block):
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    return [{"role": "assistant", "content": [block, call]}]


REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE}
CALL_ITEM = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
RAW_SIGNATURE_TURNS = [
    (
        "messages",
        "anthropic-messages",
        _build_messages_turn({"type": "thinking", "thinking": "", "signature": SIGNATURE}),
    ),
    (
        "messages",
        "anthropic-messages",
        _build_messages_turn({"type": "redacted_thinking", "data": SIGNATURE}),
    ),
    ("responses", "openai-responses", [REASONING, CALL_ITEM]),
    (
        "chat",
        "openai-chat",
        _build_chat_turn(reasoning_details=[{"type": "reasoning.encrypted", "data": SIGNATURE}]),
    ),
    (
        "chat",
        GEMINI,
        _build_chat_turn(call={"extra_content": {"google": {"thought_signature": SIGNATURE}}}),
    ),
]


@pytest.mark.parametrize(("protocol", "api", "turn"), RAW_SIGNATURE_TURNS)
def test_raw_vendor_signature_is_sent_only_to_that_vendor(clients, upstream, protocol, api, turn):
    client, other_api = clients[protocol], APIS[api == APIS[0]]
    scripts = [
        upstream.add_script(build_stream_body(item, TextSpec("Fine.")), api=item)
        for item in (api, other_api)
    ]

    for script in scripts:
        client.send_request(
            script.model, [USER_MESSAGE, *turn, *client.build_tool_results([("a",)])]
        )

    assert [SIGNATURE in collect_strings(item.requests[0].body) for item in scripts] == [
        True,
        False,
    ]


def test_a_call_whose_signature_was_dropped_gets_geminis_placeholder(clients, upstream):
    client = clients["chat"]
    script = upstream.add_script(
        build_stream_body(GEMINI, TextSpec("Fine.")), api=GEMINI, name="gemini-3.8-flash"
    )

    client.send_request(
        script.model, [USER_MESSAGE, *_build_chat_turn(), *client.build_tool_results([("a",)])]
    )

    assert "skip_thought_signature_validator" in collect_strings(script.requests[0].body)


@pytest.mark.parametrize("token", ["sw1.", "sw1.é.x", "sw1.AAAA.x", "sw1.W10=.x", ""])
def test_malformed_envelope_is_omitted(clients, upstream, token):
    script = upstream.add_script(build_stream_body("anthropic-messages", TextSpec("Fine.")))
    turn = _build_messages_turn({"type": "thinking", "thinking": "Hmm.", "signature": token})

    clients["messages"].send_request(script.model, [USER_MESSAGE, *turn])

    assert [item["type"] for item in script.requests[0].body["messages"][1]["content"]] == [
        "tool_use"
    ]


def test_turn_truncated_during_thinking_is_not_replayed(client, upstream):
    upstream_body = build_stream_body("anthropic-messages", TURN[0]).replace(
        b"end_turn", b"max_tokens"
    )

    sent = _replay_turn(client, upstream.add_script(upstream_body))

    assert [message["role"] for message in sent["messages"]] == ["user"]
