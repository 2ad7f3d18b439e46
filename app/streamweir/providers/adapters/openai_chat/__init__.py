"""The adapter for Chat Completions, as OpenAI and the compatible hosts implement it."""

from typing import ClassVar, Final

from streamweir.providers.adapters import ProviderAdapter
from streamweir.providers.adapters.openai_chat import encoder
from streamweir.providers.adapters.openai_chat.decoder import ChatDecoder
from streamweir.providers.adapters.openai_responses import COMMON_OPENAI_OPTIONS
from streamweir.providers.encoding.cache_markers import END_ANCHOR, MarkerWriter
from streamweir.providers.encoding.compat_options import CompatOptions
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.parameters import RequestPlan, TargetProfile
from streamweir.providers.encoding.tool_identifiers import CHAT_CALL_ID_RULES
from streamweir.providers.provider import Provider
from streamweir.settings.catalog import ModelRules
from streamweir.stream.wire import JsonObject


class ChatAdapter(ProviderAdapter):
    api = "openai-chat"
    requires_versioned_base_url = True
    decoder_class = ChatDecoder
    allowed_options = f"""
        {COMMON_OPENAI_OPTIONS} seed frequency_penalty presence_penalty logit_bias verbosity
        top_k min_p top_a typical_p repetition_penalty repeat_penalty random_seed safe_prompt
        response_format.type=json_object reasoning.exclude chat_template_kwargs.enable_thinking
        provider.order provider.only provider.ignore provider.sort provider.allow_fallbacks
        provider.require_parameters provider.quantizations provider.max_price
        provider.data_collection=deny provider.zdr=true
    """
    input_kinds = ("image", "document", "audio", "video")
    provider_tool_types = ("webSearch",)
    default_model_rules = ModelRules(inputs=input_kinds)
    clouds = ("azure",)
    vendor_host = "openai"
    single_tool_call_options: ClassVar[JsonObject] = {"parallel_tool_calls": False}
    json_mode_fields: ClassVar[JsonObject] = {"response_format": {"type": "json_object"}}

    def build_stream_url(self, base_url: str, model: str) -> str:
        return f"{base_url}/chat/completions"

    def get_history_rules(self, profile: TargetProfile) -> HistoryRules:
        return HistoryRules(
            CHAT_CALL_ID_RULES[profile.chat.call_ids],
            requires_user_first=profile.chat.alternating_roles,
            supports_document_urls=profile.chat.documents != "file",
            accepts_unsigned_thinking=profile.chat.reasoning_field != "none",
            has_late_signatures=True,
        )

    def build_body(self, plan: RequestPlan) -> JsonObject:
        return encoder.build_body(plan)

    def restrict_model_rules(self, rules: ModelRules, provider: Provider) -> ModelRules:
        inputs = [kind for kind in rules.inputs if kind != "video" or provider.host.accepts_video]
        return rules.model_copy(
            update={
                "inputs": tuple(inputs),
                "provider_tools": rules.provider_tools if rules.chat_search else (),
                "provider_tool_options": (),
            }
        )

    def build_schema_format(self, named_schema: JsonObject) -> JsonObject:
        return encoder.build_schema_format(named_schema)

    def add_cache_retention(self, body: JsonObject, plan: RequestPlan, retention: str) -> bool:
        if plan.chat.cache != "openai" or plan.rules.cache != "retention":
            return False
        body["prompt_cache_retention"] = retention
        return True

    def add_prewarm(self, body: JsonObject, plan: RequestPlan, options: CompatOptions) -> bool:
        if (plan.chat.cache, plan.rules.cache) in (("markers", "markers"), ("openai", "options")):
            plan.warn_prewarm_generates_output()
            return True
        return False

    def select_marker_writer(
        self, plan: RequestPlan, options: CompatOptions
    ) -> MarkerWriter | None:
        cache = options.cache
        if plan.rules.cache == plan.chat.cache == "markers":
            # `build_body` already marks the end of the prompt.
            return None if cache.markers.keys() == {END_ANCHOR} else encoder.add_cache_markers
        supports_breakpoints = plan.rules.cache == "options" and (
            plan.chat.cache == "openai" or self.api in options.passthrough_apis
        )
        if cache.has_breakpoints and supports_breakpoints:
            return encoder.add_cache_breakpoints
        return super().select_marker_writer(plan, options)


ADAPTER: Final = ChatAdapter()
