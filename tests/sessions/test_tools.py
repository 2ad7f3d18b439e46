import json

import pytest

from tests.support.response_builders import ThinkingSpec, ToolCallSpec, build_frames
from tests.support.session_client import (
    API,
    LOOKUP_TOOL,
    SessionClient,
    assert_calls_have_results,
    build_blocks_body,
    build_call_spec,
    build_text_body,
    dump_sent_messages,
    get_content_text,
)
from tests.support.upstream import DROP, HANG, Reply, build_error_reply, wait_until


def test_server_and_client_tools_share_a_run_across_providers(session_gateway, upstream):
    thinking = ThinkingSpec("Both.", signature="only-for-the-first")
    first = upstream.add_script(
        build_blocks_body(
            thinking,
            build_call_spec("add", "a", a=2, b=3),
            build_call_spec("lookup", "b", query="x"),
        )
    )
    second = upstream.add_script(build_text_body("Five", api="openai-chat"), api="openai-chat")
    session = SessionClient.create(
        session_gateway, first.model, tools=[LOOKUP_TOOL], mcpServers=["web"]
    )

    paused_run = session.send_prompt()
    assert session.patch(model=second.model).status_code == 200
    finished_run = session.send_tool_results({"b": "found"})

    assert [event for event in paused_run if event["type"].startswith("tool_")] == [
        {"type": "tool_execution_start", "toolCallId": "a", "toolName": "add"}
        | {"arguments": {"a": 2, "b": 3}},
        {"type": "tool_execution_update", "toolCallId": "a"}
        | {"progress": 1, "total": 2, "message": "halfway"},
        {"type": "tool_execution_end", "toolCallId": "a", "toolName": "add"}
        | {"result": "5", "isError": False},
    ]
    assert [call["id"] for call in paused_run.end_event["pendingToolCalls"]] == ["b"]
    assert (finished_run.status, finished_run.streamed_text) == ("completed", "Five")
    replayed = second.requests[0].body["messages"]
    assert [message["content"] for message in replayed if message["role"] == "tool"] == [
        "5",
        "found",
    ]
    assert "only-for-the-first" not in dump_sent_messages(second.requests[0])
    assert "halfway" not in session_gateway.output


def run_tool_calls(server, upstream, *blocks, **options):
    script = upstream.add_script(build_blocks_body(*blocks), build_text_body("Done"))
    session = SessionClient.create(server, script.model, **options)
    run = session.send_prompt()
    assert run.status == "completed"
    assert_calls_have_results(session.fetch_view())
    return run.results


def test_server_calls_run_concurrently(session_gateway, upstream):
    blocks = [build_call_spec("wait_at_barrier", id, barrier_name="here") for id in "ab"]

    results = run_tool_calls(session_gateway, upstream, *blocks, mcpServers=["web"])

    assert [result["content"] for result in results.values()] == ["passed", "passed"]


def test_tool_failures_become_error_results_and_run_continues(session_gateway, upstream, tmp_path):
    results = run_tool_calls(
        session_gateway,
        upstream,
        build_call_spec("lokup", "unknown", query="x"),
        build_call_spec("lookup", "client", query=1),
        build_call_spec("add", "server", a=1),
        build_call_spec("fail", "failed"),
        build_call_spec("hang", "slow", status_file=str(tmp_path / "status")),
        tools=[LOOKUP_TOOL],
        mcpServers=["strict"],
    )

    assert all(result["isError"] for result in results.values())
    assert "Did you mean `lookup`" in results["unknown"]["content"]
    assert "$.query: 1 is not of type 'string'" in results["client"]["content"]
    assert "'b' is a required property" in results["server"]["content"]
    assert results["slow"]["content"] == "The tool timed out after 3 s."


def test_result_is_size_limited_and_may_contain_image(session_gateway, upstream):
    blocks = (
        build_call_spec("generate_text", "big", size=5000),
        build_call_spec("get_image", "image"),
    )

    results = run_tool_calls(session_gateway, upstream, *blocks, mcpServers=["strict"])

    assert results["big"]["content"] == "é" * 500 + "\n[The result was cut off at 1001 bytes.]"
    assert results["image"]["content"][0]["mimeType"] == "image/png"


def test_stdio_server_gets_no_provider_key_and_is_restarted_after_exit(session_gateway, upstream):
    script = upstream.add_script(
        build_blocks_body(build_call_spec("exit_process", "a")),
        build_blocks_body(build_call_spec("list_variables", "b")),
        build_text_body("Done"),
    )

    results = (
        SessionClient.create(session_gateway, script.model, mcpServers=["local"])
        .send_prompt()
        .results
    )

    assert results["a"]["isError"]
    names = results["b"]["content"].split()
    assert "CONFIGURED_VARIABLE" in names
    assert "UPSTREAM_KEY" not in names


def test_duplicate_tool_name_gets_server_prefix(session_gateway, upstream):
    options = {"tools": [{"name": "add"}], "mcpServers": ["web"]}

    results = run_tool_calls(
        session_gateway, upstream, build_call_spec("web__add", "a", a=1, b=1), **options
    )

    assert results["a"]["content"] == "2"


def test_unreachable_server_fails_run_before_model_request(session_gateway, upstream):
    script = upstream.add_script(build_text_body("Never"))

    run = SessionClient.create(session_gateway, script.model, mcpServers=["gone"]).send_prompt()

    assert (run.status, run.end_event["error"]["code"]) == ("failed", "unavailable")
    assert "'gone'" in run.end_event["error"]["message"]
    assert not script.requests


