"""Gemini's generateContent as an inbound protocol, with Google's SDK and with raw requests."""

import json

import pytest
from google import genai
from google.genai import errors, types
from hypothesis import given
from hypothesis import strategies as st

from streamweir.api.compat.gemini.grounding import build_source_metadata
from streamweir.api.compat.gemini.proto_json import convert_schema
from streamweir.api.compat.gemini.signatures import PACKED_SIGNATURE_PREFIX
from streamweir.stream import AssistantMessage, Text, Timing, Usage
from streamweir.stream.messages import Citation
from tests.support import mixed_turns
from tests.support.key_helpers import PRICES_TOML, build_key_toml, read_log_entries
from tests.support.response_builders import (
    TextSpec,
    UsageSpec,
    build_frames,
    build_stream_body,
    encode_gemini_chunk,
)
from tests.support.sdk_clients import parse_frame_payloads
from tests.support.tool_loop import (
    CITIES,
    FINAL_TEXT,
    THINKING_TEXT,
    TRUNCATED_TEXT,
    add_tool_loop_script,
    add_truncated_script,
    assert_tool_loop_requests,
)
from tests.support.upstream import ALL_APIS, APIS, Reply, build_error_reply, wait_until

ANTHROPIC, CHAT, GEMINI = "anthropic-messages", "openai-chat", "google-generative-ai"
KEY = "secret-of-app"
CONTENTS = [{"role": "user", "parts": [{"text": "Hello."}]}]
WEATHER = {
    "name": "weather",
    "parameters": {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}},
}
TOOLS = [{"function_declarations": [WEATHER]}]


@pytest.fixture(scope="module")
def server(start_module_gateway, upstream):
    settings = "[retry]\nmax_attempts = 1\n"
    settings += upstream.build_providers_toml(set(ALL_APIS) - set(APIS))
    return start_module_gateway(settings + PRICES_TOML + build_key_toml("app"))


@pytest.fixture(scope="module")
def sdk(server):
    return create_client(server)


def create_client(server, **options):
    http_options = {"base_url": server.url, "httpx_client": server.http, **options}
    return genai.Client(vertexai=False, api_key=KEY, http_options=http_options)


def post_content(server, model, method="generateContent", **body):
    path, body = f"/v1beta/models/{model}:{method}", {"contents": CONTENTS, **body}
    return server.http.post(path, json=body, headers={"x-goog-api-key": KEY})


def send_to_chat_host(server, upstream, **body):
    """Returns the body that the provider received."""
    script = upstream.add_script(build_stream_body(CHAT, TextSpec("{}")), api=CHAT)
    response = post_content(server, script.model, **body)
    assert response.status_code == 200, response.text
    return script.requests[0].body


def run_chat_loop(sdk, script, is_streamed, **config):
    """Answers the calls of the first response, and returns the chunks of both responses."""
    chat = sdk.chats.create(model=script.model, config={"tools": TOOLS, **config})

    def send_message(message):
        return (
            list(chat.send_message_stream(message)) if is_streamed else [chat.send_message(message)]
        )

    first_chunks = send_message("What is the weather?")
    # As in Google's examples, a result has no id.
    results = [
        types.Part.from_function_response(
            name=call.name, response={"output": f"Sunny in {call.args['city']}."}
        )
        for chunk in first_chunks
        for call in chunk.function_calls or ()
    ]
    return first_chunks, send_message(results)


def join_texts(chunks, is_thought=False):
    parts = [part for chunk in chunks for part in chunk.parts]
    return "".join(part.text or "" for part in parts if bool(part.thought) == is_thought)


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("api", ALL_APIS)
def test_sdk_runs_a_tool_loop(sdk, upstream, api, is_streamed):
    script = add_tool_loop_script(upstream, api)

    first, second = run_chat_loop(
        sdk, script, is_streamed, thinking_config={"include_thoughts": True}
    )

    assert join_texts(first, is_thought=True) == THINKING_TEXT
    assert [call.args["city"] for call in first[-1].function_calls] == list(CITIES)
    assert join_texts(second) == FINAL_TEXT
    assert [chunks[-1].candidates[0].finish_reason for chunks in (first, second)] == ["STOP"] * 2
    assert_tool_loop_requests(script)


