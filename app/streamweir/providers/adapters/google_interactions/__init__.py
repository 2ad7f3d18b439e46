"""The adapter for Gemini's Interactions API."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Final

from streamweir.providers.adapters import ProviderAdapter, gemini
from streamweir.providers.adapters.google_interactions import encoder
from streamweir.providers.adapters.google_interactions.decoder import InteractionsDecoder
from streamweir.providers.adapters.google_interactions.steps import BUILT_IN_TOOLS, restore_block
from streamweir.providers.decoding.coercion import parse_list
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.parameters import RequestPlan, TargetProfile
from streamweir.providers.encoding.tool_identifiers import DEFAULT_CALL_ID_RULE
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import parse_objects
from streamweir.settings.catalog import ModelRules
from streamweir.stream.wire import JsonObject

_BUDGET_MODEL_LEVELS: Final = ("low", "medium", "high")


class InteractionsAdapter(ProviderAdapter):
    api = "google-interactions"
    key_header = "x-goog-api-key"
    key_prefix = ""
    headers: ClassVar[Mapping[str, str]] = {"api-revision": "2026-05-20"}
    cursor_parameter = "pageToken"
    decoder_class = InteractionsDecoder
    allowed_options = """
        safety_settings labels generation_config.seed generation_config.thinking_summaries
        service_tier=standard service_tier=flex
    """
    default_model_rules = gemini.GeminiAdapter.default_model_rules
    input_kinds = ("image", "document", "audio", "video")
    provider_tool_types = (*BUILT_IN_TOOLS, "imageGeneration")
    supports_tool_search = True
    clouds = ("vertex",)
    vendor_host = "gemini"
    cloud_model_rules = ModelRules(cache="implicit")
    json_mode_fields: ClassVar[JsonObject] = {"response_format": encoder.JSON_FORMAT}

    def build_stream_url(self, base_url: str, model: str) -> str:
        return f"{gemini.add_version(base_url, 'v1beta')}/interactions"

    def build_models_url(self, base_url: str) -> str:
        return gemini.ADAPTER.build_models_url(base_url)

    def can_pause(self, body: Mapping[str, Any]) -> bool:
        # Any long answer can end with `requires_continuation`.
        return True

    def get_history_rules(self, profile: TargetProfile) -> HistoryRules:
        return HistoryRules(
            DEFAULT_CALL_ID_RULE,
            requires_user_first=True,
            supports_audio_urls=True,
            is_account_url=gemini.is_files_api_url,
            supports_assistant_files=True,
            restore_block=partial(restore_block, profile.target.provider),
            pairs_provider_calls=True,
        )

    def list_output_modalities(self, body: Mapping[str, Any]) -> list[Any]:
        formats = parse_objects(parse_list(body.get("response_format")))
        return [
            *parse_list(body.get("response_modalities")),
            *(item.get("type") for item in formats),
        ]

    def build_body(self, plan: RequestPlan) -> JsonObject:
        return encoder.build_body(plan)

    def restrict_model_rules(self, rules: ModelRules, provider: Provider) -> ModelRules:
        """This API has thinking levels only: no budget, and no level that disables thinking."""
        levels = _BUDGET_MODEL_LEVELS if rules.thinking == "budget" else rules.efforts
        efforts: tuple[str, ...] = tuple(level for level in levels if level not in ("off", "max"))
        if "off" in rules.efforts and not rules.thinks_by_default:
            efforts = ("off", *efforts)
        return rules.model_copy(update={"efforts": efforts or rules.efforts})


ADAPTER: Final = InteractionsAdapter()
