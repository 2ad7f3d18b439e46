"""Provider tools, citations, files, continuation, hedging and weights in sessions."""

import json

import pytest

from streamweir.sessions.compaction.truncation import (
    find_cut_index,
    remove_context_references,
    remove_provider_output,
)
from streamweir.stream import (
    AssistantTurn,
    Citation,
    File,
    ProviderToolCall,
    ProviderToolResult,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from tests.support.anthropic_blocks import (
    build_response_body,
    build_search_blocks,
    build_text_block,
)
from tests.support.response_builders import TextSpec, build_frames
from tests.support.session_client import (
    API,
    LOOKUP_TOOL,
    SessionClient,
    build_text_body,
    dump_sent_messages,
)
from tests.support.upstream import DROP, Reply, build_error_reply

SOURCE = ("https://example.com/weirs", "Weirs")
SEARCH_TOOLS = [{"type": "webSearch"}]
PROVIDER_CALL = ProviderToolCall(id="s1", name="webSearch", arguments={})
PROVIDER_RESULT = ProviderToolResult(tool_call_id="s1", name="webSearch", result="x" * 400)


@pytest.fixture(scope="module")
def server(start_module_gateway):
    return start_module_gateway(
        "[retry]\nbase_delay = 0.01\nmax_attempts = 2\ncooldown = 0\n"
        '[models.balanced]\ntargets = ["demo/echo", "demo/tools"]\nweights = [1, 1]\n'
    )


def list_update_types(run):
    return [
        event["assistantMessageEvent"]["type"] for event in run.filter_by_type("message_update")
    ]


def test_search_is_streamed_stored_and_replayed_exactly(server, upstream):
    blocks = [*build_search_blocks("堰", SOURCE), build_text_block("A 堰 😀", SOURCE)]
    script = upstream.add_script(build_response_body(*blocks), build_text_body("Yes."))
    session = SessionClient.create(server, script.model, providerTools=SEARCH_TOOLS)

    run = session.send_prompt()
    session.send_prompt("Sure?")

    assert run.status == "completed"
    assert list_update_types(run) == [
        *["block_start", "block_end"] * 2,
        *["text_start", "text_delta", "citation", "text_end"],
    ]
    assert session.fetch_view()["messages"][1] == run.messages[-1]
    assert [tool["name"] for tool in script.requests[0].body["tools"]] == ["web_search"]
    assert script.requests[1].body["messages"][1]["content"] == blocks


@pytest.mark.parametrize(
    ("scope", "blocks"),
    [
        ("text", [build_text_block("The key is hun", SOURCE), build_text_block("ter2.")]),
        ("text", [build_text_block("The key is hunter2", SOURCE)]),
        ("tool:webSearch", build_search_blocks("hunter2", SOURCE)),
    ],
    ids=["across cited blocks", "at the end", "provider call"],
)
def test_rule_blocks_a_match(server, upstream, scope, blocks):
    script = upstream.add_script(build_response_body(*blocks))
    rule = {"name": "key", "pattern": r"hunter\d\b", "reminder": "No.", "action": "block"}
    run = SessionClient.create(server, script.model, rules=[{**rule, "scope": scope}]).send_prompt()
    assert run.end_event["error"]["code"] == "content_filter"
    assert "ter2" not in json.dumps(run)


def test_continuation_uses_the_fallback_and_keeps_the_streamed_text(server, upstream):
    frames = build_frames(API, TextSpec("One two", " three."))
    first = upstream.add_script(Reply(*frames[:3], DROP), build_error_reply(529))
    second = upstream.add_script(build_text_body(" three."))
    session = SessionClient.create(
        server, first.model, fallbacks=[second.model], recovery="continue"
    )

    run = session.send_prompt()

    assert (run.status, run.streamed_text) == ("completed", "One two three.")
    assert not run.filter_by_type("message_discarded")
    assert session.fetch_view()["messages"][-1]["joins"][-1]["model"] == second.name


def test_call_that_was_cut_is_neither_pending_nor_replayed(server):
    session = SessionClient.create(
        server, "demo/cut-call", tools=[LOOKUP_TOOL], recovery="continue"
    )
    run = session.send_prompt("Oslo")
    _, cut_call, call = run.messages[-1]["content"]
    assert cut_call["arguments"] is None
    assert run.end_event["pendingToolCalls"] == session.fetch_view()["pendingToolCalls"] == [call]
    assert (
        session.send_tool_results({call["id"]: "4 °C"}).streamed_text == "The tool answered: 4 °C"
    )


def test_hedge_starts_the_fallback(server):
    session = SessionClient.create(server, "demo/slow", fallbacks=["demo/echo"], hedgeAfterMs=20)
    assert session.send_prompt().messages[-1]["model"] == "echo"


def test_sessions_are_spread_by_weight_and_stay_on_their_target(server):
    models = set()
    # With equal weights, 24 sessions all get one target with a probability of 2**-23.
    for _ in range(24):
        session = SessionClient.create(server, "balanced", maxTokens=1)
        [model] = {session.send_prompt(text).messages[-1]["model"] for text in ("A", "B")}
        models.add(model)
    assert models == {"echo", "tools"}


def test_summary_gets_searches_and_sources_without_signatures(server, upstream):
    blocks = [
        *build_search_blocks("what is a weir", SOURCE),
        build_text_block("It is "),
        build_text_block("a barrier.", SOURCE),
    ]
    script = upstream.add_script(build_response_body(*blocks), build_text_body("Noted. " * 100))
    session = SessionClient.create(server, script.model, compaction={"keepRecentTokens": 1})
    session.send_prompt()
    session.send_prompt()

    assert session.post("compact").status_code == 200

    transcript = dump_sent_messages(script.requests[2])
    for expected in ("what is a weir", "It is a barrier.", f"[cites {SOURCE[0]}]"):
        assert expected in transcript
    assert "opaque" not in transcript


def test_threshold_compaction_removes_an_old_search_with_its_citations(server, upstream):
    search = build_search_blocks("weir", SOURCE, encrypted_content="opaque" * 4000)
    search_body = build_response_body(*search, build_text_block("A barrier.", SOURCE))
    script = upstream.add_script(search_body, build_text_body("Yes."))
    session = SessionClient.create(server, script.model, compaction={"contextWindow": 2000})
    session.send_prompt()

    assert session.send_prompt("Sure?").filter_by_type("auto_compaction_end")

    [_, request] = script.requests
    assert request.body["messages"][1]["content"] == [{"type": "text", "text": "A barrier."}]
    assert len(session.fetch_view()["messages"][1]["content"]) == 3


def test_cut_never_separates_a_provider_result_from_its_call():
    messages = [
        UserMessage(content="Go."),
        AssistantTurn(content=[PROVIDER_CALL, ToolCall(id="c1", name="f", arguments={})]),
        ToolResultMessage(tool_call_id="c1", content="Done."),
        AssistantTurn(content=[PROVIDER_RESULT, Text(text="Found.")]),
    ]
    assert {find_cut_index(messages, tokens) for tokens in range(300)} == {0, 1}


def test_provider_output_is_removed_in_pairs_and_citations_follow_their_text():
    open_call = PROVIDER_CALL.model_copy(update={"id": "s2"})
    file = File(mime_type="image/png", data="AAAA")
    cited = AssistantTurn(
        content=[Thinking(thinking="Hm."), PROVIDER_RESULT, Text(text="A", signature="s"), file],
        citations=[Citation(url=SOURCE[0], content_index=2, start=0, end=1)],
    )
    messages = remove_provider_output([AssistantTurn(content=[PROVIDER_CALL, open_call]), cited])
    first, second = map(remove_context_references, messages)
    assert first.content == [open_call]
    assert second.content == [Text(text="A"), Text(text="[file: image/png]")]
    assert second.citations[0].content_index == 0
