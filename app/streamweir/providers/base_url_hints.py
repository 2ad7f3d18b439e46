"""Explains the errors that a provider's configuration causes: its `base_url`, `api` or model id."""

import re
from typing import Final
from urllib.parse import urlsplit

from streamweir.common.errors import GatewayError
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.error_classifier import UnexpectedBodyError, UnknownModelError
from streamweir.providers.provider import Provider
from streamweir.stream import ErrorInfo

_VERSION_SEGMENT: Final = re.compile(r"/v\d[^/]*(/|$)")
# LM Studio reports an unknown path with status 200.
_UNKNOWN_PATH: Final = re.compile(r"unexpected endpoint", re.IGNORECASE)
_MAX_QUOTED_CHARS: Final = 500
_HINTS_BY_MESSAGE: Final = {
    re.compile(r"only (supports?|available|supported)\b.{0,20} Interactions API", re.IGNORECASE): (
        'Set api = "google-interactions" under [providers.{provider}], or add a second provider '
        "with that `api`."
    ),
    re.compile(r"with on-demand throughput isn.t supported"): (
        "Prefix the model id with `global.` or with the region's geography, such as `us.` or `eu.`."
    ),
}


def add_configuration_hint(provider: Provider, failure: GatewayError, model: str = "") -> ErrorInfo:
    """Returns `failure.info`, with the fix added if the provider's configuration is the cause.

    The URL itself is not quoted, since clients read the message.
    """
    error = failure.info
    for pattern, hint in _HINTS_BY_MESSAGE.items():
        if pattern.search(error.message):
            return _append_hint(provider, error, hint.format(provider=provider.name))
    is_path_error = (
        error.status in (404, 405)
        or isinstance(failure, UnexpectedBodyError)
        or _UNKNOWN_PATH.search(error.message)
    )
    is_model_error = isinstance(failure, UnknownModelError) or (
        model and re.search(rf"(?<![\w/]){re.escape(model)}(?![\w/])", error.message)
    )
    if not is_path_error or is_model_error or not _lacks_version(provider):
        return error
    hint = (
        f"The base_url of provider `{provider.name}` has no version path: "
        "it probably must end with /v1."
    )
    return _append_hint(provider, error, hint)


def _append_hint(provider: Provider, error: ErrorInfo, hint: str) -> ErrorInfo:
    message = f"{provider.redact(error.message)[:_MAX_QUOTED_CHARS].rstrip('.')}. {hint}"
    return error.model_copy(update={"message": message, "retryable": False})


def _lacks_version(provider: Provider) -> bool:
    return (
        ADAPTERS[provider.api].requires_versioned_base_url
        and provider.signer is None
        and provider.base_url != provider.host.base_url
        and not _VERSION_SEGMENT.search(urlsplit(provider.base_url).path)
    )
