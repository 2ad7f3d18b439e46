"""Searches, citations and files in each protocol's own form, and their replay."""

import pytest

from streamweir.api.compat.signature_envelope import (
    decode_signature_envelope,
    is_signature_envelope,
)
from tests.support.provider_tool_streams import build_anthropic_body, build_responses_body
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    build_frames,
    build_stream_body,
    encode_gemini_chunk,
)
from tests.support.sdk_clients import CLIENTS, USER_MESSAGE, collect_strings, parse_frame_payloads
from tests.support.search_streams import (
    ANTHROPIC_BLOCKS,
    CITED_TEXT,
    END,
    IMAGE_DATA,
    IMAGE_PART,
    IMAGE_STREAM,
    QUERY,
    SEARCH_ITEM,
    SEARCH_STREAMS,
    START,
    TEXT,
    TITLE,
    URL,
)

GEMINI_API = "google-generative-ai"
URL_CITATION = {"url": URL, "title": TITLE, "start_index": START, "end_index": END}
SEARCH_TOOL = {"type": "web_search_20250305", "name": "web_search"}
streamed_and_unstreamed = pytest.mark.parametrize("stream", [True, False])


def _get_blocks(result, block_type):
    (message,) = result.assistant_items
    return [block for block in message["content"] if block["type"] == block_type]


def _replay_result(client, result, script):
    client.send_request(script.model, [USER_MESSAGE, *result.assistant_items, USER_MESSAGE])
    return script.requests[-1].body


@streamed_and_unstreamed
@pytest.mark.parametrize("api", SEARCH_STREAMS)
def test_messages_client_reads_sources_and_citations(clients, upstream, api, stream):
    script = upstream.add_script(SEARCH_STREAMS[api], api=api)

    result = clients["messages"].send_request(script.model, stream=stream, tools=[SEARCH_TOOL])

    assert (result.text, result.finish_reason, result.calls) == (TEXT, "stop", [])
    (call,) = _get_blocks(result, "server_tool_use")
    (search,) = _get_blocks(result, "web_search_tool_result")
    assert call["input"] == {"query": "" if api == "openai-chat" else QUERY}
    assert search["tool_use_id"] == call["id"]
    assert [page["url"] for page in search["content"]] == [URL]
    (cited,) = [block for block in _get_blocks(result, "text") if block.get("citations")]
    assert CITED_TEXT in cited["text"]
    assert [(item["url"], item["title"]) for item in cited["citations"]] == [(URL, TITLE)]


@streamed_and_unstreamed
@pytest.mark.parametrize("api", SEARCH_STREAMS)
def test_responses_client_reads_one_annotated_message(clients, upstream, api, stream):
    script = upstream.add_script(SEARCH_STREAMS[api], api=api)

    items = clients["responses"].send_request(script.model, stream=stream).assistant_items

    ((part,),) = [item["content"] for item in items if item["type"] == "message"]
    assert part["text"] == TEXT
    assert part["annotations"] == [{"type": "url_citation", **URL_CITATION}]
    actions = [item["action"] for item in items if item["type"] == "web_search_call"]
    searches = [(action["query"], action["sources"]) for action in actions]
    assert searches == ([] if api == "openai-chat" else [(QUERY, [{"type": "url", "url": URL}])])


@streamed_and_unstreamed
@pytest.mark.parametrize("api", SEARCH_STREAMS)
def test_chat_client_reads_annotations(clients, upstream, api, stream):
    script = upstream.add_script(SEARCH_STREAMS[api], api=api)

    (message,) = clients["chat"].send_request(script.model, stream=stream).assistant_items

    assert message["content"] == TEXT
    assert message["annotations"] == [{"type": "url_citation", "url_citation": URL_CITATION}]


