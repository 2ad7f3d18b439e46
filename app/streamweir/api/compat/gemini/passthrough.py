"""The passthrough rules of Gemini's generateContent API."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Final

from pydantic.alias_generators import to_snake
from starlette.requests import Request

from streamweir.api.compat.gemini import passthrough_history
from streamweir.api.compat.gemini.proto_json import (
    convert_to_camel_case,
    normalize_request,
    normalize_value,
)
from streamweir.api.compat.gemini.request import read_model_path
from streamweir.api.compat.gemini.response import PING, encode_error_frame
from streamweir.api.compat.passthrough.access import (
    AccessTable,
    GrantCheck,
    allow_values,
    classify_names,
    is_private_url,
)
from streamweir.api.compat.passthrough.outbound_request import Inspection, OutboundRequest
from streamweir.api.compat.passthrough.rules import PassthroughRules, build_media
from streamweir.providers.adapters.gemini import ADAPTER, add_version
from streamweir.providers.decoding.framing import Frame
from streamweir.providers.provider import Target, UrlReplacement
from streamweir.providers.token_counts import parse_object, parse_objects
from streamweir.stream import ErrorInfo, Media
from streamweir.stream.wire import JsonObject

STREAM_METHOD: Final = ":streamGenerateContent?alt=sse"
# The hosts of the Files API and of Cloud Storage.
_GOOGLE_STORAGE_URL: Final = re.compile(
    r"https?://([^/?#]*[.@])?(googleapis|cloud\.google)\.com\b", re.IGNORECASE
)


def _add_snake_case(checks: Mapping[str, GrantCheck]) -> dict[str, GrantCheck]:
    return {**checks, **{to_snake(name): check for name, check in checks.items()}}


def _list_spellings(names: str) -> frozenset[str]:
    return frozenset({*names.split(), *map(to_snake, names.split())})


def _is_account_file(uri: Any) -> bool:
    return is_private_url(uri) or (isinstance(uri, str) and bool(_GOOGLE_STORAGE_URL.match(uri)))


def _get_tool_types(tool: JsonObject) -> Iterable[str]:
    return [convert_to_camel_case(name) for name, value in tool.items() if value is not None]


_STANDARD_TIERS: Final = ("unspecified", "standard", "flex")
_ACCOUNT_FIELDS: Final = {
    **classify_names(restricted="cachedContent modelArmorConfig outputConfig store"),
    "serviceTier": allow_values(*_STANDARD_TIERS, *map(str.upper, _STANDARD_TIERS)),
}
ACCESS_TABLE: Final = AccessTable(
    fields=_add_snake_case(
        classify_names(
            unrestricted="""
                model contents systemInstruction tools toolConfig generationConfig safetySettings
                labels cacheControl continuationToken generateContentRequest
            """
        )
        | _ACCOUNT_FIELDS
    ),
    nested_fields=_add_snake_case(
        # These let the provider choose another model, regardless of the key's `models`.
        classify_names(
            unrestricted="id", restricted="routingConfig modelSelectionConfig modelConfig"
        )
        | classify_names(restricted="gcsUri")
        | {"fileUri": _is_account_file}
        # `:countTokens` nests a whole request.
        | _ACCOUNT_FIELDS
    ),
    tools=classify_names(
        unrestricted="""
            functionDeclarations computerUse googleSearch googleSearchRetrieval googleMaps
            urlContext codeExecution
        """,
        # The searches of the second line use the account's subscriptions, at their own prices.
        restricted="""
            fileSearch retrieval mcpServers
            enterpriseWebSearch parallelAiSearch exaAiSearch
        """,
    ),
    get_tool_types=_get_tool_types,
    opaque_fields=_list_spellings(
        "args response labels partMetadata functionDeclarations responseSchema responseJsonSchema "
        "schema"
    ),
)
_CONFIG_FIELDS: Final = ("generationConfig", "generation_config")


class GeminiPassthroughRules(PassthroughRules):
    api = "google-generative-ai"
    access = ACCESS_TABLE
    request_headers = re.compile(r"x-goog-api-client|x-server-timeout|x-gemini-api-[\w-]+-id")
    model_field = None
    conversation_field = "contents"
    placeholder_conversation: ClassVar[Any] = [{"role": "user", "parts": [{"text": "."}]}]
    system_field = "systemInstruction"
    parameter_paths: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "max_tokens": ("generationConfig", "maxOutputTokens"),
        "temperature": ("generationConfig", "temperature"),
        "top_p": ("generationConfig", "topP"),
    }
    parameter_fields = _CONFIG_FIELDS
    optional_fields = _list_spellings("labels cacheControl serviceTier")
    schema_field = "parametersJsonSchema"
    signature_fields = _list_spellings("thoughtSignature continuationToken")
    response_headers = ("x-gemini-service-tier",)

    def read_target(self, request: Request, body: JsonObject) -> tuple[Any, bool]:
        return read_model_path(request)

    def normalize_body(self, body: JsonObject) -> JsonObject:
        return normalize_request(body)

    def select_version(
        self, route_path: str, target: Target, replacement: UrlReplacement | None
    ) -> UrlReplacement | None:
        """A client of /v1beta may send fields that /v1, the adapter's default, rejects."""
        if not route_path.startswith("/v1beta/"):
            return replacement
        base_url, model = target.provider.base_url, target.model
        beta_url = ADAPTER.build_stream_url(add_version(base_url, "v1beta"), model)
        return UrlReplacement(
            ADAPTER.build_stream_url(base_url, model),
            replacement.apply_to(beta_url) if replacement else beta_url,
        )

    def inspect_body(self, body: JsonObject, has_state_grant: bool) -> Inspection:
        values = normalize_request(body)
        request = parse_object(values.get("generateContentRequest")) or values
        inspection = passthrough_history.inspect_contents(request.get("contents"))
        inspection.needs_history_repair |= request is not values
        # With both spellings of a field, the gateway and the provider could read different values.
        config = parse_object(body.get("generationConfig") or body.get("generation_config"))
        inspection.requires_translation |= len(values) < len(body) or len(
            parse_object(values.get("generationConfig"))
        ) < len(config)
        # Translation would not apply the access table to a `fileUri`.
        if inspection.prefers_translation and not has_state_grant:
            objects = self.access.iterate_objects(values)
            inspection.prefers_translation = not any(
                _is_account_file(value.get("fileUri")) for _, _, value in objects
            )
        return inspection

    def repair_history(self, outbound: OutboundRequest) -> None:
        for name in _list_spellings("generateContentRequest") & outbound.body.keys():
            request = normalize_request(parse_object(outbound.body[name]))
            request["model"] = f"models/{outbound.target.model.removeprefix('models/')}"
            passthrough_history.repair_signatures(request, outbound)
            outbound.body[name] = request
        passthrough_history.repair_signatures(outbound.body, outbound)

    def find_rejected_fields(self, outbound: OutboundRequest) -> list[str]:
        config, rules = _get_generation_config(outbound.body), outbound.model_rules
        thinking = parse_object(config.get("thinkingConfig"))
        level = str(thinking.get("thinkingLevel") or "").lower()
        is_rejected = (
            (level not in ("", "thinking_level_unspecified") and rules.thinking != "effort")
            or (level in ("minimal", "xhigh") and level not in rules.efforts)
            or (
                thinking.get("thinkingBudget") == 0
                and rules.thinking == "budget"
                and "off" not in rules.efforts
            )
            or (
                not rules.penalties
                and (config.get("presencePenalty") or config.get("frequencyPenalty"))
            )
        )
        return list(_CONFIG_FIELDS) if is_rejected else []

    def repair_parameters(self, outbound: OutboundRequest) -> None:
        # The URL names the model. In the body, it would be the gateway's name for it.
        outbound.body.pop("model", None)

    def prepend_system_prompt(self, system: Any, text: str) -> Any:
        parts = [{"text": system}] if isinstance(system, str) else parse_object(system).get("parts")
        return {"parts": [{"text": text}, *parse_objects(parts)]}

    def find_media(self, part: JsonObject) -> Media | None:
        for name in ("inlineData", "inline_data", "fileData", "file_data"):
            if type(part.get(name)) is dict:
                media = normalize_value(part[name])
                source = media.get("data") or media.get("fileUri")
                # A file without a type may be a video, such as one on YouTube.
                return build_media(media.get("mimeType"), source, "video/mp4")
        return None

    def convert_tool_schemas(
        self, tool: JsonObject, convert_schema: Callable[[JsonObject, bool], JsonObject]
    ) -> JsonObject:
        if not (functions := parse_objects(tool.get("functionDeclarations"))):
            return tool
        convert_function = super().convert_tool_schemas
        converted = [convert_function(function, convert_schema) for function in functions]
        return tool | {"functionDeclarations": converted}

    def encode_ping(self, opening_frame: Frame | None, last_frame: Frame | None) -> bytes:
        return PING

    def encode_failure(
        self,
        error: ErrorInfo,
        opening_frame: Frame | None,
        last_frame: Frame | None,
        is_reported: bool,
    ) -> bytes:
        return b"" if is_reported else encode_error_frame(error)


def _get_generation_config(body: JsonObject) -> JsonObject:
    return parse_object(normalize_value(next(filter(None, map(body.get, _CONFIG_FIELDS)), None)))
