"""The content blocks and messages of a conversation."""

from collections import Counter
from contextvars import ContextVar
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from streamweir.stream.arguments import coerce_arguments
from streamweir.stream.wire import JsonObject, Omittable, WireModel

StopReason = Literal["stop", "length", "toolUse", "error", "aborted"]
MediaKind = Literal["image", "document", "audio", "video"]
# Otherwise pydantic builds an error for every invalid item of a long list.
_FAIL_FAST = Field(fail_fast=True)


class Text(WireModel):
    type: Literal["text"] = "text"
    text: str
    signature: Omittable[str] = None


class Thinking(WireModel):
    type: Literal["thinking"] = "thinking"
    thinking: str
    signature: Omittable[str] = None
    redacted: Omittable[bool] = None


class ToolCall(WireModel):
    """A truncated call has null `arguments`, and its text in `rawArguments`."""

    type: Literal["toolCall"] = "toolCall"
    id: str
    name: str
    arguments: Annotated[JsonObject | None, BeforeValidator(coerce_arguments)]
    raw_arguments: Omittable[str] = None
    signature: Omittable[str] = None


class ProviderToolCall(WireModel):
    """A call that the provider runs itself. A truncated call has null `arguments`."""

    type: Literal["providerToolCall"] = "providerToolCall"
    id: str
    name: str
    arguments: JsonObject | None
    signature: Omittable[str] = None


class Source(WireModel):
    url: str
    title: Omittable[str] = None


class ProviderToolResult(WireModel):
    """`result` is the readable part, such as a program's output or a page's title."""

    type: Literal["providerToolResult"] = "providerToolResult"
    tool_call_id: str
    name: str
    result: Omittable[str] = None
    sources: Omittable[Annotated[list[Source], _FAIL_FAST]] = None
    is_error: Omittable[bool] = None
    signature: Omittable[str] = None


class File(WireModel):
    """A file that the model or a provider tool made: base64 `data`, a `url` or a `fileId`."""

    type: Literal["file"] = "file"
    mime_type: str
    data: Omittable[str] = None
    url: Omittable[str] = None
    file_id: Omittable[str] = None
    name: Omittable[str] = None
    signature: Omittable[str] = None


class ProviderData(WireModel):
    """A block with no provider-independent form, kept in `signature` for the next request."""

    type: Literal["providerData"] = "providerData"
    name: str
    signature: str


class Citation(WireModel):
    """`start` and `end` (exclusive) count code points in the text block at `contentIndex`."""

    url: Omittable[str] = None
    title: Omittable[str] = None
    document_index: Omittable[int] = None
    cited_text: Omittable[str] = None
    content_index: Omittable[int] = None
    start: Omittable[int] = None
    end: Omittable[int] = None


class Join(WireModel):
    """The position at which `provider` and `model` continued a response that had failed.

    `offset` counts code points in the block at `contentIndex`, and is 0 for a new block.
    """

    content_index: int
    offset: int
    provider: str
    model: str


class Media(WireModel):
    """An input file, as base64 `data` or as a `url` that is forwarded, never fetched."""

    type: MediaKind
    mime_type: Annotated[str, Field(pattern=r"^[\w.+-]+/[\w.+-]+")]
    data: Omittable[Annotated[str, Field(min_length=1)]] = None
    url: Omittable[Annotated[str, Field(min_length=1)]] = None
    name: Omittable[str] = None
    detail: Omittable[Literal["low", "high", "original", "auto"]] = Field(
        default=None, description="The image resolution for OpenAI's two APIs."
    )
    citations: Omittable[bool] = Field(
        default=None, description="Requests citations into a document."
    )

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if (self.data is None) == (self.url is None):
            raise ValueError("give either `data` (base64) or `url`")
        if self.citations and self.type != "document":
            raise ValueError("`citations` applies only to a block of type `document`")
        return self


# Set while a large request is validated. For a small one, the saving is not worth the CPU time.
shares_field_sets = ContextVar("shares_field_sets", default=False)
_shared_field_sets: dict[frozenset[str], set[str]] = {}


def _share_field_set(item: WireModel) -> WireModel:
    """Interns pydantic's per-instance set of field names, which is half of a block's memory.

    Because it is Python code, it also releases the GIL while a long list is validated.
    """
    if shares_field_sets.get():
        names = item.__pydantic_fields_set__
        shared = _shared_field_sets.setdefault(frozenset(names), names)
        object.__setattr__(item, "__pydantic_fields_set__", shared)
    return item


