"""The demo models that fail on demand. Those that fail in mid-response can be continued."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Final, NamedTuple

from streamweir.providers.transport.demo.events import (
    build_call_block,
    build_start_event,
    build_stop_events,
    build_text_block,
    build_text_response,
    split_words,
)
from streamweir.providers.transport.demo.prompt import (
    DemoRequestBody,
    build_sample_arguments,
    ends_with_tool_result,
    extract_text,
    find_client_tool,
    get_last_user_text,
)
from streamweir.providers.transport.demo.scripts import run_echo_script, run_tools_script
from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject


class Delay(NamedTuple):
    seconds: float


ScriptStep = JsonObject | Delay

_SLOW_START: Final = Delay(5)
_OVERLOAD_EVENT: Final = {
    "type": "error",
    "error": {"type": "overloaded_error", "message": "The demo model is overloaded."},
}
_CALL_PREAMBLE: Final = "The connection is about to break off in the middle of this tool call."
_DEFAULT_TOOL: Final[JsonObject] = {
    "name": "lookup",
    "input_schema": {"properties": {"query": {}}},
}


def run_slow_script(body: DemoRequestBody) -> Iterator[ScriptStep]:
    yield _SLOW_START
    yield from run_echo_script(body)


def run_cut_call_script(body: DemoRequestBody) -> Iterator[ScriptStep]:
    if ends_with_tool_result(body):
        yield from run_tools_script(body)
        return
    original_body = _remove_continuation(body, _CALL_PREAMBLE)
    tool = find_client_tool(body) or _DEFAULT_TOOL
    call = {"type": "tool_use", "name": tool["name"]}
    user_text = get_last_user_text(original_body or body)
    arguments = build_sample_arguments(tool["input_schema"], user_text)
    text = dumps(arguments)
    yield build_start_event(body)
    if original_body:
        yield from build_call_block(0, call, arguments)
        yield from build_stop_events("tool_use", len(split_words(text)))
    else:
        yield from build_text_block(split_words(_CALL_PREAMBLE))
        yield {"type": "content_block_start", "index": 1, "content_block": call}
        delta = {"type": "input_json_delta", "partial_json": text[: len(text) // 2]}
        yield {"type": "content_block_delta", "index": 1, "delta": delta}


def _run_interrupted_script(
    partial_text: str, remaining_text: str, fault: ScriptStep | None, body: DemoRequestBody
) -> Iterator[ScriptStep]:
    """Sends `partial_text` and then `fault`, or `remaining_text` if `body` is a continuation."""
    if _remove_continuation(body, partial_text):
        yield from build_text_response(body, remaining_text)
        return
    yield build_start_event(body)
    yield from list(build_text_block(split_words(partial_text)))[:-1]
    if fault:
        yield fault


def _remove_continuation(body: DemoRequestBody, partial_text: str) -> DemoRequestBody | None:
    """Returns the original request if `body` asks to continue `partial_text`, and else None.

    Such a request ends with that text as a prefill, or with an instruction after it.
    """
    *messages, last_message = body["messages"]
    if last_message["role"] == "user":
        if not messages or "continu" not in extract_text(last_message["content"]).lower():
            return None
        last_message = messages.pop()
    is_partial_response = last_message["role"] == "assistant" and (
        extract_text(last_message["content"]).rstrip().endswith(partial_text)
    )
    return {**body, "messages": messages} if is_partial_response else None


run_fail_script: Final = partial(
    _run_interrupted_script,
    "This answer is about to break off in the middle of a",
    " sentence, which a second request has now finished.",
    None,
)
run_overload_script: Final = partial(
    _run_interrupted_script,
    "The provider is about to report an overload in the middle of a",
    " sentence, which a second request has now finished.",
    _OVERLOAD_EVENT,
)
run_stall_script: Final = partial(
    _run_interrupted_script,
    "The provider is about to stall in the middle of a",
    " sentence, which a second request has now finished.",
    Delay(math.inf),
)
