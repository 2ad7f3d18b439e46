"""An alias's recovery, hedging and weights on each inbound protocol and in sessions."""

import json
import re
from collections import Counter

import pytest

from tests.support.grammar import get_message_text
from tests.support.response_builders import (
    TextSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
)
from tests.support.session_client import SessionClient
from tests.support.ui_chat import CHAT_PATH, build_chat_body
from tests.support.upstream import DROP, HANG, Reply, build_error_reply

API = "anthropic-messages"
CONFIG = f"""
[retry]
base_delay = 0.01
cooldown = 0
[models.recovering]
targets = ["{API}/silent", "{API}/unstable"]
recovery = "continue"
hedge_after_ms = 0
[models.balanced]
targets = ["{API}/left", "{API}/right"]
weights = [1, 1]
[models.with-fallback]
targets = ["{API}/limited", "{API}/fallback"]
weights = [1, 0]
"""
USER_MESSAGE = {"role": "user", "content": "Hello."}
NATIVE_BODY = {"model": "recovering", "prompt": "Hello."}
CHAT_BODY = {"model": "recovering", "stream": True, "messages": [USER_MESSAGE]}
REQUESTS = {
    "events": ("/v1/stream", NATIVE_BODY | {"partialArguments": True}),
    "chunks": ("/v1/stream", NATIVE_BODY | {"format": "chunks"}),
    "resumable": ("/v1/stream", NATIVE_BODY | {"resumable": True}),
    "chat": ("/v1/chat/completions", CHAT_BODY),
    "messages": ("/v1/messages", CHAT_BODY | {"max_tokens": 999}),
    "responses": ("/v1/responses", {"model": "recovering", "stream": True, "input": "Hello."}),
    "gemini": (
        "/v1beta/models/recovering:streamGenerateContent?alt=sse",
        {"contents": [{"parts": [{"text": "Hello."}]}]},
    ),
    "ui": (CHAT_PATH, build_chat_body("recovering")),
    "ag-ui": (
        "/v1/ag-ui?model=recovering",
        {"threadId": "t", "runId": "r", "messages": [USER_MESSAGE | {"id": "1"}]},
    ),
    "pi": (
        "/api/stream",
        {
            "model": {"provider": "streamweir", "id": "recovering"},
            "context": {"messages": [USER_MESSAGE]},
        },
    ),
}


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    return start_module_gateway(CONFIG)


def add_unstable_script(upstream):
    """Wins the hedge, and then fails twice. Each continuation repeats the previous word."""
    upstream.add_script(Reply(before_headers=HANG), name="silent")
    return upstream.add_script(
        Reply(*build_frames(API, TextSpec("It is first_word"))[:3], 0.02, DROP),
        Reply(*build_frames(API, TextSpec("first_word second_word"))[:3], 0.02, DROP),
        build_stream_body(API, TextSpec("second_word third_word"), ToolCallSpec("save", "{}")),
        name="unstable",
    )


@pytest.mark.parametrize("route", REQUESTS)
def test_hedge_winner_is_continued_twice(gateway, upstream, route):
    script, (path, body) = add_unstable_script(upstream), REQUESTS[route]

    response = gateway.http.post(path, json=body)

    assert (response.status_code, len(script.requests)) == (200, 3), response.text
    words = re.findall(r"[a-z]+_word", response.text)
    assert words[:3] == ["first_word", "second_word", "third_word"]
    assert len(set(Counter(words).values())) == 1
    assert '"save"' in response.text
    assert not re.search(
        r'"type": ?"(error|RUN_ERROR|response.failed)"|"error": ?\{', response.text
    )


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_agent_conversation_stays_on_its_target(gateway, upstream, path):
    reply = build_stream_body(API, TextSpec("Done."))
    scripts = [upstream.add_script(reply, name=name) for name in ("left", "right")]
    context = {"role": "user", "content": "Shared project notes. " * 2000}

    for index in range(16):
        messages = [context, {"role": "user", "content": [{"type": "text", "text": f"T{index}."}]}]
        for _ in range(3):
            body = {"model": "balanced", "max_tokens": 99, "messages": messages}
            gateway.http.post(path, json=body).raise_for_status()
            messages = [*messages, {"role": "assistant", "content": "Done."}, USER_MESSAGE]

    for script in scripts:
        bodies = [json.dumps(request.body) for request in script.requests]
        turn_counts = Counter(re.search(r"T\d+\.", body)[0] for body in bodies)
        assert set(turn_counts.values()) == {3}


def test_session_hedges_and_continues(gateway, upstream):
    add_unstable_script(upstream)
    session = SessionClient.create(gateway, "recovering", tools=[{"name": "save"}])

    session.send_prompt()

    message = gateway.http.get(session.path).json()["messages"][-1]
    assert get_message_text(message) == "It is first_word second_word third_word"
    assert (len(message["joins"]), message["timing"]["attempts"]) == (2, 4)


def test_session_skips_a_target_that_sent_retry_after(gateway, upstream):
    limited = upstream.add_script(build_error_reply(429, retry_after="2"), name="limited")
    fallback = upstream.add_script(build_stream_body(API, TextSpec("Done.")), name="fallback")

    SessionClient.create(gateway, "with-fallback").send_prompt()

    assert (len(limited.requests), len(fallback.requests)) == (1, 1)
