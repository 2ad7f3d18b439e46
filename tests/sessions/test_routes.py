import hashlib
import threading
from pathlib import Path

import pytest

from tests.support.response_builders import TextSpec, build_frames
from tests.support.server import parse_frames
from tests.support.session_client import (
    API,
    LOOKUP_TOOL,
    RunEvents,
    SessionClient,
    assert_calls_have_results,
    build_blocks_body,
    build_call_spec,
    build_text_body,
    get_error_message,
    parse_run,
)
from tests.support.session_tables import read_session_rows
from tests.support.upstream import HANG, Reply, wait_until

CLAUDE = f"{API}/claude-sonnet-5-6"
UNSUPPORTED_IMAGE = {"type": "image", "mimeType": "image/x-unsupported", "data": "AAAA"}


def build_bearer_headers(key):
    return {"authorization": f"Bearer {key}"}


def build_key_table(name, *lines):
    digest = hashlib.sha256(name.encode()).hexdigest()
    return "\n".join([f"[keys.{name}]", f'sha256 = "{digest}"', *lines, ""])


def test_prompt_streams_and_stores_one_turn(session_gateway, upstream):
    script = upstream.add_script(build_text_body("Hel", "lo"), build_text_body("Again"))
    session = SessionClient.create(session_gateway, script.model, systemPrompt="Be brief.")

    first, second = session.send_prompt("Hi"), session.send_prompt("More")

    exchange = ["message_start", "message_end"] * 2
    assert first.event_types == ["agent_start", "turn_start", *exchange, "turn_end", "agent_end"]
    assert first.filter_by_type("message_start")[1]["message"] == {
        "role": "assistant",
        "content": [],
    }
    assert (first.streamed_text, first.status, first.end_event["pendingToolCalls"]) == (
        "Hello",
        "completed",
        [],
    )
    view = session.fetch_view()
    assert view["messages"] == first.messages + second.messages
    assert (view["status"], view["usage"]["totalTokens"]) == ("idle", 92)
    assert len(script.requests[1].body["messages"]) == 3
    assert "Be brief." in str(script.requests[1].body["system"])


def test_run_continues_after_disconnect_and_can_be_resumed(session_gateway, upstream):
    may_continue, frames_to_send = threading.Event(), build_frames(API, TextSpec("one ", "two"))
    script = upstream.add_script(Reply(*frames_to_send[:3], may_continue, *frames_to_send[3:]))
    session = SessionClient.create(session_gateway, script.model)
    with session.open_run() as run:
        start = run.read_until("agent_start")
    script.wait_for_request()
    may_continue.set()

    all_frames = parse_frames(session_gateway.http.get(start["url"]).content)
    resumed = session_gateway.http.post(
        f"{session.path}/prompt", headers={"last-event-id": all_frames[3][0]}
    )
    after_end = session_gateway.http.get("/v1/stream", headers={"last-event-id": all_frames[-1][0]})

    assert parse_frames(resumed.content) == all_frames[4:]
    assert after_end.status_code == 204
    assert session.fetch_transcript() == [("user", "Go."), ("assistant", "one two")]
    assert len(script.requests) == 1


def test_duplicate_idempotency_key_attaches_to_original_run(session_gateway, upstream):
    script = upstream.add_script(build_text_body("Once"))
    session = SessionClient.create(session_gateway, script.model, headers={"idempotency-key": "k"})

    assert session.send_prompt("Hi") == session.send_prompt("Hi")
    assert "another prompt" in get_error_message(session.post("prompt", prompt="Other"), 409)
    assert len(script.requests) == 1


def test_client_tools_pause_run_until_all_results_arrive(session_gateway, upstream):
    two_calls_body = build_blocks_body(
        build_call_spec("lookup", "a", query="x"), build_call_spec("lookup", "b", query="y")
    )
    script = upstream.add_script(two_calls_body, build_text_body("Done"))
    session = SessionClient.create(
        session_gateway, script.model, tools=[LOOKUP_TOOL], toolChoice="required"
    )

    paused = session.send_prompt()
    assert paused.status == session.fetch_view()["status"] == "requires_action"
    assert paused.end_event["pendingToolCalls"][0] == {
        "type": "toolCall",
        "id": "a",
        "name": "lookup",
        "arguments": {"query": "x"},
    }
    partial_run = session.send_tool_results({"b": "second"})
    assert [call["id"] for call in partial_run.end_event["pendingToolCalls"]] == ["a"]
    assert len(script.requests) == 1
    finished = session.send_tool_results({"a": "first", "b": "second"})

    assert (finished.status, finished.streamed_text) == ("completed", "Done")
    assert_calls_have_results(session.fetch_view())
    is_forced = [
        request.body.get("tool_choice", {}).get("type") == "any" for request in script.requests
    ]
    assert is_forced == [True, False]


