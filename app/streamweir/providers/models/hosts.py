"""The providers that need no configuration beyond their key. A new compatible host is a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from streamweir.settings.catalog import ModelRules
from streamweir.settings.providers import Api, ChatDialect


@dataclass(frozen=True, slots=True)
class Host:
    api: Api
    base_url: str = ""
    # The first variable that is set is used.
    key_variables: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    # Keys that are often set for another purpose, so that alone they do not enable the host.
    shared_key_variables: tuple[str, ...] = ()
    # Runs on the operator's own machines, so the key is optional and the URL enables it.
    is_self_hosted: bool = False
    example_model: str = "MODEL"
    # Its section of catalog.toml.
    catalog_section: str = ""
    # Its provider id in genai-prices. `{suffix}` is the part of a model id after the colon.
    price_provider_id: str = ""
    chat: ChatDialect = field(default_factory=ChatDialect)
    # Overrides the catalog for every model on this host.
    rules: ModelRules = field(default_factory=ModelRules)
    # Whether its Chat Completions API has `video_url` parts.
    accepts_video: bool = False
    # Id prefixes of the models whose reasoning cannot be disabled on this host.
    mandatory_reasoning_prefixes: tuple[str, ...] = ()


_OPEN_MODEL_RULES: Final = ModelRules(schema_dialect="plain")
_SELF_HOSTED_RULES: Final = ModelRules(inputs=("image",), schema_dialect="plain")

HOSTS: Final[Mapping[str, Host]] = {
    "anthropic": Host(
        "anthropic-messages",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ("ANTHROPIC_BASE_URL",),
        example_model="claude-haiku-5-5",
        catalog_section="anthropic",
        price_provider_id="anthropic",
        rules=ModelRules(sampling="never"),
    ),
    "openai": Host(
        "openai-responses",
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        ("OPENAI_BASE_URL",),
        example_model="gpt-6-luna",
        catalog_section="openai",
        price_provider_id="openai",
        chat=ChatDialect(
            limit_field="max_completion_tokens",
            system_role="developer",
            restricts_reasoning=True,
            cache="openai",
        ),
    ),
    "gemini": Host(
        "google-generative-ai",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        ("GOOGLE_GEMINI_BASE_URL", "GEMINI_BASE_URL"),
        example_model="gemini-3.8-flash",
        catalog_section="gemini",
        price_provider_id="google",
    ),
    "openrouter": Host(
        "openai-chat",
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        ("OPENROUTER_BASE_URL",),
        example_model="openai/gpt-6-luna",
        price_provider_id="openrouter",
        chat=ChatDialect(
            limit_field="max_tokens",
            reasoning_control="reasoning",
            documents="file_or_url",
            cache="markers",
            provider_tools="server_tools",
        ),
        rules=ModelRules(
            signed_calls=False,
            provider_tools=("webSearch", "webFetch", "imageGeneration"),
            provider_tool_options=("maxUses", "allowedDomains", "blockedDomains"),
            mixes_tools=True,
        ),
        accepts_video=True,
        mandatory_reasoning_prefixes=(
            "z-ai/glm-5.3",
            "mistralai/mistral-large-4",
            "moonshotai/kimi-k2-thinking",
            "minimax/minimax-m2.",
            "openai/gpt-5.2-codex",
            "openai/gpt-6.1-terra-pro",
        ),
    ),
    "deepseek": Host(
        "openai-chat",
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        ("DEEPSEEK_BASE_URL",),
        example_model="deepseek-flash",
        catalog_section="deepseek",
        price_provider_id="deepseek",
        chat=ChatDialect(
            reasoning_control="thinking",
            reasoning_field="reasoning_content",
            reasoning_required=True,
        ),
        rules=ModelRules(output_schema="never"),
    ),
    "groq": Host(
        "openai-chat",
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        ("GROQ_BASE_URL",),
        example_model="openai/gpt-oss-20b",
        catalog_section="groq",
        price_provider_id="groq",
        chat=ChatDialect(
            limit_field="max_completion_tokens",
            reasoning_field="reasoning",
            think_tags=True,
            provider_tools="search_settings",
        ),
        rules=ModelRules(
            media_types=("image/jpeg", "image/png", "image/webp", "image/gif"),
            provider_tools=("webSearch", "webFetch", "codeExecution"),
            provider_tool_options=("allowedDomains", "blockedDomains"),
        ),
    ),
    "mistral": Host(
        "openai-chat",
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        ("MISTRAL_BASE_URL",),
        example_model="mistral-small-latest",
        catalog_section="mistral",
        price_provider_id="mistral",
        chat=ChatDialect(
            stream_options=False,
            reasoning_field="content",
            call_ids="nine_characters",
            named_results=True,
            documents="document_url",
        ),
        rules=ModelRules(prefill=False, schema_dialect="plain"),
    ),
    "xai": Host(
        "openai-chat",
        "https://api.x.ai/v1",
        ("XAI_API_KEY",),
        ("XAI_BASE_URL",),
        example_model="grok-4.7",
        catalog_section="xai",
        price_provider_id="x-ai",
        chat=ChatDialect(limit_field="max_completion_tokens", reasoning_field="reasoning_content"),
        rules=ModelRules(stop=False, schema_dialect="plain"),
    ),
    "together": Host(
        "openai-chat",
        "https://api.together.ai/v1",
        ("TOGETHER_API_KEY",),
        ("TOGETHER_BASE_URL",),
        example_model="openai/gpt-oss-120b",
        price_provider_id="together",
        chat=ChatDialect(
            reasoning_control="reasoning_enabled", reasoning_field="reasoning", think_tags=True
        ),
        rules=_OPEN_MODEL_RULES,
        accepts_video=True,
    ),
    "fireworks": Host(
        "openai-chat",
        "https://api.fireworks.ai/inference/v1",
        ("FIREWORKS_API_KEY",),
        ("FIREWORKS_BASE_URL",),
        example_model="accounts/fireworks/models/gpt-oss-120b",
        price_provider_id="fireworks",
        chat=ChatDialect(reasoning_field="reasoning_content", think_tags=True),
        rules=_OPEN_MODEL_RULES,
    ),
    "cerebras": Host(
        "openai-chat",
        "https://api.cerebras.ai/v1",
        ("CEREBRAS_API_KEY",),
        ("CEREBRAS_BASE_URL",),
        example_model="gpt-oss-120b",
        price_provider_id="cerebras",
        chat=ChatDialect(
            limit_field="max_completion_tokens", reasoning_field="reasoning", think_tags=True
        ),
        rules=_OPEN_MODEL_RULES,
    ),
    "perplexity": Host(
        "openai-chat",
        "https://api.perplexity.ai",
        ("PERPLEXITY_API_KEY",),
        ("PERPLEXITY_BASE_URL",),
        example_model="sonar",
        catalog_section="perplexity",
        price_provider_id="perplexity",
        chat=ChatDialect(
            stream_options=False,
            think_tags=True,
            alternating_roles=True,
            provider_tools="search_domain_filter",
        ),
        rules=ModelRules(
            inputs=("image",),
            prefill=False,
            stop=False,
            schema_dialect="plain",
            provider_tools=("webSearch",),
            provider_tool_options=("allowedDomains", "blockedDomains"),
        ),
    ),
    "moonshot": Host(
        "openai-chat",
        "https://api.moonshot.ai/v1",
        ("MOONSHOT_API_KEY",),
        ("MOONSHOT_BASE_URL",),
        example_model="kimi-k3",
        catalog_section="moonshot",
        price_provider_id="moonshotai",
        chat=ChatDialect(
            reasoning_control="thinking",
            reasoning_field="reasoning_content",
            reasoning_required=True,
            tool_choice="unnamed",
        ),
        rules=_OPEN_MODEL_RULES,
        accepts_video=True,
    ),
    "zai": Host(
        "openai-chat",
        "https://api.z.ai/api/paas/v4",
        ("ZAI_API_KEY",),
        ("ZAI_BASE_URL",),
        example_model="glm-5.3-flash",
        catalog_section="zai",
        price_provider_id="zai",
        chat=ChatDialect(
            reasoning_control="thinking", reasoning_field="reasoning_content", tool_choice="ignored"
        ),
        rules=ModelRules(
            forced_tool_choice="never", output_schema="never", stop=False, schema_dialect="plain"
        ),
        accepts_video=True,
    ),
    "qwen": Host(
        "openai-chat",
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        ("DASHSCOPE_API_KEY", "QWEN_API_KEY"),
        ("DASHSCOPE_BASE_URL", "QWEN_BASE_URL"),
        example_model="qwen3.8-flash",
        chat=ChatDialect(reasoning_control="enable_thinking", reasoning_field="reasoning_content"),
        # Its models differ in their levels, but all that reason have the switch.
        rules=ModelRules(
            efforts=("off", "high"), forced_tool_choice="without_thinking", schema_dialect="plain"
        ),
        accepts_video=True,
    ),
    "nvidia": Host(
        "openai-chat",
        "https://integrate.api.nvidia.com/v1",
        ("NVIDIA_API_KEY",),
        ("NVIDIA_BASE_URL",),
        example_model="nvidia/nemotron-3-ultra-550b-a55b",
        chat=ChatDialect(
            reasoning_control="template",
            reasoning_field="reasoning_content",
            think_tags=True,
            alternating_roles=True,
        ),
        rules=_OPEN_MODEL_RULES,
        accepts_video=True,
    ),
    "huggingface": Host(
        "openai-chat",
        "https://router.huggingface.co/v1",
        ("HUGGINGFACE_API_KEY",),
        ("HUGGINGFACE_BASE_URL",),
        shared_key_variables=("HF_TOKEN",),
        example_model="openai/gpt-oss-120b",
        # The price depends on the partner, which a suffix of the model id selects.
        price_provider_id="huggingface_{suffix}",
        chat=ChatDialect(think_tags=True),
        rules=_OPEN_MODEL_RULES,
    ),
    "sglang": Host(
        "openai-chat",
        "",
        ("SGLANG_API_KEY",),
        ("SGLANG_BASE_URL",),
        is_self_hosted=True,
        # It derives each chat template's own thinking switch from `reasoning_effort`.
        chat=ChatDialect(
            reasoning_field="reasoning_content", think_tags=True, alternating_roles=True
        ),
        rules=_SELF_HOSTED_RULES,
    ),
    "lmstudio": Host(
        "openai-chat",
        "",
        ("LMSTUDIO_API_KEY", "LM_API_TOKEN"),
        ("LMSTUDIO_BASE_URL", "LM_STUDIO_BASE_URL"),
        is_self_hosted=True,
        chat=ChatDialect(
            reasoning_field="reasoning_content",
            think_tags=True,
            alternating_roles=True,
            tool_choice="unnamed",
        ),
        rules=_SELF_HOSTED_RULES,
    ),
    "vllm": Host(
        "openai-chat",
        "",
        ("VLLM_API_KEY",),
        ("VLLM_BASE_URL",),
        is_self_hosted=True,
        chat=ChatDialect(reasoning_field="reasoning", think_tags=True, alternating_roles=True),
        rules=_SELF_HOSTED_RULES,
    ),
    "ollama": Host(
        "openai-chat",
        "http://127.0.0.1:11434/v1",
        ("OLLAMA_API_KEY",),
        ("OLLAMA_BASE_URL",),
        is_self_hosted=True,
        chat=ChatDialect(reasoning_field="reasoning", think_tags=True, tool_choice="ignored"),
        rules=_SELF_HOSTED_RULES.model_copy(update={"forced_tool_choice": "never"}),
    ),
    "llamacpp": Host(
        "openai-chat",
        "",
        ("LLAMACPP_API_KEY",),
        ("LLAMACPP_BASE_URL",),
        is_self_hosted=True,
        chat=ChatDialect(
            reasoning_control="template",
            reasoning_field="reasoning_content",
            think_tags=True,
            alternating_roles=True,
            tool_choice="unnamed",
        ),
        rules=_SELF_HOSTED_RULES.model_copy(update={"prefill": True}),
    ),
}
