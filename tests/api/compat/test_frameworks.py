"""A two-step tool loop in two agent frameworks, with nothing changed but the base URL."""

import asyncio
import importlib.util
import itertools
import json

import pytest

from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_stream_body
from tests.support.sdk_clients import CLIENTS, collect_strings
from tests.support.services import report_missing_dependency
from tests.support.tool_loop import run_node_client
from tests.support.upstream import APIS

RUNS = list(itertools.product(CLIENTS, APIS, ("streamed", "unstreamed")))
EXPECTED_OUTCOME = {"text": "Sunny in both.", "cities": ["Oslo", "Rome"], "tokens": [24, 68]}


def _add_tool_loop_script(upstream, api):
    calls = [
        ToolCallSpec("weather", '{"city":', f'"{city}"}}') for city in EXPECTED_OUTCOME["cities"]
    ]
    first = build_stream_body(
        api, ThinkingSpec("Two ", "cities.", signature="c2ln"), TextSpec("Looking."), *calls
    )
    return upstream.add_script(
        first, build_stream_body(api, TextSpec("Sunny ", "in both.")), api=api
    )


def _assert_tool_results_sent(script):
    _, second = script.requests
    assert {"Sunny in Oslo.", "Sunny in Rome."} <= collect_strings(second.body)


def _create_pydantic_model(protocol, name, url):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if protocol == "messages":
        return AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key="unused"))
    model = OpenAIChatModel if protocol == "chat" else OpenAIResponsesModel
    return model(name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key="unused"))


@pytest.mark.parametrize(("protocol", "api", "mode"), RUNS)
def test_pydantic_ai_runs_a_tool_loop(gateway, upstream, protocol, api, mode):
    if not importlib.util.find_spec("pydantic_ai"):
        report_missing_dependency("pydantic-ai-slim is not installed")
    from pydantic_ai import Agent

    script, cities = _add_tool_loop_script(upstream, api), []

    async def weather(city: str) -> str:
        cities.append(city)
        return f"Sunny in {city}."

    async def drain_events(_, events):
        async for _ in events:
            pass

    async def run():
        model = _create_pydantic_model(protocol, script.model, gateway.url)
        async with Agent(model, tools=[weather]) as agent:
            handler = drain_events if mode == "streamed" else None
            return await agent.run("What is the weather?", event_stream_handler=handler)

    result = asyncio.run(run())

    tokens = [result.usage.input_tokens, result.usage.output_tokens]
    assert {"text": result.output, "cities": sorted(cities), "tokens": tokens} == EXPECTED_OUTCOME
    _assert_tool_results_sent(script)


@pytest.fixture(scope="module")
def ai_sdk_runs(gateway, upstream, tmp_path_factory):
    """One process for all the runs, since loading the SDK takes longer than they do."""
    scripts = [_add_tool_loop_script(upstream, api) for _, api, _ in RUNS]
    runs = [
        [protocol, script.model, mode == "streamed"]
        for (protocol, _, mode), script in zip(RUNS, scripts, strict=True)
    ]
    outcomes = run_node_client(
        "loop.js", tmp_path_factory.mktemp("node"), gateway.url, json.dumps(runs)
    )
    return dict(zip(RUNS, zip(outcomes, scripts, strict=True), strict=True))


@pytest.mark.parametrize("run", RUNS, ids="-".join)
def test_the_ai_sdk_runs_a_tool_loop(ai_sdk_runs, run):
    outcome, script = ai_sdk_runs[run]

    assert outcome == {**EXPECTED_OUTCOME, "errors": []}
    _assert_tool_results_sent(script)
