"""The cost is computed for the model, tier and region that the response reports."""

import pytest
from genai_prices import Usage, calc_price

from streamweir.providers.models.hosts import HOSTS
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.providers.provider import Provider, Target
from streamweir.providers.token_counts import TokenCounts
from streamweir.settings import Settings
from tests.support.key_helpers import fetch_usage_report
from tests.support.pricing_builders import (
    build_anthropic_stream,
    build_chat_stream,
    build_gemini_stream,
    build_responses_stream,
)
from tests.support.response_builders import encode_frame
from tests.support.upstream import DROP, Reply

TOKENS = {"input_tokens": 1000, "output_tokens": 200}
CHAT_TOKENS = {"prompt_tokens": 1000, "completion_tokens": 200}
GEMINI_TOKENS = {"promptTokenCount": 1000, "candidatesTokenCount": 200}
ROUTED_MODEL = "anthropic/claude-sonnet-4.5"
ROUTED_LIST_COST = 0.006


def compute_list_cost(model, context=None, **units):
    host, _, name = model.partition("/")
    usage = Usage(**{**TOKENS, **units})
    price = calc_price(
        usage, name, provider_id=HOSTS[host].price_provider_id, price_context=context
    )
    return float(price.total_price)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cost": 0.00765}, 0.00765),
        ({"cost": "0.0001"}, 0.0001),
        ({"cost": 0}, 0),
        ({"cost": {"request_cost": 0.005, "total_cost": 0.0061}}, 0.0061),
        ({"cost_in_usd_ticks": 37_756_000}, 0.0037756),
        (
            {"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}},
            0.021,
        ),
        ({"cost": 0, "cost_details": {"upstream_inference_cost": 0.02}}, 0.02),
        ({"cost": 0.02, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.02}}, 0.02),
        ({"cost": 0, "is_byok": True}, ROUTED_LIST_COST),
        *(
            ({"cost": value}, ROUTED_LIST_COST)
            for value in (-1, None, "NaN", float("inf"), 1e30, True, "free", [], {})
        ),
    ],
    ids=repr,
)
def test_a_valid_reported_cost_replaces_the_list_price(fetch_usage, fields, expected):
    usage = fetch_usage(f"openrouter/{ROUTED_MODEL}", build_chat_stream(CHAT_TOKENS | fields))

    assert usage["cost"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("openai-responses", build_responses_stream(TOKENS | {"cost": 0.5})),
        ("anthropic-messages", build_anthropic_stream({}, TOKENS | {"cost": 0.5})),
        ("openai-chat", build_chat_stream(CHAT_TOKENS | {"cost": 0.5}, CHAT_TOKENS | {"cost": 0})),
        ("openai-chat", build_chat_stream({"cost": 0.5})),
    ],
    ids=["responses", "messages", "zero afterwards", "no counts"],
)
def test_a_reported_cost_prices_an_unlisted_model(fetch_usage, api, reply):
    assert fetch_usage(f"{api}/unlisted", reply)["cost"] == 0.5


def test_the_operators_price_replaces_the_reported_cost_and_the_tier(fetch_usage):
    reply = build_chat_stream(CHAT_TOKENS | {"cost": 0.5}, service_tier="priority")

    assert fetch_usage("openai-chat/priced-1", reply)["cost"] == 0.006


def test_a_budget_can_use_a_router_and_is_charged_its_reported_cost(
    fetch_usage, priced_gateway, budget_key
):
    reply = build_chat_stream(CHAT_TOKENS | {"cost": 0.00765}, model=ROUTED_MODEL)

    fetch_usage("openrouter/openrouter/auto", reply, key=budget_key)

    assert fetch_usage_report(priced_gateway, budget_key)["total"]["cost"] == 0.00765


@pytest.mark.parametrize(("served_model", "rates"), [(ROUTED_MODEL, (3, 15)), ("new", (30, 180))])
def test_an_interrupted_router_response_is_charged(fetch_usage, served_model, rates):
    chunk = {"id": "1", "model": served_model, "choices": [{"delta": {"content": "x" * 400}}]}
    reply = Reply(encode_frame(chunk), DROP)

    usage = fetch_usage(
        "openrouter/openrouter/auto", reply, terminal_type="error", prompt="p" * 4000
    )

    assert usage["cost"] == pytest.approx((1000 * rates[0] + 100 * rates[1]) / 1e6)


