"""`PassthroughRules`: everything that differs between the protocols that have passthrough."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Final

from starlette.requests import Request

from streamweir.api.compat.passthrough.access import AccessTable
from streamweir.api.compat.passthrough.outbound_request import Inspection, OutboundRequest
from streamweir.api.compat.request_schema import MAX_TOKEN_LIMIT
from streamweir.api.compat.signature_envelope import (
    ATOMIC_BLOCK_TYPES,
    decode_signature_envelope,
    is_signature_envelope,
)
from streamweir.common.data_urls import parse_data_url_header
from streamweir.providers.decoding.framing import Frame
from streamweir.providers.provider import Target, UrlReplacement
from streamweir.settings.providers import Api
from streamweir.stream import ErrorInfo, Media
from streamweir.stream.json_codec import loads
from streamweir.stream.wire import JsonObject

MISSING_RESULT_WARNING: Final = "A tool call had no result, so it was given an error result."
ORPHAN_RESULT_WARNING: Final = "A tool result was dropped: no finished call was waiting for it."
_TOOL_NAME: Final = re.compile(r"[A-Za-z0-9_-]{1,128}")


class PassthroughRules(ABC):
    """Stateless. A body is the client's unvalidated JSON, so any value may have any type."""

    api: ClassVar[Api]

    # Requests

    access: ClassVar[AccessTable]
    # Matches the lowercase names of the client's headers that are forwarded.
    request_headers: ClassVar[re.Pattern[str] | None] = None
    # A second header for the API key. If the client used it, the operator's key is sent in it too.
    alternate_key_header: ClassVar[str] = ""
    # The top-level field with the model id, or None if the URL has it.
    model_field: ClassVar[str | None] = "model"
    conversation_field: ClassVar[str]
    # A minimal valid value of `conversation_field`.
    placeholder_conversation: ClassVar[Any]
    system_field: ClassVar[str]
    # The prefixes of system texts that change with each request, and so identify no conversation.
    volatile_prefixes: ClassVar[tuple[str, ...]] = ()
    # Maps a field of `StreamRequest` to its path in the body, so that a hook's change applies.
    parameter_paths: ClassVar[Mapping[str, tuple[str, ...]]]
    # The top-level fields that `find_rejected_fields` may name. Translation replaces their values.
    parameter_fields: ClassVar[tuple[str, ...]] = ()
    # Those of `parameter_fields` on which the translation of the others depends.
    context_fields: ClassVar[tuple[str, ...]] = ()
    # Top-level fields that are dropped if the provider rejects them as unknown.
    optional_fields: ClassVar[frozenset[str]] = frozenset()
    # The header that enables beta features, which a cloud may lack.
    beta_header: ClassVar[str] = ""
    # The field of a tool that holds its JSON Schema.
    schema_field: ClassVar[str]
    # The fields that hold encrypted data, which has fewer tokens per byte than text.
    signature_fields: ClassVar[frozenset[str]]

    def read_target(self, request: Request, body: JsonObject) -> tuple[Any, bool]:
        """Returns the model that the client named, and whether the response is a stream."""
        return body.get("model"), body.get("stream") is True

    def select_headers(self, request: Request) -> dict[str, str]:
        """Returns the client's headers that are forwarded. Repeated ones are joined."""
        headers: dict[str, str] = {}
        pattern = self.request_headers
        for raw_name, raw_value in request.scope["headers"] if pattern else ():
            if pattern and pattern.fullmatch(name := raw_name.decode("latin-1")):
                value = self.filter_header(name, raw_value.decode("latin-1"))
                if value and value.isascii() and value.isprintable():
                    headers[name] = f"{headers[name]},{value}" if name in headers else value
        return headers

    def filter_header(self, name: str, value: str) -> str:
        """Returns the part of a forwarded header's value to send. An empty value is not sent."""
        return value

    def add_query(
        self, request: Request, replacement: UrlReplacement | None
    ) -> UrlReplacement | None:
        """Returns `replacement` with the client's query parameters that the vendor defines."""
        return replacement

    def select_version(
        self, route_path: str, target: Target, replacement: UrlReplacement | None
    ) -> UrlReplacement | None:
        """Returns `replacement` with the API version that the client's path names."""
        return replacement

    def normalize_body(self, body: JsonObject) -> JsonObject:
        """Returns an equivalent copy of `body` with the names that `parameter_paths` uses."""
        return dict(body)

    @abstractmethod
    def inspect_body(self, body: JsonObject, has_state_grant: bool) -> Inspection:
        """Runs for every request, so it makes one pass over the conversation."""

    @abstractmethod
    def repair_history(self, outbound: OutboundRequest) -> None:
        """Decodes or removes envelopes, and pairs calls with results. Valid parts are unchanged."""

    @abstractmethod
    def repair_parameters(self, outbound: OutboundRequest) -> None:
        """Repairs the parameters of a generation request that translation cannot replace."""

    def find_rejected_fields(self, outbound: OutboundRequest) -> list[str]:
        """Returns the `parameter_fields` whose values the model is known to reject."""
        return []

    def may_think(self, outbound: OutboundRequest) -> bool:
        """Whether an aborted response may have been billed for reasoning that it did not show."""
        return outbound.model_rules.thinking != "none"

    def prepend_system_prompt(self, system: Any, text: str) -> Any:
        """Returns the value of `system_field` that has `text` before `system`."""
        return f"{text}\n\n{system}" if system else text

    @abstractmethod
    def find_media(self, part: JsonObject) -> Media | None:
        """Returns the file that `part` holds, for the estimate of the prompt's tokens."""

    def convert_tool_schemas(
        self, tool: JsonObject, convert_schema: Callable[[JsonObject, bool], JsonObject]
    ) -> JsonObject:
        """`convert_schema` takes a schema and whether it is strict."""
        if not isinstance(schema := tool.get(self.schema_field), dict):
            return tool
        return tool | {self.schema_field: convert_schema(schema, tool.get("strict") is True)}

    # Responses

    # The lowercase names of the provider's headers that the client receives.
    response_headers: ClassVar[tuple[str, ...]] = ()
    # The event that must precede a ping, if there is one.
    opening_event: ClassVar[str | None] = None
    # Ends a response whose content is complete, if the provider's last frame was lost.
    closing_frame: ClassVar[bytes] = b""
    # The name of the event that carries `warnings`, or None for the last one.
    warnings_event: ClassVar[str | None] = None
    # The field of that event that holds `warnings`, or None for the event itself.
    warnings_parent: ClassVar[str | None] = None

    def select_response_headers(self, headers: Mapping[str, str], target: Target) -> dict[str, str]:
        return {
            name: target.provider.redact(value)
            for name in self.response_headers
            if (value := headers.get(name)) and value.isascii() and value.isprintable()
        }

    def is_failure_event(self, event: JsonObject) -> bool:
        return bool(event.get("error"))

    @abstractmethod
    def encode_ping(self, opening_frame: Frame | None, last_frame: Frame | None) -> bytes:
        """The arguments are the first and the last of the provider's frames that were sent."""

    @abstractmethod
    def encode_failure(
        self,
        error: ErrorInfo,
        opening_frame: Frame | None,
        last_frame: Frame | None,
        is_reported: bool,
    ) -> bytes:
        """Ends a failed stream. With `is_reported`, `last_frame` is the provider's own error."""