def test_invalid_or_duplicate_results_change_nothing(session_gateway, upstream):
    script = upstream.add_script(
        build_blocks_body(build_call_spec("lookup", "a", query="x")), build_text_body("Done")
    )
    session = SessionClient.create(session_gateway, script.model, tools=[LOOKUP_TOOL])
    session.send_prompt()
    valid_result, unknown = ({"toolCallId": id, "content": "found"} for id in ("a", "z"))
    before = session.fetch_view()

    assert "'z'" in get_error_message(
        session.post("tool-results", results=[valid_result, unknown]), 400
    )
    assert "two" in get_error_message(
        session.post("tool-results", results=[valid_result, valid_result]), 400
    )
    assert session.fetch_view() == before
    first = session.send_tool_results({"a": "found"})
    after = session.fetch_view()
    assert session.send_tool_results({"a": "found"}) == first
    other = session.post("tool-results", results=[{**valid_result, "content": "else"}])

    assert "already has a result" in get_error_message(other, 409)
    assert session.fetch_view() == after
    assert len(script.requests) == 2


def test_idempotency_key_distinguishes_duplicate_result_from_reused_call_id(
    session_gateway, upstream
):
    script = upstream.add_script(build_blocks_body(build_call_spec("lookup", "call_0", query="x")))
    session = SessionClient.create(session_gateway, script.model, tools=[LOOKUP_TOOL])
    session.send_prompt()
    first, second = (
        SessionClient(session_gateway, session.id, {"idempotency-key": key}) for key in "12"
    )

    assert first.send_tool_results({"call_0": "ok"}) == first.send_tool_results({"call_0": "ok"})
    assert len(script.requests) == 2
    second.send_tool_results({"call_0": "ok"})
    assert len(script.requests) == 3


def test_new_prompt_fails_pending_calls(session_gateway, upstream):
    script = upstream.add_script(
        build_blocks_body(build_call_spec("lookup", "a", query="x")), build_text_body("Fine")
    )
    session = SessionClient.create(session_gateway, script.model, tools=[LOOKUP_TOOL])
    session.send_prompt()

    run = session.send_prompt("Never mind")

    assert run.results["a"]["isError"]
    assert_calls_have_results(session.fetch_view())
    get_error_message(
        session.post("tool-results", results=[{"toolCallId": "a", "content": "late"}]), 409
    )


def test_running_session_rejects_changes(session_gateway, upstream):
    script = upstream.add_script(Reply(*build_frames(API, TextSpec("Part"))[:3], HANG))
    session = SessionClient.create(session_gateway, script.model)
    with session.open_run() as run:
        run.read_until("message_update", 2)

        for response in (
            session.post("prompt", prompt="Now"),
            session.patch(temperature=1),
            session.post("compact"),
        ):
            assert "has a run in progress" in get_error_message(response, 409)
        assert session.fetch_view()["status"] == "running"
        assert session.post("abort").status_code == 204
        assert session.fetch_view()["status"] == "idle"
        assert run.read_to_end().status == "aborted"

    assert script.requests[0].disconnect_event.wait(10)
    assert session.fetch_transcript() == [("user", "Go."), ("assistant", "Part")]
    assert session.fetch_view()["messages"][1]["stopReason"] == "aborted"


def test_run_is_cancelled_through_stream_route(session_gateway, upstream):
    session = SessionClient.create(session_gateway, upstream.add_script(Reply(HANG)).model)
    with session.open_run() as run:
        stream_id = run.read_until("agent_start")["id"]
        assert session_gateway.http.delete(f"/v1/streams/{stream_id}").status_code == 204
        assert run.read_to_end().status == "aborted"


def test_patch_replaces_named_options_and_null_restores_default(session_gateway):
    session = SessionClient.create(
        session_gateway, "demo/echo", temperature=0.5, maxTurns=3, systemPrompt="S"
    )

    options = session.patch(model="demo/tools", maxTurns=None, temperature=None).json()["options"]

    assert (options["model"], options["maxTurns"], options["systemPrompt"]) == (
        "demo/tools",
        25,
        "S",
    )
    assert "temperature" not in options
    get_error_message(session.patch(model=None), 400)
    get_error_message(session.patch(model="nobody/model"), 404)
    get_error_message(session.patch(rules=[{"name": "r", "pattern": "(", "reminder": "x"}]), 400)
    assert session.fetch_view()["options"] == options


