import base64
import json
import os
from pathlib import Path

import pytest

from tests.support.json_variants import iterate_variants
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.sdk_clients import CLIENTS, SCHEMA, USER_MESSAGE, collect_strings
from tests.support.upstream import APIS

PNG, PDF = (base64.b64encode(data).decode() for data in (b"\x89PNG\r\n", b"%PDF-1.7"))
PNG_URL, PDF_URL = f"data:image/png;base64,{PNG}", f"data:application/pdf;base64,{PDF}"
PHOTO_URL = "https://example.com/photo.png?size=2"
ARGUMENTS = {"city": "Oslo"}
MARKER = {"cache_control": {"type": "ephemeral"}}
CLAUDE = "claude-opus-4-8"


def _build_text_block(text, **fields):
    return {"type": "text", "text": text, **fields}


def _build_source_block(kind, **source):
    return {"type": kind, "source": source}


# The same request in the native format and in each protocol.
NATIVE_REQUEST = {
    "systemPrompt": "Be brief.",
    "messages": [
        {
            "role": "user",
            "content": [
                _build_text_block("Look."),
                {"type": "image", "mimeType": "image/png", "data": PNG},
                {"type": "image", "mimeType": "image/png", "url": PHOTO_URL},
                {"type": "document", "mimeType": "application/pdf", "data": PDF, "name": "a.pdf"},
            ],
        },
        {
            "role": "assistant",
            "content": [
                _build_text_block("Asking."),
                *(
                    {"type": "toolCall", "id": call_id, "name": "weather", "arguments": ARGUMENTS}
                    for call_id in "ab"
                ),
            ],
        },
        *({"role": "toolResult", "toolCallId": call_id, "content": "Sunny."} for call_id in "ab"),
    ],
    "tools": [{"name": "weather", "parameters": SCHEMA}],
    "toolChoice": {"name": "weather"},
    "reasoning": "low",
    "maxTokens": 4096,
    "temperature": 0.5,
    "outputSchema": SCHEMA,
    "cache": "long",
}
FUNCTION_CALL = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
STRICT_FORMAT = {"name": "answer", "schema": SCHEMA, "strict": True}
COMPAT_REQUESTS = {
    "chat": {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {
                "role": "user",
                "content": [
                    _build_text_block("Look."),
                    *(
                        {"type": "image_url", "image_url": {"url": url}}
                        for url in (PNG_URL, PHOTO_URL)
                    ),
                    {"type": "file", "file": {"file_data": PDF_URL, "filename": "a.pdf"}},
                ],
            },
            {
                "role": "assistant",
                "content": "Asking.",
                "tool_calls": [
                    {"id": call_id, "type": "function", "function": FUNCTION_CALL}
                    for call_id in "ab"
                ],
            },
            *(
                {"role": "tool", "tool_call_id": call_id, "content": [_build_text_block("Sunny.")]}
                for call_id in "ab"
            ),
        ],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "reasoning_effort": "low",
        "max_completion_tokens": 4096,
        "response_format": {"type": "json_schema", "json_schema": STRICT_FORMAT},
        "prompt_cache_retention": "24h",
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "Look."},
                    *({"type": "input_image", "image_url": url} for url in (PNG_URL, PHOTO_URL)),
                    {"type": "input_file", "file_data": PDF, "filename": "a.pdf"},
                ],
            },
            {"role": "assistant", "content": [{"type": "output_text", "text": "Asking."}]},
            *({"type": "function_call", "call_id": call_id, **FUNCTION_CALL} for call_id in "ab"),
            *(
                {"type": "function_call_output", "call_id": call_id, "output": "Sunny."}
                for call_id in "ab"
            ),
        ],
        "tool_choice": {"type": "function", "name": "weather"},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 4096,
        "text": {"format": {"type": "json_schema", **STRICT_FORMAT}},
        "prompt_cache_options": {"ttl": "12h"},
    },
    "messages": {
        "system": [
            _build_text_block("x-anthropic-billing-header: cc_version=1;"),
            _build_text_block("Be brief."),
        ],
        "messages": [
            {
                "role": "user",
                "content": [
                    _build_text_block("Look."),
                    _build_source_block("image", type="base64", media_type="image/png", data=PNG),
                    _build_source_block("image", type="url", url=PHOTO_URL),
                    _build_source_block(
                        "document", type="base64", media_type="application/pdf", data=PDF
                    )
                    | {"title": "a.pdf"},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    _build_text_block("Asking."),
                    *(
                        {"type": "tool_use", "id": call_id, "name": "weather", "input": ARGUMENTS}
                        for call_id in "ab"
                    ),
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": call_id,
                        "content": [_build_text_block("Sunny.")],
                    }
                    for call_id in "ab"
                ],
            },
        ],
        "tool_choice": {"type": "tool", "name": "weather"},
        "thinking": {"type": "enabled", "budget_tokens": 3000},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "cache_control": {"type": "ephemeral", "ttl": "1h"},
    },
}


