"""Model capabilities and prices, as used by both the built-in catalog and the operator."""

from typing import Annotated, Literal

from pydantic import Field

from streamweir.settings.base import SettingsSection
from streamweir.settings.limits import Count, NonNegativeNumber
from streamweir.settings.providers import LimitField
from streamweir.stream.messages import MediaKind
from streamweir.stream.request import ProviderToolType, Reasoning

SupportCondition = Literal["always", "without_thinking", "never"]
SchemaDialect = Literal["anthropic", "openai", "gemini", "plain"]
ProviderToolOption = Literal["maxUses", "allowedDomains", "blockedDomains"]
ConverseDialectName = Literal[
    "plain", "claude", "nova", "ergo", "llama", "gpt", "reasoning_effort", "qwen"
]


class ModelRules(SettingsSection):
    """The defaults apply to an unknown model."""

    thinking: Literal["effort", "budget", "none"] = "effort"
    """How the model's reasoning is controlled: by level, by token budget, or not at all."""
    efforts: Annotated[tuple[Reasoning, ...], Field(min_length=1)] = (
        "off",
        "low",
        "medium",
        "high",
    )
    """The supported `reasoning` levels. Include `off` if reasoning can be disabled."""
    thinks_by_default: bool = False
    """Whether the model reasons when the request has no `reasoning`."""
    off_as: Literal["disabled", "between_tools", "omit"] = "disabled"
    """The `thinking.type` that disables reasoning in Anthropic's API."""
    sampling: SupportCondition = "always"
    """When `temperature` and `topP` are accepted."""
    penalties: bool = True
    """Whether presence and frequency penalties are accepted."""
    forced_tool_choice: SupportCondition = "always"
    """When a tool call can be forced."""
    chat_tools: SupportCondition = "always"
    """When tools are accepted by a host that has `chat.restricts_reasoning`."""
    chat_search: bool = False
    """Whether the model searches the web on Chat Completions."""
    chat_limit_field: LimitField | None = None
    """The field for `maxTokens`, unless the host sets `chat.limit_field`."""
    stop: bool = True
    """Whether stop sequences are accepted."""
    prefill: bool = True
    """Whether the conversation may end with an assistant turn."""
    output_limit: Count | None = None
    """The maximum number of output tokens."""
    context_window: Count | None = None
    """The context size in tokens."""
    inputs: tuple[MediaKind, ...] = ("image", "document")
    """The kinds of media that the model reads."""
    media_types: tuple[str, ...] | None = None
    """The MIME types of the images and documents that it reads. Unset allows any."""
    media_in_results: bool = True
    """Whether a tool result may contain media."""
    output_schema: Literal["always", "without_tools", "never"] = "always"
    """When `outputSchema` is accepted."""
    schema_dialect: SchemaDialect = "openai"
    """The [subset of JSON Schema](translation.md#json-schemas) that the model enforces."""
    cache: Literal["implicit", "markers", "options", "retention", "switch"] = "implicit"
    """How prompt caching is controlled: `markers` for Claude, `options` or `retention` for GPT,
    `switch` for Gemini."""
    signed_calls: bool = False
    """Whether the first tool call of each step needs a Gemini thought signature."""
    provider_tools: tuple[ProviderToolType, ...] = ()
    """The supported provider tools."""
    provider_tool_options: tuple[ProviderToolOption, ...] = ()
    """The options of `webSearch` and `webFetch` that the provider enforces."""
    mixes_tools: bool = True
    """Whether one request may have both provider tools and functions."""
    tool_search: bool = False
    """Whether the provider can load deferred tools."""
    converse_dialect: ConverseDialectName = "plain"
    """The model's [Converse dialect](converse-interactions.md#converse-dialects)."""


class CatalogEntry(ModelRules):
    """An [override of the model catalog](providers.md#the-model-catalog). It changes only the
    fields that it sets. The defaults apply to an unknown model."""

    like: str | None = None
    """The id of a known model whose rules this entry inherits."""


class Price(SettingsSection):
    """A [price](pricing.md) in US dollars per million tokens."""

    input: NonNegativeNumber
    """The price of input tokens."""
    output: NonNegativeNumber
    """The price of output tokens."""
    cache_read: NonNegativeNumber | None = None
    """The price of cache reads. Defaults to `input`."""
    cache_write: NonNegativeNumber | None = None
    """The price of cache writes. Defaults to `input`."""
    cache_write_long: NonNegativeNumber | None = None
    """The price of cache writes kept an hour or more. Defaults to `cache_write`."""
    tool_fees: dict[str, NonNegativeNumber] = Field(default={})
    """US dollars per 1,000 uses, by tool name. An omitted tool has its list fee."""