@pytest.mark.parametrize("api", ALL_APIS)
def test_truncated_stream_is_an_error(sdk, upstream, api):
    chunks = []
    stream = sdk.models.generate_content_stream(
        model=add_truncated_script(upstream, api).model, contents="Hi"
    )

    with pytest.raises(errors.ServerError, match="closed the connection"):
        chunks.extend(stream)

    assert join_texts(chunks) == TRUNCATED_TEXT


@pytest.mark.parametrize("is_streamed", [True, False])
def test_search_turn_has_grounding_and_is_replayed_without_its_thought_parts(
    sdk, upstream, is_streamed
):
    script = mixed_turns.add_anthropic_turn_script(upstream)

    first, _ = run_chat_loop(sdk, script, is_streamed, tools=[*TOOLS, {"google_search": {}}])

    grounding = first[-1].candidates[0].grounding_metadata
    [support], [chunk] = grounding.grounding_supports, grounding.grounding_chunks
    cited_bytes = join_texts(first).encode()[
        support.segment.start_index : support.segment.end_index
    ]
    assert cited_bytes.decode() == support.segment.text == mixed_turns.CITED_TEXT
    assert (chunk.web.uri, grounding.web_search_queries) == (mixed_turns.SOURCE_URL, ["Oslo"])
    assert join_texts(first, is_thought=True) == ""
    assert mixed_turns.get_replayed_blocks(script) == mixed_turns.ANTHROPIC_BLOCKS


@pytest.mark.parametrize("is_streamed", [True, False])
def test_code_and_files_are_parts_and_are_replayed(sdk, upstream, is_streamed):
    script = mixed_turns.add_gemini_turn_script(upstream)

    first, _ = run_chat_loop(sdk, script, is_streamed)

    code, result, image, *_ = [part for chunk in first for part in chunk.parts]
    assert (code.executable_code.code, result.code_execution_result.output) == ("plot()", "done")
    assert image.inline_data.data.startswith(b"\x89PNG")
    assert mixed_turns.get_replayed_blocks(script) == mixed_turns.GEMINI_PARTS


def test_each_fetched_url_has_metadata(server, upstream):
    urls = ["https://a.example", "https://b.example"]
    tool = {"id": "fetch_1", "toolType": "URL_CONTEXT"}
    parts = [{"toolCall": tool | {"args": {"urls": urls}}}, {"toolResponse": tool}, {"text": "Hi."}]
    script = upstream.add_script(encode_gemini_chunk(*parts, finish="STOP"), api=GEMINI)

    [candidate] = post_content(server, script.model).json()["candidates"]

    entries = candidate["urlContextMetadata"]["urlMetadata"]
    assert [entry["retrievedUrl"] for entry in entries] == urls


def test_history_from_gemini_itself_keeps_its_signatures(server, upstream):
    script = mixed_turns.add_gemini_turn_script(upstream)
    result = {"functionResponse": {"name": "weather", "response": {"output": "Sunny."}}}
    turns = [{"role": "model", "parts": mixed_turns.GEMINI_PARTS}, {"parts": [result]}]

    post_content(server, script.model)
    post_content(server, script.model, contents=CONTENTS + turns)

    assert mixed_turns.get_replayed_blocks(script) == mixed_turns.GEMINI_PARTS


@pytest.mark.parametrize(
    "method", ["generateContent", "streamGenerateContent", "streamGenerateContent?alt=sse"]
)
@pytest.mark.parametrize(
    "add_script", [mixed_turns.add_anthropic_turn_script, mixed_turns.add_gemini_turn_script]
)
def test_every_chunk_is_valid_for_the_sdk_types(server, upstream, add_script, method):
    response = post_content(server, add_script(upstream).model, method)

    is_sse = method.endswith("sse")
    chunks = parse_frame_payloads(response) if is_sse else response.json()
    chunks = [chunks] if method == "generateContent" else chunks
    assert response.headers["content-type"].startswith(
        "text/event" if is_sse else "application/json"
    )
    assert chunks[-1]["candidates"][0]["finishReason"] == "STOP"
    chunks[-1]["usageMetadata"].pop("cost", None)
    for chunk in chunks:
        types.GenerateContentResponse.model_validate_json(json.dumps(chunk), strict=True)


