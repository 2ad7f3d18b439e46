"""Chat Completions chunks, as OpenAI and the compatible hosts send them."""

from collections.abc import Sequence
from typing import Any, Final

import msgspec

from streamweir.providers import error_classifier
from streamweir.providers.adapters.openai_chat.audio import build_wav_file, decode_samples
from streamweir.providers.adapters.openai_chat.provider_blocks import (
    ExecutedToolTracker,
    convert_images,
    convert_part,
)
from streamweir.providers.adapters.openai_chat.reasoning import (
    ThinkingDeduplicator,
    ThinkTagSplitter,
    get_detail_text,
    merge_details,
)
from streamweir.providers.adapters.openai_chat.sources import SourceCollector
from streamweir.providers.adapters.openai_chat.tool_calls import (
    CallDelta,
    FunctionDelta,
    ToolCallTracker,
)
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import (
    ContentText,
    extract_text,
    format_json,
    parse_text,
)
from streamweir.providers.decoding.decoder import (
    Decoder,
    EventStruct,
    StopOutcome,
    StopReasonMap,
    create_json_parser,
)
from streamweir.providers.decoding.framing import Framing
from streamweir.providers.decoding.openai_usage import record_service_tier, record_usage
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import parse_object
from streamweir.stream import ErrorCode
from streamweir.stream.block_kinds import TEXT, THINKING
from streamweir.stream.messages import AtomicBlock
from streamweir.stream.wire import JsonObject

_NO_IMAGES: Final = msgspec.Raw()


class _Delta(EventStruct):
    content: ContentText | list[Any] | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_text: Any = None
    reasoning_details: list[JsonObject] | None = None
    tool_calls: list[CallDelta] | None = None
    function_call: FunctionDelta | None = None
    annotations: Any = None
    images: msgspec.Raw = _NO_IMAGES
    executed_tools: Any = None
    audio: Any = None


class _Choice(EventStruct):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None
    usage: Any = None


class _GroqExtension(EventStruct):
    usage: Any = None
    error: Any = None


class _Chunk(EventStruct):
    id: Any = None
    model: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    service_tier: Any = None
    x_groq: _GroqExtension | None = None
    # Perplexity's sources.
    citations: Any = None
    search_results: Any = None
    error: Any = None
    # The fields of an error that is not wrapped in `error`.
    message: Any = None
    type: Any = None
    code: Any = None


_CONTENT_FILTER_REASONS: Final = """content_filter content_filtered refusal safety recitation
    sensitive blocklist prohibited_content spii guardrail_intervened"""
_STOP_REASONS: Final[StopReasonMap] = {
    "length": "length",
    "max_tokens": "length",
    "max_output_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    **dict.fromkeys(_CONTENT_FILTER_REASONS.split(), "content_filter"),
    "function_call_filter": "malformed_tool_call",
    "malformed_function_call": "malformed_tool_call",
    "error": "upstream_error",
    "network_error": "upstream_error",
    "abort": "upstream_error",
    "insufficient_system_resource": "overloaded",
}
# This API has no block boundaries. Text and thinking share a key, so a change of kind ends a block.
_TEXT_KEY: Final = "text"
_TEXT_PART_TYPES: Final = ("text", "output_text", "refusal", None)
_THINKING_PART_TYPES: Final = (
    "thinking", "reasoning", "reasoning_text", "reasoning_content", "summary_text",
    "reasoning.text", "reasoning.summary",
)  # fmt: skip


