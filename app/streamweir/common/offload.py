"""Processes a large request without blocking the event loop.

A thread alone is not enough, since one call into a JSON library holds the GIL throughout. So a
large document is also encoded and freed in pieces.
"""

import asyncio
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from itertools import chain
from typing import Any, Final, Literal, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import msgspec

from streamweir.common.incremental_strings import join_incrementally
from streamweir.stream import StreamRequest
from streamweir.stream.wire import WireModel

T = TypeVar("T")

# A request at any of these thresholds takes a few milliseconds to process.
LARGE_BODY_BYTES: Final = 512 * 1024
LARGE_BODY_VALUE_COUNT: Final = 5000
_LARGE_MESSAGE_COUNT: Final = 1000
# A request at either of these thresholds takes about 100 ms to process.
_HUGE_BYTES: Final = 8 * 2**20
_HUGE_VALUE_COUNT: Final = 50_000
_DEALLOCATION_DELAY_SECONDS: Final = 0.1
# The cost of encoding one JSON value, as an equivalent number of string characters.
_VALUE_COST: Final = 32
_PIECE_COST: Final = 256 * 1024
_ENCODER: Final = msgspec.json.Encoder()

# Set from the current request's body, since a parsed request does not show the size of its schemas.
has_large_body: Final = ContextVar("has_large_body", default=False)
current_key_name: Final = ContextVar("current_key_name", default="")
# A thread for each class of request, so that none queues behind a far slower one. More threads
# would only compete with the event loop for the GIL, each holding a request's temporary objects.
_DEFAULT_EXECUTOR: Final = ThreadPoolExecutor(1, "streamweir-bulk")
_HUGE_BYTES_EXECUTOR: Final = ThreadPoolExecutor(1, "streamweir-bulk-bytes")
_HUGE_VALUES_EXECUTOR: Final = ThreadPoolExecutor(1, "streamweir-bulk-values")
_executor: Final = ContextVar("executor", default=_DEFAULT_EXECUTOR)
# A key has one job at a time in an executor's queue, which makes it round-robin by key.
_queue_locks: Final = WeakValueDictionary[tuple[ThreadPoolExecutor, str], asyncio.Lock]()
# Converting this much schema text takes about 1 ms, and 16 ms in the worst case.
MAX_INLINE_BYTES: Final = 4096
# None outside `offload_if_large`, where there is no limit.
_remaining_bytes: Final[ContextVar[int | None]] = ContextVar("remaining_bytes", default=None)


class InlineBudgetExceededError(Exception):
    """`offload_if_large` must run its function again, on a worker thread."""


class _Section(NamedTuple):
    """A range of a container's items: small ones, or one large item that has its own pieces."""

    start: int
    end: int
    large_item: Iterator[bytes] | None = None


def mark_large_body(byte_count: int, value_count: int = 0) -> None:
    """Moves the rest of the current request's work to the thread for its size."""
    has_large_body.set(True)
    if value_count >= _HUGE_VALUE_COUNT:
        _executor.set(_HUGE_VALUES_EXECUTOR)
    else:
        _executor.set(_HUGE_BYTES_EXECUTOR if byte_count >= _HUGE_BYTES else _DEFAULT_EXECUTOR)


def is_large_request(request: StreamRequest) -> bool:
    return has_large_body.get() or len(request.messages or ()) > _LARGE_MESSAGE_COUNT


async def run_in_worker_thread(function: Callable[..., T], *arguments: Any) -> T:
    """`function` sees the caller's context variables."""
    loop, executor = asyncio.get_running_loop(), _executor.get()
    async with _queue_locks.setdefault((executor, current_key_name.get()), asyncio.Lock()):
        return await loop.run_in_executor(executor, copy_context().run, function, *arguments)


async def offload_if_large(
    function: Callable[..., T], request: StreamRequest, *arguments: Any
) -> T:
    """Uses a thread if `request` is large, or if `function` exceeds the inline budget."""
    if not is_large_request(request):
        token = _remaining_bytes.set(MAX_INLINE_BYTES)
        try:
            return function(request, *arguments)
        except InlineBudgetExceededError:
            pass
        finally:
            _remaining_bytes.reset(token)
    return await run_in_worker_thread(function, request, *arguments)


def charge_inline_budget(byte_count: int) -> None:
    """Call this before processing `byte_count` bytes. May raise `InlineBudgetExceededError`."""
    if (remaining_bytes := _remaining_bytes.get()) is None:
        return
    if byte_count > remaining_bytes:
        raise InlineBudgetExceededError
    _remaining_bytes.set(remaining_bytes - byte_count)


