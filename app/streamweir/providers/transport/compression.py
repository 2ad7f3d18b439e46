"""Decompresses response bodies. Requests ask for no compression, but some proxies apply it."""

import re
import zlib
from typing import Any, Final

_MAX_OUTPUT_BYTES: Final = 64 * 2**20
# zlib copies the input that follows each member, so many small members need small slices.
_SLICE_BYTES: Final = 16 * 1024
_GZIP_OR_ZLIB_WBITS: Final = zlib.MAX_WBITS | 32
_GZIP_MAGIC: Final = b"\x1f\x8b"
# Raw deflate has no magic number, so a body with this many leading text bytes counts as plain.
_PLAIN_PREFIX_BYTES: Final = 16
_PLAIN_TEXT: Final = re.compile(rb"[\t\n\r\x20-\x7e]*")
_COMPRESSED_ENCODINGS: Final = frozenset({"gzip", "x-gzip", "deflate"})
# The last two are not registered, but misconfigured servers send them with a plain body.
_PLAIN_ENCODINGS: Final = frozenset({"", "identity", "none", "utf-8"})


class UnsupportedEncodingError(ValueError):
    pass


class Decompressor:
    """Reads consecutive gzip members, zlib streams or raw deflate streams, split at any byte.

    A plain body passes through, since some proxies decompress a body and keep its header.
    """

    def __init__(self, allows_raw_deflate: bool) -> None:
        # Set if the data is invalid, or one call's output exceeds `_MAX_OUTPUT_BYTES`.
        self.has_failed = False
        self._allows_raw_deflate = allows_raw_deflate
        self._member: Any = None
        self._has_read_member = self._is_plain = False
        self._header = b""

    def decompress(self, data: bytes) -> bytes:
        """After a failure, returns the output that preceded it."""
        output = bytearray()
        try:
            for offset in range(0, len(data), _SLICE_BYTES):
                self._decompress_slice(data[offset : offset + _SLICE_BYTES], output)
        except zlib.error:
            self.has_failed = True
        return bytes(output)

    def _decompress_slice(self, data: bytes, output: bytearray) -> None:
        while data:
            if self._is_plain:
                output += data
                return
            if self._member is None:
                data, self._header = self._header + data, b""
                if self._has_read_member:
                    # gzip(1) accepts zero padding after a member.
                    data = data.lstrip(b"\0")
                if len(data) < self._get_header_size(data):
                    self._header = data
                    return
                wbits = self._detect_wbits(data)
                if wbits is None:
                    self._is_plain = True
                    continue
                self._member = zlib.decompressobj(wbits)
            output += self._member.decompress(data, _MAX_OUTPUT_BYTES + 1 - len(output))
            if len(output) > _MAX_OUTPUT_BYTES:
                raise zlib.error("the output exceeds _MAX_OUTPUT_BYTES")
            data = self._member.unused_data
            if self._member.eof:
                self._member, self._has_read_member = None, True

    def _get_header_size(self, data: bytes) -> int:
        """Returns the number of bytes that `_detect_wbits` needs."""
        if self._allows_raw_deflate and _PLAIN_TEXT.fullmatch(data):
            return _PLAIN_PREFIX_BYTES
        return len(_GZIP_MAGIC)

    def _detect_wbits(self, data: bytes) -> int | None:
        """Returns None if the body is not compressed."""
        # RFC 1950: the compression method is 8, and the two header bytes are a multiple of 31.
        is_zlib = data[0] & 0x0F == zlib.DEFLATED and int.from_bytes(data[:2]) % 31 == 0
        if is_zlib or data.startswith(_GZIP_MAGIC):
            return _GZIP_OR_ZLIB_WBITS
        if self._allows_raw_deflate and not _PLAIN_TEXT.fullmatch(data, 0, _PLAIN_PREFIX_BYTES):
            return -zlib.MAX_WBITS
        if self._has_read_member:
            raise zlib.error("uncompressed data follows a compressed member")
        return None


def create_decompressor(content_encoding: str) -> Decompressor | None:
    """Returns None for a plain body. Raises `UnsupportedEncodingError`."""
    names = (name.strip() for name in content_encoding.lower().split(","))
    encodings = [name for name in names if name not in _PLAIN_ENCODINGS]
    if not encodings:
        return None
    if len(encodings) > 1 or encodings[0] not in _COMPRESSED_ENCODINGS:
        raise UnsupportedEncodingError(
            f"The provider's response has the unsupported Content-Encoding "
            f"{content_encoding[:64]!a}. Supported: one of gzip, deflate and identity."
        )
    return Decompressor(allows_raw_deflate=encodings[0] == "deflate")