def _build_full_body(protocol, client, model):
    return client.build_body(
        model, tools=list(client.tools), temperature=0.5, **COMPAT_REQUESTS[protocol]
    )


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("protocol", CLIENTS)
def test_upstream_body_equals_that_of_the_native_request(clients, gateway, upstream, protocol, api):
    client, name = clients[protocol], CLAUDE if api == APIS[0] else None
    script = upstream.add_script(build_stream_body(api, TextSpec("{}")), api=api, name=name)

    response = gateway.http.post(client.path, json=_build_full_body(protocol, client, script.model))
    gateway.fetch_events(script.model, **NATIVE_REQUEST)

    assert response.status_code == 200, response.text
    assert script.requests[0].body == script.requests[1].body


REFERENCE = {"type": "item_reference", "id": "msg_1"}


@pytest.mark.parametrize(
    ("protocol", "fields", "expected"),
    [
        ("chat", {"n": 2}, "`n` is not supported"),
        ("chat", {"modalities": ["text", "audio"]}, "`modalities`"),
        ("chat", {"modalities": ["audio"]}, "`modalities`"),
        ("chat", {"functions": [{"name": "f"}]}, "Use `tools`"),
        ("chat", {"logprobs": True}, "`logprobs`"),
        ("chat", {"max_tokens": 0}, "`max_tokens` is not valid"),
        ("chat", {"messages": []}, "nothing to answer"),
        ("chat", {"messages": [{"role": "robot"}]}, "`messages[0].role` is not valid"),
        (
            "chat",
            {"messages": [USER_MESSAGE, {"role": "tool"}]},
            "`messages[1]`: `tool_call_id` is",
        ),
        (
            "chat",
            {"messages": [USER_MESSAGE | {"content": [{"type": "input_audio"}]}]},
            "input_audio",
        ),
        ("responses", {"previous_response_id": "resp_1"}, "`previous_response_id` is not"),
        ("responses", {"background": True}, "`background`"),
        ("responses", {"tools": [{"type": "file_search"}]}, "`tools[0]`: A tool of type 'file_s"),
        ("responses", {"input": [USER_MESSAGE, REFERENCE, USER_MESSAGE]}, "`store: false`"),
        ("responses", {"input": [{"type": "compaction"}]}, "`encrypted_content` is required"),
        (
            "responses",
            {"input": [USER_MESSAGE | {"content": [{"type": "input_file", "file_id": "file-1"}]}]},
            "stores no files",
        ),
        ("messages", {"tools": [{"type": "advisor_20260301", "name": "s"}]}, "advisor_20260301"),
        ("messages", {"mcp_servers": [{"name": "x"}]}, "`mcp_servers`"),
        ("messages", {"container": "c_1"}, "`container`"),
        (
            "messages",
            {
                "messages": [
                    USER_MESSAGE
                    | {"content": [_build_source_block("image", type="file", file_id="f")]}
                ]
            },
            "stores no files",
        ),
    ],
)
def test_unsupported_request_returns_400_naming_the_cause(
    clients, gateway, protocol, fields, expected
):
    client = clients[protocol]

    response = gateway.http.post(client.path, json=client.build_body("demo/echo", **fields))

    assert response.status_code == 400
    assert expected in response.json()["error"]["message"]


def test_cache_markers_stay_on_their_blocks(send_request):
    marker = {"type": "ephemeral", "ttl": "5m"}
    system = [
        _build_text_block("Preamble."),
        _build_text_block("A long manual.", **MARKER),
        _build_text_block("Today is Monday."),
    ]
    user_message = {
        "role": "user",
        "content": [_build_text_block("A long file.", **MARKER), _build_text_block("Sum it up.")],
    }
    tools = [CLIENTS["messages"].tools[0] | MARKER]

    sent = send_request(
        "messages", name=CLAUDE, system=system, messages=[user_message], tools=tools
    )[1].body

    assert [block["text"] for block in sent["system"]] == [block["text"] for block in system]
    blocks = [*sent["tools"], *sent["system"], *sent["messages"][0]["content"], sent]
    assert [item.get("cache_control") for item in blocks] == [
        marker,
        None,
        marker,
        None,
        marker,
        None,
        None,
    ]


def test_claude_caching_is_automatic_only_for_openai_protocols(send_request):
    bodies = {
        item: send_request(item, name=CLAUDE, tools=CLIENTS[item].tools)[1].body for item in CLIENTS
    }

    assert [item for item in CLIENTS if "cache_control" in bodies[item]] == ["chat", "responses"]


def test_item_reference_before_a_call_is_omitted_with_a_warning(send_request):
    call = {"type": "function_call", "call_id": "a", **FUNCTION_CALL}
    output = {"type": "function_call_output", "call_id": "a", "output": "Sunny."}

    body, _ = send_request(
        "responses", input=[USER_MESSAGE, {"id": "rs_1"}, REFERENCE, call, output]
    )

    assert "`item_reference`" in body["warnings"][0]


