"""A common interface to each protocol's official SDK and its stream accumulator."""

import json
from dataclasses import dataclass

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
USER_MESSAGE = {"role": "user", "content": "Hello."}


@dataclass
class SdkResult:
    text: str
    thinking: str
    # As (id, name, arguments), with None for truncated arguments.
    calls: list
    finish_reason: str
    usage: dict
    # The items that an application appends to its history.
    assistant_items: list


def _parse_arguments(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def _build_disjoint_usage(prompt, details, output):
    read, write = details.cached_tokens, details.cache_write_tokens
    return {
        "input": prompt - read - write,
        "output": output,
        "cacheRead": read,
        "cacheWrite": write,
    }


def _create_openai_client(url, key):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=60)


class ChatSdkClient:
    path, api, errors = "/v1/chat/completions", "openai-chat", openai
    tools = ({"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},)

    def __init__(self, url, key="unused"):
        self.sdk = _create_openai_client(url, key)

    def build_body(self, model, **fields):
        return {"model": model, "messages": [USER_MESSAGE], **fields}

    def send_request(self, model, history=(USER_MESSAGE,), stream=True, **fields):
        fields |= {"model": model, "messages": list(history)}
        if stream:
            options = {"include_usage": True}
            with self.sdk.chat.completions.stream(**fields, stream_options=options) as events:
                # `get_final_completion` would raise for a response that reached its token limit.
                completion = events.until_done().current_completion_snapshot
        else:
            completion = self.sdk.chat.completions.create(**fields)
        (choice,), usage = completion.choices, completion.usage
        message = choice.message
        finish_reasons = {"stop": "stop", "length": "length", "tool_calls": "toolUse"}
        finish_reasons["content_filter"] = "filtered"
        return SdkResult(
            message.content or message.refusal or "",
            getattr(message, "reasoning_content", ""),
            [
                (call.id, call.function.name, _parse_arguments(call.function.arguments))
                for call in message.tool_calls or ()
            ],
            finish_reasons[choice.finish_reason],
            _build_disjoint_usage(
                usage.prompt_tokens, usage.prompt_tokens_details, usage.completion_tokens
            ),
            [message.to_dict()],
        )

    def build_tool_results(self, calls):
        return [{"role": "tool", "tool_call_id": call[0], "content": "Sunny."} for call in calls]


class ResponsesSdkClient:
    path, api, errors = "/v1/responses", "openai-responses", openai
    tools = ({"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False},)

    def __init__(self, url, key="unused"):
        self.sdk = _create_openai_client(url, key)

    def build_body(self, model, **fields):
        return {"model": model, "input": [USER_MESSAGE], **fields}

    def send_request(self, model, history=(USER_MESSAGE,), stream=True, **fields):
        fields |= {"model": model, "input": list(history)}
        response = self._stream_response(fields) if stream else self.sdk.responses.create(**fields)
        output, usage = response.output, response.usage
        calls = [
            (item.call_id, item.name, _parse_arguments(item.arguments))
            for item in output
            if item.type == "function_call"
        ]
        reasoning = [item for item in output if item.type == "reasoning"]
        parts = [part for item in output if item.type == "message" for part in item.content]
        finish_reasons = {"max_output_tokens": "length", "content_filter": "filtered"}
        finish = {"completed": "toolUse" if calls else "stop"}.get(response.status)
        return SdkResult(
            response.output_text + "".join(getattr(part, "refusal", "") for part in parts),
            "".join(part.text for item in reasoning for part in item.summary),
            calls,
            finish or finish_reasons[response.incomplete_details.reason],
            _build_disjoint_usage(
                usage.input_tokens, usage.input_tokens_details, usage.output_tokens
            ),
            [item.to_dict() for item in output],
        )

    def _stream_response(self, fields):
        with self.sdk.responses.stream(**fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        snapshots = {
            event.item_id: event.snapshot for event in events if hasattr(event, "snapshot")
        }
        for item in response.output:
            if item.id in snapshots:
                final_text = item.content[0].text if item.type == "message" else item.arguments
                assert snapshots[item.id] == final_text
        return response

    def build_tool_results(self, calls):
        return [
            {"type": "function_call_output", "call_id": call[0], "output": "Sunny."}
            for call in calls
        ]


class MessagesSdkClient:
    path, api, errors = "/v1/messages", "anthropic-messages", anthropic
    tools = ({"name": "weather", "input_schema": SCHEMA},)

    def __init__(self, url, key="unused"):
        self.sdk = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=60)

    def build_body(self, model, **fields):
        return {"model": model, "max_tokens": 4096, "messages": [USER_MESSAGE], **fields}

    def send_request(self, model, history=(USER_MESSAGE,), stream=True, **fields):
        fields = self.build_body(model, messages=list(history), **fields)
        if stream:
            with self.sdk.messages.stream(**fields) as events:
                message = events.get_final_message()
        else:
            message = self.sdk.messages.create(**fields)
        blocks, usage = message.content, message.usage
        finish_reasons = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "toolUse"}
        finish_reasons |= {"max_tokens": "length", "model_context_window_exceeded": "length"}
        finish_reasons["refusal"] = "filtered"
        return SdkResult(
            "".join(block.text for block in blocks if block.type == "text"),
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
            finish_reasons[message.stop_reason],
            {
                "input": usage.input_tokens,
                "output": usage.output_tokens,
                "cacheRead": usage.cache_read_input_tokens,
                "cacheWrite": usage.cache_creation_input_tokens,
            },
            [{"role": "assistant", "content": [block.to_dict() for block in blocks]}],
        )

    def build_tool_results(self, calls):
        blocks = [
            {"type": "tool_result", "tool_use_id": call[0], "content": "Sunny."} for call in calls
        ]
        return [{"role": "user", "content": blocks}] if blocks else []


CLIENTS = {"chat": ChatSdkClient, "responses": ResponsesSdkClient, "messages": MessagesSdkClient}


def build_next_history(client, result):
    next_items = client.build_tool_results(result.calls) or [{"role": "user", "content": "Go on."}]
    return [USER_MESSAGE, *result.assistant_items, *next_items]


def collect_strings(value):
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return {text for child in children for text in collect_strings(child)}
    return {value} if isinstance(value, str) else set()


def parse_frame_payloads(response):
    """Returns each frame's data, and asserts that its event name equals its `type`."""
    payloads = []
    for frame in response.text.split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":
            payloads.append(json.loads(fields["data"]))
            assert fields.get("event") == payloads[-1].get("type")
    return payloads
