import json
import random
import string

import pytest

from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
)
from tests.support.session_client import (
    API,
    LOOKUP_TOOL,
    SessionClient,
    build_blocks_body,
    build_call_spec,
    build_text_body,
    dump_sent_messages,
    get_error_message,
    parse_run,
)
from tests.support.upstream import HANG, Reply

EDIT_TOOL = {"name": "edit_file"}


def build_rule(pattern, name="r", **fields):
    return {"name": name, "pattern": pattern, "reminder": f"Mind {name}.", **fields}


def test_match_across_deltas_aborts_request_and_is_never_replayed(start_gateway, upstream):
    matching_reply = Reply(
        *build_frames(API, TextSpec("Use ", "conso", "le.l", "og(x)", " now"))[:-3], HANG
    )
    script = upstream.add_script(matching_reply, build_text_body("Use the logger"))
    server = start_gateway()
    session = SessionClient.create(
        server, script.model, coalesceMs=0, rules=[build_rule(r"console\.log\(")]
    )

    run = session.send_prompt()

    assert script.requests[0].disconnect_event.wait(10)
    assert run.streamed_text == "Use console.l" + "Use the logger"
    assert "og(x)" not in json.dumps(run)
    assert run.event_types[4:8] == [
        "message_start",
        "rule_triggered",
        "message_discarded",
        "message_start",
    ]
    assert "Mind r." not in dump_sent_messages(script.requests[0])
    assert "Mind r." in dump_sent_messages(script.requests[1])
    assert run.end_event["usage"]["input"] == 24
    server.stop()
    session = session.bind_to_server(start_gateway(home=server.home))
    session.send_prompt()
    assert "conso" not in dump_sent_messages(script.requests[2]) + json.dumps(
        session.fetch_view()["messages"]
    )


@pytest.mark.parametrize(("repeat", "expected_counts"), [(None, "1000"), (1, "1111"), (2, "1010")])
def test_rule_triggers_once_or_at_its_repeat_interval(
    session_gateway, upstream, repeat, expected_counts
):
    script = upstream.add_script(build_text_body("bad"))
    session = SessionClient.create(
        session_gateway, script.model, rules=[build_rule("bad", repeat=repeat)]
    )

    assert (
        "".join(
            str(len(session.send_prompt().filter_by_type("rule_triggered")))
            for _ in expected_counts
        )
        == expected_counts
    )


@pytest.mark.parametrize(
    ("changes", "expected_count"),
    [
        ({}, 0),
        ({"pattern": "b.d"}, 1),
        ({"scope": ["text"]}, 1),
        ({"action": "remind"}, 1),
        ({"reminder": "Another reminder."}, 1),
    ],
)
def test_rule_triggers_again_only_after_its_definition_changes(
    session_gateway, upstream, changes, expected_count
):
    script = upstream.add_script(build_text_body("bad"))
    session = SessionClient.create(session_gateway, script.model, rules=[build_rule("bad")])
    session.send_prompt()

    assert session.patch(rules=[{**build_rule("bad"), **changes}]).status_code == 200

    counts = [len(session.send_prompt().filter_by_type("rule_triggered")) for _ in range(2)]
    assert counts == [expected_count, 0]


def test_slow_patterns_fail_their_run(session_gateway, upstream):
    letters = random.Random(1).choices(string.ascii_lowercase, k=8000)
    deltas = ["".join(letters[offset : offset + 100]) for offset in range(0, len(letters), 100)]
    script = upstream.add_script(Reply(*build_frames(API, TextSpec(*deltas))[:-3], HANG))
    slow_rules = [
        {**build_rule(f"[a-m][ -~]{{1000}}Z{number}"), "name": f"r{number}"} for number in range(20)
    ]

    end = (
        SessionClient.create(session_gateway, script.model, coalesceMs=0, rules=slow_rules)
        .send_prompt()
        .end_event
    )

    assert (end["status"], end["error"]["code"]) == ("failed", "invalid_request")
    assert script.requests[0].disconnect_event.wait(10)


