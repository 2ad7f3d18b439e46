"""Anthropic Messages events."""

from collections.abc import Sequence
from typing import Any, Final

from streamweir.providers import error_classifier
from streamweir.providers.adapters.anthropic_messages.server_blocks import ServerBlockAssembler
from streamweir.providers.adapters.anthropic_messages.usage import record_usage
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import (
    ContentText,
    coerce_text,
    encode_signature,
    parse_text,
)
from streamweir.providers.decoding.decoder import (
    Decoder,
    EventStruct,
    StopReasonMap,
    TurnPause,
    create_json_parser,
)
from streamweir.providers.decoding.framing import Framing
from streamweir.providers.provider import Provider, ProviderToolHistory
from streamweir.providers.token_counts import parse_object, parse_objects
from streamweir.stream.block_kinds import TEXT, THINKING, TOOL_CALL
from streamweir.stream.wire import JsonObject


class _StopDetails(EventStruct):
    explanation: str | None = None
    category: Any = None


class _Delta(EventStruct):
    type: str = ""
    text: ContentText | None = None
    thinking: ContentText | None = None
    partial_json: Any = None
    signature: str | None = None
    stop_reason: str | None = None
    stop_sequence: Any = None
    stop_details: _StopDetails | None = None
    citation: Any = None
    content: Any = None
    encrypted_content: Any = None
    container: Any = None


class _Message(EventStruct):
    id: Any = None
    model: Any = None
    content: list[JsonObject] | None = None
    stop_reason: str | None = None
    container: Any = None
    usage: Any = None


class _Event(EventStruct):
    type: str = ""
    index: int | None = None
    delta: _Delta | None = None
    content_block: JsonObject | None = None
    message: _Message | None = None
    usage: Any = None
    error: Any = None


PAUSE_REASON: Final = "pause_turn"
_STOP_REASONS: Final[StopReasonMap] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "stop",
    PAUSE_REASON: "length",
    "compaction": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
    "schema_enforcement_failed": "upstream_error",
    "server_timeout": "timeout",
}
_HANDLED_TYPES: Final = {
    "content_block_start": ("content_block", ("text", "thinking", "redacted_thinking", "tool_use")),
    "content_block_delta": (
        "delta",
        ("text_delta", "thinking_delta", "input_json_delta", "signature_delta"),
    ),
}


