"""Translates the `contents` of a generateContent request to native messages."""

from collections import defaultdict, deque
from typing import Any, Final, Literal

import msgspec

from streamweir.api.compat.gemini.proto_json import normalize_value
from streamweir.api.compat.gemini.signatures import (
    PACKED_SIGNATURE_PREFIX,
    convert_to_standard_base64,
    unpack_thought_signature,
)
from streamweir.api.compat.request_builder import Content, RequestBuilder
from streamweir.api.compat.request_schema import (
    RequestStruct,
    build_media_block,
    build_unsupported_error,
    get_media_kind,
    validate_body,
)
from streamweir.api.compat.signature_envelope import (
    SignatureEnvelope,
    decode_signature_envelope,
    is_signature_envelope,
)
from streamweir.common.data_urls import is_data_url
from streamweir.common.offload import dump_json
from streamweir.providers.adapters.gemini.provider_parts import PartConverter
from streamweir.stream.wire import JsonObject

_API: Final = "google-generative-ai"


class _Media(RequestStruct, rename="camel", omit_defaults=True):
    mime_type: str | None = None
    data: str | None = None
    file_uri: str | None = None
    display_name: str | None = None

    def __post_init__(self) -> None:
        if self.data and not is_data_url(self.data):
            self.data = convert_to_standard_base64(self.data)


# These three are not `RequestStruct`s, since the hook of their content already releases the GIL.
class _FunctionCall(msgspec.Struct, gc=False):
    name: str
    id: str | None = None
    args: JsonObject | None = None


class _FunctionResponse(msgspec.Struct, gc=False):
    name: str = ""
    id: str | None = None
    response: Any = None
    parts: Any = None


class _Part(msgspec.Struct, rename="camel", omit_defaults=True, gc=False):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _FunctionCall | None = None
    function_response: _FunctionResponse | None = None
    inline_data: _Media | None = None
    file_data: _Media | None = None
    executable_code: JsonObject | None = None
    code_execution_result: JsonObject | None = None
    tool_call: JsonObject | None = None
    tool_response: JsonObject | None = None
    video_metadata: Any = None
    media_resolution: Any = None


class GeminiContent(RequestStruct):
    role: Literal["user", "model", "function", "tool", "system", "assistant", ""] | None = None
    parts: list[_Part] | None = None


