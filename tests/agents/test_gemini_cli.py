"""The real Gemini CLI runs a tool loop through the gateway."""

import json
from functools import partial

import pytest

from tests.support.agent_clis import GATEWAY_KEY, GeminiCli, assert_gateway_is_transparent
from tests.support.provider_tool_streams import ANTHROPIC, RESPONSES
from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_stream_body

GEMINI = "google-generative-ai"
MODELS = {GEMINI: "gemini-3.8-flash", ANTHROPIC: "claude-sonnet-5-6", RESPONSES: "gpt-5.5"}
NOTE = "The meeting is in Seoul."


def run_session(directory, upstream, api, base_url, api_key):
    call = ToolCallSpec("read_file", '{"file_path": "note.txt"}', id="call_read")
    script = upstream.add_script(
        build_stream_body(api, ThinkingSpec("Read it.", signature="c2lnbmVk"), call),
        build_stream_body(api, TextSpec("In Seoul.")),
        api=api,
        name=MODELS[api],
    )
    agent = GeminiCli(directory, base_url, MODELS[api], api_key)
    (agent.working_directory / "note.txt").write_text(NOTE)

    *_, message, result = agent.send_prompt("Where is the meeting?")

    assert (message["content"], result["status"]) == ("In Seoul.", "success")
    _, answer = (json.dumps(request.body) for request in script.requests)
    assert NOTE in answer
    assert api == GEMINI or "c2lnbmVk" in answer
    return script.requests


def test_gemini_receives_the_same_requests_as_without_the_gateway(gateway, upstream, tmp_path):
    run = partial(run_session, tmp_path, upstream, GEMINI)
    assert_gateway_is_transparent(run, gateway, upstream)


@pytest.mark.parametrize("api", [ANTHROPIC, RESPONSES])
def test_session_runs_on_another_vendor(gateway, upstream, tmp_path, api):
    run_session(tmp_path, upstream, api, gateway.url, GATEWAY_KEY)
