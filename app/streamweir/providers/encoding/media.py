"""Normalizes input files, and validates them against the model's rules."""

import base64
import re
from typing import Final

from streamweir.common.base64_text import decode_base64
from streamweir.common.data_urls import (
    parse_data_url_header,
)
from streamweir.providers.encoding.normalized_messages import (
    HistoryRules,
    InputPart,
    MediaPart,
    TextPart,
)
from streamweir.settings.catalog import ModelRules
from streamweir.stream import File, Media
from streamweir.stream.messages import MediaKind

_MEDIA_TYPE_ALIASES: Final = {"image/jpg": "image/jpeg"}
_BASE64: Final = re.compile(r"[A-Za-z0-9+/_=-]*")
TEXT_TYPE_PREFIXES: Final = ("text/", "application/json", "application/xml", "application/yaml")
_KINDS: Final[tuple[MediaKind, ...]] = ("image", "audio", "video")
_COMMON_IMAGE_TYPES: Final = ("image/png", "image/jpeg", "image/webp", "image/gif")
_COMMON_AUDIO_TYPES: Final = ("audio/wav", "audio/mpeg")
_PREFIX_CHARS: Final = 32
_SIGNATURES: Final = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/heic": rb"....ftyphei[cx]",
    "image/avif": rb"....ftypavi[fs]",
    "image/svg+xml": rb"<svg\s",
    "application/pdf": rb"%PDF-",
}
_MEDIA_TYPES: Final = tuple(_SIGNATURES)
_SIGNATURE_PATTERN: Final = re.compile(b"(%b)" % b")|(".join(_SIGNATURES.values()), re.DOTALL)


class UnsupportedMediaError(Exception):
    """The message states the cause and the fix. The caller prefixes the block's path."""


def detect_media_type(data: str, *, is_text: bool = False) -> str | None:
    """Returns None for an unknown signature. `is_text` says that `data` is declared as text."""
    try:
        prefix = decode_base64(data[:_PREFIX_CHARS])
    except ValueError:
        return None
    # A text file may begin with an ASCII signature such as `%PDF-`.
    if is_text and prefix.isascii() and b"\0" not in prefix:
        return None
    match = _SIGNATURE_PATTERN.match(prefix)
    return _MEDIA_TYPES[match.lastindex - 1] if match and match.lastindex else None


def convert_media(media: Media, model_rules: ModelRules, history_rules: HistoryRules) -> InputPart:
    """A plain-text document becomes a text part, unless the target supports text documents."""
    part = _normalize_media(media)
    if part.data and part.mime_type.startswith(TEXT_TYPE_PREFIXES):
        text = _decode_text_document(part.data)
        if (
            history_rules.supports_text_documents
            and "document" in model_rules.inputs
            and text.strip()
        ):
            return MediaPart(
                "document", "text/plain", part.name, text=text, citations=part.citations
            )
        name = f' name="{part.name}"' if part.name else ""
        return TextPart(f"<document{name}>\n{text}\n</document>")
    if part.type not in model_rules.inputs:
        noun = "audio" if part.type == "audio" else f"{part.type}s"
        raise UnsupportedMediaError(f"the model takes no {noun}. Remove it, or use another model")
    media_types = model_rules.media_types if part.type in ("image", "document") else None
    if media_types is not None and part.mime_type not in media_types:
        raise UnsupportedMediaError(
            f"it is {part.mime_type[:100]}. Convert it to one of {', '.join(media_types)}"
        )
    if part.url and (
        not history_rules.supports_media_urls
        or (part.type == "document" and not history_rules.supports_document_urls)
        or (part.type == "audio" and not history_rules.supports_audio_urls)
    ):
        raise UnsupportedMediaError(
            f"the host takes no {part.type} by `url`. Send it as base64 `data`"
        )
    return part


def convert_file(
    file: File, model_rules: ModelRules, history_rules: HistoryRules
) -> InputPart | None:
    """Converts a generated file to input. Returns None if the model cannot read it."""
    if not (file.data or file.url):
        return None
    media = Media.model_construct(
        type="document",
        mime_type=file.mime_type,
        data=file.data,
        url=None if file.data else file.url,
        name=file.name,
    )
    try:
        part = convert_media(media, model_rules, history_rules)
    except UnsupportedMediaError:
        return None
    # A provider would reject every later request for a format that it cannot parse.
    if part.type == "document" and not (part.text or part.mime_type == "application/pdf"):
        return None
    if part.type == "audio" and part.mime_type not in _COMMON_AUDIO_TYPES:
        return None
    is_unusual_image = part.type == "image" and part.mime_type not in _COMMON_IMAGE_TYPES
    return None if is_unusual_image and model_rules.media_types is None else part


def _infer_kind(mime_type: str, declared_kind: MediaKind) -> MediaKind:
    default_kind = "document" if declared_kind == "image" else declared_kind
    return next((kind for kind in _KINDS if mime_type.startswith(f"{kind}/")), default_kind)


def _normalize_media(media: Media) -> MediaPart:
    mime_type = media.mime_type.partition(";")[0].strip().lower()
    part = MediaPart(
        _infer_kind(mime_type, media.type),
        _MEDIA_TYPE_ALIASES.get(mime_type, mime_type),
        media.name,
        media.detail,
        citations=bool(media.citations),
    )
    source = media.data or media.url or ""
    if header := parse_data_url_header(source):
        source = source[header.payload_offset :]
        if not (header.is_base64 and source):
            raise UnsupportedMediaError("its data URL must be of the form data:TYPE;base64,DATA")
    elif media.url:
        # The provider would read a `gs:` or `file:` URL with the operator's permissions.
        if not source[:8].lower().startswith(("https://", "http://")):
            raise UnsupportedMediaError("its `url` must start with https:// or http://")
        part.url = source
        return part
    # The `base64` command wraps its lines, and providers reject line breaks.
    part.data = "".join(source.split()) if "\n" in source else source
    # A prefix is enough to detect a path or URL, and a full scan would block the event loop.
    if not _BASE64.fullmatch(part.data, 0, 1024):
        raise UnsupportedMediaError("its `data` must be the file's bytes in base64")
    _correct_media_type(part)
    return part


def _correct_media_type(part: MediaPart) -> None:
    """Providers reject a file whose declared type contradicts its bytes."""
    detected_type = detect_media_type(
        part.data, is_text=part.mime_type.startswith(TEXT_TYPE_PREFIXES)
    )
    if detected_type is None or detected_type == part.mime_type:
        return
    part.mime_type = detected_type
    part.type = _infer_kind(detected_type, "document")
    # OpenAI infers a document's format from its file name.
    if part.type == "document" and part.name and not part.name.lower().endswith(".pdf"):
        part.name += ".pdf"


def _decode_text_document(data: str) -> str:
    try:
        return base64.b64decode(data, validate=True).decode("utf-8-sig")
    except ValueError:
        raise UnsupportedMediaError(
            "as a text document, its `data` must be base64 of UTF-8"
        ) from None