@streamed_and_unstreamed
def test_claude_receives_its_search_unchanged(client, upstream, stream):
    script = upstream.add_script(SEARCH_STREAMS["anthropic-messages"])

    body = _replay_result(client, client.send_request(script.model, stream=stream), script)

    assert body["messages"][1]["content"] == ANTHROPIC_BLOCKS


@streamed_and_unstreamed
def test_gpt_receives_its_search_unchanged(client, upstream, stream):
    script = upstream.add_script(SEARCH_STREAMS["openai-responses"], api="openai-responses")

    body = _replay_result(client, client.send_request(script.model, stream=stream), script)

    assert [item for item in body["input"] if "action" in item] == [SEARCH_ITEM]


@pytest.mark.parametrize("target_api", SEARCH_STREAMS)
@pytest.mark.parametrize("source_api", SEARCH_STREAMS)
def test_another_model_receives_only_the_text(client, upstream, source_api, target_api):
    source = upstream.add_script(SEARCH_STREAMS[source_api], api=source_api)
    target = upstream.add_script(build_stream_body(target_api, TextSpec("Ok.")), api=target_api)

    strings = collect_strings(_replay_result(client, client.send_request(source.model), target))

    assert not any(text.startswith("sw1.") or text in (QUERY, "cGFnZQ==") for text in strings)
    assert TEXT in strings


@streamed_and_unstreamed
def test_generated_image_is_delivered_and_replayed(client, gateway, upstream, stream):
    script = upstream.add_script(IMAGE_STREAM, api=GEMINI_API)
    result = client.send_request(script.model, stream=stream)
    if client.api == "anthropic-messages":
        response = gateway.http.post(
            client.path, json=client.build_body(script.model, stream=stream)
        )
        payload = parse_frame_payloads(response)[-2] if stream else response.json()
        result.assistant_items[0]["files"] = payload["files"]

    body = _replay_result(client, result, script)

    assert any(IMAGE_DATA in text for text in collect_strings(result.assistant_items))
    assert body["contents"][1]["parts"] == [{"text": "Here."}, IMAGE_PART]


def test_large_image_is_streamed_intact(client, gateway, upstream):
    data = "".join(f"{index:08d}" for index in range(300_000))
    part = {"inlineData": {"mimeType": "image/png", "data": data}}
    script = upstream.add_script(encode_gemini_chunk(part, finish="STOP"), api=GEMINI_API)

    response = gateway.http.post(client.path, json=client.build_body(script.model, stream=True))

    strings = collect_strings(parse_frame_payloads(response))
    assert data in {text.removeprefix("data:image/png;base64,") for text in strings}


def test_each_block_of_a_continued_response_has_its_own_target_as_origin(start_gateway, upstream):
    thinking = ThinkingSpec("Hm.", signature="Zmlyc3Q=")
    truncated_frames = build_frames("anthropic-messages", thinking, TextSpec("One ", "two "))[:-3]
    # A target that has failed cools down, so each client has its own.
    first_models = {name: upstream.add_script(b"".join(truncated_frames)).model for name in CLIENTS}
    second = upstream.add_script(
        encode_gemini_chunk({"text": "three."})
        + encode_gemini_chunk(
            {"functionCall": {"name": "weather", "args": {}}, "thoughtSignature": "c2Vjb25k"},
            finish="STOP",
        ),
        api=GEMINI_API,
    )
    aliases = "".join(
        f'[models.{name}]\nrecovery = "continue"\ntargets = ["{model}", "{second.model}"]\n'
        for name, model in first_models.items()
    )
    gateway = start_gateway(f"[retry]\nmax_attempts = 1\n{aliases}")

    for name, client in CLIENTS.items():
        result = client(gateway.url).send_request(name, tools=list(client.tools))

        tokens = filter(is_signature_envelope, collect_strings(result.assistant_items))
        envelopes = map(decode_signature_envelope, tokens)
        assert result.text == "One two three."
        assert {envelope.signature: envelope.origin.api for envelope in envelopes} == {
            "Zmlyc3Q=": "anthropic-messages",
            "c2Vjb25k": GEMINI_API,
        }


