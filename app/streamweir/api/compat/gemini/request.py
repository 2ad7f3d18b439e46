"""Translates a generateContent request to a native request."""

from functools import partial
from typing import Annotated, Any, Final

from msgspec import Meta, structs
from starlette.requests import Request

from streamweir.api.compat.gemini.contents import ContentParser, GeminiContent
from streamweir.api.compat.gemini.proto_json import convert_schema, normalize_request
from streamweir.api.compat.gemini.response import GeminiResponseEncoder
from streamweir.api.compat.request_builder import RequestBuilder, parse_items
from streamweir.api.compat.request_schema import (
    NO_LOGPROBS_MESSAGE,
    Name,
    RequestStruct,
    TokenLimit,
    UnsupportedField,
    build_unsupported_error,
    normalize_stop_sequences,
    validate_body,
)
from streamweir.common.errors import GatewayError
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import JsonObject

_ONLY_GEMINI_MESSAGE: Final = "Only a Gemini provider with passthrough accepts it."
_UNSUPPORTED_FIELDS: Final = {
    "cachedContent": UnsupportedField(_ONLY_GEMINI_MESSAGE),
    "continuationToken": UnsupportedField(_ONLY_GEMINI_MESSAGE),
}
_UNSUPPORTED_CONFIG_FIELDS: Final = {
    "candidateCount": UnsupportedField("The gateway generates one candidate.", (0, 1)),
    "responseLogprobs": UnsupportedField(NO_LOGPROBS_MESSAGE, (False,)),
    "logprobs": UnsupportedField(NO_LOGPROBS_MESSAGE, (0,)),
    "speechConfig": UnsupportedField(_ONLY_GEMINI_MESSAGE),
}
_PROVIDER_TOOLS: Final[dict[str, ProviderToolType]] = {
    "googleSearch": "webSearch",
    "googleSearchRetrieval": "webSearch",
    "urlContext": "webFetch",
    "codeExecution": "codeExecution",
}
_TOOL_CHOICES: Final = {
    "MODE_UNSPECIFIED": None,
    "AUTO": "auto",
    "VALIDATED": "auto",
    "ANY": "required",
    "NONE": "none",
}
_THINKING_LEVELS: Final = ("minimal", "low", "medium", "high", "xhigh")


class _FunctionDeclaration(RequestStruct, rename="camel"):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    parameters_json_schema: JsonObject | None = None


class _ProviderToolOptions(RequestStruct, rename="camel"):
    exclude_domains: list[str] | None = None


class _FunctionTool(RequestStruct, rename="camel"):
    function_declarations: list[_FunctionDeclaration]


class _CallingConfig(RequestStruct, rename="camel"):
    mode: str | None = None
    allowed_function_names: list[str] | None = None


class _ToolConfig(RequestStruct, rename="camel"):
    function_calling_config: _CallingConfig | None = None


class _ThinkingConfig(RequestStruct, rename="camel"):
    include_thoughts: bool | None = None
    thinking_budget: int | None = None
    thinking_level: str | None = None


class _GenerationConfig(RequestStruct, rename="camel"):
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_output_tokens: TokenLimit | None = None
    stop_sequences: list[str] | None = None
    response_mime_type: str | None = None
    response_schema: JsonObject | None = None
    response_json_schema: JsonObject | None = None
    response_modalities: list[str] | None = None
    thinking_config: _ThinkingConfig | None = None


class _RequestBody(RequestStruct, rename="camel"):
    contents: list[GeminiContent]
    system_instruction: GeminiContent | str | None = None
    tools: list[JsonObject] | None = None
    tool_config: _ToolConfig | None = None
    generation_config: _GenerationConfig | None = None
    # Declared so that they are not forwarded as unknown fields.
    model: Any = None
    store: Any = None


_KNOWN_FIELDS: Final = frozenset(_RequestBody.__struct_encode_fields__)
_KNOWN_CONFIG_FIELDS: Final = (
    *_GenerationConfig.__struct_encode_fields__,
    *_UNSUPPORTED_CONFIG_FIELDS,
)


def read_model_path(request: Request) -> tuple[str, bool]:
    """Returns the model, and whether the method streams. The body names neither."""
    model: str = request.path_params["model"]
    return model, request.scope["path"].endswith(":streamGenerateContent")


def parse_model_path(request: Request, _values: JsonObject, builder: RequestBuilder) -> None:
    builder.fields["model"], builder.fields["stream"] = read_model_path(request)


