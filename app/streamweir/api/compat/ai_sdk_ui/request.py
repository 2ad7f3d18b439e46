"""Translates a `useChat` request, whose messages are lists of UI parts, to a native request."""

from functools import partial
from typing import Annotated, Any, Final, Literal

from msgspec import Meta

from streamweir.api.compat.ai_sdk_ui.response import METADATA_NAMESPACE, UiResponseEncoder
from streamweir.api.compat.native_options import parse_body_options
from streamweir.api.compat.request_builder import RequestBuilder, parse_items
from streamweir.api.compat.request_schema import (
    NO_FILES_MESSAGE,
    PROVIDER_CALL_OMITTED_WARNING,
    Name,
    RequestStruct,
    build_media_block,
    build_unsupported_error,
    build_unsupported_type_error,
    get_media_kind,
    require_field,
    validate_body,
)
from streamweir.api.compat.signature_envelope import SignatureEnvelope, decode_signature_envelope
from streamweir.common.data_urls import (
    remove_data_url_header,
)
from streamweir.common.offload import dump_json
from streamweir.stream.wire import JsonObject

_DENIED_TEXT: Final = "The user denied this tool call."


class _GatewayMetadata(RequestStruct, rename="camel"):
    signature: str | None = None
    # Marks a tool call whose arguments were truncated.
    is_incomplete: bool | None = None
    # Requests citations into a user's document.
    citations: bool | None = None


class _ProviderMetadata(RequestStruct, rename={"gateway": METADATA_NAMESPACE}):
    gateway: _GatewayMetadata | None = None


class _Approval(RequestStruct):
    id: str = ""
    approved: bool | None = None
    reason: str | None = None


class _Part(RequestStruct, rename="camel"):
    """The fields of all part types, since `tool-NAME` and `data-NAME` rule out a tagged union."""

    type: str
    text: str | None = None
    provider_metadata: _ProviderMetadata | None = None
    media_type: str | None = None
    url: str | None = None
    filename: str | None = None
    provider_reference: JsonObject | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    state: str | None = None
    input: Any = None
    output: Any = None
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: _Approval | None = None
    call_provider_metadata: _ProviderMetadata | None = None
    result_provider_metadata: _ProviderMetadata | None = None
    # The content of a `steering-message`.
    parts: "list[_Part] | None" = None


class _Message(RequestStruct):
    role: Literal["system", "user", "assistant"]
    parts: list[_Part]
    id: str | None = None


class ChatRequestBody(RequestStruct, rename="camel"):
    messages: list[_Message]
    id: Name | None = None
    trigger: str | None = None
    message_id: str | None = None
    user: Annotated[str, Meta(max_length=512)] | None = None
    # The AI SDK's name for `systemPrompt`.
    system: str | None = None

    @property
    def is_regeneration(self) -> bool:
        return self.trigger == "regenerate-message"

    def find_continued_index(self) -> int | None:
        """Returns the index of the assistant message to which the client appends the response."""
        indexes = (i for i, message in enumerate(self.messages) if message.id == self.message_id)
        index = len(self.messages) - 1
        if self.message_id is not None:
            index = next(indexes, index)
        is_continued = index >= 0 and self.messages[index].role == "assistant"
        return index if is_continued and not self.is_regeneration else None


_NO_METADATA: Final = _GatewayMetadata()


def parse_chat_request(
    values: JsonObject, builder: RequestBuilder
) -> tuple[ChatRequestBody, UiResponseEncoder]:
    body = validate_body(values, ChatRequestBody, {})
    parse_body_options(values, builder, "the transport's `body`")
    if body.system:
        builder.fields.setdefault("systemPrompt", body.system)
    builder.compat_options.can_withdraw_calls = True
    parser = _HistoryParser(builder)
    parse_items("messages", body.messages, parser.parse_message)
    index = body.find_continued_index()
    continued = None if index is None else body.messages[index]
    encoder = UiResponseEncoder(
        builder.fields["model"],
        continued.id if continued else None,
        parser.call_ids,
        parser.documents,
    )
    if continued:
        encoder.provider_call_ids = {
            part.tool_call_id: part.tool_call_id
            for part in continued.parts
            if part.provider_executed and part.tool_call_id
        }
    return body, encoder


def _get_metadata(metadata: _ProviderMetadata | None) -> _GatewayMetadata:
    return (metadata and metadata.gateway) or _NO_METADATA


def _get_envelope(metadata: _ProviderMetadata | None) -> SignatureEnvelope | None:
    signature = metadata and metadata.gateway and metadata.gateway.signature
    return decode_signature_envelope(signature) if signature else None


def _format_tool_result(part: _Part) -> tuple[str, bool] | None:
    """Returns the text and whether it is an error, or None if the call has no result yet."""
    if part.state == "output-available":
        return part.output if type(part.output) is str else dump_json(part.output), False
    if part.state == "output-error":
        return part.error_text or "", True
    approval = part.approval or _Approval()
    if part.state == "output-denied" or approval.approved is False:
        return f"{_DENIED_TEXT} {approval.reason}" if approval.reason else _DENIED_TEXT, True
    return None


