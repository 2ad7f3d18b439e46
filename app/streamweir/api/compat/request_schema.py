"""Request validation, rejection messages and fields shared by all inbound protocols."""

import mimetypes
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Final, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from streamweir.common.data_urls import parse_data_url_header
from streamweir.common.errors import GatewayError
from streamweir.stream.arguments import decode_arguments
from streamweir.stream.wire import JsonObject

Value = TypeVar("Value")

MAX_TOKEN_LIMIT: Final = 2**31 - 1

Name = Annotated[str, Meta(min_length=1, max_length=512)]
TokenLimit = Annotated[int, Meta(ge=1, le=MAX_TOKEN_LIMIT)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

NO_FILES_MESSAGE: Final = "The gateway stores no files. Send the file's data or URL."
NEEDS_PASSTHROUGH_MESSAGE: Final = "Only a request that is passed through to its vendor can use it."
UNKNOWN_TOOL_MESSAGE: Final = (
    f"It has no equivalent at other providers. {NEEDS_PASSTHROUGH_MESSAGE}"
)
NO_MODERATION_MESSAGE: Final = "The gateway does not moderate."
PROVIDER_CALL_OMITTED_WARNING: Final = (
    "An earlier call of a tool that the provider runs was not sent."
)
NO_LOGPROBS_MESSAGE: Final = "Log probabilities are not forwarded."

_MIME_TYPE: Final = re.compile(r"[\w.+-]+/[\w.+-]+")
_DEFAULT_MIME_TYPES: Final = {
    "image": "image/jpeg",
    "document": "application/pdf",
    "audio": "audio/wav",
    "video": "video/mp4",
}
_MAX_SMALL_ARGUMENTS_LENGTH: Final = 200
_decode_object: Final = msgspec.json.Decoder(JsonObject).decode


class RequestStruct(Struct, gc=False):
    """Part of a request. Unknown fields are ignored, and clients send null for any of them."""

    def __post_init__(self) -> None:
        """Lets other threads take the GIL during `msgspec.convert` of a large request."""


class CacheMarker(RequestStruct):
    ttl: str | None = None


class CacheableStruct(RequestStruct):
    cache_control: CacheMarker | None = None
    prompt_cache_breakpoint: CacheMarker | None = None


class CompatRequestBody(RequestStruct, kw_only=True):
    model: Name
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    cache_control: CacheMarker | None = None


class UnsupportedField(NamedTuple):
    """A field that is rejected unless it is null or in `allowed_values`, which have no effect."""

    reason: str
    allowed_values: tuple[Any, ...] = ()


def validate_body(
    values: JsonObject, struct_type: type[Value], unsupported_fields: Mapping[str, UnsupportedField]
) -> Value:
    for name in unsupported_fields.keys() & values.keys():
        if values[name] is not None and values[name] not in unsupported_fields[name].allowed_values:
            raise build_unsupported_error(f"`{name}`", unsupported_fields[name].reason)
    try:
        return msgspec.convert(values, struct_type, strict=False)
    except msgspec.ValidationError as error:
        reason, separator, path = str(error).rpartition(" - at `$.")
        message = f"`{path} is not valid: {reason[:200]}." if separator else f"{path[:200]}."
        raise GatewayError("invalid_request", message) from None


def matches_schema(values: JsonObject, struct_type: type) -> bool:
    """Whether `validate_body` would accept `values`, which a client will send back."""
    try:
        validate_body(values, struct_type, {})
    except GatewayError:
        return False
    return True


def build_unsupported_error(subject: str, reason: str) -> GatewayError:
    return GatewayError("invalid_request", f"{subject} is not supported. {reason}")


def build_unsupported_type_error(subject: str, kind: str | None, reason: str) -> GatewayError:
    return build_unsupported_error(f"{subject} of type {(kind or '')[:64]!r}", reason)


def require_field(value: Value | None, name: str) -> Value:
    if value is None:
        raise GatewayError("invalid_request", f"`{name}` is required.")
    return value


def collect_fields(struct: RequestStruct, names: Iterable[str]) -> JsonObject:
    """Returns the fields in `names` that are not null."""
    return {name: value for name in names if (value := getattr(struct, name)) is not None}


def add_system_tags(text: str) -> str:
    """Marks a system message that is sent as user text."""
    return f"<system>\n{text}\n</system>"


def normalize_stop_sequences(stop: str | list[str] | None) -> list[str] | None:
    return list(filter(None, [stop] if isinstance(stop, str) else stop or ())) or None


def parse_call_arguments(arguments: Any) -> JsonObject | None:
    """Returns None for text that is not a complete JSON object, which marks a truncated call."""
    if type(arguments) is not str:
        return arguments if isinstance(arguments, dict) else {}
    # An agent resends all its calls on every turn, and a small flat object needs no limit checks.
    is_small = len(arguments) <= _MAX_SMALL_ARGUMENTS_LENGTH and arguments.count(",") < 8
    if is_small and arguments.count("{") == 1 and "[" not in arguments:
        try:
            return _decode_object(arguments)
        except msgspec.DecodeError:
            pass
    return decode_arguments(arguments)


def get_media_kind(mime_type: str) -> str:
    kind = mime_type.partition("/")[0].lower()
    return kind if kind in _DEFAULT_MIME_TYPES else "document"


def build_media_block(
    kind: str, source: str, name: str | None = None, mime_type: str = "", *, citations: bool = False
) -> JsonObject:
    """`source` is a URL, a data URL or bare base64. A `document` may prove to be audio or video."""
    header = parse_data_url_header(source)
    is_url = ":" in source[:16] and header is None
    if header and (match := _MIME_TYPE.match(header.mime_type)):
        mime_type = match[0]
    elif not mime_type:
        extension = (source.partition("?")[0] if is_url else name or "").rpartition(".")[2]
        # Newer versions of `guess_type` raise on a name that looks like a malformed URL.
        file_name = f"file.{extension}" if extension.isalnum() else "file"
        guessed_type = mimetypes.guess_type(file_name)[0] or ""
        # A URL's extension is often that of the script that serves the file, such as `.php`.
        if kind == "document":
            is_plausible = guessed_type.startswith("image/") if is_url else bool(guessed_type)
        else:
            is_plausible = guessed_type.startswith(f"{kind}/")
        mime_type = guessed_type if is_plausible else _DEFAULT_MIME_TYPES[kind]
    if kind == "document" and mime_type.startswith(("audio/", "video/")):
        kind = get_media_kind(mime_type)
    block = {"type": kind, "mimeType": mime_type, "url" if is_url else "data": source, "name": name}
    return {**block, "citations": True} if citations and kind == "document" else block