def test_container_is_reused_through_its_envelope_id(clients, upstream):
    container = {"id": "container_1", "expires_at": "2999-01-01T00:00:00Z"}
    script = upstream.add_script(build_anthropic_body(ANTHROPIC_BLOCKS, container=container))
    messages = clients["messages"].sdk.messages
    tools = [{"type": "code_execution_20260521", "name": "code_execution"}]
    fields = {"model": script.model, "max_tokens": 100, "tools": tools}
    first = messages.create(messages=[USER_MESSAGE], **fields)

    history = [USER_MESSAGE, first.to_param(), USER_MESSAGE]
    messages.create(messages=history, container=first.container.id, **fields)

    assert script.requests[-1].body["container"] == "container_1"


@streamed_and_unstreamed
def test_usage_has_the_cost_that_the_native_route_reports(client, gateway, upstream, stream):
    frames = build_stream_body("openai-chat", TextSpec("Hi."))
    script = upstream.add_script(
        frames.replace(b'"prompt_tokens"', b'"cost":0.25,"prompt_tokens"'), api="openai-chat"
    )
    options = {"include_usage": True} if client.api == "openai-chat" else None
    body = client.build_body(script.model, stream=stream, stream_options=options)

    response = gateway.http.post(client.path, json=body)

    payloads = parse_frame_payloads(response) if stream else [response.json()]
    usages = [payload.get("response", payload).get("usage") for payload in payloads]
    native_cost = gateway.fetch_events(script.model)[-1]["message"]["usage"]["cost"]
    assert list(filter(None, usages))[-1]["cost"] == native_cost == 0.25


@pytest.mark.parametrize(
    "fields",
    [{"id": 5}, {"id": [None]}, {"call_id": 5}, {"content": [{}]}, {"role": "x"}, {"summary": 1}],
)
def test_provider_item_with_a_malformed_field_can_be_sent_back(gateway, upstream, fields):
    body = build_responses_body([SEARCH_ITEM | fields])
    request = {"model": upstream.add_script(body, api="openai-responses").model}

    output = gateway.http.post("/v1/responses", json=request | {"input": "Hi."}).json()["output"]
    history = [USER_MESSAGE, *output, USER_MESSAGE]
    response = gateway.http.post("/v1/responses", json=request | {"input": history})

    assert "web_search_call" in [item["type"] for item in output]
    assert response.status_code == 200, response.text


@pytest.mark.parametrize("stream", [True, False])
def test_provider_item_without_an_id_gets_one(gateway, upstream, stream):
    item = {name: value for name, value in SEARCH_ITEM.items() if name != "id"}
    script = upstream.add_script(build_responses_body([item]), api="openai-responses")

    request = {"model": script.model, "input": "Hi.", "stream": stream}
    response = gateway.http.post("/v1/responses", json=request)

    body = parse_frame_payloads(response)[-1]["response"] if stream else response.json()
    assert body["status"] == "completed"
    assert [entry["type"] for entry in body["output"] if entry["id"]][-1] == "web_search_call"


@pytest.mark.parametrize("fields", [{"data": {}}, {"status": 1}, {"source": []}])
def test_provider_block_with_a_malformed_field_can_be_sent_back(gateway, upstream, fields):
    call, *other_blocks = ANTHROPIC_BLOCKS
    script = upstream.add_script(build_anthropic_body([call | fields, *other_blocks]))
    request = {"model": script.model, "max_tokens": 100}

    first = gateway.http.post("/v1/messages", json=request | {"messages": [USER_MESSAGE]}).json()
    history = [USER_MESSAGE, {"role": "assistant", "content": first["content"]}, USER_MESSAGE]
    response = gateway.http.post("/v1/messages", json=request | {"messages": history})

    assert "server_tool_use" in [block["type"] for block in first["content"]]
    assert response.status_code == 200, response.text
