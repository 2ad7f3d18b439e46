"""Runs schemathesis against a dedicated gateway that can reach only the mock upstream."""

import os
from functools import cache

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode, checks

from tests.support.openapi_document import DOCUMENT_PATH, OPERATIONS
from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_stream_body
from tests.support.upstream import APIS

HEADERS = {"authorization": "Bearer a-key-for-fuzzing"}
CHECKS = [
    checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
EXAMPLE_COUNT = int(os.environ.get("FUZZ_EXAMPLES", 20))
ADMIN_KEY = "admin-key-of-the-fuzzing-test"


@cache
def load_schema():
    return schemathesis.openapi.from_path(DOCUMENT_PATH)


@pytest.fixture(scope="module")
def keyed_gateway(start_module_gateway, upstream):
    key = HEADERS["authorization"].removeprefix("Bearer ")
    return start_module_gateway(
        STREAMWEIR_API_KEY=key, STREAMWEIR_ADMIN_KEY=ADMIN_KEY, OLLAMA_BASE_URL=upstream.url
    )


@pytest.fixture(scope="module")
def models(upstream):
    blocks = (
        ThinkingSpec("Hm.", signature="c2ln"),
        TextSpec("Hello"),
        ToolCallSpec("go", '{"a": 1}'),
    )
    return [upstream.add_script(build_stream_body(api, *blocks), api=api).model for api in APIS]


def insert_valid_identifiers(case, keyed_gateway, model):
    """A request with a random model or id would be rejected by the first lookup."""
    values = case.body if isinstance(case.body, dict) else case.query
    if isinstance(values, dict) and "model" in values:
        values["model"] = model
        values.pop("fallbacks", None)
    if case.headers:
        case.headers.pop("Last-Event-ID", None)
    if case.path.startswith("/admin/") and "{id}" in case.path:
        request_id = keyed_gateway.post(model, headers=HEADERS).headers["x-request-id"]
        case.path_parameters = {"id": request_id}
    elif "{id}" in case.path:
        route = case.path.partition("/{id}")[0]
        case.path_parameters = {"id": keyed_gateway.post(model, route, HEADERS).json()["id"]}


@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("route", OPERATIONS, ids=" ".join)
def test_no_request_gets_a_server_error_or_an_undocumented_response(
    keyed_gateway, models, route, mode
):
    method, path = route
    if mode.is_negative and not {"parameters", "requestBody"} & OPERATIONS[route].keys():
        pytest.skip("the operation has no parameters and no body")

    headers = {"authorization": f"Bearer {ADMIN_KEY}"} if path.startswith("/admin/") else HEADERS

    @settings(max_examples=EXAMPLE_COUNT)
    @given(load_schema()[path][method].as_strategy(mode), st.sampled_from([*models, None]))
    def check_case(case, model):
        if model:
            insert_valid_identifiers(case, keyed_gateway, model)
        case.call_and_validate(
            keyed_gateway.url, headers=headers, checks=CHECKS, allow_redirects=False
        )

    check_case()
