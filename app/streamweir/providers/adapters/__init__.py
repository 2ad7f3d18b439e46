"""`ProviderAdapter`: everything that differs between provider APIs.

Each subpackage defines one subclass and its `ADAPTER` instance, which `registry.py` lists.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import parse_list
from streamweir.providers.decoding.decoder import Decoder
from streamweir.providers.decoding.framing import Framing, FramingFactory, SseFraming
from streamweir.providers.encoding.cache_markers import MarkerWriter, warn_breakpoints_dropped
from streamweir.providers.encoding.compat_options import CompatOptions
from streamweir.providers.encoding.normalized_messages import HistoryRules
from streamweir.providers.encoding.parameters import RequestPlan, TargetProfile
from streamweir.providers.provider import Provider, Target
from streamweir.providers.token_counts import parse_objects
from streamweir.settings.catalog import ModelRules
from streamweir.settings.providers import Api, Cloud
from streamweir.stream import ErrorInfo
from streamweir.stream.messages import MediaKind
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import JsonObject


class DecoderFactory(Protocol):
    def __call__(
        self, blocks: BlockBuilder, framing: Framing, provider: Provider | None
    ) -> Decoder[Any]:
        """`provider` is for a decoder that authenticates account state in signatures."""


class ProviderAdapter(ABC):
    """Stateless, and without I/O. By default, each optional feature is unsupported."""

    api: ClassVar[Api]

    # Imported at start-up if a provider has this API, and otherwise never.
    required_modules: ClassVar[tuple[str, ...]] = ()

    # URLs and headers

    key_header: ClassVar[str] = "authorization"
    key_prefix: ClassVar[str] = "Bearer "
    headers: ClassVar[Mapping[str, str]] = {}
    # Comma-separated headers, in which the values of a request extend those of the provider.
    list_headers: ClassVar[tuple[str, ...]] = ()
    # Whether `base_url` must include the version path, such as `/v1`.
    requires_versioned_base_url: ClassVar[bool] = False
    # The query parameter that selects the next page of the model list.
    cursor_parameter: ClassVar[str] = "after"

    @abstractmethod
    def build_stream_url(self, base_url: str, model: str) -> str: ...

    def build_models_url(self, base_url: str) -> str:
        return f"{base_url}/models"

    def build_fallback_models_url(self, base_url: str) -> str | None:
        """The URL to request if the one from `build_models_url` returns 404."""
        return None

    def build_extra_models_url(self, base_url: str) -> str | None:
        """The URL of a second list, whose models are added to those of the first."""
        return None

    def find_alternate_target(self, target: Target, error: ErrorInfo) -> Target | None:
        """`target` under another base URL, if `error` shows that its model is served there."""
        return None

    # Responses

    decoder_class: ClassVar[DecoderFactory]
    # Splits the response body into frames.
    create_framing: ClassVar[FramingFactory] = SseFraming

    def create_decoder(
        self, blocks: BlockBuilder, max_event_bytes: int, provider: Provider | None = None
    ) -> Decoder[Any]:
        return self.decoder_class(blocks, type(self).create_framing(max_event_bytes), provider)

    def can_pause(self, body: Mapping[str, Any]) -> bool:
        """Whether the response to `body` may pause, so that the conversation is needed again."""
        return False

    # Requests

    # The fields that `providerOptions` may set, in the notation of `OptionAllowlist`.
    allowed_options: ClassVar[str] = ""

    @abstractmethod
    def get_history_rules(self, profile: TargetProfile) -> HistoryRules: ...

    @abstractmethod
    def build_body(self, plan: RequestPlan) -> JsonObject: ...

    def list_provider_tools(self, body: Mapping[str, Any]) -> list[JsonObject]:
        """The tools in `body` that may be the provider's. A `type` or a field name identifies each.

        `body` may be a client's, forwarded without validation.
        """
        return [tool for tool in parse_objects(body.get("tools")) if tool.get("type") != "function"]

    def list_output_modalities(self, body: Mapping[str, Any]) -> list[Any]:
        """The kinds of output that `body` requests, such as `image`, in any letter case."""
        return parse_list(body.get("modalities"))

    # Models

    # The rules for a model that is not in the catalog.
    default_model_rules: ClassVar[ModelRules] = ModelRules()
    # Whether a request can express `off_as = "between_tools"`.
    supports_thinking_between_tools: ClassVar[bool] = False
    # What `build_body` can encode. The catalog's rules for a model are limited to these.
    input_kinds: ClassVar[tuple[MediaKind, ...]] = ("image", "document")
    provider_tool_types: ClassVar[tuple[ProviderToolType, ...]] = ()
    supports_tool_search: ClassVar[bool] = False

    def restrict_model_rules(self, rules: ModelRules, provider: Provider) -> ModelRules:
        """Removes the capabilities that a model has, but not through this API on `provider`."""
        return rules

    # Clouds

    clouds: ClassVar[tuple[Cloud, ...]] = ()
    # The row of `HOSTS` from which a cloud provider takes its catalog section and dialect.
    vendor_host: ClassVar[str] = ""
    # Replaces the `rules` of `vendor_host` on a cloud.
    cloud_model_rules: ClassVar[ModelRules | None] = None
    # The publisher in Vertex AI's model paths.
    vertex_publisher: ClassVar[str] = ""

    # `CompatOptions`, which only requests to the compatible endpoints have

    min_output_tokens: ClassVar[int] = 1
    # The options that limit a response to one tool call. `allowed_options` must list them.
    single_tool_call_options: ClassVar[JsonObject] = {}
    # The body fields that request JSON output without a schema.
    json_mode_fields: ClassVar[JsonObject] = {}
    # How a client of this API requests a pre-warm, for error messages.
    prewarm_field: ClassVar[str] = "prewarm"

    def build_compat_body(self, plan: RequestPlan, options: CompatOptions) -> JsonObject:
        """Override this to apply the `options` that the other methods do not cover."""
        return self.build_body(plan)

    def build_compat_headers(self, plan: RequestPlan, options: CompatOptions) -> dict[str, str]:
        return {}

    def build_schema_format(self, named_schema: JsonObject) -> JsonObject | None:
        """The body fields for an OpenAI-style `json_schema` object, or None if there are none."""
        return None

    def add_reasoning_summary(self, body: JsonObject, plan: RequestPlan, summary: str) -> bool:
        """Returns False if the target has no such setting."""
        return False

    def add_cache_retention(self, body: JsonObject, plan: RequestPlan, retention: str) -> bool:
        """Returns False if the target has no such setting."""
        return False

    def add_prewarm(self, body: JsonObject, plan: RequestPlan, options: CompatOptions) -> bool:
        """Makes `body` write the prompt cache. Returns False if the write is not guaranteed.

        The output limit is already `min_output_tokens`, in case the host ignores the pre-warm.
        """
        return False

    def select_marker_writer(
        self, plan: RequestPlan, options: CompatOptions
    ) -> MarkerWriter | None:
        """Called if the client sent cache markers. With None, only `plan.cache` applies."""
        warn_breakpoints_dropped(plan, options.cache)
        return None
