"""A request that matches no route gets the client's error format and the nearest route."""

import pytest

ANTHROPIC_HEADERS = {"anthropic-version": "2023-06-01"}


def _detect_format(body):
    if body.get("type") == "error":
        return "anthropic"
    if "status" in body["error"]:
        return "gemini"
    return "openai" if "param" in body["error"] else "native"


@pytest.mark.parametrize(
    ("route", "headers", "expected_format", "expected_route"),
    [
        ("POST /v1/chat/completion", {}, "openai", "POST /v1/chat/completions"),
        ("POST /chat/completions", {}, "openai", "POST /v1/chat/completions"),
        ("POST /v1/completions", {}, "openai", "POST /v1/chat/completions"),
        ("POST /v1/images/generations", {}, "openai", "POST /v1/chat/completions"),
        ("POST /v1/embedding", {"user-agent": "OpenAI/Python"}, "openai", "POST /v1/embeddings"),
        ("GET /v1/responses/resp_0123456789abcdef", {}, "openai", "POST /v1/responses"),
        ("POST /v1/v1/messages", {}, "anthropic", "POST /v1/messages"),
        ("POST /v1/messages/", {}, "anthropic", "POST /v1/messages"),
        ("POST /v1/messages/count", {}, "anthropic", "POST /v1/messages/count_tokens"),
        ("POST /v1/files", ANTHROPIC_HEADERS, "anthropic", "POST /v1/messages"),
        (
            "POST /v1beta/models/demo/echo:generateText",
            {},
            "gemini",
            "POST /v1beta/models/{model}:generateContent",
        ),
        ("POST /v1/models/a/b:generate", {}, "gemini", "POST /v1/models/{model}:generateContent"),
        ("POST /v1beta/models/m:batchEmbedContents", {}, "gemini", "POST /v1/embeddings"),
        ("POST /v1/ui/chats", {}, "native", "POST /v1/ui/chat"),
        ("POST /api/chat", {}, "native", "POST /v1/ui/chat"),
        ("DELETE /v1/ui/chat/abc/streams", {}, "native", "DELETE /v1/ui/chat/{chatId}/stream"),
        ("POST /v1/sessions/Xq3kT9aB1c/promt", {}, "native", "POST /v1/sessions/{id}/prompt"),
        ("POST /stream", {}, "native", "POST /v1/stream"),
        ("GET /zzz", {}, "native", "POST /v1/stream"),
    ],
)
def test_a_404_names_the_nearest_route(gateway, route, headers, expected_format, expected_route):
    response = gateway.http.request(*route.split(), headers=headers)

    body = response.json()
    assert (response.status_code, _detect_format(body)) == (404, expected_format)
    assert body["error"]["message"].endswith(f"The nearest is {expected_route}.")


@pytest.mark.parametrize(
    ("route", "expected_format", "expected_methods"),
    [
        ("GET /v1/messages", "anthropic", "POST"),
        ("GET /v1/chat/completions", "openai", "POST"),
        ("GET /v1beta/models/demo/echo:generateContent", "gemini", "POST"),
        ("GET /v1/models/demo/echo:countTokens", "gemini", "POST"),
        ("PUT /v1/stream", "native", "GET, POST"),
        ("POST /v1/ui/chat/abc/stream", "native", "DELETE, GET"),
    ],
)
def test_a_405_names_every_allowed_method(gateway, route, expected_format, expected_methods):
    response = gateway.http.request(*route.split())

    body = response.json()
    assert (response.status_code, _detect_format(body)) == (405, expected_format)
    assert response.headers["allow"] == expected_methods
    assert all(f"{name} /v1" in body["error"]["message"] for name in expected_methods.split(", "))
