"""The block builder, which assigns content indexes and emits all start, delta and end events."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Protocol

from streamweir.common.errors import GatewayError
from streamweir.providers.decoding.arguments import EMPTY_ARGUMENTS, ArgumentsNormalizer
from streamweir.providers.decoding.citations import CitationList
from streamweir.providers.decoding.coercion import format_arguments, generate_call_id
from streamweir.providers.decoding.stop_sequences import StopSequenceScanner
from streamweir.stream import Coalescer, Text, Thinking, ToolCall, events
from streamweir.stream.block_kinds import (
    KIND_BY_BLOCK_TYPE,
    TEXT,
    THINKING,
    TOOL_CALL,
    BlockKind,
    build_end_event,
)
from streamweir.stream.json_codec import parse_arguments, repair_surrogates
from streamweir.stream.messages import AssistantBlock, AtomicBlock, Citation
from streamweir.stream.wire import WireModel

# Charged against the response limit, so that it also bounds the number of empty blocks.
_BLOCK_OVERHEAD_BYTES: Final = 64


class BlockEventSink(Protocol):
    """The part of `Coalescer` that receives events."""

    def push(self, event: events.Event) -> None: ...

    def push_delta(self, delta_class: type[events.DeltaEvent], index: int, text: str) -> None: ...


@dataclass(slots=True)
class _Block:
    kind: BlockKind
    # None until the start event is emitted. For a tool call, that requires its name.
    index: int | None = None
    emitted: bytearray = field(default_factory=bytearray)
    # The first half of a surrogate pair, whose second half is in the next delta.
    high_surrogate: str = ""
    stop_scanner: StopSequenceScanner | None = None
    arguments: ArgumentsNormalizer | None = None
    # Whether a delta can be emitted unchanged.
    is_plain: bool = False
    signature: str = ""
    redacted: bool = False
    id: str = ""
    name: str = ""
    # The content of an atomic block, as far as it is known.
    atomic_content: AtomicBlock | None = None


class BlockBuilder:
    """Converts a decoder's output to block events. The decoder identifies a block by a `key`."""

    __slots__ = (
        "_call_ids",
        "_citations",
        "_content",
        "_content_at_stop",
        "_max_bytes",
        "_open_blocks",
        "_pending_empty_call",
        "_push_delta",
        "_sink",
        "_stop_sequences",
        "_tool_names",
        "content_bytes",
        "earlier_texts",
        "has_nameless_call",
        "has_non_thinking_block",
        "has_started",
        "remaining_bytes",
        "stop_sequence",
        "thinking_bytes",
    )

    def __init__(
        self,
        sink: BlockEventSink,
        max_bytes: int,
        stop_sequences: Sequence[str] = (),
        tool_names: Mapping[str, str] | None = None,
    ) -> None:
        self._sink = sink
        self._push_delta = sink.push_delta
        self._max_bytes = self.remaining_bytes = max_bytes
        self._stop_sequences = stop_sequences
        self._tool_names = tool_names or {}
        self._open_blocks: dict[Hashable, _Block] = {}
        self._content: list[AssistantBlock | None] = []
        self._call_ids: dict[str, None] = {}
        self._citations: CitationList | None = None
        self._pending_empty_call: _Block | None = None
        self._content_at_stop: list[AssistantBlock] | None = None
        # Like `list_texts`, for the attempts before a pause. The indexes are negative.
        self.earlier_texts: Sequence[tuple[int, str]] = ()
        # The stop sequence that the gateway itself matched in the text.
        self.stop_sequence = ""
        self.has_started = False
        # Whether a block other than thinking has started.
        self.has_non_thinking_block = False
        self.has_nameless_call = False
        self.content_bytes = self.thinking_bytes = 0

    def redirect_events(self, sink: BlockEventSink) -> None:
        self._sink, self._push_delta = sink, sink.push_delta
        if self._citations:
            self._citations.push_event = sink.push

    def is_open(self, key: Hashable) -> bool:
        return key in self._open_blocks

    def is_block_started(self, key: Hashable) -> bool:
        return key in self._open_blocks and self._open_blocks[key].index is not None

    def has_content(self, key: Hashable) -> bool:
        block = self._open_blocks[key]
        return bool(block.emitted or (block.arguments and block.arguments.buffered_size))

    def is_signed(self, key: Hashable) -> bool:
        return key in self._open_blocks and bool(self._open_blocks[key].signature)

    def get_complete_arguments(self, key: Hashable) -> str | None:
        arguments = self._open_blocks[key].arguments if key in self._open_blocks else None
        return arguments.get_complete_text() if arguments else None

    def count_bytes(self) -> tuple[int, int]:
        """Returns `content_bytes` and `thinking_bytes`, including the open blocks."""
        content_bytes, thinking_bytes = self.content_bytes, self.thinking_bytes
        for block in self._open_blocks.values():
            buffered_size = block.arguments.buffered_size if block.arguments else 0
            content_bytes += len(block.emitted) + buffered_size
            thinking_bytes += len(block.emitted) if block.kind is THINKING else 0
        return content_bytes, thinking_bytes

    def open_block(self, key: Hashable, kind: BlockKind, *, redacted: bool = False) -> None:
        """Starts a block before its first delta or signature, which otherwise start it."""
        self._get_or_create_block(key, kind).redacted = redacted

    def set_call_identity(self, key: Hashable, call_id: str | None, name: str | None) -> None:
        """`call_id` and `name` may arrive late. After the start event, both are ignored."""
        block = self._get_or_create_block(key, TOOL_CALL)
        if block.index is None:
            block.id = block.id or repair_surrogates(call_id or "")
            block.name = repair_surrogates(name or "")
            if block.name:
                self._start_block(block)

    def append(self, key: Hashable, kind: BlockKind, text: str) -> None:
        """Appends text or thinking. For a tool call, use `append_arguments`."""
        block = self._open_blocks.get(key)
        if block is not None and block.is_plain and block.kind is kind:
            try:
                self._emit_text(block, text)
            except UnicodeEncodeError:
                self._normalize_and_emit(block, text)
        elif text:
            self._normalize_and_emit(self._get_or_create_block(key, kind), text)

    def append_arguments(self, key: Hashable, fragment: Any) -> None:
        """`fragment` may be an increment, a snapshot, a placeholder, a resend or a parsed value."""
        if type(fragment) is str:
            text = fragment
        elif isinstance(fragment, dict | list):
            self.set_default_arguments(key, fragment)
            return
        else:
            text = format_arguments(fragment)
        block = self._open_blocks.get(key)
        is_streaming = block and block.arguments and block.arguments.is_streaming
        if is_streaming and "{" not in text and "null" not in text and '""' not in text:
            self.append(key, TOOL_CALL, text)
        elif text:
            self._update_arguments(
                self._get_or_create_block(key, TOOL_CALL), ArgumentsNormalizer.feed, text
            )

    def set_default_arguments(self, key: Hashable, arguments: Any) -> None:
        """Sets complete arguments, as text or parsed, which count only if no fragment arrives."""
        if text := format_arguments(arguments):
            self._update_arguments(
                self._get_or_create_block(key, TOOL_CALL), ArgumentsNormalizer.set_default, text
            )

    def reconcile_final_text(self, key: Hashable, kind: BlockKind, final_text: str) -> None:
        """Appends the rest of `final_text` if it extends the streamed text, or else ignores it."""
        block = self._open_blocks.get(key)
        is_buffering = block and block.arguments and not block.arguments.is_streaming
        is_plain = block and block.is_plain and block.kind is kind and not is_buffering
        if block and is_plain and block.emitted == final_text.encode(errors="surrogatepass"):
            return
        if kind is TOOL_CALL:
            self._update_arguments(
                self._get_or_create_block(key, TOOL_CALL),
                ArgumentsNormalizer.reconcile_final_text,
                final_text,
            )
            return
        streamed = ""
        if block is not None:
            streamed = block.emitted.decode() + (
                block.stop_scanner.buffered_text if block.stop_scanner else ""
            )
        if final_text.startswith(streamed):
            if block is not None and len(final_text) > len(streamed):
                block.high_surrogate = ""
            self.append(key, kind, final_text[len(streamed) :])

    def release_arguments(self, key: Hashable) -> None:
        """Emits complete arguments that were deferred in case a later snapshot replaced them."""
        block = self._open_blocks.get(key)
        if block and block.arguments and block.arguments.is_deferred:
            self._flush_buffers(block, finished=True)

    def append_signature(self, key: Hashable, kind: BlockKind, fragment: str) -> None:
        if fragment:
            self.charge_bytes(len(fragment))
            self._get_or_create_block(key, kind).signature += repair_surrogates(fragment)

    def set_atomic_block(self, key: Hashable, content: AtomicBlock) -> None:
        """Starts a block without deltas, or replaces its content. `close_block` ends it.

        A truncated response ends the block with the last `content`, so that must be valid.
        """
        block = self._get_or_create_block(key, KIND_BY_BLOCK_TYPE[content.type], content)
        block.atomic_content = content

    def add_atomic_block(self, content: AtomicBlock) -> None:
        key = object()
        self.set_atomic_block(key, content)
        self.close_block(key)

    def get_kind(self, key: Hashable) -> BlockKind | None:
        return self._open_blocks[key].kind if key in self._open_blocks else None

    def get_content_index(self, key: Hashable) -> int | None:
        return self._open_blocks[key].index if key in self._open_blocks else None

    def list_texts(self) -> list[tuple[int, str]]:
        """Returns the content index and the text so far of each text block, open or ended."""
        texts = {
            index: content.text
            for index, content in enumerate(self._content)
            if content and content.type == "text"
        }
        for block in self._open_blocks.values():
            if block.kind is TEXT and block.index is not None:
                buffered_text = block.stop_scanner.buffered_text if block.stop_scanner else ""
                texts[block.index] = block.emitted.decode() + buffered_text
        return sorted(texts.items())

    def add_citation(self, citation: Citation) -> None:
        """With `content_index` but no `start` and `end`, the citation covers the whole block."""
        if self.stop_sequence:
            return
        self.charge_bytes(_BLOCK_OVERHEAD_BYTES + _count_chars(citation))
        self.has_started = True
        if self.earlier_texts and (citation.content_index or 0) < 0:
            self._sink.push(events.CitationEvent(citation=citation))
            return
        if self._citations is None:
            self._citations = CitationList(self._sink.push, self._content)
        self._citations.add(citation)

    def list_citations(self) -> list[Citation]:
        return list(self._citations.emitted) if self._citations else []

    def charge_bytes(self, size: int) -> None:
        """Counts memory that is held for this response against its limit."""
        self.remaining_bytes -= size
        if self.remaining_bytes < 0:
            raise self._create_size_error()

    def close_block(self, key: Hashable, *, finished: bool = True) -> None:
        block = self._open_blocks.get(key)
        if block is None:
            return
        if block.atomic_content:
            self.charge_bytes(_count_chars(block.atomic_content))
        if block.arguments or not block.is_plain:
            self._flush_buffers(block, finished)
        del self._open_blocks[key]
        if (
            finished
            and block.kind is TOOL_CALL
            and block.index is not None
            and not block.emitted.strip()
        ):
            # The next block or the stop reason shows whether the call is empty or truncated.
            self._end_pending_call(finished=True)
            self._pending_empty_call = block
        else:
            self._end_block(block, finished)

    def finish(self, *, completed: bool) -> list[AssistantBlock]:
        """Ends every open block, and returns the message's content."""
        if self._content_at_stop is not None:
            return self._content_at_stop
        # Flushing the buffered text must not raise `too_large` while the response is ending.
        self.remaining_bytes += self._max_bytes + 2**20
        self._end_pending_call(completed)
        for block in self._open_blocks.values():
            self._flush_buffers(block, completed)
            self._end_block(block, completed)
        self._open_blocks.clear()
        return [block for block in self._content if block is not None]

    def _get_or_create_block(
        self, key: Hashable, kind: BlockKind, atomic_content: AtomicBlock | None = None
    ) -> _Block:
        block = self._open_blocks.get(key)
        if block is None or block.kind is not kind:
            if block is not None:
                self.close_block(key)
            self._end_pending_call(finished=True)
            self.charge_bytes(_BLOCK_OVERHEAD_BYTES)
            block = _Block(kind, atomic_content=atomic_content)
            if kind is TEXT and self._stop_sequences:
                block.stop_scanner = StopSequenceScanner(self._stop_sequences)
            if kind is TOOL_CALL:
                block.arguments = ArgumentsNormalizer(block.emitted)
            else:
                self._start_block(block)
            self._open_blocks[key] = block
        return block

    def _start_block(self, block: _Block) -> None:
        if block.name:
            self.charge_bytes(len(block.id) + len(block.name))
        block.index = index = len(self._content)
        block.is_plain = not block.stop_scanner and not block.high_surrogate
        self._content.append(None)
        self.has_started = True
        self.has_non_thinking_block |= block.kind is not THINKING
        start_class = block.kind.start
        if issubclass(start_class, events.ToolCallStart):
            if not block.id or block.id in self._call_ids:
                block.id = generate_call_id()
            self._call_ids[block.id] = None
            block.name = self._tool_names.get(block.name, block.name)
            self._sink.push(events.ToolCallStart(content_index=index, id=block.id, name=block.name))
            if block.emitted:
                self._push_delta(events.ToolCallDelta, index, block.emitted.decode())
        elif issubclass(start_class, events.BlockStart):
            assert block.atomic_content is not None
            self._sink.push(start_class(content_index=index, block_type=block.atomic_content.type))
        else:
            # mypy rejects this call if a new start event has more required fields.
            self._sink.push(start_class(content_index=index))

    def _emit_text(self, block: _Block, text: str) -> None:
        if encoded := text.encode():
            self.remaining_bytes -= len(encoded)
            if self.remaining_bytes < 0:
                raise self._create_size_error()
            block.emitted += encoded
            if block.index is not None and (delta_class := block.kind.delta):
                self._push_delta(delta_class, block.index, text)

    def _normalize_and_emit(self, block: _Block, text: str) -> None:
        if block.is_plain and text.isascii():
            self._emit_text(block, text)
            return
        text, block.high_surrogate = block.high_surrogate + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, block.high_surrogate = text[:-1], text[-1]
        block.is_plain = not block.stop_scanner and not block.high_surrogate
        text = repair_surrogates(text)
        self._emit_text(block, block.stop_scanner.scan(text) if block.stop_scanner else text)
        if block.stop_scanner and block.stop_scanner.matched_sequence:
            block.high_surrogate = ""
            self._stop_at_sequence(block.stop_scanner.matched_sequence)

    def _update_arguments(
        self, block: _Block, update: Callable[[ArgumentsNormalizer, str], str | None], text: str
    ) -> None:
        arguments = block.arguments
        assert arguments is not None
        buffered_size = arguments.buffered_size
        new_text = update(arguments, text)
        self.charge_bytes(arguments.buffered_size - buffered_size)
        if new_text:
            # A snapshot or a final copy repeats the high surrogate that is buffered.
            if arguments.is_cumulative or update is ArgumentsNormalizer.reconcile_final_text:
                block.high_surrogate = ""
            self._normalize_and_emit(block, new_text)

    def _stop_at_sequence(self, sequence: str) -> None:
        """Completes the message at `sequence`, and discards all later events."""
        self._content_at_stop, self.stop_sequence = self.finish(completed=True), sequence
        self._stop_sequences = ()
        self.redirect_events(Coalescer(0))

    def _flush_buffers(self, block: _Block, finished: bool) -> None:
        """Emits the text that was buffered while waiting for the next delta."""
        if block.arguments and block.arguments.buffered_size:
            self.remaining_bytes += block.arguments.buffered_size
            self._normalize_and_emit(block, block.arguments.flush(finished=finished))
        if block.stop_scanner or block.high_surrogate:
            self._emit_text(
                block,
                (block.stop_scanner.buffered_text if block.stop_scanner else "")
                + repair_surrogates(block.high_surrogate),
            )

    def _end_pending_call(self, finished: bool) -> None:
        if self._pending_empty_call:
            block, self._pending_empty_call = self._pending_empty_call, None
            self._end_block(block, finished)

    def _end_block(self, block: _Block, finished: bool) -> None:
        if block.index is None:
            self.has_nameless_call |= bool(block.id or block.emitted) and not self.stop_sequence
            return
        if finished and block.kind is TOOL_CALL and not block.emitted.strip():
            block.emitted += EMPTY_ARGUMENTS.encode()
            self._push_delta(events.ToolCallDelta, block.index, EMPTY_ARGUMENTS)
        self.content_bytes += len(block.emitted)
        if block.kind is THINKING:
            self.thinking_bytes += len(block.emitted)
        self._content[block.index] = content = _build_content(block, finished)
        if self._citations:
            self._citations.release(block.index)
        self._sink.push(build_end_event(block.index, content))

    def _create_size_error(self) -> GatewayError:
        return GatewayError(
            "too_large",
            f"The response exceeded the limit of {self._max_bytes} bytes (limits.response_bytes).",
        )


def _build_content(block: _Block, finished: bool) -> AssistantBlock:
    text, signature, block_class = block.emitted.decode(), block.signature or None, block.kind.block
    if issubclass(block_class, Text):
        return Text(text=text, signature=signature)
    if issubclass(block_class, Thinking):
        return Thinking(thinking=text, signature=signature, redacted=block.redacted or None)
    if issubclass(block_class, ToolCall):
        arguments = parse_arguments(text, finished=finished)
        return ToolCall(
            id=block.id,
            name=block.name,
            arguments=arguments,
            raw_arguments=text if arguments is None else None,
            signature=signature,
        )
    assert block.atomic_content is not None
    return block.atomic_content


def _count_chars(item: WireModel) -> int:
    """Returns the total length of the string fields, which hold nearly all of `item`'s size."""
    return sum(len(value) for value in vars(item).values() if type(value) is str)
