"""The delta that completes a match is never sent, whatever the match's length."""

import json
import threading

import pytest

from tests.sessions.test_rules import EDIT_TOOL, build_rule
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
)
from tests.support.session_client import API, SessionClient, build_blocks_body, build_text_body
from tests.support.session_tables import read_session_rows
from tests.support.upstream import APIS, HANG, Reply

PEM_PATTERN = r"-----BEGIN KEY-----[\s\S]*?-----END KEY-----"
PEM_FOOTER = "-----END KEY-----"
ALL_SCOPES = ["text", "thinking", "tool"]
BLOCK_BUILDERS = {
    "text": TextSpec,
    "thinking": ThinkingSpec,
    "tool": lambda *deltas: ToolCallSpec("edit_file", '{"content":"', *deltas, '"}', id="call_1"),
}


def build_pem_deltas(size):
    return ["-----BEGIN KEY-----", *["QUJD" * 16] * (size // 64), PEM_FOOTER, " and more"]


def create_session(server, script, pattern=PEM_PATTERN, action="block", **options):
    rules = [build_rule(pattern, action=action, scope=ALL_SCOPES)]
    return SessionClient.create(server, script.model, rules=rules, tools=[EDIT_TOOL], **options)


@pytest.mark.parametrize("size", [5_000, 100_000])
@pytest.mark.parametrize("scope", ALL_SCOPES)
@pytest.mark.parametrize("api", APIS)
def test_blocked_match_is_neither_sent_nor_stored(session_gateway, upstream, api, scope, size):
    block = BLOCK_BUILDERS[scope](*build_pem_deltas(size))
    script = upstream.add_script(build_stream_body(api, block), api=api)

    run = create_session(session_gateway, script, coalesceMs=0).send_prompt()

    assert (run.status, run.end_event["error"]["code"]) == ("failed", "content_filter")
    assert PEM_FOOTER not in json.dumps(run)
    assert "QUJD" not in repr(read_session_rows(session_gateway))


def test_long_match_of_retry_rule_is_not_sent(session_gateway, upstream):
    script = upstream.add_script(
        build_text_body(*build_pem_deltas(20_000)), build_text_body("No key.")
    )

    run = create_session(session_gateway, script, action="retry", coalesceMs=0).send_prompt()

    assert run.status == "completed"
    assert run.streamed_text.endswith("No key.")
    assert PEM_FOOTER not in json.dumps(run)


@pytest.mark.parametrize("action", ["block", "remind"])
def test_match_in_long_text_is_found_while_provider_pauses(session_gateway, upstream, action):
    may_continue = threading.Event()
    frames = build_frames(API, TextSpec("-----BEGIN KEY-----" + "x" * 50_000, "last", PEM_FOOTER))
    steps = (*frames[:3], 0.05, frames[3], may_continue, frames[4], HANG)
    session = create_session(
        session_gateway, upstream.add_script(Reply(*steps)), action=action, coalesceMs=0
    )

    with session.open_run() as reader:
        while not reader.events.streamed_text.endswith("last"):
            reader.events.append(next(reader.frames)[1])
        may_continue.set()
        reader.read_until("rule_triggered")
        session.post("abort")
        run = reader.read_to_end()

    assert (PEM_FOOTER in run.streamed_text) == (action == "remind")


def test_long_text_without_match_arrives_complete_and_in_order(session_gateway, upstream):
    deltas = [f"{number} " for number in range(5_000)]
    script = upstream.add_script(build_stream_body(API, ThinkingSpec(*deltas), TextSpec(*deltas)))

    run = create_session(session_gateway, script, coalesceMs=0).send_prompt()

    assert (run.status, run.streamed_text) == ("completed", "".join(deltas) * 2)


def test_incomplete_escape_does_not_release_held_delta(session_gateway, upstream):
    frames = build_frames(
        API, ToolCallSpec("edit_file", '{"content":"', "secret", "\\", 'n"}', id="call_1")
    )
    paced_steps = [step for frame in frames for step in (frame, 0.02)]

    run = create_session(
        session_gateway, upstream.add_script(Reply(*paced_steps)), r"secret\b", coalesceMs=0
    ).send_prompt()

    assert run.status == "failed"
    assert "secret" not in json.dumps(run)


def test_guard_does_not_quote_blocked_match(session_gateway, upstream):
    arguments = json.dumps({"path": "a.py", "diff": "@@\n-key = sk-12345\n"})
    script = upstream.add_script(
        build_blocks_body(ToolCallSpec("edit_file", arguments, id="call_1"))
    )
    session = create_session(session_gateway, script, r"sk-\d+", guard={"files": {"a.py": "x = 1"}})

    run = session.send_prompt()

    assert run.status == "failed"
    assert "sk-12345" not in json.dumps(run) + repr(read_session_rows(session_gateway))
