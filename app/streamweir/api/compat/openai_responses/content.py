"""Translates the content parts of a Responses message or tool output."""

from typing import Any, Final

from streamweir.api.compat.openai_common import InputAudio, build_audio_block
from streamweir.api.compat.request_builder import Content, RequestBuilder
from streamweir.api.compat.request_schema import (
    NO_FILES_MESSAGE,
    CacheableStruct,
    RequestStruct,
    build_media_block,
    build_unsupported_error,
    build_unsupported_type_error,
    require_field,
    validate_body,
)
from streamweir.stream.wire import JsonObject

_TEXT_PART_TYPES: Final = ("input_text", "output_text", "text", "refusal")
_MEDIA_KINDS: Final = {
    "input_image": "image",
    "input_file": "document",
    "input_audio": "audio",
    "input_video": "video",
}


class Part(CacheableStruct, kw_only=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    filename: str | None = None
    detail: str | None = None
    audio_url: str | None = None
    video_url: str | None = None
    input_audio: InputAudio | None = None


class _ToolOutput(RequestStruct):
    output: str | list[Part] | None


def parse_tool_output(builder: RequestBuilder, output: Any) -> Content:
    if type(output) is str:
        return output
    return parse_content(builder, validate_body({"output": output}, _ToolOutput, {}).output)


def parse_content(builder: RequestBuilder, content: str | list[Part] | None) -> Content:
    if isinstance(content, list):
        return [_parse_part(builder, part) for part in content]
    return content or ""


def _parse_part(builder: RequestBuilder, part: Part) -> JsonObject:
    if part.type in _TEXT_PART_TYPES:
        source = require_field(part.refusal or part.text, "text")
        block: JsonObject = {"type": "text", "text": source}
    elif part.type == "input_audio" and part.input_audio:
        source, block = part.input_audio.data, build_audio_block(part.input_audio)
    elif (kind := _MEDIA_KINDS.get(part.type)) is None:
        raise build_unsupported_type_error("A part", part.type, "Send text, media and files.")
    else:
        urls = (part.image_url, part.file_data, part.file_url, part.audio_url, part.video_url)
        if not (source := next(filter(None, urls), "")):
            raise build_unsupported_error("A file without data or a URL", NO_FILES_MESSAGE)
        block = build_media_block("image" if part.image_url else kind, source, part.filename)
        block["detail"] = part.detail
    builder.add_content_cache_marker(part, source)
    return block
