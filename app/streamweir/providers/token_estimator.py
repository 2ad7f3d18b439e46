"""Token estimates for when a provider reports no count, and upper bounds for reservations."""

import string
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, assert_never, get_args

from streamweir.common.data_urls import (
    get_payload_offset,
    is_data_url,
)
from streamweir.common.offload import (
    count_json_bytes,
    count_utf8_bytes,
    is_large_request,
    run_in_worker_thread,
)
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.encoding.media import TEXT_TYPE_PREFIXES, detect_media_type
from streamweir.providers.encoding.passthrough_request import get_request_source
from streamweir.providers.pdf import PdfSize, measure_pdfs
from streamweir.providers.provider import Target
from streamweir.providers.requested_tools import find_requested_tools
from streamweir.providers.token_counts import TokenCounts, parse_object
from streamweir.stream import Media, Message, StreamRequest
from streamweir.stream.messages import (
    AssistantBlock,
    File,
    MediaKind,
    ProviderData,
    ProviderToolCall,
    ProviderToolResult,
)

UNKNOWN_CONTEXT_WINDOW: Final = 1_000_000
_MEDIA_BLOCK_TYPES: Final = frozenset({*get_args(MediaKind), "file"})
_BYTES_PER_TOKEN: Final = 4
_TOKENS_PER_MESSAGE: Final = 4
# A rough estimate for context management: about the tokens of a full-size image or a page.
_TOKENS_PER_FILE: Final = 1500
# Hidden reasoning is billed, so it is estimated from elapsed time. Both values underestimate it.
_FIRST_TOKEN_LATENCY_SECONDS: Final = 2
_REASONING_TOKENS_PER_SECOND: Final = 50

_MIN_SAMPLED_CHARS: Final = 4096
_SAMPLE_CHARS: Final = 256
_DENSE_CHARACTERS: Final = (string.digits + string.punctuation).encode()
# The rest of a larger provider block is taken to be a file in base64, such as a fetched PDF.
_MAX_PROVIDER_BLOCK_TEXT_BYTES: Final = 200_000
# Chat templates and the instructions for tool use are billed too.
_MAX_TEMPLATE_TOKENS: Final = 800
_MAX_TOKENS_PER_MESSAGE: Final = 16
# A document by URL, or one whose parsing exceeded a limit, is charged as at least this many pages.
_UNMEASURED_PAGE_COUNT: Final = 100
_TYPICAL_PAGE_BYTES: Final = 4096
_MIN_PAGE_BYTES: Final = 100
# Audio is 32 tokens a second, and 64 kbit/s is a low bit rate.
_RECORDING_BYTES_PER_TOKEN: Final = 250
# A recording by URL is estimated at 56,000 tokens: half an hour of audio, or 3 minutes of video.
_UNMEASURED_RECORDING_BYTES: Final = 14_000_000


class _MediaTokens(NamedTuple):
    image: int = 1500
    max_image: int = 6000
    # A page is billed as an image plus its text, and as no less than `page`.
    page: int = 2300
    max_page_image: int = 6000
    bills_page_text: bool = True


_GEMINI_MEDIA: Final = _MediaTokens(page=560, bills_page_text=False)
# At `detail: original`, an image is not scaled down.
_GPT_MEDIA: Final = _MediaTokens(max_image=36_000)
# gpt-4o-mini counts 33 times the tokens of gpt-4o for an image.
_GPT_4O_MINI_MEDIA: Final = _MediaTokens(25_500, 48_200, 25_500, 48_200)
_DEFAULT_MEDIA: Final = _MediaTokens()


def _get_media_tokens(target: Target) -> _MediaTokens:
    if "gemini" in target.model or ADAPTERS[target.provider.api].vendor_host == "gemini":
        return _GEMINI_MEDIA
    if "gpt-" in target.model:
        return _GPT_4O_MINI_MEDIA if "gpt-4o-mini" in target.model else _GPT_MEDIA
    return _DEFAULT_MEDIA


def estimate_reasoning_tokens(seconds: float) -> int:
    return max(int((seconds - _FIRST_TOKEN_LATENCY_SECONDS) * _REASONING_TOKENS_PER_SECOND), 0)


def estimate_tokens_from_bytes(size_in_bytes: int) -> int:
    return (size_in_bytes + _BYTES_PER_TOKEN - 1) // _BYTES_PER_TOKEN


