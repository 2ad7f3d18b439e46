"""An attempt that ends before its usage is charged about what the provider bills."""

import base64
import random

import pytest

from tests.support.key_helpers import build_auth_headers, fetch_usage_report
from tests.support.pricing_builders import (
    build_document,
    build_messages,
    build_pdf,
    build_text_content,
)
from tests.support.response_builders import encode_chat_chunk, encode_gemini_chunk
from tests.support.upstream import DROP, HANG, Reply, wait_until

FIRST_CHUNK = encode_chat_chunk({"content": "Hi"})
PAGE_TOKENS = 2300
MODEL = "openrouter/anthropic/claude-sonnet-4.6"


@pytest.fixture
def estimate_input(fetch_usage):
    def fetch_estimate(messages, model=MODEL, first_chunk=FIRST_CHUNK):
        reply = Reply(first_chunk, DROP)
        usage = fetch_usage(model, reply, terminal_type="error", messages=messages)
        assert usage["estimated"]
        return usage["input"]

    return fetch_estimate


@pytest.mark.parametrize("route", ["stream", "chat/completions", "responses", "messages"])
def test_a_disconnected_client_is_charged_for_each_page(
    priced_gateway, upstream, budget_key, route
):
    upstream.add_script(Reply(FIRST_CHUNK, HANG), name=MODEL.partition("/")[2])
    document = build_document(build_pdf(80, padding=random.Random(route).randbytes(2_000_000)))
    file = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{document['data']}"}
    source = {"type": "base64", "media_type": "application/pdf", "data": document["data"]}
    block = {
        "stream": document,
        "chat/completions": {"type": "file", "file": file},
        "responses": {"type": "input_file", **file},
        "messages": {"type": "document", "source": source},
    }[route]
    body = {
        "model": MODEL,
        "input" if route == "responses" else "messages": [{"role": "user", "content": [block]}],
        **({} if route == "stream" else {"stream": True}),
        **({"max_tokens": 100} if route == "messages" else {}),
    }

    http, headers = priced_gateway.http, build_auth_headers(budget_key)
    with http.stream("POST", f"/v1/{route}", json=body, headers=headers) as response:
        assert any('"Hi"' in line for line in response.iter_lines())

    cost = wait_until(lambda: fetch_usage_report(priced_gateway, budget_key)["total"].get("cost"))
    assert cost == pytest.approx(80 * PAGE_TOKENS * 3 / 1e6, rel=0.01)


def test_a_pdf_counts_in_any_encoding_and_in_a_tool_result(estimate_input):
    pdf = build_pdf(10)
    call = {"type": "toolCall", "id": "call_1", "name": "read", "arguments": {}}
    wrapped = {**build_document(pdf), "data": base64.encodebytes(pdf).decode()}
    data_url = f"data:application/pdf;base64,{base64.urlsafe_b64encode(pdf).decode().rstrip('=')}"
    by_data_url = {"type": "document", "mimeType": "application/pdf", "url": data_url}
    messages = [
        *build_messages(wrapped, by_data_url, build_document(pdf, "image/png")),
        {"role": "assistant", "content": [call]},
        {"role": "toolResult", "toolCallId": "call_1", "content": [build_document(pdf)]},
    ]

    assert estimate_input(messages) == pytest.approx(40 * PAGE_TOKENS, abs=50)


def test_understated_page_count_is_corrected(estimate_input):
    document = build_document(build_pdf(50).replace(b"/Count 50", b"/Count  1"))

    assert estimate_input(build_messages(document)) == pytest.approx(50 * PAGE_TOKENS, abs=20)


def test_a_dense_page_counts_by_its_text(estimate_input):
    document = build_document(build_pdf(1, build_text_content(1000)))

    assert estimate_input(build_messages(document)) == pytest.approx(26_500, rel=0.05)


def test_a_gemini_page_has_its_own_token_count(estimate_input):
    messages, chunk = (
        build_messages(build_document(build_pdf(10))),
        encode_gemini_chunk({"text": "Hi"}),
    )

    assert estimate_input(messages, "gemini/gemini-3.8-flash", chunk) == pytest.approx(5600, abs=20)


@pytest.mark.parametrize(
    ("document", "expected_pages"),
    [
        ({"type": "document", "mimeType": "application/pdf", "url": "https://a.test/a.pdf"}, 100),
        (build_document(b"%PDF-1.7\n" + bytes(200_000)), 49),
        (build_document(build_pdf(7).replace(b"/Root", b"/Encrypt<</Filter/X>>/Root")), 1),
    ],
    ids=["url", "malformed", "encrypted"],
)
def test_an_uncountable_document_has_a_default_size(estimate_input, document, expected_pages):
    tokens = estimate_input(build_messages(document))

    assert tokens == pytest.approx(expected_pages * PAGE_TOKENS, abs=20)


def test_a_pdf_that_exceeds_the_parsers_limits_is_still_served_and_charged(estimate_input):
    document = build_document(build_pdf(1, b"BT /F1 1 Tf (a) Tj ET\n" * 4_000_000))

    assert estimate_input(build_messages(document)) >= 100 * PAGE_TOKENS


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (build_document(b"word " * 40_000, "text/plain"), 50_000),
        ({"type": "text", "text": "語" * 10_000}, 10_000),
        ({"type": "text", "text": "12,7," * 10_000}, 25_000),
    ],
    ids=["text document", "CJK", "numbers"],
)
def test_text_counts_by_its_size_and_density(estimate_input, block, expected):
    assert estimate_input(build_messages(block)) == pytest.approx(expected, abs=20)


def test_replayed_encrypted_reasoning_counts(estimate_input):
    thinking = {"type": "thinking", "thinking": "", "signature": "A" * 80_000}
    turn = {"role": "assistant", "content": [thinking, {"type": "text", "text": "Done."}]}

    tokens = estimate_input([*build_messages(), turn, *build_messages()])

    assert tokens == pytest.approx(10_000, abs=30)
