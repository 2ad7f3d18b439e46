import json

import pytest
from openapi_spec_validator import validate

from streamweir.api.routes.registry import list_documented_routes
from tests.support.openapi_document import (
    DOCUMENT,
    DOCUMENT_PATH,
    OPERATIONS,
    SCHEMAS,
    build_validator,
    get_schema_validator,
)
from tests.support.server import parse_events

REGENERATE_COMMAND = ".venv/bin/python -m streamweir.api.openapi > openapi/openapi.json"
DISCRIMINATORS = {"Event": "type", "StreamChunk": "type", "AgentEvent": "type", "Message": "role"}


def test_committed_document_equals_served_document(gateway):
    is_current = gateway.http.get("/openapi.json").json() == json.loads(DOCUMENT_PATH.read_bytes())

    assert is_current, f"openapi/openapi.json is stale. Run: {REGENERATE_COMMAND}"


def test_document_is_valid_openapi():
    validate(DOCUMENT)


def test_every_api_route_has_a_summary_and_an_explicit_operation_id():
    routes = list_documented_routes()

    assert {
        (method, route.path_format): (route.operation_id, route.summary)
        for route in routes
        for method in route.methods
    } == {key: (value["operationId"], value["summary"]) for key, value in OPERATIONS.items()}


def test_no_operation_documents_status_422():
    assert [key for key, operation in OPERATIONS.items() if "422" in operation["responses"]] == []


@pytest.mark.parametrize(("name", "tag"), DISCRIMINATORS.items())
def test_each_union_has_a_required_discriminator(name, tag):
    union = SCHEMAS[name]
    mapping = union["discriminator"]["mapping"]

    assert union["discriminator"]["propertyName"] == tag
    assert set(mapping.values()) == {member["$ref"] for member in union["oneOf"]}
    for value, reference in mapping.items():
        member = SCHEMAS[reference.rpartition("/")[2]]
        assert (member["properties"][tag]["const"], tag in member["required"]) == (value, True)


@pytest.mark.parametrize(
    ("name", "value", "is_valid"),
    [
        ("Event", {"type": "text_delta", "contentIndex": 0, "delta": "a", "later": 1}, True),
        ("Event", {"contentIndex": 0, "delta": "a"}, False),
        ("Event", {"type": "text_delta", "delta": "a"}, False),
        ("Text", {"type": "text", "text": "a", "signature": None}, False),
        ("ToolCall", {"type": "toolCall", "id": "a", "name": "b", "arguments": None}, True),
        ("Usage", {"input": 1}, False),
        ("StreamRequest", {"model": "demo/echo", "prompt": "a"}, True),
        ("StreamRequest", {"model": "demo/echo", "promt": "a"}, False),
        ("PatchSession", {"temperature": None}, True),
    ],
)
def test_only_responses_allow_unknown_fields_and_omitted_fields_reject_null(name, value, is_valid):
    assert get_schema_validator(name).is_valid(value) is is_valid


def test_every_event_and_chunk_has_an_example_and_all_examples_match_their_schemas():
    for union in ("Event", "StreamChunk"):
        for member in SCHEMAS[union]["oneOf"]:
            assert SCHEMAS[member["$ref"].rpartition("/")[2]]["examples"]
    for name, schema in SCHEMAS.items():
        for example in schema.get("examples", ()):
            get_schema_validator(name, closed=True).validate(example)


def test_example_requests_succeed_and_responses_match_their_schemas(gateway):
    session_id, tool_call_id = None, "call_1"
    for (method, path), operation in OPERATIONS.items():
        content = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        for example in content.get("examples", {}).values():
            build_validator(content["schema"]).validate(example["value"])
            body = json.dumps(example["value"]).replace("call_1", tool_call_id)

            response = gateway.http.request(method, path.format(id=session_id), content=body)

            assert response.is_success, (path, response.text)
            values = parse_and_validate_response(operation, response)
            if path == "/v1/sessions":
                session_id = values[0]["id"]
            if path.endswith("/prompt"):
                tool_call_id = values[-1]["pendingToolCalls"][0]["id"]
    for path in ("/v1/sessions", "/v1/sessions/{id}", "/v1/models", "/v1/usage"):
        assert parse_and_validate_response(
            OPERATIONS["GET", path], gateway.http.get(path.format(id=session_id))
        )


def parse_and_validate_response(operation, response):
    media_type = response.headers["content-type"].partition(";")[0]
    schema = operation["responses"][str(response.status_code)]["content"][media_type]["schema"]
    if media_type == "text/event-stream":
        schema, values = (
            schema["properties"]["data"]["contentSchema"],
            parse_events(response.content),
        )
    else:
        values = [response.json()]
    for value in values:
        build_validator(schema, closed=True).validate(value)
    return values