@pytest.mark.parametrize(
    ("tier", "multiplier"),
    [("flex", 0.5), ("batch", 0.5), ("default", 1), ("auto", 1), ("priority", 2), ("fast", 2)],
)
def test_openai_is_priced_at_the_served_tier(fetch_usage, tier, multiplier):
    expected = pytest.approx(multiplier * compute_list_cost("openai/gpt-5"))

    responses = fetch_usage("openai/gpt-5", build_responses_stream(TOKENS, service_tier=tier))
    chat = fetch_usage("chat/gpt-5", build_chat_stream(CHAT_TOKENS, service_tier=tier))

    assert (responses["cost"], chat["cost"]) == (expected, expected)


@pytest.mark.parametrize(("served_tier", "multiplier"), [("default", 1), (None, 2)])
def test_the_requested_tier_applies_only_if_none_is_reported(
    fetch_usage, budget_key, served_tier, multiplier
):
    reply = build_responses_stream(TOKENS, service_tier=served_tier)
    options = {"openai": {"service_tier": "priority"}}

    usage = fetch_usage("openai/gpt-5", reply, key=budget_key, providerOptions=options)

    assert usage["cost"] == pytest.approx(multiplier * compute_list_cost("openai/gpt-5"))


@pytest.mark.parametrize("model", ["gemini/gemini-4-argon", "gemini/gemini-3.8-flash"])
@pytest.mark.parametrize(
    ("fields", "headers", "multiplier"),
    [
        ({"trafficType": "ON_DEMAND"}, {}, 1),
        ({"trafficType": "ON_DEMAND_FLEX"}, {}, 0.5),
        ({"serviceTier": "priority"}, {}, 1.8),
        ({}, {"x-gemini-service-tier": "priority"}, 1.8),
    ],
)
def test_gemini_is_priced_at_the_served_tier(fetch_usage, model, fields, headers, multiplier):
    reply = Reply(build_gemini_stream(GEMINI_TOKENS | fields), headers=headers)

    assert fetch_usage(model, reply)["cost"] == pytest.approx(multiplier * compute_list_cost(model))


@pytest.mark.parametrize(
    ("fields", "multiplier", "fees"),
    [
        ({"inference_geo": "global", "service_tier": "standard", "speed": "standard"}, 1, 0),
        ({"inference_geo": "not_available", "service_tier": "priority"}, 1, 0),
        ({"inference_geo": "us"}, 1.1, 0),
        ({"service_tier": "batch"}, 0.5, 0),
        ({"speed": "fast", "inference_geo": "us"}, 2.2, 0),
        ({"inference_geo": "us", "server_tool_use": {"web_search_requests": 3}}, 1.1, 0.03),
    ],
)
def test_anthropic_is_priced_as_served(fetch_usage, fields, multiplier, fees):
    model, writes = "anthropic/claude-opus-5-5", {"ephemeral_1h_input_tokens": 300}
    first = {"input_tokens": 500, "cache_creation_input_tokens": 500, "cache_creation": writes}

    usage = fetch_usage(model, build_anthropic_stream(first | fields, {"output_tokens": 200}))

    standard_cost = compute_list_cost(model, cache_write_tokens=500, cache_write_1h_tokens=300)
    assert usage["cost"] == pytest.approx(multiplier * standard_cost + fees)


def build_iteration(kind, input_tokens, output_tokens, model=None):
    counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return {"type": kind, "model": model, **counts}


@pytest.mark.parametrize(
    ("top_level", "iterations", "expected"),
    [
        ((1000, 200), [("message", 400, 50), ("message", 600, 150)], (1000, 200, 0.006)),
        ((1000, 200), [("compaction", 9000, 800), ("message", 1000, 200)], (10_000, 1000, 0.045)),
        ((0, 0), [("compaction", 9000, 800)], (9000, 800, 0.039)),
        (
            (1000, 200),
            [("message", 1000, 200), ("advisor_message", 2000, 100, "claude-opus-4-6")],
            (3000, 300, 0.0185),
        ),
        (
            (1000, 200),
            [
                ("message", 1000, 0, "claude-sonnet-4-6"),
                ("fallback_message", 1000, 200, "claude-opus-4-6"),
            ],
            (1000, 200, 0.01),
        ),
    ],
)
def test_each_iteration_is_counted_once_at_its_models_price(
    fetch_usage, top_level, iterations, expected
):
    last = dict(zip(TOKENS, top_level, strict=True))
    last["iterations"] = [build_iteration(*fields) for fields in iterations]
    reply = build_anthropic_stream({"input_tokens": iterations[0][1]}, last, last)

    usage = fetch_usage("anthropic/claude-sonnet-4-6", reply)

    assert (usage["input"], usage["output"], usage["cost"]) == pytest.approx(expected)