def test_text_documents_search_results_and_failed_results_are_translated(send_request):
    search_result = {
        "type": "search_result",
        "title": "T",
        "source": "s",
        "content": [_build_text_block("Found.")],
    }
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "is_error": True,
        "content": [search_result],
    }
    document = _build_source_block(
        "document", type="text", media_type="text/plain", data="Déjà vu: yes"
    )
    turn = COMPAT_REQUESTS["messages"]["messages"][1]

    sent = send_request(
        "messages", messages=[USER_MESSAGE, turn, {"role": "user", "content": [result, document]}]
    )

    failed, _, attached = sent[1].body["messages"][2]["content"]
    assert (failed["is_error"], failed["content"]) == (True, "T (s)\n\nFound.")
    assert attached == document


def test_count_tokens_grows_with_the_request_and_calls_no_provider(clients, upstream):
    script, count = upstream.add_script(b""), clients["messages"].sdk.beta.messages.count_tokens

    short, long = (
        count(model=script.model, messages=[USER_MESSAGE], system="word " * words).input_tokens
        for words in (1, 1000)
    )

    assert 0 < short < 20
    assert 1000 <= long - short < 1500
    assert script.requests == []


@pytest.mark.parametrize("protocol", CLIENTS)
@pytest.mark.parametrize("value", [None, "", "x", -1, True, [], {}, [{}], "http://["], ids=repr)
def test_invalid_value_at_any_path_never_returns_5xx(clients, gateway, upstream, protocol, value):
    client = clients[protocol]
    script = upstream.add_script(build_stream_body(APIS[0], TextSpec("{}")), name=CLAUDE)
    valid_body = _build_full_body(protocol, client, script.model)

    for path, body in iterate_variants(valid_body, lambda: [value]):
        response = gateway.http.post(client.path, json=body)

        assert response.status_code in (200, 400, 404), (path, response.text)


RECORDED = sorted(
    path
    for directory in filter(None, [os.environ.get("SHARED_CORPUS")])
    for client in CLIENTS.values()
    for path in Path(directory, "requests", client.api).glob("*.json")
)


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_recorded_request_keeps_its_signatures_and_markers(send_request, path):
    body, api = json.loads(path.read_text(encoding="utf-8"))["body"], path.parent.name
    (protocol,) = (name for name, client in CLIENTS.items() if client.api == api)
    body.pop("model", None)

    _, received = send_request(
        protocol, api, CLAUDE if api == APIS[0] else None, **body | {"stream": False}
    )

    opaque = {text for text in collect_strings(body) if len(text) > 100 and text.split() == [text]}
    assert opaque <= collect_strings(received.body)
    if protocol == "messages":
        markers = (json.dumps(item).count("ephemeral") for item in (body, received.body))
        assert next(markers) == next(markers)


def test_later_system_message_preserves_the_cached_prefix(send_request):
    initial_messages = [{"role": "system", "content": "Be brief."}, USER_MESSAGE]
    later_messages = [
        {"role": "assistant", "content": "Hi."},
        {"role": "system", "content": "Hurry."},
    ]

    sent = send_request("chat", messages=[*initial_messages, *later_messages, USER_MESSAGE])[1].body

    assert sent["system"] == "Be brief."
    assert sent["messages"][2]["content"] == [
        _build_text_block("<system>\nHurry.\n</system>"),
        _build_text_block("Hello."),
    ]


def test_changes_in_mid_conversation_set_the_tools_and_the_effort(send_request):
    added = {"type": "tool_definition", "definition": {"name": "clock", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    update = {"role": "system", "content": changes, "output_config": {"effort": "low"}}
    clock = {"type": "function", "name": "clock"}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [clock]},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
    ]

    for _, received in (
        send_request(
            "messages",
            name=CLAUDE,
            messages=[USER_MESSAGE, update],
            tools=CLIENTS["messages"].tools,
        ),
        send_request(
            "responses", name=CLAUDE, input=[*items, USER_MESSAGE], reasoning={"effort": "high"}
        ),
    ):
        assert [tool["name"] for tool in received.body["tools"]] == ["clock"]
        assert received.body["output_config"] == {"effort": "low"}


def test_tools_inside_a_namespace_count_towards_the_limit(clients, gateway):
    members = [{"type": "function", "name": f"tool_{number}"} for number in range(1025)]
    body = clients["responses"].build_body(
        "demo/echo", tools=[{"type": "namespace", "tools": members}]
    )

    response = gateway.http.post("/v1/responses", json=body)

    assert response.status_code == 413
    assert "limits.tools" in response.text


def test_incrementally_parsed_body_is_forwarded_intact(client, upstream):
    script = upstream.add_script(
        build_stream_body("openai-chat", TextSpec("Read.")), api="openai-chat"
    )
    texts = [f"{number} {'x' * 1000}" for number in range(1501)]
    history = [
        {"role": ("user", "assistant")[number % 2], "content": text}
        for number, text in enumerate(texts)
    ]

    assert client.send_request(script.model, history).text == "Read."
    assert [message["content"] for message in script.requests[0].body["messages"]] == texts


def test_marker_is_not_moved_to_a_system_block_with_the_same_prefix(send_request):
    system = [_build_text_block("Be brief. Be kind."), _build_text_block("Be brief.", **MARKER)]

    sent = send_request("messages", name=CLAUDE, system=system)[1].body["system"]

    assert [(item["text"], "cache_control" in item) for item in sent] == [
        ("Be brief. Be kind.", False),
        ("Be brief.", True),
    ]
