"""OpenAI Responses events."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from streamweir.common.json_objects import omit_empty_fields
from streamweir.providers import error_classifier
from streamweir.providers.adapters.openai_responses.events import (
    KIND_BY_ITEM_TYPE,
    EventFields,
    IncompleteDetails,
    ItemFields,
    ResponseFields,
    build_event_reference,
    build_item_reference,
    parse_item,
)
from streamweir.providers.adapters.openai_responses.items import (
    ItemTracker,
    OutputItem,
)
from streamweir.providers.adapters.openai_responses.provider_items import (
    ProviderItemAssembler,
    list_annotations,
)
from streamweir.providers.adapters.openai_responses.tool_usage import record_tool_usage
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import (
    coerce_text,
    extract_text,
    format_arguments,
    format_json,
)
from streamweir.providers.decoding.decoder import (
    Decoder,
    StopReasonMap,
    create_json_parser,
)
from streamweir.providers.decoding.framing import Framing
from streamweir.providers.decoding.openai_usage import record_service_tier, record_usage
from streamweir.providers.provider import Provider
from streamweir.stream.block_kinds import TEXT, THINKING, TOOL_CALL, BlockKind
from streamweir.stream.wire import JsonObject

_STOP_REASONS: Final[StopReasonMap] = {
    "completed": "stop",
    "max_output_tokens": "length",
    "max_tokens": "length",
    "max_messages": "length",
    "reasoning_deadline_exceeded": "length",
    "content_filter": "content_filter",
}
_KIND_BY_DELTA_TYPE: Final[Mapping[str, BlockKind]] = {
    "response.output_text.delta": TEXT,
    "response.refusal.delta": TEXT,
    "response.reasoning.delta": THINKING,
    "response.reasoning_text.delta": THINKING,
    "response.reasoning_summary_text.delta": THINKING,
    "response.function_call_arguments.delta": TOOL_CALL,
}
_TERMINAL_EVENT_TYPES: Final = frozenset(
    {"response.completed", "response.incomplete", "response.failed"}
)
_THINKING_PART_TYPES: Final = ("reasoning", "reasoning_text", "summary_text", "thinking")
# The block key for reasoning parts inside a message item.
_INLINE_THINKING_KEY: Final = "inline thinking"
_PARAGRAPH_SEPARATOR: Final = "\n\n"


class ResponsesDecoder(Decoder[EventFields]):
    json_parser = create_json_parser(EventFields)
    stop_reasons = _STOP_REASONS

    def __init__(
        self, blocks: BlockBuilder, framing: Framing, provider: Provider | None = None
    ) -> None:
        super().__init__(blocks, framing)
        self._provider = provider
        self._assembler: ProviderItemAssembler | None = None
        self._items = ItemTracker(blocks)
        # The item of the previous event, if that was a delta, and how the delta referred to it.
        self._delta_item: OutputItem | None = None
        self._delta_reference: tuple[str, int | None, Any, Any] | None = None
        self._has_reasoning = self._has_signed_reasoning = self._has_empty_call = False

    def on_event(self, event: EventFields) -> None:
        name = event.type
        if kind := _KIND_BY_DELTA_TYPE.get(name):
            item = self._delta_item
            reference = (name, event.output_index, event.item_id, event.call_id)
            if item is None or reference != self._delta_reference:
                if kind is TOOL_CALL and event.delta == "":
                    return
                self._delta_reference = reference
                item = self._delta_item = self._items.resolve_delta(
                    build_event_reference(kind, event)
                )
                if name == "response.refusal.delta":
                    self.has_refusal_text |= not self.blocks.has_non_thinking_block
            if event.summary_index and event.summary_index != item.summary_index:
                item.summary_index = event.summary_index
                if kind is THINKING and self.blocks.is_open(item):
                    self.blocks.append(item, kind, _PARAGRAPH_SEPARATOR)
            delta = event.delta
            if kind is TOOL_CALL:
                self.blocks.append_arguments(item, delta)
            else:
                self.blocks.append(item, kind, delta if type(delta) is str else extract_text(delta))
        else:
            self._delta_item = None
            self._on_lifecycle_event(name, event)

    def convert_body(self, body: JsonObject) -> Sequence[JsonObject]:
        if body.get("object") == "response" or "output" in body:
            has_completed = body.get("status") in ("completed", None)
            outcome = (
                "failed" if body.get("error") else "completed" if has_completed else "incomplete"
            )
            return [{"type": f"response.{outcome}", "response": body}]
        return [body] if body.get("type") and not body.get("message") else []

    def _on_lifecycle_event(self, name: str, event: EventFields) -> None:
        if name == "response.output_item.added" and event.item:
            if (value := parse_item(event.item)).type in KIND_BY_ITEM_TYPE:
                reference = build_item_reference(value, event.output_index)
                self._on_item_added(self._items.resolve_added(reference), value)
            elif value.type:
                self._get_assembler().start_item(event.item)
        elif name == "response.output_item.done" and event.item:
            if (value := parse_item(event.item)).type in KIND_BY_ITEM_TYPE:
                reference = build_item_reference(value, event.output_index)
                if item := self._items.resolve_done(reference, value):
                    self._on_item_done(item, value)
            elif value.type:
                self._get_assembler().finish_item(event.item)
        elif name == "response.output_text.annotation.added":
            self._on_annotation(event)
        elif name == "response.function_call_arguments.done":
            if item := self._items.find_open(build_event_reference(TOOL_CALL, event)):
                self.blocks.reconcile_final_text(item, TOOL_CALL, format_arguments(event.arguments))
        elif name == "response.output_text.done":
            if item := self._items.find_open(build_event_reference(TEXT, event)):
                self.blocks.reconcile_final_text(item, TEXT, event.text or "")
        elif name == "error" or (event.error and not name):
            raise error_classifier.classify_error_payload(
                {
                    "error": event.error,
                    "code": event.code,
                    "message": event.message,
                    "param": event.param,
                }
            )
        elif event.response or name in _TERMINAL_EVENT_TYPES:
            response = event.response or ResponseFields()
            self.response_id = response.id or self.response_id
            self.response_model = response.model or self.response_model
            record_service_tier(self.counts, response.service_tier)
            if name in _TERMINAL_EVENT_TYPES:
                self._on_terminal_event(name.removeprefix("response."), response)

    def is_ignored(self, payload: Any) -> bool:
        if not isinstance(payload, dict):
            return False
        name = str(payload.get("type"))
        return not (
            name in _KIND_BY_DELTA_TYPE
            or name in _TERMINAL_EVENT_TYPES
            or name.startswith("response.output_item")
        )

    def _on_item_added(self, item: OutputItem, value: ItemFields) -> None:
        if item.kind is TOOL_CALL:
            call_id = "|".join(filter(None, map(coerce_text, (value.call_id, value.id))))
            self.blocks.set_call_identity(item, call_id, coerce_text(value.name))
            # Some hosts put the complete arguments here and nowhere else.
            self.blocks.set_default_arguments(item, value.arguments or None)

    def _get_assembler(self) -> ProviderItemAssembler:
        if self._assembler is None:
            self._assembler = ProviderItemAssembler(self.blocks, self.counts, self._provider)
        return self._assembler

    def _on_annotation(self, event: EventFields) -> None:
        """A later part's offset is unknown until the item is done, which repeats the annotation."""
        if event.content_index or not isinstance(event.annotation, dict):
            return
        item = self._items.find_open(build_event_reference(TEXT, event))
        if item is None:
            self._get_assembler().add_annotation(event.annotation, None)
            return
        self.blocks.charge_bytes(len(format_json(event.annotation)))
        item.annotations = item.annotations or []
        item.annotations.append(event.annotation)
        if (content_index := self.blocks.get_content_index(item)) is not None:
            self._get_assembler().add_annotation(event.annotation, content_index)

    def _on_item_done(self, item: OutputItem, value: ItemFields) -> None:
        item.final_value = value
        annotations: list[JsonObject] = []
        if item.kind is TOOL_CALL:
            if not self.blocks.is_block_started(item):
                self._on_item_added(item, value)
            arguments = format_arguments(value.arguments)
            self.blocks.reconcile_final_text(item, TOOL_CALL, arguments)
            if not (arguments or self.is_finished or self.blocks.has_content(item)):
                # Some hosts send the arguments only in the final response.
                self._has_empty_call = True
                return
            if value.namespace and self.blocks.is_open(item):
                self._append_signature(item, namespace=value.namespace)
        elif item.kind is THINKING:
            self._has_reasoning = True
            if not item.is_closed:
                thinking = extract_text(value.summary, _PARAGRAPH_SEPARATOR) or extract_text(
                    value.content
                )
                self.blocks.reconcile_final_text(item, THINKING, thinking)
            if value.encrypted_content:
                self._has_signed_reasoning = True
                self._append_signature(item, id=value.id, encrypted_content=value.encrypted_content)
        else:
            annotations = self._on_message_content(item, value.content) or item.annotations or []
            self._on_message_done(item, value, annotations)
        self.blocks.close_block(item, finished=value.status != "incomplete")
        if annotations:
            self._get_assembler().add_files(annotations)

    def _on_message_done(self, item: OutputItem, value: ItemFields, annotations: list[Any]) -> None:
        for annotation in annotations:
            self._get_assembler().add_annotation(annotation, self.blocks.get_content_index(item))
        # The other annotations name files, which are account state.
        citations = [citation for citation in annotations if citation.get("type") == "url_citation"]
        # On replay, the API requires a reasoning item to be followed by its original message.
        if (value.phase or self._has_signed_reasoning or citations) and self.blocks.is_open(item):
            self._append_signature(
                item,
                id=value.id,
                phase=value.phase,
                annotations=[
                    {name: member for name, member in citation.items() if member is not None}
                    for citation in citations
                ],
                standalone=bool(citations) and not self._has_reasoning,
            )

    def _on_message_content(self, item: OutputItem, content: Any) -> list[JsonObject]:
        """Returns the annotations of the text."""
        texts, text_parts = [], []
        has_annotations = False
        for part in content if isinstance(content, list) else [content]:
            part_type = part.get("type") if isinstance(part, dict) else None
            if part_type == "output_text" and type(text := part.get("text")) is str:
                texts.append(text)
                text_parts.append(part)
                has_annotations = has_annotations or bool(part.get("annotations"))
            elif part_type not in _THINKING_PART_TYPES:
                texts.append(extract_text(part))
                text_parts.append(part)
                self.has_refusal_text |= (
                    part_type == "refusal" and not self.blocks.has_non_thinking_block
                )
            elif not self.blocks.has_started or self.blocks.is_open(_INLINE_THINKING_KEY):
                self.blocks.append(_INLINE_THINKING_KEY, THINKING, extract_text(part))
        self.blocks.close_block(_INLINE_THINKING_KEY)
        self.blocks.reconcile_final_text(item, TEXT, "".join(texts))
        return list_annotations(text_parts) if has_annotations else []

    def _append_signature(self, item: OutputItem, **fields: Any) -> None:
        signature = format_json(omit_empty_fields(**fields))
        self.blocks.append_signature(item, item.kind, signature)

    def _on_terminal_event(self, outcome: str, response: ResponseFields) -> None:
        record_usage(self.counts, response.usage, has_stopped=True)
        output = response.output or []
        values = list(map(parse_item, output))
        if response.status in ("incomplete", "failed", "cancelled"):
            outcome = response.status
        details = response.incomplete_details or IncompleteDetails()
        self.raw_stop_reason = (outcome == "incomplete" and details.reason) or outcome
        self.is_finished = True
        try:
            if outcome == "failed":
                raise error_classifier.classify_error_payload(response.error)
            self._on_final_output(output, values)
        finally:
            record_tool_usage(self.counts, response.tool_usage, values)

    def _on_final_output(self, output: list[JsonObject], values: list[ItemFields]) -> None:
        """Handles, in order, the items that were not streamed or had no `done` event."""
        known_values = [value for value in values if value.type in KIND_BY_ITEM_TYPE]
        unstreamed_indexes: set[int] = set()
        if len(known_values) < len(values):
            unstreamed_indexes = self._get_assembler().select_unstreamed_indexes(output)
        has_unfinished = self._has_empty_call or not self._items.has_finished(len(known_values))
        if not (has_unfinished or unstreamed_indexes):
            return
        items = self._items.resolve_final(
            [build_item_reference(value, None) for value in known_values]
        )
        for index, value in enumerate(values):
            if value.type in KIND_BY_ITEM_TYPE:
                item = next(items)
                if item.final_value is None or (
                    item.kind is TOOL_CALL and self.blocks.is_open(item)
                ):
                    self._on_item_done(item, value)
            elif value.type and index in unstreamed_indexes:
                self._get_assembler().finish_item(output[index])
