"""The fees of provider tools: what is billed and reserved, and which keys may incur them."""

import pytest

from streamweir.accounting.cost_estimator import estimate_attempt_cost
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.providers.requested_tools import find_requested_tools
from streamweir.providers.token_counts import TokenCounts
from streamweir.runtime import build_config_snapshot
from streamweir.settings import Configuration, Settings
from streamweir.stream import StreamRequest
from tests.support.cited_responses import SEARCH_CALL_PART, SEARCH_RESULT_PART
from tests.support.key_helpers import build_auth_headers, build_key_toml
from tests.support.pricing_builders import build_responses_stream
from tests.support.request_factory import WEATHER_TOOL, build_target
from tests.support.response_builders import (
    TextSpec,
    build_frames,
    build_stream_body,
    encode_gemini_chunk,
    encode_named_frame,
)
from tests.support.server import iter_frames, read_until
from tests.support.upstream import HANG, Reply, build_error_reply

SONNET, GPT = "anthropic/claude-sonnet-4-6", "openai/gpt-6-sol"
GEMINI = "gemini/gemini-3.8-flash"
SEARCH = {"type": "webSearch"}
RESTRICTED = build_auth_headers("restricted")
MESSAGES = [{"role": "user", "content": "Hello."}]


def compute_fee(model, tool_calls, **settings):
    prices, target = PriceCalculator(Settings(**settings)), build_target(model)
    with_tools = prices.compute_cost(target, TokenCounts(100, 10, tool_calls=tool_calls))
    return with_tools - prices.compute_cost(target, TokenCounts(100, 10))


@pytest.mark.parametrize(
    ("model", "tool_calls", "expected"),
    [
        (SONNET, {"webSearch": 3, "webFetch": 2}, 0.03),
        (GPT, {"webSearch": 1, "file_search": 2}, 0.015),
        (GPT, {"codeExecution": 4}, 0.03),
        # The list has no search fee for these two.
        ("openai/gpt-5.3-codex", {"webSearch": 2}, 0.02),
        ("xai/grok-4.7", {"webSearch": 2}, 0.01),
        (GEMINI, {"webSearch": 3}, 0.042),
        ("gemini/gemini-2.5-flash", {"webSearch": 3}, 0.035),
        # Its price per request includes the search.
        ("perplexity/sonar", {"webSearch": 1}, 0),
    ],
)
def test_each_use_costs_its_sellers_fee(model, tool_calls, expected):
    assert compute_fee(model, tool_calls) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("price", "expected"),
    [
        ({"input": 1, "output": 2}, 0.02),
        ({"input": 1, "output": 2, "tool_fees": {"webSearch": 4}}, 0.008),
        ({"input": 0, "output": 0}, 0),
    ],
)
def test_configured_token_prices_keep_the_fee_unless_they_replace_it(price, expected):
    assert compute_fee(SONNET, {"webSearch": 2}, prices={SONNET: price}) == pytest.approx(expected)


def test_reported_cost_already_includes_the_fees():
    counts = TokenCounts(100, 10, reported_cost=0.007, tool_calls={"webSearch": 2})
    target = build_target("openrouter/openai/gpt-6-sol")

    assert PriceCalculator(Settings()).compute_cost(target, counts) == 0.007


def test_generated_image_is_billed_by_its_tokens_or_else_at_a_fixed_fee(fetch_usage):
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    items = [{"type": "image_generation_call", "id": "ig_1", "result": "AAAA"}]
    tool_usage = {"image_gen": {"input_tokens": 100, "output_tokens": 1000}}

    token_cost = fetch_usage(GPT, build_responses_stream(usage))["cost"]
    measured = fetch_usage(GPT, build_responses_stream(usage, items, tool_usage=tool_usage))
    unmeasured = fetch_usage(GPT, build_responses_stream(usage, items))

    assert measured["providerToolCalls"] == {"imageGeneration": 1}
    assert measured["cost"] - token_cost == pytest.approx(0.041)
    assert unmeasured["cost"] - token_cost == pytest.approx(0.167)


def build_anthropic_search_frames():
    call = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    frames = build_frames("anthropic-messages")[:1]
    for index, block in enumerate([call, result]):
        frames.append(encode_named_frame("content_block_start", index=index, content_block=block))
        frames.append(encode_named_frame("content_block_stop", index=index))
    text = {"type": "text", "text": "Hi"}
    return [*frames, encode_named_frame("content_block_start", index=2, content_block=text)]


