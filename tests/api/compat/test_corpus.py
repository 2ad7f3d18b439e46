"""What each official SDK reads from every provider stream, and what it sends back."""

import json
import re

import pytest

from tests.support.provider_streams import STREAMS, build_reply
from tests.support.response_builders import encode_named_frame
from tests.support.sdk_clients import MessagesSdkClient, build_next_history, collect_strings

_MAX_REQUESTS_PER_CASE = 4
_REFUSAL_TEXT = re.compile(rb'"refusal": ?"[^"]|response\.refusal\.delta')


def _list_replies(path):
    """A paused turn is continued, so an empty response that ends the turn follows it."""
    stream_path = path.with_suffix(".sse")
    if not (stream_path.exists() and b'"pause_turn"' in stream_path.read_bytes()):
        return [build_reply(path)]
    usage = {"input_tokens": 0, "output_tokens": 0}
    final_frames = (
        encode_named_frame("message_start", message={"id": "msg_2", "usage": usage}),
        encode_named_frame("message_delta", delta={"stop_reason": "end_turn"}, usage=usage),
        encode_named_frame("message_stop"),
    )
    return [build_reply(path), b"".join(final_frames)] * _MAX_REQUESTS_PER_CASE


def _assert_result(client, result, expected):
    assert result.finish_reason == expected["finish"]
    assert result.text == expected.get("text", "")
    assert "".join(result.thinking.split()) == "".join(expected.get("thinking", "").split())
    assert len({call[0] for call in result.calls}) == len(result.calls)
    for actual_call, call in zip(
        result.calls, expected.get("toolCalls", []), strict="toolCalls" in expected
    ):
        assert actual_call[1] == call["name"]
        # Anthropic's `input` is always an object. There, only the stop reason shows the truncation.
        if call["arguments"] is not None or not isinstance(client, MessagesSdkClient):
            assert actual_call[2] == call["arguments"]
    usage = expected.get("usage", {})
    assert {name: result.usage[name] for name in usage} == usage


def _is_filter_stop(gateway, script):
    response = gateway.http.post("/v1/stream", json={"model": script.model, "prompt": "Hello."})
    return '"content_filter"' in response.text and '"rawStopReason"' in response.text


def _get_representable_signatures(client, gateway, script, case):
    """The Messages protocol cannot carry the signature of text or of trailing empty thinking."""
    lists = [case["expect"].get("signatures", []), case.get("signaturesAtItemDone", [])]
    expected = lists[1] or lists[0]
    if not (expected and isinstance(client, MessagesSdkClient)):
        return expected
    content = gateway.fetch_events(script.model)[-1]["message"]["content"]
    while len(content) > 1 and not any(map(content[-1].get, ("thinking", "text", "id"))):
        content.pop()
    retained = "".join(block.get("signature", "") for block in content if block["type"] != "text")
    return [signature for signature in expected if signature in retained]


@pytest.mark.parametrize("name", STREAMS)
def test_sdk_result_matches_the_provider_stream(name, client, gateway, upstream):
    path = STREAMS[name]
    case = json.loads(path.read_text(encoding="utf-8"))
    script = upstream.add_script(*_list_replies(path), api=path.parent.name)
    expected = case.get("expect", {"finish": "error"})

    if expected["finish"] == "error" and _is_filter_stop(gateway, script):
        for stream in (True, False):
            _assert_result(
                client,
                client.send_request(script.model, stream=stream),
                expected | {"finish": "filtered"},
            )
        return
    if expected["finish"] == "error":
        for stream in (True, False):
            with pytest.raises(client.errors.APIError) as raised:
                client.send_request(script.model, stream=stream)
            assert raised.value.body, "expected an error body, not a connection error"
        return

    if isinstance(client, MessagesSdkClient) and _REFUSAL_TEXT.search(
        path.with_suffix(".sse").read_bytes()
    ):
        expected = expected | {"finish": "filtered"}
    signatures = _get_representable_signatures(client, gateway, script, case)
    history = [{"role": "user", "content": "Hello."}]
    # Each request includes the previous turn, whose signatures must reach the provider.
    for turn, stream in enumerate((True, False, False)[: 3 if signatures else 2]):
        result = client.send_request(script.model, history, stream=stream)
        _assert_result(client, result, expected)
        if turn and expected["finish"] != "length":
            assert set(signatures) <= collect_strings(script.requests[-1].body)
        history = build_next_history(client, result)
