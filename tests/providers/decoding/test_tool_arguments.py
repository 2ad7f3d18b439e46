import json
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamweir.common.errors import GatewayError
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.stream import Coalescer
from tests.support.grammar import assert_event_grammar, get_calls
from tests.support.response_builders import (
    ToolCallSpec,
    build_frames,
    build_stream_body,
    encode_chat_chunk,
    encode_gemini_chunk,
    encode_named_frame,
)
from tests.support.upstream import APIS

ANTHROPIC, RESPONSES, CHAT, GEMINI = APIS
DONE = b"data: [DONE]\n\n"
TEXT = '{"city":"Oslo","days":[1,{"n":2}]}'
VALUE = json.loads(TEXT)
ENCODED = json.dumps(TEXT)


def build_stream(api, fragments):
    """Builds one call from `fragments`, with no final copy of its arguments."""
    first, *rest = build_frames(api, ToolCallSpec("go", "PLACEHOLDER"))
    body = first
    for event in rest:
        if b'"PLACEHOLDER"' in event and b"delta" in event:
            body += b"".join(
                event.replace(b'"PLACEHOLDER"', json.dumps(fragment).encode())
                for fragment in fragments
            )
        else:
            body += event.replace(b"PLACEHOLDER", b"")
    return body


def feed_builder(fragments, max_bytes=2**25):
    """Returns the text emitted after each fragment, and the finished call."""
    coalescer = Coalescer(0)
    builder = BlockBuilder(coalescer, max_bytes)
    builder.set_call_identity(0, "id", "go")
    emitted = []
    for fragment in fragments:
        builder.append_arguments(0, fragment)
        emitted.append("".join(getattr(event, "delta", "") for event in coalescer.flush()))
    (call,) = builder.finish(completed=True)
    tail = "".join(getattr(event, "delta", "") for event in coalescer.flush())
    assert call.arguments is None or json.loads("".join(emitted) + tail) == call.arguments
    return emitted, call


