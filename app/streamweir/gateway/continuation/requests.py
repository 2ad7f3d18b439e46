"""Builds the request that asks a model to continue a response after a failure or a pause."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Final, NamedTuple

from streamweir.gateway.continuation.overlap import OverlapRemover
from streamweir.gateway.continuation.splicer import list_finished_calls, list_truncated_call_names
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.settings.catalog import ModelRules
from streamweir.stream import (
    AssistantTurn,
    Message,
    StreamRequest,
    Text,
    ToolResultMessage,
    UserMessage,
)
from streamweir.stream.json_codec import dumps
from streamweir.stream.messages import AssistantBlock

# A chat model does not begin with a space, so only a repeated suffix shows whether the failure
# came inside a word or between two.
_ANCHOR_CHARS: Final = 24
_WORD_SUFFIX: Final = re.compile(r"\S{0,16}\Z")

_PREAMBLE: Final = "A connection failure cut off your last message. Continue it."
_TEXT_INSTRUCTION: Final = (
    "Add no comment, and do not start again. Your reply is appended to it by a program. "
    "Begin your reply with an exact copy of its last characters, which are between the tags "
    "below, and go on from there to its end.\n<last_characters>{anchor}</last_characters>"
)
_TRUNCATED_CALL_INSTRUCTION: Final = (
    "Your call to {names} was lost. Make it again as a real tool call, followed by any further "
    "calls that you intended. Do not write any text."
)
_REMAINING_CALLS_INSTRUCTION: Final = (
    "Make any further tool calls that you intended in it. If there are none, reply with nothing."
)
_FINISHED_CALLS_INSTRUCTION: Final = "Do not repeat the calls that were recorded."
_PENDING_RESULT: Final = "The call was recorded. Its result will follow later."
_JSON_INSTRUCTION: Final = "The whole message must be one JSON value, with no code fence."
_SCHEMA_INSTRUCTION: Final = "It must match this JSON Schema: {schema}"


class ContinuationRequest(NamedTuple):
    request: StreamRequest
    # None if no text has been delivered.
    remover: OverlapRemover | None = None
    is_prefill: bool = False


def requires_json(request: StreamRequest) -> bool:
    return request.output_schema is not None or (
        isinstance(request, CompatRequest) and request.extras.is_non_strict_json
    )


def join_text_blocks(content: Sequence[AssistantBlock]) -> str:
    return "".join(block.text for block in content if block.type == "text")


def append_messages(request: StreamRequest, *messages: Message, **fields: Any) -> StreamRequest:
    prompt = [UserMessage(content=request.prompt)] if request.prompt else []
    all_messages = [*(request.messages or ()), *prompt, *messages]
    return request.model_copy(update={"messages": all_messages, "prompt": None, **fields})


def build_continuation_request(
    request: StreamRequest,
    content: Sequence[AssistantBlock],
    rules: ModelRules,
    max_tokens: int | None,
    *,
    allows_prefill: bool,
) -> ContinuationRequest:
    """Only the text and the finished calls of `content` are sent, without their signatures."""
    text, calls = join_text_blocks(content), list_finished_calls(content)
    fields: dict[str, Any] = {"max_tokens": max_tokens}
    if not calls and not text.strip():
        return ContinuationRequest(request.model_copy(update=fields))
    truncated_call_names = list_truncated_call_names(content)
    is_text_only = not calls and not truncated_call_names
    is_call_forced = request.tool_choice not in (None, "auto", "none")
    # The default of `prefill` only permits a final assistant turn, which most models restart.
    has_prefill = allows_prefill and rules.prefill and "prefill" in rules.model_fields_set
    if is_text_only and has_prefill and not is_call_forced and not requires_json(request):
        continued = append_messages(request, AssistantTurn(content=text.rstrip()), **fields)
        return ContinuationRequest(continued, OverlapRemover(text, is_prefill=True), True)
    anchor = _select_anchor(text) if is_text_only else ""
    instructions = [_PREAMBLE]
    if is_text_only and requires_json(request):
        # Constrained decoding would force the model to start a new JSON value.
        fields |= _remove_output_format(request)
        instructions.append(_JSON_INSTRUCTION)
        if request.output_schema is not None:
            instructions.append(_SCHEMA_INSTRUCTION.format(schema=dumps(request.output_schema)))
    if is_text_only:
        instructions.append(_TEXT_INSTRUCTION.format(anchor=anchor))
    elif truncated_call_names:
        instructions.append(
            _TRUNCATED_CALL_INSTRUCTION.format(names=", ".join(truncated_call_names))
        )
        if request.tools and rules.forced_tool_choice == "always" and not is_call_forced:
            # Otherwise a model may describe the call in prose.
            fields["tool_choice"] = "required"
    else:
        instructions.append(_REMAINING_CALLS_INSTRUCTION)
        fields["tool_choice"] = "auto" if is_call_forced else request.tool_choice
    if calls:
        instructions.append(_FINISHED_CALLS_INSTRUCTION)
    continued = append_messages(
        request,
        AssistantTurn(content=[Text(text=text), *calls]),
        *(ToolResultMessage(tool_call_id=call.id, content=_PENDING_RESULT) for call in calls),
        UserMessage(content=" ".join(instructions)),
        **fields,
    )
    remover = OverlapRemover(text, anchor=anchor) if text.strip() else None
    return ContinuationRequest(continued, remover)


def _select_anchor(text: str) -> str:
    """Returns the end of `text`, from the start of a word if there is one nearby."""
    text = text.rstrip()
    match = _WORD_SUFFIX.search(text[-3 * _ANCHOR_CHARS : -_ANCHOR_CHARS])
    return ((match[0] if match else "") + text[-_ANCHOR_CHARS:]).lstrip()


def _remove_output_format(request: StreamRequest) -> dict[str, Any]:
    fields: dict[str, Any] = {"output_schema": None}
    if isinstance(request, CompatRequest):
        fields["extras"] = replace(request.extras, is_non_strict_json=False)
    return fields
