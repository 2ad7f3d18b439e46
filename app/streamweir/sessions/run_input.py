"""Applies a prompt or tool results to a session. Every error is raised before any change."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Final, Generic, NamedTuple, TypeVar

from streamweir.common.errors import GatewayError
from streamweir.sessions.session import Receipt, Session
from streamweir.stream import ToolCall, ToolResultMessage
from streamweir.stream.sessions import PromptRequest, ToolResult, ToolResultsRequest

BodyT = TypeVar("BodyT", PromptRequest, ToolResultsRequest)

_MAX_RECEIPTS: Final = 32


class DuplicateRequest(NamedTuple):
    """The same request was already applied, and started the run `run_id`."""

    run_id: str


def build_session_busy_error() -> GatewayError:
    message = "The session has a run in progress. Wait for it, abort it, or prompt with a `mode`."
    return GatewayError("conflict", f"{message} The modes are `steer` and `followUp`.")


@dataclass(frozen=True)
class _RunInput(Generic[BodyT]):
    body: BodyT
    idempotency_key: str | None = None

    def find_duplicate(self, session: Session) -> DuplicateRequest | None:
        if self.body.guard and session.options.guard is None:
            message = "The session has no `guard` to give files to. PATCH it with one."
            raise GatewayError("invalid_request", message)
        key = self.idempotency_key
        receipt = session.state.request_receipts.get(_hash_bytes(key.encode())) if key else None
        if receipt is None:
            return None
        if receipt.digest != _hash_bytes(self.body.to_json()):
            message = "This Idempotency-Key was used with another prompt or other results."
            raise GatewayError("conflict", f"{message} Use a new one.")
        return DuplicateRequest(receipt.run_id)

    def _record_receipt(self, session: Session, run_id: str) -> None:
        if self.idempotency_key:
            receipt = Receipt(digest=_hash_bytes(self.body.to_json()), run_id=run_id)
            new_receipts = {_hash_bytes(self.idempotency_key.encode()): receipt}
            session.state.request_receipts = _merge_receipts(
                session.state.request_receipts, new_receipts
            )


@dataclass(frozen=True)
class PromptInput(_RunInput[PromptRequest]):
    # Called with the session's model name. Raises if the key's limits would reject the first
    # request.
    check_limits: Callable[[str], None] = lambda _: None

    def should_queue(self, session: Session, is_running: bool) -> bool:
        # A `followUp` also waits for pending tool calls, since the model has not finished.
        is_busy = is_running or (self.body.mode == "followUp" and session.open_calls)
        return bool(self.body.mode and is_busy and session.state.last_run)

    def apply(self, session: Session, run_id: str) -> None:
        self.check_limits(session.options.model)
        session.add_prompt(self.body)
        self._record_receipt(session, run_id)


@dataclass(frozen=True)
class ToolResultsInput(_RunInput[ToolResultsRequest]):
    # By call id, the result that the `after_tool` hook returned.
    reviewed_results: dict[str, ToolResultMessage] = field(default_factory=dict)

    def find_duplicate(self, session: Session) -> DuplicateRequest | None:
        # Some models reuse call ids. Then only the idempotency key identifies a duplicate.
        if (duplicate := super().find_duplicate(session)) or self.list_new_results(session):
            return duplicate
        return DuplicateRequest(
            session.state.result_receipts[self.body.results[-1].tool_call_id].run_id
        )

    def apply(self, session: Session, run_id: str) -> None:
        for call, message in self.list_new_results(session):
            session.add_message(self.reviewed_results.get(call.id, message))
        session.attach_files(self.body.guard)
        receipts = {
            result.tool_call_id: Receipt(digest=_hash_result(result), run_id=run_id)
            for result in self.body.results
        }
        session.state.result_receipts = _merge_receipts(session.state.result_receipts, receipts)
        self._record_receipt(session, run_id)

    def list_new_results(self, session: Session) -> list[tuple[ToolCall, ToolResultMessage]]:
        new_results: dict[str, tuple[ToolCall, ToolResultMessage]] = {}
        for result in self.body.results:
            if result.tool_call_id in new_results:
                message = f"`results` has two results for the call {result.tool_call_id[:128]!r}."
                raise GatewayError("invalid_request", message)
            if call := session.open_calls.get(result.tool_call_id):
                new_results[call.id] = call, ToolResultMessage(tool_name=call.name, **dict(result))
            else:
                _check_duplicate_result(session, result)
        return list(new_results.values())


def _check_duplicate_result(session: Session, result: ToolResult) -> None:
    call_id = result.tool_call_id
    receipt = session.state.result_receipts.get(call_id)
    if receipt and receipt.digest == _hash_result(result):
        return
    resolved_ids = (entry.tool_call_id for entry in session.messages if entry.role == "toolResult")
    if receipt or call_id in resolved_ids:
        raise GatewayError("conflict", f"The call {call_id[:128]!r} already has a result.")
    pending_ids = ", ".join(islice(session.open_calls, 10)) or "none"
    message = f"No call {call_id[:128]!r} awaits a result. Pending calls: {pending_ids}."
    raise GatewayError("invalid_request", message)


def _merge_receipts(
    old_receipts: Mapping[str, Receipt], new_receipts: Mapping[str, Receipt]
) -> dict[str, Receipt]:
    return dict([*list(old_receipts.items())[-_MAX_RECEIPTS:], *new_receipts.items()])


def _hash_result(result: ToolResult) -> str:
    return _hash_bytes(result.model_copy(update={"is_error": result.is_error or None}).to_json())


def _hash_bytes(value: bytes) -> str:
    return hashlib.blake2b(value, digest_size=12).hexdigest()
