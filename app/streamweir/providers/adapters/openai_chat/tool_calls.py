"""Assigns `tool_calls` deltas to calls. Hosts omit or reuse `index`, and the id and the name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamweir.providers.decoding.arguments import (
    is_snapshot_of,
    parse_arguments_object,
    split_objects,
)
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import format_arguments
from streamweir.providers.decoding.decoder import EventStruct
from streamweir.stream.block_kinds import TOOL_CALL


class FunctionDelta(EventStruct):
    name: str | None = None
    arguments: Any = None


class _GoogleExtension(EventStruct):
    thought_signature: str | None = None


class _ExtraContent(EventStruct):
    google: _GoogleExtension | None = None


class CallDelta(EventStruct):
    index: int | None = None
    id: str | None = None
    function: FunctionDelta | None = None
    extra_content: _ExtraContent | None = None


@dataclass(slots=True)
class _Call:
    key: int
    id: str | None = None
    name: str | None = None
    # The number of deltas that had the call's name or argument text.
    delta_count: int = 0
    # Whether the previous delta repeated the name without arguments, as a new call's first would.
    has_repeated_name: bool = False


class ToolCallTracker:
    def __init__(self, blocks: BlockBuilder) -> None:
        self._blocks = blocks
        self._calls_by_index: dict[int | None, _Call] = {}
        self._calls_by_id: dict[str, _Call] = {}
        self._call_count = 0

    def add_delta(self, delta: CallDelta, before_start: Callable[[], None]) -> None:
        """`before_start` is called if `delta` starts a call."""
        function = delta.function or FunctionDelta()
        name, arguments = function.name, function.arguments
        text = arguments if type(arguments) is str else format_arguments(arguments)
        call = self._calls_by_index.get(delta.index)
        has_id = delta.id or (call and call.id)
        if not has_id and "}{" in text and (objects := split_objects(text)):
            function.arguments = objects[0]
            self.add_delta(delta, before_start)
            for object_text in objects[1:]:
                next_delta = CallDelta(delta.index, function=FunctionDelta(arguments=object_text))
                self.add_delta(next_delta, before_start)
            return
        if call is None or delta.id or name or ("{" in text and (not call.id or "}" in text)):
            if not (delta.id or name or arguments):
                return
            call = self._resolve_call(call, delta, name, text, before_start)
        if text or name:
            call.has_repeated_name = not text and call.delta_count > 0
            call.delta_count += 1
        if arguments is not None:
            self._blocks.append_arguments(call.key, arguments)
        google = delta.extra_content and delta.extra_content.google
        if google and not self._blocks.is_signed(call.key):
            self._blocks.append_signature(call.key, TOOL_CALL, google.thought_signature or "")

    def reconcile_calls(self, deltas: list[CallDelta], before_start: Callable[[], None]) -> None:
        """Applies the complete calls of a `message`, some of which may have been streamed."""
        streamed_count = self._call_count
        for index, delta in enumerate(deltas):
            if index >= streamed_count:
                # Each entry is a complete call, regardless of its `index`.
                delta.index = index
                self.add_delta(delta, before_start)
            elif delta.function:
                call = self._calls_by_id.get(delta.id or "")
                arguments = format_arguments(delta.function.arguments)
                if call or len(deltas) >= streamed_count:
                    self._blocks.reconcile_final_text(
                        call.key if call else index + 1, TOOL_CALL, arguments
                    )

    def _resolve_call(
        self,
        call: _Call | None,
        delta: CallDelta,
        name: str | None,
        text: str,
        before_start: Callable[[], None],
    ) -> _Call:
        call_with_id = self._calls_by_id.get(delta.id or "")
        # A name on a new index starts a call even if its id is in use: some hosts give all calls
        # the same id.
        if call_with_id and (
            call.id != call_with_id.id
            if call
            else delta.index is None or not name or self._is_resend(call_with_id, name, text)
        ):
            call = call_with_id
        elif call is None or self._starts_new_call(call, delta, name, text):
            self._blocks.release_arguments(self._call_count)
            before_start()
            self._call_count += 1
            call = _Call(self._call_count, name=name or (call.name if call else None))
        if delta.id and not call.id:
            call.id, self._calls_by_id[delta.id] = delta.id, call
        call.name = call.name or name
        self._calls_by_index[delta.index] = self._calls_by_index[None] = call
        self._blocks.set_call_identity(call.key, delta.id, call.name)
        return call

    def _starts_new_call(self, call: _Call, delta: CallDelta, name: str | None, text: str) -> bool:
        if delta.id and delta.id != call.id:
            # Some hosts give each fragment a new id, but no call starts in the middle of its text.
            is_continuation = name == call.name and text.lstrip()[:1] not in ("", "{")
            if is_continuation and self._blocks.get_complete_arguments(call.key) is None:
                return parse_arguments_object(text) is not None
            return call.id is not None and bool(name)
        if call.name is None:
            return False
        is_renamed = bool(name) and name != call.name
        if is_renamed and not call.id:
            return True
        if not is_renamed and not text.lstrip().startswith(("{", '"{')):
            return False
        current = None if is_renamed else parse_arguments_object(text)
        if call.id and not is_renamed and not current:
            return False
        previous_text = self._blocks.get_complete_arguments(call.key)
        if previous_text is None or is_renamed:
            return previous_text is not None
        previous = parse_arguments_object(previous_text)
        if call.id:
            # With the same id, only a different complete arguments object starts another call.
            return bool(previous and current and not is_snapshot_of(previous, current))
        if call.has_repeated_name and not name:
            return True
        if not previous:
            # `{}` is a placeholder, unless a complete call follows.
            return bool(name) and current is not None
        # A host that sends a call in several deltas would send an identical call that way too.
        return current != previous or call.delta_count == 1

    def _is_resend(self, call: _Call, name: str | None, text: str) -> bool:
        """Whether a call that took several deltas is repeated whole."""
        if name != call.name or call.delta_count == 1:
            return False
        previous_text = self._blocks.get_complete_arguments(call.key)
        return previous_text is not None and parse_arguments_object(
            previous_text
        ) == parse_arguments_object(text)
