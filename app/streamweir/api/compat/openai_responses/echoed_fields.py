"""The request fields that a response repeats, in the form that Open Responses requires."""

from typing import Any, Final

from streamweir.stream.wire import JsonObject

_NUMBER: Final = (int, float)
# The accepted JSON types and the default of each field that is echoed unchanged.
_SCALAR_FIELDS: Final[dict[str, tuple[tuple[type, ...], Any]]] = {
    "instructions": ((str,), None),
    "parallel_tool_calls": ((bool,), True),
    "metadata": ((dict,), {}),
    "temperature": (_NUMBER, 1.0),
    "top_p": (_NUMBER, 1.0),
    "presence_penalty": (_NUMBER, 0.0),
    "frequency_penalty": (_NUMBER, 0.0),
    "max_output_tokens": ((int,), None),
    "max_tool_calls": ((int,), None),
    "safety_identifier": ((str,), None),
    "prompt_cache_key": ((str,), None),
}
_CONSTANT_FIELDS: Final = {
    "store": False,
    "background": False,
    "previous_response_id": None,
    "top_logprobs": 0,
    "service_tier": "default",
}
_FUNCTION_DEFAULTS: Final = dict.fromkeys(("description", "parameters", "strict"))
_EFFORTS: Final = ("none", "low", "medium", "high", "xhigh")
_SUMMARIES: Final = ("auto", "concise", "detailed")
_VERBOSITIES: Final = ("low", "medium", "high")


def build_echoed_fields(request: JsonObject) -> JsonObject:
    """`request` has passed validation, so its `tools`, `text` and `reasoning` are well-formed."""
    fields = {
        name: request[name] if type(request.get(name)) in types else default
        for name, (types, default) in _SCALAR_FIELDS.items()
    }
    reasoning, choice = request.get("reasoning") or {}, request.get("tool_choice") or "auto"
    effort, summary = reasoning.get("effort"), reasoning.get("summary")
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        choice = choice | {"mode": choice.get("mode") or "auto", "tools": choice.get("tools") or []}
    return {
        **fields,
        **_CONSTANT_FIELDS,
        "tools": [
            _FUNCTION_DEFAULTS | tool if tool.get("type") == "function" else tool
            for tool in request.get("tools") or ()
        ],
        "tool_choice": choice,
        "truncation": "auto" if request.get("truncation") == "auto" else "disabled",
        "text": _build_text_field(request.get("text") or {}),
        "reasoning": {
            "effort": effort if effort in _EFFORTS else None,
            "summary": summary if summary in _SUMMARIES else None,
        },
    }


def _build_text_field(text: JsonObject) -> JsonObject:
    requested = text.get("format") or {}
    text_format = {"type": requested.get("type", "text")}
    if text_format["type"] == "json_schema":
        text_format |= {
            "name": requested.get("name") or "answer",
            "description": requested.get("description"),
            # Open Responses allows only null here.
            "schema": None,
            "strict": bool(requested.get("strict")),
        }
    verbosity = text.get("verbosity")
    return {
        "format": text_format,
        **({"verbosity": verbosity} if verbosity in _VERBOSITIES else {}),
    }
