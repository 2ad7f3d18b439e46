"""AWS's binary event stream: truncation, corruption, size limits and exception frames."""

import json
import struct
import tracemalloc
from zlib import crc32

import pytest
from botocore.eventstream import EventStreamBuffer

from streamweir.providers.adapters.bedrock_converse.framing import EventStreamFraming
from streamweir.stream import EventTooLargeError
from tests.support.converse_interactions_frames import (
    build_converse_block,
    build_converse_ending,
    encode_binary_frame,
    encode_converse_event,
    encode_converse_exception,
)
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.replay import Replayer
from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_frames

API = "bedrock-converse"
FRAMES = build_frames(
    API, ThinkingSpec("🤔", signature="c2ln"), TextSpec("안녕", "😀"), ToolCallSpec("go", '{"a":1}')
)
BODY = b"".join(FRAMES)
TEXT_FRAME = build_converse_block(0, {"text": "Hi"})[0]


def encode_prelude(frame_bytes, header_bytes):
    lengths = struct.pack("!II", frame_bytes, header_bytes)
    return lengths + struct.pack("!I", crc32(lengths))


def test_the_frames_equal_botocores_for_a_split_at_every_byte():
    reference = EventStreamBuffer()
    reference.add_data(BODY)
    expected = [(frame.headers[":event-type"], frame.payload.decode()) for frame in reference][1:]

    for offset in range(len(BODY)):
        framing = EventStreamFraming(1024)
        frames = [*framing.feed(BODY[:offset]), *framing.feed(BODY[offset:])]

        assert [(frame.event, frame.data) for frame in frames] == expected
        assert not framing.has_partial_frame


def test_truncation_at_any_byte_is_an_error_that_keeps_the_complete_frames(replay):
    # Only the usage is missing there, which the gateway estimates.
    stop_offset = len(BODY) - len(FRAMES[-1])
    previous_text = ""
    for offset in range(len(BODY)):
        terminal = assert_event_grammar(replay(API, BODY[:offset]))

        text = get_message_text(terminal["message"])
        expected_code = None if offset == stop_offset else "upstream_disconnected"
        assert terminal.get("error", {}).get("code") == expected_code, offset
        assert text.startswith(previous_text)
        previous_text = text
    assert previous_text == "안녕😀"


def test_a_changed_bit_anywhere_in_a_frame_is_an_error_after_the_earlier_frames(replay):
    for offset in range(len(TEXT_FRAME)):
        corrupt_frame = bytearray(TEXT_FRAME)
        corrupt_frame[offset] ^= 1 << offset % 8

        events = replay(API, b"".join([TEXT_FRAME, corrupt_frame, *build_converse_ending()]))

        terminal = assert_event_grammar(events)
        assert terminal["error"]["code"] == "upstream_malformed"
        assert "checksum" in terminal["error"]["message"]
        assert get_message_text(terminal["message"]) == "Hi"


@pytest.mark.parametrize(
    "frame",
    [
        encode_prelude(0, 0),
        encode_prelude(20, 5),
        encode_prelude(200_000, 150_000),
        encode_binary_frame(b"\x05short", b"{}"),
        encode_binary_frame(b"\x01a\x63", b"{}"),
        encode_binary_frame(b"\x01\xff\x00", b"{}"),
        encode_binary_frame(b"\x01a\x00\x01a\x00", b"{}"),
        encode_binary_frame({":event-type": "contentBlockDelta"}, b"\xff{"),
    ],
)
def test_an_invalid_frame_with_valid_checksums_is_malformed(replay, frame):
    assert assert_event_grammar(replay(API, frame))["error"]["code"] == "upstream_malformed"


def test_an_unknown_event_and_other_header_types_are_skipped(replay):
    unknown_event = encode_converse_event("contentBlockProgress", contentBlockIndex=0)
    typed_headers = encode_binary_frame(b"\x01a\x00\x01b\x04\0\0\0\x01", b"\xff")

    events = replay(
        API, TEXT_FRAME, unknown_event, typed_headers, TEXT_FRAME, *build_converse_ending()
    )

    assert assert_event_grammar(events)["message"]["content"] == [{"type": "text", "text": "HiHi"}]


def test_an_oversized_frame_is_rejected_at_its_prelude():
    replayer = Replayer(limits={"upstream_event_bytes": 4096})
    error = assert_event_grammar(replayer(API, TEXT_FRAME, encode_prelude(4097, 0)))["error"]
    replayer.close()

    assert error["code"] == "too_large"
    assert "limits.upstream_event_bytes" in error["message"]


def test_the_size_limit_applies_to_a_frame_whose_head_is_cached():
    assert len(list(EventStreamFraming(len(TEXT_FRAME)).feed(TEXT_FRAME))) == 1

    with pytest.raises(EventTooLargeError):
        list(EventStreamFraming(len(TEXT_FRAME) - 1).feed(TEXT_FRAME))


def test_memory_is_bounded_by_one_frame():
    framing, frame = EventStreamFraming(2**17), build_converse_block(0, {"text": "x" * 2**16})[0]
    body, frame_count = frame * 100, 0
    tracemalloc.start()
    for offset in range(0, len(body), 1000):
        frame_count += len(list(framing.feed(body[offset : offset + 1000])))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert frame_count == 100
    assert peak_bytes < 8 * len(frame)


@pytest.mark.parametrize(
    ("exception_type", "fields", "code", "is_retryable"),
    [
        ("throttlingException", {}, "rate_limit", True),
        ("serviceUnavailableException", {}, "overloaded", True),
        ("internalServerException", {}, "upstream_error", True),
        ("modelTimeoutException", {}, "timeout", True),
        ("modelStreamErrorException", {"originalStatusCode": 424}, "upstream_error", True),
        ("modelStreamErrorException", {"originalStatusCode": 429}, "rate_limit", True),
        ("validationException", {}, "invalid_request", False),
        (
            "validationException",
            {"originalMessage": "Input Tokens Exceeded: shorten it."},
            "context_overflow",
            False,
        ),
    ],
)
def test_an_exception_frame_is_classified(replay, exception_type, fields, code, is_retryable):
    frame = encode_converse_exception(exception_type, "It failed.", **fields)

    terminal = assert_event_grammar(replay(API, TEXT_FRAME + frame))

    assert (terminal["error"]["code"], terminal["error"]["retryable"]) == (code, is_retryable)
    assert "It failed." in terminal["error"]["message"]
    assert get_message_text(terminal["message"]) == "Hi"


def test_an_error_frame_has_its_cause_in_headers(replay):
    headers = {":error-code": "ThrottlingException", ":error-message": "Slow down."}

    events = replay(API, encode_binary_frame({":message-type": "error", **headers}, b""))

    error = assert_event_grammar(events)["error"]
    assert (error["code"], error["message"]) == ("rate_limit", "Slow down.")


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b"<html><title>Sign in</title></html>", "Check its `base_url`"),
        (json.dumps({"message": "Blocked by the proxy."}).encode(), "Blocked by the proxy."),
    ],
)
def test_a_text_body_with_status_200_is_explained(replay, body, expected_text):
    assert expected_text in assert_event_grammar(replay(API, body))["error"]["message"]
