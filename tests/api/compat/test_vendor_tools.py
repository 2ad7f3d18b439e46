"""Vendor-defined tools, deferred tools and the agents' requests, across vendors."""

import json

import pytest

from streamweir.common.errors import GatewayError
from tests.support.compat_translation import translate_and_validate, translate_request
from tests.support.provider_streams import CORPUS
from tests.support.request_factory import CHAT, CLAUDE, GEMINI, GPT, ONE_MODEL_PER_API, build_target
from tests.support.response_builders import TextSpec, ToolCallSpec, build_stream_body
from tests.support.sdk_clients import SCHEMA, USER_MESSAGE, collect_strings
from tests.support.sdk_types import check_body
from tests.support.search_streams import ANTHROPIC_BLOCKS, IMAGE_DATA, SEARCH_ITEM, TEXT

NO_SEARCH_MODEL = "deepseek/deepseek-chat"
CLAUDE_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
CODEX_SEARCH = {"type": "web_search", "external_web_access": False}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
DEFERRED_TOOL = {"name": "weather", "input_schema": SCHEMA, "defer_loading": True}
CLAUDE_CLIENT_TOOLS = [
    {"type": "bash_20250124", "name": "bash"},
    {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool", "max_characters": 10},
    {"type": "text_editor_20250124", "name": "str_replace_editor"},
    {"type": "memory_20250818", "name": "memory"},
    {
        "type": "computer_20250124",
        "name": "computer",
        "display_width_px": 8,
        "display_height_px": 6,
    },
]
PROTOCOL_BY_API = {
    "anthropic-messages": "messages",
    "openai-responses": "responses",
    "openai-chat": "chat",
}
SHARED_REQUESTS = [
    path
    for directory in ((CORPUS, CORPUS.parent / "cases") if CORPUS else ())
    for api in PROTOCOL_BY_API
    for path in sorted(directory.glob(f"requests/{api}/*.json"))
]


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
@pytest.mark.parametrize("path", SHARED_REQUESTS, ids=lambda path: path.stem)
def test_recorded_request_translates_to_every_api(path, model):
    body = json.loads(path.read_text())["body"]
    del body["model"]

    prepared = translate_request(PROTOCOL_BY_API[path.parent.name], model, **body)

    # OpenRouter's search tool has no SDK type, and a recorded body may itself not match its SDK.
    is_typed = "openrouter:web_search" not in collect_strings(prepared.body)
    if is_typed and build_target(model).provider.api != path.parent.name:
        check_body(build_target(model), prepared.body)


@pytest.mark.parametrize(
    ("model", "expected"), [(CLAUDE, "web_search"), (GPT, "web_search"), (GEMINI, "googleSearch")]
)
@pytest.mark.parametrize(
    ("protocol", "fields"),
    [
        ("messages", {"tools": [CLAUDE_SEARCH]}),
        (
            "messages",
            {"tools": [CLAUDE_SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
        ),
        ("responses", {"tools": [FUNCTION, CODEX_SEARCH]}),
        ("responses", {"tools": [CODEX_SEARCH], "tool_choice": {"type": "web_search_preview"}}),
        ("chat", {"web_search_options": {}}),
    ],
)
def test_search_is_sent_or_dropped_with_a_warning(protocol, fields, model, expected):
    sent = translate_and_validate(protocol, model, **fields)
    dropped = translate_and_validate(protocol, NO_SEARCH_MODEL, **fields)

    assert expected in json.dumps(sent.body["tools"])
    assert "search" not in json.dumps(dropped.body)
    assert any("webSearch" in warning for warning in dropped.warnings)


def test_search_options_reach_the_own_vendor_and_are_otherwise_reported():
    tools = [CODEX_SEARCH | {"filters": {"allowed_domains": ["example.com"]}}]

    own = translate_request("responses", GPT, tools=tools)
    other = translate_request("responses", CLAUDE, tools=tools, max_tool_calls=3)

    assert (own.body["tools"], own.warnings) == (tools, ())
    assert other.body["tools"][0]["allowed_domains"] == ["example.com"]
    assert other.body["tools"][0]["max_uses"] == 3
    assert other.warnings == ("The `external_web_access` of a tool was not sent.",)


def test_context_management_reaches_only_the_own_vendor():
    edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}

    own, other = (translate_request("messages", m, context_management=edits) for m in (CLAUDE, GPT))

    assert (own.body["context_management"], own.warnings) == (edits, ())
    assert "context_management" not in other.body
    assert "`context_management`" in other.warnings[0]


@pytest.mark.parametrize("tool", CLAUDE_CLIENT_TOOLS, ids=lambda tool: tool["type"])
def test_anthropic_client_tool_is_a_function_for_other_vendors(tool):
    assert translate_request("messages", CLAUDE, tools=[tool]).body["tools"] == [tool]
    for model in (GPT, GEMINI, CHAT):
        declarations = translate_and_validate("messages", model, tools=[tool]).body["tools"]
        assert {tool["name"], "object", "string"} <= collect_strings(declarations)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("name", "arguments", "expected_fields", "output", "expected_result"),
    [
        (
            "apply_patch",
            {"type": "delete_file", "path": "a.txt"},
            {"operation": {"type": "delete_file", "path": "a.txt"}},
            "Deleted.",
            "Deleted.",
        ),
        (
            "local_shell",
            {"command": ["ls"]},
            {"action": {"type": "exec", "env": {}, "command": ["ls"]}},
            "a.txt",
            "a.txt",
        ),
        (
            "shell",
            {"commands": ["ls"]},
            {"action": {"commands": ["ls"]}},
            [{"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}],
            "a.txt\nExit code: 0",
        ),
        (
            "computer",
            {"type": "screenshot"},
            {"action": {"type": "screenshot"}, "pending_safety_checks": []},
            {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{IMAGE_DATA}"},
            IMAGE_DATA,
        ),
    ],
)
def test_openai_client_tool_runs_a_loop_through_claude(
    clients, upstream, name, arguments, expected_fields, output, expected_result, stream
):
    script = upstream.add_script(
        build_stream_body("anthropic-messages", ToolCallSpec(name, json.dumps(arguments))),
        build_stream_body("anthropic-messages", TextSpec("Done.")),
    )
    client, tools = clients["responses"], [{"type": name}]

    (call,) = client.send_request(script.model, stream=stream, tools=tools).assistant_items
    result = {"type": f"{name}_call_output", "call_id": call["call_id"], "output": output}
    client.send_request(script.model, [USER_MESSAGE, call, result], tools=tools)

    assert call == call | expected_fields | {"type": f"{name}_call", "status": "completed"}
    _, assistant_message, result_message = script.requests[-1].body["messages"]
    assert assistant_message["content"][0]["input"] == arguments
    assert expected_result in collect_strings(result_message)


def test_referenced_tool_stays_deferred_only_for_claude():
    reference = [{"type": "tool_reference", "tool_name": "weather"}]
    call = {"type": "tool_use", "id": "toolu_1", "name": "find", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": reference}
    fields = {
        "tools": [{"name": "find", "input_schema": SCHEMA}, DEFERRED_TOOL],
        "messages": [
            USER_MESSAGE,
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ],
    }

    own, other = (
        translate_and_validate("messages", model, **fields).body for model in (CLAUDE, GPT)
    )

    assert own["tools"] == fields["tools"]
    assert own["messages"][-1]["content"][0]["content"] == reference
    assert [(tool["name"], "defer_loading" in tool) for tool in other["tools"]] == [
        ("find", False),
        ("weather", False),
    ]


@pytest.mark.parametrize("model", [CLAUDE, GPT])
@pytest.mark.parametrize(
    ("protocol", "tools"),
    [
        ("messages", [{"type": "tool_search_tool_regex_20251119"}, DEFERRED_TOOL]),
        ("responses", [{"type": "tool_search"}, FUNCTION | {"defer_loading": True}]),
    ],
)
def test_deferred_tool_uses_the_tool_search_of_the_target(protocol, tools, model):
    sent_tools = translate_and_validate(protocol, model, tools=tools).body["tools"]

    assert sum(tool.get("type", "").startswith("tool_search") for tool in sent_tools) == 1
    assert [tool["name"] for tool in sent_tools if tool.get("defer_loading")] == ["weather"]


def test_tool_that_the_client_search_loaded_is_not_deferred():
    namespace = {"type": "namespace", "name": "sky", "description": "Forecasts."}
    search = {"call_id": "call_1", "execution": "client"}
    members = [FUNCTION | {"defer_loading": True}]
    items = [
        USER_MESSAGE,
        {"type": "tool_search_call", "arguments": {"query": "sky"}, **search},
        {"type": "tool_search_output", "tools": [namespace | {"tools": members}], **search},
    ]
    tools = [{"type": "tool_search", "execution": "client", "parameters": SCHEMA}]

    search_tool, loaded = translate_and_validate(
        "responses", CLAUDE, input=items, tools=tools
    ).body["tools"]

    assert (search_tool["name"], loaded["name"]) == ("tool_search", "sky__weather")
    assert "defer_loading" not in loaded
    assert "Forecasts." in loaded["description"]


def test_search_without_an_envelope_is_replayed_only_to_its_vendor():
    messages = [USER_MESSAGE, {"role": "assistant", "content": ANTHROPIC_BLOCKS}, USER_MESSAGE]
    items = [USER_MESSAGE, SEARCH_ITEM, {"role": "assistant", "content": TEXT}, USER_MESSAGE]

    own_messages = translate_and_validate("messages", CLAUDE, messages=messages).body["messages"]
    own_items = translate_and_validate("responses", GPT, input=items).body["input"]
    other = translate_and_validate("messages", GPT, messages=messages).body

    assert own_messages[1]["content"] == ANTHROPIC_BLOCKS
    assert own_items[1] == SEARCH_ITEM
    assert TEXT in collect_strings(other)


def test_paused_turn_is_sent_last_without_a_user_turn():
    messages = [USER_MESSAGE, {"role": "assistant", "content": ANTHROPIC_BLOCKS[:1]}]

    body = translate_request("messages", CLAUDE, messages=messages, tools=[CLAUDE_SEARCH]).body

    assert body["messages"][-1]["content"] == ANTHROPIC_BLOCKS[:1]


@pytest.mark.parametrize(
    ("protocol", "part", "mime_type"),
    [
        (
            "chat",
            {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
            "audio",
        ),
        (
            "chat",
            {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
            "video",
        ),
        ("responses", {"type": "input_audio", "audio_url": "data:audio/wav;base64,AAAA"}, "audio"),
        ("responses", {"type": "input_video", "video_url": "data:video/mp4;base64,AAAA"}, "video"),
    ],
)
def test_audio_and_video_reach_gemini(protocol, part, mime_type):
    history = {
        "input" if protocol == "responses" else "messages": [USER_MESSAGE | {"content": [part]}]
    }

    (sent,) = translate_request(protocol, GEMINI, **history).body["contents"][0]["parts"]

    assert sent["inlineData"]["mimeType"].startswith(mime_type)
    assert sent["inlineData"]["data"] == "AAAA"


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "code_interpreter", "container": "cntr_1"},
        {"type": "code_interpreter", "container": {"type": "auto", "file_ids": ["file_1"]}},
        {"type": "shell", "environment": {"type": "container_auto"}},
        {"type": "image_generation", "input_image_mask": {"file_id": "file_1"}},
    ],
)
def test_tool_with_account_state_is_rejected(tool):
    with pytest.raises(GatewayError, match="is not supported"):
        translate_request("responses", GPT, tools=[tool])
