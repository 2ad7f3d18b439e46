"""A request that works only because the gateway repairs it also works in passthrough."""

import json
import random

import pytest

from tests.support.json_variants import iterate_variants
from tests.support.key_helpers import build_auth_headers, build_key_toml
from tests.support.passthrough import (
    ANTHROPIC,
    MESSAGES_ROUTE,
    RESPONSES,
    RESPONSES_ROUTE,
    build_vendor_providers_toml,
    get_warnings,
)
from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_stream_body
from tests.support.upstream import build_error_reply

HEADERS = build_auth_headers("granted")
QUESTION = {"role": "user", "content": "Go."}
CONFIG = """
[retry]
max_attempts = 1
cooldown = 0
[models.two-accounts]
targets = ["anthropic/first-account", "anthropic-2/second-account"]
"""


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream):
    keys = build_key_toml("granted", allow_provider_state=True)
    keys += build_key_toml("plain", usd_per_day=1000, provider_tools=["webFetch"])
    prices = '[prices."*"]\ninput = 0.001\noutput = 0.001\n'
    cloud = (
        '[providers.bedrock]\ncloud = "bedrock"\nregion = "eu-west-1"\n'
        f'base_url = "{upstream.url}/anthropic"\napi_key_env = "UPSTREAM_KEY"\n'
    )
    return start_module_gateway(
        CONFIG + keys + prices + cloud + build_vendor_providers_toml(upstream)
    )


def build_turn(route, signature):
    """A turn with thinking and a call."""
    if route.api == ANTHROPIC:
        thinking = {"type": "thinking", "thinking": "Hm.", "signature": signature}
        call = {"type": "tool_use", "id": "call_1", "name": "read", "input": {}}
        return [{"role": "assistant", "content": [thinking, call]}]
    reasoning = {"type": "reasoning", "id": "rs_0", "summary": [], "encrypted_content": signature}
    call = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "read"}
    return [reasoning, call | {"arguments": "{}"}]


def build_result(route, call_id="call_1"):
    if route.api == ANTHROPIC:
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id}]}
    return {"type": "function_call_output", "call_id": call_id, "output": "Done."}


def post_conversation(gateway, route, model, *items, **fields):
    conversation = {route.conversation_field: [QUESTION, *items]}
    response = route.post(gateway, model, HEADERS, future_field=1, **conversation, **fields)
    assert response.status_code == 200, response.text
    return response


def build_signed_stream(api, signature):
    thinking = ThinkingSpec("Hm.", signature=signature)
    return build_stream_body(api, thinking, ToolCallSpec("read", "{}", id="call_1"))


def test_envelope_is_decoded_for_its_model_and_dropped_for_others(gateway, upstream, route):
    script, model = route.add_script(upstream, build_signed_stream(route.api, "raw-signature"))
    # The script streams although the request does not, so the response is translated.
    body = route.post(gateway, model, HEADERS, stream=False).json()
    turn = body.get("output") or [{"role": "assistant", "content": body["content"]}]
    assert "sw1." in json.dumps(turn)

    for target in (model, f"{route.provider}-2/{script.name}"):
        post_conversation(gateway, route, target, *turn, build_result(route))

    own, foreign = (request.raw_body.decode() for request in script.requests[1:])
    assert '"raw-signature"' in own
    assert "raw-signature" not in foreign
    for text in (own, foreign):
        assert "future_field" in text
        assert "sw1." not in text
        assert "_sw" not in text


def test_raw_signature_is_sent_only_to_the_provider_that_issued_it(gateway, upstream, route):
    signature = f"issued-by-{route.provider}"
    script, model = route.add_script(upstream, build_signed_stream(route.api, signature))
    route.post(gateway, model, HEADERS)
    script.replies = [route.add_script(upstream)[0].replies[0]]
    items = [*build_turn(route, signature), build_result(route)]

    for provider in (route.provider, f"{route.provider}-2", route.api):
        post_conversation(gateway, route, f"{provider}/{script.name}", *items)

    assert script.requests[1].body[route.conversation_field] == [QUESTION, *items]
    for request in script.requests[2:]:
        assert signature.encode() not in request.raw_body
        assert b"fc_1" not in request.raw_body
        assert b"call_1" in request.raw_body


