"""Gives a conversation's tool calls valid ids, and matches each result to its call."""

from collections import deque

from streamweir.providers.encoding.normalized_messages import ToolCallPart
from streamweir.providers.encoding.tool_identifiers import CallIdRule


class CallTracker:
    __slots__ = ("_pending_calls", "_queued_calls", "_rule", "_used_ids")

    def __init__(self, rule: CallIdRule) -> None:
        self._rule = rule
        self._used_ids: set[str] = set()
        # Calls without a result, by the client's id. Later calls with the same id are queued.
        self._pending_calls: dict[str, ToolCallPart] = {}
        self._queued_calls: dict[str, deque[ToolCallPart]] = {}

    @property
    def has_pending_calls(self) -> bool:
        return bool(self._pending_calls or self._queued_calls)

    def add_call(self, call: ToolCallPart, is_from_target: bool) -> None:
        """Replaces `call.id`, which is the client's, if the target would reject it."""
        client_id = call.id
        if client_id in self._used_ids or not (
            client_id.isidentifier()
            and client_id.isascii()
            and len(client_id) <= self._rule.max_identifier_length
        ):
            self._normalize_call_id(call, is_from_target)
        self._used_ids.add(call.id)
        if self._pending_calls.setdefault(client_id, call) is not call:
            self._queued_calls.setdefault(client_id, deque()).append(call)

    def pop_call(self, client_id: str) -> ToolCallPart | None:
        """Returns the oldest call with that id that has no result."""
        call = self._pending_calls.pop(client_id, None)
        if call is None and (queue := self._queued_calls.get(client_id)):
            return queue.popleft()
        return call

    def close_pending_calls(self) -> bool:
        """No later result matches the current calls. Returns whether one of them had none."""
        if not (self._pending_calls or self._queued_calls):
            return False
        has_unanswered_call = bool(self._pending_calls) or any(self._queued_calls.values())
        self._pending_calls, self._queued_calls = {}, {}
        return has_unanswered_call

    def _normalize_call_id(self, call: ToolCallPart, is_from_target: bool) -> None:
        client_id, rule = call.id, self._rule
        keeps_id = is_from_target and rule.keeps_provider_ids and client_id
        if not keeps_id:
            call.id, _, item_id = client_id.partition("|")
            call.item_id = item_id if is_from_target else ""
        if call.id in self._used_ids or not (keeps_id or rule.pattern.fullmatch(call.id)):
            call.id = rule.derive_id(client_id, self._used_ids)
