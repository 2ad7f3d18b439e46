"""The settings of a compatible endpoint's request that `StreamRequest` cannot express."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import UNSET, UnsetType
from pydantic import Field, InstanceOf

from streamweir.providers.encoding.cache_markers import CacheSettings
from streamweir.settings.catalog import ModelRules
from streamweir.settings.providers import Api
from streamweir.stream import StreamRequest
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import JsonObject


@dataclass(slots=True)
class CompatOptions:
    # The fields that were not translated, and the provider APIs that define them.
    passthrough_fields: JsonObject = field(default_factory=dict)
    passthrough_apis: tuple[Api, ...] = ()
    betas: tuple[str, ...] = ()
    disable_parallel_tool_calls: bool = False
    # Whether the output must be JSON even if `outputSchema` is absent or cannot be enforced.
    is_non_strict_json: bool = False
    # The `name` and `description` that OpenAI's APIs accept with a schema.
    schema_labels: JsonObject = field(default_factory=dict)
    # Anthropic's `output_config.effort` in a request that does not enable thinking.
    effort_without_thinking: str | None = None
    # Anthropic's exact `thinking.budget_tokens`.
    thinking_budget: int | None = None
    # The `reasoning.summary` of a Responses request. None is an explicit `null`.
    reasoning_summary: str | UnsetType | None = UNSET
    cache: CacheSettings = field(default_factory=CacheSettings)
    is_prewarm: bool = False
    use_provider_strict_default: bool = False
    # The provider tools that a target without them omits with a warning, instead of being skipped.
    optional_provider_tools: set[ProviderToolType] = field(default_factory=set)
    # Whether the protocol can retract a started tool call, which a continuation generates again.
    can_withdraw_calls: bool = False
    # Adds the fields without a native form to a body for the client's own vendor. It may replace
    # the body's values, but must not mutate them.
    restore_vendor_form: Callable[[JsonObject, ModelRules], None] | None = None
    # The warnings that apply only if the target is not the client's own vendor.
    cross_vendor_warnings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class CompatRequest(StreamRequest):
    extras: Annotated[InstanceOf[CompatOptions], Field(exclude=True)]
