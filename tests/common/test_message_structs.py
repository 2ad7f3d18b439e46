"""A conversation of structs has the values and the errors of a conversation of wire models."""

import copy

import msgspec
import pytest
from pydantic import BaseModel

from streamweir.common.errors import GatewayError
from streamweir.common.message_structs import dump_message, restore_message_models, validate_request
from streamweir.common.offload import has_large_body
from streamweir.common.validation_messages import validate_model
from streamweir.stream import StreamRequest
from streamweir.telemetry.redaction import collect_content

TEXT = {"type": "text", "text": "Hi", "signature": "s"}
DOCUMENT = {"type": "document", "mimeType": "text/plain", "data": "YQ==", "citations": True}
IMAGE = {"type": "image", "mimeType": "image/png", "url": "https://a.example", "detail": "low"}
CALL = {"id": "a", "name": "f", "arguments": {"path": None}}
SOURCES = [{"url": "https://a.example", "title": "A"}]
ASSISTANT_BLOCKS = [
    TEXT,
    {"type": "thinking", "thinking": "Hm", "signature": "s", "redacted": False},
    {"type": "toolCall", **CALL, "rawArguments": "{"},
    {"type": "providerToolCall", **CALL},
    {"type": "providerToolResult", "toolCallId": "a", "name": "f", "sources": SOURCES},
    {"type": "file", "mimeType": "image/png", "fileId": "f"},
    {"type": "providerData", "name": "n", "signature": "s"},
]
RESPONSE_FIELDS = {
    "citations": [{"contentIndex": 0, "citedText": "Hi"}],
    "joins": [{"contentIndex": 0, "offset": 1, "provider": "p", "model": "m"}],
    "stopReason": "toolUse",
    "usage": {"input": 0, "output": 2, "cost": 0.5, "providerToolCalls": {"webSearch": 1}},
    "warnings": ["w"],
    "timing": {"totalMs": 1, "attempts": 1},
}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [TEXT, DOCUMENT, IMAGE]},
    {"role": "assistant", "content": ASSISTANT_BLOCKS, **RESPONSE_FIELDS},
    {"role": "toolResult", "toolCallId": "a", "content": "Done", "isError": True},
]
REPLACEMENTS = [None, True, -1, 1.0, 1.5, 2**70, "", "1", "text", "user", '{"a":1}', [], {}, [TEXT]]


def iterate_mutations(value):
    """Yields `value` with each one of its parts replaced or removed, or with an unknown field."""
    yield from REPLACEMENTS
    if isinstance(value, dict):
        yield value | {"unknown": 1}
        yield value | {"tool_call_id": "a"}
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            for item in iterate_mutations(value[key]):
                mutated = copy.copy(value)
                mutated[key] = item
                yield mutated
            mutated = copy.copy(value)
            del mutated[key]
            yield mutated


def read_attributes(value):
    if isinstance(value, list):
        return [read_attributes(item) for item in value]
    if isinstance(value, BaseModel):
        return {name: read_attributes(item) for name, item in value}
    if isinstance(value, msgspec.Struct):
        names = filter(None, (value.__struct_config__.tag_field, *value.__struct_fields__))
        return {name: read_attributes(getattr(value, name)) for name in names}
    return type(value), value


def get_outcome(validate, messages):
    try:
        request = validate(StreamRequest, {"model": "m", "messages": messages})
    except GatewayError as error:
        return error.info
    dumped = msgspec.json.encode(list(map(dump_message, request.messages)), order="sorted")
    return read_attributes(request), dumped, restore_message_models(request).to_json()


@pytest.fixture(params=[False, True], ids=["small", "large"])
def body_size(request):
    token = has_large_body.set(request.param)
    yield
    has_large_body.reset(token)


def test_every_kind_of_message_becomes_a_struct_and_can_be_restored(body_size):
    values = {"model": "m", "messages": MESSAGES}

    request = validate_request(StreamRequest, values)

    assert all(isinstance(message, msgspec.Struct) for message in request.messages)
    assert restore_message_models(request) == StreamRequest.model_validate(values)


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: message["role"])
def test_each_mutation_has_the_outcome_of_the_wire_models(message):
    for messages in iterate_mutations([message]):
        assert get_outcome(validate_request, messages) == get_outcome(validate_model, messages)


def test_redaction_finds_the_text_in_structs():
    messages = [{"role": "user", "content": [{"type": "text", "text": "confidential"}]}]
    request = validate_request(StreamRequest, {"model": "m", "messages": messages})

    assert "confidential" in collect_content([request.messages])
