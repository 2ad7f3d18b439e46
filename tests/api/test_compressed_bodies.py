import gzip
import json
import random
import sys

import pytest

from tests.support.raw_http import MIB, SMALL_BODY, build_body, post_body
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.upstream import APIS

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {"gzip": gzip.compress, "zstd": zstd.compress}
parametrize_encodings = pytest.mark.parametrize("encoding", COMPRESSORS)


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    return start_module_gateway('[limits]\nrequest_bytes = "2 MiB"')


def post_encoded(gateway, body, encoding, path="/v1/complete"):
    response, text = post_body(gateway, body, path, {"Content-Encoding": encoding})
    return response.status, text


@parametrize_encodings
@pytest.mark.parametrize("member_bytes", [999, 300_000, 2 * MIB])
def test_every_member_reaches_the_provider(gateway, upstream, encoding, member_bytes):
    script = upstream.add_script(build_stream_body(APIS[0], TextSpec("Hi")))
    prompt = random.Random(1).randbytes(200_000).hex() + "한" * 100_000
    body = json.dumps({"model": script.model, "prompt": prompt}).encode()
    starts = range(0, len(body), member_bytes)
    members = [COMPRESSORS[encoding](body[start : start + member_bytes]) for start in starts]

    # A list is compressed_body in chunks, with no `Content-Length`.
    for compressed_body in (b"".join(members), members):
        assert post_encoded(gateway, compressed_body, encoding.upper())[0] == 200
        assert script.requests[-1].body["messages"][0]["content"][0]["text"] == prompt


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/stream", "/v1/streams", "/v1/sessions"),
        *("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"),
    ],
)
def test_each_route_takes_a_compressed_body(gateway, path):
    body = b'{"model": "demo/echo", "messages": [{"role": "user", "content": "Hi"}]}'

    assert post_encoded(gateway, gzip.compress(body), "x-gzip, identity", path)[0] < 300


@parametrize_encodings
def test_the_limit_applies_after_decompression(gateway, encoding):
    compress = COMPRESSORS[encoding]
    bomb = compress(b" " * 8 * MIB) * 200

    assert post_encoded(gateway, compress(build_body("demo/echo", 2 * MIB)), encoding)[0] == 200
    for body in (compress(build_body("demo/echo", 2 * MIB + 1)), bomb):
        status, text = post_encoded(gateway, body, encoding)
        assert (status, "limits.request_bytes" in text) == (413, True)


@parametrize_encodings
def test_a_corrupt_body_is_rejected_with_the_cause(gateway, encoding):
    compress = COMPRESSORS[encoding]

    for body, expected_status, expected_text in (
        (SMALL_BODY, 400, f"not valid {encoding}"),
        (compress(SMALL_BODY) + b"trailing", 400, f"not valid {encoding}"),
        (compress(SMALL_BODY)[:-1], 400, "truncated"),
        (b"", 400, "is empty"),
        (compress(b"") * 10_001, 413, "members"),
    ):
        status, text = post_encoded(gateway, body, encoding)
        assert (status, expected_text in text) == (expected_status, True), text


@pytest.mark.parametrize("encoding", ["br", "gzip, gzip", "é"])
def test_an_unsupported_encoding_is_named(gateway, encoding):
    status, text = post_encoded(gateway, SMALL_BODY, encoding)

    assert (status, f"'{encoding}' is not supported. Use gzip or zstd" in text) == (400, True)


@parametrize_encodings
def test_a_compressed_body_without_content_encoding_names_the_header(gateway, encoding):
    response, text = post_body(gateway, COMPRESSORS[encoding](SMALL_BODY))

    assert (response.status, f"Content-Encoding: {encoding}" in text) == (400, True)