@pytest.mark.parametrize("server", ["web", "local"])
def test_abort_cancels_running_tool(session_gateway, upstream, tmp_path, server):
    status_file = tmp_path / "status"
    script = upstream.add_script(
        build_blocks_body(
            build_call_spec("hang", "a", status_file=str(status_file)),
            build_call_spec("lookup", "b", query=""),
        )
    )
    session = SessionClient.create(
        session_gateway, script.model, tools=[LOOKUP_TOOL], mcpServers=[server]
    )
    with session.open_run() as reader:
        wait_until(status_file.exists, 60)
        session.post("abort")
        run = reader.read_to_end()

    assert (run.status, run.end_event["pendingToolCalls"]) == ("aborted", [])
    wait_until(lambda: status_file.read_text() == "cancelled")
    assert_calls_have_results(session.fetch_view())


def test_steer_cancels_running_tools_and_keeps_finished_results(
    session_gateway, upstream, tmp_path
):
    status_file = tmp_path / "status"
    blocks = (
        build_call_spec("add", "a", a=1, b=2),
        build_call_spec("hang", "b", status_file=str(status_file)),
    )
    script = upstream.add_script(
        build_blocks_body(*blocks, build_call_spec("lookup", "c", query="")),
        build_text_body("Turning"),
    )
    session = SessionClient.create(
        session_gateway, script.model, tools=[LOOKUP_TOOL], mcpServers=["web"]
    )
    with session.open_run() as reader:
        reader.read_until("tool_execution_end")
        wait_until(status_file.exists)
        queued = session.post("prompt", prompt="Left!", mode="steer")
        run = reader.read_to_end()

    assert (queued.status_code, queued.json()["id"]) == (202, run[0]["id"])
    assert run.results["a"]["content"] == "3"
    assert "cancelled" in run.results["b"]["content"]
    assert "not run" in run.results["c"]["content"]
    assert [get_content_text(message) for message in run.messages[-2:]] == ["Left!", "Turning"]
    assert (run.status, len(run.filter_by_type("turn_start"))) == ("completed", 2)


def test_retries_execute_each_tool_call_once(session_gateway, upstream, tmp_path):
    marker_file = tmp_path / "marks"
    marker_call = build_call_spec("append_marker", "a", file=str(marker_file))
    dropped_reply = Reply(*build_frames(API, marker_call)[:-2], DROP)
    script = upstream.add_script(
        dropped_reply,
        build_blocks_body(marker_call),
        build_error_reply(529),
        build_text_body("Done"),
    )

    run = SessionClient.create(session_gateway, script.model, mcpServers=["web"]).send_prompt()

    assert (run.status, len(script.requests), marker_file.read_text()) == ("completed", 4, "x")


def test_calls_of_truncated_or_aborted_message_get_results_but_never_run(
    session_gateway, upstream, tmp_path
):
    marker_file = tmp_path / "marks"
    frames = build_frames(
        API,
        build_call_spec("append_marker", "a", file=str(marker_file)),
        ToolCallSpec("append_marker", '{"fi', id="b"),
    )
    truncated_body = b"".join(frames).replace(
        b'"stop_reason": "tool_use"', b'"stop_reason": "max_tokens"'
    )
    script = upstream.add_script(truncated_body, truncated_body, Reply(*frames[:-3], HANG))
    session = SessionClient.create(session_gateway, script.model, mcpServers=["web"])

    limited_run = session.send_prompt()
    with session.open_run() as reader:
        reader.read_until("message_update", 5)
        session.post("abort")
        aborted_run = reader.read_to_end()

    assert limited_run.status == "limit_reached"
    assert "output limit" in json.dumps(script.requests[1].body)
    assert set(aborted_run.results) == {"a", "b"}
    assert_calls_have_results(session.fetch_view())
    assert not marker_file.exists()


def build_truncated_call_body(api):
    complete_body = build_blocks_body(ToolCallSpec("lookup", '{"query": "lo', id="a"), api=api)
    return complete_body.replace(
        b'"stop_reason": "tool_use"', b'"stop_reason": "max_tokens"'
    ).replace(b'"finish_reason": "tool_calls"', b'"finish_reason": "length"')


@pytest.mark.parametrize("api", [API, "openai-chat"])
def test_model_is_told_that_its_call_was_truncated(session_gateway, upstream, api):
    script = upstream.add_script(
        build_truncated_call_body(api), build_text_body("Shorter", api=api), api=api
    )

    run = SessionClient.create(session_gateway, script.model, tools=[LOOKUP_TOOL]).send_prompt()

    assert run.messages[1]["content"][0]["arguments"] is None
    assert "output limit" in dump_sent_messages(script.requests[1])
    assert (run.status, run.messages[-1].get("warnings")) == ("completed", None)


def test_compaction_does_not_reopen_truncated_call(session_gateway, upstream):
    script = upstream.add_script(build_truncated_call_body(API), build_text_body("Summary"))
    session = SessionClient.create(session_gateway, script.model, tools=[LOOKUP_TOOL], maxTurns=1)
    session.send_prompt("Go. " * 500)

    assert session.post("compact").status_code == 200

    view = session.fetch_view()
    assert (view["summary"], view["status"], view["pendingToolCalls"]) == ("Summary", "idle", [])