@dataclass(slots=True)
class _TextSize:
    """Everything in a prompt except the content of its media."""

    message_count: int = 0
    text_bytes: int = 0
    # Added to `text_bytes` for text that has fewer than `_BYTES_PER_TOKEN` bytes per token.
    density_bytes: int = 0
    # Signatures, which hold encrypted reasoning, and tool call ids.
    opaque_bytes: int = 0
    # Counted only in the upper bound.
    embedded_file_bytes: int = 0
    media: list[Media | File] = field(default_factory=list)

    def add_text(self, text: str) -> None:
        size = length = len(text)
        if not text.isascii():
            size = count_utf8_bytes(text)
            # This makes a CJK character one token.
            self.density_bytes += (size - length) // 2
        if length >= _MIN_SAMPLED_CHARS:
            # Digits and punctuation count double. The odd step avoids aliasing with columns.
            sample = text[:: length // _SAMPLE_CHARS | 1]
            encoded = sample.encode()
            dense_count = len(encoded) - len(encoded.translate(None, _DENSE_CHARACTERS))
            self.density_bytes += length * dense_count // len(sample)
        self.text_bytes += size

    def add_messages(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self.message_count += 1
            if isinstance(message.content, str):
                self.add_text(message.content)
                continue
            for block in message.content:
                match block.type:
                    case "text":
                        self.add_text(block.text)
                    case "thinking":
                        self.add_text(block.thinking)
                    case "toolCall":
                        self.text_bytes += len(block.name) + count_json_bytes(block.arguments)
                        self.opaque_bytes += len(block.id) + len(block.raw_arguments or "")
                    case "image" | "document" | "audio" | "video":
                        self.media.append(block)
                        continue
                    case "file":
                        self.media.append(block)
                    case "providerToolCall" | "providerToolResult" | "providerData":
                        self.add_provider_block(block)
                        continue
                    case _:
                        assert_never(block)
                if block.signature:
                    self.opaque_bytes += len(block.signature)

    def add_provider_block(
        self, block: ProviderToolCall | ProviderToolResult | ProviderData
    ) -> None:
        """A signature holds the whole block, such as encrypted search results, which are input."""
        size = len(block.signature or "")
        if block.type == "providerToolCall":
            size = max(size, count_json_bytes(block.arguments))
        elif block.type == "providerToolResult":
            size = max(size, count_utf8_bytes(block.result or ""))
        self.text_bytes += len(block.name) + min(size, _MAX_PROVIDER_BLOCK_TEXT_BYTES)
        self.embedded_file_bytes += max(size - _MAX_PROVIDER_BLOCK_TEXT_BYTES, 0)

    def add_request(self, request: StreamRequest) -> None:
        if request.prompt:
            self.add_text(request.prompt)
        if request.system_prompt:
            self.add_text(request.system_prompt)
        for tool in request.tools or ():
            self.text_bytes += len(tool.to_json())
        if request.output_schema:
            self.text_bytes += count_json_bytes(request.output_schema)
        self.add_messages(request.messages or ())

    def estimate_context_tokens(self) -> int:
        overhead = self.message_count * _TOKENS_PER_MESSAGE + len(self.media) * _TOKENS_PER_FILE
        return estimate_tokens_from_bytes(self.text_bytes) + overhead


def estimate_message_tokens(messages: Iterable[Message]) -> int:
    size = _TextSize()
    size.add_messages(messages)
    return size.estimate_context_tokens()


def add_unreported_tool_use(
    counts: TokenCounts, target: Target, body: Mapping[str, Any], content: list[AssistantBlock]
) -> None:
    """Adds what provider tools cost in a response that ended before its final usage."""
    size = _TextSize()
    for block in content:
        if block.type == "providerToolResult":
            size.add_provider_block(block)
    counts.input = (counts.input or 0) + estimate_tokens_from_bytes(size.text_bytes)
    has_hidden_search = (
        counts.reports_searches_late
        and not parse_object(body.get("toolConfig")).get("includeServerSideToolInvocations")
        and "webSearch" in find_requested_tools(target, body)
    )
    if has_hidden_search and any(block.type == "text" for block in content):
        counts.tool_calls.setdefault("webSearch", 1)


def estimate_prompt_tokens(request: StreamRequest) -> int:
    size = _TextSize()
    size.add_request(request)
    return size.estimate_context_tokens()


@dataclass(slots=True)
class PromptSize(_TextSize):
    """A prompt's size for billing, independent of the target."""

    image_count: int = 0
    page_count: int = 0
    max_page_count: int = 0
    page_text_bytes: int = 0
    recording_bytes: int = 0
    # Whether only the context window bounds the prompt.
    is_unbounded: bool = False
    # Occurrences of each document source that `measure_documents` has yet to replace with pages.
    pending_documents: Counter[str] | None = None

    @property
    def has_media(self) -> bool:
        return bool(self.image_count or self.page_count or self.is_unbounded)

    def classify_media(self) -> None:
        media, self.media = self.media, []
        for block in media:
            source = block.data or block.url or ""
            mime_type = _get_media_type(source, block.mime_type)
            is_inline = bool(block.data) or is_data_url(source)
            self.text_bytes += count_utf8_bytes(block.name or "")
            if is_inline and mime_type.startswith(TEXT_TYPE_PREFIXES):
                self.text_bytes += _get_decoded_size(source)
            elif mime_type.startswith("image/"):
                self.image_count += 1
            elif not source:
                # An output file that has only a `fileId` is not sent as content.
                continue
            elif mime_type.startswith(("audio/", "video/")):
                self.recording_bytes += (
                    _get_decoded_size(source) if is_inline else _UNMEASURED_RECORDING_BYTES
                )
                self.is_unbounded = True
            elif not is_inline:
                self._add_document("", None, 1)
            else:
                self.pending_documents = self.pending_documents or Counter()
                self.pending_documents[source] += 1

    async def measure_documents(self) -> None:
        if self.pending_documents:
            sizes = await measure_pdfs(self.pending_documents)
            self._resolve_pending_documents(sizes)

    def _resolve_pending_documents(self, sizes: dict[str, PdfSize]) -> None:
        pending, self.pending_documents = self.pending_documents, None
        for source, occurrence_count in (pending or {}).items():
            self._add_document(source, sizes.get(source), occurrence_count)

    def _add_document(self, source: str, size: PdfSize | None, occurrence_count: int) -> None:
        file_bytes = _get_decoded_size(source)
        page_count = file_bytes // _TYPICAL_PAGE_BYTES + 1
        if size is None:
            page_count = max_page_count = max(page_count, _UNMEASURED_PAGE_COUNT)
            self.is_unbounded = True
        elif not size.page_count:
            max_page_count = file_bytes // _MIN_PAGE_BYTES + 1
        else:
            page_count = max_page_count = size.page_count
            self.page_text_bytes += size.text_bytes * occurrence_count
            self.is_unbounded |= not size.is_exact
        self.page_count += page_count * occurrence_count
        self.max_page_count += max_page_count * occurrence_count

    def estimate_tokens(self, target: Target, context_window: int) -> int:
        """Returns the likely billed prompt tokens."""
        self._resolve_pending_documents({})
        # Base64 and encryption about double the size of reasoning, and a provider drops some.
        text_bytes = self.text_bytes + self.density_bytes + self.opaque_bytes // 2
        tokens = estimate_tokens_from_bytes(text_bytes) + self.message_count * _TOKENS_PER_MESSAGE
        if not self.has_media:
            return tokens
        media = _get_media_tokens(target)
        page_tokens = self.page_count * media.page
        if media.bills_page_text:
            text_tokens = estimate_tokens_from_bytes(self.page_text_bytes)
            page_tokens = max(page_tokens, self.page_count * media.image + text_tokens)
        recording_tokens = self.recording_bytes // _RECORDING_BYTES_PER_TOKEN
        media_tokens = self.image_count * media.image + page_tokens + recording_tokens
        return max(tokens, min(tokens + media_tokens, context_window))

    def estimate_max_tokens(self, target: Target, context_window: int) -> int:
        """Returns an upper bound on the billed prompt tokens. A token is at least one byte."""
        self._resolve_pending_documents({})
        overhead = self.message_count * _MAX_TOKENS_PER_MESSAGE + _MAX_TEMPLATE_TOKENS
        tokens = self.text_bytes + self.opaque_bytes + overhead
        tokens += min(self.embedded_file_bytes, context_window)
        if not self.has_media:
            return tokens
        media = _get_media_tokens(target)
        media_tokens = (
            self.image_count * media.max_image
            + self.max_page_count * media.max_page_image
            + self.page_text_bytes
            + (context_window if self.is_unbounded else 0)
        )
        return max(tokens, min(tokens + media_tokens, context_window))


def _get_decoded_size(source: str) -> int:
    return (len(source) - get_payload_offset(source)) * 3 // 4


def _get_media_type(source: str, declared_type: str) -> str:
    """Returns the type that the block is sent as, which its file signature decides."""
    declared_type, offset = declared_type.lower(), get_payload_offset(source)
    is_text = declared_type.startswith(TEXT_TYPE_PREFIXES)
    prefix = "".join(source[offset : offset + 128].split())
    return detect_media_type(prefix, is_text=is_text) or declared_type


# By `id(request)`, since a request is not hashable and its copies may differ from it.
_prompt_sizes: Final[dict[int, PromptSize]] = {}


def get_prompt_size(request: StreamRequest) -> PromptSize:
    """Measures `request` on the first call, and caches the result for the request's lifetime."""
    if (size := _prompt_sizes.get(id(request))) is None:
        size = PromptSize()
        if source := get_request_source(request):
            source.measure_prompt(size)
        else:
            size.add_request(request)
        size.classify_media()
        _prompt_sizes[id(request)] = size
        weakref.finalize(request, _prompt_sizes.pop, id(request), None)
    return size


async def preload_prompt_size(request: StreamRequest) -> None:
    """Runs the slow parts of `get_prompt_size` off the event loop. Await it at admission."""
    if is_large_request(request):
        size = await run_in_worker_thread(get_prompt_size, request)
    elif _has_media(request):
        size = get_prompt_size(request)
    else:
        return
    await size.measure_documents()


def _has_media(request: StreamRequest) -> bool:
    if source := get_request_source(request):
        return source.has_media
    for message in request.messages or ():
        if type(message.content) is list:
            for block in message.content:
                if block.type in _MEDIA_BLOCK_TYPES:
                    return True
    return False