def test_remind_keeps_message_and_adds_reminder_to_next_request(session_gateway, upstream):
    script = upstream.add_script(build_text_body("bad", " words"))
    session = SessionClient.create(
        session_gateway, script.model, rules=[build_rule("bad", action="remind")]
    )

    run = session.send_prompt()
    assert (run.streamed_text, len(run.filter_by_type("rule_triggered")), len(script.requests)) == (
        "bad words",
        1,
        1,
    )
    session.send_prompt()

    assert dump_sent_messages(script.requests[1]).count("Mind r.") == 1


def test_block_fails_every_matching_run(session_gateway, upstream):
    session = SessionClient.create(
        session_gateway,
        upstream.add_script(build_text_body("a secret")).model,
        rules=[build_rule("secret", action="block")],
    )

    for run in (session.send_prompt(), session.send_prompt()):
        assert (run.status, run.end_event["error"]["code"]) == ("failed", "content_filter")
        assert "secret" not in json.dumps(run)


def test_rules_and_guard_share_three_retries_per_run(session_gateway, upstream):
    script = upstream.add_script(
        build_text_body("a"),
        build_text_body("b"),
        build_blocks_body(build_call_spec("edit_file", "e", path=".env")),
    )
    options = {
        "rules": [build_rule("a", "a"), build_rule("b", "b")],
        "guard": {"denyPaths": [".env"]},
    }

    run = SessionClient.create(
        session_gateway, script.model, tools=[EDIT_TOOL], **options
    ).send_prompt()

    reasons = [event["reason"] for event in run.filter_by_type("message_discarded")]
    assert (run.status, reasons) == ("failed", ["rule", "rule", "guard", "guard"])
    assert len(script.requests) == 4


@pytest.mark.parametrize(
    ("scope", "expected_scopes"),
    [
        (None, ["text", "tool"]),
        ("thinking", ["thinking"]),
        (["tool:lookup"], ["tool"]),
        (["tool:other"], []),
    ],
)
def test_rule_applies_only_to_its_scope(session_gateway, upstream, scope, expected_scopes):
    script = upstream.add_script(
        build_stream_body(
            API, ThinkingSpec("one"), TextSpec("two"), build_call_spec("lookup", "a", query="six")
        )
    )
    fields = {"action": "remind"} | ({"scope": scope} if scope else {})
    rules = [build_rule(word, word, **fields) for word in ("one", "two", "six", "query")]

    run = SessionClient.create(
        session_gateway, script.model, tools=[LOOKUP_TOOL], rules=rules
    ).send_prompt()

    assert [event["scope"] for event in run.filter_by_type("rule_triggered")] == expected_scopes


def test_arguments_are_matched_after_unescaping(session_gateway, upstream):
    deltas = '{"query": "x\\', 'nprint(\\"\\u00', "e9\\ud83d", '\\ude00\\"', ')"}'
    script = upstream.add_script(
        build_blocks_body(ToolCallSpec("lookup", *deltas)), build_text_body("No")
    )
    rules = [build_rule(r'(?m)^print\("é😀"'), build_rule(r"\\n|u00e9", "escapes")]

    run = SessionClient.create(
        session_gateway, script.model, tools=[LOOKUP_TOOL], rules=rules, coalesceMs=0
    ).send_prompt()

    assert [event["name"] for event in run.filter_by_type("rule_triggered")] == ["r"]
    assert run.streamed_text == "".join(deltas[:3]) + "No"


@pytest.mark.parametrize(
    ("deltas", "expected_text"),
    [
        (("a ", "cat", "alog"), "a catalog"),
        (("a ", "cat", " sat"), "a Fine"),
        (("a ", "cat"), "a Fine"),
    ],
)
def test_delta_that_may_complete_match_is_held_until_next(
    session_gateway, upstream, deltas, expected_text
):
    script = upstream.add_script(build_text_body(*deltas), build_text_body("Fine"))
    session = SessionClient.create(
        session_gateway, script.model, coalesceMs=0, rules=[build_rule(r"\bcat\b")]
    )

    assert session.send_prompt().streamed_text == expected_text


