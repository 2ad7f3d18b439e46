import time

import pytest
from redis import Redis as Client

from tests.support.key_helpers import (
    API,
    COMPLETE_BODY,
    HANGING_REPLY,
    PRICES_TOML,
    RESPONSE_COST,
    build_auth_headers,
    build_key_toml,
    fetch_usage_report,
    get_status_and_error_code,
    hold_stream_open,
    send_concurrent_requests,
)
from tests.support.pricing_builders import build_document, build_messages, build_pdf
from tests.support.response_builders import TextSpec, UsageSpec, build_frames, build_stream_body
from tests.support.server import parse_events
from tests.support.services import RedisServer
from tests.support.upstream import DROP, Reply, build_error_reply, wait_until

LIMITS = {
    "unlimited": {},
    "five-streams": {"concurrent_streams": 5},
    "one-stream": {"concurrent_streams": 1},
    "restricted": {"concurrent_streams": 1, "requests_per_minute": 3, "models": [f"{API}/*"]},
    "rate-limited": {"requests_per_minute": 7},
    "max-tokens": {"usd_per_day": 1},
    "no-max-tokens": {"usd_per_day": 1},
    "low-budget": {"usd_per_day": 0.25},
    "aborts": {"usd_per_day": 0.001},
    "retries": {"usd_per_day": 5},
    "retried": {"usd_per_day": 1},
    "spent-by-retries": {"usd_per_day": 0.1},
    "one-request": {"usd_per_day": 5, "requests_per_minute": 1, "concurrent_streams": 1},
    "schemas": {"usd_per_day": 1},
    "long": {"usd_per_day": 1},
    "documents": {"usd_per_day": 1},
    "zero-budget": {"usd_per_day": 0},
    "agent": {"usd_per_day": 0.05, "models": [f"{API}/*"]},
}
CONFIG = (
    "retry.base_delay = 0\n"
    + PRICES_TOML
    + '[prices."openai-responses/*"]\ninput = 0\noutput = 0\n'
)
CONFIG += "".join(build_key_toml(name, **limits) for name, limits in LIMITS.items())


@pytest.fixture(scope="module", params=["one-process", "replicas"])
def gateways(request, start_module_gateway):
    """The replicas have a database each, so that they share limits only through Valkey."""
    if request.param == "one-process":
        yield [start_module_gateway(CONFIG)]
        return
    redis = RedisServer()
    yield [start_module_gateway(CONFIG, STREAMWEIR_VALKEY_URL=redis.url) for _ in range(2)]
    redis.stop()


def post_with_key(gateway, model, key_name, **fields):
    return gateway.post(model, headers=build_auth_headers(key_name), **fields)


def fetch_total_cost(gateways, name):
    return sum(fetch_usage_report(gateway, name)["total"]["cost"] for gateway in gateways)


def test_concurrency_limit_admits_exactly_its_slots_and_releases_them(gateways, upstream):
    assert send_concurrent_requests(gateways, upstream, "five-streams") == {200: 5, 429: 195}
    assert send_concurrent_requests(gateways, upstream, "five-streams", size=5) == {200: 5}


def test_rate_limit_admits_exactly_its_count_of_concurrent_requests(gateways, upstream):
    assert send_concurrent_requests(gateways, upstream, "rate-limited") == {200: 7, 429: 193}

    refused = post_with_key(gateways[-1], "demo/echo", "rate-limited")
    assert get_status_and_error_code(refused) == (429, "rate_limit")
    assert 1 < int(refused.headers["retry-after"]) <= 60


@pytest.mark.parametrize(
    ("name", "fields"), [("max-tokens", {"maxTokens": 99}), ("no-max-tokens", {})]
)
def test_concurrent_requests_exceed_a_budget_by_at_most_one_response(
    gateways, upstream, name, fields
):
    admitted = send_concurrent_requests(gateways, upstream, name, **fields)[200]
    # Budget that was only reserved can still be spent afterwards.
    model = upstream.add_script(COMPLETE_BODY).model
    statuses = [
        post_with_key(gateways[index % 2 - 1], model, name).status_code for index in range(12)
    ]

    assert admitted == (10 if fields else 1)
    assert statuses[-1] == 429
    assert 1 <= round(fetch_total_cost(gateways, name), 9) <= 1 + RESPONSE_COST


def test_a_small_budget_serves_without_max_tokens_and_then_says_when_it_renews(gateways, upstream):
    script = upstream.add_script(COMPLETE_BODY)

    responses = [
        post_with_key(gateways[index % 2 - 1], script.model, "low-budget") for index in range(4)
    ]

    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    error = responses[-1].json()["error"]
    assert (error["code"], error["retryable"]) == ("quota", False)
    assert error["retryAfterMs"] == pytest.approx(
        (86_400 - time.time() % 86_400) * 1000, abs=30_000
    )
    assert len(script.requests) == 3


def test_sequential_requests_never_hit_the_concurrency_limit(gateways):
    for index in range(20):
        assert post_with_key(gateways[index % 2 - 1], "demo/echo", "one-stream").status_code == 200


