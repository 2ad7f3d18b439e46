"""Provider tools, citations and files in the responses of Gemini and Chat Completions."""

import json
import re
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamweir.providers.decoding.text_ranges import Utf8TextIndex
from tests.providers.decoding.helpers import (
    decode_message,
    iterate_members,
    remove_signatures,
    split_chunks,
)
from tests.support.cited_responses import (
    CHAT,
    CODE_PART,
    CODE_RESULT_PART,
    DONE_FRAME,
    FIRST_TEXT,
    GEMINI,
    IMAGE_DATA,
    IMAGE_PART,
    SEARCH_CALL_PART,
    SEARCH_RESULT_PART,
    SECOND_TEXT,
    SEOUL,
    TOKYO,
    UNCITED,
    build_chat_body,
    build_gemini_body,
    build_support,
    encode_gemini_ending,
    list_cited_texts,
)
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import encode_chat_chunk, encode_frame, encode_gemini_chunk

BODIES = {GEMINI: build_gemini_body(), CHAT: build_chat_body()}
CHAT_LAST_FRAMES = encode_chat_chunk({}, "stop") + DONE_FRAME


@pytest.fixture
def decode(replay):
    return partial(decode_message, replay)


def list_blocks(message):
    """Returns the blocks without signatures, and with generated ids numbered from 0."""
    ids = {}
    text = re.sub(
        r"call_[0-9a-f]{24}",
        lambda match: str(ids.setdefault(match[0], len(ids))),
        json.dumps(message["content"]),
    )
    return remove_signatures(json.loads(text))


def build_call(call_id, name, **arguments):
    return {"type": "providerToolCall", "id": call_id, "name": name, "arguments": arguments}


def build_result(call_id, name, **fields):
    return {"type": "providerToolResult", "toolCallId": call_id, "name": name, **fields}


def build_sources(*chunks):
    return [{"url": chunk["uri"], "title": chunk["title"]} for chunk in chunks]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 4096])
def test_gemini_code_image_and_grounding_decode_at_any_chunk_size(decode, size):
    message = decode(GEMINI, *split_chunks(BODIES[GEMINI], size))

    assert list_blocks(message) == [
        {"type": "text", "text": FIRST_TEXT},
        build_call("0", "codeExecution", language="PYTHON", code="print('雨')"),
        build_result("0", "codeExecution", result="雨\n"),
        {"type": "text", "text": SECOND_TEXT},
        {"type": "file", "mimeType": "image/png", "data": IMAGE_DATA},
        build_call("1", "webSearch", queries=["날씨", "天気"]),
        build_result("1", "webSearch", sources=build_sources(SEOUL, TOKYO, UNCITED)),
    ]
    assert list_cited_texts(message) == [
        (SEOUL["uri"], "서울 🌧️"),
        (TOKYO["uri"], "온다. "),
        (TOKYO["uri"], "東京は晴れ 😀"),
        (UNCITED["uri"], None),
    ]
    assert (message["stopReason"], message["usage"]["providerToolCalls"]) == (
        "stop",
        {"webSearch": 2},
    )


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 4096])
def test_chat_tools_image_and_annotations_decode_at_any_chunk_size(decode, size):
    message = decode(CHAT, *split_chunks(BODIES[CHAT], size))

    assert list_blocks(message) == [
        build_call("0", "webSearch", query="날씨"),
        build_result("0", "webSearch", result="비", sources=build_sources(SEOUL)),
        {"type": "text", "text": FIRST_TEXT + SECOND_TEXT},
        {"type": "file", "mimeType": "image/webp", "data": IMAGE_DATA},
    ]
    assert list_cited_texts(message) == [(TOKYO["uri"], "東京は晴れ 😀")]
    assert message["usage"]["providerToolCalls"] == {"webSearch": 1, "imageGeneration": 1}