def test_signature_of_unknown_origin_is_not_sent_to_a_fallback(gateway, upstream):
    first = upstream.add_script(build_error_reply(529), name="first-account")
    second, _ = MESSAGES_ROUTE.add_script(upstream, name="second-account")
    items = [*build_turn(MESSAGES_ROUTE, "never-seen"), build_result(MESSAGES_ROUTE)]

    post_conversation(gateway, MESSAGES_ROUTE, "two-accounts", *items)

    assert b"never-seen" in first.requests[0].raw_body
    assert b"never-seen" not in second.requests[0].raw_body


def test_rejected_signature_is_dropped_and_the_turn_succeeds(gateway, upstream, route):
    error = {"message": "messages.1.content.0: Invalid `signature` in `thinking` block"}
    if route.api == RESPONSES:
        message = "The encrypted content for item rs_0 could not be verified."
        error = {"message": message, "code": "invalid_encrypted_content"}
    success = build_stream_body(route.api, TextSpec("Hi"))
    script, model = route.add_script(upstream, build_error_reply(400, {"error": error}), success)

    response = post_conversation(
        gateway, route, model, *build_turn(route, "stale"), build_result(route)
    )

    assert [b"stale" in request.raw_body for request in script.requests] == [True, False]
    assert "Earlier thinking was left out" in get_warnings(response)[0]


def test_unanswered_call_gets_a_result_and_an_orphan_result_is_dropped(gateway, upstream, route):
    script, model = route.add_script(upstream)
    turn = build_turn(route, "valid")

    response = post_conversation(
        gateway, route, model, *turn, build_result(route, "other"), QUESTION
    )

    *history, result, last_message = script.requests[0].body[route.conversation_field]
    assert (history, last_message) == ([QUESTION, *turn], QUESTION)
    assert "call_1" in str(result)
    assert "has no result" in str(result)
    assert len(get_warnings(response)) == 2


BUDGET = {"type": "enabled", "budget_tokens": 2048}
PREFILL = [QUESTION, {"role": "assistant", "content": "Yes, "}]
PAUSED_TURN = [QUESTION, {"role": "assistant", "content": [{"type": "server_tool_use", "id": "s"}]}]
TOOL_LOOP = [QUESTION, *build_turn(MESSAGES_ROUTE, ""), build_result(MESSAGES_ROUTE)]
SYSTEM_MESSAGES = [QUESTION, {"role": "system", "content": "Be brief."}]
TAGGED_TEXT = {"type": "text", "text": "<system>\nBe brief.\n</system>"}
# Each case has the model, the request's fields, and the fields that change. None is a removal.
PARAMETER_CASES = [
    (MESSAGES_ROUTE, *case)
    for case in [
        ("claude-opus-5-6", {"temperature": 0.5, "top_k": 3}, {"temperature": None, "top_k": None}),
        ("claude-sonnet-4-5", {"temperature": 0.5}, {}),
        ("claude-haiku-4-5", {"max_tokens": 999_999}, {"max_tokens": 64_000}),
        ("claude-haiku-4-5", {"max_tokens": None}, {"max_tokens": 64_000}),
        ("claude-sonnet-4-6", {"thinking": BUDGET}, {}),
        (
            "claude-opus-5-6",
            {"thinking": BUDGET},
            {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": "low"},
            },
        ),
        (
            "claude-opus-5-6",
            {"tool_choice": {"type": "tool", "name": "a"}},
            {"tool_choice": {"type": "auto"}},
        ),
        (
            "claude-haiku-4-5",
            {"tool_choice": {"type": "any"}, "thinking": BUDGET},
            {"thinking": None},
        ),
        (
            "claude-opus-5-6",
            {"messages": PREFILL},
            {"messages": [*PREFILL, {"role": "user", "content": "Continue."}]},
        ),
        (
            "claude-haiku-4-5",
            {"messages": PREFILL},
            {"messages": [QUESTION, {"role": "assistant", "content": "Yes,"}]},
        ),
        ("claude-opus-5-6", {"messages": PAUSED_TURN}, {}),
        ("claude-opus-5-6", {"messages": SYSTEM_MESSAGES}, {}),
        (
            "claude-haiku-4-5",
            {"messages": SYSTEM_MESSAGES},
            {"messages": [QUESTION, {"role": "user", "content": [TAGGED_TEXT]}]},
        ),
    ]
] + [
    (RESPONSES_ROUTE, *case)
    for case in [
        ("gpt-6-sol", {"temperature": 0.5}, {"temperature": None}),
        ("gpt-6-sol", {"temperature": 0.5, "reasoning": {"effort": "none"}}, {}),
        ("gpt-6-sol", {"max_output_tokens": 5}, {"max_output_tokens": 16}),
        ("gpt-5.5", {"reasoning": {"effort": "max"}}, {"reasoning": {"effort": "xhigh"}}),
        (
            "gpt-4o",
            {"reasoning": {"effort": "low"}, "include": ["reasoning.encrypted_content"]},
            {"reasoning": None, "include": []},
        ),
    ]
]


