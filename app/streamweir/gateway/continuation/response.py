"""One response that spans several attempts, because a provider paused it or failed in it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.common.offload import run_in_worker_thread
from streamweir.gateway.attempt import Attempt
from streamweir.gateway.continuation.requests import (
    ContinuationRequest,
    append_messages,
    build_continuation_request,
    join_text_blocks,
    requires_json,
)
from streamweir.gateway.continuation.splicer import Splicer, has_truncated_call, list_finished_calls
from streamweir.gateway.terminal_event import get_error_reason
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.decoding.decoder import TurnPause
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.encoding.passthrough_request import remove_request_source
from streamweir.providers.json_schema.validator import list_validation_errors
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.settings.catalog import ModelRules
from streamweir.stream import (
    AssistantMessage,
    AssistantTurn,
    Done,
    Error,
    ErrorInfo,
    Join,
    StreamRequest,
    Text,
    Usage,
)
from streamweir.stream.events import TerminalEvent
from streamweir.stream.messages import AssistantBlock
from streamweir.stream.wire import JsonObject


class ContinuedResponse:
    """Provides the request for each further attempt, and merges the attempts' messages."""

    def __init__(
        self, attempt: Attempt, terminal: TerminalEvent, splicer: Splicer, earlier_usage: Usage
    ) -> None:
        self.splicer = splicer
        self.pause_count = 0
        # Cleared if a target rejects a prefill that the catalog allows.
        self.allows_prefill = True
        self._request = remove_request_source(attempt.request)
        self._usage = earlier_usage + terminal.message.usage
        self._first_content_ms = terminal.message.timing.first_content_ms
        self._warnings = dict.fromkeys(terminal.message.warnings or ())
        self._joins: list[Join] = []
        # The content index from which each target generated the blocks.
        self._block_targets = [(0, attempt.target)]
        # The terminal event of the last attempt that added content.
        self._last_terminal = terminal
        self._position = splicer.get_position()
        self._next = ContinuationRequest(attempt.request)
        # The request that began a paused turn, the turn's first position, and its pause.
        self._turn_request, self._turn_start = self._request, (0, 0)
        self._pause: TurnPause | None = None

    @property
    def is_prefill(self) -> bool:
        return self._next.is_prefill

    def get_block_target(self, content_index: int) -> Target:
        return next(
            target for start, target in reversed(self._block_targets) if start <= content_index
        )

    def set_pause(self, pause: TurnPause | None) -> None:
        """With None, the next attempt continues the response as after a failure."""
        self._pause = pause
        self.pause_count += pause is not None

    def can_express_join(self) -> bool:
        """Most compatible protocols cannot withdraw a call that has started."""
        request = self._request
        can_withdraw = not isinstance(request, CompatRequest) or request.extras.can_withdraw_calls
        return can_withdraw or not has_truncated_call(self.splicer.list_content())

    def has_output_budget(self, target: Target) -> bool:
        remaining_tokens = self._get_remaining_tokens()
        minimum = ADAPTERS[target.provider.api].min_output_tokens
        return remaining_tokens is None or remaining_tokens >= minimum

    def build_request(self, rules: ModelRules) -> StreamRequest:
        """Raises `GatewayError` if a paused turn or a failed attempt has used up `maxTokens`."""
        content, remaining_tokens = self.splicer.list_content(), self._get_remaining_tokens()
        if self._pause:
            self._next = ContinuationRequest(self._build_paused_request(self._pause, content))
        elif remaining_tokens is not None and remaining_tokens <= 0:
            raise GatewayError("invalid_request", "Earlier attempts have used all of `maxTokens`.")
        else:
            self._next = build_continuation_request(
                self._request, content, rules, remaining_tokens, allows_prefill=self.allows_prefill
            )
        return self._next.request

    def adjust_prepared(self, prepared: PreparedRequest) -> PreparedRequest:
        """Removes the stop sequences, which the splicer matches across attempts."""
        fields = self._pause.body_fields if self._pause else {}
        return replace(prepared, body={**prepared.body, **fields}, stop_sequences=())

    def start_attempt(self, attempt: Attempt) -> None:
        splicer = self.splicer
        splicer.start_attempt(attempt.blocks, self._next.remover, follows_failure=not self._pause)
        self._position = splicer.get_position()
        self._block_targets.append((splicer.count_blocks(), attempt.target))
        if not self._pause:
            self._turn_request, self._turn_start = attempt.request, self._position

    def record_attempt(self, attempt: Attempt, terminal: TerminalEvent) -> None:
        self._usage += terminal.message.usage
        if isinstance(terminal, Error) and not attempt.blocks.has_started:
            return
        self._add_warnings(*terminal.message.warnings or ())
        if not self._pause:
            self._record_join(attempt.target)
        self._last_terminal = terminal

    def end(self, terminal: TerminalEvent) -> TerminalEvent:
        """Returns the whole response's terminal event. `terminal` is the last attempt's."""
        last = self._last_terminal
        self._add_warnings(*terminal.message.warnings or ())
        if isinstance(terminal, Error) and isinstance(last, Error) and terminal.error.provider:
            if terminal.error is not last.error:
                self._add_warnings(
                    f"{terminal.message.provider}/{terminal.message.model} could not continue "
                    f"the response: {terminal.error.message}"
                )
            return self._build_terminal(terminal, last)
        return self._build_terminal(terminal, terminal)

    async def validate_output(self, terminal: TerminalEvent) -> TerminalEvent:
        """No provider has enforced the JSON format on a joined text."""
        if not (self._joins and terminal.reason == "stop" and requires_json(self._request)):
            return terminal
        message, schema = terminal.message, self._request.output_schema or {}
        text = join_text_blocks(message.content)
        if not (errors := await run_in_worker_thread(_list_json_errors, text, schema)):
            return terminal
        description = f"The continued response does not match `outputSchema`: {errors[0]}"
        error = GatewayError("upstream_malformed", description, provider=message.provider).info
        return _build_error_event(error, message)

    def _add_warnings(self, *warnings: str) -> None:
        self._warnings |= dict.fromkeys(warnings)

    def _get_remaining_tokens(self) -> int | None:
        max_tokens = self._request.max_tokens
        return None if max_tokens is None else max_tokens - self._usage.output

    def _build_paused_request(
        self, pause: TurnPause, content: Sequence[AssistantBlock]
    ) -> StreamRequest:
        if not pause.replays_content:
            return self._turn_request
        message = self._last_terminal.message
        index, offset = self._turn_start
        blocks = list(content[index:])
        if offset and blocks[0].type == "text":
            # `_turn_request` already has the text before the join.
            blocks[0] = Text(text=blocks[0].text[offset:])
        turn = AssistantTurn(
            content=blocks,
            citations=None if index or offset else self.splicer.list_citations(),
            provider=message.provider,
            api=message.api,
            model=message.model,
            stop_reason=message.stop_reason,
            raw_stop_reason=message.raw_stop_reason,
        )
        return append_messages(self._turn_request, turn)

    def _record_join(self, target: Target) -> None:
        (index, offset), last = self._position, self._last_terminal
        self._joins.append(
            Join(
                content_index=index,
                offset=offset,
                provider=target.provider.name,
                model=target.model,
            )
        )
        cause = last.error.code if isinstance(last, Error) else last.message.raw_stop_reason
        self._add_warnings(
            f"{target} continued the response at character {offset} of block {index}, after "
            f"`{cause}` from {last.message.provider}/{last.message.model}."
        )

    def _build_terminal(self, latest: TerminalEvent, outcome: TerminalEvent) -> TerminalEvent:
        """Takes the timing from `latest`, and the reason or the error from `outcome`."""
        content, citations = self.splicer.finish()
        timing = latest.message.timing
        if self._first_content_ms is not None:
            timing = timing.model_copy(update={"first_content_ms": self._first_content_ms})
        fields: dict[str, Any] = {
            "content": content,
            "citations": citations or None,
            "joins": self._joins or None,
            "usage": self._usage,
            "warnings": list(self._warnings) or None,
            "timing": timing,
        }
        message = self._last_terminal.message.model_copy(update=fields)
        if isinstance(outcome, Error):
            return _build_error_event(outcome.error, message)
        reason = outcome.reason
        if reason != "length":
            reason = "toolUse" if list_finished_calls(content) else "stop"
        update = {"stop_reason": reason, "error_message": None}
        return Done(reason=reason, message=message.model_copy(update=update))


def _list_json_errors(text: str, schema: JsonObject) -> list[str]:
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        return [str(error)]
    return list_validation_errors(value, schema)


def _build_error_event(error: ErrorInfo, message: AssistantMessage) -> Error:
    reason = get_error_reason(error)
    update = {"stop_reason": reason, "error_message": error.message}
    return Error(reason=reason, error=error, message=message.model_copy(update=update))
