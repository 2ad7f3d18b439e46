"""The request body for Bedrock's ConverseStream. The model is named in the URL."""

from collections.abc import Collection
from typing import Final

from streamweir.providers.adapters.anthropic_messages.thinking import build_thinking_fields
from streamweir.providers.adapters.bedrock_converse.cache_points import add_default_cache_points
from streamweir.providers.adapters.bedrock_converse.dialects import DIALECTS, ConverseDialect
from streamweir.providers.adapters.bedrock_converse.messages import MessageEncoder
from streamweir.providers.adapters.bedrock_converse.provider_blocks import SYSTEM_TOOLS
from streamweir.providers.encoding.compat_options import CompatOptions
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject

NO_TOOL_CALL_INSTRUCTION: Final = "Do not call any tool. Answer in text."

_MAX_STOP_SEQUENCES: Final = 4
_UNAVAILABLE_TOOL_FIELDS: Final = {
    "description": "This tool is no longer available.",
    "inputSchema": {"json": {"type": "object", "properties": {}}},
}


def build_body(plan: RequestPlan, options: CompatOptions | None = None) -> JsonObject:
    dialect = DIALECTS[plan.rules.converse_dialect]
    provider_tools = () if plan.tool_choice == "none" else plan.provider_tools
    system_tools = [SYSTEM_TOOLS[tool_type] for tool_type in provider_tools]
    message_encoder = MessageEncoder(plan, dialect, system_tools)
    body: JsonObject = {"messages": message_encoder.encode_messages()}
    if instructions := plan.history.instructions:
        body["system"] = [{"text": text} for text in instructions]
    model_fields = _build_reasoning_fields(plan, dialect, options)
    if config := _build_inference_config(plan, dialect, model_fields.pop("max_tokens", None)):
        body["inferenceConfig"] = config
    if "stopSequences" in config and dialect.has_anthropic_fields:
        body["additionalModelResponseFieldPaths"] = ["/delta/stop_sequence"]
    if plan.tool_choice != "none" and (plan.request.tools or system_tools):
        body["toolConfig"] = _build_tool_config(plan, system_tools)
    elif message_encoder.called_tools:
        # Converse has no tool choice `none`, and rejects earlier calls without a `toolConfig`.
        body["toolConfig"] = {"tools": _build_unused_tools(plan, message_encoder.called_tools)}
        _forbid_tool_calls(body, model_fields, plan, dialect)
    if model_fields:
        body["additionalModelRequestFields"] = model_fields
    if (schema := plan.build_output_schema()) is not None:
        body |= build_output_config({"name": "response", "schema": dumps(schema)})
    if plan.rules.cache != "markers":
        plan.warn_cache_unsupported()
    elif plan.cache in ("short", "long"):
        add_default_cache_points(body, plan)
    return body


def build_output_config(json_schema: JsonObject) -> JsonObject:
    text_format = {"type": "json_schema", "structure": {"jsonSchema": json_schema}}
    return {"outputConfig": {"textFormat": text_format}}


def _build_reasoning_fields(
    plan: RequestPlan, dialect: ConverseDialect, options: CompatOptions | None
) -> JsonObject:
    """For Claude, the result also has the `max_tokens` that the thinking budget needs."""
    if dialect.has_anthropic_fields:
        return build_thinking_fields(plan, options)
    if not plan.effort:
        return {}
    if dialect.build_reasoning_fields is None:
        if plan.effort != "off":
            plan.add_warning("`reasoning` was dropped", "has no such setting")
        return {}
    if plan.effort == dialect.unbounded_effort and plan.max_tokens:
        plan.add_warning(f"`reasoning` {plan.effort} became medium", "rejects it with `maxTokens`")
        plan.effort = "medium"
    return dialect.build_reasoning_fields("none" if plan.effort == "off" else plan.effort)


def _build_inference_config(
    plan: RequestPlan, dialect: ConverseDialect, max_tokens: int | None
) -> JsonObject:
    if plan.effort and plan.effort == dialect.unbounded_effort:
        plan.rules = plan.rules.model_copy(update={"sampling": "without_thinking"})
    config = plan.build_sampling_fields("topP")
    if config.get("temperature", 0) > 1:
        config["temperature"] = 1
        plan.add_warning("`temperature` was lowered to 1", "accepts no higher value")
    if max_tokens := max_tokens or plan.max_tokens:
        config["maxTokens"] = max_tokens
    if stop := plan.select_native_stop_sequences(_MAX_STOP_SEQUENCES):
        config["stopSequences"] = stop
    return config


def _build_tool_config(plan: RequestPlan, system_tools: list[str]) -> JsonObject:
    tools = [*_build_tool_specs(plan), *({"systemTool": {"name": name}} for name in system_tools)]
    config: JsonObject = {"tools": tools}
    # `auto` is the default, and some models reject any `toolChoice`.
    if plan.forced_tool:
        config["toolChoice"] = {"tool": {"name": plan.forced_tool}}
    elif plan.tool_choice == "required":
        config["toolChoice"] = {"any": {}}
    return config


def _build_tool_specs(plan: RequestPlan) -> list[JsonObject]:
    supports_strict = plan.rules.output_schema != "never"
    if not supports_strict and any(tool.strict for tool in plan.request.tools or ()):
        plan.add_warning("`strict` was dropped", "cannot enforce a schema")
    specs = plan.build_tool_declarations("inputSchema", strict_field=supports_strict)
    for spec in specs:
        spec["inputSchema"] = {"json": spec["inputSchema"]}
    return [{"toolSpec": spec} for spec in specs]


def _build_unused_tools(plan: RequestPlan, called_tools: Collection[str]) -> list[JsonObject]:
    return _build_tool_specs(plan) or [
        {"toolSpec": {"name": name, **_UNAVAILABLE_TOOL_FIELDS}} for name in called_tools
    ]


def _forbid_tool_calls(
    body: JsonObject, model_fields: JsonObject, plan: RequestPlan, dialect: ConverseDialect
) -> None:
    if dialect.has_anthropic_fields:
        model_fields["tool_choice"] = {"type": "none"}
        return
    body.setdefault("system", []).append({"text": NO_TOOL_CALL_INSTRUCTION})
    if plan.request.tools:
        plan.add_warning(
            "`toolChoice` none was only stated in the system prompt",
            "cannot enforce it after a tool call",
        )
