"""Adjusts a request's parameters to the model's rules, with the same logic for every API."""

from collections.abc import Collection, Mapping
from typing import Final, Literal, NamedTuple, get_args

import msgspec

from streamweir.common.errors import GatewayError, UnsupportedRequestError
from streamweir.providers.encoding.history import NormalizedHistory
from streamweir.providers.encoding.provider_tools import (
    find_rejection_reason,
    select_deferred_tools,
)
from streamweir.providers.json_schema import converter
from streamweir.providers.models.catalog import find_model_vendor
from streamweir.providers.provider import Target
from streamweir.settings.catalog import ModelRules, SchemaDialect
from streamweir.settings.providers import ChatDialect
from streamweir.stream import NamedTool, StreamRequest, Tool
from streamweir.stream.request import CacheMode, ProviderTool, ProviderToolType, Reasoning
from streamweir.stream.wire import JsonObject

_EFFORT_LEVELS: Final[tuple[Reasoning, ...]] = get_args(Reasoning)
# Schema conversion blocks the event loop, and this size already exceeds a context window.
MAX_SCHEMA_BYTES: Final = 4 * 2**20
_EMPTY_SCHEMA_KEYS: Final = frozenset(
    {"type", "title", "description", "$schema", "required", "additionalProperties"}
)
THINKING_BUDGETS: Final[Mapping[Reasoning, int]] = {
    "off": 0,
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 24_576,
    "max": 32_768,
}


class TargetProfile(NamedTuple):
    """The properties of a target that do not depend on the request."""

    target: Target
    rules: ModelRules
    chat: ChatDialect
    # False if `rules` are the API's defaults.
    is_known_model: bool


