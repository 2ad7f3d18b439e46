"""Merges the block events of several attempts into one stream that follows the event grammar."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from streamweir.gateway.continuation.overlap import OverlapRemover
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.citations import CitationList
from streamweir.providers.decoding.coercion import generate_call_id
from streamweir.providers.decoding.stop_sequences import StopSequenceScanner
from streamweir.stream import AssistantMessage, Citation, Coalescer, Event, Text, ToolCall, events
from streamweir.stream.block_kinds import build_end_event
from streamweir.stream.messages import AssistantBlock


@dataclass(slots=True)
class _TextBlock:
    # None until the start event is emitted.
    index: int | None
    stop_scanner: StopSequenceScanner | None
    parts: list[str] = field(default_factory=list)
    signature: str | None = None
    remover: OverlapRemover | None = None
    # The number of code points in the block before the current attempt's text.
    attempt_offset: int = 0

    def get_text(self) -> str:
        """Includes the text that is buffered as the possible start of a stop sequence."""
        return "".join(self.parts) + (self.stop_scanner.buffered_text if self.stop_scanner else "")


class Splicer:
    """The event sink of each later attempt's `BlockBuilder`, whose indexes start at 0 again.

    If an attempt ends inside a text block, the block stays open and the next attempt extends it.
    """

    def __init__(
        self,
        coalescer: Coalescer,
        message: AssistantMessage,
        closing_events: Sequence[Event],
        stop_sequences: Sequence[str],
    ) -> None:
        """`closing_events` ended the blocks of the first attempt's `message`, and are unsent."""
        self._coalescer = coalescer
        self._stop_sequences = stop_sequences
        # None for an open block.
        self._content: list[AssistantBlock | None] = list(message.content)
        self._citations = CitationList(coalescer.push, self._content)
        self._call_ids = {block.id for block in message.content if block.type == "toolCall"}
        # The text block that the previous attempt left open.
        self._open_text: _TextBlock | None = None
        self._blocks: BlockBuilder | None = None
        self._has_stopped = False
        # The number of blocks before the current attempt.
        self._first_index = 0
        self._reset_attempt_state()
        self._emit_closing_events(message, closing_events)

    def _reset_attempt_state(self) -> None:
        # The keys of these dictionaries are the attempt's own content indexes.
        self._indexes: dict[int, int] = {}
        self._texts: dict[int, _TextBlock] = {}
        self._emitted_call_ids: dict[int, str] = {}
        # A call that may repeat a finished one is buffered until its arguments are complete.
        self._buffered_arguments: dict[int, list[str]] = {}
        self._finished_calls: list[ToolCall] = []
        self._remover: OverlapRemover | None = None
        self._drops_thinking = self._is_suspended = self._is_truncated = False

    def start_attempt(
        self, blocks: BlockBuilder, remover: OverlapRemover | None, *, follows_failure: bool
    ) -> None:
        """`remover` applies to the attempt's first text block."""
        blocks.redirect_events(self)
        self._blocks = blocks
        self._reset_attempt_state()
        self._remover = remover
        # Such thinking is about the instruction to continue, and would split the text.
        self._drops_thinking = remover is not None
        self._first_index = len(self._content)
        if follows_failure:
            self._finished_calls = list_finished_calls(self.list_content())
            return
        if self._open_text and self._open_text.signature:
            self._end_open_text()
        blocks.earlier_texts = [
            (index, block.text)
            for index, block in enumerate(self.list_content(), -self._first_index)
            if block.type == "text"
        ]

    def suspend(self, *, is_truncated: bool) -> None:
        """Call this before the attempt's blocks are ended, to keep its last text block open."""
        self._is_suspended, self._is_truncated = True, is_truncated

    def finish(self) -> tuple[list[AssistantBlock], list[Citation]]:
        self._end_open_text()
        self._blocks = None
        return self.list_content(), self.list_citations()

    def list_content(self) -> list[AssistantBlock]:
        """Returns the blocks between two attempts, including the open text block."""
        content = [block for block in self._content if block]
        return [*content, Text(text=self._open_text.get_text())] if self._open_text else content

    def list_citations(self) -> list[Citation]:
        return list(self._citations.emitted)

    def get_position(self) -> tuple[int, int]:
        """Returns the content index and the offset at which the next attempt continues."""
        if self._open_text:
            return len(self._content) - 1, sum(map(len, self._open_text.parts))
        return len(self._content), 0

    def count_blocks(self) -> int:
        return len(self._content)

    def push_delta(self, delta_class: type[events.DeltaEvent], index: int, text: str) -> None:
        if block := self._texts.get(index):
            self._append_text(block, block.remover.feed(text) if block.remover else text)
        elif index in self._indexes:
            self._coalescer.push_delta(delta_class, self._indexes[index], text)
        elif index in self._buffered_arguments:
            self._buffered_arguments[index].append(text)

    def push(self, event: Event) -> None:
        if isinstance(event, events.StartEvent):
            self._on_start(event)
        elif isinstance(event, events.TextEnd):
            self._on_text_end(event)
        elif isinstance(event, events.EndEvent):
            self._on_end(event.content_index, event.block)
        elif isinstance(event, events.CitationEvent):
            self._on_citation(event.citation)

    def _emit_closing_events(self, message: AssistantMessage, closing: Sequence[Event]) -> None:
        """Emits `closing`, except that a last text block stays open for the next attempt."""
        last_index, citations = len(self._content) - 1, dict.fromkeys(message.citations or ())
        last_text = next(
            (
                event.block
                for event in closing
                if event.type == "text_end" and event.content_index == last_index
            ),
            None,
        )
        unsent_text, unsent_citations = "", []
        for event in closing:
            if last_text and event.type == "citation":
                del citations[event.citation]
                unsent_citations.append(event.citation)
            elif last_text and event.type == "text_delta" and event.content_index == last_index:
                unsent_text += event.delta
            elif event.type != "text_end" or event.block is not last_text:
                self._coalescer.push(event)
        self._citations.emitted = citations
        if last_text:
            self._content[last_index] = None
            self._open_text = block = self._create_text(last_index)
            block.parts.append(last_text.text.removesuffix(unsent_text))
            block.signature = last_text.signature
            self._append_text(block, unsent_text)
        for citation in unsent_citations:
            self._citations.add(citation)

    def _on_start(self, start: events.StartEvent) -> None:
        index = start.content_index
        if self._has_stopped or (start.type == "thinking_start" and self._drops_thinking):
            return
        if start.type == "text_start":
            self._on_text_start(index)
        elif start.type == "toolcall_start" and any(
            call.name == start.name for call in self._finished_calls
        ):
            self._buffered_arguments[index] = []
        else:
            self._indexes[index] = self._start_block(start)

    def _on_text_start(self, index: int) -> None:
        block, self._open_text = self._open_text or self._create_text(None), None
        block.attempt_offset = len(block.get_text())
        block.remover, self._remover = self._remover, None
        self._texts[index] = block
        if block.index is None and not block.remover:
            block.index = self._start_block(events.TextStart(content_index=index))

    def _start_block(self, start: events.StartEvent) -> int:
        """Emits `start` with its index in the whole response, and returns that index."""
        self._end_open_text()
        if start.type != "text_start" and (first_text := next(iter(self._texts.values()), None)):
            self._flush_remover(first_text)
        update: dict[str, object] = {"content_index": len(self._content)}
        if start.type == "toolcall_start":
            call_id = generate_call_id() if start.id in self._call_ids else start.id
            self._call_ids.add(call_id)
            update["id"] = self._emitted_call_ids[start.content_index] = call_id
        self._content.append(None)
        self._coalescer.push(start.model_copy(update=update))
        return len(self._content) - 1

    def _on_end(self, index: int, block: AssistantBlock) -> None:
        if block.type == "toolCall":
            if index in self._buffered_arguments:
                self._release_call(index, block)
            block = block.model_copy(update={"id": self._emitted_call_ids.get(index)})
        if index in self._indexes:
            self._end_block(self._indexes[index], block)

    def _release_call(self, index: int, call: ToolCall) -> None:
        arguments_text = "".join(self._buffered_arguments.pop(index))
        is_repeat = any(
            (finished.name, finished.arguments) == (call.name, call.arguments)
            for finished in self._finished_calls
        )
        is_incomplete = self._is_truncated and call.arguments is None
        if not (is_repeat or is_incomplete or self._has_stopped):
            start = events.ToolCallStart(content_index=index, id=call.id, name=call.name)
            self._indexes[index] = self._start_block(start)
            self.push_delta(events.ToolCallDelta, index, arguments_text)

    def _end_block(self, index: int, block: AssistantBlock) -> None:
        self._content[index] = block
        self._citations.release(index)
        self._coalescer.push(build_end_event(index, block))

    def _on_text_end(self, end: events.TextEnd) -> None:
        if (block := self._texts.get(end.content_index)) is None:
            return
        self._flush_remover(block)
        # A signature is not valid for a text that the gateway has edited.
        block.signature = None if block.remover else end.block.signature
        if self._is_suspended and block.index == len(self._content) - 1:
            self._open_text = block
        else:
            self._end_text(block)

    def _on_citation(self, citation: Citation) -> None:
        update: dict[str, int | None] = dict.fromkeys(("content_index", "start", "end"))
        block = None if citation.content_index is None else self._texts.get(citation.content_index)
        if block:
            # The builder has ended the block, and the offsets depend on the overlap's length.
            self._flush_remover(block)
        if citation.content_index is not None and citation.content_index < 0:
            update = {"content_index": self._first_index + citation.content_index}
        elif block and block.index is not None:
            shift = block.attempt_offset - (
                block.remover.removed_char_count if block.remover else 0
            )
            update = {
                "content_index": block.index,
                "start": (citation.start or 0) + shift,
                "end": (citation.end or 0) + shift,
            }
        self._citations.add(citation.model_copy(update=update))

    def _create_text(self, index: int | None) -> _TextBlock:
        sequences = self._stop_sequences
        return _TextBlock(index, StopSequenceScanner(sequences) if sequences else None)

    def _flush_remover(self, block: _TextBlock) -> None:
        if block.remover:
            self._append_text(block, block.remover.flush(is_truncated=self._is_truncated))

    def _append_text(self, block: _TextBlock, text: str) -> None:
        if self._has_stopped or not text:
            return
        scanner = block.stop_scanner
        self._emit_text(block, scanner.scan(text) if scanner else text)
        if scanner and scanner.matched_sequence and self._blocks:
            self._has_stopped, self._blocks.stop_sequence = True, scanner.matched_sequence
            self._end_text(block)

    def _emit_text(self, block: _TextBlock, text: str) -> None:
        if text:
            if block.index is None:
                block.index = self._start_block(events.TextStart(content_index=0))
            block.parts.append(text)
            self._coalescer.push_delta(events.TextDelta, block.index, text)

    def _end_open_text(self) -> None:
        if block := self._open_text:
            self._open_text = None
            self._end_text(block)

    def _end_text(self, block: _TextBlock) -> None:
        if scanner := block.stop_scanner:
            block.stop_scanner = None
            self._emit_text(block, scanner.buffered_text)
        if block.index is not None and self._content[block.index] is None:
            self._end_block(block.index, Text(text=block.get_text(), signature=block.signature))


def list_finished_calls(content: Sequence[AssistantBlock]) -> list[ToolCall]:
    return [block for block in content if block.type == "toolCall" and block.arguments is not None]


def list_truncated_call_names(content: Sequence[AssistantBlock]) -> list[str]:
    """Returns the tools whose last call was truncated."""
    last_calls = {block.name: block for block in content if block.type == "toolCall"}
    return [name for name, call in last_calls.items() if call.arguments is None]


def has_truncated_call(content: Sequence[AssistantBlock]) -> bool:
    return any(block.type == "toolCall" and block.arguments is None for block in content)