class _HistoryParser:
    def __init__(self, builder: RequestBuilder) -> None:
        self.call_ids: set[str] = set()
        # The media type and name of each input document, by `Citation.document_index`.
        self.documents: list[tuple[str, str | None]] = []
        self._builder = builder
        # The current step's calls. Their results follow the step's last block.
        self._step_calls: list[_Part] = []
        self._incomplete_call: _Part | None = None

    def parse_message(self, message: _Message) -> None:
        if message.role == "assistant":
            parse_items("parts", message.parts, self._parse_assistant_part)
            self._end_step()
        elif message.role == "user":
            self._add_user_message(message.parts)
        else:
            texts = (part.text or "" for part in message.parts if part.type == "text")
            self._builder.add_system_message("".join(texts))

    def _add_user_message(self, parts: list[_Part]) -> None:
        blocks: list[JsonObject] = []
        parse_items("parts", parts, partial(self._parse_user_part, blocks))
        is_plain_text = len(blocks) == 1 and blocks[0]["type"] == "text"
        self._builder.add_user_message(blocks[0]["text"] if is_plain_text else blocks)

    def _parse_user_part(self, blocks: list[JsonObject], part: _Part) -> None:
        if part.type == "text":
            blocks.append({"type": "text", "text": require_field(part.text, "text")})
        elif part.type == "file":
            blocks.append(block := _build_file_block(part))
            if block["type"] == "document":
                self.documents.append((block["mimeType"], part.filename))
        elif not part.type.startswith("data-"):
            raise build_unsupported_type_error(
                "A user's part", part.type, "Send `text` and `file` parts."
            )

    def _parse_assistant_part(self, part: _Part) -> None:
        """Sources, data parts and unknown types are for display, and are not sent to a model."""
        builder, kind = self._builder, part.type
        if kind == "text":
            text = part.text or require_field(part.text, "text")
            metadata = part.provider_metadata
            builder.add_assistant_text(text, _get_envelope(metadata) if metadata else None)
        elif kind == "step-start":
            self._end_step()
        elif kind == "dynamic-tool" or kind.startswith("tool-"):
            self._parse_tool_part(part)
        elif kind == "reasoning":
            builder.add_thinking(part.text or "", _get_envelope(part.provider_metadata))
        elif kind == "custom":
            if envelope := _get_envelope(part.provider_metadata):
                builder.add_envelope_block(envelope)
        elif kind == "file":
            self._parse_generated_file(part)
        elif kind == "steering-message":
            self._end_step()
            self._add_user_message(part.parts or [])

    def _parse_generated_file(self, part: _Part) -> None:
        media = _build_file_block(part)
        if data := media.get("data"):
            media["data"] = data = remove_data_url_header(data)
        if envelope := _get_envelope(part.provider_metadata):
            self._builder.add_envelope_block(envelope, data)
        else:
            media.pop("citations", None)
            self._builder.add_atomic_block(media | {"type": "file"})

    def _parse_tool_part(self, part: _Part) -> None:
        self.call_ids.add(part.tool_call_id or require_field(part.tool_call_id, "toolCallId"))
        if part.provider_executed:
            metadata = (part.call_provider_metadata, part.result_provider_metadata)
            envelopes = list(filter(None, map(_get_envelope, metadata)))
            for envelope in envelopes:
                self._builder.add_envelope_block(envelope)
            if not envelopes:
                self._builder.add_warning(PROVIDER_CALL_OMITTED_WARNING)
        elif part.result_provider_metadata and (
            _get_metadata(part.result_provider_metadata).is_incomplete
        ):
            self._incomplete_call = part
        elif part.state != "input-streaming":
            self._add_tool_call(part)

    def _add_tool_call(self, part: _Part) -> None:
        name = part.type[5:] if part.type.startswith("tool-") else part.tool_name
        self._builder.add_tool_call(
            part.tool_call_id or "",
            name or require_field(name, "toolName"),
            part.input if type(part.input) is dict else {},
            _get_envelope(part.call_provider_metadata) if part.call_provider_metadata else None,
        )
        self._step_calls.append(part)

    def _end_step(self) -> None:
        # Without this error result, the client's automatic request would repeat the truncation.
        if self._incomplete_call and not self._step_calls:
            self._add_tool_call(self._incomplete_call)
        for part in self._step_calls:
            if result := _format_tool_result(part):
                self._builder.add_tool_result(part.tool_call_id or "", *result)
        self._step_calls, self._incomplete_call = [], None


def _build_file_block(part: _Part) -> JsonObject:
    if part.provider_reference:
        raise build_unsupported_error("`providerReference`", NO_FILES_MESSAGE)
    media_type = part.media_type or ""
    # The AI SDK also accepts a top-level type, as `image` or `image/*`.
    is_specific = "/" in media_type and "*" not in media_type
    return build_media_block(
        get_media_kind(media_type),
        require_field(part.url, "url"),
        part.filename,
        media_type if is_specific else "",
        citations=bool(_get_metadata(part.provider_metadata).citations),
    )
