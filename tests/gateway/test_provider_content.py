"""Provider tools on providers that have only `api` and `base_url`, with unknown model ids."""

import base64
import io
import wave

import pytest

from tests.support import provider_tool_streams as streams
from tests.support.cited_responses import (
    GEMINI,
    SEOUL,
    TOKYO,
    build_support,
    encode_gemini_ending,
)
from tests.support.grammar import assert_event_grammar
from tests.support.provider_tool_streams import (
    ANTHROPIC,
    RESPONSES,
    SEARCH_BODIES,
    URL,
    build_anthropic_body,
    build_responses_body,
    build_server_call,
    build_server_result,
    build_text,
)
from tests.support.response_builders import encode_chat_chunk
from tests.support.server import GatewayProcess, iter_frames, read_until
from tests.support.upstream import HANG, Reply

QUESTION = {"role": "user", "content": "Weather?"}
UNKNOWN_BLOCKS = [
    {"type": "atlas_tool_use", "id": "atlas_1", "name": "map", "input": {"city": "東京"}},
    {"type": "atlas_tool_result", "tool_use_id": "atlas_1", "content": []},
    {"type": "hologram", "frames": [1]},
]
CONFIG = '[retry]\nmax_attempts = 1\n[prices."*"]\ninput = 0.000001\noutput = 0\n'


def build_config(upstream):
    providers = upstream.build_providers_toml()
    options = 'allow_options = ["generationConfig"]'
    return CONFIG + providers.replace('api_key_env = "UPSTREAM_KEY"', options)


@pytest.fixture(scope="module")
def gateways(upstream, tmp_path_factory):
    config = build_config(upstream)
    processes = [GatewayProcess(tmp_path_factory.mktemp("gateway"), config) for _ in range(2)]
    yield processes
    for process in processes:
        process.stop()


@pytest.fixture
def gateway(gateways):
    return gateways[0]


def fetch_message(gateway, script, *messages, **fields):
    events = gateway.fetch_events(script.model, messages=[QUESTION, *messages], **fields)
    return assert_event_grammar(events)["message"]


def replay_on_second_gateway(gateways, script, **fields):
    """Returns the provider's request body for the turn after the script's first response."""
    message = fetch_message(gateways[0], script, **fields)
    fetch_message(gateways[1], script, message, QUESTION, **fields)
    return script.requests[-1].body


def test_second_gateway_replays_unknown_blocks_files_and_the_container(gateways, upstream):
    blocks = [*UNKNOWN_BLOCKS, *streams.CODE_BLOCKS]
    script = upstream.add_script(build_anthropic_body(blocks, container={"id": "container_1"}))

    body = replay_on_second_gateway(gateways, script, providerTools=[{"type": "codeExecution"}])

    assert body["messages"][1]["content"] == blocks
    assert body["container"] == "container_1"


def test_second_gateway_replays_unknown_and_code_items(gateways, upstream):
    items = [streams.REASONING_ITEM, {"type": "hologram_call", "id": "h_1"}, streams.CODE_ITEM]
    script = upstream.add_script(build_responses_body(items), api=RESPONSES)

    assert replay_on_second_gateway(gateways, script)["input"][1:-1] == items


def test_second_gateway_replays_an_unknown_gemini_part(gateways, upstream):
    parts = [{"hologram": {"frames": [1]}, "thoughtSignature": "c2ln"}, {"text": "Done."}]
    script = upstream.add_script(encode_gemini_ending(*parts), api=GEMINI)

    assert replay_on_second_gateway(gateways, script)["contents"][1]["parts"] == parts


def test_citation_with_a_new_nested_field_is_still_replayed(gateways, upstream):
    citation = streams.WEB_CITATION | {"location": {"line": 1}}
    script = upstream.add_script(build_anthropic_body([build_text("晴れ", citation)]))

    (block,) = replay_on_second_gateway(gateways, script)["messages"][1]["content"]

    assert block["citations"] == [streams.WEB_CITATION]


def test_direct_caller_is_replayed_beside_server_blocks(gateway, upstream):
    call = {"type": "tool_use", "id": "t_1", "name": "f", "input": {}, "caller": {"type": "direct"}}
    blocks = [streams.SEARCH_CALL, streams.SEARCH_RESULT, call]
    script = upstream.add_script(build_anthropic_body(blocks, "tool_use"))

    fetch_message(gateway, script, fetch_message(gateway, script))

    assert script.requests[1].body["messages"][1]["content"] == blocks


@pytest.mark.parametrize(
    ("api", "search_type"), [(ANTHROPIC, "tool_search_tool_bm25"), (RESPONSES, "tool_search")]
)
def test_deferred_tool_uses_the_apis_tool_search(gateway, upstream, api, search_type):
    script = upstream.add_script(SEARCH_BODIES[api], api=api)

    fetch_message(gateway, script, tools=[{"name": "lookup", "deferred": True}])

    tools = script.requests[0].body["tools"]
    assert [tool["name"] for tool in tools if tool.get("defer_loading")] == ["lookup"]
    assert any(tool.get("type", "").startswith(search_type) for tool in tools)


def test_agents_deferred_tool_is_an_ordinary_one_for_an_unknown_model(gateway, upstream):
    script = upstream.add_script(SEARCH_BODIES[RESPONSES], api=RESPONSES)
    tool = {"name": "lookup", "input_schema": {"type": "object"}, "defer_loading": True}

    gateway.post(script.model, "/v1/messages", messages=[QUESTION], max_tokens=99, tools=[tool])

    (sent_tool,) = script.requests[0].body["tools"]
    assert (sent_tool["name"], sent_tool.get("defer_loading")) == ("lookup", None)


