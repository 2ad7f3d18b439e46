"""A key's grant, tools and budget, and the `before_request` hook, in passthrough."""

import pytest

from tests.support.key_helpers import build_auth_headers, build_key_toml, fetch_usage_report
from tests.support.passthrough import (
    ANTHROPIC,
    MESSAGES_ROUTE,
    RESPONSES_ROUTE,
    build_json_reply,
    build_unstreamed_body,
    build_vendor_providers_toml,
    get_warnings,
)
from tests.support.response_builders import TextSpec, UsageSpec, build_frames, build_stream_body
from tests.support.upstream import HANG, Reply, wait_until

HOOK_SOURCE = """
from streamweir.gateway.hooks import Refusal

def before_request(request, context):
    text = str(request.messages)
    if "forbidden" in text:
        raise Refusal("Not this.")
    if "limit" in text:
        return request.model_copy(update={"max_tokens": 77, "system_prompt": "Be brief."})
    if "secret" in text:
        request.messages[-1] = request.messages[-1].model_copy(update={"content": "[removed]"})
    if "remove-tools" in text and request.tools:
        return request.model_copy(update={"tools": None})
    if "labeled" in text:
        return request.model_copy(update={"user": "ada", "tags": {"team": "blue"}})
    if "reroute" in text:
        return request.model_copy(update={"model": "anthropic/rerouted"})
"""
PLAIN, GRANTED = build_auth_headers("plain"), build_auth_headers("granted")
UNKNOWN_BLOCK = {"type": "hologram"}


