"""Frees the conversation of a long stream, so that thousands of agent requests can be open.

Once a block has started, billing needs only the prompt's size. A response that may be continued
keeps its conversation.
"""

import asyncio
from collections.abc import Callable
from typing import Final, cast

from streamweir.common.json_size import NO_LIMITS, JsonSize
from streamweir.common.request_memory import MemoryReservation, retain_request_memory
from streamweir.gateway.attempt import Attempt
from streamweir.gateway.attempt_loop import AttemptLoop
from streamweir.gateway.request_context import RequestContext
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.encoding.passthrough_request import get_request_source
from streamweir.providers.token_estimator import get_prompt_size
from streamweir.stream.wire import JsonObject

# A stream that ends within this interval is never measured.
_CHECK_INTERVAL_SECONDS: Final = 1
# The reservation sizes for which the prompt is freed. A smaller request frees too little memory,
# and measuring a larger one would block the event loop.
_RESERVATION_SIZES: Final = range(64 * 1024, 4 * 2**20)
_CONVERSATION_FIELDS: Final = ("messages", "input", "contents")


def manage_request_memory(
    context: RequestContext, task: asyncio.Task[None], get_loop: Callable[[], AttemptLoop]
) -> None:
    """Keeps the request's memory reserved while `task` runs, less what can be freed early."""
    reservation = retain_request_memory(task)
    # A single attempt's messages belong to its session.
    if reservation and reservation.size in _RESERVATION_SIZES and not context.is_single_attempt:
        task.add_done_callback(_PromptRelease(context, reservation, get_loop).cancel)


class _PromptRelease:
    def __init__(
        self,
        context: RequestContext,
        reservation: MemoryReservation,
        get_loop: Callable[[], AttemptLoop],
    ) -> None:
        self._context, self._reservation, self._get_loop = context, reservation, get_loop
        self._schedule_check()

    def cancel(self, _: object) -> None:
        self._timer.cancel()

    def _schedule_check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(
            _CHECK_INTERVAL_SECONDS, self._release_if_started
        )

    def _release_if_started(self) -> None:
        loop = self._get_loop()
        if not loop.has_content:
            self._schedule_check()
        elif not loop.may_need_conversation:
            loop.is_conversation_released = True
            self._release_conversation(loop.attempt)

    def _release_conversation(self, attempt: Attempt) -> None:
        request, freed = self._context.request, JsonSize(NO_LIMITS)
        # Caches the size, while there are still messages to measure.
        get_prompt_size(request)
        for name in _CONVERSATION_FIELDS:
            freed.add_parsed(cast(JsonObject, attempt.prepared.body).pop(name, None))
            cast(JsonObject, self._context.prepared.body).pop(name, None)
        if source := get_request_source(request):
            source.release_conversation()
        # In place, since the route and the accounting refer to the same frozen model.
        vars(request).update(messages=None, prompt=None)
        if isinstance(request, CompatRequest):
            request.extras.cache.markers.clear()
        self._reservation.shrink(freed.estimate_memory())
