"""Reads and writes `data:` URLs. Parsing does not scan or copy the payload, which may be large."""

from typing import Final, NamedTuple

_SCHEME: Final = "data:"
_MAX_HEADER_CHARS: Final = 1024


class DataUrlHeader(NamedTuple):
    # Without parameters. It is empty if the URL has none.
    mime_type: str
    is_base64: bool
    # The index after the comma, or 0 if there is none.
    payload_offset: int


def is_data_url(source: str) -> bool:
    return source.startswith(_SCHEME)


def parse_data_url_header(source: str) -> DataUrlHeader | None:
    """Returns None if `source` is not a data URL."""
    if not is_data_url(source):
        return None
    header, comma, _ = source[:_MAX_HEADER_CHARS].partition(",")
    mime_type = header.removeprefix(_SCHEME).partition(";")[0]
    if not comma:
        return DataUrlHeader(mime_type, False, 0)
    return DataUrlHeader(mime_type, header.endswith(";base64"), len(header) + 1)


def get_payload_offset(source: str) -> int:
    """Returns the index at which the data starts in `source`, a data URL or bare base64."""
    header = parse_data_url_header(source)
    return header.payload_offset if header else 0


def remove_data_url_header(source: str) -> str:
    return source[get_payload_offset(source) :]


def build_data_url(mime_type: str, base64_data: str | None) -> str:
    return f"{_SCHEME}{mime_type};base64,{base64_data}"
