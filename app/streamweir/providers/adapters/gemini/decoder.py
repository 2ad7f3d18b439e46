"""Gemini `streamGenerateContent` responses, which have no block boundaries and no last event."""

from collections.abc import Sequence
from typing import Any, Final

from msgspec import Raw, json

from streamweir.common.errors import GatewayError
from streamweir.providers import error_classifier
from streamweir.providers.adapters.gemini.grounding import GroundingCollector
from streamweir.providers.adapters.gemini.provider_parts import PartConverter, find_content_field
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import (
    LenientJson,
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
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import (
    TokenCounts,
    parse_count,
    parse_label,
    parse_object,
)
from streamweir.stream.block_kinds import TEXT, THINKING, TOOL_CALL, BlockKind
from streamweir.stream.wire import JsonObject

_NO_USAGE: Final = Raw()


class _CamelCaseStruct(EventStruct, rename="camel"):
    pass


class _Content(_CamelCaseStruct):
    # Untyped, to distinguish a signature-only part from a signed part of an unknown type.
    parts: list[dict[str, Any]] | None = None


class _Candidate(_CamelCaseStruct):
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: Any = None
    url_context_metadata: Any = None
    continuation_token: Any = None


class _Feedback(_CamelCaseStruct):
    block_reason: str | None = None
    block_reason_message: str | None = None


class _Response(_CamelCaseStruct):
    candidates: list[_Candidate] | None = None
    # Decoded only if it differs from that of the previous chunk.
    usage_metadata: Raw = _NO_USAGE
    prompt_feedback: _Feedback | None = None
    model_version: Any = None
    response_id: Any = None
    error: Any = None


_CONTENT_FILTER_REASONS: Final = """SAFETY RECITATION BLOCKLIST PROHIBITED_CONTENT SPII LANGUAGE
    MODEL_ARMOR ESCALATION PUP_LIMITED_DISABLED IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT
    IMAGE_RECITATION"""
_STOP_REASONS: Final[StopReasonMap] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    "MALFORMED_FUNCTION_CALL": "malformed_tool_call",
    "UNEXPECTED_TOOL_CALL": "malformed_tool_call",
    **dict.fromkeys(_CONTENT_FILTER_REASONS.split(), "content_filter"),
}
_RESPONSE_FIELDS: Final = frozenset({"candidates", "usageMetadata", "promptFeedback", "responseId"})
# One block is open at a time, so a change of kind closes it.
_BLOCK_KEY: Final = 0
_USAGE_KEY_FORMATS: Final = {
    "promptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
# Vertex reports the service tier as `trafficType`.
_TRAFFIC_TYPES: Final = {
    "ON_DEMAND": "standard",
    "ON_DEMAND_PRIORITY": "priority",
    "ON_DEMAND_FLEX": "flex",
    "PROVISIONED_THROUGHPUT": "standard",
}


class GeminiDecoder(Decoder[_Response]):
    json_parser = create_json_parser(_Response)
    stop_reasons = _STOP_REASONS

    __slots__ = (
        "_continuation_token", "_grounding", "_kind", "_part_converter", "_previous_call",
        "_previous_usage", "_provider",
    )  # fmt: skip

    def __init__(
        self, blocks: BlockBuilder, framing: Framing, provider: Provider | None = None
    ) -> None:
        super().__init__(blocks, framing)
        self._provider = provider
        self.counts.reports_searches_late = True
        self._kind: BlockKind = TEXT
        self._previous_call: dict[str, Any] = {}
        self._previous_usage = _NO_USAGE
        self._part_converter: PartConverter | None = None
        self._grounding: GroundingCollector | None = None
        self._continuation_token: str | None = None

    def on_event(self, event: _Response) -> None:
        if event.error:
            raise error_classifier.classify_error_payload(event.error)
        if not self.response_id:
            self.response_id, self.response_model = event.response_id, event.model_version
        if (usage := event.usage_metadata) != self._previous_usage and usage:
            # Without the copy, `usage` would keep the whole frame in memory.
            self._previous_usage = usage.copy()
            record_usage(self.counts, _decode_usage(usage))
        if event.candidates:
            candidate = event.candidates[0]
            if candidate.grounding_metadata or candidate.url_context_metadata:
                self._on_metadata(candidate)
            if candidate.continuation_token:
                self._continuation_token = parse_text(candidate.continuation_token)
            if candidate.content:
                for part in candidate.content.parts or ():
                    if len(part) == 1 and type(text := part.get("text")) is str and text:
                        # Most parts are only text, which needs none of `_on_part`'s checks.
                        self._kind = TEXT
                        self.blocks.append(_BLOCK_KEY, TEXT, text)
                    else:
                        self._on_part(part)
            if candidate.finish_reason:
                self.raw_stop_reason = candidate.finish_reason
                self.stop_detail = candidate.finish_message
                _record_stop(self.counts, has_content=self.blocks.has_started)
        elif event.prompt_feedback and (reason := event.prompt_feedback.block_reason):
            self.raw_stop_reason = reason
            self.stop_detail = event.prompt_feedback.block_reason_message
            detail = self.stop_detail or reason
            raise GatewayError("content_filter", f"The provider blocked the prompt: {detail}")

    def convert_body(self, body: JsonObject) -> Sequence[JsonObject]:
        return [body] if body.keys() & _RESPONSE_FIELDS else []

    def close(self) -> None:
        super().close()
        if (
            self.raw_stop_reason is None
            and self.framing.is_single_json_object
            and self.blocks.has_started
        ):
            self.raw_stop_reason = "STOP"

    def get_pause(self) -> TurnPause | None:
        if self.raw_stop_reason != "CONTINUATION" or not self._continuation_token:
            return None
        body_fields = {"continuationToken": self._continuation_token}
        return TurnPause(replays_content=False, body_fields=body_fields)

    def flush_pending(self) -> None:
        blocks, has_stopped = self.blocks, self.raw_stop_reason is not None
        if has_stopped:
            _record_stop(self.counts, has_content=blocks.has_started)
        # A response that failed before any content may be retried, so it emits nothing.
        if self._grounding and (blocks.has_started or self.raw_stop_reason == "STOP"):
            grounding, self._grounding = self._grounding, None
            grounding.emit_citations(blocks)
            visible_tools = self._part_converter.called_tools if self._part_converter else ()
            for block in grounding.iter_tool_blocks(visible_tools):
                blocks.close_block(_BLOCK_KEY, finished=has_stopped)
                blocks.add_atomic_block(block)

    def _on_metadata(self, candidate: _Candidate) -> None:
        metadata = parse_object(candidate.grounding_metadata)
        url_context = parse_object(candidate.url_context_metadata)
        self.blocks.charge_bytes(len(encode_signature([metadata, url_context])))
        grounding = self._grounding = self._grounding or GroundingCollector()
        grounding.add_grounding(metadata)
        grounding.add_url_context(url_context)
        if candidate.content and candidate.finish_reason and not self.blocks.has_started:
            grounding.set_parts(candidate.content.parts or [])
        self.counts.set_tool_call_count("webSearch", len(grounding.queries))

    def _on_part(self, part: dict[str, Any]) -> None:
        text, signature = part.get("text"), part.get("thoughtSignature")
        signature = signature if isinstance(signature, str) else ""
        if isinstance(call := part.get("functionCall"), dict):
            self._on_call(call, signature)
        elif text is not None:
            self._on_text(THINKING if part.get("thought") else TEXT, coerce_text(text), signature)
        elif find_content_field(part) is None:
            self._on_text(THINKING if part.get("thought") else self._kind, "", signature)
        else:
            self._on_provider_part(part)

    def _on_provider_part(self, part: dict[str, Any]) -> None:
        converter = self._part_converter = self._part_converter or PartConverter(self._provider)
        block = converter.convert_part(part)
        if block.type == "providerToolCall" and block.name == "webSearch" and block.arguments:
            grounding = self._grounding = self._grounding or GroundingCollector()
            grounding.add_queries(block.arguments.get("queries"))
            self.counts.set_tool_call_count("webSearch", len(grounding.queries))
        self._close_block()
        self.blocks.add_atomic_block(block)

    def _on_text(self, kind: BlockKind, text: str, signature: str) -> None:
        if signature and self.blocks.is_signed(_BLOCK_KEY):
            # Two signed parts are never merged.
            self._close_block()
        if text or signature:
            self._kind = kind
            self.blocks.append(_BLOCK_KEY, kind, text)
        if signature:
            self.blocks.append_signature(_BLOCK_KEY, kind, signature)

    def _on_call(self, call: dict[str, Any], signature: str) -> None:
        previous, self._previous_call = self._previous_call, call
        call_id, name, arguments = call.get("id"), call.get("name"), call.get("args")
        has_same_id = call_id and (call_id, name) == (previous.get("id"), previous.get("name"))
        if has_same_id and arguments and arguments == previous.get("args"):
            return
        if not (has_same_id and self.blocks.get_complete_arguments(_BLOCK_KEY)):
            self._close_block()
        self.blocks.set_call_identity(_BLOCK_KEY, str(call_id or ""), str(name or ""))
        self.blocks.set_default_arguments(_BLOCK_KEY, arguments or {})
        if not self.blocks.is_signed(_BLOCK_KEY):
            self.blocks.append_signature(_BLOCK_KEY, TOOL_CALL, signature)
        # Empty `args` may be a placeholder, which a part with the same id replaces.
        if arguments or not call_id:
            self._close_block()

    def _close_block(self) -> None:
        self.blocks.close_block(_BLOCK_KEY)
        self._kind = TEXT


def _decode_usage(usage: Raw) -> Any:
    try:
        return json.decode(usage)
    except ValueError:
        return LenientJson(str(usage, errors="replace")).value


def record_usage(counts: TokenCounts, usage: Any) -> None:
    """Merges `usageMetadata` into `counts`. Counts are cumulative, and a chunk may omit any."""
    if type(usage) is not dict:
        return
    get = usage.get
    prompt = parse_count(get("promptTokenCount"))
    answer = parse_count(get("candidatesTokenCount"))
    thoughts = parse_count(get("thoughtsTokenCount")) if "thoughtsTokenCount" in usage else None
    # Most chunks repeat the prompt count with no cached or tool tokens.
    if (
        prompt != counts.input
        or "cachedContentTokenCount" in usage
        or "toolUsePromptTokenCount" in usage
        or counts.cache_read
    ):
        _merge_prompt(counts, usage, prompt)
    previous_thoughts = counts.reasoning or 0
    output = (answer or (counts.output or 0) - previous_thoughts) + (thoughts or previous_thoughts)
    if not (prompt and answer) and (total := parse_count(get("totalTokenCount"))):
        if prompt:
            output = max(output, total - counts.prompt_total)
        elif answer and counts.input is None and total > output:
            counts.update_prompt(total - output, 0)
    # One component may be revised downwards, but not the sum.
    if output >= (counts.output or 0):
        counts.output = output
        if thoughts or counts.reasoning is None:
            counts.reasoning = thoughts
    for name, key_format in _USAGE_KEY_FORMATS.items():
        if name in usage:
            counts.update_modality_units(usage[name], "tokenCount", key_format)
    if "trafficType" in usage or "serviceTier" in usage:
        tier = _TRAFFIC_TYPES.get(str(get("trafficType"))) or parse_label(get("serviceTier"))
        counts.service_tier = tier or counts.service_tier


def _merge_prompt(counts: TokenCounts, usage: dict[str, Any], prompt: int | None) -> None:
    prompt = prompt or (0 if counts.input is None else counts.prompt_total - counts.tool_input)
    if prompt:
        counts.tool_input = parse_count(usage.get("toolUsePromptTokenCount")) or counts.tool_input
        cached = parse_count(usage.get("cachedContentTokenCount")) or 0
        counts.update_prompt(prompt + counts.tool_input, cached if cached <= prompt else 0)


def _record_stop(counts: TokenCounts, *, has_content: bool) -> None:
    """Marks the output count as final, unless it is zero for a response that has content."""
    counts.is_final = bool(counts.output) or (counts.input is not None and not has_content)