class ContentParser:
    """Parses the contents in order. A client may store each chunk of a stream as one content."""

    def __init__(self, builder: RequestBuilder) -> None:
        self._builder = builder
        # The model's text since its last other part or signature, in fragments.
        self._text_fragments: list[str] = []
        self._call_count = 0
        # The function names of the last model turn's unanswered calls, by id.
        self._pending_calls: dict[str, str] = {}
        # The inverse, which only a result without a known id needs.
        self._ids_by_name: defaultdict[str, deque[str]] | None = None
        self._is_model_turn = False
        self._converter = PartConverter()

    def parse_content(self, content: GeminiContent) -> None:
        parts = content.parts or ()
        if content.role in ("model", "assistant"):
            if not self._is_model_turn:
                self._is_model_turn, self._pending_calls, self._ids_by_name = True, {}, None
            for part in parts:
                if part.function_call and not part.thought_signature:
                    self._add_tool_call(part.function_call, None)
                elif part.text is None or part.thought or part.thought_signature:
                    self._parse_model_part(part)
                else:
                    self._text_fragments.append(part.text)
            return
        if self._text_fragments:
            self.flush_text()
        self._is_model_turn = False
        blocks = []
        for part in parts:
            if part.function_response:
                self._add_tool_result(part.function_response)
            else:
                blocks.append(self._parse_input_part(part))
        if content.role == "system":
            self._builder.add_system_message(blocks)
        elif blocks:
            self._builder.add_user_message(blocks)

    def flush_text(self, envelope: SignatureEnvelope | None = None, length: int = 0) -> None:
        """Adds the pending text. `envelope` signs its last `length` code points."""
        text, self._text_fragments = "".join(self._text_fragments), []
        if envelope:
            split = max(len(text) - length, 0)
            if split:
                self._builder.add_assistant_text(text[:split])
            self._builder.add_assistant_text(text[split:], envelope)
        elif text:
            self._builder.add_assistant_text(text)

    def _parse_model_part(self, part: _Part) -> None:
        signature, envelope = part.thought_signature, None
        is_packed = signature is not None and signature.startswith(PACKED_SIGNATURE_PREFIX)
        if signature and is_packed:
            self._add_packed_blocks(signature, part)
        elif signature:
            envelope = self._parse_unpacked_signature(signature)
        if call := part.function_call:
            self._add_tool_call(call, envelope)
        elif part.text is None:
            if not is_packed:
                self._add_atomic_part(part)
        elif not part.thought:
            self._text_fragments.append(part.text)
            if envelope:
                self.flush_text(envelope, sum(map(len, self._text_fragments)))
        elif envelope:
            self.flush_text()
            self._builder.add_thinking(part.text, envelope)

    def _parse_unpacked_signature(self, signature: str) -> SignatureEnvelope | None:
        if is_signature_envelope(signature):
            return decode_signature_envelope(signature)
        # The issuer is recorded under the signature as Gemini sent it, not as the SDK returns it.
        origin = self._builder.find_origin(_API, token=convert_to_standard_base64(signature))
        return origin and SignatureEnvelope(origin, "thinking", signature=signature)

    def _add_packed_blocks(self, signature: str, part: _Part) -> None:
        for envelope, thinking in unpack_thought_signature(signature):
            if envelope.kind == "text":
                self.flush_text(envelope, max(envelope.position[0], 0))
                continue
            self.flush_text()
            if envelope.kind == "file":
                data = part.inline_data.data if part.inline_data else None
                self._builder.add_envelope_block(envelope, data)
            elif envelope.kind != "toolCall" or part.function_call:
                self._builder.add_thinking(thinking, envelope)

    def _add_atomic_part(self, part: _Part) -> None:
        """For a part that Gemini itself made, such as code that it ran."""
        fields = msgspec.to_builtins(part)
        if fields.keys() <= {"thought", "thoughtSignature"}:
            return
        self.flush_text()
        block = self._converter.convert_part(fields)
        envelope = self._builder.parse_signature(None, _API)
        self._builder.add_atomic_block(block.model_dump(), envelope and envelope.origin)

    def _add_tool_call(self, call: _FunctionCall, envelope: SignatureEnvelope | None) -> None:
        if fragments := self._text_fragments:
            self._builder.add_assistant_text("".join(fragments))
            fragments.clear()
        self._call_count += 1
        call_id = call.id or f"call_{self._call_count}"
        self._pending_calls[call_id] = call.name
        self._builder.add_tool_call(call_id, call.name, call.args or {}, envelope)

    def _take_call_by_name(self, name: str) -> str | None:
        """Returns the id of the first unanswered call of that function, and marks it answered."""
        if self._ids_by_name is None:
            self._ids_by_name = defaultdict(deque)
            for call_id, call_name in self._pending_calls.items():
                self._ids_by_name[call_name].append(call_id)
        candidate_ids = self._ids_by_name[name]
        while candidate_ids:
            if self._pending_calls.pop(call_id := candidate_ids.popleft(), None) is not None:
                return call_id
        return None

    def _add_tool_result(self, result: _FunctionResponse) -> None:
        call_id = result.id or ""
        if self._pending_calls.pop(call_id, None) is None:
            call_id = self._take_call_by_name(result.name) or call_id
        value, is_error = result.response, False
        if type(value) is dict and len(value) == 1:
            if "output" in value:
                value = value["output"]
            elif value.get("error"):
                value, is_error = value["error"], True
        content: Content = (
            value if isinstance(value, str) else dump_json({} if value is None else value)
        )
        if result.parts:
            parts = validate_body(normalize_value({"parts": result.parts}), GeminiContent, {}).parts
            content = [{"type": "text", "text": content}, *map(self._parse_input_part, parts or ())]
        self._builder.add_tool_result(call_id, content, is_error)

    def _parse_input_part(self, part: _Part) -> JsonObject:
        if part.text is not None:
            return {"type": "text", "text": part.text}
        media = part.inline_data or part.file_data
        if not (media and (source := media.data or media.file_uri)):
            raise build_unsupported_error(
                "A part of this kind in a user turn",
                "Send `text`, `inlineData`, `fileData` or `functionResponse`.",
            )
        if part.video_metadata:
            self._builder.warn_field_dropped("videoMetadata", "a part")
        if part.media_resolution:
            self._builder.warn_field_dropped("mediaResolution", "a part")
        kind = get_media_kind(media.mime_type or "")
        return build_media_block(kind, source, media.display_name, media.mime_type or "")
