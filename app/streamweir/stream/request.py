"""The provider-independent request."""

from typing import Annotated, Final, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from streamweir.stream.messages import Conversation
from streamweir.stream.wire import (
    DefaultIfNull,
    JsonObject,
    NotBoolean,
    Omittable,
    WireModel,
    coerce_to_list,
)

Reasoning = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]
CacheMode = Literal["none", "short", "long"]
StreamFormat = Literal["events", "chunks"]
ProviderToolType = Literal["webSearch", "webFetch", "codeExecution", "imageGeneration"]
Recovery = Literal["none", "continue"]

Name = Annotated[str, Field(min_length=1, max_length=512)]
Domains = Annotated[
    list[Name],
    Field(max_length=256),
    BeforeValidator(coerce_to_list, json_schema_input_type=Name | list[Name]),
]
HedgeDelay = Annotated[int, Field(ge=0, le=600_000), NotBoolean]

MAX_USER_CHARS: Final = 256
MAX_TAG_CHARS: Final = 64
MAX_TAG_COUNT: Final = 16
Tags = Annotated[
    list[Annotated[str, Field(max_length=MAX_TAG_CHARS)]],
    Field(max_length=MAX_TAG_COUNT),
    BeforeValidator(coerce_to_list, json_schema_input_type=str | list[str]),
]


class Tool(WireModel):
    name: Name
    description: Omittable[str] = None
    parameters: Omittable[JsonObject] = None
    strict: Omittable[bool] = None
    deferred: Omittable[bool] = Field(
        default=None, description="The provider's tool search loads the tool when it is needed."
    )


class ProviderTool(WireModel):
    """A tool that the provider runs. Only `webSearch` and `webFetch` take options."""

    type: ProviderToolType
    max_uses: Omittable[Annotated[int, Field(ge=1, le=1000), NotBoolean]] = None
    allowed_domains: Omittable[Domains] = None
    blocked_domains: Omittable[Domains] = None

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        has_options = self.max_uses or self.allowed_domains or self.blocked_domains
        if has_options and self.type not in ("webSearch", "webFetch"):
            raise ValueError(f"`{self.type}` takes no options")
        return self


class NamedTool(WireModel):
    name: Name


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class RequestOptions(WireModel):
    """All request fields except the conversation."""

    model: Name = Field(description="`provider/model`, or an alias.")
    system_prompt: Omittable[str] = None
    tools: Omittable[Annotated[list[Tool], Field(fail_fast=True)]] = None
    provider_tools: Omittable[Annotated[list[ProviderTool], Field(max_length=16)]] = None
    tool_choice: Omittable[ToolChoice] = None
    reasoning: Omittable[Reasoning] = None
    max_tokens: Omittable[Annotated[int, Field(ge=1, le=2**31 - 1), NotBoolean]] = None
    temperature: Omittable[Annotated[float, Field(ge=0, le=2), NotBoolean]] = None
    top_p: Omittable[Annotated[float, Field(ge=0, le=1), NotBoolean]] = None
    stop: Omittable[
        Annotated[
            list[Name],
            Field(max_length=64),
            BeforeValidator(coerce_to_list, json_schema_input_type=Name | list[Name]),
        ]
    ] = None
    output_schema: Omittable[JsonObject] = Field(
        default=None, description="A JSON Schema for the response."
    )
    cache: Omittable[CacheMode] = None
    provider_options: Omittable[dict[str, JsonObject]] = Field(
        default=None,
        description="By provider: fields merged into that provider's request body.",
    )
    fallbacks: Omittable[Annotated[list[Name], Field(max_length=16)]] = None
    recovery: Omittable[Recovery] = Field(
        default=None, description="`continue` resumes a response after the provider fails in it."
    )
    hedge_after_ms: Omittable[HedgeDelay] = Field(
        default=None, description="Also starts the next target if no content has arrived by then."
    )
    user: Omittable[Annotated[str, Field(max_length=MAX_USER_CHARS)]] = Field(
        default=None, description="The end user, for usage reports. No provider receives it."
    )
    tags: Omittable[Tags] = Field(
        default=None, description="Labels for usage reports. No provider receives them."
    )
    format: Annotated[StreamFormat, DefaultIfNull] = "events"
    coalesce_ms: Annotated[int, Field(ge=0, le=1000), NotBoolean, DefaultIfNull] = 50
    partial_arguments: Annotated[bool, DefaultIfNull] = False
    resumable: Annotated[bool, DefaultIfNull] = False


class StreamRequest(RequestOptions):
    prompt: Omittable[str] = Field(default=None, description="Appended as the last user message.")
    messages: Omittable[Conversation] = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.prompt and not self.messages:
            raise ValueError("give a `prompt`, `messages` or both")
        names = {tool.name for tool in self.tools or ()}
        if len(names) < len(self.tools or ()):
            raise ValueError("two of the `tools` have the same name")
        if (tools := self.provider_tools) and len({tool.type for tool in tools}) < len(tools):
            raise ValueError("two of the `providerTools` have the same type")
        if self.tool_choice == "required" and not (names or self.provider_tools):
            raise ValueError("`toolChoice` is `required`, but there are no `tools`")
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.name not in names:
            raise ValueError(
                f"`toolChoice` names {self.tool_choice.name!r}, which is not in `tools`"
            )
        return self
