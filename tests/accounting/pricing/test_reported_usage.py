"""Invalid usage never fails an answer or lowers its bill."""

import random

import pytest

from streamweir.providers.adapters.anthropic_messages import usage as anthropic_usage
from streamweir.providers.adapters.gemini import decoder as gemini_decoder
from streamweir.providers.decoding import openai_usage
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.providers.token_counts import TokenCounts
from streamweir.settings import Settings
from tests.support.pricing_builders import (
    build_anthropic_stream,
    build_chat_stream,
    build_gemini_stream,
    build_responses_stream,
)
from tests.support.request_factory import build_target
from tests.support.response_builders import encode_named_frame

INVALID_COUNTS = [0, -12, None, "many", "", float("nan"), float("inf"), 2**64, True, [], {"a": 1}]
# Each API's stream builder and its names for the input and output counts.
FORMATS = {
    "anthropic-messages": (
        lambda *usages: build_anthropic_stream(usages[0], *usages),
        "input_tokens",
        "output_tokens",
    ),
    "openai-chat": (build_chat_stream, "prompt_tokens", "completion_tokens"),
    "google-generative-ai": (build_gemini_stream, "promptTokenCount", "candidatesTokenCount"),
    "openai-responses": (build_responses_stream, "input_tokens", "output_tokens"),
}
DETAIL_NAMES = """prompt_tokens_details completion_tokens_details input_tokens_details
    output_tokens_details cache_creation iterations server_tool_use cost_details
    promptTokensDetails cacheTokensDetails trafficType service_tier inference_geo speed""".split()  # noqa: SIM905


def get_counts(usage):
    return usage["input"], usage["output"], usage.get("estimated", False)


@pytest.mark.parametrize("value", INVALID_COUNTS, ids=repr)
@pytest.mark.parametrize("api", list(FORMATS)[:3])
def test_invalid_counts_do_not_replace_real_ones(fetch_usage, api, value):
    build_stream, *names = FORMATS[api]
    reply = build_stream(dict(zip(names, (1840, 55), strict=True)), dict.fromkeys(names, value))

    assert get_counts(fetch_usage(f"{api}/usage", reply)) == (1840, 55, False)


@pytest.mark.parametrize("value", INVALID_COUNTS, ids=repr)
@pytest.mark.parametrize("api", FORMATS)
def test_an_invalid_count_is_estimated_and_the_valid_one_is_kept(fetch_usage, api, value):
    build_stream, input_name, output_name = FORMATS[api]
    model, prompt = f"{api}/usage", "p" * 4000

    no_input = fetch_usage(model, build_stream({input_name: value, output_name: 55}), prompt=prompt)
    no_output = fetch_usage(model, build_stream({input_name: 77, output_name: value}))

    assert get_counts(no_input) == (1000, 55, True)
    assert get_counts(no_output) == (77, 100, True)


@pytest.mark.parametrize("value", [7, "text", [1], [{"type": []}], {"cached_tokens": []}], ids=repr)
@pytest.mark.parametrize("api", FORMATS)
def test_details_of_the_wrong_type_are_ignored(fetch_usage, api, value):
    build_stream, input_name, output_name = FORMATS[api]
    usage = {input_name: "77", output_name: 55.0, **dict.fromkeys(DETAIL_NAMES, value)}

    assert get_counts(fetch_usage(f"{api}/usage", build_stream(usage))) == (77, 55, False)


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ((1840, 0, 0), (40, 1800, 0), (40, 1800, 0)),
        ((1840, 0, 0), (0, 1840, 0), (0, 1840, 0)),
        ((40, 1800, 500), (0, 0, 0), (40, 1800, 500)),
        ((40, 1800, 500), (0, 1800, 500), (40, 1800, 500)),
        ((40, 1800, 500), (40, 0, 0), (40, 1800, 500)),
        ((40, 1800, 0), (1840, 0, 0), (1840, 0, 0)),
        ((0, 0, 0), (1840, 0, 0), (1840, 0, 0)),
    ],
)
def test_a_revised_prompt_split_is_counted_once(fetch_usage, first, last, expected):
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    usages = [
        {**dict(zip(names, counts, strict=True)), "output_tokens": 5} for counts in (first, last)
    ]

    usage = fetch_usage("anthropic-messages/usage", build_anthropic_stream(*usages))

    assert (usage["input"], usage["cacheRead"], usage["cacheWrite"]) == expected