@pytest.mark.parametrize(("route", "name", "fields", "changes"), PARAMETER_CASES)
def test_only_what_the_model_rejects_is_changed(gateway, upstream, route, name, fields, changes):
    script, model = route.add_script(upstream, name=name)

    route.post(
        gateway, model, HEADERS | {"anthropic-version": "2023-06-01"}, future_field=1, **fields
    )

    expected = route.build_body(name, future_field=1, **fields | changes)
    assert script.requests[0].body == {
        field: value for field, value in expected.items() if value is not None
    }


def test_thinking_budget_is_dropped_in_a_tool_loop_without_thinking(gateway, upstream):
    script, model = MESSAGES_ROUTE.add_script(upstream, name="claude-haiku-4-5")

    response = MESSAGES_ROUTE.post(gateway, model, HEADERS, messages=TOOL_LOOP, thinking=BUDGET)

    assert b"thinking" not in script.requests[0].raw_body
    assert "middle of a tool loop" in get_warnings(response)[0]


def test_field_and_schema_that_the_provider_rejects_are_repaired(gateway, upstream):
    messages = ["Unknown parameter: 'future_field'.", "Invalid schema for function 'list'."]
    script, model = RESPONSES_ROUTE.add_script(
        upstream,
        *(build_error_reply(400, {"error": {"message": message}}) for message in messages),
        build_stream_body(RESPONSES, TextSpec("Hi")),
    )
    schema = {"type": "object", "properties": {"names": {"type": "array"}}}
    tools = [{"type": "function", "name": "list", "parameters": schema}, {"type": "web_search"}]

    response = post_conversation(gateway, RESPONSES_ROUTE, model, tools=tools)

    body = script.requests[2].body
    assert "future_field" not in body
    assert body["tools"][0]["parameters"]["properties"]["names"] == {"type": "array", "items": {}}
    assert body["tools"][1] == tools[1]
    assert len(get_warnings(response)) == 2


@pytest.mark.parametrize(
    ("unknown_betas", "expected_headers"),
    [
        ([], ["one,two,three"]),
        (["two"], ["one,two,three", "one,three"]),
        (["one", "two"], ["one,two,three", "two,three", None]),
    ],
)
def test_cloud_gets_the_betas_until_it_rejects_them(
    gateway, upstream, unknown_betas, expected_headers
):
    def build_reply(received):
        for beta in unknown_betas:
            if beta in received.headers.get("anthropic-beta", ""):
                message = f"Unexpected value(s) `{beta}` for the `anthropic-beta` header."
                return build_error_reply(400, {"error": {"message": message}})
        return build_stream_body(ANTHROPIC, TextSpec("Hi"))

    script, _ = MESSAGES_ROUTE.add_script(upstream, build_reply)
    headers = HEADERS | {"anthropic-beta": "one,two,three"}

    response = MESSAGES_ROUTE.post(gateway, f"bedrock/{script.name}", headers)

    assert len(get_warnings(response)) == len(unknown_betas)
    assert [item.headers.get("anthropic-beta") for item in script.requests] == expected_headers
    assert script.requests[-1].body == MESSAGES_ROUTE.build_body(script.name)


