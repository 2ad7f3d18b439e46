"""Gemini Interactions events. A response is a sequence of steps, each with its own deltas."""

from collections.abc import Sequence
from typing import Any, Final

from streamweir.providers import error_classifier
from streamweir.providers.adapters.google_interactions import steps
from streamweir.providers.adapters.google_interactions.usage import record_usage
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import (
    coerce_text,
    encode_signature,
    extract_text,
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
from streamweir.providers.decoding.partial_blocks import FragmentBuffers, join_base64
from streamweir.providers.decoding.provider_content import (
    build_citation,
)
from streamweir.providers.decoding.text_ranges import Utf8TextIndex, add_citations
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import parse_count, parse_label, parse_object, parse_objects
from streamweir.stream import Citation
from streamweir.stream.block_kinds import TEXT, THINKING, TOOL_CALL
from streamweir.stream.messages import ProviderData
from streamweir.stream.wire import JsonObject


class _Event(EventStruct):
    event_type: str = ""
    index: int = 0
    # Untyped, so that the fields of a built-in tool or an unknown step are kept.
    delta: dict[str, Any] | None = None
    step: dict[str, Any] | None = None
    interaction: dict[str, Any] | None = None
    status: Any = None
    continuation_token: Any = None
    usage: Any = None
    error: Any = None


_STOP_REASONS: Final[StopReasonMap] = {
    "completed": "stop",
    "requires_action": "stop",
    "incomplete": "length",
    "budget_exceeded": "length",
    "requires_continuation": "length",
}
# A status update with one of these ends the output, even if no `interaction.completed` follows.
_TERMINAL_STATUSES: Final = ("incomplete", "budget_exceeded", "requires_continuation", "failed")
# These echo the request.
_INPUT_STEPS: Final = ("user_input", "system_input")
_HANDLED_EVENTS: Final = ("step.start", "step.delta", "step.stop", "interaction.completed", "error")


class InteractionsDecoder(Decoder[_Event]):
    json_parser = create_json_parser(_Event)
    stop_reasons = _STOP_REASONS

    __slots__ = (
        "_audio",
        "_continuation_token",
        "_is_cited_by_url",
        "_partial_steps",
        "_pending_annotations",
        "_provider",
        "_text_indexes",
    )

    def __init__(
        self, blocks: BlockBuilder, framing: Framing, provider: Provider | None = None
    ) -> None:
        super().__init__(blocks, framing)
        self._provider = provider
        # These three hold content by step index, until that step stops.
        self._partial_steps = FragmentBuffers(blocks)
        self._pending_annotations = FragmentBuffers(blocks)
        self._audio = FragmentBuffers(blocks)
        # Whether an annotation cites it, for each fetched or cited URL.
        self._is_cited_by_url: dict[str, bool] = {}
        # The content index of each step's last text block that has ended.
        self._text_indexes: dict[int, int | None] = {}
        self._continuation_token: str | None = None

    def get_pause(self) -> TurnPause | None:
        if self.raw_stop_reason != "requires_continuation" or not self._continuation_token:
            return None
        body_fields = {"continuation_token": self._continuation_token}
        return TurnPause(replays_content=False, body_fields=body_fields)

    def on_event(self, event: _Event) -> None:
        event_type = event.event_type
        if event_type == "step.delta":
            if (delta := event.delta) is None:
                return
            if self._partial_steps and event.index in self._partial_steps:
                self._partial_steps[event.index].append(delta)
            elif (
                len(delta) == 2
                and delta.get("type") == "text"
                and type(text := delta.get("text")) is str
            ):
                self.blocks.append(event.index, TEXT, text)
            else:
                self._on_delta(event.index, delta)
        elif event_type == "step.start":
            self._on_step_start(event.index, event.step or {})
        elif event_type == "step.stop":
            self._end_step(event.index, is_complete=True)
            record_usage(self.counts, event.usage)
        elif event_type == "error" or event.error:
            raise error_classifier.classify_error_payload(event.error)
        else:
            self._on_interaction_event(event)

    def is_ignored(self, payload: Any) -> bool:
        return isinstance(payload, dict) and payload.get("event_type") not in _HANDLED_EVENTS

    def convert_body(self, body: JsonObject) -> Sequence[JsonObject]:
        if "event_type" in body:
            return [body]
        if "steps" not in body and body.get("object") != "interaction":
            return []
        events: list[JsonObject] = []
        for index, step in enumerate(parse_objects(body.get("steps"))):
            events.append({"event_type": "step.start", "index": index, "step": step})
            events.append({"event_type": "step.stop", "index": index})
        return [*events, {"event_type": "interaction.completed", "interaction": body}]

    def flush_pending(self) -> None:
        # A response that failed before any content may be retried, so it emits nothing.
        if self.blocks.has_started:
            self._end_pending_steps(is_complete=False)
            for url in (url for url, is_cited in self._is_cited_by_url.items() if not is_cited):
                self.blocks.add_citation(Citation(url=url))

    def _end_pending_steps(self, *, is_complete: bool) -> None:
        for index in sorted({*self._partial_steps, *self._pending_annotations, *self._audio}):
            self._end_step(index, is_complete=is_complete)

    def _on_step_start(self, index: int, step: JsonObject) -> None:
        self._end_step(index, is_complete=True)
        match step.get("type"):
            case "model_output":
                for content in parse_objects(step.get("content")):
                    # The offsets of an annotation refer to its own content item.
                    self._end_step(index, is_complete=True)
                    self._on_delta(index, content)
                self.stop_detail = parse_text(parse_object(step.get("error")).get("message"))
            case "thought":
                self.blocks.append(index, THINKING, extract_text(step.get("summary")))
                self._add_thought_signature(index, step.get("signature"))
            case "function_call":
                self._on_call(index, step)
            case step_type if step_type not in _INPUT_STEPS:
                self._partial_steps[index].append(step)
                if placeholder := steps.build_placeholder(step):
                    self.blocks.set_atomic_block(index, placeholder)

    def _on_call(self, index: int, call: JsonObject) -> None:
        blocks = self.blocks
        blocks.set_call_identity(index, parse_text(call.get("id")), parse_text(call.get("name")))
        # Empty `arguments` are a placeholder, which an `arguments_delta` may replace.
        blocks.set_default_arguments(index, call.get("arguments") or None)
        if not blocks.is_signed(index):
            blocks.append_signature(index, TOOL_CALL, parse_text(call.get("signature")) or "")

    def _on_delta(self, index: int, delta: JsonObject) -> None:
        match delta.get("type"):
            case "arguments_delta":
                self.blocks.append_arguments(index, delta.get("arguments"))
            case "thought_summary":
                self.blocks.append(index, THINKING, extract_text(delta.get("content")))
            case "thought_signature":
                self._add_thought_signature(index, delta.get("signature"))
            case "text" | "text_annotation_delta":
                self.blocks.append(index, TEXT, coerce_text(delta.get("text")))
                for annotation in parse_objects(delta.get("annotations")):
                    self._pending_annotations[index].append(annotation)
            case "function_call":
                self._on_call(index, delta)
            case "audio" if parse_text(delta.get("data")):
                # Audio arrives in chunks of one recording.
                self._audio[index].append(delta)
            case "image_annotation_delta":
                self._add_citations(parse_objects(delta.get("annotations")), None)
            case _:
                self._on_media(index, delta)

    def _on_media(self, index: int, content: JsonObject) -> None:
        if self.blocks.get_kind(index) is TEXT:
            self._end_step(index, is_complete=True)
        if file := steps.convert_media(content):
            self.blocks.add_atomic_block(file)
            self._add_citations(parse_objects(content.get("annotations")), None)
        elif len(content) > 1:
            # It has no HMAC and is never sent back, since it may be only a fragment.
            name = parse_text(content.get("type")) or "content"
            self.blocks.add_atomic_block(
                ProviderData(name=name, signature=encode_signature(content))
            )

    def _add_thought_signature(self, index: int, value: Any) -> None:
        if signature := parse_text(value):
            # Two signatures are never merged.
            if self.blocks.is_signed(index):
                self.blocks.close_block(index)
            self.blocks.append_signature(index, THINKING, signature)

    def _end_step(self, index: int, *, is_complete: bool) -> None:
        blocks = self.blocks
        if blocks.get_kind(index) is TEXT:
            self._text_indexes[index] = blocks.get_content_index(index)
        if annotations := self._pending_annotations.pop(index, None):
            self._add_citations(annotations.take_fragments(), self._text_indexes.get(index))
        if (partial_step := self._partial_steps.pop(index, None)) and is_complete:
            self._end_partial_step(index, steps.merge_step(partial_step.take_fragments()))
        blocks.close_block(index, finished=is_complete)
        if audio := self._audio.pop(index, None):
            chunks = audio.take_fragments()
            data = join_base64([chunk["data"] for chunk in chunks])
            if file := steps.convert_media({**chunks[0], "data": data}):
                blocks.add_atomic_block(file)

    def _end_partial_step(self, index: int, step: JsonObject) -> None:
        block = steps.convert_step(step, self._provider)
        self.blocks.set_atomic_block(index, block)
        self.blocks.close_block(index)
        for file in steps.iter_result_files(step):
            self.blocks.add_atomic_block(file)
        if block.type == "providerToolResult":
            for source in block.sources or ():
                self._is_cited_by_url.setdefault(source.url, False)
        elif block.type == "providerToolCall" and block.name == "webSearch":
            queries = (block.arguments or {}).get("queries")
            # Each distinct query is billed. The final usage replaces this count.
            for _ in set(filter(None, map(parse_text, queries))) if type(queries) is list else ():
                self.counts.add_tool_call(block.name)

    def _add_citations(self, annotations: list[JsonObject], content_index: int | None) -> None:
        """Offsets count the UTF-8 bytes of the text block at `content_index`."""
        texts = self.blocks.list_texts() if annotations and content_index is not None else ()
        text_index = Utf8TextIndex(text for text in texts if text[0] == content_index)
        for annotation in annotations:
            if source := _convert_annotation(annotation):
                self._is_cited_by_url[source.url or ""] = True
                start = parse_count(annotation.get("start_index")) or 0
                end = parse_count(annotation.get("end_index")) or 0
                add_citations(self.blocks, source, text_index.find_ranges(start, end))

    def _on_interaction_event(self, event: _Event) -> None:
        interaction = event.interaction or {}
        self.response_id = interaction.get("id") or self.response_id
        self.response_model = interaction.get("model") or self.response_model
        token = parse_text(interaction.get("continuation_token") or event.continuation_token)
        self._continuation_token = token or self._continuation_token
        has_output_count = record_usage(self.counts, interaction.get("usage") or event.usage)
        if tier := parse_label(interaction.get("service_tier")):
            self.counts.service_tier = tier
        if event.event_type == "interaction.completed":
            status = parse_text(interaction.get("status")) or "completed"
            self._end_pending_steps(is_complete=self.map_stop_reason(status) == "stop")
            self.raw_stop_reason = status
            self.counts.is_final, self.is_finished = has_output_count, True
            error = interaction.get("errors") or interaction.get("error")
            if error and self.raw_stop_reason not in _STOP_REASONS:
                raise error_classifier.classify_error_payload(error)
        elif event.status in _TERMINAL_STATUSES:
            self.raw_stop_reason, self.counts.is_final = event.status, has_output_count


def _convert_annotation(annotation: JsonObject) -> Citation | None:
    """Returns None for an annotation that names no source, such as a word's timing."""
    if not str(annotation.get("type")).endswith("_citation"):
        return None
    get = annotation.get
    title = get("title") or get("file_name") or get("name")
    return build_citation(get("url") or get("document_uri"), title, get("source"))