def parse_generate_content_request(
    values: JsonObject, builder: RequestBuilder
) -> tuple[GeminiResponseEncoder, bool]:
    is_streamed, values = builder.fields.pop("stream"), normalize_request(values)
    # `:countTokens` wraps the request to count more than its contents.
    if isinstance(wrapped_request := values.get("generateContentRequest"), dict):
        values = wrapped_request
    body = validate_body(values, _RequestBody, _UNSUPPORTED_FIELDS)
    config = validate_body(
        values.get("generationConfig") or {}, _GenerationConfig, _UNSUPPORTED_CONFIG_FIELDS
    )
    builder.compat_options.can_withdraw_calls = True
    builder.compat_options.passthrough_apis = ("google-generative-ai",)
    builder.compat_options.passthrough_fields = {
        name: value
        for name, value in values.items()
        if name not in _KNOWN_FIELDS and value is not None
    }
    builder.forward_unknown_fields(values, "generationConfig", *_KNOWN_CONFIG_FIELDS)
    _parse_generation_config(builder, config)
    thinking = config.thinking_config or _ThinkingConfig()
    _parse_thinking_config(builder, thinking)
    calling_config = body.tool_config and body.tool_config.function_calling_config
    parse_items("tools", body.tools or (), partial(_parse_tool, builder))
    _parse_calling_config(builder, calling_config or _CallingConfig())
    parser = ContentParser(builder)
    if isinstance(system := body.system_instruction, str):
        builder.add_system_message(system)
    elif system:
        parser.parse_content(structs.replace(system, role="system"))
    parse_items("contents", body.contents, parser.parse_content)
    parser.flush_text()
    encoder = GeminiResponseEncoder(builder.fields["model"], bool(thinking.include_thoughts))
    return encoder, is_streamed


def _parse_generation_config(builder: RequestBuilder, config: _GenerationConfig) -> None:
    builder.fields |= {
        "temperature": config.temperature,
        "topP": config.top_p,
        "maxTokens": config.max_output_tokens,
        "stop": normalize_stop_sequences(config.stop_sequences),
    }
    schema = config.response_json_schema or convert_schema(config.response_schema)
    if config.response_mime_type not in (None, "text/plain", "application/json"):
        raise build_unsupported_error("This `responseMimeType`", _ONLY_GEMINI_MESSAGE)
    if schema or config.response_mime_type == "application/json":
        builder.fields["outputSchema"] = schema or None
        builder.compat_options.is_non_strict_json = not schema
    for modality in map(str.upper, config.response_modalities or ()):
        if modality == "IMAGE":
            builder.add_provider_tool("imageGeneration")
        elif modality not in ("TEXT", "MODALITY_UNSPECIFIED"):
            raise build_unsupported_error(f"The modality {modality[:64]!r}", _ONLY_GEMINI_MESSAGE)


def _parse_thinking_config(builder: RequestBuilder, config: _ThinkingConfig) -> None:
    level, budget = (config.thinking_level or "").lower(), config.thinking_budget
    if level in _THINKING_LEVELS:
        builder.set_reasoning_effort(level)
    elif level not in ("", "thinking_level_unspecified"):
        message = f"`thinkingLevel` must be one of {', '.join(_THINKING_LEVELS).upper()}."
        raise GatewayError("invalid_request", message)
    elif budget == 0:
        builder.set_reasoning_effort("off")
    elif budget is not None and budget > 0:
        builder.set_reasoning_budget(budget)
    # A budget of -1 lets the model decide.
    elif budget or config.include_thoughts:
        builder.set_reasoning_effort("medium")


def _parse_tool(builder: RequestBuilder, tool: JsonObject) -> None:
    for name, options in tool.items():
        if options is None:
            continue
        if name == "functionDeclarations":
            for function in validate_body(tool, _FunctionTool, {}).function_declarations:
                schema = function.parameters_json_schema or convert_schema(function.parameters)
                builder.add_tool(function.name, function.description, schema, None)
        elif tool_type := _PROVIDER_TOOLS.get(name):
            if not isinstance(options, dict):
                raise GatewayError("invalid_request", f"`{name}` must be an object.")
            blocked_domains = validate_body(options, _ProviderToolOptions, {}).exclude_domains
            builder.add_provider_tool(tool_type, blocked_domains=blocked_domains)
            for option in options.keys() - {"excludeDomains"}:
                builder.warn_field_dropped(option[:64], f"`{name}`")
        else:
            raise build_unsupported_error(f"The tool {name[:64]!r}", _ONLY_GEMINI_MESSAGE)


def _parse_calling_config(builder: RequestBuilder, config: _CallingConfig) -> None:
    mode = (config.mode or "MODE_UNSPECIFIED").upper()
    if mode not in _TOOL_CHOICES:
        message = "`functionCallingConfig.mode` must be AUTO, ANY, NONE or VALIDATED."
        raise GatewayError("invalid_request", message)
    builder.fields["toolChoice"] = _TOOL_CHOICES[mode]
    if not (names := set(config.allowed_function_names or ())):
        return
    if mode == "ANY" and len(names) == 1:
        builder.fields["toolChoice"] = {"name": names.pop()}
    else:
        builder.tools = {name: tool for name, tool in builder.tools.items() if name in names}
