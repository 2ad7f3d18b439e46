"""Redacts the errors and warnings of one request against that request's own content."""

import re
from collections.abc import Sequence
from typing import Final

from streamweir.accounting.attribution import sanitize_model_name
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.encoding.passthrough_request import get_request_source
from streamweir.providers.provider import Target
from streamweir.stream import ErrorInfo, StreamRequest
from streamweir.telemetry.redaction import MASK, collect_content, redact_message

_MAX_WARNING_COUNT: Final = 20
_IDENTIFIER: Final = re.compile(r"[\w./:@+=-]{1,200}", re.ASCII)
_CONTENT_FIELDS: Final = (
    *("prompt", "messages", "system_prompt", "tools", "provider_tools", "stop"),
    *("output_schema", "provider_options"),
)


def redact_model_name(model: str) -> str:
    """For a refused request, whose `model` may be a misplaced prompt or key."""
    return redact_message(model, "") if _IDENTIFIER.fullmatch(model) else MASK


def sanitize_request_id(request_id: str, target: Target) -> str | None:
    """Returns None for a provider's header or field that holds other text than an id."""
    return target.provider.redact(request_id) if _IDENTIFIER.fullmatch(request_id) else None


class RequestRedactor:
    def __init__(
        self, request: StreamRequest, targets: Sequence[Target], responses: Sequence[object] = ()
    ) -> None:
        """`responses` has the content that the request's attempts have received."""
        self._request, self._targets, self._responses = request, targets, responses
        names = [sanitize_model_name(str(target)) for target in targets]
        self._public_text = " ".join(names or [redact_model_name(request.model)])

    def redact_error(self, error: ErrorInfo) -> str:
        content = None if error.code == "aborted" else self._collect_content()
        return redact_message(error.message, content, self._public_text)

    def redact_warnings(self, warnings: Sequence[str]) -> tuple[str, ...]:
        """Most warnings have only ordinary words, and then the content is not searched."""
        warnings = warnings[:_MAX_WARNING_COUNT]
        redacted = tuple(redact_message(warning, None, self._public_text) for warning in warnings)
        if not any(MASK in warning for warning in redacted):
            return redacted
        content = self._collect_content()
        return tuple(redact_message(warning, content, self._public_text) for warning in warnings)

    def _collect_content(self) -> str | None:
        request = self._request
        if request.prompt is None and request.messages is None:
            # A long stream has released its conversation.
            return None
        values = [vars(request).get(name) for name in _CONTENT_FIELDS]
        values += (
            name
            for name in (request.model, *(request.fallbacks or ()))
            if not _IDENTIFIER.fullmatch(name)
        )
        if isinstance(request, CompatRequest):
            values.append(request.extras.passthrough_fields)
        if source := get_request_source(request):
            values += (value for name, value in source.body.items() if name != "model")
        for provider, _ in self._targets:
            values += provider.api_key, provider.header_secrets
            values += provider.signer.secrets if provider.signer else ()
        return collect_content([*values, *self._responses])
