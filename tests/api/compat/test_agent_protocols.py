"""AG-UI and pi's `streamProxy`, with their real clients and with raw requests."""

import json

import pytest

from streamweir.stream import SSEParser
from tests.support import mixed_turns
from tests.support.key_helpers import PRICES_TOML, build_auth_headers, build_key_toml
from tests.support.response_builders import TextSpec, UsageSpec, build_stream_body
from tests.support.tool_loop import (
    CITIES,
    FINAL_TEXT,
    TRUNCATED_TEXT,
    add_tool_loop_script,
    add_truncated_script,
    assert_tool_loop_requests,
    run_node_client,
)
from tests.support.upstream import ALL_APIS, build_error_reply

CLIENTS = ("ag-ui", "pi-0", "pi-1")
ANTHROPIC = "anthropic-messages"
TEXT_BODY = build_stream_body(ANTHROPIC, TextSpec("Hi."), counts=UsageSpec(input=100, output=99))
USER_MESSAGE = {"id": "1", "role": "user", "content": "Hello."}
IMAGE = {"type": "base64", "media_type": "image/png", "data": mixed_turns.IMAGE_DATA}


def add_truncated_call_script(upstream):
    call = {"index": 0, "id": "call_1", "function": {"name": "weather", "arguments": '{"city":"Os'}}
    chunk = {"choices": [{"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "length"}]}
    body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()
    return upstream.add_script(body, build_error_reply(400), api="openai-chat")


@pytest.fixture(scope="module")
def gateway(all_apis_gateway):
    return all_apis_gateway


@pytest.fixture(scope="module")
def runs(gateway, upstream, tmp_path_factory):
    """The script and the outcome for each (client, scenario), from one Node process."""
    scripts, options = {}, {"search": {"providerTools": [{"type": "webSearch"}]}}
    for client in CLIENTS:
        for api in ALL_APIS:
            scripts[client, api] = add_tool_loop_script(upstream, api)
            scripts[client, f"truncated {api}"] = add_truncated_script(upstream, api)
        scripts[client, "search"] = mixed_turns.add_anthropic_turn_script(upstream)
        scripts[client, "plot"] = mixed_turns.add_gemini_turn_script(upstream)
        scripts[client, "truncated call"] = add_truncated_call_script(upstream)
        scripts[client, "rejected"] = upstream.add_script(build_error_reply(429))
    cases = [[key[0], script.model, options.get(key[1], {})] for key, script in scripts.items()]
    home = tmp_path_factory.mktemp("node")
    outcomes = run_node_client("agent_protocols.js", home, gateway.url, json.dumps(cases))
    return dict(zip(scripts, zip(scripts.values(), outcomes, strict=True), strict=True))


@pytest.fixture(scope="module")
def keyed_gateway(start_module_gateway):
    alias = '[models.fast]\ntargets = ["demo/echo"]\n'
    return start_module_gateway(PRICES_TOML + alias + build_key_toml("app"))


def parse_payloads(response):
    return [json.loads(event.data) for event in SSEParser().feed(response.content)]


def post_ag_ui(gateway, model, messages=(USER_MESSAGE,), **fields):
    body = {"threadId": "t", "runId": "r", "messages": messages, **fields}
    return gateway.http.post("/v1/ag-ui", params={"model": model} if model else {}, json=body)


def post_pi(gateway, model, messages=(USER_MESSAGE,), headers=None, cost=None, **options):
    provider, _, model_id = model.partition("/")
    model_fields = {"provider": provider, "id": model_id, "cost": cost}
    body = {"model": model_fields, "context": {"messages": messages}, "options": options}
    return gateway.http.post("/api/stream", json=body, headers=headers)


@pytest.mark.parametrize("api", ALL_APIS)
@pytest.mark.parametrize("client_name", CLIENTS)
def test_client_runs_a_tool_loop(runs, client_name, api):
    script, outcome = runs[client_name, api]

    assert (outcome["text"], outcome["error"]) == (FINAL_TEXT, None)
    assert outcome["cities"] == list(CITIES)
    assert_tool_loop_requests(script)


@pytest.mark.parametrize("api", ALL_APIS)
@pytest.mark.parametrize("client_name", CLIENTS)
def test_truncated_stream_is_an_error(runs, client_name, api):
    _, outcome = runs[client_name, f"truncated {api}"]

    assert outcome["text"] == TRUNCATED_TEXT
    assert "closed the connection" in outcome["error"]


@pytest.mark.parametrize("client_name", CLIENTS)
def test_call_truncated_by_the_output_limit_is_never_run(runs, client_name):
    _, outcome = runs[client_name, "truncated call"]

    assert outcome["cities"] == []
    # pi 1.x sends the model an error result, and so reaches the second reply.
    assert ("failed with 400" if client_name == "pi-1" else "output limit") in outcome["error"]


@pytest.mark.parametrize("client_name", CLIENTS)
def test_search_turn_is_replayed_exactly(runs, client_name):
    script, outcome = runs[client_name, "search"]

    assert (outcome["text"], outcome["cities"]) == (FINAL_TEXT, ["Oslo"])
    assert mixed_turns.get_replayed_blocks(script) == mixed_turns.ANTHROPIC_BLOCKS


@pytest.mark.parametrize("client_name", CLIENTS)
def test_signed_parts_are_replayed_and_only_pi_loses_the_file(runs, client_name):
    script, _ = runs[client_name, "plot"]

    parts = mixed_turns.GEMINI_PARTS
    expected = parts if client_name == "ag-ui" else [p for p in parts if "inlineData" not in p]
    assert mixed_turns.get_replayed_blocks(script) == expected


def test_ag_ui_message_has_its_citation(runs):
    messages = runs["ag-ui", "search"][1]["messages"]

    [message] = [message for message in messages if "citations" in message.get("metadata", ())]
    [citation] = message["metadata"]["citations"]
    assert message["content"] == mixed_turns.LEADING_TEXT + mixed_turns.CITED_TEXT
    assert message["content"][citation["start"] : citation["end"]] == mixed_turns.CITED_TEXT
    assert citation["url"] == mixed_turns.SOURCE_URL


@pytest.mark.parametrize("client_name", CLIENTS)
def test_client_shows_the_cause_of_a_rejection(runs, client_name):
    error = runs[client_name, "rejected"][1]["error"]

    assert "failed with 429" in error
    assert "rate_limit" in error


def test_ag_ui_context_and_media_reach_the_provider(gateway, upstream):
    script = upstream.add_script(TEXT_BODY)
    source = {"type": "data", "value": mixed_turns.IMAGE_DATA, "mimeType": "image/png"}
    messages = [
        {"id": "1", "role": "developer", "content": "Be brief."},
        {"id": "2", "role": "activity", "activityType": "plan", "content": {"step": 1}},
        {"id": "3", "role": "user", "content": [{"type": "image", "source": source}]},
    ]
    context = [{"description": "Page", "value": "Settings"}]

    post_ag_ui(gateway, script.model, messages, context=context, forwardedProps={"maxTokens": 7})

    body = script.requests[0].body
    assert (body["system"], body["max_tokens"]) == ("Be brief.\n\nPage:\nSettings", 7)
    assert body["messages"] == [{"role": "user", "content": [{"type": "image", "source": IMAGE}]}]


def test_ag_ui_call_id_is_unique_in_its_thread(gateway, upstream):
    script = add_tool_loop_script(upstream, "openai-chat")
    call = {"id": "call_Oslo", "function": {"name": "weather", "arguments": "{}"}}
    messages = [USER_MESSAGE, {"id": "2", "role": "assistant", "toolCalls": [call]}, USER_MESSAGE]

    events = parse_payloads(post_ag_ui(gateway, script.model, messages))

    first_id, second_id = events[-1]["outcome"]["pendingToolCallIds"]
    assert first_id != "call_Oslo"
    assert second_id == "call_Lima"


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        (None, {}, "`model` is required"),
        (None, {"forwardedProps": {"model": 5}}, "model"),
        ("demo/echo", {"resume": [{"interruptId": "1"}]}, "`resume`"),
        ("demo/echo", {"messages": [{"role": "tool", "content": "a"}]}, "`toolCallId`"),
        ("demo/echo", {"messages": [{"role": "user", "content": {}}]}, "`messages[0]`"),
        ("demo/echo", {"messages": [{"role": "user", "content": [{"type": "x"}]}]}, "type 'x'"),
    ],
)
def test_invalid_ag_ui_request_names_its_cause(gateway, model, fields, expected):
    response = post_ag_ui(gateway, model, **fields)

    assert (response.status_code, response.json()["type"]) == (400, "RUN_ERROR")
    assert expected in response.json()["message"]


def test_pi_system_messages_change_the_prompt_and_the_tools(gateway, upstream):
    script = upstream.add_script(TEXT_BODY)
    first_tools = [{"name": "old"}, {"name": "kept"}]
    messages = [
        {"role": "system", "content": "Base.", "sections": {"a": "A."}, "toolsAdded": first_tools},
        {
            "role": "user",
            "content": [{"type": "image", "mimeType": "image/png", "data": IMAGE["data"]}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "Cut"}], "stopReason": "error"},
        {"role": "assistant", "content": [{"type": "text", "text": "A plot."}]},
        {
            "role": "system",
            "content": "",
            "sections": {"a": "B."},
            "toolsRemoved": [{"name": "old"}],
        },
    ]

    post_pi(gateway, script.model, messages, cacheRetention="none")

    body = script.requests[0].body
    assert (body["system"], [tool["name"] for tool in body["tools"]]) == ("Base.\n\nA.", ["kept"])
    assert body["messages"][0]["content"] == [{"type": "image", "source": IMAGE}]
    assert "Cut" not in json.dumps(body)
    assert "is now:\\n\\nB." in json.dumps(body["messages"][2])


