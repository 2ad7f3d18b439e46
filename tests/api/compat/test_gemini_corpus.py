"""Every provider stream through the Gemini route, compared with the native route."""

import json

import pytest
from google.genai import types

from tests.support.provider_streams import STREAMS, build_reply
from tests.support.sdk_clients import collect_strings, parse_frame_payloads

PROMPT = {"role": "user", "parts": [{"text": "Hello."}]}


@pytest.fixture(scope="module")
def server(all_apis_gateway):
    return all_apis_gateway


def fetch_chunks(server, model, contents):
    path = f"/v1/models/{model}:streamGenerateContent?alt=sse"
    response = server.http.post(path, json={"contents": contents})
    return parse_frame_payloads(response) if response.status_code == 200 else [response.json()]


@pytest.mark.parametrize("name", STREAMS)
def test_chunks_are_valid_and_replay_what_the_native_message_does(server, upstream, name):
    script = upstream.add_script(build_reply(STREAMS[name]), api=STREAMS[name].parent.name)
    terminal = server.fetch_events(script.model)[-1]
    message = terminal["message"]

    chunks = fetch_chunks(server, script.model, [PROMPT])

    if terminal["type"] == "error":
        assert "error" in chunks[-1] or terminal["error"]["code"] == "content_filter"
        return
    chunks[-1].pop("warnings", None)
    chunks[-1]["usageMetadata"].pop("cost", None)
    for chunk in chunks:
        types.GenerateContentResponse.model_validate_json(json.dumps(chunk), strict=True)
    contents = [chunk["candidates"][0]["content"] for chunk in chunks]
    text = "".join(part.get("text", "") for content in contents for part in content["parts"])
    assert text == "".join(block.get("text", "") for block in message["content"])
    if not message["usage"].get("estimated"):
        assert chunks[-1]["usageMetadata"]["totalTokenCount"] == message["usage"]["totalTokens"]

    request_count, prompt = len(script.requests), {"role": "user", "content": "Hello."}
    fetch_chunks(server, script.model, [PROMPT, *contents, PROMPT])
    replayed_strings = collect_strings(script.requests[request_count].body)
    request_count = len(script.requests)
    server.fetch_events(script.model, messages=[prompt, message, prompt])
    signatures = "".join(block.get("signature", "") for block in message["content"])
    native_strings = collect_strings(script.requests[request_count].body)
    assert {
        text for text in native_strings if len(text) > 20 and text in signatures
    } <= replayed_strings
