"""Translated events and bodies against the vendor SDKs' types and the Open Responses schema."""

import json
from functools import cache

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from jsonschema_rs import Draft202012Validator
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.provider_streams import CORPUS, STREAMS, build_reply
from tests.support.response_builders import TextSpec, ToolCallSpec, build_stream_body
from tests.support.sdk_clients import SCHEMA, USER_MESSAGE, parse_frame_payloads
from tests.support.search_streams import IMAGE_DATA, IMAGE_STREAM, SEARCH_STREAMS

SPEC_PATH = CORPUS and CORPUS.parent / "specs/open-responses-2026-04-24.json"
requires_spec = pytest.mark.skipif(not SPEC_PATH, reason="SHARED_CORPUS is not set")
SDK_TYPES = {
    "chat": (TypeAdapter(ChatCompletionChunk), TypeAdapter(ChatCompletion)),
    "responses": (TypeAdapter(ResponseStreamEvent), TypeAdapter(Response)),
    "messages": (TypeAdapter(RawMessageStreamEvent), TypeAdapter(Message)),
}
# The SDK's type for a failed response lists only some of the error codes that OpenAI sends.
UNTYPED_EVENTS = ("ping", "error", "response.failed")
OWN_STREAMS = {f"search/{api}": (api, body) for api, body in SEARCH_STREAMS.items()}
OWN_STREAMS["image"] = "google-generative-ai", IMAGE_STREAM
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE_DATA}"}


def _add_script(upstream, name):
    if name in OWN_STREAMS:
        api, body = OWN_STREAMS[name]
        return upstream.add_script(body, api=api)
    return upstream.add_script(build_reply(STREAMS[name]), api=STREAMS[name].parent.name)


def _fetch_payloads(gateway, client, script, **fields):
    """Returns the streamed events and the unstreamed bodies, without HTTP errors."""
    streamed, unstreamed = (
        gateway.http.post(client.path, json=client.build_body(script.model, stream=s, **fields))
        for s in (True, False)
    )
    return (
        parse_frame_payloads(streamed) if streamed.is_success else [],
        [unstreamed.json()] if unstreamed.is_success else [],
    )


def _list_absent_fields(value):
    if isinstance(value, list):
        return [name for item in value for name in _list_absent_fields(item)]
    if not isinstance(value, BaseModel):
        return []
    absent_names = type(value).model_fields.keys() - value.model_fields_set
    return [*absent_names, *_list_absent_fields([field for _, field in value])]


@cache
def _load_schemas():
    return json.loads(SPEC_PATH.read_text())["components"]["schemas"]


@cache
def _get_validator(name):
    components = {"schemas": _load_schemas()}
    return Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})


@cache
def _get_schema_names_by_type(suffix):
    return {
        schema["properties"]["type"]["enum"][0]: name
        for name, schema in _load_schemas().items()
        if name.endswith(suffix)
    }


def _is_specified_item(item):
    return item["type"] in ("message", "function_call", "reasoning", "compaction")


def _validate_response(response, schema_name="ResponseResource"):
    output = list(filter(_is_specified_item, response["output"]))
    _get_validator(schema_name).validate(response | {"output": output})


def _validate_events(events):
    schema_names = _get_schema_names_by_type("StreamingEvent")
    validated_types = set()
    for event in events:
        if "response" in event:
            _validate_response(event["response"])
            event["response"]["output"] = []
        is_specified = event["type"] in schema_names and _is_specified_item(
            event.get("item", {"type": "message"})
        )
        # The deltas of one type come from one template.
        if is_specified and not ("delta" in event and event["type"] in validated_types):
            _get_validator(schema_names[event["type"]]).validate(event)
            validated_types.add(event["type"])
    assert bool(validated_types) == bool(events)


@pytest.mark.parametrize("name", [*OWN_STREAMS, *STREAMS])
def test_payloads_validate_as_the_sdk_types(name, clients, gateway, upstream):
    script = _add_script(upstream, name)

    for protocol, (event_type, body_type) in SDK_TYPES.items():
        if protocol == "responses" and name.startswith("recorded/openai-responses/"):
            # OpenAI's own items are sent unchanged, and some recorded ones do not match its SDK.
            continue
        events, bodies = _fetch_payloads(gateway, clients[protocol], script)

        for event in events:
            if event.get("type") not in UNTYPED_EVENTS and "error" not in event:
                event_type.validate_json(json.dumps(event), strict=True)
        for body in bodies:
            body_type.validate_json(json.dumps(body), strict=True)
        assert name not in OWN_STREAMS or (events and bodies)


def test_unstreamed_message_has_every_field_of_the_sdk_type(clients, gateway, upstream):
    stream = build_stream_body("openai-chat", TextSpec("Hi."), ToolCallSpec("weather", "{}"))
    script = upstream.add_script(stream, api="openai-chat")

    _, (body,) = _fetch_payloads(gateway, clients["messages"], script)

    # Only the call of a toolset has `toolset_name`.
    assert _list_absent_fields(Message.model_validate(body)) == ["toolset_name"]


@requires_spec
@pytest.mark.parametrize("name", [*OWN_STREAMS, *STREAMS])
def test_responses_validate_as_open_responses(name, clients, gateway, upstream):
    events, bodies = _fetch_payloads(gateway, clients["responses"], _add_script(upstream, name))

    _validate_events(events)
    for body in bodies:
        _validate_response(body)


@requires_spec
@pytest.mark.parametrize(
    "fields",
    [
        {"input": [{"type": "message", "role": "system", "content": "Be brief."}, USER_MESSAGE]},
        {"input": [{"role": "assistant", "phase": "commentary", "content": "Hm."}, USER_MESSAGE]},
        {"input": [USER_MESSAGE, {"role": "assistant", "content": "Hi."}, USER_MESSAGE]},
        {"input": [{"role": "user", "content": [IMAGE]}]},
        {"input": [USER_MESSAGE, {"type": "compaction_trigger"}]},
        {"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "weather"}},
        {"tools": [FUNCTION], "tool_choice": {"type": "allowed_tools", "tools": [FUNCTION]}},
        {"text": {"format": {"type": "json_schema", "name": "city", "schema": SCHEMA}}},
        {"text": {"verbosity": "low"}, "reasoning": {"effort": "minimal"}, "temperature": "0.5"},
    ],
)
def test_echoed_fields_validate_as_open_responses(fields, clients, gateway, upstream):
    script = upstream.add_script(build_stream_body("anthropic-messages", TextSpec("Hi.")))

    events, (body,) = _fetch_payloads(gateway, clients["responses"], script, **fields)

    _validate_events(events)
    _validate_response(body)
    assert events[-1]["response"]["status"] == body["status"] == "completed"
    assert body["output"]


@requires_spec
def test_compacted_response_validates_as_open_responses(gateway):
    request = {"model": "demo/echo", "prompt_cache_key": "key", "input": [USER_MESSAGE]}

    body = gateway.http.post("/v1/responses/compact", json=request).json()

    _validate_response(body, "CompactResource")
    assert [item["type"] for item in body["output"]] == ["message", "compaction"]
