"""Applies `CompatOptions` to a provider's body, with a warning for each one that it cannot."""

from collections.abc import Iterator
from copy import copy
from itertools import islice
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.providers.adapters import ProviderAdapter
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.encoding.compat_options import CompatOptions
from streamweir.providers.encoding.option_allowlist import OptionAllowlist, deep_merge
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject

_JSON_INSTRUCTION: Final = "Answer with one JSON object and nothing else, without a code fence."
# Objects of which the request parsers translate some fields, so a warning names the other fields.
_PARTLY_TRANSLATED_FIELDS: Final = (
    "reasoning",
    "text",
    "thinking",
    "output_config",
    "prompt_cache_options",
    "generationConfig",
)
# These need no allowlist entry to reach the client's own vendor.
_VENDOR_ONLY_FIELDS: Final = ("context_management",)
_MAX_FIELDS_IN_WARNING: Final = 10
_NO_SUCH_SETTING: Final = "has no such setting"


def build_body_with_compat_options(
    adapter: ProviderAdapter, plan: RequestPlan, options: CompatOptions, allowlist: OptionAllowlist
) -> JsonObject:
    """Raises `UnsupportedRequestError` for a pre-warm that would not write the cache."""
    format_fields = (
        _resolve_non_strict_json(adapter, plan, options) if options.is_non_strict_json else {}
    )
    plan.use_provider_strict_default = options.use_provider_strict_default
    if options.is_prewarm:
        plan.max_tokens = adapter.min_output_tokens
    has_markers = options.cache.markers and plan.cache in ("short", "long")
    write_markers = adapter.select_marker_writer(plan, options) if has_markers else None
    if write_markers:
        # The client's markers replace the ones that the encoder would add.
        plan.cache, plan.keep_text_parts = None, True
    body = adapter.build_compat_body(plan, options)
    if options.schema_labels and plan.request.output_schema is not None:
        format_fields = _build_schema_labels(adapter, plan, options.schema_labels)
    if format_fields:
        body = deep_merge(body, format_fields)
    plan.warnings += options.warnings
    if options.restore_vendor_form or options.cross_vendor_warnings:
        if not _is_client_vendor(adapter, plan, options):
            plan.warnings += options.cross_vendor_warnings
        elif options.restore_vendor_form:
            options.restore_vendor_form(body, plan.rules)
    if isinstance(summary := options.reasoning_summary, str):
        is_added = adapter.add_reasoning_summary(body, plan, summary)
        if not is_added and summary != "auto":
            plan.add_warning("`reasoning.summary` was dropped", _NO_SUCH_SETTING)
    if options.disable_parallel_tool_calls and plan.request.tools and plan.tool_choice != "none":
        if not adapter.single_tool_call_options:
            plan.add_warning("The limit of one tool call was dropped", _NO_SUCH_SETTING)
        body = allowlist.merge_options(body, adapter.single_tool_call_options)
    if write_markers:
        write_markers(body, plan, options.cache)
    # OpenAI's default is `24h`, and the native `cache` setting has no value for `in_memory`.
    retention = options.cache.retention
    if retention == "in_memory" and not adapter.add_cache_retention(body, plan, retention):
        plan.add_warning("`prompt_cache_retention` in_memory was dropped", _NO_SUCH_SETTING)
    if options.is_prewarm and not adapter.add_prewarm(body, plan, options):
        client_adapter = next((ADAPTERS[api] for api in options.passthrough_apis), adapter)
        raise plan.build_unsupported_error(
            client_adapter.prewarm_field,
            "has no cache that a request can pre-warm",
            "Send the request without it, or use another model",
        )
    if options.passthrough_fields:
        return _merge_passthrough_fields(body, plan, options, allowlist)
    return body


