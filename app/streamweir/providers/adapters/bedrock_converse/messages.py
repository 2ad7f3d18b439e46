"""Converse's `messages`, whose roles must alternate."""

import base64
import re
from collections.abc import Collection
from typing import Final, assert_never

from streamweir.providers.adapters.anthropic_messages.references import reject_output_schema
from streamweir.providers.adapters.bedrock_converse.dialects import ConverseDialect
from streamweir.providers.adapters.bedrock_converse.provider_blocks import restore_citations
from streamweir.providers.encoding.normalized_messages import (
    ERROR_PREFIX,
    AssistantPart,
    InputPart,
    MediaPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.wire import JsonObject

DOCUMENT_CAPTION_TEXT: Final = "(The document is attached.)"
# An assistant turn between tool results and content that the model rejects in their message.
RESULT_SEPARATOR_TEXT: Final = "I have received the tool results."

_OFFICE_TYPE: Final = "application/vnd.openxmlformats-officedocument"
# Converse's `format` for each media type.
FILE_FORMATS: Final = {
    **{f"image/{name}": name for name in ("png", "jpeg", "gif", "webp")},
    "application/pdf": "pdf",
    "application/msword": "doc",
    f"{_OFFICE_TYPE}.wordprocessingml.document": "docx",
    "application/vnd.ms-excel": "xls",
    f"{_OFFICE_TYPE}.spreadsheetml.sheet": "xlsx",
}
_RECORDING_FORMATS: Final = {
    **{f"video/{name}": name for name in ("mp4", "webm", "mpeg", "mpg", "mov", "wmv")},
    "video/x-matroska": "mkv",
    "video/quicktime": "mov",
    "video/x-flv": "flv",
    "video/x-ms-wmv": "wmv",
    "video/3gpp": "three_gp",
    **{
        f"audio/{name}": name
        for name in ("mp3", "opus", "wav", "aac", "flac", "mp4", "ogg", "m4a", "pcm", "webm")
    },
    "audio/mpeg": "mp3",
    "audio/x-wav": "wav",
    "audio/wave": "wav",
    "audio/x-aac": "aac",
    "audio/x-flac": "flac",
    "audio/x-m4a": "m4a",
    "audio/x-matroska": "mka",
    "audio/l16": "pcm",
}
_BASE64: Final = re.compile(r"[A-Za-z0-9+/]+={0,2}")
_INVALID_NAME_CHARACTERS: Final = re.compile(r"[^A-Za-z0-9()\[\]-]+")
# Converse allows 200 characters, including the suffix that makes a name unique.
_MAX_NAME_LENGTH: Final = 180


class MessageEncoder:
    """`system_tools` are those of this request. Converse rejects the calls of any other."""

    def __init__(
        self, plan: RequestPlan, dialect: ConverseDialect, system_tools: Collection[str]
    ) -> None:
        self._plan, self._dialect, self._system_tools = plan, dialect, system_tools
        self._messages: list[JsonObject] = []
        # The content of the last message, if it is the user's.
        self._user_content: list[JsonObject] | None = None
        self._documents: list[tuple[MediaPart, JsonObject]] = []
        self._document_names: set[str] = set()
        self._system_call_ids: set[str] = set()
        # Whether the last message has a document outside its tool results.
        self._has_document = False
        # The tools that the conversation calls, as an ordered set.
        self.called_tools: dict[str, None] = {}

    def encode_messages(self) -> list[JsonObject]:
        history = self._plan.history
        for turn in history.turns:
            if turn.role == "user":
                self._add_user_parts(turn.parts)
            elif content := self._encode_assistant_blocks(turn.blocks):
                self._add_assistant_message(content)
                if turn.calls:
                    self._add_tool_results(turn.calls)
        self._add_document_caption()
        has_citations = any(part.citations for part, _ in self._documents)
        if has_citations and self._dialect.has_anthropic_fields:
            self._enable_citations()
        if self._user_content is None:
            self._repair_prefill()
        return self._messages

    def _add_assistant_message(self, content: list[JsonObject]) -> None:
        self._add_document_caption()
        if self._user_content is None and self._messages:
            self._messages[-1]["content"] += content
        else:
            self._messages.append({"role": "assistant", "content": content})
        self._user_content = None

    def _add_user_parts(self, parts: list[InputPart]) -> None:
        if self._user_content and "toolResult" in self._user_content[0]:
            siblings = self._dialect.result_siblings
            if any(part.type not in siblings for part in parts):
                self._add_assistant_message([{"text": RESULT_SEPARATOR_TEXT}])
        if self._user_content is None:
            self._user_content = []
            self._messages.append({"role": "user", "content": self._user_content})
        for part in parts:
            if part.type == "text":
                self._user_content.append({"text": part.text})
            else:
                self._user_content.append(self._encode_media(part))
                self._has_document |= part.type == "document"

    def _add_document_caption(self) -> None:
        """Converse rejects a message that has a document but no text."""
        if self._has_document and self._user_content is not None:
            self._has_document = False
            if not any("text" in block for block in self._user_content):
                self._user_content.append({"text": DOCUMENT_CAPTION_TEXT})

    def _repair_prefill(self) -> None:
        """A prefill must not contain thinking or end in whitespace."""
        text_holders = filter(None, map(_find_text_holder, self._messages[-1]["content"]))
        texts = [text_holder["text"] for text_holder in text_holders]
        if texts:
            self._messages[-1]["content"] = [{"text": "".join(texts).rstrip()}]
        else:
            self._messages.pop()

    def _encode_assistant_blocks(self, blocks: list[AssistantPart]) -> list[JsonObject]:
        content: list[JsonObject] = []
        for block in blocks:
            match block.type:
                case "toolCall":
                    self.called_tools[block.name] = None
                    call = {"toolUseId": block.id, "name": block.name, "input": block.arguments}
                    content.append({"toolUse": call})
                case "text":
                    if block.signature:
                        content.append(self._encode_cited_text(block.text, block.signature))
                    elif not block.text.isspace():
                        content.append({"text": block.text})
                    elif content and (previous_text := _find_text_holder(content[-1])):
                        # Converse rejects a blank block, such as the space after a cited sentence.
                        previous_text["text"] += block.text
                case "thinking":
                    # Converse decodes redacted thinking, and the client may have forged it.
                    if not block.redacted or _BASE64.fullmatch(block.signature or ""):
                        content.append({"reasoningContent": _encode_thinking(block)})
                case "provider":
                    if self._is_replayable(block.value):
                        content.append(block.value)
                case "file":
                    raise AssertionError("`supports_assistant_files` is False.")
                case _:
                    assert_never(block)
        return content

    def _encode_cited_text(self, text: str, signature: str) -> JsonObject:
        if citations := restore_citations(signature, len(self._documents)):
            return {"citationsContent": {"content": [{"text": text}], "citations": citations}}
        return {"text": text}

    def _is_replayable(self, block: JsonObject) -> bool:
        if call := block.get("toolUse"):
            if call["name"] in self._system_tools:
                self._system_call_ids.add(call["toolUseId"])
            return call["name"] in self._system_tools
        result = block.get("toolResult")
        return result is None or result["toolUseId"] in self._system_call_ids

    def _add_tool_results(self, calls: list[ToolCallPart]) -> None:
        results: list[JsonObject] = []
        self._user_content = results
        self._messages.append({"role": "user", "content": results})
        separate_parts: list[InputPart] = []
        for call in calls:
            content = [{"text": call.result}]
            if call.result_parts:
                content = self._encode_result_parts(call, separate_parts)
            result: JsonObject = {"toolUseId": call.id, "content": content}
            if self._dialect.has_result_status:
                result["status"] = "error" if call.is_error else "success"
            elif call.is_error and "text" in content[0]:
                content[0] = {"text": ERROR_PREFIX + content[0]["text"]}
            elif call.is_error:
                content.insert(0, {"text": ERROR_PREFIX + call.result})
            results.append({"toolResult": result})
        if separate_parts:
            self._add_user_parts(separate_parts)

    def _encode_result_parts(
        self, call: ToolCallPart, separate_parts: list[InputPart]
    ) -> list[JsonObject]:
        """Appends to `separate_parts` the media that the result cannot hold."""
        media_kinds = self._dialect.result_media if self._plan.rules.media_in_results else ()
        content: list[JsonObject] = []
        for part in call.result_parts or ():
            if part.type == "text":
                content.append({"text": part.text})
            elif part.type in media_kinds:
                content.append(self._encode_media(part))
            elif part.type in ("audio", "video") and part.mime_type not in _RECORDING_FORMATS:
                self._plan.add_warning(
                    f"A tool result's {part.type} was left out", "cannot read it"
                )
            else:
                separate_parts += [TextPart(call.format_attachment_caption()), part]
        return content or [{"text": call.result}]

    def _encode_media(self, part: MediaPart) -> JsonObject:
        media_format = "txt" if part.text else _find_format(part, self._plan)
        fields: JsonObject = {"format": media_format, "source": {"bytes": part.data}}
        if part.type != "document":
            return {part.type: fields}
        fields["name"] = self._create_document_name(part.name)
        if part.text:
            fields["source"] = {"bytes": base64.b64encode(part.text.encode()).decode()}
        self._documents.append((part, fields))
        return {"document": fields}

    def _enable_citations(self) -> None:
        """Claude requires citations on all documents or none, and rejects them with a schema."""
        reject_output_schema(self._plan)
        for part, fields in self._documents:
            fields["citations"] = {"enabled": True}
            if part.text:
                # Bedrock rejects citations on a text document that is sent as bytes.
                fields["source"] = {"text": part.text}

    def _create_document_name(self, filename: str | None) -> str:
        """Converse requires a name that is unique in the conversation."""
        base_name = _INVALID_NAME_CHARACTERS.sub(" ", (filename or "")[:_MAX_NAME_LENGTH]).strip()
        number = len(self._document_names) + 1
        name = base_name or f"Document {number}"
        while name in self._document_names:
            name, number = f"{base_name or 'Document'} ({number})", number + 1
        self._document_names.add(name)
        return name


def _find_text_holder(block: JsonObject) -> JsonObject | None:
    """Returns the object in an assistant's block that has its `text`, if it is a text block."""
    if "citationsContent" in block:
        text_holder: JsonObject = block["citationsContent"]["content"][0]
        return text_holder
    return block if "text" in block else None


def _find_format(part: MediaPart, plan: RequestPlan) -> str:
    formats = FILE_FORMATS if part.type in ("image", "document") else _RECORDING_FORMATS
    if part.mime_type not in formats:
        known_types = (name for name in formats if name.startswith(part.mime_type[:5]))
        raise plan.build_unsupported_error(
            part.type,
            f"cannot read {part.mime_type[:100]}",
            f"Convert it to one of {', '.join(known_types) or 'the formats of Converse'}",
        )
    return formats[part.mime_type]


def _encode_thinking(block: ThinkingPart) -> JsonObject:
    if block.redacted:
        return {"redactedContent": block.signature}
    return {"reasoningText": {"text": block.text, "signature": block.signature}}
