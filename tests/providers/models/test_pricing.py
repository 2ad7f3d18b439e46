import time
from datetime import UTC, datetime

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot

from streamweir.providers.models.hosts import HOSTS, Host
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.providers.provider import Provider, Target
from streamweir.providers.token_counts import TokenCounts
from streamweir.settings import Settings
from tests.support.request_factory import CLAUDE, GPT, build_target

MILLION_EACH = TokenCounts(input=10**6, output=10**6)
SELLERS = {name: host.price_provider_id for name, host in HOSTS.items() if host.price_provider_id}
SELLERS["huggingface"] = "huggingface_together"
ID_FORMATS = {"fireworks": "accounts/fireworks/models/{}"}
MODEL_SUFFIXES = {"huggingface": ":together"}


@pytest.mark.parametrize(("name", "seller_id"), SELLERS.items())
def test_costs_equal_genai_prices_across_tiers_and_times(name, seller_id, monkeypatch):
    prices, compared_count = PriceCalculator(Settings()), 0
    seller = next(entry for entry in get_snapshot().providers if entry.id == seller_id)
    for hour, input_tokens in [(2, 100), (12, 199_300), (18, 199_301), (7, 900_000)]:
        timestamp = datetime(2027, 1, 4, hour, 30, tzinfo=UTC)
        monkeypatch.setattr(time, "time", timestamp.timestamp)
        # Only for Anthropic does the list have every model's price for a long write.
        long_writes = 200 if name == "anthropic" else 0
        counts = TokenCounts(input_tokens, 90, 400, 300, cache_write_long=long_writes, reasoning=30)
        usage = Usage(
            input_tokens=input_tokens + 700,
            output_tokens=90,
            output_reasoning_tokens=30,
            cache_read_tokens=400,
            cache_write_tokens=300,
            cache_write_1h_tokens=long_writes,
        )
        for model in seller.models[:150]:
            model_id = ID_FORMATS.get(name, "{}").format(model.id)
            target = build_target(f"{name}/{model_id}{MODEL_SUFFIXES.get(name, '')}")
            cost = prices.compute_cost(target, counts)
            if cost is not None:
                expected = calc_price(
                    usage, model_id, provider_id=seller_id, genai_request_timestamp=timestamp
                )
                assert cost == pytest.approx(float(expected.total_price)), model.id
                compared_count += 1
    assert compared_count > 2 * min(len(seller.models), 150)


@pytest.mark.parametrize(
    "model",
    [
        "openai/unheard-of",
        "vllm/gpt-6-sol",
        "ollama/deepseek-flash",
        "chat/gpt-oss-20b",
        "chat/deepseek-flash",
    ],
)
def test_an_unknown_or_self_hosted_model_has_no_price(model):
    assert PriceCalculator(Settings()).compute_cost(build_target(model), MILLION_EACH) is None


def test_proxy_for_a_closed_model_uses_the_vendor_price():
    prices = PriceCalculator(Settings())

    cost = prices.compute_cost(build_target("messages/claude-sonnet-5-6"), MILLION_EACH)

    assert cost == prices.compute_cost(build_target(CLAUDE), MILLION_EACH) > 0


def test_custom_provider_is_identified_by_its_base_url():
    provider = Provider("fast", "openai-chat", "https://api.cerebras.ai/v1", Host("openai-chat"))

    assert (
        PriceCalculator(Settings()).compute_cost(Target(provider, "gpt-oss-120b"), MILLION_EACH) > 0
    )


def test_configured_prices_take_precedence_and_the_demo_stays_free():
    table = {"*": {"input": 9, "output": 9}, GPT: {"input": 1, "output": 2, "cache_read": 0}}
    prices = PriceCalculator(Settings(prices=table))
    counts = TokenCounts(10**6, 10**6, cache_read=10**6, cache_write=10**6, cache_write_long=5)

    costs = [
        prices.compute_cost(build_target(model), counts) for model in (GPT, "vllm/any", "demo/echo")
    ]

    assert costs == [4, 36, 0]


def test_missing_counts_cost_nothing():
    assert PriceCalculator(Settings()).compute_cost(build_target(GPT), TokenCounts()) == 0


def test_rates_and_the_context_window_can_be_looked_up():
    prices = PriceCalculator(Settings())

    assert (
        prices.get_rates(build_target(GPT)).output > prices.get_rates(build_target(GPT)).input > 0
    )
    assert prices.get_context_window(build_target(GPT)) == 1_050_000
    assert prices.get_context_window(build_target("vllm/any")) is None


@pytest.mark.parametrize(
    ("model", "multiplier"),
    [(GPT, 2), ("openai/gpt-6.1-terra", 2.5), ("openai/gpt-5.5", 1), (CLAUDE, 2)],
)
@pytest.mark.parametrize("tokens", [1000, 500_000])
def test_a_long_cache_write_costs_its_multiple_of_the_input(model, multiplier, tokens):
    prices = PriceCalculator(Settings())

    cost = prices.compute_cost(
        build_target(model), TokenCounts(cache_write=tokens, cache_write_long=tokens)
    )

    assert cost == pytest.approx(
        multiplier * prices.compute_cost(build_target(model), TokenCounts(input=tokens))
    )


@pytest.mark.parametrize("later_tier", [None, "default"])
def test_account_default_tier_is_reset_by_a_standard_response(later_tier):
    prices, target = PriceCalculator(Settings()), build_target("openai/gpt-5")
    standard_rates = prices.get_rates(target)

    prices.record_served_variant(target, TokenCounts(is_final=True, service_tier="priority"), {})
    assert prices.get_max_rates(target).output == 2 * standard_rates.output

    prices.record_served_variant(target, TokenCounts(is_final=True, service_tier=later_tier), {})
    assert prices.get_max_rates(target) == standard_rates


def test_brackets_in_a_price_pattern_are_literal():
    prices = PriceCalculator(Settings(prices={"vllm/glm[1m]": {"input": 1, "output": 2}}))

    assert prices.get_rates(build_target("vllm/glm[1m]")).output == 2
    assert prices.get_rates(build_target("vllm/glm1")) is None
