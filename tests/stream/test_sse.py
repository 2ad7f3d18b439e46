import re
import tracemalloc
from itertools import repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamweir.stream import EventTooLargeError, ServerSentEvent, SSEParser
from tests.support.stream_strategies import (
    generate_splits,
    parametrize_vectors,
    split_at_offsets,
    split_by_size,
)

TOKENS = [
    *(b"data", b"data:", b"data: ", b"data: x\n", b"event: ", b"id:", b"retry: ", b":", b" "),
    *(b"\n", b"\n\n", b"\r", b"\r\n", b"\r\n\r\n", b"7", b"a", b"\0", b"\xff", b"\xef\xbb"),
    *(character.encode() for character in "\ufeff\u2028é😀"),
]
bodies = st.tuples(
    st.sampled_from([b"", "\ufeff".encode()]), st.lists(st.sampled_from(TOKENS), min_size=8)
).map(lambda parts: parts[0] + b"".join(parts[1]))


def parse_with_reference_algorithm(body):
    """Applies the HTML standard's algorithm to `body`. Returns the events and the last id."""
    events, data, name, id_buffer, last_id, retry = [], "", "", "", "", None
    *lines, _unfinished = re.split("\r\n|\r|\n", body.decode("utf-8-sig", "replace"))
    for line in lines:
        field, value = re.fullmatch("([^:]*):? ?(.*)", line).groups()
        if not line:
            last_id = id_buffer
            if data:
                events.append(ServerSentEvent(data[:-1], name or "message", last_id, retry))
            data = name = ""
        elif field == "data":
            data += value + "\n"
        elif field == "event":
            name = value
        elif field == "id" and "\0" not in value:
            id_buffer = value
        elif field == "retry" and re.fullmatch("[0-9]+", value):
            retry = int(value)
    return events, last_id


def feed_chunks(parser, chunks):
    return [event for chunk in chunks for event in parser.feed(chunk)]


def observe_parser(chunks, **options):
    """Returns the events, the stray lines and the final public state."""
    events, stray_lines = [], []
    parser = SSEParser(on_stray_line=stray_lines.append, **options)
    try:
        for chunk in chunks:
            events += parser.feed(chunk)
        state = parser.inside_event, parser.last_event_id
        events += parser.close()
    except EventTooLargeError:
        state = "too large"
    return events, stray_lines, state


@parametrize_vectors("parser")
def test_vector_parses_identically_for_every_split(vector):
    body = bytes.fromhex(vector["hex"]) if "hex" in vector else vector["text"].encode()
    for chunks in [
        split_by_size(body, 1),
        *(split_at_offsets(body, [offset]) for offset in range(len(body) + 1)),
    ]:
        parser = SSEParser()
        assert feed_chunks(parser, chunks) == [
            ServerSentEvent(**event) for event in vector["events"]
        ]
        assert parser.last_event_id == vector["lastEventId"]
        assert parser.close() == [ServerSentEvent(**event) for event in vector["atClose"]]
        assert parser.close() == []


@settings(max_examples=300)
@given(bodies, st.data())
def test_arbitrary_bytes_and_splits_match_reference_algorithm(body, data):
    for chunks in (data.draw(generate_splits(body)), split_by_size(body, 1), [body]):
        parser = SSEParser()
        events = feed_chunks(parser, chunks)
        assert (events, parser.last_event_id) == parse_with_reference_algorithm(body)
        assert events + parser.close() == parse_with_reference_algorithm(body + b"\n\n")[0]


@settings(max_examples=300)
@given(bodies, st.integers(4, 40), st.data())
def test_splits_do_not_affect_limit_stray_lines_or_inside_event(body, limit, data):
    expected = observe_parser([body], max_event_bytes=limit)
    assert observe_parser(data.draw(generate_splits(body)), max_event_bytes=limit) == expected
    assert observe_parser(split_by_size(body, 1), max_event_bytes=limit) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", False),
        (b"data: a\n\n", False),
        (b"data: a\r\n\r", False),
        (b"data: a\n\n\n: ping\n: pi", False),
        (b"\xef\xbb\xbf: ping\n", False),
        (b"d", True),
        (b"data: a\n", True),
        (b": ping\nevent: a\n: ping\n", True),
    ],
)
def test_inside_event_detects_truncated_stream(body, expected):
    assert observe_parser([body])[2] == (expected, "")


def test_stray_lines_are_passed_to_callback():
    _, stray_lines, _ = observe_parser(
        [b': ping\nid: 1\nretry: x\ndata: a\n\n{"error":\n  "a: b"}']
    )
    assert stray_lines == ['{"error":', '  "a: b"}']


@pytest.mark.parametrize("chunk", [b"x", b":", b"data: x\n", b"data\r", b"stray\n"])
def test_oversized_event_raises_and_parser_stays_failed(chunk):
    parser = SSEParser(max_event_bytes=100)
    with pytest.raises(EventTooLargeError, match="100 bytes"):
        feed_chunks(parser, repeat(chunk, 101))
    with pytest.raises(EventTooLargeError):
        parser.feed(b"\n\ndata: a\n\n")
    with pytest.raises(EventTooLargeError):
        parser.close()


@pytest.mark.parametrize("filler", [b": ping\n", b": ping\r\n", b"\n", b"\r", b"id: 1\n\n"])
@pytest.mark.parametrize("size", [1, 13, 10_000])
def test_comments_and_blank_lines_do_not_count_toward_limit(filler, size):
    body = filler * 500 + b"data: a\n\n"
    events = feed_chunks(SSEParser(max_event_bytes=20), split_by_size(body, size))
    assert [event.data for event in events] == ["a"]


def test_comments_inside_event_are_not_buffered():
    parser, comment = SSEParser(), b":" + b"x" * 10_000 + b"\n"
    parser.feed(b"data: a\n")
    tracemalloc.start()
    try:
        feed_chunks(parser, repeat(comment, 500))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * len(comment)
    assert parser.feed(b"\n") == [ServerSentEvent("a")]


def test_event_at_limit_passes_and_events_before_oversized_one_are_returned():
    maximal_event = b"data: abcd\n\n"
    events, _, state = observe_parser(
        [maximal_event * 2 + b"data: abcde\n\n" + maximal_event], max_event_bytes=len(maximal_event)
    )
    assert (events, state) == ([ServerSentEvent("abcd")] * 2, "too large")


@pytest.mark.parametrize("size", [1000, 2**30])
def test_very_long_line_is_parsed_like_short_line(size):
    long_text = "é🌊" * 200_000
    body = f"id: 7\ndata: {long_text}\n: note\ndata:".encode() + b"\xe2\x82\n\ndata: next\n\n"
    parser = SSEParser()

    events = [
        event
        for offset in range(0, len(body), size)
        for event in parser.feed(body[offset : offset + size])
    ]

    assert [(event.id, event.data) for event in events] == [
        ("7", f"{long_text}\n\ufffd"),
        ("7", "next"),
    ]


def test_overlong_retry_value_is_ignored():
    assert SSEParser().feed(b"retry: %b\ndata: a\n\n" % (b"9" * 5000)) == [ServerSentEvent("a")]
