"""The request body for Gemini's Interactions API."""

import base64
from typing import Final, assert_never

from streamweir.providers.adapters.google_interactions.steps import BUILT_IN_TOOLS
from streamweir.providers.encoding.history import PLACEHOLDER_CALL_SIGNATURE
from streamweir.providers.encoding.normalized_messages import (
    AssistantPart,
    InputPart,
    TextPart,
    ToolCallPart,
)
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.wire import JsonObject

JSON_FORMAT: Final = {"type": "text", "mime_type": "application/json"}

_MAX_STOP_SEQUENCES: Final = 5
_TOOL_CHOICES: Final = {"auto": "auto", "none": "none", "required": "any"}
# Unlike generateContent, this API takes the placeholder only as base64.
_PLACEHOLDER_SIGNATURE: Final = base64.b64encode(PLACEHOLDER_CALL_SIGNATURE.encode()).decode()
# The names that this API has for common media types.
_MEDIA_TYPE_ALIASES: Final = {
    "audio/x-wav": "audio/wav",
    "audio/wave": "audio/wav",
    "audio/mp4": "audio/m4a",
    "audio/x-m4a": "audio/m4a",
    "video/quicktime": "video/mov",
    "video/x-msvideo": "video/avi",
    "video/x-ms-wmv": "video/wmv",
}


def build_body(plan: RequestPlan) -> JsonObject:
    # The provider stores the conversation by default.
    model = plan.target.model.removeprefix("models/")
    body: JsonObject = {"model": model, "stream": True, "store": False}
    if system := plan.history.system_prompt:
        body["system_instruction"] = system
    tools = _build_tools(plan)
    config = _build_generation_config(plan)
    if tools:
        body["tools"] = tools
        if tool_choice := _build_tool_choice(plan):
            config["tool_choice"] = tool_choice
    if config:
        body["generation_config"] = config
    schema = plan.build_output_schema()
    text_format = None if schema is None else {**JSON_FORMAT, "schema": schema}
    if "imageGeneration" in plan.provider_tools:
        body["response_format"] = [text_format or {"type": "text"}, {"type": "image"}]
    elif text_format:
        body["response_format"] = text_format
    if plan.cache == "none" and plan.rules.cache == "switch":
        body["cache_control"] = {"mode": "off"}
    else:
        plan.warn_cache_unsupported()
    body["input"] = _encode_steps(plan)
    return body


def _build_tools(plan: RequestPlan) -> list[JsonObject]:
    tools = plan.build_tool_declarations("parameters", strict_field=False)
    for tool in tools:
        tool["type"] = "function"
    if plan.deferred_tools:
        tools.append({"type": "tool_search"})
    if plan.tool_choice == "none":
        # That choice is documented only for functions.
        return tools
    tool_types = filter(None, map(BUILT_IN_TOOLS.get, plan.provider_tools))
    return tools + [{"type": tool_type} for tool_type in tool_types]


def _build_tool_choice(plan: RequestPlan) -> JsonObject | str | None:
    if plan.forced_tool:
        return {"allowed_tools": {"mode": "any", "tools": [plan.forced_tool]}}
    if plan.tool_choice in (None, "auto") and any(tool.strict for tool in plan.request.tools or ()):
        return "validated"
    return plan.tool_choice and _TOOL_CHOICES[plan.tool_choice]


def _build_generation_config(plan: RequestPlan) -> JsonObject:
    config = plan.build_sampling_fields()
    if plan.max_tokens:
        config["max_output_tokens"] = plan.max_tokens
    if stop := plan.select_native_stop_sequences(_MAX_STOP_SEQUENCES):
        config["stop_sequences"] = stop
    if plan.is_thinking_enabled:
        config["thinking_summaries"] = "auto"
        if plan.effort:
            config["thinking_level"] = plan.effort
    return config


def _encode_steps(plan: RequestPlan) -> list[JsonObject]:
    steps: list[JsonObject] = []
    for turn in plan.history.turns:
        if turn.role == "user":
            steps.append({"type": "user_input", "content": list(map(_encode_content, turn.parts))})
        else:
            _add_assistant_blocks(steps, turn.blocks)
            if turn.calls:
                _add_tool_results(steps, turn.calls, plan)
    return steps


def _add_assistant_blocks(steps: list[JsonObject], blocks: list[AssistantPart]) -> None:
    has_signed_step = False
    for block in blocks:
        match block.type:
            case "text":
                _add_output(steps, {"type": "text", "text": block.text})
            case "file":
                _add_output(steps, _encode_content(block.media))
            case "toolCall":
                steps.append(_encode_call(block, has_signed_step))
            case "thinking":
                steps.append({"type": "thought", "signature": block.signature})
                if block.text:
                    steps[-1]["summary"] = [{"type": "text", "text": block.text}]
                has_signed_step = True
            case "provider":
                if block.value:
                    steps.append(block.value)
                    has_signed_step |= "signature" in block.value
            case _:
                assert_never(block)


def _add_output(steps: list[JsonObject], content: JsonObject) -> None:
    if steps and steps[-1]["type"] == "model_output":
        steps[-1]["content"].append(content)
    else:
        steps.append({"type": "model_output", "content": [content]})


def _encode_call(call: ToolCallPart, has_signed_step: bool) -> JsonObject:
    """The signature of a turn's calls is normally in an earlier step of that turn."""
    step = {"type": "function_call", "id": call.id, "name": call.name, "arguments": call.arguments}
    if call.signature != PLACEHOLDER_CALL_SIGNATURE:
        return step | {"signature": call.signature} if call.signature else step
    return step if has_signed_step else step | {"signature": _PLACEHOLDER_SIGNATURE}


def _add_tool_results(
    steps: list[JsonObject], calls: list[ToolCallPart], plan: RequestPlan
) -> None:
    """Adds one step per call, then a user step with the media that the model rejects in those."""
    separate_parts: list[InputPart] = []
    for call in calls:
        content = [{"type": "text", "text": call.result}]
        if call.result_parts and plan.rules.media_in_results:
            content = list(map(_encode_content, call.result_parts))
        elif call.result_parts:
            for media in call.list_attachments():
                separate_parts += [TextPart(call.format_attachment_caption()), media]
        steps.append(
            {
                "type": "function_result",
                "call_id": call.id,
                "name": call.name,
                "is_error": call.is_error,
                "result": content,
            }
        )
    if separate_parts:
        steps.append({"type": "user_input", "content": list(map(_encode_content, separate_parts))})


def _encode_content(part: InputPart) -> JsonObject:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    source = {"uri": part.url} if part.url else {"data": part.data}
    mime_type = _MEDIA_TYPE_ALIASES.get(part.mime_type, part.mime_type)
    return {"type": part.type, "mime_type": mime_type, **source}