def test_audio_tokens_have_their_own_price(fetch_usage):
    details = {
        "prompt_tokens_details": {"audio_tokens": 600},
        "completion_tokens_details": {"audio_tokens": 150},
    }

    usage = fetch_usage("chat/gpt-audio", build_chat_stream(CHAT_TOKENS | details))

    assert usage["cost"] == pytest.approx((400 * 2.5 + 600 * 32 + 50 * 10 + 150 * 64) / 1e6)


@pytest.mark.parametrize(
    ("model", "fields", "units"),
    [
        (
            "gemini/gemini-3-pro-image-preview",
            {"candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 150}]},
            {"output_image_tokens": 150},
        ),
        (
            "gemini/gemini-3-flash-preview",
            {
                "cachedContentTokenCount": 500,
                "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 600}],
                "cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 300}],
            },
            {"cache_read_tokens": 500, "input_audio_tokens": 600, "cache_audio_read_tokens": 300},
        ),
    ],
)
def test_gemini_modalities_have_their_own_price(fetch_usage, model, fields, units):
    usage = fetch_usage(model, build_gemini_stream(GEMINI_TOKENS | fields))

    assert usage["cost"] == pytest.approx(compute_list_cost(model, **units))


@pytest.mark.parametrize(
    ("model", "fees"), [("gemini/gemini-3.8-flash", 0.028), ("gemini/gemini-2.5-pro", 0.035)]
)
def test_gemini_searches_are_charged(fetch_usage, model, fees):
    grounding = {"webSearchQueries": ["tides", "moon", "tides", ""]}

    usage = fetch_usage(model, build_gemini_stream(GEMINI_TOKENS, grounding=grounding))

    assert usage["cost"] == pytest.approx(compute_list_cost(model) + fees)


def test_openai_searches_are_charged_once_each(fetch_usage):
    items = [
        {"type": "web_search_call", "id": "1", "action": {"type": "search"}},
        {"type": "web_search_call", "id": "2", "action": {"type": "open_page"}},
        {"type": "web_search_call", "id": "3"},
        {"type": "file_search_call", "id": "4"},
    ]

    usage = fetch_usage("openai/gpt-5", build_responses_stream(TOKENS, items))

    assert usage["cost"] == pytest.approx(compute_list_cost("openai/gpt-5") + 0.0225)


@pytest.mark.parametrize(("region", "multiplier"), [("us-east5", 1.1), ("global", 1)])
def test_a_vertex_region_applies_behind_a_proxy(region, multiplier):
    settings = Settings(providers={"vertex": {"cloud": "vertex", "region": region}})
    provider = Provider("vertex", "anthropic-messages", "http://127.0.0.1:1", HOSTS["gemini"])

    cost = PriceCalculator(settings).compute_cost(
        Target(provider, "claude-sonnet-4-6"), TokenCounts(1000, 200)
    )

    assert cost == pytest.approx(multiplier * 0.006)


@pytest.mark.parametrize(
    ("host", "base_url", "model", "multiplier"),
    [
        ("openai", "https://eu.api.openai.com/v1", "gpt-6-luna", 1.1),
        ("openai", "https://eu.api.openai.com/v1", "gpt-5", 1),
        ("gemini", "https://us-east5-aiplatform.googleapis.com", "claude-sonnet-4-6", 1.1),
        ("gemini", "https://aiplatform.eu.rep.googleapis.com", "gemini-3.8-flash", 1.1),
        ("gemini", "https://us-east5-aiplatform.googleapis.com", "gemini-2.5-pro", 1),
        ("gemini", "https://aiplatform.googleapis.com", "claude-sonnet-4-6", 1),
    ],
)
def test_a_regional_endpoint_adds_its_surcharge(host, base_url, model, multiplier):
    provider = Provider("regional", HOSTS[host].api, base_url, HOSTS[host])

    cost = PriceCalculator(Settings()).compute_cost(Target(provider, model), TokenCounts(1000, 200))

    assert cost == pytest.approx(multiplier * compute_list_cost(f"{host}/{model}"))