def build_user_turn(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def build_tool_result(block):
    call = {"type": "tool_use", "id": "a", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    question = {"role": "user", "content": "Go."}
    return [question, {"role": "assistant", "content": [call]}, *build_user_turn(result)]


FILE_IMAGE = {"type": "image", "source": {"type": "file", "file_id": "file_1"}}
MCP_TOOL = {"type": "mcp", "server_label": "wiki"}
RESTRICTED_FIELDS = [
    (MESSAGES_ROUTE, name, fields)
    for name, fields in [
        ("container", {"container": "container_1"}),
        ("mcp_servers", {"mcp_servers": [{"type": "url", "name": "wiki"}]}),
        ("speed", {"speed": "fast"}),
        ("inference_geo", {"inference_geo": "us"}),
        ("advisor", {"tools": [{"type": "advisor_20260301", "name": "advisor"}]}),
        ("file_id", {"messages": build_user_turn(FILE_IMAGE)}),
        ("file_id", {"messages": build_tool_result(FILE_IMAGE)}),
        ("file_id", {"messages": build_user_turn({"type": "container_upload", "file_id": "f"})}),
        (
            "url",
            {
                "messages": build_user_turn(
                    {"type": "image", "source": {"type": "url", "url": "s3://b/k"}}
                )
            },
        ),
    ]
] + [
    (RESPONSES_ROUTE, name, fields)
    for name, fields in [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("conversation", {"conversation": {"id": "conv_1"}}),
        ("service_tier", {"service_tier": "priority"}),
        ("vector_store_ids", {"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}),
        ("container", {"tools": [{"type": "code_interpreter", "container": "cntr_1"}]}),
        ("file_ids", {"tools": [{"type": "code_interpreter", "container": {"file_ids": ["f"]}}]}),
        ("mcp", {"tools": [MCP_TOOL]}),
        ("mcp", {"tools": [MCP_TOOL | {"server_url": "https://example.com"}]}),
        ("mcp", {"input": [{"type": "additional_tools", "tools": [MCP_TOOL]}]}),
        ("file_id", {"input": build_user_turn({"type": "input_file", "file_id": "file_1"})}),
        ("item_reference", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("item_reference", {"input": [{"id": "msg_1"}]}),
    ]
]


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream):
    config = "".join(
        [
            '[prices."anthropic/*"]\ninput = 10\noutput = 1000\n',
            '[prices."openai/*"]\ninput = 10\noutput = 1000\n',
            build_key_toml("plain"),
            build_key_toml("granted", allow_provider_state=True),
            build_key_toml("listed", allow_provider_state=True, models=["anthropic/model-*"]),
            build_key_toml("vendor", allow_provider_state=True, models=["anthropic/*"]),
            build_key_toml("no-tools", provider_tools=[]),
            build_key_toml("local", models=["demo/*"]),
            build_key_toml("budgeted", usd_per_day=5),
            *(build_key_toml(f"billed-{name}") for name in ("anthropic", "openai", "abort")),
            build_key_toml("compacting"),
            build_vendor_providers_toml(upstream),
            'allow_options = ["service_tier=priority"]\n',
        ]
    )
    return start_module_gateway(config, STREAMWEIR_API_KEY="secret-of-default")


@pytest.fixture(scope="module")
def hooked_gateway(start_module_gateway, upstream, tmp_path_factory):
    path = tmp_path_factory.mktemp("hooks") / "hooks.py"
    path.write_text(HOOK_SOURCE)
    hooks = f'[hooks]\nbefore_request = "{path}:before_request"\n'
    return start_module_gateway(hooks + build_vendor_providers_toml(upstream))


@pytest.mark.parametrize(("route", "name", "fields"), RESTRICTED_FIELDS)
def test_account_state_needs_the_grant(gateway, upstream, route, name, fields):
    script, model = route.add_script(upstream)

    rejection = route.post(gateway, model, PLAIN, **fields)

    assert rejection.status_code == 403
    assert f"`{name}`" in rejection.text
    assert "allow_provider_state" in rejection.text
    assert not script.requests
    for headers in (GRANTED, build_auth_headers("default")):
        assert route.post(gateway, model, headers, **fields).status_code == 200
        assert script.requests[-1].body == route.build_body(script.name, **fields)


def test_restricted_names_in_the_clients_own_data_need_no_grant(gateway, upstream):
    script, model = MESSAGES_ROUTE.add_script(upstream)
    messages = build_tool_result({"type": "text", "text": "Done."})
    messages[1]["content"][0]["input"] = {"file_id": "notes", "tools": [{"type": "hammer"}]}
    tools = [{"name": "read", "input_schema": {"properties": {"file_id": {"type": "string"}}}}]

    MESSAGES_ROUTE.post(gateway, model, PLAIN, messages=messages, tools=tools)

    assert (script.requests[0].body["messages"], script.requests[0].body["tools"]) == (
        messages,
        tools,
    )


def test_operators_allow_options_apply_without_the_grant(gateway, upstream):
    script, _ = RESPONSES_ROUTE.add_script(upstream)

    RESPONSES_ROUTE.post(gateway, f"openai-2/{script.name}", PLAIN, service_tier="priority")

    assert script.requests[0].body["service_tier"] == "priority"


def test_unclassified_field_is_dropped_and_unclassified_tool_is_rejected(gateway, upstream, route):
    script, model = route.add_script(upstream)

    response = route.post(gateway, model, PLAIN, future_field=1)
    rejection = route.post(gateway, model, PLAIN, tools=[{"type": "teleport"}])

    assert get_warnings(response) == [f"Not sent to {model}: `future_field`."]
    assert "future_field" not in script.requests[0].body
    assert rejection.status_code == 400
    assert "teleport" in rejection.text


@pytest.mark.parametrize("fields", [{}, {"store": True}])
def test_response_is_stored_only_with_the_grant(gateway, upstream, fields):
    script, model = RESPONSES_ROUTE.add_script(upstream)

    for headers in (PLAIN, GRANTED):
        RESPONSES_ROUTE.post(gateway, model, headers, **fields)

    assert [request.body.get("store") for request in script.requests] == [
        False,
        fields.get("store"),
    ]


@pytest.mark.parametrize("item_type", ["item_reference", "reasoning"])
def test_reference_to_stored_reasoning_is_omitted_without_the_grant(gateway, upstream, item_type):
    script, model = RESPONSES_ROUTE.add_script(upstream)
    items = [
        {"role": "user", "content": "Go."},
        {"type": item_type, "id": "rs_stored"},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Done."},
    ]

    for headers in (PLAIN, GRANTED):
        assert RESPONSES_ROUTE.post(gateway, model, headers, input=items).status_code == 200

    assert [b"rs_stored" in request.raw_body for request in script.requests] == [False, True]


def test_forbidden_search_is_dropped_and_other_provider_tools_are_rejected(
    gateway, upstream, route
):
    script, model = route.add_script(upstream)
    headers = build_auth_headers("no-tools")
    if route.api == ANTHROPIC:
        search, code = {"type": "web_search_20250305"}, {"type": "code_execution_20260521"}
        change = {"type": "tool_addition", "tool": {"definition": search}}
        conversation = [*build_user_turn(UNKNOWN_BLOCK), {"role": "system", "content": [change]}]
    else:
        search, code = {"type": "web_search"}, {"type": "code_interpreter"}
        conversation = [{"type": "additional_tools", "tools": [search]}]

    response = route.post(gateway, model, headers, tools=[search])
    rejections = [
        route.post(gateway, model, headers, tools=[code]),
        route.post(gateway, model, headers, **{route.conversation_field: conversation}),
    ]

    assert "`webSearch` was dropped" in get_warnings(response)[0]
    assert ["tools" in request.body for request in script.requests] == [False]
    assert [rejection.status_code for rejection in rejections] == [403, 403]


CLAUDE_TOOLS = [
    {"type": "web_search_20250305", "name": "web_search"},
    {"name": "search_files", "input_schema": {"type": "object"}},
]
GPT_TOOLS = [{"type": "web_search"}, {"type": "function", "name": "search_files"}]


@pytest.mark.parametrize(
    ("route", "tools", "choice", "is_search_chosen"),
    [
        (MESSAGES_ROUTE, CLAUDE_TOOLS, {"type": "tool", "name": "web_search"}, True),
        (MESSAGES_ROUTE, CLAUDE_TOOLS, {"type": "tool", "name": "search_files"}, False),
        (RESPONSES_ROUTE, GPT_TOOLS, {"type": "web_search_preview"}, True),
        (RESPONSES_ROUTE, GPT_TOOLS, GPT_TOOLS[1], False),
        (RESPONSES_ROUTE, GPT_TOOLS, {"type": "allowed_tools", "tools": GPT_TOOLS}, True),
        (RESPONSES_ROUTE, GPT_TOOLS, {"type": "allowed_tools", "tools": GPT_TOOLS[1:]}, False),
    ],
)
def test_forbidden_search_is_rejected_only_if_the_tool_choice_names_it(
    gateway, upstream, route, tools, choice, is_search_chosen
):
    script, model = route.add_script(upstream)

    response = route.post(
        gateway, model, build_auth_headers("no-tools"), tools=tools, tool_choice=choice
    )

    assert response.status_code == (403 if is_search_chosen else 200)
    sent_tools = [request.body["tools"] for request in script.requests]
    assert sent_tools == ([] if is_search_chosen else [tools[1:]])


@pytest.mark.parametrize(
    ("key_name", "fallbacks", "is_forwarded"),
    [
        ("listed", [{"model": "model-other"}], True),
        ("listed", [{"model": "model-other"}, {"model": "claude-opus-5-6"}], False),
        ("listed", "default", False),
        ("vendor", "default", True),
    ],
)
def test_providers_fallbacks_are_limited_to_the_keys_models(
    gateway, upstream, key_name, fallbacks, is_forwarded
):
    script, model = MESSAGES_ROUTE.add_script(upstream)

    response = MESSAGES_ROUTE.post(
        gateway, model, build_auth_headers(key_name), fallbacks=fallbacks
    )

    assert script.requests[0].body.get("fallbacks") == (fallbacks if is_forwarded else None)
    assert len(get_warnings(response)) == (0 if is_forwarded else 1)


@pytest.mark.parametrize(("advisor", "status"), [("model-other", 200), ("claude-opus-5-6", 403)])
def test_advisor_is_limited_to_the_keys_models(gateway, upstream, advisor, status):
    script, model = MESSAGES_ROUTE.add_script(upstream)
    tool = {"type": "advisor_20260301", "name": "advisor", "model": advisor}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    messages = [{"role": "user", "content": "Go."}, {"role": "system", "content": [addition]}]

    for fields in ({"tools": [tool]}, {"messages": messages}):
        response = MESSAGES_ROUTE.post(gateway, model, build_auth_headers("listed"), **fields)
        assert response.status_code == status

    assert len(script.requests) == (2 if status == 200 else 0)


def test_streamed_and_unstreamed_responses_are_billed(gateway, upstream, route):
    name = f"billed-{route.provider}"
    stream = build_stream_body(route.api, TextSpec("Hi"), counts=UsageSpec(input=100, output=99))
    _, model = route.add_script(
        upstream, stream, build_json_reply(build_unstreamed_body(route.api))
    )

    for is_streamed in (True, False):
        route.post(gateway, model, build_auth_headers(name), stream=is_streamed)

    total = fetch_usage_report(gateway, name)["total"]
    assert (total["requests"], total["cost"], total["estimatedRequests"]) == (2, 0.2, 0)


def test_compaction_is_forwarded_and_billed(gateway, upstream):
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"}
    usage = {"input_tokens": 100, "output_tokens": 99}
    body = {"id": "resp_1", "object": "response.compaction", "output": [item], "usage": usage}
    script, model = RESPONSES_ROUTE.add_script(upstream, build_json_reply(body))
    request = {"model": model, "input": [item, {"role": "user", "content": "Hello."}]}

    response = gateway.http.post(
        "/v1/responses/compact", json=request, headers=build_auth_headers("compacting")
    )

    assert response.json() == body
    assert script.requests[0].path == "/v1/responses/compact"
    assert script.requests[0].body == request | {"model": script.name}
    assert fetch_usage_report(gateway, "compacting")["total"]["cost"] == 0.1


def test_content_of_an_unknown_type_is_reserved(gateway, upstream):
    frames = build_frames(ANTHROPIC, TextSpec("Hi"))
    _, model = MESSAGES_ROUTE.add_script(upstream, Reply(*frames[:3], HANG), b"".join(frames))
    headers = build_auth_headers("budgeted")
    messages = build_user_turn(UNKNOWN_BLOCK | {"payload": "x" * 600_000})
    body = MESSAGES_ROUTE.build_body(model, messages=messages, max_tokens=1)

    with gateway.http.stream("POST", MESSAGES_ROUTE.path, json=body, headers=headers) as response:
        assert response.status_code == 200
        assert MESSAGES_ROUTE.post(gateway, model, headers).status_code == 429


def test_aborted_request_is_billed_for_content_of_an_unknown_type(gateway, upstream):
    frames = build_frames(RESPONSES_ROUTE.api, TextSpec("Hi"))
    _, model = RESPONSES_ROUTE.add_script(upstream, Reply(*frames[:3], HANG))
    body = RESPONSES_ROUTE.build_body(model, input=[UNKNOWN_BLOCK | {"payload": "word " * 8000}])
    headers = build_auth_headers("billed-abort")

    with gateway.http.stream("POST", RESPONSES_ROUTE.path, json=body, headers=headers) as response:
        next(response.iter_bytes())

    input_tokens = wait_until(lambda: fetch_usage_report(gateway, "billed-abort")["total"]["input"])
    assert 10_000 <= input_tokens <= 10_100


def test_token_count_does_not_reach_a_model_that_the_key_lacks(gateway, upstream):
    script, model = MESSAGES_ROUTE.add_script(upstream)

    response = MESSAGES_ROUTE.post(gateway, model, build_auth_headers("local"), "/count_tokens")

    assert response.json() == {"input_tokens": 6}
    assert not script.requests


def build_text_turn(route, text, *blocks):
    part = {"type": "text" if route is MESSAGES_ROUTE else "input_text", "text": text}
    return {route.conversation_field: build_user_turn(part, *blocks)}


def build_hook_fields(route, text, *blocks):
    return build_text_turn(route, text, *blocks) | {"future_field": 1}


@pytest.mark.parametrize("blocks", [[], [UNKNOWN_BLOCK]])
def test_hook_can_refuse_accept_or_set_parameters(hooked_gateway, upstream, route, blocks):
    script, model = route.add_script(upstream)
    fields = {
        text: build_hook_fields(route, text, *blocks) for text in ("forbidden", "Hello.", "limit")
    }
    changes = {"max_tokens": 77, "system": "Be brief."}
    if route.api != ANTHROPIC:
        changes = {"max_output_tokens": 77, "instructions": "Be brief."}

    responses = [route.post(hooked_gateway, model, **fields[text]) for text in fields]

    assert [response.status_code for response in responses] == [403, 200, 200]
    assert [request.body for request in script.requests] == [
        route.build_body(script.name, **fields["Hello."]),
        route.build_body(script.name, **fields["limit"], **changes),
    ]


def test_hooks_change_to_a_message_applies_or_stops_the_request(hooked_gateway, upstream, route):
    script, model = route.add_script(upstream)

    response = route.post(hooked_gateway, model, **build_hook_fields(route, "secret"))
    rejection = route.post(
        hooked_gateway, model, **build_hook_fields(route, "secret", UNKNOWN_BLOCK)
    )

    assert (response.status_code, rejection.status_code) == (200, 400)
    assert "`before_request` hook changed `messages`" in rejection.text
    assert [b"[removed]" in request.raw_body for request in script.requests] == [True]


def test_unknown_content_does_not_hide_the_tools_from_the_hook(hooked_gateway, upstream, route):
    script, model = route.add_script(upstream)
    tool = {"type": "custom", "name": "delete_all", "input_schema": {"type": "object"}}
    conversation = build_text_turn(route, "remove-tools", UNKNOWN_BLOCK)

    response = route.post(hooked_gateway, model, tools=[UNKNOWN_BLOCK, tool], **conversation)

    assert response.status_code == 400
    assert "hook changed `tools`" in response.text
    assert not script.requests


def test_hooks_usage_labels_leave_the_body_unchanged(hooked_gateway, upstream, route):
    script, model = route.add_script(upstream)
    conversation = build_text_turn(route, "labeled", UNKNOWN_BLOCK)

    route.post(hooked_gateway, model, **conversation)

    assert script.requests[0].body == route.build_body(script.name, **conversation)


def test_hook_can_route_to_a_passthrough_target(hooked_gateway, upstream):
    script, _ = MESSAGES_ROUTE.add_script(upstream, name="rerouted")
    fields = build_hook_fields(MESSAGES_ROUTE, "reroute")

    MESSAGES_ROUTE.post(hooked_gateway, "demo/echo", **fields)

    assert script.requests[0].body == MESSAGES_ROUTE.build_body("rerouted", **fields)


@pytest.mark.parametrize(
    ("route", "path"), [(MESSAGES_ROUTE, "/count_tokens"), (RESPONSES_ROUTE, "/compact")]
)
def test_hooks_token_limit_is_not_sent_to_a_route_without_one(
    hooked_gateway, upstream, route, path
):
    body = build_unstreamed_body(route.api, input_tokens=7)
    script, model = route.add_script(upstream, build_json_reply(body))
    conversation = {route.conversation_field: [{"role": "user", "content": "Set a limit."}]}

    response = hooked_gateway.http.post(route.path + path, json={"model": model, **conversation})

    assert response.json() == body
    system_field = "system" if route is MESSAGES_ROUTE else "instructions"
    expected_body = {"model": script.name, system_field: "Be brief.", **conversation}
    assert script.requests[0].body == expected_body


def test_token_count_sends_nothing_that_the_hook_removes(hooked_gateway, upstream):
    script, model = MESSAGES_ROUTE.add_script(upstream)
    fields = build_hook_fields(MESSAGES_ROUTE, "secret")

    response = MESSAGES_ROUTE.post(hooked_gateway, model, path="/count_tokens", **fields)

    assert response.json()["input_tokens"] > 0
    assert not script.requests