def test_pings_keep_both_stream_forms_valid(start_gateway, upstream):
    server = start_gateway("[timeouts]\nping = 0.05\n" + build_key_toml("app"))
    sdk = create_client(server)
    *frames, last_frame = build_frames(ANTHROPIC, TextSpec("Hi."))
    model = upstream.add_script(Reply(*frames[:3], 0.5, *frames[3:], last_frame)).model

    chunks = list(sdk.models.generate_content_stream(model=model, contents="Hi"))
    array = post_content(server, model, "streamGenerateContent")

    assert join_texts(chunks) == "Hi."
    assert "}\n" in array.text
    assert array.json()[-1]["candidates"][0]["finishReason"] == "STOP"


def test_usage_has_gemini_counts_and_the_cost(server, upstream):
    body = build_stream_body(ANTHROPIC, TextSpec("Hi."), counts=UsageSpec(input=100, output=99))

    usage = post_content(server, upstream.add_script(body).model).json()["usageMetadata"]

    assert usage == {
        "promptTokenCount": 100,
        "candidatesTokenCount": 99,
        "totalTokenCount": 199,
        "cost": 0.1,
    }


def test_snake_case_and_single_items_are_accepted(server, upstream):
    image = {"inline_data": {"mime_type": "image/png", "data": "iVBORw0KGgr7_-8="}}
    declaration = {"name": "f", "parameters_json_schema": {"properties": {"user_id": {}}}}

    body = send_to_chat_host(
        server,
        upstream,
        contents={"parts": image},
        system_instruction={"parts": {"text": "Be brief."}},
        tools={"function_declarations": declaration},
        tool_config={"function_calling_config": {"mode": "any", "allowed_function_names": ["f"]}},
        generation_config={"max_output_tokens": 7, "top_p": 0.5, "stop_sequences": "END"},
    )

    system, user = body["messages"]
    assert system["content"] == "Be brief."
    assert user["content"][0]["image_url"]["url"].endswith(mixed_turns.IMAGE_DATA)
    assert list(body["tools"][0]["function"]["parameters"]["properties"]) == ["user_id"]
    assert body["tool_choice"]["function"] == {"name": "f"}
    assert (body["max_tokens"], body["top_p"], body["stop"]) == (7, 0.5, ["END"])


def test_results_without_ids_are_paired_by_name_and_order(server, upstream):
    calls = [{"functionCall": {"name": name, "args": {"n": n}}} for n, name in enumerate("aba")]
    responses = [("b", {"output": "B"}), ("a", {"error": "A0"}), ("a", {"x": 1})]
    results = [{"functionResponse": {"name": name, "response": value}} for name, value in responses]
    turns = [{"role": "model", "parts": calls}, {"role": "user", "parts": results}]

    _, assistant, *tool_messages = send_to_chat_host(server, upstream, contents=CONTENTS + turns)[
        "messages"
    ]

    contents_by_id = {message["tool_call_id"]: message["content"] for message in tool_messages}
    contents = [contents_by_id[call["id"]] for call in assistant["tool_calls"]]
    assert contents[0].endswith("A0")
    assert contents[1:] == ["B", '{"x":1}']


@pytest.mark.parametrize("suffix", ["", "!", "W10=", "W1sic3cxLngiXV0=", "é"])
def test_forged_signature_is_ignored(server, upstream, suffix):
    turn = {
        "role": "model",
        "parts": [{"text": "Hi.", "thoughtSignature": PACKED_SIGNATURE_PREFIX + suffix}],
    }

    body = send_to_chat_host(server, upstream, contents=[*CONTENTS, turn, *CONTENTS])

    assert body["messages"][1] == {"role": "assistant", "content": "Hi."}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"contents": None}, "`contents`"),
        ({"contents": [{"parts": [5]}]}, "`contents[0].parts[0]`"),
        ({"contents": [{"parts": [{}]}]}, "In `contents[0]`"),
        ({"cached_content": "cachedContents/1"}, "`cachedContent`"),
        ({"generationConfig": {"candidateCount": 2}}, "`candidateCount`"),
        ({"generationConfig": {"thinkingConfig": {"thinkingLevel": "x"}}}, "`thinkingLevel`"),
        ({"generationConfig": {"responseModalities": ["AUDIO"]}}, "AUDIO"),
        ({"tools": [{"fileSearch": {}}]}, "fileSearch"),
        ({"tools": [{"googleSearch": 5}]}, "In `tools[0]`"),
        ({"toolConfig": {"functionCallingConfig": {"mode": "x"}}}, "mode"),
    ],
)
def test_invalid_request_names_its_cause(server, fields, expected):
    response = post_content(server, "demo/echo", **fields)

    error = response.json()["error"]
    assert (response.status_code, error["code"], error["status"]) == (400, 400, "INVALID_ARGUMENT")
    assert expected in error["message"]