class ChatDecoder(Decoder[_Chunk]):
    json_parser = create_json_parser(_Chunk)
    stop_reasons = _STOP_REASONS

    def __init__(
        self, blocks: BlockBuilder, framing: Framing, provider: Provider | None = None
    ) -> None:
        super().__init__(blocks, framing)
        self._tool_calls: ToolCallTracker | None = None
        self._think_tags: ThinkTagSplitter | None = None
        self._deduplicator: ThinkingDeduplicator | None = None
        self._remaining_bytes_at_usage = 0
        self._is_thinking = False
        self._details: list[JsonObject] = []
        self._sources: SourceCollector | None = None
        self._executed_tools: ExecutedToolTracker | None = None
        self._has_images = False
        self._audio_samples: bytearray | None = None

    def on_event(self, event: _Chunk) -> None:
        if not self.response_id:
            self.response_id, self.response_model = event.id, event.model
            record_service_tier(self.counts, event.service_tier)
        usage, error = event.usage, event.error
        if event.x_groq:
            usage, error = usage or event.x_groq.usage, error or event.x_groq.error
        if event.citations or event.search_results:
            self._add_sources(urls=event.citations, search_results=event.search_results)
        if event.choices:
            choice = event.choices[0]
            if choice.delta:
                self._on_delta(choice.delta)
            # Some hosts repeat the streamed content in `message`, and some send it only there.
            if choice.message and (choice.finish_reason or not choice.delta):
                self._on_message(choice.message)
            # The last chunk may report `stop` after an earlier one reported another reason.
            if choice.finish_reason and self.map_stop_reason(self.raw_stop_reason or "") == "stop":
                self.raw_stop_reason = choice.finish_reason
            usage, error = usage or choice.usage, error or choice.error
        elif event.message and event.type and event.code:
            error = error or {"message": event.message, "type": event.type, "code": event.code}
        if usage:
            record_service_tier(self.counts, event.service_tier)
            if record_usage(self.counts, usage, has_stopped=self.raw_stop_reason is not None):
                self._remaining_bytes_at_usage = self.blocks.remaining_bytes
        if error:
            raise error_classifier.classify_error_payload(error)

    def convert_body(self, body: JsonObject) -> Sequence[JsonObject]:
        match body:
            case {"choices": [{"message": dict(), "delta": dict() as delta} as choice, *_]}:
                if not any(value for name, value in delta.items() if name != "role"):
                    del choice["delta"]
            case {"choices": [{"text": str() as text} as choice, *_]} if not choice.get("delta"):
                choice["message"] = choice.get("message") or {"content": text}
        is_usage_chunk = body.get("usage") and self.blocks.has_started
        return [body] if body.get("choices") or is_usage_chunk else []

    def on_body_end(self, body: JsonObject) -> None:
        match body:
            case {"choices": [{"message": dict()} as choice, *_]} if not choice.get("delta"):
                self.on_done_marker()

    def enable_think_tags(self) -> None:
        self._think_tags, self._deduplicator = ThinkTagSplitter(), ThinkingDeduplicator()

    def map_stop_reason(self, stop_reason: str) -> StopOutcome | ErrorCode:
        # Hosts use other values for success (`eos`), and add suffixes (`content_filter: SPII`).
        return self.stop_reasons.get(stop_reason.lower().partition(":")[0], "stop")

    def on_done_marker(self) -> None:
        self.is_finished = True
        # Usage is final if no content followed it. Some hosts report it only in the first chunk.
        self.counts.is_final |= self.blocks.remaining_bytes == self._remaining_bytes_at_usage

    def resolve_outcome(self) -> StopOutcome:
        has_only_done_marker = (
            self.is_finished and self.raw_stop_reason is None and not self.blocks.stop_sequence
        )
        return "stop" if has_only_done_marker else super().resolve_outcome()

    def flush_pending(self) -> None:
        self._flush_text()
        if self._audio_samples and (self.blocks.has_started or self.is_finished):
            samples, self._audio_samples = self._audio_samples, None
            self._add_atomic_block(build_wav_file(samples))
        # A response that failed before any content may be retried, so it emits nothing.
        if self._sources and (self.blocks.has_started or self.is_finished):
            sources, self._sources = self._sources, None
            sources.emit_citations()

    def _on_message(self, message: _Delta) -> None:
        calls, message.tool_calls = message.tool_calls, None
        if self._tool_calls is None and not self.blocks.has_non_thinking_block:
            self._on_delta(_Delta(content=message.content) if self.blocks.has_started else message)
        if message.annotations:
            self._add_sources(annotations=message.annotations)
        if message.images and not self._has_images:
            self._on_images(message.images)
        if calls:
            self._tool_calls = self._tool_calls or ToolCallTracker(self.blocks)
            self._tool_calls.reconcile_calls(calls, self._close_text_block)

    def _on_delta(self, delta: _Delta) -> None:
        # Only one field is read, because some hosts send the same thinking in two.
        thinking = delta.reasoning_content or delta.reasoning or delta.reasoning_text
        if delta.reasoning_details:
            self._on_details(delta.reasoning_details)
            thinking = thinking or "".join(map(get_detail_text, delta.reasoning_details))
        if thinking:
            self._on_thinking(thinking if type(thinking) is str else extract_text(thinking))
        elif type(delta.reasoning_content) is int or type(delta.reasoning) is int:
            # The token `0`, sent as a number.
            self._on_thinking("0")
        if delta.executed_tools:
            self._on_executed_tools(delta.executed_tools)
        if content := delta.content:
            if isinstance(content, str):
                self._on_text(content)
            else:
                self._on_parts(content)
        if delta.refusal:
            self._on_refusal(delta.refusal)
        if delta.annotations:
            self._add_sources(annotations=delta.annotations)
        if delta.images:
            self._on_images(delta.images)
        if delta.audio:
            self._on_audio(parse_object(delta.audio))
        if delta.tool_calls or delta.function_call:
            self._on_calls(delta.tool_calls or [CallDelta(function=delta.function_call)])

    def _add_sources(
        self, annotations: Any = None, urls: Any = None, search_results: Any = None
    ) -> None:
        sources = self._sources = self._sources or SourceCollector(self.blocks)
        sources.add_annotations(annotations)
        sources.set_numbered_sources(urls, search_results)
        # Sources imply a search. A host that counts its searches does so in its final usage.
        if sources.has_sources:
            self.counts.tool_calls.setdefault("webSearch", 1)

    def _on_images(self, images: msgspec.Raw) -> None:
        for block in convert_images(images) if len(images) > len("null") else ():
            self._has_images = True
            self.counts.add_tool_call("imageGeneration")
            self._add_atomic_block(block)

    def _on_audio(self, audio: JsonObject) -> None:
        if transcript := parse_text(audio.get("transcript")):
            self._on_text(transcript)
        if data := parse_text(audio.get("data")):
            self.blocks.charge_bytes(len(data))
            self._audio_samples = self._audio_samples or bytearray()
            self._audio_samples += decode_samples(data)

    def _on_executed_tools(self, tools: Any) -> None:
        tracker = self._executed_tools = self._executed_tools or ExecutedToolTracker()
        for block in tracker.iter_new_blocks(tools):
            if block.type == "providerToolResult" and not block.is_error:
                self.counts.add_tool_call(block.name)
            self._add_atomic_block(block)

    def _add_atomic_block(self, block: AtomicBlock) -> None:
        self._close_text_block()
        self.blocks.add_atomic_block(block)

    def _on_calls(self, deltas: list[CallDelta]) -> None:
        tracker = self._tool_calls = self._tool_calls or ToolCallTracker(self.blocks)
        for delta in deltas:
            tracker.add_delta(delta, self._close_text_block)

    def _on_text(self, text: str) -> None:
        if splitter := self._think_tags:
            thinking, text = splitter.split(text)
            self._on_thinking(thinking, is_from_tag=True)
            if not splitter.is_finished:
                return
            self._think_tags = None
        if self._is_thinking or self._details:
            self._end_thinking()
        self.blocks.append(_TEXT_KEY, TEXT, text)

    def _on_refusal(self, text: str) -> None:
        self.has_refusal_text |= not self.blocks.has_non_thinking_block
        self._on_text(text)

    def _on_thinking(self, text: str, *, is_from_tag: bool = False) -> None:
        if not text:
            return
        if self._deduplicator and not self._deduplicator.append(text, is_from_tag=is_from_tag):
            self.blocks.charge_bytes(len(text))
        else:
            self._is_thinking = True
            self.blocks.append(_TEXT_KEY, THINKING, text)

    def _on_details(self, details: list[JsonObject]) -> None:
        self.blocks.charge_bytes(
            sum(len(value) for detail in details for value in map(str, detail.values()))
        )
        self._details += details

    def _on_parts(self, parts: list[Any]) -> None:
        for part in parts:
            part_type = part.get("type") if isinstance(part, dict) else None
            if part_type in _THINKING_PART_TYPES:
                self._on_thinking(extract_text(part))
            elif part_type not in _TEXT_PART_TYPES:
                self._add_atomic_block(convert_part(part))
            elif text := extract_text(part):
                (self._on_refusal if part_type == "refusal" else self._on_text)(text)

    def _close_text_block(self) -> None:
        self._flush_text()
        self.blocks.close_block(_TEXT_KEY)

    def _flush_text(self) -> None:
        thinking, text = self._think_tags.flush() if self._think_tags else ("", "")
        self._on_thinking(thinking, is_from_tag=True)
        self._end_thinking()
        self.blocks.append(_TEXT_KEY, TEXT, text)

    def _end_thinking(self) -> None:
        if self._deduplicator and (text := self._deduplicator.flush()):
            self.blocks.remaining_bytes += len(text)
            self._is_thinking = True
            self.blocks.append(_TEXT_KEY, THINKING, text)
        details, self._details = merge_details(self._details), []
        # Late details get a block of their own, so that they do not split the text.
        key = _TEXT_KEY if self._is_thinking else "details"
        if self._is_thinking or any(
            detail.get("signature") or detail.get("data") for detail in details
        ):
            self.blocks.append_signature(key, THINKING, format_json(details) if details else "")
            self.blocks.close_block(key)
        self._is_thinking = False