@pytest.mark.parametrize("api", BODIES)
def test_response_truncated_at_any_byte_keeps_the_grammar_and_a_prefix_of_the_content(decode, api):
    body = BODIES[api]
    complete = decode(api, body)

    for length in range(len(body)):
        message = decode(api, body[:length])

        assert get_message_text(complete).startswith(get_message_text(message))
        cited_texts = list_cited_texts(message)
        assert cited_texts == list_cited_texts(complete)[: len(cited_texts)]
        if message["stopReason"] != "error":
            assert list_blocks(message) == list_blocks(complete)
            assert message["citations"] == complete["citations"]


@pytest.mark.parametrize("api", BODIES)
def test_any_field_with_an_irregular_value_causes_no_internal_error(replay, api):
    texts = re.findall(rb"data: (\{.*)", BODIES[api])
    member_count = len(list(iterate_members(list(map(json.loads, texts)))))

    for member_index in range(member_count):
        for value in (None, -1, 2**70, "\ud83d", [[]], {"type": []}):
            payloads = list(map(json.loads, texts))
            container, key = list(iterate_members(payloads))[member_index]
            container[key] = value
            frames = (f"data: {json.dumps(payload)}\n\n".encode() for payload in payloads)

            terminal = assert_event_grammar(replay(api, *frames))

            assert terminal.get("error", {}).get("code") != "internal", (key, value)


@pytest.mark.parametrize("offset_error", [0, -1, 1, 5000])
def test_inexact_offsets_select_the_nearest_occurrence_of_the_segment(decode, offset_error):
    text = "晴れ😀 and then, again: 晴れ😀"
    support = build_support(text, "晴れ😀", 0, offset_error=offset_error)
    grounding = {"groundingChunks": [{"web": TOKYO}], "groundingSupports": [support]}

    message = decode(GEMINI, encode_gemini_ending({"text": text}, groundingMetadata=grounding))

    assert [(entry["start"], entry["end"]) for entry in message["citations"]] == [(21, 24)]


@pytest.mark.parametrize("is_streamed", [True, False])
def test_offsets_with_a_part_index_count_from_that_part(decode, is_streamed):
    parts = [{"text": "雨 fell."}, CODE_PART, {"text": "雨 again."}]
    support = {"segment": {"partIndex": 2, "endIndex": 3}, "groundingChunkIndices": [0]}
    grounding = {"groundingChunks": [{"web": TOKYO}], "groundingSupports": [support]}
    earlier_frames = list(map(encode_gemini_chunk, parts)) if is_streamed else []
    last_parts = [] if is_streamed else parts

    message = decode(
        GEMINI, *earlier_frames, encode_gemini_ending(*last_parts, groundingMetadata=grounding)
    )

    assert message["citations"] == [
        {"url": TOKYO["uri"], "title": "天気", "contentIndex": 2, "start": 0, "end": 1}
    ]


@pytest.mark.parametrize("later_chunks", [[TOKYO], [SEOUL, TOKYO]], ids=["new", "repeated"])
def test_chunk_indices_span_the_events_of_a_response(decode, later_chunks):
    first = {"content": {"parts": [{"text": "a b"}]}}
    first["groundingMetadata"] = {"groundingChunks": [{"web": SEOUL}]}
    grounding = {
        "groundingChunks": [{"web": chunk} for chunk in later_chunks],
        "groundingSupports": [build_support("a b", "a", 0), build_support("a b", "b", 1, 9)],
    }

    message = decode(
        GEMINI,
        encode_frame({"candidates": [first]}),
        encode_gemini_ending(groundingMetadata=grounding),
    )

    assert list_cited_texts(message) == [(SEOUL["uri"], "a"), (TOKYO["uri"], "b")]


