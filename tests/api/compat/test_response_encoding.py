import json
from itertools import groupby

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from streamweir.api.compat.event_order import BlockSequencer
from streamweir.stream import Text, events
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
    encode_chat_chunk,
)
from tests.support.sdk_clients import (
    ChatSdkClient,
    MessagesSdkClient,
    ResponsesSdkClient,
    parse_frame_payloads,
)
from tests.support.upstream import APIS, Reply

BLOCKS = (
    ThinkingSpec("Hm", "m.", signature="c2ln"),
    TextSpec("Look", "ing."),
    ToolCallSpec("weather", '{"city":', '"Oslo"}'),
    ToolCallSpec("weather"),
)
SDK_TYPES = {
    ChatSdkClient: (ChatCompletionChunk, ChatCompletion),
    ResponsesSdkClient: (ResponseStreamEvent, Response),
    MessagesSdkClient: (RawMessageStreamEvent, Message),
}
PATCH = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar"}}


def _post_request(gateway, client, script, stream=True, **fields):
    return gateway.http.post(
        client.path, json=client.build_body(script.model, stream=stream, **fields)
    )


@pytest.mark.parametrize("api", APIS)
def test_every_frame_and_body_validates_as_the_sdks_type(client, gateway, upstream, api):
    script, (frame_type, body_type) = (
        upstream.add_script(build_stream_body(api, *BLOCKS), api=api),
        SDK_TYPES[type(client)],
    )

    streamed = parse_frame_payloads(_post_request(gateway, client, script))

    assert len(TypeAdapter(list[frame_type]).validate_python(streamed)) > 5
    assert body_type.model_validate(_post_request(gateway, client, script, stream=False).json()).id


def test_chat_chunks_have_the_expected_structure(clients, gateway, upstream):
    script = upstream.add_script(build_stream_body("anthropic-messages", *BLOCKS))

    response = _post_request(gateway, clients["chat"], script)

    assert response.text.endswith("data: [DONE]\n\n")
    *choices, last = [chunk["choices"][0] for chunk in parse_frame_payloads(response)]
    assert choices[0]["delta"]["role"] == "assistant"
    assert {choice["finish_reason"] for choice in choices} == {None}
    assert last["finish_reason"] == "tool_calls"
    call_start = {"type": "function", "function": {"name": "weather", "arguments": ""}}
    assert [call for item in choices for call in item["delta"].get("tool_calls", ())] == [
        {"index": 0, "id": "toolu_2", **call_start},
        {"index": 0, "function": {"arguments": '{"city":'}},
        {"index": 0, "function": {"arguments": '"Oslo"}'}},
        {"index": 1, "id": "toolu_3", **call_start},
        {"index": 1, "function": {"arguments": "{}"}},
    ]


def test_chat_lines_are_shorter_than_64_kib(clients, gateway, upstream):
    long_text = "\x01" * 100_000
    script = upstream.add_script(
        build_stream_body(
            "anthropic-messages", ThinkingSpec(long_text, signature=long_text), TextSpec(long_text)
        )
    )

    lines = _post_request(gateway, clients["chat"], script).content.split(b"\n")

    assert max(map(len, lines)) < 2**16
    assert clients["chat"].send_request(script.model).text == long_text


def test_complete_arguments_are_sent_as_a_delta_after_an_empty_input(clients, gateway, upstream):
    api = "google-generative-ai"
    script = upstream.add_script(
        build_stream_body(api, ToolCallSpec("weather", '{"city":"Oslo"}')), api=api
    )

    _, start, delta, *_ = parse_frame_payloads(_post_request(gateway, clients["messages"], script))

    assert start["content_block"]["input"] == {}
    assert delta["delta"] == {"type": "input_json_delta", "partial_json": '{"city":"Oslo"}'}


@pytest.mark.parametrize("stream", [True, False])
def test_a_late_signature_adds_no_thinking_at_the_end(clients, upstream, stream):
    script = upstream.add_script(
        build_stream_body("openai-chat", TextSpec("Done."), ThinkingSpec(signature="bGF0ZQ")),
        api="openai-chat",
    )

    (turn,) = clients["messages"].send_request(script.model, stream=stream).assistant_items

    assert [block["type"] for block in turn["content"]] == ["text"]


@pytest.mark.parametrize("arguments", ["null", " ", ""])
def test_a_call_with_no_arguments_has_an_empty_object(client, upstream, arguments):
    script = upstream.add_script(
        build_stream_body("openai-chat", ToolCallSpec("weather", arguments)), api="openai-chat"
    )

    assert client.send_request(script.model).calls == [("call_0", "weather", {})]


def test_interleaved_calls_are_sent_sequentially(client, gateway, upstream):
    def encode_call_chunk(index, **function):
        return encode_chat_chunk({"tool_calls": [{"index": index, "function": function}]})

    steps = [encode_call_chunk(0, name="first"), encode_call_chunk(1, name="second")]
    for text in ('{"n":', "{}", "}"):
        steps += [
            0.02,
            *(encode_call_chunk(n, arguments=text.replace("{}", str(n))) for n in (0, 1)),
        ]
    script = upstream.add_script(
        Reply(*steps, encode_chat_chunk({}, "tool_calls")), api="openai-chat"
    )

    calls = client.send_request(script.model).calls
    indexes = []
    for item in parse_frame_payloads(_post_request(gateway, client, script)):
        for call in (
            item["choices"][0]["delta"].get("tool_calls", ()) if "choices" in item else [item]
        ):
            indexes.append(call.get("index", call.get("output_index")))

    assert [call[1:] for call in calls] == [("first", {"n": 0}), ("second", {"n": 1})]
    assert [index for index, _ in groupby(indexes) if index is not None] == [0, 1]