RESPONSES_SEARCH_FRAME = encode_named_frame(
    "response.output_item.done",
    output_index=5,
    item={"type": "web_search_call", "id": "ws_1", "action": {"type": "search"}},
)
GEMINI_TEXT_FRAME = encode_gemini_chunk({"text": "Hi"})


@pytest.mark.parametrize(
    ("model", "frames", "tools", "search_count"),
    [
        (SONNET, build_anthropic_search_frames(), None, 1),
        (SONNET, build_frames("anthropic-messages", TextSpec("Hi"))[:3], None, 0),
        (
            GPT,
            [RESPONSES_SEARCH_FRAME, *build_frames("openai-responses", TextSpec("Hi"))[:-1]],
            None,
            1,
        ),
        (
            GEMINI,
            [encode_gemini_chunk(SEARCH_CALL_PART, SEARCH_RESULT_PART), GEMINI_TEXT_FRAME],
            [WEATHER_TOOL],
            2,
        ),
        (GEMINI, [GEMINI_TEXT_FRAME], [WEATHER_TOOL], 0),
        # Without functions the calls are hidden, so one search is assumed.
        (GEMINI, [GEMINI_TEXT_FRAME], None, 1),
    ],
)
def test_aborted_stream_is_billed_for_its_searches(
    priced_gateway, upstream, model, frames, tools, search_count
):
    upstream.add_script(Reply(*frames, HANG), name=model.partition("/")[2])
    headers = build_auth_headers("unlimited")

    with priced_gateway.open_stream(
        model, headers, providerTools=[SEARCH], tools=tools
    ) as response:
        frame_iterator = iter_frames(response)
        stream_id = read_until(frame_iterator, "text_delta")[0][1]["id"]
        priced_gateway.http.delete(f"/v1/streams/{stream_id}", headers=headers).raise_for_status()
        usage = read_until(frame_iterator, "error")[-1][1]["message"]["usage"]

    assert usage.get("providerToolCalls", {}).get("webSearch", 0) == search_count
    assert 0.01 * search_count < usage["cost"] < 0.015 * search_count + 0.005


@pytest.fixture(scope="module")
def estimate_dollars():
    snapshot = build_config_snapshot(Configuration(Settings()))

    def estimate_cost(model, **fields):
        fields |= {"model": model, "prompt": "Hello.", "maxTokens": 1000}
        request, target = StreamRequest.model_validate(fields), build_target(model)
        prepared = snapshot.translator.prepare(request, target)
        return estimate_attempt_cost(snapshot, request, target, prepared) / 1e9

    return estimate_cost


@pytest.mark.parametrize(("options", "use_count"), [({"maxUses": 2}, 2), ({}, 5)])
def test_reservation_covers_each_searchs_fee_and_input(estimate_dollars, options, use_count):
    added = estimate_dollars(SONNET, providerTools=[SEARCH | options]) - estimate_dollars(SONNET)

    assert added == pytest.approx(use_count * (0.01 + 15_000 * 3.75e-6), abs=0.001)


def test_reservation_covers_images_and_models_that_always_search(estimate_dollars):
    with_images = estimate_dollars(GPT, providerTools=[{"type": "imageGeneration"}])
    model = "openrouter/openai/gpt-6-sol"

    assert with_images - estimate_dollars(GPT) == pytest.approx(2 * 0.167)
    assert estimate_dollars(f"{model}:online") - estimate_dollars(model) > 5 * 0.01


