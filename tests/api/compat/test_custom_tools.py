"""Free-form `custom` tools on the Chat Completions route."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.compat_translation import translate_request
from tests.support.request_factory import GPT
from tests.support.response_builders import TextSpec, ToolCallSpec, build_stream_body
from tests.support.sdk_clients import USER_MESSAGE, ChatSdkClient, collect_strings
from tests.support.upstream import APIS

GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "SELECT .+"}}
TOOLS = [
    {"type": "custom", "custom": {"name": "run_query", "description": "SQL.", "format": GRAMMAR}},
    *ChatSdkClient.tools,
]
CHOICE = {"type": "custom", "custom": {"name": "run_query"}}
QUERY = 'SELECT "é"\n' * 1000


def get_choice(client, stream, **fields):
    response = client.sdk.chat.completions.create(tools=TOOLS, stream=stream, **fields)
    if not stream:
        return response.choices[0]
    state = ChatCompletionStreamState()
    for chunk in response:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", APIS)
def test_custom_call_round_trip(clients, upstream, api, stream):
    arguments = json.dumps({"input": QUERY})
    calls = (
        ToolCallSpec("run_query", arguments[:9], arguments[9:]),
        ToolCallSpec("weather", '{"city":"Oslo"}'),
    )
    script = upstream.add_script(
        build_stream_body(api, *calls), build_stream_body(api, TextSpec("Done.")), api=api
    )

    choice = get_choice(clients["chat"], stream, model=script.model, messages=[USER_MESSAGE])

    custom, function = (call.to_dict() for call in choice.message.tool_calls)
    assert (choice.finish_reason, custom["type"]) == ("tool_calls", "custom")
    assert custom["custom"] == {"name": "run_query", "input": QUERY}
    assert custom.get("function") is None
    assert json.loads(function["function"]["arguments"]) == {"city": "Oslo"}

    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": text}
        for call, text in ((custom, "3 rows"), (function, "Sunny."))
    ]
    history = [USER_MESSAGE, choice.message.to_dict(), *results]
    get_choice(clients["chat"], stream, model=script.model, messages=history)

    sent = collect_strings(script.requests[1].body)
    assert "3 rows" in sent
    assert sent & {QUERY, json.dumps({"input": QUERY}, ensure_ascii=False, separators=(",", ":"))}


def test_definition_has_the_grammar_and_a_warning():
    prepared = translate_request("chat", GPT, tools=TOOLS, tool_choice=CHOICE)

    assert prepared.body["tool_choice"] == {"type": "function", "name": "run_query"}
    assert prepared.body["tools"][0]["description"].endswith("regex grammar:\n\nSELECT .+")
    assert "not enforced" in prepared.warnings[0]


def test_allowed_tools_can_name_a_custom_tool():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CHOICE]}}

    body = translate_request("chat", GPT, tools=TOOLS, tool_choice=choice).body

    assert [tool["name"] for tool in body["tools"]] == ["run_query"]


@pytest.mark.parametrize("stream", [True, False])
def test_truncated_custom_call_has_no_input(clients, upstream, stream):
    body = build_stream_body(APIS[0], ToolCallSpec("run_query", '{"input":"DELETE FROM users'))
    script = upstream.add_script(body.replace(b'reason": "tool_use', b'reason": "max_tokens'))

    choice = get_choice(clients["chat"], stream, model=script.model, messages=[USER_MESSAGE])

    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].to_dict()["custom"]["input"] == ""
