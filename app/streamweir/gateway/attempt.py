"""One request to one target: sending it, decoding its response, and enforcing timeouts."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

from streamweir.common.coarse_timer import TimerGroup, call_after
from streamweir.common.errors import GatewayError
from streamweir.common.offload import run_in_worker_thread
from streamweir.gateway.event_dispatcher import EventDispatcher
from streamweir.gateway.flush_timer import FlushTimer
from streamweir.gateway.retries import FirstContentTimeout, TargetHealth
from streamweir.providers import error_classifier
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.base_url_hints import add_configuration_hint
from streamweir.providers.decoding.block_builder import BlockBuilder, BlockEventSink
from streamweir.providers.decoding.decoder import StopOutcome, TurnPause
from streamweir.providers.decoding.frame_recorder import FrameRecorder
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.token_counts import parse_count
from streamweir.providers.transport import Transport, UpstreamResponse, read_error_response
from streamweir.providers.transport.response import HttpResponse
from streamweir.settings import Settings
from streamweir.stream import ErrorInfo, StreamRequest

_USAGE_TIMEOUT_SECONDS: Final = 0.2
_OUTPUT_LIMIT_PARAMETERS: Final = ("max_completion_tokens", "max_output_tokens", "max_tokens")


@dataclass(frozen=True, slots=True)
class GatewayServices:
    """The long-lived state that all generations share."""

    transport: Transport
    target_health: TargetHealth
    timer: FlushTimer


class Attempt:
    __slots__ = (
        "_dispatcher",
        "_first_content_timeout",
        "_is_paused",
        "_last_read_at",
        "_loop",
        "_output_started_at",
        "_task",
        "_timeout_error",
        "_timeouts",
        "_timer_group",
        "_transport",
        "blocks",
        "decoder",
        "first_content_at",
        "is_billable",
        "is_summary_rejected",
        "is_thinking_rejected",
        "on_headers",
        "prepared",
        "request",
        "response",
        "started_at",
        "target",
    )  # fmt: skip

    def __init__(
        self,
        target: Target,
        request: StreamRequest,
        prepared: PreparedRequest,
        dispatcher: EventDispatcher,
        settings: Settings,
        services: GatewayServices,
    ) -> None:
        limits = settings.limits
        self.target = target
        self.request = request
        self.prepared = prepared
        # Receives the headers of each response.
        self.on_headers: Callable[[Mapping[str, str]], None] | None = None
        recorder = prepared.passthrough and FrameRecorder(
            dispatcher.coalescer,
            limits.response_bytes,
            is_streamed=prepared.passthrough.is_streamed,
        )
        self.blocks = BlockBuilder(
            recorder or dispatcher.coalescer,
            limits.response_bytes,
            prepared.stop_sequences,
            prepared.tool_names,
        )
        self.decoder = ADAPTERS[target.provider.api].create_decoder(
            self.blocks, limits.upstream_event_bytes, target.provider
        )
        self.decoder.recorder = recorder
        if prepared.tool_history:
            self.decoder.load_tool_history(prepared.tool_history)
        if prepared.has_think_tags:
            self.decoder.enable_think_tags()
        self.response: UpstreamResponse | None = None
        # Whether the provider may be processing the request, and therefore billing for it.
        self.is_billable = False
        self.is_thinking_rejected = self.is_summary_rejected = False
        self.first_content_at: float | None = None
        self._output_started_at: float | None = None
        self._dispatcher = dispatcher
        self._timeouts = timeouts = settings.timeouts
        extra_periods = prepared.passthrough.extra_idle_periods if prepared.passthrough else 0
        self._first_content_timeout = timeouts.first_content + extra_periods * timeouts.idle
        self._transport = services.transport
        self._loop = services.timer.loop
        self.started_at = self._last_read_at = 0.0
        self._is_paused = False
        self._timeout_error: ErrorInfo | None = None
        self._timer_group: TimerGroup | None = None
        self._task: asyncio.Task[Any] | None = None

    async def run(self) -> StopOutcome | ErrorInfo:
        self._task = task = asyncio.current_task(self._loop)
        assert task is not None
        self.started_at = self._last_read_at = self._loop.time()
        self._check_timeouts()
        try:
            return await self._send_and_decode()
        except error_classifier.OutputLimitReachedError:
            return self._end_at_output_limit()
        except GatewayError as error:
            self.is_thinking_rejected = isinstance(error, error_classifier.ThinkingRejectedError)
            self.is_summary_rejected = isinstance(
                error, error_classifier.ReasoningSummaryRejectedError
            )
            self.is_billable = self.response is not None and self.response.status < 300
            return add_configuration_hint(self.target.provider, error, self.target.model)
        except asyncio.CancelledError:
            if self._timeout_error is None or task.uncancel():
                raise
            return self._timeout_error
        finally:
            if self._timer_group:
                self._timer_group.pop(self._check_timeouts, None)
            self._task = self._timer_group = None

    @property
    def seconds_before_output(self) -> float:
        """The time until the first block that is not thinking: the limit of hidden reasoning."""
        return (self._output_started_at or self._loop.time()) - self.started_at

    @property
    def can_be_continued(self) -> bool:
        """Whether the attempt has content that another attempt could extend."""
        is_prewarm = isinstance(self.request, CompatRequest) and self.request.extras.is_prewarm
        is_final = self.blocks.stop_sequence or self.prepared.passthrough or is_prewarm
        return self.blocks.has_started and not is_final

    def resolve_interruption(self, error: ErrorInfo) -> StopOutcome | ErrorInfo:
        """A disconnect or a timeout after the stop reason loses at most the usage."""
        is_interruption = error.code in ("upstream_disconnected", "timeout")
        if not (is_interruption and self.can_be_continued and self.decoder.raw_stop_reason):
            return error
        try:
            return self.decoder.resolve_outcome()
        except GatewayError as stop_error:
            return stop_error.info

    def get_pause(self) -> TurnPause | None:
        """In passthrough, the client continues a paused turn."""
        is_final = self.blocks.stop_sequence or self.prepared.passthrough
        return None if is_final else self.decoder.get_pause()

    def redirect_events(self, sink: BlockEventSink) -> None:
        (self.decoder.recorder or self.blocks).redirect_events(sink)

    def close(self) -> None:
        if self.response:
            self.response.close(may_finish=self.decoder.is_finished)

    async def _send_and_decode(self) -> StopOutcome:
        response = await self._open_response(self.target)
        try:
            await self._read_response(response)
        except GatewayError:
            if not self.blocks.stop_sequence:
                raise
        return self.decoder.resolve_outcome()

    async def _open_response(self, target: Target) -> UpstreamResponse:
        transport = self._transport
        self.response = response = await transport.open(target, self.prepared, self._on_sent)
        if self.on_headers:
            self.on_headers(response.headers)
        if recorder := self.decoder.recorder:
            recorder.response_headers = response.headers
        if response.status < 300:
            return response
        self.is_billable = False
        try:
            # A local variable holding the exception would form a cycle with its traceback.
            raise await read_error_response(response, recorder)
        except GatewayError as error:
            adapter = ADAPTERS[target.provider.api]
            alternate_target = adapter.find_alternate_target(target, error.info)
            if not (alternate_target or await self._repair_forwarded_request(error.info)):
                raise
        response.close()
        self.response = None
        return await self._open_response(alternate_target or target)

    async def _repair_forwarded_request(self, error: ErrorInfo) -> bool:
        """Returns True if `prepared` no longer has the part that the provider rejected."""
        if not (passthrough := self.prepared.passthrough) or error.code != "invalid_request":
            return False
        repaired = await run_in_worker_thread(passthrough.repair_rejected_request, error)
        self.prepared = repaired or self.prepared
        return repaired is not None

    async def _read_response(self, response: UpstreamResponse) -> None:
        try:
            while await response.consume(self._on_bytes) and not self.decoder.is_finished:
                if self.blocks.stop_sequence:
                    await self._wait_for_usage(response)
                    break
                if self._dispatcher.window_bytes < 0:
                    await self._wait_for_reader()
        except GatewayError as error:
            if not (
                error.info.code == "upstream_disconnected" and self.decoder.is_content_complete
            ):
                raise
        if not self.decoder.is_finished:
            self.decoder.close()

    def _end_at_output_limit(self) -> StopOutcome:
        """The error has no usage, but the provider generated and bills the requested maximum."""
        counts, body = self.decoder.counts, self.prepared.body
        self.is_billable, self.decoder.raw_stop_reason = True, "length"
        if not counts.is_final:
            limits = (parse_count(body.get(name)) or 0 for name in _OUTPUT_LIMIT_PARAMETERS)
            counts.output = max(counts.output or 0, *limits)
        return "length"

    def _on_sent(self) -> None:
        self.is_billable = True

    async def _wait_for_reader(self) -> None:
        self._is_paused = True
        await self._dispatcher.wait_for_window()
        self._is_paused, self._last_read_at = False, self._loop.time()

    async def _wait_for_usage(self, response: UpstreamResponse) -> None:
        """Wait briefly: a stop sequence is often the last output, and the usage follows it."""
        # Stops polling, since the next poll could be later than the timeout.
        self._dispatcher.response = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_USAGE_TIMEOUT_SECONDS):
                await response.consume(
                    lambda chunk: self._on_bytes(chunk) and self.decoder.is_finished
                )

    def _on_bytes(self, chunk: bytes) -> bool:
        """Decode one read and dispatch its events. Returns True to stop or pause reading."""
        self._last_read_at = now = self._loop.time()
        decoder, dispatcher = self.decoder, self._dispatcher
        decoder.feed(chunk)
        if decoder.is_finished and not (dispatcher.is_eager and self.first_content_at is None):
            return True
        # Skipped for most deltas, which are only merged into an already scheduled flush.
        if dispatcher.coalescer.ready or not dispatcher.is_scheduled or decoder.is_finished:
            if self.first_content_at is None and self.blocks.has_started:
                self.first_content_at = now
                # The idle timeout must not expire between two polls.
                can_poll = self.request.coalesce_ms / 1000 < self._timeouts.idle / 2
                if can_poll and type(self.response) is HttpResponse:
                    dispatcher.response = self.response
            if self._output_started_at is None and self.blocks.has_non_thinking_block:
                self._output_started_at = now
            dispatcher.dispatch_due_events(now)
            if self.blocks.stop_sequence or decoder.is_finished:
                return True
        dispatcher.window_bytes -= len(chunk)
        return dispatcher.window_bytes < 0

    def _check_timeouts(self) -> None:
        """One timer serves both timeouts, since resetting a timer on each read is expensive."""
        timeouts, now = self._timeouts, self._loop.time()
        if self._is_paused:
            remaining_seconds = timeouts.idle
        elif self.blocks.has_started:
            remaining_seconds = self._last_read_at + timeouts.idle - now
        else:
            remaining_seconds = self.started_at + self._first_content_timeout - now
        if remaining_seconds > 0:
            seconds = min(remaining_seconds, timeouts.idle)
            self._timer_group = call_after(self._loop, seconds, self._check_timeouts)
        elif self._task:
            self._timeout_error = self._build_timeout_error()
            self._task.cancel()

    def _build_timeout_error(self) -> ErrorInfo:
        timeouts = self._timeouts
        if self.blocks.has_started:
            message = f"The provider sent nothing for {timeouts.idle:g} s (timeouts.idle)."
            return GatewayError("timeout", message).info
        seconds = self._first_content_timeout
        message = f"No content arrived within {seconds:g} s (timeouts.first_content)."
        return FirstContentTimeout(code="timeout", message=message, retryable=True)
