import re
import sys
from pathlib import Path

import pytest

from streamweir.common.errors import ConfigError
from streamweir.runtime import build_config_snapshot
from streamweir.sessions.config_validation import check_session_settings
from streamweir.settings import load_config
from tests.support.session_client import (
    LOOKUP_TOOL,
    SessionClient,
    build_blocks_body,
    build_call_spec,
    build_text_body,
    dump_sent_messages,
    get_error_message,
)
from tests.support.upstream import wait_until

ROOT = Path(__file__).parents[2]
TOOLS = [LOOKUP_TOOL, {"name": "delete_all"}]
HISTORY = [{"role": "user", "content": "Old."}, {"role": "assistant", "content": "Older."}]
FAULTY_HOOKS_SOURCE = """
import time
from streamweir.gateway.hooks import Refusal
from streamweir.stream import StreamRequest

def inject_fault(text):
    if "raise" in text:
        raise ValueError(f"private {text}")
    if "refuse" in text:
        raise Refusal("Not today.")
    if "stall" in text:
        time.sleep(600)
    return 42 if "wrong_type" in text else None

def before_request(request, context):
    if request.model == "demo/fail":
        return request.model_copy(update={"model": "demo/echo"})
    if "Forbidden." in str(request.messages):
        raise Refusal("Not that.")
    if request.stop == ["rebuild"]:
        return StreamRequest(model=request.model, prompt="Rebuilt.", tools=request.tools)
    return inject_fault(request.system_prompt or "")

def after_tool(call, result, context):
    if "corrupt" in result.content:
        return result.model_copy(update={"content": 42})
    return inject_fault(result.content)

before_tool = lambda call, context: inject_fault(call.arguments.get("query", ""))
before_compact = lambda messages, context: f"{len(messages)} in {context.session_id}"
on_event = lambda event, context: time.sleep(600)
"""


@pytest.fixture(scope="module")
def example_gateway(start_module_gateway):
    """Uses the `[hooks]` table from the docstring of examples/hooks.py."""
    config = re.search(r"\[hooks\][^`]*?(?=\"\"\")", (ROOT / "examples/hooks.py").read_text())[0]
    return start_module_gateway(config.replace("examples/", f"{ROOT}/examples/"))


@pytest.fixture(scope="module")
def faulty_gateway(start_module_gateway, tmp_path_factory):
    home = tmp_path_factory.mktemp("faulty")
    (home / "faulty.py").write_text(FAULTY_HOOKS_SOURCE)
    names = ("before_request", "before_tool", "after_tool", "before_compact", "on_event")
    lines = "".join(f'{name} = "faulty:{name}"\n' for name in names)
    return start_module_gateway(f"[hooks]\ntimeout = 1\n{lines}", home=home)


def test_before_request_applies_on_every_route(example_gateway, upstream):
    script = upstream.add_script(build_text_body("Ok"))
    chat_body = {"model": script.model, "messages": HISTORY[:1], "max_tokens": 9999}

    for path in ("/v1/stream", "/v1/complete"):
        example_gateway.post(script.model, path, maxTokens=9999)
    example_gateway.http.get("/v1/stream", params={"model": script.model, "prompt": "Hi"})
    for path in ("/v1/chat/completions", "/v1/messages"):
        example_gateway.http.post(path, json=chat_body)
    SessionClient.create(example_gateway, script.model).send_prompt()

    assert [request.body["max_tokens"] for request in script.requests] == [2000] * 6


def test_prompt_rejected_by_hook_does_not_replace_guard_files(faulty_gateway, upstream):
    edits = [
        build_blocks_body(build_call_spec("edit", text, path="a.py", old_string=text))
        for text in ("new", "old")
    ]
    script = upstream.add_script(*edits)
    guard = {"files": {"a.py": "old"}}
    session = SessionClient.create(
        faulty_gateway, script.model, tools=[{"name": "edit"}], guard=guard
    )

    assert session.send_prompt("Forbidden.", guard={"files": {"a.py": "new"}}).status == "failed"
    run = session.send_prompt()

    assert [event["toolCallId"] for event in run.filter_by_type("guard_triggered")] == ["new"]


def test_request_rebuilt_by_hook_keeps_compat_options(faulty_gateway, upstream):
    script = upstream.add_script(build_text_body("Ok"))
    tools = [{"type": "function", "function": {"name": "lookup"}}]
    chat_body = {"model": script.model, "messages": HISTORY[:1], "tools": tools, "stop": "rebuild"}

    faulty_gateway.http.post(
        "/v1/chat/completions", json=chat_body | {"parallel_tool_calls": False}
    )

    body = script.requests[0].body
    assert "Rebuilt." in str(body["messages"])
    assert body["tool_choice"]["disable_parallel_tool_use"]


