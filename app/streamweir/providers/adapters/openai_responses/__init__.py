"""The adapter for OpenAI's Responses API."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Final

from streamweir.providers.adapters import ProviderAdapter
from streamweir.providers.adapters.openai_responses import blocks, encoder
from streamweir.providers.adapters.openai_responses.decoder import ResponsesDecoder
from streamweir.providers.encoding.cache_markers import MarkerWriter
from streamweir.providers.encoding.compat_options import CompatOptions
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.parameters import RequestPlan, TargetProfile
from streamweir.providers.encoding.tool_identifiers import DEFAULT_CALL_ID_RULE
from streamweir.providers.token_counts import parse_objects
from streamweir.settings.catalog import ModelRules
from streamweir.stream.wire import JsonObject

# The `providerOptions` fields that both the Responses and Chat Completions adapters allow.
COMMON_OPENAI_OPTIONS: Final = """
    metadata user safety_identifier prompt_cache_key parallel_tool_calls
    service_tier=auto service_tier=default service_tier=flex
"""


class ResponsesAdapter(ProviderAdapter):
    api = "openai-responses"
    requires_versioned_base_url = True
    decoder_class = ResponsesDecoder
    allowed_options = f"""
        {COMMON_OPENAI_OPTIONS}
        truncation text.verbosity text.format.type=json_object reasoning.summary
    """
    input_kinds = ("image", "document", "audio")
    provider_tool_types = ("webSearch", "webFetch", "codeExecution", "imageGeneration")
    supports_tool_search = True
    default_model_rules = ModelRules(
        inputs=input_kinds,
        provider_tools=provider_tool_types,
        provider_tool_options=("maxUses", "allowedDomains"),
        tool_search=True,
    )
    clouds = ("azure",)
    vendor_host = "openai"
    min_output_tokens = encoder.MIN_OUTPUT_TOKENS
    single_tool_call_options: ClassVar[JsonObject] = {"parallel_tool_calls": False}
    json_mode_fields: ClassVar[JsonObject] = {"text": {"format": {"type": "json_object"}}}

    def build_stream_url(self, base_url: str, model: str) -> str:
        return f"{base_url}/responses"

    def get_history_rules(self, profile: TargetProfile) -> HistoryRules:
        return HistoryRules(
            DEFAULT_CALL_ID_RULE,
            has_text_signatures=True,
            rejected_thinking_position="alone",
            restore_block=partial(
                blocks.restore_item, blocks.create_signer(profile.target.provider)
            ),
        )

    def list_provider_tools(self, body: Mapping[str, Any]) -> list[JsonObject]:
        tools = super().list_provider_tools(body)
        # A `shell` tool in a container runs at the provider, and is billed as code execution.
        environments = parse_objects([tool.get("environment") for tool in tools])
        if any(str(item.get("type")).startswith("container") for item in environments):
            tools.append({"type": "code_interpreter"})
        return tools

    def build_body(self, plan: RequestPlan) -> JsonObject:
        return encoder.build_body(plan)

    def build_schema_format(self, named_schema: JsonObject) -> JsonObject:
        return encoder.build_schema_format(named_schema)

    def add_reasoning_summary(self, body: JsonObject, plan: RequestPlan, summary: str) -> bool:
        if plan.rules.thinking == "none":
            return False
        body.setdefault("reasoning", {})["summary"] = summary
        return True

    def add_cache_retention(self, body: JsonObject, plan: RequestPlan, retention: str) -> bool:
        if plan.rules.cache != "retention":
            return False
        body["prompt_cache_retention"] = retention
        return True

    def add_prewarm(self, body: JsonObject, plan: RequestPlan, options: CompatOptions) -> bool:
        if plan.rules.cache != "options" and options.passthrough_apis != (self.api,):
            return False
        body.setdefault("prompt_cache_options", {})["prewarm"] = True
        return True

    def select_marker_writer(
        self, plan: RequestPlan, options: CompatOptions
    ) -> MarkerWriter | None:
        supports_breakpoints = (
            plan.rules.cache == "options" and self.api in options.passthrough_apis
        )
        if options.cache.has_breakpoints and supports_breakpoints:
            return encoder.add_cache_breakpoints
        return super().select_marker_writer(plan, options)


ADAPTER: Final = ResponsesAdapter()
