"""Closing a runtime while a session's run is in progress."""

import asyncio
import json
import logging
import os
import signal
import sys
import threading

import pytest

from streamweir.gateway.request_context import Caller
from streamweir.runtime import open_runtime
from streamweir.sessions.run_input import PromptInput
from streamweir.stream.sessions import CreateSession, PromptRequest
from tests.support.isolated_config import build_isolated_config
from tests.support.response_builders import TextSpec, build_frames
from tests.support.session_client import API, build_blocks_body, build_call_spec
from tests.support.upstream import HANG, Reply, build_error_reply, wait_until

CALLER = Caller("")
HOOK_SOURCE = """
def on_event(event, context):
    with open({path!r}, "a") as file:
        print(event.to_json().decode(), file=file)
"""


def list_runtime_threads():
    """Excludes the threads of the event loop's default executor and of the mock upstream."""
    return {
        thread
        for thread in threading.enumerate()
        if not thread.name.startswith("asyncio_") and "process_request" not in thread.name
    }


def get_process_state():
    names = ("", "streamweir", "mcp", "client", "httpx2", "httpcore2")
    loggers = [logging.getLogger(name) for name in names]
    return (
        dict(os.environ),
        [(logger.level, list(logger.handlers)) for logger in loggers],
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    )


@pytest.mark.parametrize(
    ("event_type", "expected_last_role"),
    [
        ("message_update", "assistant"),
        ("auto_retry_start", "user"),
        ("tool_execution_start", "toolResult"),
    ],
)
def test_close_ends_run_and_leaves_no_task_or_thread(
    upstream, mcp_config, tmp_path, monkeypatch, event_type, expected_last_role
):
    hanging_call = build_call_spec("hang", "a", status_file=str(tmp_path / "status"))
    replies = {
        "message_update": Reply(*build_frames(API, TextSpec("Part"))[:3], HANG),
        "auto_retry_start": build_error_reply(429, retry_after="19"),
        "tool_execution_start": build_blocks_body(hanging_call),
    }
    model = upstream.add_script(replies[event_type]).model
    event_log = tmp_path / "events"
    event_log.touch()
    hook_path = tmp_path / f"hook_{event_type}.py"
    hook_path.write_text(HOOK_SOURCE.format(path=str(event_log)))
    config = build_isolated_config(
        tmp_path,
        f"[sessions]\nretention_days = 1\n"
        f'[hooks]\non_event = "{hook_path}:on_event"\n'
        f"{mcp_config}{upstream.build_providers_toml()}",
    )
    monkeypatch.setattr(sys, "path", list(sys.path))

    async def close_during_run():
        async with open_runtime(config) as runtime:
            options = CreateSession(model=model, mcp_servers=["web"])
            sessions = await runtime.sessions.load_service()
            session_id = await sessions.create(CALLER, options)
            run_input = PromptInput(PromptRequest(prompt="Go."))
            await sessions.start_run(CALLER, session_id, run_input, lambda _: "/")
            await asyncio.to_thread(wait_until, lambda: event_type in event_log.read_text())
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert list_runtime_threads() <= initial_threads
        async with open_runtime(config) as runtime:
            sessions = await runtime.sessions.load_service()
            return await sessions.get_view(CALLER, session_id)

    process_state, initial_threads = get_process_state(), list_runtime_threads()
    view = asyncio.run(close_during_run())

    end_event = json.loads(event_log.read_text().splitlines()[-1])
    assert (end_event["type"], end_event["status"]) == ("agent_end", "failed")
    assert "shut down" in view.last_run.error.message
    assert (view.status, view.messages[-1].role) == ("idle", expected_last_role)
    assert get_process_state() == process_state
