"""Passthrough on the Gemini routes, and the table of fields that use the account's state."""

import inspect
import json
import re
import typing

import pydantic
import pytest
from google.genai import models, types

from streamweir.api.compat.gemini.passthrough import ACCESS_TABLE
from streamweir.providers.encoding.history import PLACEHOLDER_CALL_SIGNATURE
from tests.support import mixed_turns
from tests.support.key_helpers import build_key_toml
from tests.support.response_builders import encode_gemini_chunk
from tests.support.sdk_clients import parse_frame_payloads
from tests.support.upstream import DROP, UPSTREAM_KEY, Reply, build_error_reply

API, STREAM = "google-generative-ai", "streamGenerateContent?alt=sse"
PROMPT = {"role": "user", "parts": [{"text": "Hello."}]}
CALL = {"functionCall": {"name": "weather", "args": {}}}
RESULT = {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {}}}]}
FRAMES = [
    encode_gemini_chunk({"text": "Hi"}, {"hologram": [1.5]}),
    encode_gemini_chunk({"text": ".", "thoughtSignature": "c2ln+/8="}, finish="STOP"),
]
CHUNKS = [json.loads(frame.removeprefix(b"data: ")) for frame in FRAMES]
FILE_URI = "https://generativelanguage.googleapis.com/v1beta/files/abc"
FILE_TURN = {"role": "user", "parts": [{"file_data": {"file_uri": FILE_URI}}]}
HOOK = """
def cap_output(request, context):
    return request.model_copy(update={"max_tokens": 5}) if context.key == "capped" else None
"""


@pytest.fixture(scope="module")
def server(start_module_gateway, upstream):
    return start_module_gateway(build_config(upstream))


def build_config(upstream):
    providers = (
        f'[providers.{name}]\nhost = "gemini"\nbase_url = "{upstream.url}"\n'
        'api_key_env = "UPSTREAM_KEY"\n'
        for name in ("gemini", "gemini-2")
    )
    keys = (
        build_key_toml("owner", allow_provider_state=True),
        build_key_toml("app"),
        build_key_toml("capped"),
        build_key_toml("offline", provider_tools=[]),
    )
    return "".join(("[retry]\nmax_attempts = 1\n", *providers, *keys))


def post_content(server, script, method=STREAM, key="app", provider="gemini", headers=None, **body):
    return server.http.post(
        f"/v1beta/models/{provider}/{script.name}:{method}",
        json={"contents": [PROMPT], **body},
        headers={"x-goog-api-key": f"secret-of-{key}", **(headers or {})},
    )


@pytest.fixture
def script(upstream):
    return upstream.add_script(Reply(*FRAMES), api=API)


def test_body_and_chunks_are_forwarded_with_the_client_version(server, script):
    fields = {"generation_config": {"candidate_count": 2}, "cachedContent": "c/1", "future": [1]}
    headers = {"x-goog-api-client": "sdk/1", "x-goog-user-project": "other"}

    response = post_content(server, script, key="owner", headers=headers, **fields)

    [request] = script.requests
    assert parse_frame_payloads(response) == CHUNKS
    assert (request.path, request.body) == (
        f"/v1beta/models/{script.name}:{STREAM}",
        {"contents": [PROMPT], **fields},
    )
    google_headers = {name: value for name, value in request.headers.items() if "goog" in name}
    assert google_headers == {"x-goog-api-key": UPSTREAM_KEY, "x-goog-api-client": "sdk/1"}


@pytest.mark.parametrize("headers", [{}, {"idempotency-key": "array"}])
def test_stream_without_alt_is_a_json_array(server, script, headers):
    assert post_content(server, script, "streamGenerateContent", headers=headers).json() == CHUNKS


@pytest.mark.parametrize("client_header", [{}, {"x-goog-api-client": "sdk/1"}])
def test_resumable_stream_has_ids_except_for_the_sdks(server, script, client_header):
    headers = {"idempotency-key": script.name, **client_header}

    first, second = (post_content(server, script, headers=headers) for _ in range(2))

    assert (first.text, len(script.requests)) == (second.text, 1)
    assert bool(re.search("^id: ", first.text, re.MULTILINE)) != bool(client_header)


@pytest.mark.parametrize(
    ("method", "body"), [("generateContent", CHUNKS[1]), ("countTokens", {"totalTokens": 77})]
)
def test_unstreamed_method_is_forwarded(server, upstream, method, body):
    script = upstream.add_script(build_error_reply(200, body), api=API)

    assert post_content(server, script, method).json() == body
    assert script.requests[0].path == f"/v1beta/models/{script.name}:{method}"


def test_wrapped_count_names_the_target_model(server, upstream):
    script = upstream.add_script(build_error_reply(200, {"totalTokens": 77}), api=API)
    request = {"model": f"models/gemini/{script.name}", "contents": [PROMPT]}

    post_content(server, script, "countTokens", contents=None, generateContentRequest=request)

    assert script.requests[0].body["generateContentRequest"]["model"] == f"models/{script.name}"


