"""Streams that outlive their connection: idempotent start, lookup, cancellation and status."""

import asyncio
import hashlib
import hmac
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.common.large_events import has_large_event
from streamweir.common.message_structs import dump_message
from streamweir.common.offload import (
    clear_lists,
    encode_incrementally,
    is_large_request,
    offload_if_large,
)
from streamweir.gateway.active_streams import ReaderTracker
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.generation import Generation
from streamweir.gateway.keys import REVOKED_KEY_ERROR
from streamweir.gateway.request_context import Caller, RequestContext, generate_id
from streamweir.providers.token_estimator import estimate_prompt_tokens
from streamweir.storage.streams.event_log import StreamLog, StreamRecord
from streamweir.storage.streams.frame_log import read_trailer
from streamweir.storage.streams.log_writer import LogWriter
from streamweir.storage.streams.recovery import LogAccumulator
from streamweir.storage.streams.store import StreamStore
from streamweir.stream import (
    Done,
    Error,
    ErrorInfo,
    Event,
    StreamRequest,
    parse_item,
)
from streamweir.stream.events import TerminalEvent
from streamweir.stream.responses import StreamStatus

# Cached between status polls, so that each poll parses only new events.
_accumulators: Final[WeakKeyDictionary[StreamLog, LogAccumulator]] = WeakKeyDictionary()
# These choose how a stream is delivered, so a repeat may change them.
_UNFINGERPRINTED_FIELDS: Final = {"format", "resumable"}
DRAINED_ERROR: Final = GatewayError(
    "unavailable",
    "This replica is shutting down. The stream continues: repeat the request.",
    retry_after_ms=1000,
).info


class _LogSink:
    def __init__(self, log: StreamLog) -> None:
        self._writer = LogWriter(log)

    def write(self, events: list[Event]) -> None:
        is_large, is_last = has_large_event(events), events[-1].type in ("done", "error")
        self._writer.append_events(events, is_large=is_large, last=is_last)

    async def wait_for_capacity(self) -> None:
        """A log applies no backpressure from its readers."""


class StreamKey(NamedTuple):
    """A client's name for a stream. One stream at a time holds it."""

    digest: str
    fingerprint: str
    # Returns whether the stream that holds the key gives it up to a new generation.
    release: Callable[[StreamLog], Awaitable[bool]]


class LogProducer(NamedTuple):
    # Starts the generation with a sink that appends to the log.
    start_generation: Callable[[Gateway, RequestContext, StreamLog], Generation]
    # The inbound protocol of a log of kind `frames`, or None for a log of events.
    protocol: str | None = None


_EVENT_PRODUCER: Final = LogProducer(
    lambda gateway, context, log: gateway.start_generation(context, _LogSink(log))
)