def test_audio_is_sent_to_responses(gateway, upstream):
    script = upstream.add_script(SEARCH_BODIES[RESPONSES], api=RESPONSES)
    audio = {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="}

    fetch_message(gateway, script, {"role": "user", "content": [audio]})

    (part,) = script.requests[0].body["input"][1]["content"]
    assert part == {"type": "input_audio", "audio_url": "data:audio/wav;base64,UklGRg=="}


def test_chat_audio_becomes_its_transcript_and_a_wav_file(gateway, upstream):
    fragments = [{"transcript": "晴", "data": "AQI="}, {"transcript": "れ"}, {"data": "AwQ="}]
    body = b"".join(encode_chat_chunk({"audio": audio}) for audio in fragments)
    script = upstream.add_script(body + b"data: [DONE]\n\n", api="openai-chat")

    text, file = fetch_message(gateway, script)["content"]

    assert (text["text"], file["mimeType"]) == ("晴れ", "audio/wav")
    with wave.open(io.BytesIO(base64.b64decode(file["data"]))) as reader:
        assert (reader.getframerate(), reader.readframes(9)) == (24_000, bytes([1, 2, 3, 4]))


@pytest.mark.parametrize(("mime_type", "is_sent"), [("audio/wav", True), ("audio/L16", False)])
def test_generated_audio_is_sent_only_in_a_common_format(gateway, upstream, mime_type, is_sent):
    script = upstream.add_script(SEARCH_BODIES["openai-chat"], api="openai-chat")
    file = {"type": "file", "mimeType": mime_type, "data": "AQIDBA=="}

    fetch_message(gateway, script, {"role": "assistant", "content": [file]}, QUESTION)

    assert (b"input_audio" in script.requests[0].raw_body) == is_sent


@pytest.mark.parametrize(("api", "fee"), [(ANTHROPIC, 0.01), (RESPONSES, 0.01), (GEMINI, 0.014)])
def test_search_costs_the_fee_of_the_apis_vendor(gateway, upstream, api, fee):
    message = fetch_message(gateway, upstream.add_script(SEARCH_BODIES[api], api=api))

    assert message["usage"]["cost"] == pytest.approx(fee)


def test_provider_options_cannot_replace_the_object_around_a_list(gateway, upstream):
    script = upstream.add_script(SEARCH_BODIES[GEMINI], api=GEMINI)

    options = {GEMINI: {"generationConfig": None}}
    response = gateway.post(script.model, stop=["END"], providerOptions=options)

    assert response.status_code == 400
    assert "generationConfig` must be an object" in response.json()["error"]["message"]


def test_unknown_item_starts_when_the_provider_begins_it(gateway, upstream):
    body = build_responses_body([{"type": "mcp_list_tools", "id": "m_1", "tools": []}])
    head = body[: body.index(b"event: response.output_item.done")]
    script = upstream.add_script(Reply(head, HANG), api=RESPONSES)

    with gateway.open_stream(script.model) as response:
        _, event = read_until(iter_frames(response), "block_start")[-1]

    assert event["blockType"] == "providerData"


def test_response_refers_to_a_page_and_a_call_from_before_the_pause(gateway, upstream):
    page = {"type": "web_fetch_result", "url": URL, "content": {"title": "Page"}}
    paused_blocks = [
        build_server_call("web_fetch", "fetch_1", url=URL),
        build_server_result("web_fetch", "fetch_1", page),
        build_server_call("tool_search_tool_bm25", "search_1", query="weather"),
    ]
    citation = {"type": "char_location", "document_index": 0, "document_title": "Page"}
    final_blocks = [build_server_result("tool_search", "search_1", {}), build_text("晴", citation)]
    script = upstream.add_script(
        build_anthropic_body(paused_blocks, "pause_turn"), build_anthropic_body(final_blocks)
    )

    message = fetch_message(gateway, script, providerTools=[{"type": "webFetch"}])

    assert [block["name"] for block in message["content"][2:4]] == ["tool_search_tool_bm25"] * 2
    assert [citation["url"] for citation in message["citations"]] == [URL]


@pytest.mark.parametrize("counts_from_first_response", [False, True])
def test_grounding_after_a_continuation_selects_its_text(
    gateway, upstream, counts_from_first_response
):
    first_text, second_text = "서울은 😀 맑음. ", "東京は雨🌧です。"
    text = first_text + second_text if counts_from_first_response else second_text
    expected = ["😀 맑음", "雨🌧"] if counts_from_first_response else ["雨🌧"]
    grounding = {
        "groundingChunks": [{"web": SEOUL}, {"web": TOKYO}][: len(expected)],
        "groundingSupports": [
            build_support(text, segment, index) for index, segment in enumerate(expected)
        ],
    }
    script = upstream.add_script(
        encode_gemini_ending({"text": first_text}, finish="CONTINUATION", continuationToken="t"),
        encode_gemini_ending({"text": second_text}, groundingMetadata=grounding),
        api=GEMINI,
    )

    message = fetch_message(gateway, script)

    (block,) = message["content"]
    assert [
        block["text"][citation["start"] : citation["end"]] for citation in message["citations"]
    ] == expected
