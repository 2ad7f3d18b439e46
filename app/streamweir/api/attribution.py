"""Reads a request's end user and tags from its headers, and from each protocol's own field."""

from collections.abc import Iterable
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.gateway.request_context import Caller
from streamweir.stream.request import MAX_TAG_CHARS, MAX_TAG_COUNT, MAX_USER_CHARS
from streamweir.stream.wire import JsonObject

USER_HEADER: Final = b"x-streamweir-user"
TAGS_HEADER: Final = b"x-streamweir-tags"


def apply_attribution_headers(caller: Caller, headers: Iterable[tuple[bytes, bytes]]) -> None:
    """The last user header applies, and the tags of all tag headers."""
    user, tags = "", list[str]()
    for name, value in headers:
        if name == USER_HEADER:
            user = _decode_header(value)
        elif name == TAGS_HEADER:
            tags += filter(None, map(str.strip, _decode_header(value).split(",")))
    if len(user) > MAX_USER_CHARS:
        message = f"The header `x-streamweir-user` is longer than {MAX_USER_CHARS} characters."
        raise GatewayError("invalid_request", message)
    if len(tags) > MAX_TAG_COUNT or any(len(tag) > MAX_TAG_CHARS for tag in tags):
        raise GatewayError(
            "invalid_request",
            f"The header `x-streamweir-tags` takes at most {MAX_TAG_COUNT} tags of at most "
            f"{MAX_TAG_CHARS} characters, separated by commas.",
        )
    caller.user, caller.tags = user, tuple(tags)


def find_body_user(body: JsonObject) -> str:
    """OpenAI's `user` or its successor `safety_identifier`, or Anthropic's `metadata.user_id`."""
    user = body.get("user") or body.get("safety_identifier")
    if not user and isinstance(metadata := body.get("metadata"), dict):
        user = metadata.get("user_id")
    return user if isinstance(user, str) else ""


def _decode_header(value: bytes) -> str:
    """curl sends UTF-8, and a browser Latin-1."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")