@pytest.mark.parametrize(
    ("model", "body", "expected"),
    [
        (SONNET, {"tools": [{"type": "web_search_20260318", "max_uses": 3}]}, {"webSearch": 3}),
        (SONNET, {"tools": [{"name": "web_search", "input_schema": {}}]}, {}),
        (SONNET, {"tools": [{"type": "tool_search_tool_bm25_20251119"}, 1]}, {}),
        (GPT, {"tools": [{"type": "code_interpreter"}], "max_tool_calls": 4}, {"codeExecution": 4}),
        (
            GPT,
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
            {"codeExecution": None},
        ),
        (
            GEMINI,
            {"tools": {"google_search": {}, "urlContext": {}}},
            {"webSearch": None, "webFetch": None},
        ),
        (
            GEMINI,
            {"generation_config": {"responseModalities": ["Image"]}},
            {"imageGeneration": None},
        ),
        ("interactions/a", {"response_format": [{"type": "image"}]}, {"imageGeneration": None}),
        ("chat/a", {"modalities": ["text", "image"]}, {"imageGeneration": None}),
        ("chat/a", {"plugins": [{"id": "web"}]}, {"webSearch": None}),
        ("chat/a", {"web_search_options": {}}, {"webSearch": None}),
        ("chat/a", {"enable_search": False}, {}),
        (
            "converse/a",
            {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}},
            {"webSearch": None},
        ),
        ("perplexity/sonar-pro", {}, {"webSearch": None}),
        ("vllm/sonar", {}, {}),
    ],
)
def test_tools_are_found_in_every_apis_body(model, body, expected):
    assert find_requested_tools(build_target(model), body) == expected


@pytest.fixture(scope="module")
def restricted_gateway(start_module_gateway, upstream):
    providers = "".join(
        f'[providers.{host}]\napi_key_env = "UPSTREAM_KEY"\nallow_options = ["plugins"]\n'
        f'base_url = "{upstream.url}{path}"\n'
        for host, path in [("anthropic", ""), ("openai", "/v1"), ("openrouter", "/v1")]
    )
    key = build_key_toml("restricted", provider_tools=["webFetch"])
    return start_module_gateway(f"[retry]\nmax_attempts = 1\n{providers}{key}")


ANTHROPIC_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
WEB_PLUGIN = {"openrouter": {"plugins": [{"id": "web"}]}}


@pytest.mark.parametrize(
    ("path", "body", "tool"),
    [
        ("/v1/stream", {"model": SONNET, "prompt": "a", "providerTools": [SEARCH]}, "webSearch"),
        ("/v1/sessions", {"model": SONNET, "providerTools": [SEARCH]}, "webSearch"),
        ("/v1/complete", {"model": "openrouter/a:online", "prompt": "a"}, "webSearch"),
        (
            "/v1/stream",
            {"model": "openrouter/a", "prompt": "a", "providerOptions": WEB_PLUGIN},
            "webSearch",
        ),
        *(
            (
                "/v1/responses",
                {"model": model, "input": "a", "tools": [{"type": "code_interpreter"}]},
                "codeExecution",
            )
            for model in (GPT, SONNET)
        ),
        *(
            (
                "/v1/messages",
                {
                    "model": model,
                    "max_tokens": 99,
                    "messages": MESSAGES,
                    "tools": [ANTHROPIC_SEARCH],
                    "tool_choice": {"type": "tool", "name": "web_search"},
                },
                "webSearch",
            )
            for model in (GPT, SONNET)
        ),
    ],
)
def test_forbidden_tool_is_a_403_that_names_it_and_the_setting(
    restricted_gateway, path, body, tool
):
    response = restricted_gateway.http.post(path, json=body, headers=RESTRICTED)

    assert response.status_code == 403, response.text
    assert tool in response.text
    assert "provider_tools" in response.text


@pytest.mark.parametrize(
    ("model", "api"), [(SONNET, "anthropic-messages"), (GPT, "openai-responses")]
)
def test_forbidden_search_that_an_agent_only_offers_is_dropped(
    restricted_gateway, upstream, model, api
):
    reply = build_stream_body(api, TextSpec("Hi"))
    script = upstream.add_script(reply, name=model.partition("/")[2])
    body = {"model": model, "input": "a", "tools": [{"type": "web_search"}], "stream": True}

    response = restricted_gateway.http.post("/v1/responses", json=body, headers=RESTRICTED)

    assert response.status_code == 200, response.text
    assert not script.requests[0].body.get("tools")
    assert "provider_tools" in f"{dict(response.headers)}{response.text}"


def test_fallback_with_a_forbidden_tool_is_never_sent(restricted_gateway, upstream):
    failing = upstream.add_script(build_error_reply(503))
    fallback = upstream.add_script(build_stream_body("openai-chat", TextSpec("Hi")))

    events = restricted_gateway.fetch_events(
        failing.model,
        RESTRICTED,
        fallbacks=[f"openrouter/{fallback.name}"],
        providerOptions=WEB_PLUGIN,
    )

    assert (events[-1]["type"], len(failing.requests), fallback.requests) == ("error", 1, [])
