"""One embedding request, from admission to its vectors, over one or more attempts."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Final, NamedTuple, cast

from streamweir.common.errors import GatewayError, UnsupportedRequestError, report_internal_error
from streamweir.gateway.active_streams import CANCELLED_ERROR
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.request_context import Caller, RequestContext
from streamweir.gateway.routing import ModelRouter
from streamweir.gateway.terminal_event import attribute_error_to_provider, get_error_reason
from streamweir.providers.embeddings.batch import EmbeddingBatch
from streamweir.providers.embeddings.demo import DemoEmbeddingTransport
from streamweir.providers.embeddings.formats import select_format
from streamweir.providers.embeddings.request import EmbeddingInputs, EmbeddingRequest
from streamweir.providers.embeddings.vectors import build_malformed_error
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.transport import Transport
from streamweir.providers.transport.demo import DEMO_PROVIDER
from streamweir.stream import AssistantMessage, Done, Error, ErrorInfo, StreamRequest, Timing, Usage
from streamweir.stream.events import TerminalEvent

_MAX_CONCURRENT_BATCHES: Final = 4


class EmbeddingResult(NamedTuple):
    # The JSON of each input's vector.
    vectors: list[bytes]
    # The sum over all attempts.
    usage: Usage
    warnings: tuple[str, ...]


async def create_embeddings(
    gateway: Gateway, caller: Caller, request: EmbeddingRequest
) -> EmbeddingResult:
    """Raises `GatewayError`. Cancelling the call closes its connections and bills what was sent."""
    prepare = partial(_prepare_first_target, gateway.snapshot.router)
    context = await gateway.admit(caller, request, prepare=prepare)
    context.operation = "embeddings"
    return await _EmbeddingRun(gateway, context).run()


def _prepare_first_target(
    router: ModelRouter, request: StreamRequest, targets: list[Target], _: list[str]
) -> tuple[list[Target], PreparedRequest]:
    """Keeps only the targets of an alias's first model: other models' vectors are incomparable."""
    request, model = cast(EmbeddingRequest, request), router.resolve_model(request.model)[0].model
    supported_targets, errors = [], []
    for target in targets:
        # A router prefixes the model's id with its vendor.
        if f"/{target.model}".endswith(f"/{model}") or model.endswith(f"/{target.model}"):
            try:
                select_format(target, request.embedding)
                supported_targets.append(target)
            except UnsupportedRequestError as error:
                errors.append(error.info)
    if not supported_targets:
        raise GatewayError.from_info(errors[0])
    # Validates what a hook returned, before any budget is reserved.
    request.list_inputs()
    return supported_targets, _prepare_options(request, supported_targets[0])


def _prepare_options(request: EmbeddingRequest, target: Target) -> PreparedRequest:
    """A request without inputs, which has the warnings and the fields that affect the price."""
    options = request.embedding
    return select_format(target, options).prepare_request(target.model, [], options)


class _EmbeddingRun:
    """An attempt sends the inputs that have no vector yet, so no finished batch is paid twice."""

    def __init__(self, gateway: Gateway, context: RequestContext) -> None:
        self._gateway = gateway
        self._context = context
        self._request = cast(EmbeddingRequest, context.request)
        self._inputs = self._request.list_inputs()
        self._vectors = [b""] * len(self._inputs)
        self._dimension_count = 0
        self._clock = asyncio.get_running_loop().time
        self._started_at = self._attempt_started_at = self._clock()
        self._target, self._prepared = context.targets[0], context.prepared
        self._attempt_count = 0
        # The batches that the current attempt has started, and None between attempts.
        self._batches: list[EmbeddingBatch] | None = None
        self._total_usage = Usage()
        self._terminal: TerminalEvent | None = None

    async def run(self) -> EmbeddingResult:
        context, task = self._context, asyncio.current_task()
        assert task is not None
        self._gateway.active_streams.add(
            context.id,
            context.caller,
            partial(self._abort, task),
            "embeddings",
            context.request.model,
        )
        try:
            terminal = await self._run_attempts()
            if context.account and context.account.needs_commit:
                await context.account.wait_for_commit()
        except asyncio.CancelledError:
            if self._terminal is None or task.uncancel():
                self._end(self._finish_attempt(CANCELLED_ERROR))
                raise
            terminal = self._terminal
        except GatewayError as error:
            terminal = self._finish_attempt(error.info)
        except Exception as exception:
            terminal = self._finish_attempt(report_internal_error(exception).info)
        self._end(terminal)
        if isinstance(terminal, Done):
            return EmbeddingResult(self._vectors, self._total_usage, self._prepared.warnings)
        # The SDKs retry automatically, and would pay again for the inputs that were billed.
        is_retryable = terminal.error.retryable and not self._total_usage.total_tokens
        raise GatewayError.from_info(terminal.error.model_copy(update={"retryable": is_retryable}))

    def _abort(self, task: "asyncio.Task[object]", error: ErrorInfo) -> None:
        task.cancel()
        self._end(self._finish_attempt(error))

    def _end(self, terminal: TerminalEvent) -> None:
        if self._terminal is None:
            self._terminal = terminal
            self._gateway.active_streams.remove(self._context.id)
            self._context.end(terminal)

    async def _run_attempts(self) -> TerminalEvent:
        attempts = self._gateway.create_attempt_iterator(self._context.targets)
        terminal: TerminalEvent | None = None
        async for _ in attempts:
            try:
                await attempts.select_target(self._prepare_attempt, lambda *_: True)
            except GatewayError:
                if terminal is None:
                    raise
                break
            terminal = self._finish_attempt(await self._run_attempt())
            if isinstance(terminal, Error):
                attempts.schedule_retry(terminal.error)
            else:
                self._gateway.services.target_health.in_cooldown.discard(self._target)
        assert terminal is not None
        return terminal

    async def _prepare_attempt(self, target: Target) -> None:
        prepared = _prepare_options(self._request, target)
        if account := self._context.account:
            await account.reserve(self._request, target, prepared)
        self._target, self._prepared = target, prepared

    async def _run_attempt(self) -> ErrorInfo | None:
        """After a failure no batch is started, but those in progress are completed."""
        self._batches, self._attempt_started_at = [], self._clock()
        self._attempt_count += 1
        if account := self._context.account:
            account.track_attempt(self._target, self._compute_attempt_usage)
        batch_size = select_format(self._target, self._request.embedding).max_batch_size
        pending_indexes = [index for index, vector in enumerate(self._vectors) if not vector]
        groups = [
            pending_indexes[start : start + batch_size]
            for start in range(0, len(pending_indexes), batch_size)
        ]
        remaining_groups, errors = iter(groups), list[ErrorInfo]()
        async with asyncio.TaskGroup() as workers:
            for _ in groups[:_MAX_CONCURRENT_BATCHES]:
                workers.create_task(self._send_batches(remaining_groups, self._batches, errors))
        # A retry cannot succeed if any batch was rejected permanently.
        return min(errors, key=lambda error: error.retryable, default=None)

    async def _send_batches(
        self, groups: Iterator[list[int]], batches: list[EmbeddingBatch], errors: list[ErrorInfo]
    ) -> None:
        target, options = self._target, self._request.embedding
        transport: Transport = self._gateway.services.transport
        if target.provider.base_url == DEMO_PROVIDER.base_url:
            transport = DemoEmbeddingTransport()
        while not errors and (indexes := next(groups, None)):
            inputs = cast(EmbeddingInputs, [self._inputs[index] for index in indexes])
            batches.append(batch := EmbeddingBatch(select_format(target, options), inputs, options))
            try:
                vectors = await batch.fetch_vectors(
                    transport, target, self._context.snapshot.settings
                )
                self._dimension_count = self._dimension_count or batch.dimension_count
                if batch.dimension_count != self._dimension_count:
                    raise build_malformed_error("has vectors of different lengths", retryable=False)
            except GatewayError as error:
                errors.append(attribute_error_to_provider(error.info, target, batch.response))
                return
            finally:
                if batch.response:
                    health = self._gateway.services.target_health
                    health.record_rate_limits(target, batch.response.headers)
            for index, vector in zip(indexes, vectors, strict=True):
                self._vectors[index] = vector

    def _compute_attempt_usage(self) -> Usage:
        compute_cost = partial(self._context.snapshot.prices.compute_cost, self._target)
        all_counts = (batch.get_token_counts() for batch in self._batches or ())
        return sum((counts.to_usage(compute_cost(counts)) for counts in all_counts), Usage())

    def _finish_attempt(self, error: ErrorInfo | None) -> TerminalEvent:
        """Charges the attempt in progress, if any. Observers receive the outcome as an event."""
        (provider, model), now = self._target, self._clock()
        message = AssistantMessage(
            content=[],
            provider=provider.name,
            api=provider.api,
            model=model,
            stop_reason=get_error_reason(error) if error else "stop",
            usage=self._compute_attempt_usage(),
            timing=Timing(
                total_ms=round((now - self._started_at) * 1000), attempts=self._attempt_count
            ),
        )
        terminal: TerminalEvent = Done(reason="stop", message=message)
        if error:
            terminal = Error(reason=get_error_reason(error), error=error, message=message)
        if self._batches is not None:
            if self._batches and self._context.account:
                self._context.account.record_response(self._batches[-1].response)
            self._batches = None
            self._total_usage += message.usage
            for observer in self._context.observers:
                observer.on_attempt_end(self._target, terminal, now - self._attempt_started_at)
        return terminal