@pytest.mark.parametrize("api", APIS[:3])
@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        pytest.param([TEXT[:3], TEXT[:12], TEXT], VALUE, id="cumulative"),
        pytest.param([TEXT[:8], TEXT[:8], TEXT, TEXT], VALUE, id="cumulative-with-repeats"),
        pytest.param(['{"a":"\ud83d', '{"a":"😀"}'], {"a": "😀"}, id="cumulative-surrogate"),
        pytest.param(['{"city":"O"}', '{"city":"Oslo"}', TEXT], VALUE, id="valid-snapshots"),
        pytest.param(['{"days":[1,{"n":2}]}', TEXT], VALUE, id="valid-snapshots-reordered"),
        pytest.param(['{"city":"Oslo"}', TEXT[:20], TEXT], VALUE, id="valid-then-partial"),
        pytest.param(['{"city":"Oslo"}', TEXT[:20], TEXT[20:]], VALUE, id="valid-then-fragments"),
        pytest.param([TEXT, '""'], VALUE, id="empty-string-last"),
        pytest.param([TEXT[:9], TEXT[9:], TEXT], VALUE, id="resent"),
        pytest.param([TEXT[:9], TEXT[9:12], TEXT], VALUE, id="resent-before-complete"),
        pytest.param([TEXT, json.dumps(VALUE, indent=1)], VALUE, id="resent-reformatted"),
        pytest.param([TEXT[:9], TEXT[9:]] * 2, VALUE, id="resent-in-fragments"),
        pytest.param([TEXT, VALUE], VALUE, id="resent-as-object"),
        pytest.param([TEXT, ENCODED], VALUE, id="resent-encoded"),
        pytest.param([TEXT + TEXT], VALUE, id="resent-in-one-delta"),
        pytest.param(["{}", "", TEXT[:9], TEXT[9:]], VALUE, id="placeholder"),
        pytest.param([{}, TEXT], VALUE, id="placeholder-object"),
        pytest.param(["{}" + TEXT], VALUE, id="placeholder-in-one-delta"),
        pytest.param([TEXT, "{}"], VALUE, id="placeholder-last"),
        pytest.param(["{}", TEXT[:9], TEXT], VALUE, id="placeholder-then-cumulative"),
        pytest.param(["{", "}", TEXT], VALUE, id="split-placeholder"),
        pytest.param(["{ ", " ", "}", *TEXT], VALUE, id="split-placeholder-with-whitespace"),
        pytest.param(["{", "}" + TEXT[:9], TEXT[9:]], VALUE, id="split-placeholder-joined"),
        pytest.param(["{ ", "}", TEXT[:9], TEXT], VALUE, id="split-placeholder-then-cumulative"),
        pytest.param(["{", "}", ENCODED], VALUE, id="split-placeholder-then-encoded"),
        pytest.param(["{", "}", "{", "}"], {}, id="split-empty-object-resent"),
        pytest.param([" ", TEXT[:3], TEXT[:12], TEXT], VALUE, id="whitespace-then-cumulative"),
        pytest.param(["\n", "\n" + TEXT[:3], "\n" + TEXT], VALUE, id="cumulative-whitespace"),
        pytest.param([TEXT[:9], TEXT[9:], "null"], VALUE, id="null-last"),
        pytest.param([TEXT[:9], TEXT, " null", "null"], VALUE, id="cumulative-then-nulls"),
        pytest.param(['{"a":', '{"a":1}', "null"], {"a": 1}, id="ambiguous-then-null"),
        pytest.param([TEXT[:9], TEXT[9:], '""'], VALUE, id="streamed-then-empty-string"),
        pytest.param(['{"a":{},"b":', "null", "}"], {"a": {}, "b": None}, id="real-null"),
        pytest.param([VALUE], VALUE, id="object"),
        pytest.param([{"city": "Os"}, VALUE], VALUE, id="object-snapshots"),
        pytest.param([ENCODED], VALUE, id="encoded-twice"),
        pytest.param(list(ENCODED), VALUE, id="encoded-twice-split"),
        pytest.param([json.dumps(ENCODED)], VALUE, id="encoded-three-times"),
        pytest.param([json.dumps(TEXT[:9]), json.dumps(TEXT[9:])], VALUE, id="each-encoded"),
        pytest.param([ENCODED[:9], ENCODED], VALUE, id="encoded-cumulative"),
        pytest.param(['{"a":"', "ha", "ha", "ha", '"}'], {"a": "hahaha"}, id="real-repeats"),
        pytest.param(['{"a":', "{}", "}"], {"a": {}}, id="real-nested-empty-object"),
        pytest.param(['{"a":', '{"a":1}}'], {"a": {"a": 1}}, id="looks-cumulative"),
        pytest.param(['{"a":', '{"a":1}', "}"], {"a": {"a": 1}}, id="looks-complete"),
        pytest.param(['{"a":', '{"a":1}'], {"a": 1}, id="cumulative-at-a-value"),
        pytest.param(["{}"], {}, id="real-empty-object"),
        pytest.param(["{}", "{}"], {}, id="empty-object-resent"),
    ],
)
def test_argument_fragments_decode_to_one_call(replay, api, fragments, expected):
    events = replay(api, build_stream(api, fragments))

    assert (assert_event_grammar(events)["reason"], get_calls(events)) == (
        "toolUse",
        [("go", expected)],
    )


@pytest.mark.parametrize("api", APIS[:3])
@pytest.mark.parametrize(
    "fragments", [['{"a":1}', ',"b":2}'], ['"text"'], ['"{\\"a\\":'], ["{}", "}"], [7]]
)
def test_irreparable_arguments_are_a_malformed_call(replay, api, fragments):
    terminal = assert_event_grammar(replay(api, build_stream(api, fragments)))

    assert terminal["error"]["code"] == "malformed_tool_call"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("fragments", [(), ("",), ("null",), ("{}",)])
def test_call_without_arguments_gets_an_empty_object_delta(replay, api, fragments):
    events = replay(
        api,
        build_stream_body(api, ToolCallSpec("go", *fragments), ToolCallSpec("next", *fragments)),
    )

    assert get_calls(events) == [("go", {}), ("next", {})]
    assert [event["delta"] for event in events if "delta" in event] == ["{}", "{}"]