def test_failures_release_their_slot_and_rejections_do_not_count_toward_the_rate(
    gateways, upstream
):
    first, last = gateways[0], gateways[-1]
    failing, hanging = (
        upstream.add_script(build_error_reply(400)),
        upstream.add_script(HANGING_REPLY),
    )

    assert post_with_key(first, "demo/echo", "restricted").status_code == 403
    assert post_with_key(first, failing.model, "restricted", prompt=3).status_code == 400
    assert (
        first.fetch_events(failing.model, build_auth_headers("restricted"))[-1]["type"] == "error"
    )
    with hold_stream_open(last, hanging.model, "restricted"):
        for _ in range(3):
            assert "concurrent_streams" in post_with_key(first, failing.model, "restricted").text
    assert hanging.requests[0].disconnect_event.wait(15)
    assert post_with_key(first, failing.model, "restricted").status_code == 200
    assert "requests_per_minute" in post_with_key(last, failing.model, "restricted").text


def test_an_abandoned_stream_is_charged_its_estimate(gateways, upstream):
    script = upstream.add_script(HANGING_REPLY)
    with hold_stream_open(gateways[0], script.model, "aborts"):
        pass
    assert script.requests[0].disconnect_event.wait(15)

    total = fetch_usage_report(gateways[0], "aborts")["total"]
    assert (total["requests"], total["estimatedRequests"], total["output"]) == (1, 1, 2)
    error = post_with_key(gateways[-1], script.model, "aborts").json()["error"]
    assert (error["code"], error["retryable"]) == ("quota", False)


def test_every_attempt_that_the_provider_may_bill_is_charged(gateways, upstream):
    script = upstream.add_script(
        build_error_reply(503), Reply(HANGING_REPLY.steps[0], DROP), COMPLETE_BODY
    )

    message = gateways[0].fetch_events(script.model, build_auth_headers("retries"))[-1]["message"]

    report = fetch_usage_report(gateways[0], "retries")
    assert (message["timing"]["attempts"], report["total"]["requests"]) == (3, 2)
    assert report["budget"]["spentToday"] == report["total"]["cost"] > message["usage"]["cost"]


def test_a_budget_holds_when_every_retry_is_billed_for_the_prompt(gateways, upstream):
    reply = (build_frames(API, counts=UsageSpec(input=10_000))[0], DROP)

    send_concurrent_requests(
        gateways, upstream, "retried", 20, reply, prompt="7" * 10_000, maxTokens=1
    )

    assert 3 * 0.101 <= round(fetch_total_cost(gateways, "retried"), 9) <= 1 + 0.101


def test_a_retry_is_not_made_once_earlier_attempts_have_spent_the_budget(gateways, upstream):
    script = upstream.add_script(Reply(build_frames(API, counts=UsageSpec(input=6400))[0], DROP))

    terminal = gateways[0].fetch_events(script.model, build_auth_headers("spent-by-retries"))[-1]

    assert len(script.requests) == terminal["message"]["timing"]["attempts"] == 2
    assert terminal["error"]["code"] == "upstream_disconnected"
    assert "usd_per_day" in terminal["message"]["warnings"][0]
    assert 0.1 < fetch_total_cost(gateways, "spent-by-retries") <= 0.1 + 0.065


def test_a_fallback_that_the_budget_cannot_pay_for_is_skipped(gateways, upstream):
    paid = upstream.add_script(COMPLETE_BODY)
    free = upstream.add_script(build_error_reply(503), api="openai-responses")

    events = gateways[0].fetch_events(
        free.model, build_auth_headers("zero-budget"), fallbacks=[paid.model, "demo/echo"]
    )

    assert events[-1]["message"]["provider"] == "demo"
    assert not paid.requests


def test_retries_count_against_neither_the_rate_nor_the_concurrency(gateways, upstream):
    script = upstream.add_script(
        Reply(HANGING_REPLY.steps[0], DROP), build_error_reply(503), COMPLETE_BODY
    )
    assert (
        gateways[0].fetch_events(script.model, build_auth_headers("one-request"))[-1]["type"]
        == "done"
    )


def test_the_model_list_and_the_limits_are_checked_before_translation(gateways):
    untranslatable = {"providerOptions": {"no-such-provider": {}}}

    statuses = [
        post_with_key(gateways[0], model, name, **untranslatable).status_code
        for model, name in (
            ("demo/echo", "unlimited"),
            ("demo/echo", "agent"),
            (f"{API}/a", "zero-budget"),
        )
    ]

    assert statuses == [400, 403, 429]


def test_a_budget_holds_when_the_prompt_is_mostly_an_output_schema(gateways, upstream):
    reply = (build_stream_body(API, TextSpec("{}"), counts=UsageSpec(input=20_000, output=1)),)
    schema = {"type": "object", "properties": {}, "description": "word " * 20_000}

    send_concurrent_requests(
        gateways, upstream, "schemas", 20, reply, outputSchema=schema, maxTokens=1
    )

    assert 0.2 < fetch_total_cost(gateways, "schemas") <= 1 + 0.201


