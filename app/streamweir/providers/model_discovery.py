"""Fetches a provider's model list. The request is free, so it also serves to test an API key."""

import re
from datetime import UTC, datetime
from typing import Any, Final
from urllib.parse import urlencode

from streamweir.common.errors import GatewayError
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.error_classifier import UnexpectedBodyError
from streamweir.providers.provider import Provider
from streamweir.providers.transport import UpstreamResponse, read_error_response, read_limited_body
from streamweir.providers.transport.router import TransportRouter
from streamweir.stream.json_codec import loads

_MAX_PAGE_BYTES: Final = 16 * 2**20
_MAX_MODEL_COUNT: Final = 2000
_MAX_PAGE_COUNT: Final = 100
# The limit of `model` in a request.
_MAX_ID_LENGTH: Final = 512
_BODY_TIMEOUT_SECONDS: Final = 10
# Lists in OpenAI's format have no field for the type of a model.
_NON_CHAT_MODEL_ID: Final = re.compile(
    r"""
    embed|whisper|dall-e|moderation|transcribe|realtime|rerank|diffusion-(?:xl|\d)|prompt-guard
    |\b(?:tts|stt|asr|ocr|sora|veo|lyria|imagen|imagine|flux|sdxl|orpheus|aqa|bge|gte|e5|live)\b
    |\b(?:davinci|babbage|curie)\b|turbo-instruct|native-audio|nano-banana
    |\bnova-(?:\d-)?(?:sonic|canvas|reel)\b|\b(?:stability|twelvelabs)\.
    |(?:gpt|gemini|grok|qwen)\b.*\bimage\b|gpt\b.*\baudio\b
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NON_CHAT_TYPES: Final = frozenset(
    {"embedding", "embeddings", "image", "video", "audio", "transcribe", "moderation", "rerank"}
)


async def fetch_model_ids(transport: TransportRouter, provider: Provider) -> list[str]:
    """Returns the chat models on all pages. Raises `GatewayError` if any page fails."""
    model_ids = await _read_pages(transport, provider, *await _open_first_page(transport, provider))
    if extra_url := ADAPTERS[provider.api].build_extra_models_url(provider.base_url):
        response = await transport.open_model_list(provider, extra_url)
        model_ids |= await _read_pages(transport, provider, extra_url, response)
    return list(model_ids)[:_MAX_MODEL_COUNT]


async def _read_pages(
    transport: TransportRouter, provider: Provider, first_url: str, response: UpstreamResponse
) -> dict[str, None]:
    """Returns the model ids as an ordered set."""
    model_ids: dict[str, None] = {}
    cursors: set[str] = set()
    while True:
        entries, cursor = await _read_page(response)
        model_ids |= dict.fromkeys(
            filter(None, map(_get_chat_model_id, entries[:_MAX_MODEL_COUNT]))
        )
        # A host that ignores the cursor returns the same page again.
        if not cursor or cursor in cursors:
            break
        cursors.add(cursor)
        if len(cursors) == _MAX_PAGE_COUNT or len(model_ids) >= _MAX_MODEL_COUNT:
            break
        query = urlencode({ADAPTERS[provider.api].cursor_parameter: cursor})
        separator = "&" if "?" in first_url else "?"
        response = await transport.open_model_list(provider, first_url + separator + query)
    return model_ids


async def _open_first_page(
    transport: TransportRouter, provider: Provider
) -> tuple[str, UpstreamResponse]:
    adapter = ADAPTERS[provider.api]
    url = adapter.build_models_url(provider.base_url)
    response = await transport.open_model_list(provider, url)
    if response.status == 404 and (
        fallback_url := adapter.build_fallback_models_url(provider.base_url)
    ):
        response.close()
        url = fallback_url
        response = await transport.open_model_list(provider, url)
    return url, response


async def _read_page(response: UpstreamResponse) -> tuple[list[Any], str | None]:
    """Returns the entries of one page, and the cursor of the next page if there is one."""
    try:
        if response.status >= 300:
            raise await read_error_response(response)
        body = await read_limited_body(response, _MAX_PAGE_BYTES, _BODY_TIMEOUT_SECONDS)
    finally:
        response.close()
    try:
        payload = loads(body)
    except (ValueError, RecursionError):
        raise UnexpectedBodyError from None
    match payload:
        case list(entries):
            return entries, None
        case (
            {"data": list(entries)}
            | {"models": list(entries)}
            | {"modelSummaries": list(entries)}
            | {"inferenceProfileSummaries": list(entries)}
        ):
            return entries, _find_cursor(payload, entries)
        # Ollama writes an empty list as null, and Gemini omits it.
        case dict() if not payload or (payload.get("object") == "list" and not payload.get("data")):
            return [], None
    raise GatewayError("upstream_malformed", "The response is not a list of models.")


def _find_cursor(page: dict[str, Any], entries: list[Any]) -> str | None:
    match page, entries:
        case {"nextPageToken": str(cursor)} | {"nextToken": str(cursor)}, _:
            return cursor
        case {"has_more": True, "last_id": str(cursor)}, _:
            return cursor
        case {"has_more": True}, [*_, {"id": str(cursor)}]:
            return cursor
    return None


def _get_chat_model_id(entry: Any) -> str | None:
    match entry:
        case (
            {"id": str(name)}
            | {"name": str(name)}
            | {"modelId": str(name)}
            | {"inferenceProfileId": str(name)}
        ) if len(name) <= _MAX_ID_LENGTH:
            # The rest of a fine-tuned model's id is chosen by its owner.
            base_name = name.removeprefix("ft:").partition(":")[0]
            if not (_NON_CHAT_MODEL_ID.search(base_name) or _is_excluded_by_metadata(entry)):
                return name if "id" in entry else name.removeprefix("models/")
    return None


def _is_excluded_by_metadata(entry: dict[str, Any]) -> bool:
    """Whether the entry's own fields say that the model is retired or is not a chat model."""
    match entry:
        case {"supportedGenerationMethods": list(methods)} if "generateContent" not in methods:
            return True
        case {"architecture": {"output_modalities": list(outputs)}} if "text" not in outputs:
            return True
        case {"type": str(model_type)} if model_type in _NON_CHAT_TYPES:
            return True
        case {"capabilities": {"completion_chat": False}} | {"active": False}:
            return True
        case {"lifecycle": "retired"} | {"responseStreamingSupported": False}:
            return True
        # Such a Bedrock model is requested by the id of an inference profile.
        case {"inferenceTypesSupported": list(types)} if "ON_DEMAND" not in types:
            return True
        case {"shutdown_date": str(shutdown_date)} if shutdown_date:
            return shutdown_date < datetime.now(UTC).date().isoformat()
    return False
