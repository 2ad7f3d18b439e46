"""An alias's `weights`."""

import time
from collections import Counter
from datetime import UTC, datetime

import pytest
from pydantic import ValidationError

from streamweir.providers.rate_limits import parse_exhausted_seconds
from streamweir.runtime import build_config_snapshot
from streamweir.settings import Configuration, Settings
from streamweir.stream import StreamRequest
from tests.support.response_builders import TextSpec, ThinkingSpec, build_stream_body
from tests.support.upstream import Reply, build_error_reply

API = "anthropic-messages"
SYSTEM_PROMPT = "You are a helpful assistant. " * 50


def build_router(**weights):
    providers = {name: {"api": API, "base_url": "http://127.0.0.1:9"} for name in weights}
    alias = {"targets": [f"{name}/model" for name in weights], "weights": list(weights.values())}
    settings = Settings(providers=providers, models={"pool": alias})
    return build_config_snapshot(Configuration(settings)).router


def list_providers(router, **fields):
    request = StreamRequest(model="pool", system_prompt=SYSTEM_PROMPT, **fields)
    return [target.provider.name for target in router.route_request(request)]


def test_conversations_split_by_weight_and_stay_on_their_target():
    router, counts = build_router(east=5, west=3, north=2, spare=0), Counter()
    for index in range(10_000):
        question = f"Question {index}"
        order = list_providers(router, prompt=question)
        later_turn = [
            {"role": "user", "content": [{"type": "text", "text": question}]},
            {"role": "assistant", "content": "An answer."},
            {"role": "system", "content": "A reminder."},
        ]

        assert list_providers(router, messages=later_turn, prompt="And then?") == order
        assert order[-1] == "spare"
        counts[order[0]] += 1

    expected = {"east": 5000, "west": 3000, "north": 2000}
    assert counts == pytest.approx(expected, abs=200)


def test_removing_a_target_moves_only_its_own_conversations():
    full, reduced = build_router(east=1, west=2, north=1), build_router(north=1, west=2)
    for index in range(300):
        order = list_providers(full, prompt=str(index))
        order.remove("east")

        assert list_providers(reduced, prompt=str(index)) == order


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_conversations_with_a_shared_first_message_are_spread(role):
    router, shared = build_router(east=1, west=1), [{"role": role, "content": "Shared."}]

    orders = [list_providers(router, messages=shared, prompt=str(index)) for index in range(50)]

    assert {order[0] for order in orders} == {"east", "west"}


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1], "one for each of `targets`"), ([0, 0], "above 0"), ([1, -1], "greater than or equal")],
)
def test_invalid_weights_are_rejected(weights, message):
    with pytest.raises(ValidationError, match=message):
        Settings(models={"pool": {"targets": ["demo/echo", "demo/slow"], "weights": weights}})


def test_rate_limit_headers_of_each_vendor_are_parsed():
    def parse_headers(name, remaining, reset):
        return parse_exhausted_seconds(
            {name.format("remaining"): remaining, name.format("reset"): reset}
        )

    in_one_hour = time.time() + 3600
    timestamp = datetime.fromtimestamp(in_one_hour, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    one_hour = pytest.approx(3600, abs=60)
    assert parse_headers("anthropic-ratelimit-input-tokens-{}", "0", timestamp) == one_hour
    assert parse_headers("x-ratelimit-{}", "0", str(int(in_one_hour * 1000))) == one_hour
    assert parse_headers("x-ratelimit-{}-requests", "0", "6m0.5s") == 360.5
    assert parse_headers("x-ratelimit-{}-tokens", "0", "20ms") == 0.02
    assert parse_headers("x-ratelimit-{}-tokens-minute", "0", "11.5") == 11.5
    assert parse_headers("x-ratelimit-{}-tokens", "0", "soon") == 10
    assert parse_headers("x-ratelimit-{}-tokens", "1", "6m0s") == 0


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream):
    regions = "".join(
        f'[providers.{name}]\napi = "{API}"\nbase_url = "{upstream.url}"\n'
        f'headers = {{ x-region = "{name}" }}\n'
        for name in ("east", "west")
    )
    aliases = "".join(
        f'[models.{name}]\ntargets = ["east/{name}", "west/{name}"]\nweights = [1, 1]\n'
        for name in ("exhausted", "limited", "failing")
    )
    return start_module_gateway(f"[retry]\nmax_attempts = 2\nbase_delay = 0\n{regions}{aliases}")


def add_regional_script(upstream, name, east_reply):
    west_reply = build_stream_body(API, TextSpec("West."))
    return upstream.add_script(
        lambda request: east_reply if request.headers["x-region"] == "east" else west_reply,
        name=name,
    )


@pytest.mark.parametrize(
    ("alias", "east_reply"),
    [
        (
            "exhausted",
            Reply(
                build_stream_body(API, TextSpec("East.")),
                headers={"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "5m"},
            ),
        ),
        ("limited", build_error_reply(429, retry_after="19")),
    ],
)
def test_exhausted_target_is_skipped(gateway, upstream, alias, east_reply):
    script = add_regional_script(upstream, alias, east_reply)

    for index in range(20):
        assert gateway.fetch_events(alias, prompt=str(index))[-1]["type"] == "done"

    assert [request.headers["x-region"] for request in script.requests].count("east") == 1


def test_signature_does_not_follow_a_conversation_to_another_provider(gateway, upstream):
    signed_body = build_stream_body(API, ThinkingSpec("Hm.", signature="east-sig"), TextSpec("Hi."))
    add_regional_script(upstream, "failing", signed_body)
    prompt, message = next(
        (prompt, message)
        for prompt in map(str, range(50))
        if (message := gateway.fetch_events("failing", prompt=prompt)[-1]["message"])["provider"]
        == "east"
    )
    script = add_regional_script(upstream, "failing", build_error_reply(500))
    messages = [{"role": "user", "content": prompt}, message]

    for _ in range(2):
        gateway.fetch_events("failing", messages=messages, prompt="Go on.")

    sent = [
        (request.headers["x-region"], b"east-sig" in request.raw_body)
        for request in script.requests
    ]
    assert sent == [("east", True), ("east", True), ("west", False), ("west", False)]