class ResumableStreams:
    def __init__(self, gateway: Gateway, store: StreamStore) -> None:
        self.store = store
        self.readers = ReaderTracker(gateway.active_streams)
        self._gateway = gateway
        self._start_events: dict[str, asyncio.Event] = {}

    async def start(
        self, caller: Caller, request: StreamRequest, idempotency_key: str | None = None
    ) -> StreamLog:
        if idempotency_key:
            fingerprint = await offload_if_large(_compute_fingerprint, request)
            return await self.start_idempotent(
                caller, request, idempotency_key, fingerprint, _EVENT_PRODUCER
            )
        log = await self._start_stream(caller, request, None, _EVENT_PRODUCER)
        self.readers.admit_reader(log)
        return log

    async def start_idempotent(
        self,
        caller: Caller,
        request: StreamRequest,
        idempotency_key: str,
        fingerprint: str,
        producer: LogProducer,
    ) -> StreamLog:
        key_digest = compute_digest(f"{caller.owner}\n{idempotency_key}".encode())
        key = StreamKey(key_digest, fingerprint, _is_early_failure)
        log = await self.start_with_key(caller, request, key, producer)
        if log.record.fingerprint != fingerprint:
            message = "This Idempotency-Key was used with another request. Use a new one."
            raise GatewayError("conflict", message)
        return log

    async def start_with_key(
        self, caller: Caller, request: StreamRequest, key: StreamKey, producer: LogProducer
    ) -> StreamLog:
        """Return the stream that holds `key`, or a new one if that stream releases it."""
        # A duplicate waits for the first request, so that admission does not count it again.
        await self._wait_for_pending_start(key.digest)
        self._start_events[key.digest] = asyncio.Event()
        try:
            log = await self._start_stream(caller, request, key, producer)
        finally:
            self._start_events.pop(key.digest).set()
        if log.record.fingerprint == key.fingerprint:
            log.reset_grace_timer()
            self.readers.admit_reader(log)
        return log

    async def find_by_key(self, key_digest: str) -> StreamLog | None:
        """Waits for a request with this key that is still being admitted by this process."""
        await self._wait_for_pending_start(key_digest)
        return await self.store.find_by_idempotency_key(key_digest)

    async def find(self, stream_id: str, caller: Caller | None, token: str | None) -> StreamLog:
        """Return the log if `token` matches, or without a token if `caller` owns it."""
        log = await self.store.find(stream_id)
        if log is None or not _is_authorized(log.record, caller, token):
            raise build_stream_not_found_error()
        if log.record.owner in self._gateway.active_streams.revoked_owners:
            raise GatewayError.from_info(REVOKED_KEY_ERROR)
        return log

    async def cancel(self, stream_id: str, caller: Caller | None, token: str | None) -> None:
        """Cancelling a finished stream succeeds, because cancellation can race with completion."""
        if caller is not None and token is None:
            owner = caller.owner
        else:
            log = await self.find(stream_id, caller, token)
            if log.is_finished:
                return
            owner = log.record.owner
        if await self.store.abort(stream_id, owner):
            return
        if not (await self.find(stream_id, caller, token)).is_finished:
            message = "The replica that runs this stream did not respond."
            raise GatewayError("unavailable", message, retry_after_ms=1000)

    async def _start_stream(
        self, caller: Caller, request: StreamRequest, key: StreamKey | None, producer: LogProducer
    ) -> StreamLog:
        """Return the new stream, or an existing one that holds `key`."""
        holder = await self.store.find_by_idempotency_key(key.digest) if key else None
        if key and holder and not await key.release(holder):
            return holder
        context = await self._gateway.admit(caller, request)
        active_streams, is_created = self._gateway.active_streams, False
        # Register the stream before the store call, so that the limit and a drain include it.
        abort_errors: list[ErrorInfo] = []
        active_streams.add(context.id, caller, abort_errors.append)
        try:
            record = await self._build_record(context, key, producer)
            while True:
                log = await self.store.create(
                    replace(record, replaces=holder.record.id) if holder else record
                )
                is_created = log.record.id == context.id
                # Otherwise a request at another replica took `key` during admission.
                if is_created or not (key and await key.release(holder := log)):
                    break
        finally:
            if not is_created:
                active_streams.remove(context.id)
                context.end(None)
        if is_created:
            generation = producer.start_generation(self._gateway, context, log)
            grace_seconds = self._gateway.snapshot.settings.timeouts.resume_grace
            log.attach_producer(generation.abort, grace_seconds)
        if abort_errors:
            active_streams.abort(context.id, caller.owner, abort_errors[0])
        return log

    async def _build_record(
        self, context: RequestContext, key: StreamKey | None, producer: LogProducer
    ) -> StreamRecord:
        request, prompt_tokens = context.request, 0
        if producer.protocol is None and self._gateway.snapshot.settings.valkey_url is not None:
            prompt_tokens = await offload_if_large(estimate_prompt_tokens, request)
        return StreamRecord(
            id=context.id,
            owner=context.caller.owner,
            token=generate_id(),
            kind="frames" if producer.protocol else "response",
            format=request.format,
            idempotency_key=key.digest if key else None,
            fingerprint=key.fingerprint if key else None,
            model=request.model,
            prompt_tokens=prompt_tokens,
            protocol=producer.protocol,
        )

    async def _wait_for_pending_start(self, key_digest: str) -> None:
        while start_event := self._start_events.get(key_digest):
            await start_event.wait()


def build_stream_not_found_error() -> GatewayError:
    message = "There is no such stream: it has expired, was not resumable, or is another key's."
    return GatewayError("not_found", message)


def build_stream_status(log: StreamLog) -> StreamStatus:
    log.reset_grace_timer()
    if log.is_finished:
        _accumulators.pop(log, None)
        terminal = _parse_terminal_event(log)
        error = terminal.error if isinstance(terminal, Error) else None
        return StreamStatus(status=terminal.type, message=terminal.message, error=error)
    message = _accumulators.setdefault(log, LogAccumulator()).accumulate_message(log.entries)
    return StreamStatus(status="running", message=message)


async def wait_for_terminal_event(log: StreamLog) -> TerminalEvent:
    await wait_for_end(log)
    return _parse_terminal_event(log)


async def wait_for_end(log: StreamLog) -> None:
    reader = log.open_reader()
    try:
        while not reader.is_finished:
            await reader.read_batch()
    finally:
        reader.close()
    if not log.is_finished:
        raise GatewayError.from_info(DRAINED_ERROR)


def _parse_terminal_event(log: StreamLog) -> TerminalEvent:
    terminal = parse_item(log.entries[-1])
    assert isinstance(terminal, Done | Error)
    return terminal


async def _is_early_failure(log: StreamLog) -> bool:
    """The vendors' SDKs retry such a failure automatically, with the same `Idempotency-Key`."""
    trailer = read_trailer(log) if log.record.kind == "frames" else None
    return trailer is not None and trailer.is_early_failure


def _is_authorized(record: StreamRecord, caller: Caller | None, token: str | None) -> bool:
    if token is not None:
        return hmac.compare_digest(token.encode(), record.token.encode())
    return caller is not None and caller.owner == record.owner


def _compute_fingerprint(request: StreamRequest) -> str:
    # One message at a time, since dumping or freeing them all in one call would hold the GIL.
    values = request.model_dump(exclude={"messages", *_UNFINGERPRINTED_FIELDS})
    messages = [dump_message(message) for message in request.messages or ()]
    if request.messages is not None:
        values["messages"] = messages
    encode = encode_incrementally if is_large_request(request) else msgspec.json.encode
    digest = compute_digest(encode(values, order="sorted"))
    clear_lists([messages])
    return digest


def compute_digest(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()
