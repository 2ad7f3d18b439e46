"""Parses a request's JSON body or query, within the configured limits."""

import codecs
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Final, TypeVar
from urllib.parse import parse_qsl

from starlette.requests import Request

from streamweir.api.attribution import find_body_user
from streamweir.api.body_receiver import SMALL_BODY_BYTES, ReceivedBody, check_uncompressed
from streamweir.api.dependencies import (
    ADMIN_PREFIX,
    REQUEST_STATE_KEY,
    RequestState,
    require_caller,
)
from streamweir.common.errors import GatewayError
from streamweir.common.json_fragments import (
    FRAGMENT_BYTES,
    Fragment,
    parse_fragments,
    split_document,
)
from streamweir.common.json_size import (
    EXAMPLE_BODY,
    JsonLimits,
    JsonSize,
    ValueQuotaExceeded,
    check_body,
)
from streamweir.common.offload import (
    LARGE_BODY_BYTES,
    LARGE_BODY_VALUE_COUNT,
    clear_lists,
    copy_lists,
    has_large_body,
    mark_large_body,
    run_in_worker_thread,
)
from streamweir.common.request_memory import MemoryReservation, estimate_body_memory
from streamweir.gateway.request_context import Caller
from streamweir.stream.json_codec import embedded_json_parser, loads
from streamweir.stream.messages import shares_field_sets
from streamweir.stream.wire import JsonObject

T = TypeVar("T")

_REPEATABLE_PARAMETERS: Final = frozenset({"stop", "fallbacks", "tags"})


async def read_body(request: Request, build: Callable[[JsonObject], T]) -> T:
    """Parses the body as JSON, whatever its `Content-Type`, and returns `build(values)`.

    The request's memory stays reserved until its response ends.
    """
    state: RequestState = request.scope[REQUEST_STATE_KEY]
    limits = state.runtime.gateway.snapshot.settings.limits
    key_name = ADMIN_PREFIX if state.has_admin_access else require_caller(request).name
    reservation = state.reservation = state.runtime.request_memory.create_reservation(key_name)
    if state.caller:
        build = partial(_build_with_user, state.caller, build)
    # A request can inherit the context of the previous request on its connection.
    if has_large_body.get():
        has_large_body.set(False)
    length, encoding, message = 0, "", None
    for name, value in request.scope["headers"]:
        if name == b"content-length":
            length = int(value)
        elif name == b"content-encoding":
            encoding += f"{',' if encoding else ''}{value.decode('latin-1')}"
    if 0 < length < SMALL_BODY_BYTES and length <= limits.request_bytes and not encoding:
        state.is_awaiting_body = True
        message = await request.receive()
        state.is_awaiting_body = False
    chunks: deque[bytes] | None = None
    if message and not message.get("more_body") and len(text := message.get("body", b"")) == length:
        # The common case: a small body that has arrived whole needs no buffer, timer or waiting.
        check_uncompressed(text)
    else:
        body = ReceivedBody(reservation, limits.request_bytes)
        await body.receive(request, length, encoding, message)
        length, chunks = body.length, body.chunks
        text = b"".join(chunks) if length < LARGE_BODY_BYTES else None
    size = JsonSize(limits, value_quota=LARGE_BODY_VALUE_COUNT)
    if text is None or (result := _build_inline(text, size, build)) is None:
        size = JsonSize(limits)
        result = await _build_in_thread(chunks or deque([text]), length, size, build, reservation)
    # The parsed strings have replaced the body, and `build` may have parsed more JSON.
    reservation.resize(estimate_body_memory(length) - length + size.estimate_memory())
    reservation.encoded_bytes = length * 3 // 4
    return result


def parse_query(request: Request) -> JsonObject:
    query: bytes = request.scope["query_string"]
    if not query:
        return {}
    try:
        pairs = parse_qsl(query.decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise GatewayError("invalid_request", "The query is not percent-encoded UTF-8.") from None
    values: JsonObject = {}
    for name, value in pairs:
        if name in _REPEATABLE_PARAMETERS:
            values.setdefault(name, []).append(value)
        elif values.setdefault(name, value) != value:
            raise GatewayError(
                "invalid_request", f"The query has the parameter {name[:64]!r} twice."
            )
    return values


def _build_with_user(caller: Caller, build: Callable[[JsonObject], T], values: JsonObject) -> T:
    caller.body_user = find_body_user(values)
    return build(values)


def _build_inline(text: bytes, size: JsonSize, build: Callable[[JsonObject], T]) -> T | None:
    """Returns None if the body has too many values to be processed on the event loop."""
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            values = check_body(loads(text), size)
        except (ValueError, RecursionError) as error:
            raise _build_parse_error(error if text.strip() else None, size.limits) from None
        return _build_within_limits(build, values, size)
    except ValueQuotaExceeded:
        return None


async def _build_in_thread(
    chunks: deque[bytes],
    length: int,
    size: JsonSize,
    build: Callable[[JsonObject], T],
    reservation: MemoryReservation,
) -> T:
    split_size = JsonSize(size.limits)
    mark_large_body(length)
    fragments = await run_in_worker_thread(_split_large_body, chunks, split_size)
    reservation.resize(estimate_body_memory(length) + split_size.estimate_memory())
    mark_large_body(length, split_size.value_count)
    return await run_in_worker_thread(_build_from_fragments, fragments, size, build)


def _split_large_body(chunks: deque[bytes], size: JsonSize) -> deque[Fragment]:
    def pop_chunks() -> Iterator[bytes]:
        yield chunks.popleft().removeprefix(codecs.BOM_UTF8)
        while chunks:
            yield chunks.popleft()

    try:
        return split_document(pop_chunks(), size)
    except (ValueError, RecursionError) as error:
        raise _build_parse_error(error, size.limits) from None


def _build_from_fragments(
    fragments: deque[Fragment], size: JsonSize, build: Callable[[JsonObject], T]
) -> T:
    try:
        values = check_body(parse_fragments(fragments), size)
    except (ValueError, RecursionError) as error:
        raise _build_parse_error(error, size.limits) from None
    # Applies only to this job, which runs in a copy of the context.
    shares_field_sets.set(True)
    result, lists = _build_within_limits(build, values, size), copy_lists(values.values())
    del values
    clear_lists(lists)
    return result


def _build_within_limits(build: Callable[[JsonObject], T], values: JsonObject, size: JsonSize) -> T:
    """JSON that `build` parses from a string, such as tool arguments, is added to `size`."""
    token = embedded_json_parser.set(partial(_parse_embedded_json, size))
    try:
        return build(values)
    finally:
        embedded_json_parser.reset(token)


def _parse_embedded_json(size: JsonSize, text: str) -> Any:
    if len(text) <= FRAGMENT_BYTES:
        value = loads(text.encode())
    else:
        starts = range(0, len(text), FRAGMENT_BYTES)
        chunks = (text[start : start + FRAGMENT_BYTES].encode() for start in starts)
        # The value may be a string, which can only be split within a container.
        [value] = parse_fragments(split_document(chain([b"["], chunks, [b"]"]), replace(size)))
    size.add_parsed(value)
    return value


def _build_parse_error(error: Exception | None, limits: JsonLimits) -> GatewayError:
    """`error` is None for an empty body."""
    if isinstance(error, RecursionError):
        message = f"The body nests deeper than {limits.json_depth} levels (limits.json_depth)."
        return GatewayError("invalid_request", message)
    cause = f"is not JSON in UTF-8 ({error})" if error else "is empty"
    return GatewayError("invalid_request", f"The body {cause}. Try {EXAMPLE_BODY}.")
