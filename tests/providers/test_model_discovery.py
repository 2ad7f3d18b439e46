"""Paging and filtering of the providers' model lists, and Gemini's API versions."""

import asyncio
from urllib.parse import parse_qs, urlsplit

import pytest

from streamweir.common.errors import GatewayError
from streamweir.providers.model_discovery import fetch_model_ids
from streamweir.providers.models.hosts import Host
from streamweir.providers.provider import Provider
from streamweir.providers.transport.router import create_transport
from tests.providers.test_urls_and_credentials import capture_upstream_request
from tests.support.upstream import APIS, build_error_reply

ANTHROPIC, RESPONSES, CHAT, GEMINI = APIS


def list_models(upstream, *replies, api=CHAT, path="/models"):
    """Returns the listed ids, and the query of each request."""
    prefix = f"/listing-{len(upstream.scripts)}"
    script = upstream.add_script(*replies, name=prefix + path)

    async def fetch_models():
        transport = create_transport(5)
        try:
            return await fetch_model_ids(
                transport, Provider("p", api, upstream.url + prefix, Host(api))
            )
        finally:
            await transport.close()

    models = asyncio.run(fetch_models())
    return models, [parse_qs(urlsplit(request.path).query) for request in script.requests]


def make_page(*ids, **fields):
    return build_error_reply(200, {"data": [{"id": model_id} for model_id in ids], **fields})


@pytest.mark.parametrize(
    ("api", "path", "first_page", "expected_query"),
    [
        (
            ANTHROPIC,
            "/v1/models",
            make_page("a", has_more=True, last_id="a"),
            {"limit": ["1000"], "after_id": ["a"]},
        ),
        (CHAT, "/models", make_page("a", has_more=True), {"after": ["a"]}),
        *(
            (
                GEMINI,
                path,
                build_error_reply(200, {"models": [{"name": "models/a"}], "nextPageToken": "x+&="}),
                {"pageSize": ["1000"], "pageToken": ["x+&="]},
            )
            for path in ("/v1beta/models", "/v1/models")
        ),
    ],
)
def test_the_next_page_is_requested(upstream, api, path, first_page, expected_query):
    models, queries = list_models(
        upstream, first_page, make_page("b", last_id="b"), api=api, path=path
    )

    assert models == ["a", "b"]
    assert queries[1:] == [expected_query]


def test_paging_stops_at_a_repeated_cursor(upstream):
    assert list_models(upstream, make_page("a", has_more=True)) == (["a"], [{}, {"after": ["a"]}])


def test_paging_stops_at_the_page_limit(upstream):
    pages = [make_page(f"m{index}", has_more=True) for index in range(150)]

    assert len(list_models(upstream, *pages)[1]) == 100


@pytest.mark.parametrize(
    "reply", [build_error_reply(500), build_error_reply(200, {"error": "down"})]
)
def test_a_failed_page_fails_the_list(upstream, reply):
    with pytest.raises(GatewayError):
        list_models(upstream, make_page("a", has_more=True), reply)


def test_only_available_chat_models_are_listed(upstream):
    chat_ids = [
        "gpt-6-sol",
        "llama-4-instruct",
        "ft:gpt-4o:acme:image-embedder:1",
        "olive-7b",
        "qwen3:8b",
    ]
    other_ids = ["davinci-002", "babbage-002", "ft:davinci-002:acme::1", "gpt-3.5-turbo-instruct"]
    other_ids += [
        "lyria-4",
        "veo-3.1",
        "imagen-4.0",
        "gpt-image-2",
        "gpt-audio",
        "grok-imagine-video",
    ]
    entries = [
        *({"id": model_id} for model_id in chat_ids + other_ids),
        {"id": "a", "lifecycle": "retired"},
        {"id": "b", "shutdown_date": "2020-01-01"},
        {"id": "c", "capabilities": {"completion_chat": False}},
        {"id": "d", "architecture": {"output_modalities": ["image"]}},
        {"id": "deprecated", "lifecycle": "deprecated", "shutdown_date": "2999-01-01"},
    ]

    assert list_models(upstream, build_error_reply(200, {"data": entries}))[0] == [
        *chat_ids,
        "deprecated",
    ]


@pytest.mark.parametrize(
    ("model", "version"),
    [
        ("gemini-3.1-pro-preview", "v1beta"),
        ("gemini-2.5-flash-preview-09-2025", "v1beta"),
        ("gemini-exp-1206", "v1beta"),
        ("gemini-flash-latest", "v1beta"),
        ("gemma-4-31b-it", "v1beta"),
        ("gemini-3.8-flash", "v1"),
    ],
)
def test_a_gemini_model_uses_the_api_version_that_serves_it(gateway, upstream, model, version):
    request = capture_upstream_request(gateway, upstream, f"{GEMINI}/{model}", GEMINI, model)

    assert request.path.startswith(f"/{version}/models/{model}:")
