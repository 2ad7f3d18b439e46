"""Extracts the vectors from a response body as it arrives.

A body can exceed 100 MB, and one call to a JSON parser would block the event loop throughout.
"""

import base64
import re
import struct
from typing import Annotated, Any, Final

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.providers.embeddings.request import VectorEncoding

_BACKSLASH: Final = ord("\\")
_FLOAT_BYTES: Final = 4
_MAX_FLOAT32: Final = 3.4028235e38
# No match can begin inside a string, where the quotes of a key would be escaped.
_VECTOR_START: Final = re.compile(rb'"(?:embedding|values)"\s{0,32}:\s{0,32}(["\[])')
_MAX_VECTOR_START_BYTES: Final = 80
_MAX_VECTOR_BYTES: Final = 4 * 2**20
_MAX_ENVELOPE_BYTES: Final = 4 * 2**20
_Float32 = Annotated[float, msgspec.Meta(ge=-_MAX_FLOAT32, le=_MAX_FLOAT32)]
_decode_floats: Final = msgspec.json.Decoder(list[_Float32]).decode
_decode_base64: Final = msgspec.json.Decoder(bytes).decode


def build_malformed_error(cause: str, *, retryable: bool = True) -> GatewayError:
    message = f"The provider's embedding response {cause}."
    return GatewayError("upstream_malformed", message, retryable=retryable)


class VectorExtractor:
    """Splits a JSON body into `vectors` and an envelope, in which each vector is its index."""

    def __init__(self, encoding: VectorEncoding, max_bytes: int) -> None:
        # The JSON of each vector in `encoding`, in the order of the body.
        self.vectors: list[bytes] = []
        self.dimensions: set[int] = set()
        self._encoding = encoding
        self._remaining_bytes = max_bytes
        self._envelope = bytearray()
        self._unparsed = b""
        # The length, padding count and first byte of the JSON that needs no conversion.
        self._forwarded_shape = (0, 0, 0)

    def feed(self, chunk: bytes) -> None:
        data, offset = self._unparsed + chunk, 0
        while match := _VECTOR_START.search(data, offset):
            start = match.start(1)
            end = data.find(b"]" if match[1] == b"[" else b'"', start + 1) + 1
            if not end:
                break
            self._envelope += b"%b%d" % (data[offset:start], len(self.vectors))
            self._add_vector(data[start:end])
            offset = end
        # The end of `data` is an incomplete vector, or may be an incomplete key.
        split = match.start() if match else max(offset, len(data) - _MAX_VECTOR_START_BYTES)
        self._envelope += data[offset:split]
        self._unparsed = data[split:]
        self._remaining_bytes -= len(chunk)
        if (
            self._remaining_bytes < 0
            or len(self._unparsed) > _MAX_VECTOR_BYTES
            or len(self._envelope) > _MAX_ENVELOPE_BYTES
        ):
            raise build_malformed_error("is too large", retryable=False)

    def decode_envelope(self) -> Any:
        try:
            return msgspec.json.decode(self._envelope + self._unparsed)
        except (ValueError, RecursionError):
            raise build_malformed_error("is not JSON") from None

    def _add_vector(self, received: bytes) -> None:
        # Base64 that has the length and padding of a validated vector, and no escapes, is
        # forwarded as it is. Decoding would double the gateway's time for the request.
        shape = len(received), received.count(b"=", -3), received[0]
        if shape == self._forwarded_shape and _BACKSLASH not in received:
            self.vectors.append(received)
            return
        try:
            vector_json, dimension_count = _convert_vector(received, self._encoding)
        except (ValueError, OverflowError):
            raise build_malformed_error("has a vector that is not 32-bit floats") from None
        if self._encoding == "base64" and vector_json == received:
            self._forwarded_shape = shape
        self.vectors.append(vector_json)
        self.dimensions.add(dimension_count)


def encode_vector(values: list[float], encoding: VectorEncoding) -> bytes:
    if encoding == "float":
        return msgspec.json.encode(values)
    return b'"%b"' % base64.b64encode(struct.pack(f"<{len(values)}f", *values))


def _convert_vector(vector_json: bytes, encoding: VectorEncoding) -> tuple[bytes, int]:
    """Returns the JSON in `encoding` and the dimension count, or raises `ValueError`."""
    if vector_json.startswith(b"["):
        values = _decode_floats(vector_json)
        # Valid floats are forwarded as they are, since encoding costs as much as decoding.
        return vector_json if encoding == "float" else encode_vector(values, encoding), len(values)
    packed = _decode_base64(vector_json)
    float_count, extra_byte_count = divmod(len(packed), _FLOAT_BYTES)
    if extra_byte_count:
        raise ValueError(f"{len(packed)} bytes are not a whole number of floats")
    if encoding == "base64":
        return msgspec.json.encode(packed), float_count
    converted = msgspec.json.encode(struct.unpack(f"<{float_count}f", packed))
    # JSON has no NaN or infinity, which the encoder writes as null.
    if b"null" in converted:
        raise ValueError("a value is not finite")
    return converted, float_count
