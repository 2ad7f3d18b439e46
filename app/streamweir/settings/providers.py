"""Settings for providers and model aliases."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, ValidationInfo, field_validator

from streamweir.settings.base import SettingsSection
from streamweir.settings.limits import NonNegativeNumber
from streamweir.stream.request import HedgeDelay, Recovery

Api = Literal[
    "anthropic-messages",
    "openai-responses",
    "openai-chat",
    "google-generative-ai",
    "google-interactions",
    "bedrock-converse",
]
Cloud = Literal["azure", "bedrock", "vertex"]
LimitField = Literal["max_tokens", "max_completion_tokens"]


def validate_base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give a URL that starts with http:// or https://")
    try:
        parts.hostname.encode("idna")
    except UnicodeError:
        raise ValueError("its host is not a valid name") from None
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("give the URL alone, with no credentials, query or fragment")
    return url.rstrip("/")


def _validate_variable_name(name: str) -> str:
    if not name.isidentifier():
        raise ValueError("give the name of a variable that holds the key, not the key itself")
    return name


class ChatDialect(SettingsSection):
    """How a host differs from others on the Chat Completions API."""

    limit_field: LimitField = "max_tokens"
    """The field for `maxTokens`. OpenAI's reasoning models default to `max_completion_tokens`."""
    system_role: Literal["system", "developer"] = "system"
    """The role of the system prompt."""
    stream_options: bool = True
    """Whether usage is requested with `stream_options`."""
    reasoning_control: Literal[
        "reasoning_effort",
        "reasoning",
        "reasoning_enabled",
        "thinking",
        "enable_thinking",
        "template",
    ] = "reasoning_effort"
    """The field for `reasoning`. In order: `reasoning_effort`, `reasoning.effort`,
    `reasoning.enabled`, `thinking.type`, `enable_thinking`, `chat_template_kwargs`. With an on/off
    field, a model that has several levels also gets `reasoning_effort`."""
    reasoning_field: Literal["none", "reasoning", "reasoning_content", "content"] = "none"
    """The field in which earlier thinking is sent back. `reasoning_details` is always sent."""
    reasoning_required: bool = False
    """Whether `reasoning_field` is sent on every assistant turn, even if empty."""
    think_tags: bool = False
    """Whether a leading `<think>...</think>` is decoded as thinking, even if unclosed. Enabled for
    self-hosted servers, Groq, Together, Fireworks, Cerebras, Perplexity, NVIDIA and Hugging
    Face."""
    restricts_reasoning: bool = False
    """Whether the host rejects effort `max` and applies the model's `chat_tools`, as OpenAI
    does."""
    call_ids: Literal["usual", "nine_characters"] = "usual"
    """The format of tool call ids: up to 40 characters, or Mistral's nine."""
    named_results: bool = False
    """Whether a tool result carries the tool's `name`."""
    alternating_roles: bool = False
    """Whether consecutive user messages are merged."""
    tool_choice: Literal["all", "unnamed", "ignored"] = "all"
    """The `tool_choice` values that the host honors. With `unnamed`, a named tool is required and
    sent alone. With `ignored`, `none` sends no tools."""
    documents: Literal["file", "file_or_url", "document_url"] = "file"
    """The format of a document part."""
    provider_tools: Literal[
        "web_search_options", "server_tools", "search_domain_filter", "search_settings"
    ] = "web_search_options"
    """How provider tools are requested. In order: as on OpenAI, OpenRouter, Perplexity, Groq."""
    cache: Literal["none", "markers", "openai"] = "none"
    """The kind of cache control that the host forwards."""


class ProviderSettings(SettingsSection):
    """A [provider](providers.md). Unset fields come from its known host."""

    host: str | None = None
    """The [known host](providers.md#hosts) whose defaults apply. Defaults to the table's name."""
    api: Api | None = None
    """The API that the provider serves."""
    base_url: Annotated[str, AfterValidator(validate_base_url)] | None = None
    """As the vendor's SDK takes it: with `/v1` for the OpenAI APIs, and without for the others."""
    api_key_env: Annotated[str, AfterValidator(_validate_variable_name)] | None = None
    """The environment variable that holds the provider's key. It must be set."""
    headers: dict[str, SecretStr] = Field(default={})
    """[Extra headers](providers.md#extra-headers) for every request."""
    headers_env: dict[str, Annotated[str, AfterValidator(_validate_variable_name)]] = Field(
        default={}
    )
    """Extra headers, each with the name of the variable that holds its value."""
    cloud: Cloud | None = None
    """The [cloud platform](providers.md#clouds) that serves the API."""
    region: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")] | None = None
    """The region of Bedrock or Vertex."""
    project: str | None = None
    """The project of Vertex."""
    api_version: str | None = None
    """The API version of Azure. If unset, the `/openai/v1` route is used."""
    allow_options: tuple[str, ...] = ()
    """Additions to the [allowed `providerOptions`](translation.md#provider-options)."""
    passthrough: bool | None = None
    """Whether a compatible route of the same API [forwards requests unchanged](passthrough.md).
    Enabled for `anthropic`, `openai`, `gemini` and their clouds."""
    chat: ChatDialect = ChatDialect()


class Alias(SettingsSection):
    """A [model alias](routing.md#aliases)."""

    targets: Annotated[list[str], Field(min_length=1)]
    """`provider/model` names, tried in order."""
    weights: list[Annotated[NonNegativeNumber, Field(le=10**9)]] | None = None
    """One number for each target, to [balance](routing.md#balancing) conversations."""
    recovery: Recovery = "none"
    """Whether to [continue a response](routing.md#continuing-after-a-failure) after its provider
    fails."""
    hedge_after_ms: HedgeDelay | None = None
    """[Also start the next target](routing.md#hedging) if no content has arrived by then."""

    @field_validator("weights")
    @classmethod
    def _check_weights(
        cls, weights: list[float] | None, info: ValidationInfo
    ) -> list[float] | None:
        targets = info.data.get("targets")
        if weights is not None and targets and len(weights) != len(targets):
            raise ValueError(f"give {len(targets)} numbers, one for each of `targets`")
        if weights and not any(weights):
            raise ValueError("give at least one target a weight above 0")
        return weights
