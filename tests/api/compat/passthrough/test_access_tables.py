"""The access tables must classify everything that the vendors' SDKs can send."""

import re
import typing

import pytest
import typing_extensions
from anthropic.types import message_create_params
from anthropic.types.beta import message_count_tokens_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types.responses import (
    input_token_count_params,
    response_compact_params,
    response_create_params,
)

from streamweir.api.compat.anthropic_messages import passthrough as messages_passthrough
from streamweir.api.compat.openai_responses import passthrough as responses_passthrough

TABLES_AND_REQUEST_TYPES = {
    "messages": (
        messages_passthrough.ACCESS_TABLE,
        message_create_params.MessageCreateParamsStreaming,
        beta_message_create_params.MessageCreateParamsStreaming,
        message_count_tokens_params.MessageCountTokensParams,
    ),
    "responses": (
        responses_passthrough.ACCESS_TABLE,
        response_create_params.ResponseCreateParamsStreaming,
        response_compact_params.ResponseCompactParams,
        input_token_count_params.InputTokenCountParams,
    ),
}
REFERENCE_FIELD = re.compile(r"(^|_)(ids?|ur[il]s?|token|container)$")


def iterate_typed_dicts(annotation, field_name, opaque_fields, visited):
    """Yields the fields of each `TypedDict` under `annotation`, after the name of its field."""
    if hasattr(annotation, "__value__") and not typing.get_origin(annotation):
        annotation = annotation.__value__
    if not typing_extensions.is_typeddict(annotation):
        for argument in typing.get_args(annotation):
            yield from iterate_typed_dicts(argument, field_name, opaque_fields, visited)
    elif (annotation, field_name) not in visited and field_name not in opaque_fields:
        visited.add((annotation, field_name))
        fields = typing_extensions.get_type_hints(annotation)
        yield field_name, fields
        for name, field_type in fields.items():
            yield from iterate_typed_dicts(field_type, name, opaque_fields, visited)


def list_literals(annotation):
    if isinstance(annotation, str):
        return [annotation]
    return [value for argument in typing.get_args(annotation) for value in list_literals(argument)]


@pytest.fixture(scope="module", params=TABLES_AND_REQUEST_TYPES)
def table_and_sdk_objects(request):
    table, *request_types = TABLES_AND_REQUEST_TYPES[request.param]
    visited = set()
    return table, [
        entry
        for request_type in request_types
        for entry in iterate_typed_dicts(request_type, "", table.opaque_fields, visited)
    ]


def test_every_top_level_field_is_classified(table_and_sdk_objects):
    table, sdk_objects = table_and_sdk_objects
    names = {name for field_name, fields in sdk_objects if not field_name for name in fields}

    assert "model" in names
    assert names - table.fields.keys() == set()


def test_every_nested_reference_is_classified(table_and_sdk_objects):
    table, sdk_objects = table_and_sdk_objects
    names = {name for field_name, fields in sdk_objects if field_name for name in fields}
    references = set(filter(REFERENCE_FIELD.search, names))

    assert "file_id" in references
    assert references - table.nested_fields.keys() == set()


def test_every_tool_type_is_classified(table_and_sdk_objects):
    table, sdk_objects = table_and_sdk_objects
    tool_types = {
        tool_type
        for field_name, fields in sdk_objects
        if field_name in table.tool_fields
        for literal in list_literals(fields.get("type"))
        for tool_type in table.get_tool_types({"type": literal})
    }

    assert "web_search" in tool_types
    assert tool_types - table.tools.keys() == set()
