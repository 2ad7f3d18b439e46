"""Bedrock ConverseStream events. Each type of event has its own top-level fields."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

from streamweir.providers.adapters.bedrock_converse.provider_blocks import PartialBlock
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import coerce_text, encode_signature, parse_text
from streamweir.providers.decoding.decoder import (
    Decoder,
    EventStruct,
    StopReasonMap,
    create_json_parser,
)
from streamweir.providers.decoding.framing import Framing
from streamweir.providers.decoding.partial_blocks import (
    FragmentBuffer,
    FragmentBuffers,
    join_base64,
)
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import (
    TokenCounts,
    parse_count,
    parse_label,
    parse_object,
    parse_objects,
)
from streamweir.stream import Citation
from streamweir.stream.block_kinds import TEXT, THINKING
from streamweir.stream.messages import AtomicBlock
from streamweir.stream.wire import JsonObject


class _Event(EventStruct, rename="camel"):
    content_block_index: int | None = None
    # Unions with one member each. They are untyped, so that an unknown member is kept.
    delta: dict[str, Any] | None = None
    start: dict[str, Any] | None = None
    stop_reason: str | None = None
    additional_model_response_fields: Any = None
    usage: Any = None
    service_tier: Any = None
    metrics: Any = None


_STOP_REASONS: Final[StopReasonMap] = {
    "end_turn": "stop",
    "tool_use": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "content_filter",
    "content_filtered": "content_filter",
    "refusal": "content_filter",
    "malformed_tool_use": "malformed_tool_call",
    "malformed_model_output": "upstream_error",
}


class ConverseDecoder(Decoder[_Event]):
    json_parser = create_json_parser(_Event)
    stop_reasons = _STOP_REASONS

    __slots__ = (
        "_citations",
        "_last_text_index",
        "_partial_blocks",
        "_provider",
        "_redacted_thinking",
        "_tool_names",
    )

    def __init__(
        self, blocks: BlockBuilder, framing: Framing, provider: Provider | None = None
    ) -> None:
        super().__init__(blocks, framing)
        self._provider = provider
        # These three hold content by `contentBlockIndex`, until that block stops.
        self._partial_blocks: dict[int, PartialBlock] = {}
        self._citations = FragmentBuffers(blocks)
        self._redacted_thinking = FragmentBuffers(blocks)
        # The `name` of each provider tool call, by id.
        self._tool_names: dict[str, str] = {}
        # The content index of the last block that was not only citations, if it is text.
        self._last_text_index: int | None = None

    @property
    def is_content_complete(self) -> bool:
        return self.raw_stop_reason is not None

    def on_event(self, event: _Event) -> None:
        index = event.content_block_index or 0
        if (delta := event.delta) is not None:
            if type(text := delta.get("text")) is str:
                self.blocks.append(index, TEXT, text)
            elif type(call := delta.get("toolUse")) is dict and index not in self._partial_blocks:
                self.blocks.append_arguments(index, call.get("input"))
            else:
                self._on_delta(index, delta)
        elif event.start is not None:
            self._on_block_start(index, event.start)
        elif event.content_block_index is not None:
            self._end_block(index, is_complete=True)
        else:
            self._on_message_event(event)

    def convert_body(self, body: JsonObject) -> Sequence[JsonObject]:
        message = parse_object(parse_object(body.get("output")).get("message"))
        if not message:
            return []
        events: list[JsonObject] = []
        for index, block in enumerate(parse_objects(message.get("content"))):
            fields = (*_iter_block_events(block), {})
            events += ({"contentBlockIndex": index, **event} for event in fields)
        return [*events, {**body, "stopReason": body.get("stopReason") or "end_turn"}]

    def flush_pending(self) -> None:
        # A response that failed before any content may be retried, so it emits nothing.
        if self.blocks.has_started:
            self._end_pending_blocks(is_complete=False)

    def _end_pending_blocks(self, *, is_complete: bool) -> None:
        for index in sorted({*self._partial_blocks, *self._citations, *self._redacted_thinking}):
            self._end_block(index, is_complete=is_complete)

    def _on_delta(self, index: int, delta: JsonObject) -> None:
        for name, value in delta.items():
            if value is None:
                continue
            if partial_block := self._partial_blocks.get(index):
                partial_block.fragments.append(value)
            elif name == "reasoningContent":
                self._on_reasoning(index, parse_object(value))
            elif name == "text":
                self.blocks.append(index, TEXT, coerce_text(value))
            elif name == "citation":
                self._citations[index].append(parse_object(value))
            elif name != "toolUse" and not self.blocks.is_open(index):
                self._start_partial_block(index, name, {}).fragments.append(value)

    def _on_reasoning(self, index: int, reasoning: JsonObject) -> None:
        if text := reasoning.get("text"):
            self.blocks.append(index, THINKING, coerce_text(text))
        if signature := parse_text(reasoning.get("signature")):
            self.blocks.append_signature(index, THINKING, signature)
        if data := parse_text(reasoning.get("redactedContent")):
            self.blocks.open_block(index, THINKING, redacted=True)
            self._redacted_thinking[index].append(data)

    def _on_block_start(self, index: int, start: JsonObject) -> None:
        self._end_block(index, is_complete=True)
        for name, value in start.items():
            fields = parse_object(value)
            if name == "toolUse" and fields.get("type") != "server_tool_use":
                call_id = parse_text(fields.get("toolUseId"))
                self.blocks.set_call_identity(index, call_id, parse_text(fields.get("name")))
                return
            if value is not None and name not in ("text", "reasoningContent"):
                self._start_partial_block(index, name, fields)
                return

    def _start_partial_block(self, index: int, member: str, fields: JsonObject) -> PartialBlock:
        self.blocks.charge_bytes(len(member) + len(repr(fields)))
        partial_block = PartialBlock(member, fields, FragmentBuffer(self.blocks), self._tool_names)
        self._partial_blocks[index] = partial_block
        if placeholder := partial_block.build_placeholder():
            self.blocks.set_atomic_block(index, placeholder)
        return partial_block

    def _end_block(self, index: int, *, is_complete: bool) -> None:
        blocks = self.blocks
        if (partial_block := self._partial_blocks.pop(index, None)) and is_complete:
            content = partial_block.build_block(self._provider)
            blocks.set_atomic_block(index, content)
            if _is_billed_search(content):
                self.counts.add_tool_call("webSearch")
        if (redacted_data := self._redacted_thinking.pop(index, None)) and is_complete:
            blocks.append_signature(index, THINKING, join_base64(redacted_data.take_fragments()))
        is_text = blocks.get_kind(index) is TEXT
        if (content_index := blocks.get_content_index(index)) is not None:
            self._last_text_index = content_index if is_text else None
        if citations := self._citations.pop(index, None):
            self._add_citations(index, citations.take_fragments(), is_text=is_text)
        blocks.close_block(index, finished=is_complete)

    def _add_citations(self, index: int, citations: list[JsonObject], *, is_text: bool) -> None:
        """Claude cites within a text block. Nova cites in a block that follows the text."""
        for citation in citations:
            self.blocks.add_citation(_convert_citation(citation, self._last_text_index))
        if is_text:
            self.blocks.append_signature(index, TEXT, encode_signature(citations))

    def _on_message_event(self, event: _Event) -> None:
        if event.stop_reason:
            self._end_pending_blocks(is_complete=self.map_stop_reason(event.stop_reason) == "stop")
            self.raw_stop_reason = event.stop_reason
            model_fields = parse_object(event.additional_model_response_fields)
            stop_fields = parse_object(model_fields.get("delta")) or model_fields
            self.stop_sequence = stop_fields.get("stop_sequence")
        if event.usage is not None or event.metrics is not None:
            _record_usage(self.counts, parse_object(event.usage))
            tier = parse_label(parse_object(event.service_tier).get("type"))
            self.counts.service_tier = tier or self.counts.service_tier
            self.is_finished = self.raw_stop_reason is not None


def _is_billed_search(block: AtomicBlock) -> bool:
    return block.type == "providerToolResult" and block.name == "webSearch" and not block.is_error


def _convert_citation(citation: JsonObject, content_index: int | None) -> Citation:
    # A union whose members have either a `url` or a position in a source.
    members = parse_object(citation.get("location")).values()
    location = parse_object(next(filter(None, members), None))
    texts = (parse_text(part.get("text")) for part in parse_objects(citation.get("sourceContent")))
    source = parse_text(citation.get("source")) or ""
    return Citation(
        url=parse_text(location.get("url")) or (source if "://" in source else None),
        title=parse_text(citation.get("title")) or parse_text(location.get("domain")),
        document_index=parse_count(location.get("documentIndex")),
        cited_text="".join(filter(None, texts)) or None,
        content_index=content_index,
    )


def _record_usage(counts: TokenCounts, usage: JsonObject) -> None:
    """`inputTokens` excludes the cache reads and writes."""
    if (input_tokens := parse_count(usage.get("inputTokens"))) is not None:
        counts.input = input_tokens
    counts.cache_read = parse_count(usage.get("cacheReadInputTokens")) or counts.cache_read
    counts.cache_write = parse_count(usage.get("cacheWriteInputTokens")) or counts.cache_write
    for detail in parse_objects(usage.get("cacheDetails")):
        if detail.get("ttl") == "1h":
            counts.cache_write_long = parse_count(detail.get("inputTokens")) or 0
    if counts.update_output(parse_count(usage.get("outputTokens")), None):
        counts.is_final = True


def _iter_block_events(block: JsonObject) -> Iterator[JsonObject]:
    """Yields the start and the deltas that stream a block of an unstreamed response."""
    match block:
        case {"toolUse": dict() as call}:
            yield {"start": {"toolUse": call}}
            yield {"delta": {"toolUse": {"input": encode_signature(call.get("input") or {})}}}
        case {"toolResult": dict() as result}:
            yield {"start": {"toolResult": result}}
            yield {"delta": {"toolResult": result.get("content")}}
        case {"image": dict() as image}:
            yield {"start": {"image": {"format": image.get("format")}}}
            yield {"delta": block}
        case {"reasoningContent": {"reasoningText": reasoning}}:
            yield {"delta": {"reasoningContent": reasoning}}
        case {"citationsContent": dict() as cited}:
            yield from ({"delta": part} for part in parse_objects(cited.get("content")))
            for citation in parse_objects(cited.get("citations")):
                yield {"delta": {"citation": citation}}
        case _:
            yield {"delta": block}