_SHARE_FIELD_SET = AfterValidator(_share_field_set)
# These blocks have no deltas: each arrives whole in its end event.
AtomicBlock = ProviderToolCall | ProviderToolResult | File | ProviderData
AtomicBlockType = Literal["providerToolCall", "providerToolResult", "file", "providerData"]
AssistantBlock = Annotated[Text | Thinking | ToolCall | AtomicBlock, Field(discriminator="type")]
InputBlock = Annotated[Text | Media, Field(discriminator="type")]
InputContent = Annotated[
    str | Annotated[list[Annotated[InputBlock, _SHARE_FIELD_SET]], _FAIL_FAST],
    Field(union_mode="left_to_right"),
]


class Usage(WireModel):
    """The first four counts are disjoint and add up to `totalTokens`. `cost` is in US dollars."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: Omittable[int] = None
    total_tokens: int = 0
    cost: Omittable[float] = None
    estimated: Omittable[bool] = None
    provider_tool_calls: Omittable[dict[str, int]] = Field(
        default=None, description="The number of billed uses of each provider tool."
    )

    def __add__(self, other: "Usage") -> "Usage":
        """The sum has no `cost` if an operand has unpriced tokens, since it would be too low."""
        operands = (self, other)
        costs = [usage.cost for usage in operands if usage.total_tokens or usage.cost is not None]
        reasoning = [usage.reasoning for usage in operands if usage.reasoning is not None]
        tool_calls = Counter(self.provider_tool_calls) + Counter(other.provider_tool_calls)
        return Usage(
            input=self.input + other.input,
            output=self.output + other.output,
            cache_read=self.cache_read + other.cache_read,
            cache_write=self.cache_write + other.cache_write,
            reasoning=sum(reasoning) if reasoning else None,
            total_tokens=self.total_tokens + other.total_tokens,
            cost=round(sum(filter(None, costs)), 12) if costs and None not in costs else None,
            estimated=self.estimated or other.estimated,
            provider_tool_calls=dict(tool_calls) or None,
        )


class Timing(WireModel):
    first_content_ms: Omittable[int] = None
    total_ms: int
    attempts: int


class SystemMessage(WireModel):
    """Appended to the system prompt."""

    role: Literal["system"] = "system"
    content: str


class UserMessage(WireModel):
    role: Literal["user"] = "user"
    content: InputContent


class ToolResultMessage(WireModel):
    role: Literal["toolResult"] = "toolResult"
    tool_call_id: str
    tool_name: Omittable[str] = None
    content: InputContent
    is_error: Omittable[bool] = None


class AssistantTurn(WireModel):
    """An assistant message in a request: a terminal event's `message`, or one written by hand."""

    role: Literal["assistant"] = "assistant"
    content: Annotated[
        str | Annotated[list[Annotated[AssistantBlock, _SHARE_FIELD_SET]], _FAIL_FAST],
        Field(union_mode="left_to_right"),
    ]
    citations: Omittable[Annotated[list[Citation], _FAIL_FAST]] = None
    joins: Omittable[Annotated[list[Join], _FAIL_FAST]] = None
    provider: Omittable[str] = None
    api: Omittable[str] = None
    model: Omittable[str] = None
    response_model: Omittable[str] = None
    response_id: Omittable[str] = None
    stop_reason: Omittable[StopReason] = None
    raw_stop_reason: Omittable[str] = None
    stop_sequence: Omittable[str] = None
    error_message: Omittable[str] = None
    usage: Omittable[Usage] = None
    warnings: Omittable[Annotated[list[str], _FAIL_FAST]] = None
    timing: Omittable[Timing] = None


class AssistantMessage(AssistantTurn):
    """A model's response. It can be appended to `messages` as it is and sent to any model."""

    content: list[AssistantBlock]
    provider: str
    api: str
    model: str
    stop_reason: StopReason
    usage: Usage
    timing: Timing


Message = Annotated[
    SystemMessage | UserMessage | AssistantTurn | ToolResultMessage, Field(discriminator="role")
]
Conversation = Annotated[list[Annotated[Message, _SHARE_FIELD_SET]], _FAIL_FAST]
