"""The request body for Chat Completions, in the dialect of the host that serves it."""

from typing import Final

from streamweir.providers.adapters.anthropic_messages.encoder import build_cache_marker
from streamweir.providers.adapters.openai_chat.messages import build_chat_messages
from streamweir.providers.adapters.openai_chat.provider_tools import build_provider_tool_fields
from streamweir.providers.adapters.openai_responses.encoder import (
    add_cache_options,
    build_named_schema,
)
from streamweir.providers.encoding.cache_markers import (
    CacheSettings,
    add_breakpoints,
    add_cache_controls,
    iter_openai_slots,
    select_cache_controls,
    split_system_message,
)
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.wire import JsonObject

_MAX_STOP_SEQUENCES: Final = 4


def build_body(plan: RequestPlan) -> JsonObject:
    body: JsonObject = {"model": plan.target.model, "stream": True}
    if plan.chat.stream_options:
        body["stream_options"] = {"include_usage": True}
    if plan.provider_tools:
        body |= build_provider_tool_fields(plan)
    if plan.request.tools:
        _add_tools(body, plan)
    elif "tools" in body and plan.tool_choice:
        body["tool_choice"] = plan.tool_choice
    if plan.chat.restricts_reasoning:
        _restrict_reasoning(plan)
    if plan.effort:
        body |= _build_reasoning_fields(plan)
    if plan.max_tokens:
        body[plan.chat.limit_field] = plan.max_tokens
    if (schema := plan.build_output_schema()) is not None:
        body |= build_schema_format(build_named_schema(schema))
    body |= plan.build_sampling_fields()
    if stop := plan.select_native_stop_sequences(_MAX_STOP_SEQUENCES):
        body["stop"] = stop
    body["messages"] = build_chat_messages(plan)
    if plan.chat.cache == "openai":
        add_cache_options(body, plan, long_ttl=None)
    elif plan.chat.cache != "markers" or plan.rules.cache != "markers":
        plan.warn_cache_unsupported()
    elif plan.cache in ("short", "long"):
        _add_default_cache_markers(body["messages"], build_cache_marker(plan))
    return body


def build_schema_format(named_schema: JsonObject) -> JsonObject:
    return {"response_format": {"type": "json_schema", "json_schema": named_schema}}


def add_cache_markers(body: JsonObject, plan: RequestPlan, cache: CacheSettings) -> None:
    markers = select_cache_controls(plan, cache)
    split_system_message(body["messages"], plan, "text")
    slots = iter_openai_slots(body["messages"], plan, text_only=True)
    add_cache_controls(plan, cache, markers, slots)


def add_cache_breakpoints(body: JsonObject, plan: RequestPlan, cache: CacheSettings) -> None:
    options = dict(cache.options)
    if options.pop("ttl", None) == "12h" and options.get("mode") != "explicit":
        plan.add_warning(
            "`prompt_cache_options.ttl` 12h was dropped", "accepts it only on breakpoints"
        )
    split_system_message(body["messages"], plan, "text")
    slots = iter_openai_slots(body["messages"], plan)
    add_breakpoints(body, plan, cache, slots, options=options, text_type="text")


def _add_tools(body: JsonObject, plan: RequestPlan) -> None:
    if plan.tool_choice == "none" and plan.chat.tool_choice == "ignored":
        return
    tools = plan.build_tool_declarations("parameters")
    if plan.forced_tool and plan.chat.tool_choice == "all":
        body["tool_choice"] = {"type": "function", "function": {"name": plan.forced_tool}}
    elif plan.tool_choice:
        body["tool_choice"] = plan.tool_choice
        # `required` with a single tool is equivalent to naming that tool.
        tools = [tool for tool in tools if plan.forced_tool in (None, tool["name"])]
    functions = [{"type": "function", "function": tool} for tool in tools]
    body["tools"] = functions + body["tools"] if "tools" in body else functions


def _restrict_reasoning(plan: RequestPlan) -> None:
    support = plan.rules.chat_tools if plan.request.tools else "always"
    reason = "accepts no tools on Chat Completions while it reasons"
    if support == "never" or (support == "without_thinking" and not plan.disable_thinking(reason)):
        raise plan.build_unsupported_error(
            "tools", reason, 'Set `api = "openai-responses"` for its provider'
        )
    if plan.effort == "max":
        plan.effort = "xhigh"
        plan.add_warning("`reasoning` max became xhigh", "has no such level on Chat Completions")


def _build_reasoning_fields(plan: RequestPlan) -> JsonObject:
    is_enabled = plan.is_thinking_enabled
    effort = plan.effort if is_enabled else "none"
    # Beside a switch, a model with a single level takes no `reasoning_effort`.
    has_levels = len(set(plan.rules.efforts) - {"off"}) > 1
    level = {"reasoning_effort": effort} if is_enabled and has_levels else {}
    match plan.chat.reasoning_control:
        case "reasoning_effort":
            return {"reasoning_effort": effort}
        case "reasoning":
            return {"reasoning": {"effort": effort}}
        case "thinking":
            switch = {"type": "enabled" if is_enabled else "disabled"}
            return {"thinking": switch, **level} if "off" in plan.rules.efforts else level
        case "enable_thinking":
            return {"enable_thinking": is_enabled, **level}
        case "reasoning_enabled":
            return {"reasoning": {"enabled": is_enabled}, **level}
        case "template":
            return {"chat_template_kwargs": {"enable_thinking": is_enabled, **level}}


def _add_default_cache_markers(messages: list[JsonObject], marker: JsonObject) -> None:
    """Marks the system prompt, which other conversations share, and the end of this one."""
    system_messages = [message for message in messages[:1] if message["role"] == "system"]
    for message in system_messages + messages[-1:]:
        if message["content"] and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if text_parts := [part for part in message["content"] or () if part["type"] == "text"]:
            text_parts[-1]["cache_control"] = marker