def test_session_can_start_from_messages(session_gateway, upstream):
    script = upstream.add_script(build_text_body("Sunny"))
    tool_call = {"type": "toolCall", "id": "a", "name": "lookup", "arguments": {"query": "x"}}
    messages = [
        {"role": "system", "content": "Rule one."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": [tool_call]},
    ]
    session = SessionClient.create(
        session_gateway, script.model, messages=messages, tools=[LOOKUP_TOOL]
    )

    assert session.fetch_view()["pendingToolCalls"] == [tool_call]
    assert session.send_tool_results({"a": "sun"}).status == "completed"
    assert "Rule one." in str(script.requests[0].body["system"])


@pytest.mark.parametrize(
    ("arguments", "reason", "prompt"),
    [({}, "aborted", None), ({}, "length", None), (None, None, None), ({}, "toolUse", "Stop.")],
)
def test_initial_call_that_must_not_run_is_not_pending(session_gateway, arguments, reason, prompt):
    tool_call = {"type": "toolCall", "id": "a", "name": "lookup", "arguments": arguments}
    messages = [{"role": "assistant", "content": [tool_call], "stopReason": reason}]

    view = SessionClient.create(
        session_gateway, "demo/echo", messages=messages, prompt=prompt
    ).fetch_view()

    assert view["status"] == "idle"
    assert_calls_have_results(view)


def test_schema_with_invalid_draft_url_is_still_checked(session_gateway, upstream):
    tool = LOOKUP_TOOL | {"parameters": LOOKUP_TOOL["parameters"] | {"$schema": "http://["}}
    script = upstream.add_script(
        build_blocks_body(build_call_spec("lookup", "a", query=1)), build_text_body("Ok")
    )

    run = SessionClient.create(session_gateway, script.model, tools=[tool]).send_prompt()

    assert "not of type 'string'" in run.results["a"]["content"]


def test_options_accept_nulls_and_coercible_numbers(session_gateway):
    rule = {"name": "r", "pattern": "a", "reminder": "x"}
    canonical_options = {
        "rules": [rule | {"repeat": 2}],
        "guard": {},
        "compaction": {"contextWindow": 8000},
    }
    lenient_options = {
        "format": None,
        "maxTurns": None,
        "mcp_servers": None,
        "rules": [rule | {"repeat": "2", "scope": None, "action": None}],
        "guard": dict.fromkeys(["denyPaths", "files", "tools", "pathFields"]),
        "compaction": {"enabled": None, "contextWindow": 8000.0},
    }

    first, second = (
        SessionClient.create(session_gateway, "demo/echo", **options)
        for options in (canonical_options, lenient_options)
    )

    assert first.fetch_view()["options"] == second.fetch_view()["options"]
    patched = second.patch(maxTurns=10.0, coalesceMs="20", format=None).json()["options"]
    assert (patched["maxTurns"], patched["coalesceMs"]) == (10, 20)


@pytest.mark.parametrize(
    ("options", "status", "expected_message"),
    [
        ({"rules": [{"name": "r", "pattern": "a(?=b)", "reminder": "x"}]}, 400, "'r'"),
        ({"rules": [{"name": "r", "pattern": "a", "reminder": "x"}] * 2}, 400, "already"),
        ({"rules": [{"name": "r", "patern": "a", "reminder": "x"}]}, 400, "`pattern`"),
        ({"tools": [{"name": "t", "parameters": {"type": "obj"}}]}, 400, "tools[0]"),
        ({"tools": [LOOKUP_TOOL, LOOKUP_TOOL]}, 400, "same name"),
        ({"tools": [LOOKUP_TOOL], "guard": {"denyPaths": ".env"}}, 400, "guard.tools"),
        ({"guard": {"denyPaths": ["[z-a]"]}}, 400, "glob"),
        ({"mcpServers": ["wep"]}, 400, "web, strict"),
        ({"format": "chunks"}, 400, "format"),
        ({"maxTurns": 0}, 400, "maxTurns"),
        ({"maxTurns": True}, 400, "maxTurns"),
        ({"compaction": {"contextWindow": 255}}, 400, "256"),
        ({"providerOptions": {"nobody": {}}}, 400, "providerOptions"),
        (
            {"model": CLAUDE, "messages": [{"role": "user", "content": [UNSUPPORTED_IMAGE]}]},
            400,
            "x-unsupported",
        ),
        ({"compaction": {"model": "nobody/model"}}, 404, "nobody"),
    ],
)
def test_invalid_session_options_are_rejected(session_gateway, options, status, expected_message):
    response = session_gateway.http.post("/v1/sessions", json={"model": "demo/echo", **options})

    assert expected_message in get_error_message(response, status)


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"prompt": " "},
        {"prompt": "a", "content": "b"},
        {"prompt": "a", "mode": "later"},
        {"prompt": "a", "guard": {"files": {}}},
        {"content": [UNSUPPORTED_IMAGE]},
    ],
)
def test_invalid_prompt_is_not_stored(session_gateway, body):
    session = SessionClient.create(session_gateway, CLAUDE)

    get_error_message(session.post("prompt", **body), 400)
    assert session.fetch_transcript() == []