def test_fetched_page_is_a_source_and_a_failed_fetch_is_an_error_result(decode):
    statuses = {TOKYO["uri"]: "SUCCESS", UNCITED["uri"]: "PAYWALL"}
    entries = [
        {"retrievedUrl": url, "urlRetrievalStatus": f"URL_RETRIEVAL_STATUS_{status}"}
        for url, status in statuses.items()
    ]

    message = decode(
        GEMINI, encode_gemini_ending({"text": "Hi"}, urlContextMetadata={"urlMetadata": entries})
    )

    assert list_blocks(message)[1:] == [
        build_call("0", "webFetch", url=TOKYO["uri"]),
        build_result("0", "webFetch", sources=[{"url": TOKYO["uri"]}]),
        build_call("1", "webFetch", url=UNCITED["uri"]),
        build_result("1", "webFetch", result="URL_RETRIEVAL_STATUS_PAYWALL", isError=True),
    ]
    assert list_cited_texts(message) == [(TOKYO["uri"], None)]


def test_visible_search_is_not_repeated_for_its_grounding(decode):
    grounding = {"webSearchQueries": ["a", "b"], "groundingChunks": [{"web": TOKYO}]}

    message = decode(
        GEMINI,
        encode_gemini_chunk(SEARCH_CALL_PART, SEARCH_RESULT_PART),
        encode_gemini_ending({"text": "Hi"}, groundingMetadata=grounding),
    )

    assert list_blocks(message) == [
        build_call("s1", "webSearch", queries=["a", "b"]),
        build_result("s1", "webSearch"),
        {"type": "text", "text": "Hi"},
    ]
    assert message["usage"]["providerToolCalls"] == {"webSearch": 2}


def test_unknown_parts_and_draft_images_are_provider_data(decode):
    failure = {"codeExecutionResult": {"outcome": "OUTCOME_FAILED"}}
    parts = [{"hologram": {"a": 1}}, IMAGE_PART | {"thought": True}, CODE_PART, failure]

    blocks = list_blocks(decode(GEMINI, encode_gemini_ending(*parts)))

    assert blocks[:2] == [
        {"type": "providerData", "name": "hologram"},
        {"type": "providerData", "name": "inlineData"},
    ]
    assert blocks[3] == build_result("0", "codeExecution", isError=True)


def test_results_without_ids_pair_with_their_calls_in_order(decode):
    parts = [CODE_PART, CODE_PART, CODE_RESULT_PART, CODE_RESULT_PART]

    blocks = list_blocks(decode(GEMINI, encode_gemini_ending(*parts)))

    assert [block.get("id") or block["toolCallId"] for block in blocks] == ["0", "1", "0", "1"]


def test_gemini_continuation_sends_the_same_request_with_its_token(gateway, upstream):
    paused = encode_gemini_ending({"text": "晴れ"}, finish="CONTINUATION", continuationToken="dG9r")
    grounding = {
        "groundingChunks": [{"web": TOKYO}],
        "groundingSupports": [build_support("晴れ、のち雨", "雨", 0)],
    }
    last_frame = encode_gemini_ending({"text": "、のち雨"}, groundingMetadata=grounding)
    script = upstream.add_script(paused, last_frame, api=GEMINI)

    message = assert_event_grammar(gateway.fetch_events(script.model))["message"]

    assert (message["stopReason"], get_message_text(message)) == ("stop", "晴れ、のち雨")
    assert list_cited_texts(message) == [(TOKYO["uri"], "雨")]
    assert message["usage"]["input"] == 200
    assert script.requests[1].body == script.requests[0].body | {"continuationToken": "dG9r"}


def test_perplexity_sources_keep_their_order_and_its_markers_are_cited(decode):
    fields = {
        "citations": [SEOUL["uri"], TOKYO["uri"]],
        "search_results": [{"url": TOKYO["uri"], "title": "天気"}],
    }
    frames = [
        encode_frame({"choices": [{"delta": {"content": text}}], **fields})
        for text in ("😀晴れ[", "2][7].")
    ]

    message = decode(CHAT, *frames, CHAT_LAST_FRAMES)

    assert list_cited_texts(message) == [
        (SEOUL["uri"], None),
        (TOKYO["uri"], None),
        (TOKYO["uri"], "[2]"),
    ]
    assert [citation.get("title") for citation in message["citations"]] == [None, "天気", "天気"]


