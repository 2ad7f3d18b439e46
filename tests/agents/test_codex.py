"""The real Codex loads a deferred tool, searches and compacts through the gateway."""

import json
from functools import partial

import pytest

from tests.support.agent_clis import (
    GATEWAY_KEY,
    Codex,
    CodexWithRemoteCompaction,
    assert_gateway_is_transparent,
)
from tests.support.passthrough import build_vendor_providers_toml
from tests.support.provider_tool_streams import (
    ANSWER,
    REASONING_ITEM,
    SEARCH_BLOCKS,
    SEARCH_ITEMS,
    build_anthropic_body,
    build_message_item,
    build_responses_body,
    build_text,
)

SUMMARY = "The user asked about Seoul."
# Above Codex's threshold for automatic compaction.
FULL_CONTEXT_TOKENS = 900_000
# For its newer models, Codex declares tools in `input`, and calls them from a script.
CODE_MODE_MODEL = "gpt-6.1-sol"
SCRIPT = "text(6 * 7 + ' apples')"
LOAD_ARGUMENTS = {"query": "get goal"}
CODEX_CLASSES = [Codex, CodexWithRemoteCompaction]


@pytest.fixture(scope="module")
def alias_gateway(start_module_gateway, upstream):
    """Serves the model names that Codex knows with Claude."""
    aliases = "".join(
        f'[models."{name}"]\ntargets = ["anthropic/claude-sonnet-5-6"]\n'
        for name in ("gpt-5.5", CODE_MODE_MODEL)
    )
    return start_module_gateway(aliases + build_vendor_providers_toml(upstream))


def run_prompts(agent):
    items = [event["item"] for event in agent.send_prompt("Weather in Seoul?") if "item" in event]
    assert "web_search" in [item["type"] for item in items]
    assert items[-1]["text"] == ANSWER
    assert agent.send_prompt("Thanks.", resume=True)[-2]["item"]["text"] == "Goodbye."


def run_gpt_session(codex_class, directory, upstream, base_url, api_key):
    load_call = {"type": "tool_search_call", "id": "ts_1", "call_id": "call_load"}
    load_call |= {"execution": "client", "status": "completed", "arguments": LOAD_ARGUMENTS}
    goal_call = {"type": "function_call", "id": "fc_1", "call_id": "call_goal"}
    goal_call |= {"namespace": "goals", "name": "get_goal", "arguments": "{}"}
    summary = build_message_item((SUMMARY, []), item_id="msg_2")
    if codex_class is CodexWithRemoteCompaction:
        summary = {"type": "compaction", "id": "cmp_1", "encrypted_content": SUMMARY}
    script = upstream.add_script(
        build_responses_body([REASONING_ITEM | {"id": "rs_0"}, load_call]),
        build_responses_body([goal_call]),
        build_responses_body(SEARCH_ITEMS, input_tokens=FULL_CONTEXT_TOKENS),
        build_responses_body([summary]),
        build_responses_body([build_message_item(("Goodbye.", []), item_id="msg_3")]),
        name="gpt-5.5",
    )

    run_prompts(codex_class(directory, base_url, "gpt-5.5", api_key))

    first, loaded, called, _, compacted = (request.body for request in script.requests)
    assert "get_goal" not in json.dumps(first["tools"])
    assert "get_goal" in json.dumps(loaded["input"][-1]["tools"])
    assert "remainingTokens" in called["input"][-1]["output"]
    assert SUMMARY in json.dumps(compacted)
    assert "call_goal" not in json.dumps(compacted)
    return script.requests


@pytest.mark.parametrize("codex_class", CODEX_CLASSES)
def test_gpt_receives_the_same_requests_as_without_the_gateway(
    gateway, upstream, tmp_path, codex_class
):
    run = partial(run_gpt_session, codex_class, tmp_path, upstream)
    assert_gateway_is_transparent(run, gateway, upstream)


@pytest.mark.parametrize("codex_class", CODEX_CLASSES)
@pytest.mark.parametrize("model", ["claude-sonnet-5-6", "gpt-5.5"])
def test_session_runs_on_claude(alias_gateway, upstream, tmp_path, codex_class, model):
    """Codex defers tools only for the model names that it knows, such as the alias `gpt-5.5`."""
    calls = [("goals__get_goal", {})]
    if is_deferred := model == "gpt-5.5":
        calls.insert(0, ("tool_search", LOAD_ARGUMENTS))
    blocks = [
        {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": arguments}
        for name, arguments in calls
    ]
    script = upstream.add_script(
        *(build_anthropic_body([block], "tool_use") for block in blocks),
        build_anthropic_body(SEARCH_BLOCKS, usage={"input_tokens": FULL_CONTEXT_TOKENS}),
        build_anthropic_body([build_text(SUMMARY)]),
        build_anthropic_body([build_text("Goodbye.")]),
        name="claude-sonnet-5-6",
    )

    run_prompts(codex_class(tmp_path, alias_gateway.url, model, GATEWAY_KEY))

    bodies = [request.body for request in script.requests]
    *_, called, summarized, compacted = bodies
    assert len(bodies) == len(script.replies)
    assert ("goals__get_goal" not in json.dumps(bodies[0]["tools"])) == is_deferred
    assert {"goals__get_goal", "web_search"} <= {tool["name"] for tool in called["tools"]}
    assert "remainingTokens" in json.dumps(called["messages"][-1])
    assert ANSWER[-4:] in json.dumps(summarized, ensure_ascii=False)
    assert SUMMARY in json.dumps(compacted)
    assert "toolu_goals__get_goal" not in json.dumps(compacted)


def run_code_mode_session(directory, script, base_url, api_key):
    events = Codex(directory, base_url, CODE_MODE_MODEL, api_key).send_prompt("Multiply.")

    assert events[-2]["item"]["text"] == "Done."
    assert "42 apples" in json.dumps(script.requests[-1].body)
    return script.requests


def test_gpt_receives_the_same_code_mode_requests(gateway, upstream, tmp_path):
    call = {"type": "custom_tool_call", "id": "ctc_1", "call_id": "call_1", "name": "exec"}
    replies = [
        build_responses_body([REASONING_ITEM, call | {"input": SCRIPT}]),
        build_responses_body([build_message_item(("Done.", []))]),
    ]

    def run_session(base_url, api_key):
        script = upstream.add_script(*replies, name=CODE_MODE_MODEL)
        return run_code_mode_session(tmp_path, script, base_url, api_key)

    assert_gateway_is_transparent(run_session, gateway, upstream)


def test_code_mode_runs_on_claude(alias_gateway, upstream, tmp_path):
    call = {"type": "tool_use", "id": "toolu_1", "name": "exec", "input": {"input": SCRIPT}}
    script = upstream.add_script(
        build_anthropic_body([call], "tool_use"),
        build_anthropic_body([build_text("Done.")]),
        name="claude-sonnet-5-6",
    )

    run_code_mode_session(tmp_path, script, alias_gateway.url, GATEWAY_KEY)