@pytest.fixture(scope="module")
def keyed_gateway(start_module_gateway, mcp_config):
    return start_module_gateway(
        build_key_table("ann", 'mcp_servers = ["web"]')
        + build_key_table("bob", 'models = ["demo/echo"]')
        + build_key_table("cy", "requests_per_minute = 2")
        + build_key_table("di", "usd_per_day = 0.05")
        + f'[prices."{API}/*"]\ninput = 0\noutput = 1000\n'
        + mcp_config
    )


def test_session_of_another_key_is_not_found(keyed_gateway):
    session = SessionClient.create(keyed_gateway, "demo/echo", build_bearer_headers("ann"))
    other_key_session, before = (
        SessionClient(keyed_gateway, session.id, build_bearer_headers("bob")),
        session.fetch_view(),
    )

    for response in (
        keyed_gateway.http.get(session.path, headers=other_key_session.headers),
        keyed_gateway.http.delete(session.path, headers=other_key_session.headers),
        keyed_gateway.http.get("/v1/sessions/%00", headers=session.headers),
        other_key_session.patch(temperature=1),
        other_key_session.post("prompt", prompt="Hi", mode="steer"),
        other_key_session.post("tool-results", results=[{"toolCallId": "a", "content": "b"}]),
        other_key_session.post("abort"),
        other_key_session.post("compact"),
    ):
        get_error_message(response, 404)
    get_error_message(keyed_gateway.http.get(session.path), 401)
    assert session.fetch_view() == before
    assert (
        session.id
        not in keyed_gateway.http.get("/v1/sessions", headers=other_key_session.headers).text
    )


def test_key_uses_only_granted_models_and_servers(keyed_gateway):
    def create(key, **options):
        body = {"model": "demo/echo", **options}
        return keyed_gateway.http.post("/v1/sessions", json=body, headers=build_bearer_headers(key))

    assert create("ann", mcpServers=["web"]).status_code == 201
    get_error_message(create("ann", mcpServers=["local"]), 403)
    get_error_message(create("bob", mcpServers=["web"]), 403)
    get_error_message(create("bob", model="demo/tools"), 403)
    get_error_message(create("bob", compaction={"model": "demo/tools"}), 403)


def test_key_limits_apply_to_every_attempt_and_summary(keyed_gateway, upstream):
    script = upstream.add_script(build_blocks_body(build_call_spec("nothing", "a")))
    session = SessionClient.create(keyed_gateway, script.model, build_bearer_headers("cy"))

    run = session.send_prompt()

    assert (run.status, run.end_event["error"]["code"]) == ("failed", "rate_limit")
    get_error_message(session.post("compact"), 429)
    assert session.post("prompt", prompt="Again.").headers["retry-after"]
    assert "Again." not in str(session.fetch_transcript())
    assert len(script.requests) == 2


def test_exhausted_budget_fails_run_and_leaves_session_consistent(keyed_gateway, upstream):
    script = upstream.add_script(build_blocks_body(build_call_spec("nothing", "a")))
    session = SessionClient.create(keyed_gateway, script.model, build_bearer_headers("di"))

    run = session.send_prompt()

    # Each call costs $0.034, so the second one spends the rest.
    assert (run.status, run.end_event["error"]["code"]) == ("failed", "quota")
    view, usage_report = (
        session.fetch_view(),
        keyed_gateway.http.get("/v1/usage", headers=session.headers).json(),
    )
    assert (
        run.end_event["usage"]["cost"]
        == view["usage"]["cost"]
        == usage_report["total"]["cost"]
        == 0.068
    )
    assert (view["status"], view["messages"]) == ("idle", run.messages)
    assert_calls_have_results(view)
    assert "usd_per_day" in get_error_message(session.post("prompt", prompt="Again."), 429)
    assert session.fetch_view() == view
    assert (
        SessionClient.create(keyed_gateway, "demo/echo", build_bearer_headers("di"))
        .send_prompt()
        .status
        == "completed"
    )
    get_error_message(session.post("compact"), 429)
    assert len(script.requests) == 2