def test_operator_rules_apply_to_every_session(start_gateway, upstream):
    server = start_gateway('[[sessions.rules]]\nname = "r"\npattern = "bad"\nreminder = "No."')
    script = upstream.add_script(build_text_body("bad"), build_text_body("good"))

    assert SessionClient.create(server, script.model).send_prompt().streamed_text == "good"
    duplicate_rule_body = {"model": script.model, "rules": [build_rule("never")]}
    get_error_message(server.http.post("/v1/sessions", json=duplicate_rule_body), 400)


def test_guard_interrupts_long_edit_at_denied_path(session_gateway, upstream):
    leading_deltas = '{"pa', 'th": "app/../.e', 'nv"', ', "content": "'
    frames = build_frames(API, ToolCallSpec("edit_file", *leading_deltas, *["line\\n"] * 100, '"}'))
    script = upstream.add_script(Reply(*frames[:100], HANG), build_text_body("Ok"))
    session = SessionClient.create(
        session_gateway, script.model, tools=[EDIT_TOOL], guard={"denyPaths": [".env"]}
    )

    run = session.send_prompt()

    assert script.requests[0].disconnect_event.wait(10)
    assert "line" not in run.streamed_text
    (guard_event,) = run.filter_by_type("guard_triggered")
    assert (guard_event["reason"], guard_event["path"]) == ("denied_path", ".env")
    assert guard_event["message"] in dump_sent_messages(script.requests[1])
    assert (run.status, run.end_event["pendingToolCalls"]) == ("completed", [])


def test_guard_uses_latest_attached_files(session_gateway, upstream):
    def build_edit_body(id, old_text):
        return build_blocks_body(
            build_call_spec("edit_file", id, path="a.py", oldText=old_text, newText="…")
        )

    replies = (
        build_edit_body("1", "two"),
        build_edit_body("2", "one"),
        build_edit_body("3", "two"),
        build_edit_body("4", "two"),
        build_edit_body("5", "six"),
    )
    script = upstream.add_script(*replies)
    session = SessionClient.create(
        session_gateway, script.model, tools=[EDIT_TOOL], guard={"files": {"a.py": "one"}}
    )

    def get_rejected_and_pending_ids(run):
        rejected_ids = [event["toolCallId"] for event in run.filter_by_type("guard_triggered")]
        return rejected_ids, run.end_event["pendingToolCalls"][0]["id"]

    assert get_rejected_and_pending_ids(session.send_prompt()) == (["1"], "2")
    # The file has changed, so it is not checked until the client attaches it again.
    assert get_rejected_and_pending_ids(session.send_tool_results({"2": "ok"})) == ([], "3")
    replaced = session.send_tool_results({"3": "ok"}, guard={"files": {"./a.py": "six"}})
    assert get_rejected_and_pending_ids(replaced) == (["4"], "5")
    assert "files" not in session.fetch_view()["options"]["guard"]


def test_edited_file_stays_unchecked_when_call_ids_repeat(session_gateway, upstream):
    edits = [("a.py", "one"), ("b.py", "one"), ("a.py", "changed")]
    script = upstream.add_script(
        *(
            build_blocks_body(build_call_spec("edit_file", "call_0", path=path, oldText=old_text))
            for path, old_text in edits
        )
    )
    files = {"a.py": "one", "b.py": "one"}
    session = SessionClient.create(
        session_gateway, script.model, tools=[EDIT_TOOL], guard={"files": files}
    )

    runs = [
        session.send_prompt(),
        session.send_tool_results({"call_0": "a"}),
        session.send_tool_results({"call_0": "b"}),
    ]

    assert [run.status for run in runs] == ["requires_action"] * 3


@pytest.mark.parametrize(("is_error", "status"), [(False, "requires_action"), (True, "failed")])
def test_follow_up_files_apply_unless_edited_later(session_gateway, upstream, is_error, status):
    first, second = (
        build_blocks_body(build_call_spec("edit_file", old_text, path="a.py", oldText=old_text))
        for old_text in "12"
    )
    script = upstream.add_script(first, build_text_body("Done"), second)
    session = SessionClient.create(session_gateway, script.model, tools=[EDIT_TOOL], guard={})
    session.send_prompt()
    session.post("prompt", prompt="More", mode="followUp", guard={"files": {"a.py": "1"}})

    result = {"toolCallId": "1", "content": "", "isError": is_error}

    assert parse_run(session.post("tool-results", results=[result])).status == status
