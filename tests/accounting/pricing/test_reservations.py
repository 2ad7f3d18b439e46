"""A reservation bounds one attempt's cost, and leaves room for ordinary concurrent requests."""

from contextlib import ExitStack

import pytest

from tests.support.key_helpers import HANGING_REPLY, build_auth_headers
from tests.support.pricing_builders import (
    build_document,
    build_messages,
    build_pdf,
    build_responses_stream,
    build_text_content,
)
from tests.support.response_builders import encode_chat_chunk, encode_named_frame
from tests.support.upstream import HANG, Reply

# $3 and $15 per million tokens.
SONNET = "anthropic/claude-sonnet-4-6"
LONG_TEXT = "word " * 20_000
MARKED_TEXT = {
    "type": "text",
    "text": LONG_TEXT,
    "cache_control": {"type": "ephemeral", "ttl": "1h"},
}


@pytest.fixture
def count_admitted(priced_gateway, upstream, budget_key):
    """Opens ten streams on a $20 budget, and returns how many were admitted."""

    def count_admitted_requests(model, fields, path="/v1/stream", reply=HANGING_REPLY):
        upstream.add_script(reply, name=model.partition("/")[2])
        options = {"json": {"model": model, **fields}, "headers": build_auth_headers(budget_key)}
        with ExitStack() as stack:
            streams = (priced_gateway.http.stream("POST", path, **options) for _ in range(10))
            statuses = [stack.enter_context(stream).status_code for stream in streams]
        assert set(statuses) <= {200, 429}
        return statuses.count(200)

    return count_admitted_requests


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/stream", {"prompt": LONG_TEXT, "maxTokens": 32_000}),
        (
            "/v1/messages",
            {
                "messages": [{"role": "user", "content": [MARKED_TEXT]}],
                "max_tokens": 32_000,
                "stream": True,
            },
        ),
        ("/v1/stream", {"messages": build_messages(build_document(build_pdf(1)))}),
        ("/v1/stream", {"messages": build_messages(build_document(b"%PDF-1.4 %%EOF"))}),
    ],
    ids=["100 KB", "cache markers", "one page", "tiny malformed PDF"],
)
def test_ten_ordinary_requests_are_all_admitted(count_admitted, path, fields):
    assert count_admitted(SONNET, fields, path) == 10


@pytest.mark.parametrize(
    "document",
    [
        build_document(build_pdf(300)),
        build_document(build_pdf(10, build_text_content(1000))),
        {"type": "document", "mimeType": "application/pdf", "url": "https://a.test/a.pdf"},
    ],
    ids=["many pages", "dense pages", "url"],
)
def test_a_large_document_reserves_the_context_window(count_admitted, document):
    # A million tokens of cache writes are $3.75.
    assert count_admitted(SONNET, {"messages": build_messages(document), "maxTokens": 100}) == 6


@pytest.mark.parametrize(("tier", "expected"), [("default", 10), ("flex", 10), ("priority", 8)])
def test_a_requested_tier_is_reserved_at_its_price(count_admitted, tier, expected):
    # 128,000 output tokens are $1.28, or $2.56 at priority.
    fields = {"prompt": "Hi", "providerOptions": {"openai": {"service_tier": tier}}}
    reply = Reply(encode_named_frame("response.output_text.delta", delta="Hi"), HANG)

    assert count_admitted("openai/gpt-5", fields, reply=reply) == expected


def test_an_accounts_default_tier_is_reserved_once_it_is_known(count_admitted, fetch_usage):
    usage = {"input_tokens": 1, "output_tokens": 1}
    fetch_usage("openai/gpt-5", build_responses_stream(usage, service_tier="priority"))
    reply = Reply(encode_named_frame("response.output_text.delta", delta="Hi"), HANG)

    assert count_admitted("openai/gpt-5", {"prompt": "Hi"}, reply=reply) == 8


def test_a_router_reserves_at_the_ceiling_price(count_admitted):
    # 32,000 output tokens are $5.76.
    fields, reply = (
        {"prompt": "Hi", "maxTokens": 32_000},
        Reply(encode_chat_chunk({"content": "Hi"}), HANG),
    )

    assert count_admitted("openrouter/openrouter/auto", fields, reply=reply) == 4