def test_example_hooks_reject_change_redact_and_audit(example_gateway, upstream):
    blocks = (
        build_call_spec("delete_all", "a"),
        build_call_spec("lookup", "b", query="x", limit=5000),
    )
    script = upstream.add_script(build_blocks_body(*blocks), build_text_body("Ok"))
    session = SessionClient.create(example_gateway, script.model, tools=TOOLS)

    paused_run = session.send_prompt("#verbatim")
    assert "not allowed" in paused_run.results["a"]["content"]
    assert [call["arguments"] for call in session.fetch_view()["pendingToolCalls"]] == [
        {"query": "x", "limit": 100}
    ]
    result = {"b": "key: sk-0123456789abcdefgh"}
    assert session.send_tool_results(result) == session.send_tool_results(result)

    assert "key: [secret]" in dump_sent_messages(script.requests[1])
    assert "sk-0123" not in str(session.fetch_view())
    assert "word for word" in get_error_message(session.post("compact"), 403)
    audit_log = example_gateway.home / "audit.log"
    wait_until(lambda: audit_log.exists() and f"{session.id} completed 46" in audit_log.read_text())


@pytest.mark.parametrize("fault", ["raise", "refuse", "stall", "wrong_type"])
def test_failing_hook_fails_closed(faulty_gateway, upstream, fault):
    script = upstream.add_script(
        build_blocks_body(
            build_call_spec("lookup", "a", query=fault), build_call_spec("lookup", "b", query="")
        ),
        build_text_body("Ok"),
    )

    get_error_message(
        faulty_gateway.post(script.model, systemPrompt=fault), 403 if fault == "refuse" else 503
    )
    assert (
        SessionClient.create(faulty_gateway, script.model, systemPrompt=fault).send_prompt().status
        == "failed"
    )
    assert not script.requests
    session = SessionClient.create(faulty_gateway, script.model, tools=TOOLS)
    assert [call["id"] for call in session.send_prompt().end_event["pendingToolCalls"]] == ["b"]
    assert session.send_tool_results({"b": f"{fault} unseen"}).results["b"]["isError"]

    assert "unseen" not in dump_sent_messages(script.requests[1])
    assert "private raise" not in faulty_gateway.output


def test_invalid_result_from_hook_is_not_stored(faulty_gateway, upstream):
    script = upstream.add_script(
        build_blocks_body(build_call_spec("lookup", "a", query="")), build_text_body("Ok")
    )
    session = SessionClient.create(faulty_gateway, script.model, tools=TOOLS)
    session.send_prompt()

    assert session.send_tool_results({"a": "corrupt"}).status == "completed"
    assert "withheld" in session.fetch_transcript()[2][1]


def test_prompt_rejected_by_hook_does_not_affect_next_run(faulty_gateway):
    session = SessionClient.create(faulty_gateway, "demo/echo")

    assert session.send_prompt("Forbidden.").end_event["error"]["code"] == "permission"
    assert session.send_prompt("Hello").streamed_text == "Hello"


def test_hooks_can_change_model_and_write_summary(faulty_gateway):
    session = SessionClient.create(faulty_gateway, "demo/fail", messages=HISTORY)

    assert session.post("compact").json()["usage"]["totalTokens"] == 0
    assert session.fetch_view()["summary"] == f"1 in {session.id}"
    assert session.send_prompt("Hello").streamed_text == "Hello"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('[hooks]\nbefore_tool = "no_such_module:f"', "hooks.before_tool"),
        ('[hooks]\non_event = "json.dumps"', "module:name"),
        ('[hooks]\non_event = "json:__name__"', "not a function"),
        ('[[sessions.rules]]\nname = "r"\npattern = "("\nreminder = "x"', "'r' does not compile"),
        ('[mcp_servers.a]\ncommand = "no-such-program --flag"', "no such program"),
        ('[mcp_servers.a]\nurl = "http://127.0.0.1:1"\ntoken_env = "NOT_SET"', "NOT_SET"),
        ("[mcp_servers.a]\ntimeout = 1", "`command` or a `url`"),
    ],
)
def test_invalid_setting_is_named_in_config_error(tmp_path, monkeypatch, text, expected_message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "streamweir.toml").write_text(text)

    with pytest.raises(ConfigError, match=re.escape(expected_message)):
        check_session_settings(load_config())


def test_key_with_an_unknown_mcp_server_is_a_config_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    key_table = f'[keys.a]\nsha256 = "{"0" * 64}"\nmcp_servers = ["web"]'
    (tmp_path / "streamweir.toml").write_text(key_table)

    with pytest.raises(ConfigError, match=re.escape("keys.a.mcp_servers")):
        build_config_snapshot(load_config())