def parse_json_object(text: str | bytes) -> JsonObject:
    """Returns an empty object for anything other than a JSON object."""
    try:
        value = loads(text.encode() if isinstance(text, str) else text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def is_block_envelope(token: object) -> bool:
    """Whether `token` holds a whole block, which only translation restores."""
    if not (isinstance(token, str) and is_signature_envelope(token)):
        return False
    envelope = decode_signature_envelope(token)
    return envelope is not None and envelope.kind in ATOMIC_BLOCK_TYPES


def contains_envelope(value: Any) -> bool:
    if type(value) is str:
        return is_signature_envelope(value)
    if type(value) is dict:
        value = value.values()
    elif type(value) is not list:
        return False
    return any(map(contains_envelope, value))


def is_token_limit(value: Any, minimum: int = 0) -> bool:
    return type(value) is int and minimum <= value <= MAX_TOKEN_LIMIT


def has_invalid_tool_names(tools: Any) -> bool:
    """Translation renames such tools in the request and in the response."""
    if type(tools) is not list:
        return False
    names = [tool["name"] for tool in tools if type(tool) is dict and "name" in tool]
    is_valid = all(type(name) is str and _TOOL_NAME.fullmatch(name) for name in names)
    return not is_valid or len(set(names)) < len(names)


def build_media(mime_type: Any, source: Any, default_type: str) -> Media | None:
    """`source` is a URL, a data URL or base64. The result is not validated."""
    if not (source and isinstance(source, str)):
        return None
    if header := parse_data_url_header(source):
        mime_type = header.mime_type
    is_url = ":" in source[:16]
    return Media.model_construct(
        type="document",
        mime_type=mime_type if isinstance(mime_type, str) else default_type,
        data=None if is_url else source,
        url=source if is_url else None,
    )