def test_pi_cost_uses_the_gateway_price_or_else_the_client_rates(gateway, keyed_gateway, upstream):
    model, rates = upstream.add_script(TEXT_BODY).model, {"input": 1, "output": 2}

    priced = post_pi(keyed_gateway, model, headers=build_auth_headers("app"), cost=rates)
    unpriced = post_pi(gateway, model, cost=rates)

    costs = [parse_payloads(item)[-1]["usage"]["cost"] for item in (priced, unpriced)]
    assert costs == [
        {"input": 0.001, "output": 0.099, "cacheRead": 0, "cacheWrite": 0, "total": 0.1},
        {"input": 0.0001, "output": 0.000198, "cacheRead": 0, "cacheWrite": 0, "total": 0.000298},
    ]


@pytest.mark.parametrize("message", ["prompt is too long: 9 tokens", "Input is too long."])
def test_pi_overflow_error_has_the_compaction_phrase_once(gateway, upstream, message):
    error = {"message": message, "code": "context_length_exceeded"}
    script = upstream.add_script(build_error_reply(400, {"error": error}), api="openai-chat")

    assert post_pi(gateway, script.model).json()["error"].count("prompt is too long") == 1


def test_pi_names_an_alias_with_the_provider_streamweir(keyed_gateway):
    response = post_pi(keyed_gateway, "streamweir/fast", headers=build_auth_headers("app"))

    assert parse_payloads(response)[-1]["reason"] == "stop"


def test_both_routes_follow_the_access_rules(gateway, keyed_gateway):
    cross_site = {"origin": "https://other.example", "sec-fetch-site": "cross-site"}

    assert post_pi(keyed_gateway, "demo/echo").status_code == 401
    assert post_ag_ui(keyed_gateway, "demo/echo").status_code == 401
    assert post_pi(gateway, "demo/echo", headers=cross_site).status_code == 403
