"""Provider tools, citations and files in the responses of the Messages and Responses APIs."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.providers.decoding.helpers import (
    decode_message,
    iterate_members,
    remove_signatures,
    split_chunks,
)
from tests.providers.decoding.test_fixtures import IRREGULAR_VALUES
from tests.support import provider_tool_streams as streams
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.provider_tool_streams import (
    ANTHROPIC,
    CLAIM,
    RESPONSES,
    URL,
    build_anthropic_body,
    build_message_item,
    build_responses_body,
    build_server_call,
    build_server_result,
    build_text,
)

COMPACTION = {"type": "compaction", "content": "요약 📝"}
BODIES = {
    ANTHROPIC: build_anthropic_body(
        [COMPACTION, *streams.SEARCH_BLOCKS, *streams.CODE_BLOCKS], container={"id": "container_1"}
    ),
    RESPONSES: build_responses_body(
        [*streams.SEARCH_ITEMS, streams.CODE_ITEM, streams.IMAGE_ITEM], final_items=[]
    ),
}


def list_cited_spans(message):
    return [
        message["content"][citation["contentIndex"]]["text"][citation["start"] : citation["end"]]
        for citation in message.get("citations", ())
        if "contentIndex" in citation
    ]


@pytest.mark.parametrize(("api", "call_id"), [(ANTHROPIC, "srvtoolu_1"), (RESPONSES, "ws_1")])
def test_search_has_a_call_sources_a_citation_and_a_billed_use(replay, api, call_id):
    message = decode_message(replay, api, streams.SEARCH_BODIES[api])

    call, result = (block for block in message["content"] if "name" in block)
    assert (call["id"], call["name"]) == (call_id, "webSearch")
    assert call["arguments"] == {"query": "서울 날씨"}
    assert (result["toolCallId"], result["sources"][0]["url"]) == (call_id, URL)
    assert list_cited_spans(message) == [CLAIM]
    assert (message["citations"][0]["url"], message["citations"][0]["title"]) == (URL, "날씨")
    assert message["usage"]["providerToolCalls"] == {"webSearch": 1}
    assert message["stopReason"] == "stop"


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 5, 7, 16, 61, 512])
@pytest.mark.parametrize("api", BODIES)
def test_message_is_the_same_at_every_chunk_size(replay, api, chunk_size):
    body = BODIES[api]
    chunks = split_chunks(body, chunk_size)

    message, expected = decode_message(replay, api, *chunks), decode_message(replay, api, body)

    assert message | {"timing": None} == expected | {"timing": None}
    assert list_cited_spans(message) == [CLAIM]


@pytest.mark.parametrize("api", BODIES)
def test_response_truncated_at_any_byte_has_a_prefix_of_the_blocks_and_valid_citations(replay, api):
    body = BODIES[api]
    complete = decode_message(replay, api, body)

    for length in range(len(body)):
        message = decode_message(replay, api, body[:length])

        finished_blocks = message["content"][:-1]
        assert finished_blocks == complete["content"][: len(finished_blocks)]
        assert set(list_cited_spans(message)) <= {"", CLAIM}
        if message["stopReason"] != "error":
            assert get_message_text(message) == get_message_text(complete)


@settings(max_examples=300, derandomize=True)
@given(st.sampled_from(list(BODIES)), st.data())
def test_mutated_tool_events_never_cause_an_internal_error(replay, api, data):
    lines = BODIES[api].split(b"\n")
    payloads = [json.loads(line[5:]) for line in lines if line.startswith(b"data:")]
    for _ in range(data.draw(st.integers(1, 4))):
        container, key = data.draw(st.sampled_from(list(iterate_members(payloads))))
        container[key] = json.loads(json.dumps(data.draw(IRREGULAR_VALUES)))

    events = replay(api, *(f"data: {json.dumps(payload)}\n\n".encode() for payload in payloads))

    terminal = assert_event_grammar(events)
    assert terminal.get("error", {}).get("code") != "internal"
    history = [{"role": "user", "content": "Hi."}, terminal["message"]]
    assert replay(api, BODIES[api], messages=history)[-1]["type"] == "done"


@pytest.mark.parametrize("api", BODIES)
def test_call_starts_before_its_arguments_arrive_and_is_null_if_they_never_do(replay, api):
    body = streams.SEARCH_BODIES[api]

    message = decode_message(replay, api, body[: body.index("서울".encode())])

    assert remove_signatures(message["content"])[-1]["arguments"] is None
    assert "providerToolCalls" not in message["usage"]


@pytest.mark.parametrize("api", BODIES)
def test_search_is_billed_when_the_response_fails_after_it(replay, api):
    body = streams.SEARCH_BODIES[api]

    message = decode_message(replay, api, body[: body.index(CLAIM.encode())])

    assert (message["stopReason"], message["usage"]["providerToolCalls"]) == (
        "error",
        {"webSearch": 1},
    )


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (ANTHROPIC, {"type": "message", "content": streams.SEARCH_BLOCKS}),
        (RESPONSES, {"object": "response", "output": streams.SEARCH_ITEMS}),
    ],
)
def test_unstreamed_body_has_the_same_content_as_the_stream(replay, api, body):
    message = decode_message(replay, api, json.dumps(body).encode())

    expected = decode_message(replay, api, streams.SEARCH_BODIES[api])
    assert remove_signatures(message["content"]) == remove_signatures(expected["content"])
    assert message["citations"] == expected["citations"]
    assert message["usage"]["providerToolCalls"] == {"webSearch": 1}


def test_anthropic_code_result_has_its_output_its_file_and_the_container(replay):
    body = build_anthropic_body(streams.CODE_BLOCKS, container={"id": "container_1"})

    _, result, file, _, container = remove_signatures(
        decode_message(replay, ANTHROPIC, body)["content"]
    )

    assert (result["name"], result["result"]) == ("codeExecution", "saved\n")
    assert (file["type"], file["fileId"]) == ("file", "file_1")
    assert container == {"type": "providerData", "name": "container"}


def test_failed_anthropic_search_is_an_error_result_and_is_not_billed(replay):
    error = {"type": "web_search_tool_result_error", "error_code": "max_uses_exceeded"}
    blocks = [streams.SEARCH_CALL, build_server_result("web_search", "srvtoolu_1", error)]

    message = decode_message(replay, ANTHROPIC, build_anthropic_body(blocks))

    result = message["content"][1]
    assert (result["isError"], result["result"]) == (True, "max_uses_exceeded")
    assert "providerToolCalls" not in message["usage"]


def test_fetched_page_is_a_source_and_its_citation_has_the_url(replay):
    page = {"type": "web_fetch_result", "url": URL, "content": {"type": "document", "title": "T"}}
    citation = {"type": "char_location", "document_index": 0, "document_title": "T"}
    blocks = [
        build_server_call("web_fetch", "srvtoolu_1", url=URL),
        build_server_result("web_fetch", "srvtoolu_1", page),
        build_text(CLAIM, citation),
    ]

    message = decode_message(replay, ANTHROPIC, build_anthropic_body(blocks))

    assert message["content"][1]["sources"] == [{"url": URL, "title": "T"}]
    assert (message["citations"][0]["url"], message["citations"][0]["documentIndex"]) == (URL, 0)


def test_image_data_is_held_once_and_not_in_a_signature(replay):
    plot = {"type": "image", "url": f"data:image/png;base64,{streams.PNG}"}
    items = [streams.IMAGE_ITEM, streams.CODE_ITEM | {"outputs": [plot]}]

    message = decode_message(replay, RESPONSES, build_responses_body(items))

    files = [block for block in message["content"] if block["type"] == "file"]
    assert [(file["mimeType"], file["data"]) for file in files] == [("image/png", streams.PNG)] * 2
    assert json.dumps(message).count(streams.PNG) == 2


def test_annotation_of_a_later_part_is_offset_by_the_earlier_parts(replay):
    item = build_message_item(("머리말 🎈", []), (streams.ANSWER, [streams.URL_ANNOTATION]))

    message = decode_message(replay, RESPONSES, build_responses_body([item]))

    assert list_cited_spans(message) == [CLAIM]


def test_file_annotations_give_citations_and_one_file_for_each_container_file(replay):
    link = {"type": "container_file_citation", "file_id": "cfile_1", "filename": "sums.csv"}
    annotations = [
        {"type": "file_citation", "file_id": "file-1", "filename": "a.pdf", "index": 2},
        link | {"start_index": 0, "end_index": 1},
        link | {"start_index": 1, "end_index": 3},
    ]

    message = decode_message(
        replay, RESPONSES, build_responses_body([build_message_item(("가😀나", annotations))])
    )

    assert list_cited_spans(message) == ["", "가", "😀나"]
    assert message["content"][1:] == [
        {"type": "file", "mimeType": "text/csv", "fileId": "cfile_1", "name": "sums.csv"}
    ]


def test_item_whose_id_changes_in_the_final_response_is_not_repeated(replay):
    body = build_responses_body([streams.SEARCH_ITEM], [streams.SEARCH_ITEM | {"id": "ws_other"}])

    message = decode_message(replay, RESPONSES, body)

    assert [block["type"] for block in message["content"]] == [
        "providerToolCall",
        "providerToolResult",
    ]
    assert message["usage"]["providerToolCalls"] == {"webSearch": 1}


def test_paused_turn_is_sent_back_last_with_its_container_and_open_call(replay):
    first_blocks = [build_text("Searching. "), streams.SEARCH_CALL]
    responses = [
        [build_anthropic_body(first_blocks, "pause_turn", container={"id": "container_1"})],
        [build_anthropic_body(streams.SEARCH_BLOCKS[1:])],
    ]

    events = replay.replay_attempts(ANTHROPIC, responses, provider_tools=[{"type": "webSearch"}])

    message = assert_event_grammar(events)["message"]
    first_body, second_body = replay.request_bodies
    assert second_body["messages"][1:] == [{"role": "assistant", "content": first_blocks}]
    assert (second_body["container"], second_body["tools"]) == ("container_1", first_body["tools"])
    assert (message["stopReason"], list_cited_spans(message)) == ("stop", [CLAIM])
    replay(ANTHROPIC, *responses[1], messages=[{"role": "user", "content": "Hi."}, message])
    replayed_blocks = replay.request_bodies[0]["messages"][1]["content"]
    assert replayed_blocks == first_blocks + streams.SEARCH_BLOCKS[1:]


def test_empty_continuation_with_zero_usage_adds_no_estimated_tokens(replay):
    empty_body = build_anthropic_body([], usage={"input_tokens": 0, "output_tokens": 0}).replace(
        b'"input_tokens":10,"output_tokens":1', b'"input_tokens":0,"output_tokens":0'
    )
    responses = [[build_anthropic_body(streams.SEARCH_BLOCKS, "pause_turn")], [empty_body]]

    usage = replay.replay_attempts(ANTHROPIC, responses)[-1]["message"]["usage"]

    assert (usage["input"], usage["output"], usage.get("estimated")) == (10, 5, None)


def test_lone_surrogate_in_the_type_of_an_unknown_result_is_replaced(replay):
    blocks = [{"type": "memo", "id": "a"}, {"type": "memo_SURROGATE", "tool_use_id": "a"}]
    body = build_anthropic_body(blocks).replace(b"SURROGATE", rb"\ud83d")

    message = decode_message(replay, ANTHROPIC, body)

    assert [block["name"] for block in message["content"]] == ["memo", "memo_\ufffd"]
