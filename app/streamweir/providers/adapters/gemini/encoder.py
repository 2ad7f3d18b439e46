"""The request body for Gemini's streamGenerateContent. The model is named in the URL."""

from typing import Final, assert_never

from streamweir.providers.encoding.normalized_messages import (
    AssistantPart,
    InputPart,
    MediaPart,
    ToolCallPart,
)
from streamweir.providers.encoding.parameters import THINKING_BUDGETS, RequestPlan
from streamweir.stream.wire import JsonObject

_MAX_STOP_SEQUENCES: Final = 5
_CALLING_MODES: Final = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_BUILTIN_TOOL_FIELDS: Final = {
    "webSearch": "googleSearch",
    "webFetch": "urlContext",
    "codeExecution": "codeExecution",
}
_RESULT_MEDIA_TYPES: Final = ("image/png", "image/jpeg", "image/webp", "application/pdf")


def build_body(plan: RequestPlan) -> JsonObject:
    body: JsonObject = {}
    if system := plan.history.system_prompt:
        body["systemInstruction"] = {"parts": [{"text": system}]}
    if plan.request.tools or plan.provider_tools:
        _add_tools(body, plan)
    if config := _build_generation_config(plan):
        body["generationConfig"] = config
    if plan.cache == "none" and plan.rules.cache == "switch":
        body["cacheControl"] = {"mode": "OFF"}
    else:
        plan.warn_cache_unsupported()
    body["contents"] = _encode_contents(plan)
    return body


def _add_tools(body: JsonObject, plan: RequestPlan) -> None:
    tools = _build_builtin_tools(plan)
    tool_config: JsonObject = {}
    if plan.request.tools:
        # The Gemini API combines the two kinds of tools only with this flag, which Vertex lacks.
        shows_calls = bool(tools) and not plan.target.provider.signer
        declarations = plan.build_tool_declarations("parametersJsonSchema", strict_field=False)
        tools.insert(0, {"functionDeclarations": declarations})
        if calling_config := _build_calling_config(plan, requires_validation=shows_calls):
            tool_config["functionCallingConfig"] = calling_config
        if shows_calls:
            tool_config["includeServerSideToolInvocations"] = True
    elif plan.tool_choice == "required":
        plan.add_warning("`toolChoice` was dropped", "cannot require a provider tool")
    if tools:
        body["tools"] = tools
    if tool_config:
        body["toolConfig"] = tool_config


def _build_builtin_tools(plan: RequestPlan) -> list[JsonObject]:
    if (fetch := plan.provider_tools.get("webFetch")) and fetch.blocked_domains:
        plan.reject_provider_tool("webFetch", "cannot enforce `blockedDomains`")
    # The calling mode `NONE` disables only functions.
    return [
        {field: {"excludeDomains": tool.blocked_domains} if tool.blocked_domains else {}}
        for tool in plan.provider_tools.values()
        if plan.tool_choice != "none" and (field := _BUILTIN_TOOL_FIELDS.get(tool.type))
    ]


def _build_calling_config(plan: RequestPlan, *, requires_validation: bool) -> JsonObject | None:
    if plan.forced_tool:
        return {"mode": "ANY", "allowedFunctionNames": [plan.forced_tool]}
    if plan.tool_choice in (None, "auto") and (
        requires_validation or any(tool.strict for tool in plan.request.tools or ())
    ):
        return {"mode": "VALIDATED"}
    return {"mode": _CALLING_MODES[plan.tool_choice]} if plan.tool_choice else None


def _build_generation_config(plan: RequestPlan) -> JsonObject:
    config = plan.build_sampling_fields("topP")
    if plan.max_tokens:
        config["maxOutputTokens"] = plan.max_tokens
    if stop := plan.select_native_stop_sequences(_MAX_STOP_SEQUENCES):
        config["stopSequences"] = stop
    if (schema := plan.build_output_schema()) is not None:
        config |= {"responseMimeType": "application/json", "responseJsonSchema": schema}
    if "imageGeneration" in plan.provider_tools:
        config["responseModalities"] = ["TEXT"] if plan.tool_choice == "none" else ["TEXT", "IMAGE"]
    thinking: JsonObject = {"includeThoughts": True} if plan.is_thinking_enabled else {}
    if plan.effort and (plan.effort == "off" or plan.rules.thinking == "budget"):
        thinking["thinkingBudget"] = THINKING_BUDGETS[plan.effort]
    elif plan.effort:
        thinking["thinkingLevel"] = plan.effort.upper()
    if thinking:
        config["thinkingConfig"] = thinking
    return config


def _encode_contents(plan: RequestPlan) -> list[JsonObject]:
    contents: list[JsonObject] = []
    for turn in plan.history.turns:
        if turn.role == "user":
            contents.append({"role": "user", "parts": list(map(_encode_input_part, turn.parts))})
        else:
            contents.append({"role": "model", "parts": _encode_assistant_blocks(turn.blocks)})
            if turn.calls:
                _add_tool_results(contents, turn.calls, plan)
    return contents


def _encode_assistant_blocks(blocks: list[AssistantPart]) -> list[JsonObject]:
    parts: list[JsonObject] = []
    for block in blocks:
        match block.type:
            case "text":
                parts.append({"text": block.text})
            case "toolCall":
                call = {"id": block.id, "name": block.name, "args": block.arguments}
                parts.append({"functionCall": call})
            case "thinking":
                parts.append({"text": block.text, "thought": True})
            case "provider":
                parts.append(block.value)
                continue
            case "file":
                parts.append(_encode_input_part(block.media))
                continue
            case _:
                assert_never(block)
        if block.signature:
            parts[-1]["thoughtSignature"] = block.signature
    return parts


def _add_tool_results(
    contents: list[JsonObject], calls: list[ToolCallPart], plan: RequestPlan
) -> None:
    """Adds a turn with one response per call, then a turn with the media that they cannot hold."""
    responses = []
    separate_parts: list[JsonObject] = []
    for call in calls:
        text = call.result
        outcome = {"error": text} if call.is_error else {"output": text}
        response: JsonObject = {"id": call.id, "name": call.name, "response": outcome}
        for media in call.list_attachments() if call.result_parts else ():
            if plan.rules.media_in_results and _is_allowed_in_result(media):
                response.setdefault("parts", []).append(_encode_input_part(media))
            else:
                separate_parts += [
                    {"text": call.format_attachment_caption()},
                    _encode_input_part(media),
                ]
        responses.append({"functionResponse": response})
    contents.append({"role": "user", "parts": responses})
    if separate_parts:
        contents.append({"role": "user", "parts": separate_parts})


def _is_allowed_in_result(media: MediaPart) -> bool:
    return not media.url and media.mime_type in _RESULT_MEDIA_TYPES


def _encode_input_part(part: InputPart) -> JsonObject:
    match part.type:
        case "text":
            return {"text": part.text}
        case "image" | "document" | "audio" | "video":
            if part.url:
                return {"fileData": {"mimeType": part.mime_type, "fileUri": part.url}}
            return {"inlineData": {"mimeType": part.mime_type, "data": part.data}}
        case _:
            assert_never(part.type)