def test_early_failure_has_a_status_and_a_retry_delay(server, upstream):
    model = upstream.add_script(build_error_reply(429, retry_after="7")).model

    response = post_content(server, model, "streamGenerateContent?alt=sse")

    error = response.json()["error"]
    assert (response.status_code, error["status"]) == (429, "RESOURCE_EXHAUSTED")
    assert error["details"][1]["retryDelay"] == "7.000s"


@pytest.mark.parametrize("version", ["v1", "v1beta"])
def test_sdk_lists_models_and_counts_tokens(server, version):
    sdk = create_client(server, api_version=version)

    assert "models/demo/echo" in [model.name for model in sdk.models.list()]
    assert "generateContent" in sdk.models.get(model="demo/echo").supported_actions
    assert sdk.models.count_tokens(model="demo/echo", contents="word " * 100).total_tokens > 100
    with pytest.raises(errors.ClientError, match="404 NOT_FOUND"):
        sdk.models.get(model="demo/missing")


def test_wrapped_count_includes_the_system_instruction(server):
    request = {"contents": CONTENTS, "systemInstruction": {"parts": [{"text": "word " * 100}]}}

    response = post_content(
        server, "demo/echo", "countTokens", contents=None, generateContentRequest=request
    )

    assert response.json()["totalTokens"] > 100


def test_key_in_the_query_is_accepted_only_here_and_never_logged(server):
    def post_with_key(path, key):
        return server.http.post(path, params={"key": key}, json={"contents": CONTENTS})

    accepted = post_with_key("/v1/models/demo/echo:generateContent", KEY)
    rejected = post_with_key("/v1/models/demo/echo:generateContent", f"{KEY}-wrong")
    unrouted = post_with_key("/v1beta/files", KEY)

    assert accepted.status_code == 200
    assert rejected.json()["error"]["status"] == "UNAUTHENTICATED"
    assert unrouted.json()["error"]["status"] == "NOT_FOUND"
    assert post_with_key("/v1/stream", KEY).status_code == 401
    wait_until(lambda: read_log_entries(server, request_id=accepted.headers["x-request-id"]))
    assert KEY not in server.output + rejected.text + unrouted.text


@pytest.mark.parametrize("version", ["v1", "v1beta"])
@pytest.mark.parametrize(
    ("query", "status"), [("", 401), ("token=x", 401), ("key=x", 401), (f"key={KEY}", 200)]
)
def test_model_list_needs_a_key(server, version, query, status):
    assert server.http.get(f"/{version}/models?{query}").status_code == status


def test_openapi_schema_becomes_json_schema():
    schema = {
        "type": "OBJECT",
        "property_ordering": ["type"],
        "properties": {
            "type": {"type": "STRING", "enum": ["A"], "nullable": True},
            "tag_list": {"type": "ARRAY", "min_items": "1", "items": {"ref": "#/defs/Tag"}},
        },
        "defs": {"Tag": {"type": "INTEGER", "nullable": True}},
    }

    assert convert_schema(schema) == {
        "type": "object",
        "properties": {
            "type": {"anyOf": [{"type": "string", "enum": ["A"]}, {"type": "null"}]},
            "tag_list": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/Tag"}},
        },
        "$defs": {"Tag": {"type": ["integer", "null"]}},
    }


@given(st.lists(st.text(min_size=1), min_size=1), st.randoms(use_true_random=False))
def test_each_segment_selects_its_text_in_the_joined_bytes(texts, random):
    citations = []
    for index in random.choices(range(len(texts)), k=4):
        start, end = sorted(random.sample(range(len(texts[index]) + 1), 2))
        citations.append(
            Citation(url="https://a.example", content_index=index, start=start, end=end)
        )
    message = AssistantMessage(
        content=[Text(text=text) for text in texts],
        citations=citations,
        provider="p",
        api="a",
        model="m",
        stop_reason="stop",
        usage=Usage(),
        timing=Timing(total_ms=0, attempts=1),
    )

    supports = build_source_metadata(message)["groundingMetadata"]["groundingSupports"]

    joined, segments = "".join(texts).encode(), [support["segment"] for support in supports]
    assert len(segments) == len(set(citations))
    for segment in segments:
        assert joined[segment["startIndex"] : segment["endIndex"]].decode() == segment["text"]
