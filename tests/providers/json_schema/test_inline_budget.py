"""Schema conversion leaves the event loop unless it is small or cached."""

import asyncio
import threading

import pytest

from streamweir.common.offload import offload_if_large
from streamweir.providers.encoding.translator import Translator
from streamweir.settings import Settings
from streamweir.stream import StreamRequest
from tests.support.request_factory import GPT, WEATHER_TOOL, build_target
from tests.support.schema_generators import make_exponential_expansion, make_many_patterns


def is_prepared_on_event_loop(**fields):
    def prepare_request(request):
        Translator(Settings()).prepare(request, build_target(GPT))
        return threading.current_thread()

    request = StreamRequest.model_validate({"model": GPT, "prompt": "Hello.", **fields})
    return asyncio.run(offload_if_large(prepare_request, request)) is threading.current_thread()


def test_a_small_schema_is_converted_on_the_event_loop():
    assert is_prepared_on_event_loop(tools=[WEATHER_TOOL])


@pytest.mark.parametrize(
    "fields",
    [
        {"outputSchema": make_many_patterns(150)},
        {"tools": [{"name": "t", "parameters": make_exponential_expansion(300)}]},
    ],
)
def test_an_expensive_schema_in_a_small_request_is_converted_on_a_worker_thread(fields):
    assert not is_prepared_on_event_loop(**fields)


def test_many_tools_leave_the_event_loop_only_until_they_are_cached():
    tools = [{"name": f"t{index}", "parameters": {"title": f"t{index}"}} for index in range(100)]

    assert not is_prepared_on_event_loop(tools=tools)
    assert is_prepared_on_event_loop(tools=tools)