def _is_client_vendor(adapter: ProviderAdapter, plan: RequestPlan, options: CompatOptions) -> bool:
    """Whether the target uses the client's API, and has the tools of that API's vendor."""
    if adapter.api not in options.passthrough_apis[:1]:
        return False
    if options.betas and plan.target.provider.signer:
        # A cloud does not receive the betas that the vendor's fields may require.
        return False
    is_vendor_host = plan.target.provider.host.catalog_section == adapter.vendor_host
    return is_vendor_host or bool(plan.rules.provider_tools)


def _build_schema_labels(
    adapter: ProviderAdapter, plan: RequestPlan, labels: JsonObject
) -> JsonObject:
    """The body fields that add `labels` to a strict schema."""
    fields = adapter.build_schema_format(labels)
    if fields is None and "description" in labels:
        plan.add_warning("The `description` of the response format was dropped", _NO_SUCH_SETTING)
    return fields or {}


def _resolve_non_strict_json(
    adapter: ProviderAdapter, plan: RequestPlan, options: CompatOptions
) -> JsonObject:
    """Returns the body fields that request JSON. The fallback is a system prompt instruction."""
    schema, instruction = plan.request.output_schema, _JSON_INSTRUCTION
    if schema is None and (json_mode_fields := _get_json_mode_fields(adapter, plan)):
        return json_mode_fields
    if schema is not None:
        accepts_non_strict_schema = (
            plan.rules.schema_dialect == "openai"
            and plan.rules.output_schema == "always"
            and adapter.build_schema_format({}) is not None
        )
        if not accepts_non_strict_schema and _can_enforce_schema(plan):
            return {}
        plan.request = plan.request.model_copy(update={"output_schema": None})
        if accepts_non_strict_schema:
            fields = {"schema": plan.repair_schema(schema), "strict": False}
            return adapter.build_schema_format(options.schema_labels | fields) or {}
        instruction += f" It must fit this JSON Schema: {dumps(schema)}"
        if description := options.schema_labels.get("description"):
            instruction += f"\n{description}"
    plan.history.instructions.append(instruction)
    plan.add_warning(
        "The response format was only described in the system prompt", "cannot enforce it"
    )
    return _get_json_mode_fields(adapter, plan)


def _can_enforce_schema(plan: RequestPlan) -> bool:
    trial_plan = copy(plan)
    trial_plan.warnings = []
    try:
        trial_plan.build_output_schema()
    except GatewayError:
        return False
    return True


def _get_json_mode_fields(adapter: ProviderAdapter, plan: RequestPlan) -> JsonObject:
    if plan.request.tools and plan.rules.output_schema == "without_tools":
        return {}
    return adapter.json_mode_fields


def _merge_passthrough_fields(
    body: JsonObject, plan: RequestPlan, options: CompatOptions, allowlist: OptionAllowlist
) -> JsonObject:
    """Omits the fields that `allowlist` rejects, since new SDK versions keep adding fields."""
    api = plan.target.provider.api
    is_same_api = api in options.passthrough_apis
    allowed_fields = allowlist.filter_options(options.passthrough_fields) if is_same_api else {}
    vendor_fields = {
        name: options.passthrough_fields[name]
        for name in _VENDOR_ONLY_FIELDS
        if name in options.passthrough_fields and _is_client_vendor(ADAPTERS[api], plan, options)
    }
    omitted_paths = _iter_omitted_paths(options.passthrough_fields, allowed_fields | vendor_fields)
    if paths := list(islice(omitted_paths, _MAX_FIELDS_IN_WARNING)):
        quoted_paths = ", ".join(f"`{path[:64]}`" for path in paths)
        plan.warnings.append(f"Not sent to {plan.target}: {quoted_paths}.")
    return allowlist.merge_options(body, allowed_fields) | vendor_fields


def _iter_omitted_paths(fields: JsonObject, allowed_fields: JsonObject) -> Iterator[str]:
    for name, value in fields.items():
        if name in _PARTLY_TRANSLATED_FIELDS and isinstance(value, dict):
            yield from (f"{name}.{key}" for key in value if key not in allowed_fields.get(name, ()))
        elif name not in allowed_fields:
            yield name
