"""The real Claude Code loads a deferred tool, searches and compacts through the gateway."""

import json
from functools import partial

import pytest

from tests.support.agent_clis import GATEWAY_KEY, ClaudeCode, assert_gateway_is_transparent
from tests.support.provider_tool_streams import (
    ANTHROPIC,
    RESPONSES,
    SEARCH_BODIES,
    URL,
)
from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_stream_body

GEMINI = "google-generative-ai"
MODELS = {ANTHROPIC: "claude-sonnet-5-6", RESPONSES: "gpt-5.5", GEMINI: "gemini-3.8-flash"}
SUMMARY = "The user asked about Seoul."


def build_reply(api, number, *blocks):
    """Claude Code merges the messages that have the same id."""
    return build_stream_body(api, *blocks).replace(b'"msg_1"', b'"msg_%d0"' % number)


def run_session(directory, upstream, api, base_url, api_key):
    load_call = ToolCallSpec("ToolSearch", '{"query": "select:WebSearch"}', id="call_load")
    search_call = ToolCallSpec("WebSearch", '{"query": "Seoul weather"}', id="call_search")
    script = upstream.add_script(
        build_reply(api, 1, ThinkingSpec("Load it.", signature="c2lnbmVk"), load_call),
        build_reply(api, 2, search_call),
        SEARCH_BODIES[api],
        build_reply(api, 3, TextSpec("It is sunny.")),
        build_reply(api, 4, TextSpec(f"<summary>{SUMMARY}</summary>")),
        build_reply(api, 5, TextSpec("Goodbye.")),
        api=api,
        name=MODELS[api],
    )
    agent = ClaudeCode(directory, base_url, MODELS[api], api_key)

    assert agent.send_prompt("What is the weather in Seoul?")[-1]["result"] == "It is sunny."
    events = agent.send_prompt("/compact", resume=True)
    assert "compact_boundary" in [event.get("subtype") for event in events]
    assert agent.send_prompt("Thanks.", resume=True)[-1]["result"] == "Goodbye."

    first, loaded, search, answer, _, compacted = (request.body for request in script.requests)
    assert '"WebSearch"' not in json.dumps(first["tools"])
    assert '"WebSearch"' in json.dumps(loaded["tools"])
    assert "c2lnbmVk" in json.dumps(loaded)
    assert ("googleSearch" if api == GEMINI else "web_search") in json.dumps(search["tools"])
    assert URL in json.dumps(answer)
    assert SUMMARY in json.dumps(compacted)
    assert "Load it." not in json.dumps(compacted)
    return script.requests


def test_claude_receives_the_same_requests_as_without_the_gateway(gateway, upstream, tmp_path):
    run = partial(run_session, tmp_path, upstream, ANTHROPIC)
    assert_gateway_is_transparent(run, gateway, upstream)


@pytest.mark.parametrize("api", [RESPONSES, GEMINI])
def test_session_runs_on_another_vendor(gateway, upstream, tmp_path, api):
    run_session(tmp_path, upstream, api, gateway.url, GATEWAY_KEY)