@pytest.mark.parametrize("arguments", [VALUE, TEXT, ENCODED])
def test_complete_arguments_are_accepted_in_any_encoding(replay, arguments):
    block = {"type": "tool_use", "name": "go", "input": arguments}
    item = {"type": "function_call", "name": "go", "arguments": arguments}
    completed = encode_named_frame("response.completed", response={})
    streams = [
        (
            GEMINI,
            encode_gemini_chunk({"functionCall": {"name": "go", "args": arguments}}, finish="STOP"),
        ),
        (
            ANTHROPIC,
            encode_named_frame(
                "message_start", message={"content": [block], "stop_reason": "tool_use"}
            ),
        ),
        (RESPONSES, encode_named_frame("response.output_item.added", item=item) + completed),
        (RESPONSES, encode_named_frame("response.output_item.done", item=item) + completed),
        (RESPONSES, encode_named_frame("response.completed", response={"output": [item]})),
    ]

    assert [get_calls(replay(api, body)) for api, body in streams] == [[("go", VALUE)]] * 5


@pytest.mark.parametrize(
    "fragments",
    [["{}"], ["{", "}"], ["{}", TEXT], ['{"city":"Oslo"}'], [TEXT[:8], TEXT[:9]], [ENCODED[:9]]],
)
@pytest.mark.parametrize("final_text", [TEXT, ENCODED])
def test_final_copy_completes_buffered_arguments(replay, fragments, final_text):
    body = build_stream(RESPONSES, fragments).replace(
        b'"arguments": ""', b'"arguments": ' + json.dumps(final_text).encode()
    )

    assert get_calls(replay(RESPONSES, body)) == [("go", VALUE)]


A, B = '{"n":1}', '{"n":2}'


@pytest.mark.parametrize("index", [0, None])
@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([("", "f", A), ("", "g", B)], ["f" + A, "g" + B]),
        ([("", "f", A), ("", "f", B), ("", "f", A)], ["f" + A, "f" + B, "f" + A]),
        ([("", "f", A), ("", "f", A)], ["f" + A, "f" + A]),
        ([("", "f", A), ("", "", B)], ["f" + A, "f" + B]),
        ([("", "f", A), ("", "", A)], ["f" + A, "f" + A]),
        ([("", "f", {"n": 1}), ("", "f", {"n": 2})], ["f" + A, "f" + B]),
        ([("", "f", json.dumps(A)), ("", "f", json.dumps(B))], ["f" + A, "f" + B]),
        (
            [("", "f", "{}"), ("", "f", "{}"), ("", "g", ""), ("", "f", A)],
            ["f{}", "f{}", "g{}", "f" + A],
        ),
        ([("", "f", ""), ("", "", A)] * 2, ["f" + A, "f" + A]),
        ([("", "f", A[:3]), ("", "f", A[3:])] * 2, ["f" + A, "f" + A]),
        ([("x", "f", A), ("x", "f", B), ("x", "g", B)], ["f" + A, "f" + B, "g" + B]),
        ([("x", "f", A), ("", "f", B)], ["f" + A, "f" + B]),
        ([("x", "f", A), ("", "", B)], ["f" + A, "f" + B]),
        ([("", "f", A + B)], ["f" + A, "f" + B]),
        ([("x", "f", ""), ("y", "f", json.dumps(A))], ["f{}", "f" + A]),
        # The remaining rows are one call each.
        ([("x", "f", A[:2]), ("y", "f", A[2:4]), ("z", "f", A[4:])], ["f" + A]),
        ([("x", "f", A), ("x", "f", A)], ["f" + A]),
        ([("x", "f", A), ("", "f", A), ("", "", A)], ["f" + A]),
        ([("x", "f", "{}"), ("x", "f", A)], ["f" + A]),
        ([("x", "f", {"n": "a"}), ("x", "f", {"n": "ab"})], ['f{"n":"ab"}']),
        ([("", "f", "{}"), ("", "", A)], ["f" + A]),
        ([("", "f", "{}"), ("", "f", ""), ("", "f", A[:3]), ("", "f", A[3:])], ["f" + A]),
        ([("", "f", A[:3]), ("", "", A[3:]), ("", "f", A)], ["f" + A]),
        ([("", "f", A), ("", "f", "")], ["f" + A]),
    ],
)
def test_deltas_on_one_index_are_split_into_calls(replay, index, deltas, expected):
    calls = (
        {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in deltas
    )

    events = replay(CHAT, *(encode_chat_chunk({"tool_calls": [call]}) for call in calls), DONE)

    assert get_calls(events) == [(call[0], json.loads(call[1:])) for call in expected]


@pytest.mark.parametrize("second", [A, B])
@pytest.mark.parametrize("steps", [["added", "done"], ["added"], ["done"]])
def test_responses_calls_on_one_index_without_ids_stay_separate(replay, second, steps):
    items = [{"type": "function_call", "name": "f", "arguments": text} for text in (A, second)]
    body = b"".join(
        encode_named_frame(f"response.output_item.{step}", output_index=0, item=item)
        for item in items
        for step in steps
    )

    events = replay(
        RESPONSES, body, encode_named_frame("response.completed", response={"output": items})
    )

    assert get_calls(events) == [("f", json.loads(A)), ("f", json.loads(second))]


_STRINGS = st.text('a{}":\\ 😀', max_size=3)
_OBJECTS = st.dictionaries(
    st.just("a") | _STRINGS,
    st.recursive(
        st.none() | st.booleans() | st.sampled_from([1, -1.5e30]) | _STRINGS,
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.just("a") | _STRINGS, inner, max_size=2)
        ),
        max_leaves=5,
    ),
    max_size=2,
)