def test_a_very_long_conversation_reserves_for_its_size(gateways, upstream):
    # 1,200 messages of 100 bytes are over a dollar at a token for each byte.
    messages = [{"role": role, "content": "word " * 20} for role in ("assistant", "user")] * 600
    statuses = send_concurrent_requests(
        gateways, upstream, "long", size=4, messages=messages, maxTokens=99
    )
    assert statuses == {200: 1, 429: 3}


def test_a_document_reserves_for_the_pages_that_it_may_hold(gateways, upstream):
    messages = build_messages(build_document(build_pdf(20)))
    statuses = send_concurrent_requests(
        gateways, upstream, "documents", size=4, messages=messages, maxTokens=99
    )
    assert statuses == {200: 1, 429: 3}


def test_a_budget_forbids_a_model_with_no_price_but_not_a_free_one(gateways, upstream):
    unpriced = upstream.add_script(b"", api="openai-chat")
    for fields in (
        {"model": unpriced.model},
        {"model": "demo/echo", "fallbacks": [unpriced.model]},
    ):
        response = gateways[0].post(headers=build_auth_headers("zero-budget"), **fields)
        assert get_status_and_error_code(response) == (403, "permission")
        assert "[prices]" in response.text
    assert get_status_and_error_code(post_with_key(gateways[0], f"{API}/any", "zero-budget")) == (
        429,
        "quota",
    )
    assert post_with_key(gateways[0], "demo/echo", "zero-budget").status_code == 200
    assert not unpriced.requests


def test_a_sessions_calls_count_against_the_keys_budget(gateways, upstream):
    http, script = gateways[0].http, upstream.add_script(COMPLETE_BODY)
    session = http.post(
        "/v1/sessions", json={"model": script.model}, headers=build_auth_headers("agent")
    ).json()
    path = f"/v1/sessions/{session['id']}/prompt"

    first, second = (
        http.post(path, json={"prompt": "Hi"}, headers=build_auth_headers("agent"))
        for _ in range(2)
    )

    assert parse_events(first.content)[-1]["status"] == "completed"
    assert "usd_per_day" in second.text
    assert len(script.requests) == 1


def test_a_killed_replicas_slot_is_released_but_a_live_ones_is_not(start_gateway, redis, upstream):
    config = CONFIG + build_key_toml("two-streams", concurrent_streams=2)
    killed, live_replica, third = (
        start_gateway(config, STREAMWEIR_VALKEY_URL=redis.url) for _ in "123"
    )
    model = upstream.add_script(HANGING_REPLY).model

    def fetch_status():
        time.sleep(0.2)
        return post_with_key(third, "demo/echo", "two-streams").status_code

    with (
        hold_stream_open(live_replica, model, "two-streams"),
        hold_stream_open(killed, model, "two-streams"),
    ):
        killed.process.kill()
        assert fetch_status() == 429
        wait_until(lambda: fetch_status() == 200, 30)
        with hold_stream_open(third, model, "two-streams"):
            assert fetch_status() == 429


def test_a_valkey_outage_rejects_limited_keys_and_loses_no_spending(start_gateway, redis, upstream):
    first, second = (start_gateway(CONFIG, STREAMWEIR_VALKEY_URL=redis.url) for _ in range(2))
    script = upstream.add_script(HANGING_REPLY)

    with hold_stream_open(first, script.model, "aborts"):
        redis.stop()
        for name in ("aborts", "one-stream"):
            assert get_status_and_error_code(post_with_key(second, script.model, name)) == (
                503,
                "unavailable",
            )
        assert post_with_key(second, "demo/echo", "unlimited").status_code == 200
        assert not script.requests[0].disconnect_event.is_set()
    redis.start()

    wait_until(lambda: post_with_key(second, "demo/echo", "one-stream").status_code == 200)
    wait_until(
        lambda: (
            post_with_key(second, "demo/echo", "aborts").status_code == 200
            and fetch_usage_report(second, "aborts")["budget"]["spentToday"] > 0
        )
    )
    assert get_status_and_error_code(post_with_key(second, script.model, "aborts")) == (
        429,
        "quota",
    )
    assert len(script.requests) == 1


def test_a_stopped_replicas_spending_counts_for_the_whole_day(start_gateway, redis, upstream):
    first, second = (start_gateway(CONFIG, STREAMWEIR_VALKEY_URL=redis.url) for _ in range(2))
    model, claims = upstream.add_script(COMPLETE_BODY).model, "streamweir:claims:aborts"
    first.fetch_events(model, build_auth_headers("aborts"))
    first.stop()

    with Client.from_url(redis.url, protocol=2) as client:
        [(writer, claim)] = client.hgetall(claims).items()
        timestamp, claim_json = claim.split(b" ")
        client.hset(claims, writer, b"%d %b" % (int(timestamp) - 23 * 3600, claim_json))
        assert client.ttl(claims) > 23 * 3600

    assert get_status_and_error_code(post_with_key(second, model, "aborts")) == (429, "quota")
