"""The adapter for Anthropic's Messages API."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Final

from streamweir.providers.adapters import ProviderAdapter
from streamweir.providers.adapters.anthropic_messages import blocks, encoder, tools
from streamweir.providers.adapters.anthropic_messages.decoder import PAUSE_REASON, AnthropicDecoder
from streamweir.providers.encoding.cache_markers import MarkerWriter
from streamweir.providers.encoding.compat_options import CompatOptions
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.parameters import RequestPlan, TargetProfile
from streamweir.providers.encoding.tool_identifiers import DEFAULT_CALL_ID_RULE
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import parse_objects
from streamweir.settings.catalog import ModelRules
from streamweir.stream.wire import JsonObject


class AnthropicAdapter(ProviderAdapter):
    api = "anthropic-messages"
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2026-10-21"}
    list_headers = ("anthropic-beta",)
    cursor_parameter = "after_id"
    decoder_class = AnthropicDecoder
    allowed_options = """
        metadata top_k thinking.display output_config.effort tool_choice.disable_parallel_tool_use
        service_tier=auto service_tier=standard_only
    """
    provider_tool_types = ("webSearch", "webFetch", "codeExecution")
    supports_tool_search = True
    default_model_rules = ModelRules(
        thinking="budget",
        efforts=("off", "minimal", "low", "medium", "high", "xhigh", "max"),
        schema_dialect="anthropic",
        cache="markers",
        provider_tools=provider_tool_types,
        provider_tool_options=("maxUses", "allowedDomains", "blockedDomains"),
        tool_search=True,
    )
    supports_thinking_between_tools = True
    clouds = ("bedrock", "vertex")
    vendor_host = vertex_publisher = "anthropic"
    single_tool_call_options: ClassVar[JsonObject] = {
        "tool_choice": {"disable_parallel_tool_use": True}
    }
    prewarm_field = "max_tokens: 0"

    def build_stream_url(self, base_url: str, model: str) -> str:
        return f"{base_url.removesuffix('/v1')}/v1/messages"

    def build_models_url(self, base_url: str) -> str:
        return f"{base_url.removesuffix('/v1')}/v1/models?limit=1000"

    def get_history_rules(self, profile: TargetProfile) -> HistoryRules:
        return HistoryRules(
            DEFAULT_CALL_ID_RULE,
            requires_user_first=True,
            supports_text_documents=True,
            supports_document_citations=True,
            has_text_signatures=True,
            splits_cited_text=True,
            rejected_thinking_position="last",
            restore_block=partial(
                blocks.restore_block, blocks.create_signer(profile.target.provider)
            ),
            pairs_provider_calls=True,
            pause_reasons=(PAUSE_REASON,),
            reserved_tool_names=tools.RESERVED_TOOL_NAMES,
        )

    def can_pause(self, body: Mapping[str, Any]) -> bool:
        # Only server tools pause a turn, and only they and the vendor's client tools have a type.
        return any("type" in tool for tool in parse_objects(body.get("tools")))

    def restrict_model_rules(self, rules: ModelRules, provider: Provider) -> ModelRules:
        if not provider.signer:
            return rules
        if not tools.is_vertex(provider):
            return rules.model_copy(update={"provider_tools": (), "tool_search": False})
        served_tools = ("webSearch",) if "webSearch" in rules.provider_tools else ()
        return rules.model_copy(update={"provider_tools": served_tools})

    def list_provider_tools(self, body: Mapping[str, Any]) -> list[JsonObject]:
        return [tool for tool in parse_objects(body.get("tools")) if "input_schema" not in tool]

    def build_body(self, plan: RequestPlan) -> JsonObject:
        return encoder.build_body(plan)

    def build_compat_body(self, plan: RequestPlan, options: CompatOptions) -> JsonObject:
        body = encoder.build_body(plan, options)
        if self.api in options.passthrough_apis:
            # Cache writes are billed, and a client of this API requests them only with markers.
            body.pop("cache_control", None)
        return body

    def build_compat_headers(self, plan: RequestPlan, options: CompatOptions) -> dict[str, str]:
        # A cloud rejects the whole request if it lacks one of the betas.
        if not options.betas or plan.target.provider.signer:
            return {}
        return {"anthropic-beta": ",".join(options.betas)}

    def add_prewarm(self, body: JsonObject, plan: RequestPlan, options: CompatOptions) -> bool:
        has_format = "format" in body.get("output_config", ())
        if has_format or plan.tool_choice == "required" or plan.target.provider.signer:
            # `max_tokens: 0` is rejected with these settings, and by a cloud's streaming endpoint.
            plan.warn_prewarm_generates_output()
        else:
            body |= {"max_tokens": 0, "stream": False}
        return True

    def select_marker_writer(
        self, plan: RequestPlan, options: CompatOptions
    ) -> MarkerWriter | None:
        return encoder.add_cache_markers if plan.rules.cache == "markers" else None


ADAPTER: Final = AnthropicAdapter()
