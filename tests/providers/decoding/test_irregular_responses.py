"""Irregular responses through real sockets, with retries enabled."""

import json

import pytest

from tests.providers.decoding.test_json_bodies import build_body
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import encode_chat_chunk, encode_frame
from tests.support.upstream import APIS, Reply, build_error_reply

CHAT = "openai-chat"
OUTPUT_LIMIT_ERROR = {
    "error": {
        "message": "Could not finish the message because max_tokens or model output limit was "
        "reached. Please try again with higher max_tokens.",
        "type": "invalid_request_error",
    }
}


@pytest.fixture(scope="module")
def server(start_module_gateway, upstream):
    providers = (
        f'[providers.bare-{api}]\napi = "{api}"\nbase_url = "{upstream.url}"\n' for api in APIS
    )
    return start_module_gateway("".join(providers))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
def test_large_json_body_is_streamed_with_one_request(server, upstream, api, content_type):
    text = "word " * 600_000
    body = json.dumps(build_body(api, text), indent=2).encode()
    script = upstream.add_script(Reply(body, headers={"content-type": content_type}), api=api)

    message = assert_event_grammar(server.fetch_events(script.model))["message"]

    assert (message["stopReason"], len(script.requests)) == ("toolUse", 1)
    assert get_message_text(message) == text
    assert (message["usage"]["input"], message["usage"]["output"]) == (12, 34)


@pytest.mark.parametrize(
    "reply",
    [
        build_error_reply(400, OUTPUT_LIMIT_ERROR),
        encode_frame(OUTPUT_LIMIT_ERROR),
        encode_chat_chunk({"content": "a"}) + encode_frame(OUTPUT_LIMIT_ERROR),
    ],
    ids=["status 400", "first event", "after text"],
)
def test_output_limit_error_ends_as_length_and_is_billed(server, upstream, reply):
    script = upstream.add_script(reply, api=CHAT)

    terminal = assert_event_grammar(server.fetch_events(script.model, maxTokens=500))

    usage = terminal["message"]["usage"]
    assert (terminal["reason"], len(script.requests)) == ("length", 1)
    assert (usage["output"], usage["estimated"]) == (500, True)
    assert usage["input"] > 0


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (build_error_reply(404, {"detail": "Not Found"}), True),
        (build_error_reply(404, b""), True),
        (
            build_error_reply(404, {"error": {"message": "Invalid URL (POST /chat/completions)"}}),
            True,
        ),
        (build_error_reply(405, b"<html><title>405 Not Allowed</title></html>"), True),
        (build_error_reply(200, b"<!doctype html><title>Chat</title>"), True),
        (build_error_reply(200, {"error": "Unexpected endpoint or method."}), True),
        (build_error_reply(404, {"error": {"message": "The model `x` does not exist."}}), False),
        (build_error_reply(404, {"error": {"message": "No.", "code": "model_not_found"}}), False),
        (build_error_reply(404, {"error": {"message": "'tiny-1' was not found."}}), False),
        (build_error_reply(401, b"<html>Sign in</html>"), False),
    ],
)
def test_missing_version_path_is_named_as_the_cause(server, upstream, api, reply, expected):
    script = upstream.add_script(reply, api=api, name="tiny-1")

    def get_message(provider):
        return assert_event_grammar(server.fetch_events(f"{provider}/tiny-1"))["error"]["message"]

    assert ("/v1" in get_message(f"bare-{api}")) == expected
    assert len(script.requests) == 1
    assert "/v1" not in get_message(api)


@pytest.mark.parametrize("api", ["anthropic-messages", "google-generative-ai"])
def test_api_that_adds_its_own_version_path_gets_no_hint(server, api):
    error = assert_event_grammar(server.fetch_events(f"bare-{api}/unscripted"))["error"]

    assert (error["code"], error["message"]) == ("not_found", "failed with 404")