def test_list_is_paginated_newest_first(start_gateway, database_url):
    server = start_gateway(STREAMWEIR_DATABASE_URL=database_url)
    ids = [SessionClient.create(server, "demo/echo").id for _ in range(5)]

    pages, query = [], {"limit": 2}
    while query.get("cursor", True):
        page = server.http.get("/v1/sessions", params=query).json()
        pages.append([item["id"] for item in page["data"]])
        query["cursor"] = page.get("nextCursor")

    assert pages == [ids[:2:-1], ids[2:0:-1], ids[:1]]
    get_error_message(server.http.get("/v1/sessions?cursor=nonsense"), 400)
    # PostgreSQL's text cannot hold NUL.
    nul_session = SessionClient.create(server, "demo/echo", systemPrompt="a\0b")
    nul_session.send_prompt("c\0d")
    assert nul_session.fetch_transcript() == [("user", "c\0d"), ("assistant", "c\0d")]
    assert server.http.delete(nul_session.path).status_code == 204


def test_delete_aborts_run_and_erases_text_from_disk(start_gateway, upstream):
    server = start_gateway(STREAMWEIR_LOG_LEVEL="debug")
    script = upstream.add_script(build_text_body("zebra-answer"), Reply(HANG))
    session = SessionClient.create(server, script.model, systemPrompt="zebra-system")
    url = session.send_prompt("zebra-prompt")[0]["url"]

    def is_text_on_disk():
        files = [path for path in Path(server.home).rglob("*") if path.is_file()]
        return any(b"zebra" in path.read_bytes() for path in files)

    assert is_text_on_disk()
    with session.open_run("zebra-again") as run:
        script.wait_for_request(2)
        assert session.post("prompt", prompt="zebra-queued", mode="followUp").status_code == 202
        assert server.http.delete(session.path).status_code == 204
        assert [event for _, event in run.frames][-1]["status"] == "aborted"

    get_error_message(server.http.get(session.path), 404)
    get_error_message(server.http.get(url), 404)
    assert not is_text_on_disk()


def test_idle_sessions_expire_after_retention_period(start_gateway, upstream):
    server = start_gateway(f"[sessions]\nretention_days = {4 / 86400}")
    running_session = SessionClient.create(server, upstream.add_script(Reply(HANG)).model)
    with running_session.open_run():
        idle_session = SessionClient.create(server, "demo/echo")
        wait_until(lambda: server.http.get(idle_session.path).status_code == 404)
        assert running_session.fetch_view()["status"] == "running"
        running_session.post("abort")


def test_prompt_is_rolled_back_if_stream_store_is_full(start_gateway, upstream):
    server = start_gateway("[limits]\nstore_bytes = 2400")
    script = upstream.add_script(Reply(HANG))
    session = SessionClient.create(server, script.model, guard={"files": {"a.py": "original"}})
    blocker = server.post(script.model, "/v1/streams").json()["id"]
    stored_rows = read_session_rows(server)

    get_error_message(
        session.post("prompt", prompt="Hi", guard={"files": {"a.py": "refused"}}), 503
    )

    assert read_session_rows(server) == stored_rows
    assert b"original" in stored_rows["session_setups"][0][-1]
    assert (session.fetch_transcript(), session.fetch_view()["status"]) == ([], "idle")
    server.http.delete(f"/v1/streams/{blocker}")


def test_rule_works_with_demo_model(session_gateway):
    rule = {"name": "fruit", "pattern": r"\bbanana\b", "reminder": "No fruit."}
    session = SessionClient.create(session_gateway, "demo/echo", rules=[rule])

    run = parse_run(session.post("prompt", prompt="I like banana bread"))

    assert [event["name"] for event in run.filter_by_type("rule_triggered")] == ["fruit"]
    assert run.status == "completed"
    assert "No fruit." in session.fetch_transcript()[-1][1]
    assert (
        "banana"
        not in RunEvents(run[: run.index(run.filter_by_type("message_discarded")[0])]).streamed_text
    )
