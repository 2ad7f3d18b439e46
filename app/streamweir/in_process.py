"""The event source behind `Runtime.stream`: the behaviour of `POST /v1/stream` without HTTP."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

import anyio

from streamweir.client.errors import (
    RefusedError,
    StreamweirError,
    build_cancelled_before_start_error,
    build_truncated_stream_error,
)
from streamweir.client.request_body import build_stream_body, encode_body
from streamweir.client.streams import EVENT_PARSER
from streamweir.common.errors import GatewayError, get_error_status, report_internal_error
from streamweir.common.json_size import JsonSize, check_body
from streamweir.common.validation_messages import validate_model
from streamweir.gateway.event_queue import EventQueue
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.request_context import Caller
from streamweir.gateway.resumable import ResumableStreams
from streamweir.settings.limits import Limits
from streamweir.storage.streams.event_log import LogReader
from streamweir.stream import Event, StreamRequest
from streamweir.stream.json_codec import loads


class InProcessSource:
    """An `EventSource`. If `key_name` is None, no key's limits apply."""

    def __init__(
        self,
        gateway: Gateway,
        resumable_streams: ResumableStreams,
        key_name: str | None,
        model: str,
        prompt: str | None,
        fields: Mapping[str, Any],
    ) -> None:
        self.id: str | None = None
        self.is_finished = False
        self.is_cancelled = False
        self._gateway = gateway
        self._resumable_streams = resumable_streams
        self._key_name = key_name
        key_id = gateway.snapshot.keys.ids_by_name.get(key_name or "", "")
        self._caller = Caller(key_name or "", uuid4().hex, key_id=key_id)
        # There is no connection to lose, so the response is stored only if the caller asks.
        if fields.get("resumable") is None and not fields.get("idempotency_key"):
            fields = {**fields, "resumable": False}
        body, self._idempotency_key = build_stream_body(model, prompt, fields)
        # Going through JSON copies the arguments, and coerces them exactly as an HTTP request does.
        self._body = encode_body(body)
        self._is_start_attempted = False
        self._start_error: StreamweirError | None = None
        self._reader: EventQueue | LogReader | None = None
        self._events: deque[Event] = deque()

    async def open(self) -> EventQueue | LogReader:
        if self._reader is not None:
            return self._reader
        if self.is_cancelled:
            raise self._start_error or build_cancelled_before_start_error()
        if self._is_start_attempted:
            raise RuntimeError("The stream is already being started by another task.")
        self._is_start_attempted = True
        try:
            with _translate_errors():
                self.id, self._reader = await self._start()
        except RefusedError as error:
            self._start_error = error
            if not self._caller.is_logged:
                self._gateway.on_refusal(self._caller, error.error, None)
            raise
        if self.is_cancelled:
            await self.cancel()
        return self._reader

    def pop_event(self) -> Event | None:
        return self._events.popleft() if self._events else None

    async def fill_buffer(self) -> None:
        reader = await self.open()
        if reader.is_finished:
            # The runtime was closed while another replica was producing the stream.
            raise build_truncated_stream_error()
        if isinstance(reader, EventQueue):
            self._events += await reader.read_batch()
        else:
            self._events += filter(
                None, map(EVENT_PARSER.parse, (await reader.read_batch()).entries)
            )

    async def finish(self) -> None:
        self.is_finished = True
        await self.close()

    async def cancel(self) -> None:
        self.is_cancelled = True
        if self.id is None or self._gateway.active_streams.abort(self.id, self._caller.owner):
            return
        if isinstance(self._reader, LogReader) and not self._reader.log.is_finished:
            # The idempotency key matched a stream of another replica.
            with _translate_errors():
                await self._resumable_streams.cancel(self.id, self._caller, None)

    async def close(self) -> None:
        """The reader stays readable, so that `result` returns the `aborted` message afterwards."""
        try:
            if self._is_start_attempted and not self.is_finished:
                with anyio.CancelScope(shield=True), suppress(StreamweirError):
                    await self.cancel()
        finally:
            if self._reader is not None:
                self._reader.close()

    async def _start(self) -> tuple[str, EventQueue | LogReader]:
        gateway = self._gateway
        if gateway.active_streams.is_draining:
            # Raises before an idempotency key is looked up in a store that may be closed.
            gateway.active_streams.check_capacity()
        if self._key_name is not None and self._key_name not in gateway.snapshot.keys.by_name:
            # The value is not quoted, because it may be a secret key passed by mistake.
            raise GatewayError("authentication", "`key_name` is not the name of a configured key.")
        gateway.snapshot.keys.check_expiry(self._caller.name)
        request = _parse_request(self._body, gateway.snapshot.settings.limits)
        self._body = b""
        if request.resumable or self._idempotency_key:
            log = await self._resumable_streams.start(self._caller, request, self._idempotency_key)
            return log.record.id, log.open_reader()
        context = await gateway.admit(self._caller, request)
        return context.id, gateway.stream(context)


def _parse_request(body: bytes, limits: Limits) -> StreamRequest:
    if len(body) > limits.request_bytes:
        message = f"The request is larger than {limits.request_bytes} bytes (limits.request_bytes)."
        raise GatewayError("too_large", message)
    try:
        values = check_body(loads(body), JsonSize(limits))
    except RecursionError:
        message = f"The request nests deeper than {limits.json_depth} levels (limits.json_depth)."
        raise GatewayError("invalid_request", message) from None
    except ValueError as error:
        message = f"The request has a value that JSON cannot represent, such as NaN ({error})."
        raise GatewayError("invalid_request", message) from None
    return validate_model(StreamRequest, values)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raises the `RefusedError` that the HTTP client raises for the same failure."""
    try:
        yield
    except GatewayError as error:
        raise RefusedError(error.info, get_error_status(error.info)) from None
    except Exception as exception:
        info = report_internal_error(exception).info
        raise RefusedError(info, get_error_status(info)) from exception