def test_beta_that_a_cloud_lacks_is_dropped_with_its_field(gateway, upstream):
    def build_reply(received):
        if "anthropic-beta" in received.headers:
            return build_error_reply(400, {"message": "invalid beta flag"})
        if "context_management" in received.body:
            message = "context_management: Extra inputs are not permitted"
            return build_error_reply(400, {"error": {"message": message}})
        return build_stream_body(ANTHROPIC, TextSpec("Hi"))

    script, _ = MESSAGES_ROUTE.add_script(upstream, build_reply)
    headers = HEADERS | {"anthropic-beta": "context-management"}

    response = MESSAGES_ROUTE.post(
        gateway, f"bedrock/{script.name}", headers, context_management={}
    )

    assert len(get_warnings(response)) == 2
    assert len(script.requests) == 3


EMPTY_CITATION = {"type": "char_location", "start_char_index": 0, "end_char_index": 0}


@pytest.mark.parametrize(
    ("route", "name", "part", "message_fields"),
    [
        (MESSAGES_ROUTE, "files", {"type": "text"}, {"files": [{"data": "aGk="}]}),
        (MESSAGES_ROUTE, "citations", {"type": "text", "citations": [EMPTY_CITATION]}, {}),
        (RESPONSES_ROUTE, "citations", {"type": "output_text", "citations": [{"start": 0}]}, {}),
    ],
)
def test_extra_field_of_a_translated_response_is_not_forwarded(
    gateway, upstream, route, name, part, message_fields
):
    script, model = route.add_script(upstream)
    question = {"role": "user", "content": "Go."}
    answer = {"role": "assistant", "content": [part | {"text": "Answer."}], **message_fields}

    route.post(gateway, model, HEADERS, **{route.conversation_field: [question, answer, question]})

    assert b"Answer." in script.requests[0].raw_body
    assert name.encode() not in script.requests[0].raw_body


def test_invalid_tool_name_is_translated_in_both_directions(gateway, upstream, route):
    def call_first_tool(received):
        return build_stream_body(route.api, ToolCallSpec(received.body["tools"][0]["name"], "{}"))

    script, model = route.add_script(upstream, call_first_tool)
    tool = {"input_schema": {}} if route.api == ANTHROPIC else {"type": "function"}

    response = post_conversation(gateway, route, model, tools=[tool | {"name": "files.read"}])

    assert b"files.read" not in script.requests[0].raw_body
    assert '"files.read"' in response.text


def test_value_of_any_type_in_any_field_is_never_an_internal_error(gateway, upstream, route):
    name = "claude-haiku-4-5" if route.api == ANTHROPIC else "gpt-5.5"
    _, model = route.add_script(upstream, name=name)
    text = {"type": "text" if route.api == ANTHROPIC else "input_text", "text": "Hi"}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    conversation = [
        {
            "role": "user",
            "content": [text, image, {"type": "input_file", "file_url": "https://a/b"}],
        },
        *build_turn(route, "valid"),
        build_result(route),
        {"role": "system", "content": [text]},
        {"role": "assistant", "content": [text]},
    ]
    parameters = {"thinking": BUDGET, "output_config": {"effort": "low"}, "system": [text]}
    if route.api == RESPONSES:
        parameters = {"reasoning": {"effort": "low"}, "max_output_tokens": 20, "include": ["a"]}
    tools = [{"type": "web_search"}, {"type": "custom", "name": "read", "input_schema": {}}]
    body = route.build_body(model, tools=tools, tool_choice={"type": "any"}, temperature=1)
    body = body | parameters | {route.conversation_field: conversation}
    generator = random.Random(16)
    values = [None, True, -1, 1e300, "", "x", [], [None], {}, {"type": []}]

    for path, variant in iterate_variants(body, lambda: generator.sample(values, 3)):
        headers = build_auth_headers(generator.choice(["granted", "plain"]))
        response = gateway.http.post(route.path, json=variant, headers=headers)
        assert response.status_code in (200, 400, 403, 404), (path, variant, gateway.output[-2000:])