class AnthropicDecoder(Decoder[_Event]):
    json_parser = create_json_parser(_Event)
    stop_reasons = _STOP_REASONS

    __slots__ = ("_assembler", "_container", "_last_started_index", "_provider", "_server_indexes")

    def __init__(
        self, blocks: BlockBuilder, framing: Framing, provider: Provider | None = None
    ) -> None:
        super().__init__(blocks, framing)
        self._provider = provider
        self._assembler: ServerBlockAssembler | None = None
        self._container: JsonObject = {}
        # The blocks that ignore deltas, or that pass them to the assembler.
        self._server_indexes: set[int] = set()
        # The default for an event without `index`.
        self._last_started_index = 0

    @property
    def is_content_complete(self) -> bool:
        return self.raw_stop_reason is not None

    def load_tool_history(self, history: ProviderToolHistory) -> None:
        self._get_assembler().load_history(history)

    def get_pause(self) -> TurnPause | None:
        if self.raw_stop_reason != PAUSE_REASON:
            return None
        container_id = parse_text(self._container.get("id"))
        return TurnPause(True, {"container": container_id} if container_id else {})

    def on_event(self, event: _Event) -> None:
        event_type = event.type
        index = self._last_started_index if event.index is None else event.index
        if event_type == "content_block_delta":
            if (delta := event.delta) is None:
                return
            delta_type = delta.type or _infer_delta_type(delta)
            if index in self._server_indexes:
                self._on_server_delta(index, delta)
            elif delta_type == "text_delta":
                self.blocks.append(index, TEXT, delta.text or "")
            else:
                self._on_other_delta(index, delta_type, delta)
        elif event_type == "content_block_start" and event.content_block:
            self._on_block_start(index, event.content_block)
        elif event_type == "content_block_stop":
            self._on_block_stop(index)
        elif event_type == "message_start" and event.message:
            self._on_message_start(event.message)
        elif event_type == "message_delta":
            self._on_message_delta(event.delta or _Delta(), event.usage)
        elif event_type == "message_stop":
            self._on_message_stop()
        elif event_type == "error" or event.error:
            raise error_classifier.classify_error_payload(event.error)

    def is_ignored(self, payload: Any) -> bool:
        if not isinstance(payload, dict):
            return False
        event_type = str(payload.get("type"))
        if event_type not in _HANDLED_TYPES:
            return event_type not in (
                "message_start",
                "message_delta",
                "content_block_stop",
                "error",
            )
        name, handled_types = _HANDLED_TYPES[event_type]
        member, index = payload.get(name), payload.get("index")
        if not isinstance(member, dict) or member.get("type") in handled_types:
            return False
        if name == "content_block" and isinstance(index, int):
            self._server_indexes.add(index)
        return True

    def convert_body(self, body: JsonObject) -> Sequence[JsonObject]:
        if body.get("type") not in ("message", None):
            return [body]
        if "content" not in body or body.get("error"):
            return []
        content = body["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        stop = {**body, "stop_reason": body.get("stop_reason") or "end_turn"}
        return [
            {"type": "message_start", "message": {**stop, "content": blocks}},
            {"type": "message_delta", "delta": stop},
            {"type": "message_stop"},
        ]

    def _on_other_delta(self, index: int, delta_type: str | None, delta: _Delta) -> None:
        if delta_type == "input_json_delta":
            self.blocks.append_arguments(index, delta.partial_json)
        elif delta_type == "thinking_delta":
            self.blocks.append(index, THINKING, delta.thinking or "")
        elif delta_type == "signature_delta":
            self.blocks.append_signature(index, THINKING, delta.signature or "")
        elif delta_type == "citations_delta":
            self._add_citations(index, [delta.citation])

    def _on_server_delta(self, index: int, delta: _Delta) -> None:
        assembler = self._get_assembler()
        if index in assembler.open_blocks:
            fields = {
                "input": delta.partial_json,
                "text": delta.text,
                "content": delta.content,
                "encrypted_content": delta.encrypted_content,
                "signature": delta.signature,
            }
            assembler.append_delta(index, fields)

    def _on_block_start(self, index: int, block: JsonObject) -> None:
        self._on_block_stop(index)
        self._last_started_index = index
        match block.get("type"):
            case "text":
                if text := block.get("text"):
                    self.blocks.append(index, TEXT, coerce_text(text))
                if citations := block.get("citations"):
                    self._add_citations(index, citations)
            case "thinking":
                self.blocks.open_block(index, THINKING)
                self.blocks.append(index, THINKING, coerce_text(block.get("thinking")))
                self.blocks.append_signature(index, THINKING, coerce_text(block.get("signature")))
            case "redacted_thinking":
                self.blocks.open_block(index, THINKING, redacted=True)
                self.blocks.append_signature(index, THINKING, coerce_text(block.get("data")))
            case "tool_use":
                self._on_call_start(index, block)
            case block_type:
                # A server tool streams `input_json_delta` too, which must not become a tool call.
                self._server_indexes.add(index)
                if parse_text(block_type):
                    self._get_assembler().start_block(index, block)

    def _on_call_start(self, index: int, block: JsonObject) -> None:
        call_id, name = coerce_text(block.get("id")), coerce_text(block.get("name"))
        self.blocks.set_call_identity(index, call_id, name)
        # Some hosts put the complete input here and send no delta.
        self.blocks.set_default_arguments(index, block.get("input") or None)
        # A direct caller is the default, so a response without server blocks needs no signature.
        if (caller := parse_object(block.get("caller"))) and (
            "tool_id" in caller or self._assembler
        ):
            self.blocks.append_signature(index, TOOL_CALL, encode_signature({"caller": caller}))

    def _on_block_stop(self, index: int) -> None:
        self._server_indexes.discard(index)
        if self._assembler:
            self._assembler.stop_block(index)
        self.blocks.close_block(index)

    def _add_citations(self, index: int, citations: Any) -> None:
        for citation in parse_objects(citations):
            self._get_assembler().add_citation(index, citation)

    def _get_assembler(self) -> ServerBlockAssembler:
        if self._assembler is None:
            self._assembler = ServerBlockAssembler(self.blocks, self.counts, self._provider)
        return self._assembler

    def _on_message_start(self, message: _Message) -> None:
        self.response_id, self.response_model = message.id, message.model
        self._container = parse_object(message.container)
        record_usage(self.counts, message.usage, has_stopped=bool(message.stop_reason))
        if message.content:
            for index, block in enumerate(message.content):
                self._on_block_start(index, block)
                self._on_block_stop(index)
        if message.stop_reason:
            self.raw_stop_reason = message.stop_reason

    def _on_message_stop(self) -> None:
        self.is_finished = True
        if self._assembler:
            self._assembler.stop_open_blocks()
        if self._container.get("id"):
            self._get_assembler().add_container(self._container)

    def _on_message_delta(self, delta: _Delta, usage: Any) -> None:
        self.raw_stop_reason = delta.stop_reason or self.raw_stop_reason
        self.stop_sequence = delta.stop_sequence or self.stop_sequence
        if delta.container:
            self._container = parse_object(delta.container)
        if delta.stop_details:
            self.stop_detail = delta.stop_details.explanation
            self.stop_category = delta.stop_details.category
        record_usage(self.counts, usage, has_stopped=self.raw_stop_reason is not None)
        # Zero input tokens are a placeholder, except in a response that has no content either.
        is_empty = self.counts.is_final and not (self.blocks.has_started or self.counts.output)
        if is_empty and self.counts.input is None and parse_object(usage).get("input_tokens") == 0:
            self.counts.input = 0


def _infer_delta_type(delta: _Delta) -> str | None:
    members = {
        "text_delta": delta.text,
        "thinking_delta": delta.thinking,
        "input_json_delta": delta.partial_json,
        "signature_delta": delta.signature,
    }
    return next((delta_type for delta_type, value in members.items() if value), None)
