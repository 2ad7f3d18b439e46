"""The entry point for model requests: admission, then the start of a generation."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from streamweir.common.errors import GatewayError
from streamweir.common.message_structs import restore_message_models
from streamweir.common.offload import offload_if_large
from streamweir.gateway.active_streams import ActiveStreamKind, ActiveStreams
from streamweir.gateway.attempt import GatewayServices
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.gateway.event_dispatcher import EventSink
from streamweir.gateway.event_queue import EventQueue
from streamweir.gateway.flush_timer import FlushTimer
from streamweir.gateway.generation import Generation
from streamweir.gateway.hooks import Hook, HookContext
from streamweir.gateway.keys import REVOKED_KEY_ERROR
from streamweir.gateway.provider_activity import ProviderActivity
from streamweir.gateway.request_context import Caller, RequestContext
from streamweir.gateway.retries import AttemptIterator, TargetHealth
from streamweir.gateway.routing import ModelRouter
from streamweir.gateway.signature_origins import SignatureOrigins
from streamweir.gateway.state_grant import check_account_files
from streamweir.providers.encoding.passthrough_request import get_request_source
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.token_estimator import preload_prompt_size
from streamweir.providers.transport import Transport
from streamweir.stream import ErrorInfo, StreamRequest
from streamweir.stream.events import TerminalEvent

# Has the signature of `Translator.prepare_first_supported`.
PrepareFunction = Callable[
    [StreamRequest, list[Target], list[str]], tuple[list[Target], PreparedRequest]
]
# The request is None if it could not be parsed.
RefusalListener = Callable[[Caller, ErrorInfo, StreamRequest | None], None]


class AdmissionCheck(Protocol):
    """Both methods raise `GatewayError` to reject the request."""

    def check_request(
        self,
        snapshot: ConfigSnapshot,
        caller: Caller,
        request: StreamRequest,
        targets: list[Target],
    ) -> StreamRequest | None:
        """Runs before the request is translated. It may return a restricted copy of `request`."""

    async def admit(self, context: RequestContext) -> None:
        """Runs after translation. It may set `context.account` and add to `context.observers`."""


class Gateway:
    def __init__(
        self,
        snapshot: ConfigSnapshot,
        transport: Transport,
        admission_checks: Sequence[AdmissionCheck] = (),
        on_refusal: RefusalListener = lambda *_: None,
    ) -> None:
        self.on_refusal = on_refusal
        self.snapshot = snapshot
        self.active_streams = ActiveStreams(snapshot.settings.limits.open_streams)
        self._admission_checks = admission_checks
        self.provider_activity = ProviderActivity()
        self.signature_origins = SignatureOrigins()
        self.services = GatewayServices(transport, TargetHealth(), FlushTimer())

    async def admit(
        self,
        caller: Caller,
        request: StreamRequest,
        *,
        target: Target | None = None,
        alternates: Sequence[Target] = (),
        prepare: PrepareFunction | None = None,
    ) -> RequestContext:
        """Raises each error that is sent as an HTTP status. Start the context, or `end` it.

        With `target`, the context is a single attempt at that target, for a session's run that
        already counts as an active stream. `alternates` serve only to hedge or continue it.
        `prepare` replaces the translator, for a request that is not a generation.
        """
        try:
            return await self._admit(caller, request, target, alternates, prepare)
        except GatewayError as error:
            self.on_refusal(caller, error.info, request)
            raise

    async def _admit(
        self,
        caller: Caller,
        request: StreamRequest,
        target: Target | None,
        alternates: Sequence[Target],
        prepare: PrepareFunction | None,
    ) -> RequestContext:
        snapshot = self.snapshot
        if target is None:
            self.active_streams.check_capacity()
        # The hook runs first, so that the key's limits also apply to the request that it returns.
        if hook := snapshot.before_request_hook:
            models = request.model, request.fallbacks
            request, target = await _apply_hook(hook, snapshot.router, caller, request, target)
            alternates = alternates if models == (request.model, request.fallbacks) else ()
        targets = [target] if target else snapshot.router.route_request(request)
        for check in self._admission_checks:
            request = check.check_request(snapshot, caller, request, targets) or request
        without_summary = []
        if rejecting := self.services.target_health.rejecting_summary:
            without_summary = [target.provider.name for target in targets if target in rejecting]
        targets, prepared = await offload_if_large(
            prepare or snapshot.translator.prepare_first_supported,
            request,
            targets,
            without_summary,
        )
        check_account_files(snapshot, caller.name, prepared)
        targets += alternates
        if prepared.may_have_media or prepared.is_large:
            await preload_prompt_size(request)
        context = RequestContext(snapshot, caller, request, targets, prepared, target is not None)
        context.observers.append(self.provider_activity)
        try:
            for check in self._admission_checks:
                await check.admit(context)
            # The key may have been revoked during the awaits above, before there was a stream.
            if (revoked := self.active_streams.revoked_owners) and caller.owner in revoked:
                raise GatewayError.from_info(REVOKED_KEY_ERROR)
            if target is None:
                # Other requests may have used the capacity during the awaits above.
                self.active_streams.check_capacity()
        except BaseException:
            context.end(None)
            raise
        return context

    async def prepare_token_count(
        self, caller: Caller, request: StreamRequest
    ) -> tuple[StreamRequest, Target, PreparedRequest | None]:
        """Returns the hook's request, its first target, and the body if that target can count it.

        A count is free, so it is not admitted, but it sends a prompt only where a request may.
        """
        snapshot = self.snapshot
        if hook := snapshot.before_request_hook:
            request, _ = await _apply_hook(hook, snapshot.router, caller, request, None)
        target = snapshot.router.route_request(request)[0]
        # The clouds count tokens at other endpoints, in other formats.
        if not target.provider.is_passthrough or target.provider.signer:
            return request, target, None
        try:
            for check in self._admission_checks:
                check.check_request(snapshot, caller, request, [target])
        except GatewayError:
            return request, target, None
        prepared = await offload_if_large(snapshot.translator.prepare_forwarded, request, target)
        return request, target, prepared

    def create_attempt_iterator(
        self,
        targets: Sequence[Target],
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> AttemptIterator:
        """For a caller that admits each attempt itself, with `admit(target=...)`."""
        retry_settings = self.snapshot.settings.retry
        return AttemptIterator(targets, retry_settings, self.services.target_health, sleep)

    def start_generation(self, context: RequestContext, sink: EventSink) -> Generation:
        generation = Generation(context, sink, self.services, self.active_streams.remove)
        kind: ActiveStreamKind | None = None if context.is_single_attempt else "response"
        if user := context.request.user:
            # For the live stream: a query's or a session's `user` is not in the request's body.
            context.caller.body_user = user
        self.active_streams.add(
            context.id, context.caller, generation.abort, kind, context.request.model
        )
        return generation

    def stream(self, context: RequestContext) -> EventQueue:
        """Start the generation for one reader, which must close the queue."""
        queue = EventQueue(self.services.timer.loop)
        queue.generation = self.start_generation(context, queue)
        return queue

    async def complete(self, context: RequestContext) -> TerminalEvent:
        queue = self.stream(context)
        try:
            while True:
                last_event = (await queue.read_batch())[-1]
                if last_event.type == "done" or last_event.type == "error":
                    return last_event
        finally:
            queue.close()


async def _apply_hook(
    hook: Hook, router: ModelRouter, caller: Caller, request: StreamRequest, target: Target | None
) -> tuple[StreamRequest, Target | None]:
    """Return the hook's request, and the single attempt's target if the hook changed the model."""
    request = await offload_if_large(restore_message_models, request)
    replacement = await hook.invoke(StreamRequest, request, HookContext(caller.name)) or request
    # Copied, because a compatible route's request has options that a new `StreamRequest` lacks.
    updated = request.model_copy(update=dict(replacement))
    if source := get_request_source(updated):
        updated = await offload_if_large(source.apply_hook_result, updated)
    if target and (updated.model, updated.fallbacks) != (request.model, request.fallbacks):
        targets = router.resolve_targets(updated.model, updated.fallbacks or ())
        target = target if target in targets else targets[0]
    return updated, target