def deallocate_incrementally(values: Iterable[Any]) -> None:
    """Frees the items of the lists in `values` one by one, in a worker thread.

    Copies keep the items alive until the request has dropped its own references. Otherwise one
    deallocation would free them all while it holds the GIL.
    """
    lists = copy_lists(values)
    loop = asyncio.get_running_loop()
    loop.call_later(_DEALLOCATION_DELAY_SECONDS, _executor.get().submit, clear_lists, lists)


def copy_lists(values: Iterable[Any]) -> list[list[Any]]:
    return [list(value) for value in values if type(value) is list]


def clear_lists(lists: list[list[Any]]) -> None:
    for items in lists:
        while items:
            items.pop()


def encode_incrementally(
    body: Mapping[str, Any], *, order: Literal["sorted"] | None = None
) -> bytes:
    """The same bytes as `msgspec.json.encode`, from calls that each take under a millisecond."""
    buffer = io.BytesIO()
    for chunk in _iterate_pieces(dict(body), msgspec.json.Encoder(order=order)):
        buffer.write(chunk)
    return buffer.getvalue()


def encode_model(model: WireModel) -> bytes:
    """Like `model.to_json()`, for a model that may hold a huge string."""
    return encode_incrementally(model.model_dump())


def iterate_model_pieces(model: WireModel) -> Iterable[bytes]:
    """The bytes of `encode_model`, each piece encoded only when it is needed."""
    return _iterate_pieces(model.model_dump(), _ENCODER)


def dump_json(value: Any) -> str:
    """The JSON text of a part of the current request, encoded in pieces if that is large."""
    if not has_large_body.get():
        return _ENCODER.encode(value).decode()
    return join_incrementally([chunk.decode() for chunk in _iterate_pieces(value, _ENCODER)])


def encode_document(values: Mapping[str, Any], *, order: Literal["sorted"] | None = None) -> bytes:
    """The JSON of an object of the current request, encoded in pieces if that is large."""
    if has_large_body.get():
        return encode_incrementally(values, order=order)
    return msgspec.json.encode(values, order=order)


def count_json_bytes(value: Any) -> int:
    """The length of the JSON of a part of the current request."""
    if not has_large_body.get():
        return len(_ENCODER.encode(value))
    return sum(map(len, _iterate_pieces(value, _ENCODER)))


def count_utf8_bytes(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(len(chunk.encode()) for chunk in _slice_string(text))


def _slice_string(text: str) -> Iterator[str]:
    return (text[start : start + _PIECE_COST] for start in range(0, len(text), _PIECE_COST))


def _iterate_pieces(value: Any, encoder: msgspec.json.Encoder) -> Iterable[bytes]:
    pieces = _split_if_large(value, encoder) if type(value) in (str, dict, list) else 0
    return [encoder.encode(value)] if isinstance(pieces, int) else pieces


def _split_if_large(value: Any, encoder: msgspec.json.Encoder) -> Iterator[bytes] | int:
    """A large string's or container's JSON, lazily. For a small one, the cost of encoding it."""
    if type(value) is str:
        return chain([b'"'], (encoder.encode(text)[1:-1] for text in _slice_string(value)), [b'"'])
    is_object = type(value) is dict
    if is_object and encoder.order:
        value = {key: value[key] for key in sorted(value)}
    sections: list[_Section] = []
    cost = start = end = 0
    for item in value.values() if is_object else value:
        kind, end = type(item), end + 1
        if kind is str and len(item) <= _PIECE_COST:
            cost += len(item)
        elif kind is str or kind is dict or kind is list:
            result = _split_if_large(item, encoder)
            if isinstance(result, int):
                cost += result
            else:
                sections += _Section(start, end - 1), _Section(end - 1, end, result)
                start, cost = end, 0
        cost += _VALUE_COST
        if cost > _PIECE_COST:
            sections.append(_Section(start, end))
            start, cost = end, 0
    return _encode_sections(value, [*sections, _Section(start, end)], encoder) if sections else cost


def _encode_sections(
    value: Any, sections: list[_Section], encoder: msgspec.json.Encoder
) -> Iterator[bytes]:
    keys = list(value) if type(value) is dict else None
    for start, end, large_item in sections:
        if start == end:
            continue
        yield b"," if start else b"{" if keys else b"["
        if large_item is None:
            items = {key: value[key] for key in keys[start:end]} if keys else value[start:end]
            yield encoder.encode(items)[1:-1]
        else:
            if keys:
                yield encoder.encode(keys[start]) + b":"
            yield from large_item
    yield b"}" if keys else b"]"
