"""The adapter for Gemini's generateContent API."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, ClassVar, Final, get_args
from urllib.parse import quote, unquote

from streamweir.providers.adapters import ProviderAdapter
from streamweir.providers.adapters.gemini import encoder
from streamweir.providers.adapters.gemini.decoder import GeminiDecoder
from streamweir.providers.adapters.gemini.provider_parts import create_signer, restore_part
from streamweir.providers.decoding.coercion import parse_list
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.parameters import RequestPlan, TargetProfile
from streamweir.providers.encoding.tool_identifiers import DEFAULT_CALL_ID_RULE
from streamweir.providers.provider import Provider, Target
from streamweir.providers.token_counts import parse_objects
from streamweir.settings.catalog import ModelRules
from streamweir.stream import ErrorInfo
from streamweir.stream.messages import MediaKind
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import JsonObject

# The Gemini API serves matching models only under /v1beta. Others use /v1, as in Google's SDK.
_BETA_MODEL_PATTERN: Final = re.compile(
    r"\b(preview|exp|experimental|latest|gemma|learnlm|robotics|banana)\b"
)
_URL_AUTHORITY: Final = re.compile(r"https?:/+([^/?#]*)", re.IGNORECASE)
_NOT_FOUND_IN_V1: Final = re.compile(r"\bfor API version v1\b")


class GeminiAdapter(ProviderAdapter):
    api = "google-generative-ai"
    key_header = "x-goog-api-key"
    key_prefix = ""
    cursor_parameter = "pageToken"
    decoder_class = GeminiDecoder
    allowed_options = """
        safetySettings labels generationConfig.seed generationConfig.topK
        generationConfig.presencePenalty generationConfig.frequencyPenalty
        generationConfig.mediaResolution generationConfig.responseMimeType
        generationConfig.thinkingConfig.includeThoughts
    """
    input_kinds = get_args(MediaKind)
    provider_tool_types = get_args(ProviderToolType)
    default_model_rules = ModelRules(
        efforts=("low", "medium", "high"),
        schema_dialect="gemini",
        signed_calls=True,
        inputs=input_kinds,
        provider_tools=provider_tool_types,
    )
    clouds = ("vertex",)
    vendor_host = "gemini"
    # Vertex rejects `cacheControl`.
    cloud_model_rules = ModelRules(cache="implicit")
    vertex_publisher = "google"
    json_mode_fields: ClassVar[JsonObject] = {
        "generationConfig": {"responseMimeType": "application/json"}
    }

    def build_stream_url(self, base_url: str, model: str) -> str:
        version = "v1beta" if _BETA_MODEL_PATTERN.search(model) else "v1"
        name = quote(model.removeprefix("models/"), safe="")
        return f"{add_version(base_url, version)}/models/{name}:streamGenerateContent?alt=sse"

    def build_models_url(self, base_url: str) -> str:
        return f"{add_version(base_url, 'v1beta')}/models?pageSize=1000"

    def build_fallback_models_url(self, base_url: str) -> str:
        # A proxy may forward only /v1.
        return f"{add_version(base_url, 'v1')}/models?pageSize=1000"

    def find_alternate_target(self, target: Target, error: ErrorInfo) -> Target | None:
        """`target` under /v1beta, if `error` says that the default /v1 lacks its model."""
        provider = target.provider
        if provider.signer or error.status != 404 or not _NOT_FOUND_IN_V1.search(error.message):
            return None
        beta_provider = _derive_beta_provider(provider)
        is_version_fixed = beta_provider.base_url == provider.base_url
        return None if is_version_fixed else Target(beta_provider, target.model)

    def can_pause(self, body: Mapping[str, Any]) -> bool:
        # Any long answer can end with `CONTINUATION`.
        return True

    def get_history_rules(self, profile: TargetProfile) -> HistoryRules:
        return HistoryRules(
            DEFAULT_CALL_ID_RULE,
            requires_user_first=True,
            accepts_unsigned_thinking=True,
            has_text_signatures=True,
            supports_audio_urls=True,
            is_account_url=is_files_api_url,
            restore_block=partial(restore_part, create_signer(profile.target.provider)),
        )

    def list_provider_tools(self, body: Mapping[str, Any]) -> list[JsonObject]:
        return parse_objects(parse_list(body.get("tools")))

    def list_output_modalities(self, body: Mapping[str, Any]) -> list[Any]:
        # The API accepts each field in camel case and in snake case.
        configs = parse_objects([body.get("generationConfig"), body.get("generation_config")])
        names = ("responseModalities", "response_modalities")
        return [
            item for config in configs for name in names for item in parse_list(config.get(name))
        ]

    def build_body(self, plan: RequestPlan) -> JsonObject:
        return encoder.build_body(plan)

    def restrict_model_rules(self, rules: ModelRules, provider: Provider) -> ModelRules:
        # Only Vertex accepts presence and frequency penalties, and excludes domains from a search.
        if provider.signer:
            return rules.model_copy(update={"provider_tool_options": ("blockedDomains",)})
        return rules.model_copy(update={"penalties": False})


# Providers compare by identity, and the transport caches addresses by provider.
@lru_cache
def _derive_beta_provider(provider: Provider) -> Provider:
    return replace(provider, base_url=add_version(provider.base_url, "v1beta"))


def is_files_api_url(url: str) -> bool:
    """Google reads such a file with the request's API key, not as a public URL."""
    authority = _URL_AUTHORITY.match(url)
    return bool(authority and "generativelanguage." in unquote(authority[1]).lower())


def add_version(base_url: str, version: str) -> str:
    """Returns `base_url` unchanged if its path already has a version."""
    has_version = re.search(r"/v1(alpha|beta)?1?(/|$)", base_url.partition("://")[2])
    return base_url if has_version else f"{base_url}/{version}"


ADAPTER: Final = GeminiAdapter()
