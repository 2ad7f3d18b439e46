"""The differences between model families on Converse, by `ModelRules.converse_dialect`."""

from collections.abc import Callable, Mapping
from typing import Any, Final, Literal

from msgspec import Struct

from streamweir.settings.catalog import ConverseDialectName
from streamweir.stream.wire import JsonObject


class ConverseDialect(Struct, frozen=True):
    """The defaults send only what every model accepts."""

    # Builds the `additionalModelRequestFields` for an effort, which is `none` for "off".
    build_reasoning_fields: Callable[[str], JsonObject] | None = None
    # Whether `additionalModelRequestFields` takes the fields of Anthropic's Messages API.
    has_anthropic_fields: bool = False
    # The effort at which the model rejects an output limit and sampling parameters.
    unbounded_effort: str | None = None
    # The kinds of media that a `toolResult` may hold.
    result_media: tuple[str, ...] = ()
    # The kinds of block that may share a message with a `toolResult`.
    result_siblings: tuple[str, ...] = ()
    has_result_status: bool = False
    cache_sections: tuple[Literal["tools", "system", "messages"], ...] = ()
    # The kinds of message block that a `cachePoint` may follow.
    cacheable_blocks: tuple[str, ...] = ("text",)
    # Replaces these `ModelRules`, which describe the model on its vendor's own API.
    rule_overrides: Mapping[str, Any] = {}


def _build_nova_reasoning_fields(effort: str) -> JsonObject:
    if effort == "none":
        return {}
    return {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": effort}}


_TEXT_AND_IMAGE: Final = ("text", "image")
_OPENAI_OVERRIDES: Final = {"stop": False, "prefill": False, "cache": "implicit"}

DIALECTS: Final[Mapping[ConverseDialectName, ConverseDialect]] = {
    "plain": ConverseDialect(),
    "claude": ConverseDialect(
        has_anthropic_fields=True,
        result_media=("image", "document"),
        result_siblings=_TEXT_AND_IMAGE,
        has_result_status=True,
        cache_sections=("tools", "system", "messages"),
        cacheable_blocks=(
            *_TEXT_AND_IMAGE,
            "toolUse",
            "toolResult",
            "citationsContent",
            "document",
        ),
    ),
    "nova": ConverseDialect(
        _build_nova_reasoning_fields,
        unbounded_effort="high",
        result_media=("image",),
        result_siblings=(*_TEXT_AND_IMAGE, "document", "video", "audio"),
        has_result_status=True,
        cache_sections=("system", "messages"),
    ),
    "ergo": ConverseDialect(result_siblings=_TEXT_AND_IMAGE, cache_sections=("system",)),
    "llama": ConverseDialect(result_media=("image", "document")),
    "gpt": ConverseDialect(
        lambda effort: {"reasoning": {"effort": effort}},
        result_siblings=_TEXT_AND_IMAGE,
        rule_overrides={**_OPENAI_OVERRIDES, "sampling": "never", "inputs": ("image",)},
    ),
    "reasoning_effort": ConverseDialect(
        lambda effort: {"reasoning_effort": effort},
        result_siblings=_TEXT_AND_IMAGE,
        rule_overrides=_OPENAI_OVERRIDES,
    ),
    "qwen": ConverseDialect(
        lambda effort: {"reasoning_config": effort}, result_siblings=_TEXT_AND_IMAGE
    ),
}