@st.composite
def draw_fragments(draw, encode_twice=False):
    value = draw(_OBJECTS)
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=draw(st.booleans()))
    text = json.dumps(text) if encode_twice else text
    # A split before a brace is what makes an increment look like a snapshot.
    braces = [offset for offset, character in enumerate(text) if character in "{}"]
    offsets = draw(st.sets(st.sampled_from(braces) | st.integers(0, len(text))))
    return value, [text[start:end] for start, end in pairwise(sorted({0, *offsets, len(text)}))]


@settings(max_examples=400, derandomize=True)
@given(
    draw_fragments(),
    st.booleans(),
    st.sampled_from([[], ["{}"], ["{", "}"], [" "], [" {", " ", "}", "\n"]]),
    st.integers(0, 2),
    st.sampled_from([[], ["null"]]),
)
def test_any_fragmentation_decodes_to_the_value(
    case, is_cumulative, leading, resend_count, trailing
):
    value, fragments = case
    resends = ["".join(fragments)] * resend_count
    sent = list(accumulate(fragments)) if is_cumulative else fragments

    assert feed_builder(leading + sent + resends + trailing)[1].arguments == value


@settings(max_examples=150, derandomize=True)
@given(draw_fragments(encode_twice=True))
def test_any_fragmentation_of_encoded_arguments_decodes_to_the_value(case):
    assert feed_builder(case[1])[1].arguments == case[0]


@settings(max_examples=300, derandomize=True)
@given(draw_fragments())
def test_unambiguous_fragments_are_emitted_without_delay(case):
    _, fragments = case
    prefixes = ["", *accumulate(fragments)]
    emitted, _ = feed_builder(fragments)

    for index, fragment in enumerate(fragments):
        is_ambiguous = fragment.startswith(prefixes[index]) if index else len(fragments) == 1
        is_placeholder = prefixes[index + 1] == "{}"
        if is_ambiguous or is_placeholder:
            break
        assert emitted[index] == fragment


def test_cumulative_snapshots_are_streamed_and_only_new_text_counts_against_the_limit():
    text = json.dumps({"body": "x" * 5000})
    snapshots = [text[:end] for end in range(20, len(text) + 20, 20)]

    emitted, _ = feed_builder(snapshots, max_bytes=6000)

    assert emitted == [text[start : start + 20] for start in range(0, len(text), 20)]


@pytest.mark.parametrize("first", ['"', '{"a":', '{"a":1}'])
def test_buffered_arguments_count_against_the_response_limit(first):
    with pytest.raises(GatewayError, match="response_bytes"):
        feed_builder([first, *['{"a":'] * 90], max_bytes=400)