def test_annotations_before_the_text_without_positions_are_plain_sources(decode):
    nested = {"url": SEOUL["uri"], "start_index": 0, "end_index": 0, "content": "비"}
    annotations = [{"url_citation": nested}, {"url": TOKYO["uri"]}, {"type": "file", "file": {}}]

    message = decode(
        CHAT,
        encode_chat_chunk({"annotations": annotations}),
        encode_chat_chunk({"content": "Hi"}),
        CHAT_LAST_FRAMES,
    )

    assert message["citations"] == [{"url": SEOUL["uri"], "citedText": "비"}, {"url": TOKYO["uri"]}]


def test_unstreamed_chat_message_keeps_each_image_and_annotation_once(decode):
    message = {
        "content": [{"type": "text", "text": "Hi"}, {"type": "reference", "ids": [1]}],
        "images": [{"image_url": {"url": "https://a.example/a.png"}}],
        "annotations": [{"url_citation": {"url": TOKYO["uri"], "start_index": 0, "end_index": 9}}],
    }
    body = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()

    decoded = decode(CHAT, body)

    assert [block["type"] for block in decoded["content"]] == ["text", "providerData", "file"]
    assert list_cited_texts(decoded) == [(TOKYO["uri"], "Hi")]


@pytest.mark.parametrize("payloads", [["Ab+c" * 999], ["Ab/c" * 999], ["AAAA" * 999, "BBBB" * 999]])
def test_long_images_decode_with_or_without_escapes(decode, payloads):
    images = [{"image_url": {"url": f"data:image/png;base64,{data}"}} for data in payloads]
    frame = encode_chat_chunk({"images": images}).replace(b"b/c", rb"b\/c")

    assert [block["data"] for block in decode(CHAT, frame, CHAT_LAST_FRAMES)["content"]] == payloads


def test_groq_retry_of_a_call_fails_the_earlier_call(decode):
    tools = [
        {"index": 0, "type": "python", "arguments": '{"code": "print("a")"}'},
        {"index": 0, "type": "python", "arguments": '{"code": "1"}', "output": "1"},
    ]
    frames = [encode_chat_chunk({"executed_tools": [tool]}) for tool in (*tools, tools[1])]

    assert list_blocks(decode(CHAT, *frames, CHAT_LAST_FRAMES)) == [
        build_call("0", "codeExecution", input=tools[0]["arguments"]),
        build_result("0", "codeExecution", isError=True),
        build_call("1", "codeExecution", code="1"),
        build_result("1", "codeExecution", result="1"),
    ]


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.text("aé語😀", max_size=6), max_size=4), st.sampled_from([1, 200]), st.data())
def test_byte_ranges_select_the_same_text_as_code_point_ranges(units, repeat_count, data):
    texts = [unit * repeat_count for unit in units]
    joined = "".join(texts)
    start, end = sorted(data.draw(st.integers(0, len(joined))) for _ in range(2))

    ranges = Utf8TextIndex(enumerate(texts)).find_ranges(
        len(joined[:start].encode()), len(joined[:end].encode())
    )

    assert "".join(texts[index][low:high] for index, low, high in ranges) == joined[start:end]
    assert all(low < high for _, low, high in ranges)


@pytest.mark.parametrize("irregular_field", ["", ',"x":1e999', ',"x":NaN', ',"x":"\\ud800"'])
def test_gemini_usage_is_merged_across_repeated_and_missing_counts(decode, irregular_field):
    usages = ['"promptTokenCount":7'] * 2 + [f'"candidatesTokenCount":3{irregular_field}'] * 2
    candidates = '"candidates":[{"content":{"parts":[{"text":"a"}]}}]'
    frames = [f'data: {{{candidates},"usageMetadata":{{{usage}}}}}\r\n\r\n' for usage in usages]

    message = decode(GEMINI, "".join(frames).encode(), encode_gemini_chunk(finish="STOP"))

    assert get_message_text(message) == "aaaa"
    assert (message["usage"]["input"], message["usage"]["output"]) == (7, 3)
