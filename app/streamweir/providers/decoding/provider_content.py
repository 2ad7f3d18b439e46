"""Builds the files, citations and arguments of provider tools from untyped provider JSON."""

from typing import Any, Final

from streamweir.common.data_urls import parse_data_url_header
from streamweir.providers.decoding.coercion import encode_signature, parse_text
from streamweir.stream import Citation, File
from streamweir.stream.json_codec import parse_arguments
from streamweir.stream.wire import JsonObject

UNKNOWN_MEDIA_TYPE: Final = "application/octet-stream"
# A link does not state its image type.
_DEFAULT_IMAGE_TYPE: Final = "image/png"


def convert_image_url(url: str) -> File:
    """The result has `data` if `url` is a base64 data URL."""
    header = parse_data_url_header(url)
    if header and header.is_base64:
        mime_type = header.mime_type or _DEFAULT_IMAGE_TYPE
        return File(mime_type=mime_type, data=url[header.payload_offset :])
    return File(mime_type=_DEFAULT_IMAGE_TYPE, url=url)


def build_citation(url: Any, title: Any, cited_text: Any = None) -> Citation | None:
    """Returns None unless one of the values is a non-empty string."""
    url, title, cited_text = map(parse_text, (url, title, cited_text))
    if not (url or title or cited_text):
        return None
    return Citation(url=url, title=title, cited_text=cited_text)


def convert_arguments(value: Any) -> JsonObject | None:
    """Applies the checks of `parse_arguments` to a call's already parsed arguments."""
    return parse_arguments(encode_signature(value))