def test_truncated_stream_ends_with_an_error(server, upstream):
    script = upstream.add_script(Reply(FRAMES[0], DROP), api=API)

    first_chunk, last_chunk = parse_frame_payloads(post_content(server, script))

    assert (first_chunk, last_chunk["error"]["code"]) == (CHUNKS[0], 502)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cachedContent": "cachedContents/1"}, "cachedContent"),
        ({"cached_content": "cachedContents/1"}, "cached_content"),
        ({"serviceTier": "priority"}, "serviceTier"),
        ({"store": True}, "store"),
        ({"tools": {"file_search": {}}}, "fileSearch"),
        ({"tools": [{"mcpServers": [{}]}]}, "mcpServers"),
        ({"contents": [FILE_TURN]}, "file_uri"),
        ({"contents": [FILE_TURN, {"role": "model", "parts": [CALL]}]}, "file_uri"),
        ({"contents": [{"parts": [{"fileData": {"fileUri": "gs://b/o"}}]}]}, "fileUri"),
    ],
)
def test_account_state_needs_the_grant(server, script, fields, expected):
    error = post_content(server, script, **fields).json()["error"]

    assert (error["status"], script.requests) == ("PERMISSION_DENIED", [])
    assert expected in error["message"]
    assert "allow_provider_state" in error["message"]
    assert post_content(server, script, key="owner", **fields).status_code == 200


def test_forbidden_search_is_dropped_and_the_functions_stay(server, script):
    functions = {"functionDeclarations": [{"name": "weather"}]}

    post_content(server, script, key="offline", tools=[functions | {"googleSearch": {}}])
    forbidden = post_content(server, script, key="offline", tools=[{"code_execution": {}}])

    assert [request.body["tools"] for request in script.requests] == [[functions]]
    assert forbidden.status_code == 403


@pytest.mark.parametrize(
    ("prefix", "last_turn"), [("Zm9y", RESULT), ("dHJh", PROMPT)], ids=["forwarded", "translated"]
)
def test_signature_is_sent_only_to_the_account_that_issued_it(server, upstream, prefix, last_turn):
    part = {"text": "Hi.", "thoughtSignature": f"{prefix}+/8="}
    script = upstream.add_script(encode_gemini_chunk(part, finish="STOP"), api=API)
    post_content(server, script)
    # The Python SDK returns it in the URL-safe alphabet.
    turn = {"role": "model", "parts": [CALL | {"thoughtSignature": f"{prefix}-_8="}]}

    for provider in ("gemini", "gemini-2"):
        post_content(server, script, provider=provider, contents=[PROMPT, turn, last_turn])

    parts = [request.body["contents"][1]["parts"][0] for request in script.requests[1:]]
    signatures = [part.get("thoughtSignature") for part in parts]
    assert signatures == [f"{prefix}-_8=", PLACEHOLDER_CALL_SIGNATURE]


def test_turn_from_another_vendor_is_translated(server, upstream, script):
    other = mixed_turns.add_anthropic_turn_script(upstream)
    response = post_content(server, other, "generateContent", provider=other.api)

    post_content(
        server, script, contents=[PROMPT, response.json()["candidates"][0]["content"], RESULT]
    )

    parts = script.requests[0].body["contents"][1]["parts"]
    assert [part.get("thoughtSignature") for part in parts] == [
        None,
        None,
        PLACEHOLDER_CALL_SIGNATURE,
    ]


def test_unanswered_call_gets_a_result(server, script):
    post_content(server, script, contents=[PROMPT, {"role": "model", "parts": [CALL]}, PROMPT])

    assert "functionResponse" in script.requests[0].body["contents"][2]["parts"][0]


def test_rejected_thinking_level_becomes_a_budget(server, upstream):
    script = upstream.add_script(Reply(*FRAMES), api=API, name="gemini-2.5-flash")

    post_content(server, script, generation_config={"thinking_config": {"thinking_level": "LOW"}})

    body = script.requests[0].body
    assert body.keys() == {"contents", "generationConfig"}
    assert body["generationConfig"]["thinkingConfig"]["thinkingBudget"] == 2048


def test_hook_change_applies_to_either_spelling(start_gateway, upstream, script, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOK)
    hooks = f'[hooks]\nbefore_request = "{tmp_path}/hooks.py:cap_output"\n'
    server, config = start_gateway(hooks + build_config(upstream)), {"max_output_tokens": 900}

    for key in ("app", "capped"):
        post_content(server, script, key=key, generation_config=config)

    assert [request.body for request in script.requests] == [
        {"contents": [PROMPT], "generation_config": config},
        {"contents": [PROMPT], "generationConfig": {"maxOutputTokens": 5}},
    ]


def list_field_names(annotation, visited):
    """The JSON names in the SDK's models under `annotation`, apart from the opaque ones."""
    if not (inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel)):
        arguments = typing.get_args(annotation)
        return [name for argument in arguments for name in list_field_names(argument, visited)]
    names = []
    if annotation not in visited:
        visited.add(annotation)
        for field in annotation.model_fields.values():
            names.append(field.alias)
            is_classified = field.alias in ACCESS_TABLE.opaque_fields | ACCESS_TABLE.tools.keys()
            names += [] if is_classified else list_field_names(field.annotation, visited)
    return names


def test_every_field_of_the_sdk_is_classified():
    converters = (models._GenerateContentConfig_to_mldev, models._GenerateContentConfig_to_vertex)
    source = "".join(map(inspect.getsource, converters))
    top_level_names = set(re.findall(r"parent_object,\s*\['(\w+)'", source))
    roots = (types.Content, types.Tool, types.ToolConfig, types.GenerationConfig)
    nested_names = list_field_names(typing.Union[roots], set())  # noqa: UP007
    references = set(filter(re.compile(r"(^id|Ids?|Ur[il]s?|Token|Stores?)$").search, nested_names))

    assert {"cachedContent", "fileUri"} <= top_level_names | references
    assert top_level_names - ACCESS_TABLE.fields.keys() == set()
    assert references - ACCESS_TABLE.nested_fields.keys() == set()
    assert {field.alias for field in types.Tool.model_fields.values()} == ACCESS_TABLE.tools.keys()
