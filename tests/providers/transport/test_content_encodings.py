"""Compressed responses, and those whose `Content-Encoding` is not supported."""

import gzip
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamweir.providers.transport.compression import create_decompressor
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, build_frames, build_stream_body
from tests.support.upstream import APIS, Reply, build_error_reply

COMPRESSORS = [
    ("gzip", gzip.compress),
    ("gzip", lambda data: gzip.compress(data) + bytes(3)),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-zlib.MAX_WBITS)),
]


@pytest.fixture(scope="module")
def retrying_gateway(start_module_gateway):
    return start_module_gateway("[retry]\nbase_delay = 0\ncooldown = 0")


@given(st.sampled_from(COMPRESSORS), st.lists(st.binary(max_size=50)), st.integers(1, 100))
def test_members_split_at_any_byte_decompress_whole(compressor, members, chunk_size):
    encoding, compress = compressor
    body, decompressor = b"".join(map(compress, members)), create_decompressor(encoding)

    chunks = [body[offset : offset + chunk_size] for offset in range(0, len(body), chunk_size)]

    assert b"".join(map(decompressor.decompress, chunks)) == b"".join(members)
    assert not decompressor.has_failed


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
@pytest.mark.parametrize("chunk_size", [1, 7, 4096])
@pytest.mark.parametrize(
    "body",
    [build_stream_body(api, TextSpec("Hi")) for api in APIS] + [b'{"content": "Not streamed."}'],
    ids=[*APIS, "json"],
)
def test_plain_body_labelled_as_compressed_passes_through(encoding, chunk_size, body):
    decompressor = create_decompressor(encoding)

    chunks = [body[offset : offset + chunk_size] for offset in range(0, len(body), chunk_size)]

    assert b"".join(map(decompressor.decompress, chunks)) == body
    assert not decompressor.has_failed


def test_plain_data_after_a_gzip_member_is_a_failure():
    decompressor = create_decompressor("gzip")

    output = decompressor.decompress(gzip.compress(b"one") + b"two")

    assert (output, decompressor.has_failed) == (b"one", True)


def test_the_output_limit_applies_across_members():
    decompressor = create_decompressor("gzip")

    output = decompressor.decompress(gzip.compress(bytes(2**20)) * 200)

    assert (decompressor.has_failed, len(output) // 2**20) == (True, 64)


@pytest.mark.parametrize("api", APIS)
def test_a_response_with_one_gzip_member_per_event(retrying_gateway, upstream, api):
    members = map(gzip.compress, build_frames(api, TextSpec("One", " two")))
    script = upstream.add_script(Reply(*members, headers={"content-encoding": "gzip"}), api=api)

    assert (
        get_message_text(
            assert_event_grammar(retrying_gateway.fetch_events(script.model))["message"]
        )
        == "One two"
    )


@pytest.mark.parametrize("encoding", ["br", "zstd", "gzip, br"])
def test_an_unsupported_encoding_is_named_and_not_retried(retrying_gateway, upstream, encoding):
    script = upstream.add_script(Reply(b"\x1b\x03\x00", headers={"content-encoding": encoding}))

    error = assert_event_grammar(retrying_gateway.fetch_events(script.model))["error"]

    assert (error["code"], error["retryable"]) == ("upstream_malformed", False)
    assert f"Content-Encoding '{encoding}'" in error["message"]
    assert len(script.requests) == 1


def test_an_error_status_with_an_unsupported_encoding_keeps_its_meaning(retrying_gateway, upstream):
    limited, unauthorized = (
        build_error_reply(code, b"\x1b\x03", content_encoding="br") for code in (429, 401)
    )
    recovering = upstream.add_script(limited, build_stream_body(APIS[0], TextSpec("Hi")))

    error = assert_event_grammar(
        retrying_gateway.fetch_events(upstream.add_script(unauthorized).model)
    )["error"]

    assert (error["code"], error["status"]) == ("authentication", 401)
    assert "\x1b" not in error["message"]
    assert (
        get_message_text(
            assert_event_grammar(retrying_gateway.fetch_events(recovering.model))["message"]
        )
        == "Hi"
    )