def test_a_tool_call_from_provider_run_code_uses_no_tokens(fetch_usage):
    usage = {"input_tokens": 0, "output_tokens": 0, "server_tool_use": {"web_search_requests": 0}}
    call = {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {"page": 2}}
    message = {"content": [call], "stop_reason": "tool_use", "usage": usage}
    reply = encode_named_frame("message_start", message=message) + encode_named_frame(
        "message_stop"
    )

    assert get_counts(fetch_usage("anthropic-messages/usage", reply)) == (0, 0, False)


def test_gemini_can_move_output_tokens_to_reasoning(fetch_usage):
    first = {"promptTokenCount": 20, "candidatesTokenCount": 30, "thoughtsTokenCount": 100}
    last = {"promptTokenCount": 20, "candidatesTokenCount": 10, "thoughtsTokenCount": 300}

    usage = fetch_usage("google-generative-ai/usage", build_gemini_stream(first, last))

    assert get_counts(usage) == (20, 310, False)


def test_a_missing_count_is_derived_from_the_total(fetch_usage):
    reply = build_chat_stream({"prompt_tokens": 0, "completion_tokens": 5, "total_tokens": 905})

    assert get_counts(fetch_usage("openai-chat/usage", reply)) == (900, 5, False)


@pytest.mark.parametrize(
    ("record_usage", "options"),
    [
        (anthropic_usage.record_usage, {"has_stopped": True}),
        (openai_usage.record_usage, {"has_stopped": True}),
        (gemini_decoder.record_usage, {}),
    ],
)
def test_random_usage_always_has_a_finite_cost(record_usage, options):
    generator, prices = random.Random(1), PriceCalculator(Settings())
    names = """input_tokens output_tokens prompt_tokens completion_tokens total_tokens cost type
        cached_tokens audio_tokens image_tokens reasoning_tokens citation_tokens modality model
        cache_read_input_tokens cache_creation_input_tokens cache_write_tokens num_search_queries
        promptTokenCount candidatesTokenCount thoughtsTokenCount cachedContentTokenCount is_byok
        totalTokenCount tokenCount candidatesTokensDetails toolUsePromptTokenCount""".split()  # noqa: SIM905
    values = [*INVALID_COUNTS, 3, 50, 700, 9000, 12.5, "AUDIO", "IMAGE", "message", "flex"]
    models = ["gemini/gemini-2.5-flash", "openai/gpt-audio", "openai/gpt-realtime"]

    def build_object(depth):
        usage = {name: generator.choice(values) for name in generator.sample(names, 16)}
        for name in generator.sample(DETAIL_NAMES, 6 * depth):
            usage[name] = generator.choice([build_object(0), [build_object(0), build_object(0)]])
        return usage

    for _ in range(500):
        counts = TokenCounts()
        for _ in range(2):
            record_usage(counts, build_object(1), **options)
        usage = counts.to_usage(prices.compute_cost(build_target(generator.choice(models)), counts))

        assert min(usage.input, usage.output, usage.cache_read, usage.cache_write) >= 0
        assert 0 <= usage.cost < 10**5


@pytest.mark.parametrize(
    ("record_usage", "input_name", "output_name"),
    [
        (openai_usage.record_usage, "prompt_tokens", "completion_tokens"),
        (openai_usage.record_usage, "input_tokens", "output_tokens"),
        (anthropic_usage.record_usage, "input_tokens", "output_tokens"),
    ],
)
def test_fast_path_gives_the_same_counts_as_the_general_path(record_usage, input_name, output_name):
    generator = random.Random(1)
    values = [*INVALID_COUNTS, *[0, 1, 2, 3, 4] * 12]

    for _ in range(2000):
        fast_counts, general_counts = TokenCounts(), TokenCounts()
        for has_stopped in (False, True):
            usage = {input_name: generator.choice(values), output_name: generator.choice(values)}
            optional_fields = {
                "total_tokens": generator.choice(values),
                f"{input_name}_details": {"cached_tokens": generator.choice(values)},
                f"{output_name}_details": {"reasoning_tokens": generator.choice(values)},
            }
            usage |= generator.sample(list(optional_fields.items()), generator.randint(0, 3))

            record_usage(fast_counts, usage, has_stopped=has_stopped)
            # An unknown field disables the fast path.
            record_usage(general_counts, usage | {"unknown": 1}, has_stopped=has_stopped)

            assert fast_counts == general_counts, usage
