"""A Files API URL reads the operator's account, so it needs `allow_provider_state` on any route."""

import pytest

from tests.support.key_helpers import build_auth_headers, build_key_toml
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.ui_chat import build_chat_body, build_ui_message
from tests.support.upstream import ALL_APIS, APIS, build_error_reply

GOOGLE_APIS = ("google-generative-ai", "google-interactions")
FILE_URL = "https://generativelanguage.googleapis.com/v1beta/files/abc"


@pytest.fixture(scope="module")
def server(start_module_gateway, upstream):
    keys = build_key_toml("owner", allow_provider_state=True) + build_key_toml("app")
    return start_module_gateway(upstream.build_providers_toml(set(ALL_APIS) - set(APIS)) + keys)


def add_text_script(upstream, api):
    return upstream.add_script(build_stream_body(api, TextSpec("Hi.")), api=api)


def build_messages(url, role="user"):
    image = {"type": "image", "mimeType": "image/png", "url": url}
    prompt = {"role": "user", "content": "Describe it."}
    if role == "user":
        return [{"role": "user", "content": [image]}]
    if role == "assistant":
        return [prompt, {"role": "assistant", "content": [image | {"type": "file"}]}, prompt]
    call = {"type": "toolCall", "id": "c", "name": "read", "arguments": {}}
    result = {"role": "toolResult", "toolCallId": "c", "content": [image]}
    return [prompt, {"role": "assistant", "content": [call]}, result]


def build_route_request(route, model):
    if route in ("user", "assistant", "toolResult"):
        return "/v1/stream", {"model": model, "messages": build_messages(FILE_URL, route)}
    if route == "chat":
        content = [{"type": "image_url", "image_url": {"url": FILE_URL}}]
        messages = [{"role": "user", "content": content}]
        return "/v1/chat/completions", {"model": model, "messages": messages}
    if route == "useChat":
        part = {"type": "file", "mediaType": "image/png", "url": FILE_URL}
        return "/v1/ui/chat", build_chat_body(model, build_ui_message("user", part))
    part = {"fileData": {"mimeType": "image/png", "fileUri": FILE_URL}}
    return f"/v1beta/models/{model}:generateContent", {"contents": [{"parts": [part]}]}


@pytest.mark.parametrize("api", GOOGLE_APIS)
@pytest.mark.parametrize("route", ["user", "assistant", "toolResult", "chat", "useChat", "gemini"])
def test_a_files_api_url_needs_the_grant(server, upstream, api, route):
    script = add_text_script(upstream, api)
    path, body = build_route_request(route, script.model)

    refusal = server.http.post(path, json=body, headers=build_auth_headers("app"))
    assert (refusal.status_code, script.requests) == (403, [])
    assert "allow_provider_state" in refusal.text

    assert server.http.post(path, json=body, headers=build_auth_headers("owner")).is_success
    assert FILE_URL.encode() in script.requests[0].raw_body


@pytest.mark.parametrize(
    ("url", "expected_status"),
    [
        ("HTTPS://user@GenerativeLanguage.googleapis.com.:443/v1beta/files/abc", 403),
        ("https://generativelanguage%2Egoogleapis.com/v1beta/files/abc", 403),
        ("gs://bucket/object", 400),
        ("files/abc", 400),
        ("https://storage.googleapis.com/public-bucket/image.png", 200),
        ("https://example.com/generativelanguage.png", 200),
    ],
)
def test_only_public_urls_are_sent_without_the_grant(server, upstream, url, expected_status):
    script = add_text_script(upstream, GOOGLE_APIS[0])

    response = server.post(
        script.model, headers=build_auth_headers("app"), messages=build_messages(url)
    )

    assert (response.status_code, len(script.requests)) == (expected_status, expected_status == 200)


def test_converse_refuses_an_s3_location(server, upstream):
    script = add_text_script(upstream, "bedrock-converse")

    response = server.post(
        script.model, headers=build_auth_headers("app"), messages=build_messages("s3://bucket/a")
    )

    assert (response.status_code, script.requests) == (400, [])


def test_a_fallback_that_would_read_the_file_is_skipped(server, upstream):
    failing_script = upstream.add_script(build_error_reply(404))
    google_script = add_text_script(upstream, GOOGLE_APIS[0])
    last_script = add_text_script(upstream, "openai-chat")

    *_, terminal = server.fetch_events(
        failing_script.model,
        headers=build_auth_headers("app"),
        messages=build_messages(FILE_URL),
        fallbacks=[google_script.model, last_script.model],
    )

    assert (terminal["type"], google_script.requests) == ("done", [])
    assert any("allow_provider_state" in warning for warning in terminal["message"]["warnings"])
