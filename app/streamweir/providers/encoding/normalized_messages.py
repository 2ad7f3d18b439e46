"""A conversation after repair. A tool call contains its result, so the two are always paired."""

from collections.abc import Callable
from typing import ClassVar, Final, Literal, TypeVar

from msgspec import DecodeError, Struct
from msgspec.json import Decoder

from streamweir.common.data_urls import (
    build_data_url,
)
from streamweir.providers.encoding.tool_identifiers import CallIdRule
from streamweir.stream.messages import AssistantTurn, AtomicBlock, MediaKind
from streamweir.stream.wire import JsonObject

SignatureT = TypeVar("SignatureT")

# Marks a failed call's result in the APIs that have no error flag.
ERROR_PREFIX: Final = "Error: "
INTERRUPTED_STOP_REASONS: Final = ("error", "aborted")
INCOMPLETE_STOP_REASONS: Final = (*INTERRUPTED_STOP_REASONS, "length")


class HistoryRules(Struct, frozen=True):
    """The constraints on a conversation that differ between APIs."""

    call_id_rule: CallIdRule
    requires_user_first: bool = False
    supports_text_documents: bool = False
    # Whether the provider fetches any file by URL.
    supports_media_urls: bool = True
    supports_document_urls: bool = True
    supports_audio_urls: bool = False
    # Whether the provider resolves a URL to a file in the operator's account.
    is_account_url: Callable[[str], bool] | None = None
    supports_document_citations: bool = False
    # Whether an assistant turn may hold a file. Otherwise the file follows in a user turn.
    supports_assistant_files: bool = False
    accepts_unsigned_thinking: bool = False
    has_text_signatures: bool = False
    # Whether cited text is a block of its own, so that the text between two can be blank.
    splits_cited_text: bool = False
    # The position at which the API rejects thinking even in a complete turn: as the last block, or
    # as the only block.
    rejected_thinking_position: Literal["last", "alone"] | None = None
    # Whether a turn's last, empty thinking block may hold the signature of an earlier one.
    has_late_signatures: bool = False
    # Converts a block that the target generated to the API's form, or returns None to omit it.
    # The client can forge any field of the block.
    restore_block: Callable[[AtomicBlock], JsonObject | None] | None = None
    # Whether a provider tool's call and result are each rejected without the other.
    pairs_provider_calls: bool = False
    # The raw stop reasons of a turn that the provider continues when it is sent back last.
    pause_reasons: tuple[str, ...] = ()
    # A client's tool with one of these names is renamed in a request with provider tools.
    reserved_tool_names: frozenset[str] = frozenset()

    def is_paused(self, message: AssistantTurn) -> bool:
        return (
            message.raw_stop_reason in self.pause_reasons
            and message.stop_reason not in INTERRUPTED_STOP_REASONS
        )


class TextPart(Struct, gc=False):
    type: ClassVar[Literal["text"]] = "text"
    text: str
    # Also holds the citations of the text, for an API that needs them back.
    signature: str | None = None


class ThinkingPart(Struct, gc=False):
    type: ClassVar[Literal["thinking"]] = "thinking"
    text: str
    signature: str | None
    redacted: bool


class MediaPart(Struct, gc=False):
    """Has exactly one of `data` (base64), `url` and, for a plain-text document, `text`."""

    type: MediaKind
    mime_type: str
    name: str | None
    detail: str | None = None
    data: str = ""
    url: str = ""
    text: str = ""
    citations: bool = False

    def to_url(self) -> str:
        return self.url or build_data_url(self.mime_type, self.data)

    def get_filename(self) -> str:
        return self.name or f"document.{self.mime_type.partition('/')[2]}"


InputPart = TextPart | MediaPart


class ToolCallPart(Struct, gc=False):
    type: ClassVar[Literal["toolCall"]] = "toolCall"
    id: str
    name: str
    arguments: JsonObject
    signature: str | None
    # The part of a Responses id after `|`. Empty unless the target generated the call.
    item_id: str
    # The result's text, which is never empty.
    result: str
    is_error: bool
    # Only for a result with an attachment: its text and attachments, in order.
    result_parts: list[InputPart] | None = None

    def list_attachments(self) -> list[MediaPart]:
        return [part for part in self.result_parts or () if part.type != "text"]

    def format_attachment_caption(self) -> str:
        """For an attachment that is sent in a separate message from the result."""
        return f"Attached to the result of {self.id}:"


class ProviderPart(Struct, gc=False):
    """A block that the target generated. `value` is the result of `HistoryRules.restore_block`."""

    type: ClassVar[Literal["provider"]] = "provider"
    value: JsonObject


class FilePart(Struct, gc=False):
    """A generated file, only for an API with `HistoryRules.supports_assistant_files`."""

    type: ClassVar[Literal["file"]] = "file"
    media: MediaPart


AssistantPart = TextPart | ThinkingPart | ToolCallPart | ProviderPart | FilePart


class NormalizedUserTurn(Struct, gc=False):
    role: ClassVar[Literal["user"]] = "user"
    parts: list[InputPart]


class NormalizedAssistantTurn(Struct, gc=False):
    role: ClassVar[Literal["assistant"]] = "assistant"
    blocks: list[AssistantPart]
    calls: list[ToolCallPart]
    is_paused: bool = False


NormalizedTurn = NormalizedUserTurn | NormalizedAssistantTurn


def join_text_parts(parts: list[InputPart]) -> str:
    return "\n\n".join([part.text for part in parts if part.type == "text"])


def decode_signature(signature: str | None, decoder: Decoder[SignatureT]) -> SignatureT | None:
    """Decodes a JSON signature. Returns None if it is malformed, since clients supply it."""
    if not signature:
        return None
    try:
        return decoder.decode(signature)
    except (DecodeError, RecursionError, UnicodeError):
        return None