@given(st.lists(st.integers(0, 5), max_size=40), st.permutations(range(6)), st.integers(1, 9))
def test_sequencer_orders_any_interleaving_by_block(deltas, ends, batch_size):
    stream = [events.TextStart(content_index=index) for index in range(6)]
    stream += [events.TextDelta(content_index=item, delta=str(n)) for n, item in enumerate(deltas)]
    stream += [events.TextEnd(content_index=index, block=Text(text="")) for index in ends]
    sequence_blocks = BlockSequencer()

    ordered = [
        item
        for start in range(0, len(stream), batch_size)
        for item in sequence_blocks(stream[start : start + batch_size])
    ]

    assert ordered == sorted(stream, key=lambda event: event.content_index)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [True, False])
def test_custom_tool_is_translated_in_request_and_response(clients, gateway, upstream, api, stream):
    client, patch = clients["responses"], '*** Begin Patch\n+"é"\n*** End Patch'
    tools = [PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: hunk"}}]
    script = upstream.add_script(
        build_stream_body(api, ToolCallSpec("apply_patch", json.dumps({"input": patch}))), api=api
    )

    reply = _post_request(gateway, client, script, stream, tools=tools)
    (item,) = (parse_frame_payloads(reply)[-1]["response"] if stream else reply.json())["output"]
    output = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Applied."}
    _post_request(gateway, client, script, tools=tools, input=[item, output])

    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "apply_patch", patch)
    first, second = (json.dumps(request.body) for request in script.requests)
    assert "start: hunk" in first
    assert "Begin Patch" in second
    assert "Applied." in second


def test_truncated_custom_call_has_empty_input(clients, gateway, upstream):
    truncated_frames = build_frames(
        "openai-chat", ToolCallSpec("apply_patch", '{"input":"*** Begin')
    )[:3]
    script = upstream.add_script(
        Reply(*truncated_frames, encode_chat_chunk({}, "length")), api="openai-chat"
    )

    last = parse_frame_payloads(
        _post_request(gateway, clients["responses"], script, tools=[PATCH])
    )[-1]

    (item,) = last["response"]["output"]
    assert (last["type"], item["status"], item["input"]) == (
        "response.incomplete",
        "incomplete",
        "",
    )


def test_namespaced_tool_call_keeps_its_namespace(clients, upstream):
    client = clients["responses"]
    tools = [{"type": "namespace", "name": "maps", "description": "", "tools": client.tools}]
    script = upstream.add_script(
        build_stream_body("anthropic-messages", ToolCallSpec("maps__weather"))
    )

    result = client.send_request(script.model, tools=tools, stream=False)
    client.send_request(
        script.model,
        [*result.assistant_items, *client.build_tool_results(result.calls)],
        tools=tools,
    )

    assert (result.assistant_items[0]["namespace"], result.assistant_items[0]["name"]) == (
        "maps",
        "weather",
    )
    assert script.requests[1].body["messages"][1]["content"][0]["name"] == "maps__weather"


def test_stop_sequence_sets_the_stop_reason(clients, gateway, upstream):
    api = "openai-responses"
    script = upstream.add_script(build_stream_body(api, TextSpec("One END two")), api=api)

    body = _post_request(gateway, clients["messages"], script, False, stop_sequences=["END"]).json()

    assert body["content"] == [{"type": "text", "text": "One ", "citations": None}]
    assert (body["stop_reason"], body["stop_sequence"]) == ("stop_sequence", "END")


def test_matched_stop_sequence_is_forwarded(clients, gateway, upstream):
    stop_fields = b'"stop_sequence", "stop_sequence": "B"'
    upstream_body = build_stream_body("anthropic-messages", TextSpec("One")).replace(
        b', "stop_sequence": null', b""
    )
    script = upstream.add_script(upstream_body.replace(b'"end_turn"', stop_fields))

    body = _post_request(
        gateway, clients["messages"], script, False, stop_sequences=["A", "B"]
    ).json()

    assert body["stop_sequence"] == "B"


@pytest.mark.parametrize("stream", [True, False])
def test_tools_from_a_client_tool_search_are_sent_upstream(clients, upstream, stream):
    client = clients["responses"]
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    script = upstream.add_script(
        build_stream_body("anthropic-messages", ToolCallSpec("tool_search", '{"query":"sky"}'))
    )

    (call,) = client.send_request(script.model, tools=tools, stream=stream).assistant_items
    search_output = {
        "type": "tool_search_output",
        "call_id": call["call_id"],
        "tools": client.tools * 2,
    }
    client.send_request(script.model, [call, search_output], tools=tools)

    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "sky"})
    sent = script.requests[1].body
    assert [tool["name"] for tool in sent["tools"]] == ["tool_search", "weather"]
    assert "weather" in sent["messages"][-1]["content"][0]["content"]