class RequestPlan:
    """A request's parameters, adjusted to one model. An encoder converts it to a body."""

    def __init__(
        self,
        request: StreamRequest,
        profile: TargetProfile,
        history: NormalizedHistory,
        optional_provider_tools: Collection[ProviderToolType] = (),
    ) -> None:
        self.request, self.history = request, history
        self.target, self.rules, self.chat, is_known_model = profile
        self.warnings = history.warnings
        self._schema_bytes = 0
        self._optional_provider_tools = optional_provider_tools
        self.gateway_stop_sequences: tuple[str, ...] = ()
        # Whether a Responses body gets the gateway's default `reasoning.summary`.
        self.use_default_summary = True
        # Whether a Responses tool without `strict` is sent without it, which enables strict mode.
        self.use_provider_strict_default = False
        # Whether Chat Completions text parts stay separate, so that each can take a cache marker.
        self.keep_text_parts = False
        self.effort = self._select_effort(request.reasoning) if request.reasoning else None
        self.max_tokens = self._clamp_max_tokens(request.max_tokens) if request.max_tokens else None
        self.cache: CacheMode | None = request.cache or (
            "short" if request.tools or history.has_assistant_turns else None
        )
        self.tool_choice: Literal["auto", "none", "required"] | None = None
        # The name of the tool that must be called, if `tool_choice` is "required" and names one.
        self.forced_tool: str | None = None
        # The provider tools to send. Each is in `rules.provider_tools`.
        self.provider_tools: dict[ProviderToolType, ProviderTool] = {}
        if request.provider_tools:
            self._resolve_provider_tools(request.provider_tools)
        # Agents on the compatible routes defer tools by default, and an unknown host may refuse it.
        has_tool_search = self.rules.tool_search and (
            is_known_model or type(request) is StreamRequest
        )
        # The client's names of the tools that need the provider's tool search.
        self.deferred_tools: Collection[str] = (
            select_deferred_tools(request, history) if request.tools and has_tool_search else ()
        )
        if request.tool_choice and (request.tools or self.provider_tools):
            self._resolve_tool_choice(request.tool_choice)

    @property
    def is_thinking_enabled(self) -> bool:
        if self.effort:
            return self.effort != "off"
        return self.rules.thinks_by_default and self.rules.thinking != "none"

    def add_warning(self, change: str, reason: str) -> None:
        """`reason` continues a sentence whose subject is the model."""
        self.warnings.append(f"{change}: {self.target} {reason}.")

    def build_unsupported_error(self, field: str, reason: str, fix: str) -> UnsupportedRequestError:
        return UnsupportedRequestError(
            f"`{field}` cannot be honoured: {self.target} {reason}. {fix}."
        )

    def reject_provider_tool(self, tool_type: ProviderToolType, reason: str) -> None:
        """Raises `UnsupportedRequestError`, or removes the tool if the request marks it optional.

        An encoder must call this before it reads `tool_choice`.
        """
        if tool_type not in self._optional_provider_tools:
            raise self.build_unsupported_error(
                f"providerTools: {tool_type}", reason, "Remove it, or use another model"
            )
        self.add_warning(f"The provider tool `{tool_type}` was dropped", reason)
        self.provider_tools.pop(tool_type, None)
        if not (self.provider_tools or self.request.tools):
            self.tool_choice = None

    def disable_thinking(self, reason: str) -> bool:
        """Returns False if thinking is enabled and the model cannot disable it."""
        if self.is_thinking_enabled:
            if "off" not in self.rules.efforts:
                return False
            self.effort = "off"
            self.add_warning("`reasoning` was turned off", reason)
        return True

    def build_sampling_fields(self, top_p_field: str = "top_p") -> JsonObject:
        """Call this after the last `disable_thinking`, since the result depends on thinking."""
        temperature, top_p = self.request.temperature, self.request.top_p
        fields: JsonObject = {}
        if temperature is not None and self.check_sampling_parameter("temperature"):
            fields["temperature"] = temperature
        if top_p is not None and self.check_sampling_parameter("topP"):
            fields[top_p_field] = top_p
        return fields

    def check_sampling_parameter(self, name: str) -> bool:
        """Returns whether the model accepts the parameter `name`, and adds a warning if not."""
        support = self.rules.sampling
        if support == "always" or (support == "without_thinking" and not self.is_thinking_enabled):
            return True
        condition = "" if support == "never" else " while it reasons"
        self.add_warning(f"`{name}` was dropped", f"does not accept it{condition}")
        return False

    def select_native_stop_sequences(self, max_count: int) -> list[str]:
        """The stop sequences for the provider. The gateway applies the rest."""
        if not self.request.stop:
            return []
        sequences = list(dict.fromkeys(self.request.stop))
        # Anthropic rejects a whitespace-only sequence.
        native_sequences = (
            [sequence for sequence in sequences if not sequence.isspace()][:max_count]
            if self.rules.stop
            else []
        )
        self.gateway_stop_sequences = tuple(
            sequence for sequence in sequences if sequence not in native_sequences
        )
        return native_sequences

    def build_tool_declarations(
        self, schema_field: str, *, strict_field: bool = True
    ) -> list[JsonObject]:
        """Each tool's schema, and the other fields, which all APIs name identically."""
        declarations = []
        names, dialect = self.history.tool_names, self._get_non_strict_dialect()
        for index, tool in enumerate(self.request.tools or ()):
            fields: JsonObject = {"name": names[tool.name]}
            if tool.description:
                fields["description"] = tool.description
            if tool.strict:
                fields[schema_field] = self._convert_strict_parameters(tool, index)
                if strict_field:
                    fields["strict"] = True
            else:
                fields[schema_field] = converter.convert_tool_schema(
                    self._encode_schema(tool.parameters or {}), dialect
                )
            if tool.name in self.deferred_tools:
                fields["defer_loading"] = True
            declarations.append(fields)
        return declarations

    def build_output_schema(self) -> JsonObject | None:
        schema, support = self.request.output_schema, self.rules.output_schema
        if schema is None:
            return None
        if support == "never":
            raise self.build_unsupported_error(
                "outputSchema", "cannot enforce a schema", "Use another model"
            )
        if support == "without_tools" and (self.request.tools or self.provider_tools):
            raise self.build_unsupported_error(
                "outputSchema",
                "cannot enforce a schema while it has `tools`",
                "Remove one of them, or use another model",
            )
        return self._convert_strict_schema(
            schema, "outputSchema", "Change the schema, or use another model"
        )

    def repair_schema(self, schema: JsonObject) -> JsonObject:
        """For a schema that is not strict: removes only what the provider would reject."""
        return converter.repair_for_dialect(
            self._encode_schema(schema), self._get_non_strict_dialect()
        )

    def warn_cache_unsupported(self) -> None:
        """For a model that only caches implicitly, which already satisfies `short`."""
        if self.cache in ("none", "long"):
            self.add_warning(f"`cache` {self.cache} was dropped", "has no such setting")

    def warn_prewarm_generates_output(self) -> None:
        self.add_warning(
            "The pre-warm was sent with a limit of one output token",
            "cannot write the cache for this request without output",
        )

    def _get_non_strict_dialect(self) -> SchemaDialect:
        """Other vendors' Messages endpoints reject the same patterns as OpenAI."""
        dialect = self.rules.schema_dialect
        is_other_vendor = (
            dialect == "anthropic" and find_model_vendor(self.target.model) != "anthropic"
        )
        return "openai" if is_other_vendor else dialect

    def _encode_schema(self, schema: JsonObject) -> bytes:
        encoded_schema = msgspec.json.encode(schema)
        self._schema_bytes += len(encoded_schema)
        if self._schema_bytes > MAX_SCHEMA_BYTES:
            raise GatewayError(
                "too_large",
                f"The schemas in `tools` and `outputSchema` are over the limit of "
                f"{MAX_SCHEMA_BYTES} bytes together. Send fewer tools or smaller schemas.",
            )
        return encoded_schema

    def _convert_strict_parameters(self, tool: Tool, index: int) -> JsonObject:
        schema = tool.parameters or {}
        if schema.keys() <= _EMPTY_SCHEMA_KEYS and not (
            schema.get("required") or schema.get("additionalProperties")
        ):
            schema = {"type": "object", **schema, "properties": {}}
        field, fix = f"tools[{index}].parameters", "Change the schema, or leave out `strict`"
        converted_schema = self._convert_strict_schema(schema, field, fix)
        if converted_schema.get("type", "object") != "object" or converted_schema.keys() & {
            "anyOf",
            "oneOf",
        }:
            raise self.build_unsupported_error(
                field, "accepts only an object schema as a tool's parameters", fix
            )
        return converted_schema

    def _convert_strict_schema(self, schema: JsonObject, field: str, fix: str) -> JsonObject:
        try:
            converted_schema, changes = converter.convert_strict_schema(
                self._encode_schema(schema), self.rules.schema_dialect
            )
        except converter.UnsupportedSchemaError as error:
            raise self.build_unsupported_error(
                field, f"cannot enforce a schema with {error}", fix
            ) from None
        self.warnings += [f"In `{field}`, for {self.target}, {change}." for change in changes]
        return converted_schema

    def _select_effort(self, requested: Reasoning) -> Reasoning | None:
        if self.rules.thinking == "none":
            if requested != "off":
                self.add_warning("`reasoning` was dropped", "does not reason")
            return None
        if requested in self.rules.efforts:
            return requested
        # Round down where possible, so the cost is not higher than requested, but never to `off`.
        levels = [
            level for level in _EFFORT_LEVELS[1:] if level in self.rules.efforts
        ] or _EFFORT_LEVELS[:1]
        lower_levels = [
            level
            for level in levels
            if _EFFORT_LEVELS.index(level) < _EFFORT_LEVELS.index(requested)
        ]
        nearest = lower_levels[-1] if lower_levels else levels[0]
        self.add_warning(f"`reasoning` {requested} became {nearest}", "has no such level")
        return nearest

    def _clamp_max_tokens(self, max_tokens: int) -> int:
        limit = self.rules.output_limit
        if limit is None or max_tokens <= limit:
            return max_tokens
        self.add_warning(f"`maxTokens` was lowered to {limit}", "has that output limit")
        return limit

    def _resolve_provider_tools(self, tools: list[ProviderTool]) -> None:
        for tool in tools:
            if reason := find_rejection_reason(tool, self.rules, bool(self.request.tools)):
                self.reject_provider_tool(tool.type, reason)
                continue
            self.provider_tools[tool.type] = tool
            if tool.max_uses and "maxUses" not in self.rules.provider_tool_options:
                self.add_warning(f"`maxUses` of `{tool.type}` was dropped", "has no such setting")

    def _resolve_tool_choice(self, choice: Literal["auto", "none", "required"] | NamedTool) -> None:
        support = self.rules.forced_tool_choice
        if choice == "auto" or choice == "none":
            self.tool_choice = choice
        elif support == "always" or (
            support == "without_thinking"
            and self.disable_thinking("does not support a forced tool call while it reasons")
        ):
            self.tool_choice = "required"
            if isinstance(choice, NamedTool):
                self.forced_tool = self.history.tool_names[choice.name]
        else:
            self.tool_choice = "auto"
            self.add_warning("`toolChoice` became auto", "does not support a forced tool call")
