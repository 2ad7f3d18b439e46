"""The adapter for Amazon Bedrock's ConverseStream API."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Final
from urllib.parse import quote

from streamweir.providers.adapters import ProviderAdapter
from streamweir.providers.adapters.bedrock_converse import cache_points, encoder
from streamweir.providers.adapters.bedrock_converse.decoder import ConverseDecoder
from streamweir.providers.adapters.bedrock_converse.dialects import DIALECTS
from streamweir.providers.adapters.bedrock_converse.framing import EventStreamFraming
from streamweir.providers.adapters.bedrock_converse.messages import FILE_FORMATS
from streamweir.providers.adapters.bedrock_converse.provider_blocks import (
    SYSTEM_TOOLS,
    restore_block,
)
from streamweir.providers.decoding.framing import FramingFactory
from streamweir.providers.encoding.cache_markers import MarkerWriter
from streamweir.providers.encoding.compat_options import CompatOptions
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.parameters import RequestPlan, TargetProfile
from streamweir.providers.encoding.tool_identifiers import DEFAULT_CALL_ID_RULE
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import parse_object, parse_objects
from streamweir.settings.catalog import ModelRules
from streamweir.stream.wire import JsonObject

# Models are listed by the `bedrock` endpoint of the same region.
_RUNTIME_HOST: Final = re.compile(
    r"^(https://bedrock)-runtime(?=(-fips)?\.[a-z0-9-]+\.amazonaws\.)"
)


class ConverseAdapter(ProviderAdapter):
    api = "bedrock-converse"
    headers: ClassVar[Mapping[str, str]] = {"accept": "application/vnd.amazon.eventstream"}
    cursor_parameter = "nextToken"
    required_modules = ("botocore.eventstream",)
    decoder_class = ConverseDecoder
    create_framing: ClassVar[FramingFactory] = EventStreamFraming
    allowed_options = """
        requestMetadata serviceTier.type=default serviceTier.type=flex
        additionalModelRequestFields.top_k additionalModelRequestFields.inferenceConfig.topK
    """
    default_model_rules = ModelRules(
        inputs=("image", "document", "audio", "video"), prefill=False, schema_dialect="anthropic"
    )
    supports_thinking_between_tools = True
    input_kinds = ("image", "document", "audio", "video")
    provider_tool_types = tuple(SYSTEM_TOOLS)
    clouds = ("bedrock",)

    def build_stream_url(self, base_url: str, model: str) -> str:
        return f"{base_url}/model/{quote(model, safe='')}/converse-stream"

    def build_models_url(self, base_url: str) -> str:
        return f"{_build_control_url(base_url)}/foundation-models?byOutputModality=TEXT"

    def build_extra_models_url(self, base_url: str) -> str:
        return f"{_build_control_url(base_url)}/inference-profiles?maxResults=1000"

    def get_history_rules(self, profile: TargetProfile) -> HistoryRules:
        is_claude = DIALECTS[profile.rules.converse_dialect].has_anthropic_fields
        return HistoryRules(
            DEFAULT_CALL_ID_RULE,
            requires_user_first=True,
            supports_text_documents=is_claude,
            supports_media_urls=False,
            supports_document_citations=is_claude,
            has_text_signatures=is_claude,
            splits_cited_text=True,
            rejected_thinking_position="last",
            restore_block=partial(restore_block, profile.target.provider),
            pairs_provider_calls=True,
        )

    def list_provider_tools(self, body: Mapping[str, Any]) -> list[JsonObject]:
        tools = parse_objects(parse_object(body.get("toolConfig")).get("tools"))
        system_tools = parse_objects([tool.get("systemTool") for tool in tools])
        return [{"type": tool.get("name")} for tool in system_tools]

    def build_body(self, plan: RequestPlan) -> JsonObject:
        return encoder.build_body(plan)

    def restrict_model_rules(self, rules: ModelRules, provider: Provider) -> ModelRules:
        dialect = DIALECTS[rules.converse_dialect]
        media_types = tuple(filter(FILE_FORMATS.__contains__, rules.media_types or FILE_FORMATS))
        overrides = {**dialect.rule_overrides, "media_types": media_types}
        if not dialect.cache_sections:
            overrides["cache"] = "implicit"
        return rules.model_copy(update=overrides)

    def build_compat_body(self, plan: RequestPlan, options: CompatOptions) -> JsonObject:
        return encoder.build_body(plan, options)

    def add_prewarm(self, body: JsonObject, plan: RequestPlan, options: CompatOptions) -> bool:
        plan.warn_prewarm_generates_output()
        return cache_points.has_cache_point(body)

    def select_marker_writer(
        self, plan: RequestPlan, options: CompatOptions
    ) -> MarkerWriter | None:
        if plan.rules.cache == "markers":
            return cache_points.add_client_cache_points
        return super().select_marker_writer(plan, options)


def _build_control_url(base_url: str) -> str:
    return _RUNTIME_HOST.sub(r"\1", base_url)


ADAPTER: Final = ConverseAdapter()
