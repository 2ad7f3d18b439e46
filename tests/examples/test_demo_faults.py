"""The demo models that search, draw and fail on demand."""

import base64

import pytest

from tests.support.grammar import assert_event_grammar, get_calls, get_message_text

TOOL = {"name": "note", "parameters": {"properties": {"text": {"type": "string"}}}}
CONFIG = "[retry]\nbase_delay = 0.01\n[timeouts]\nidle = 0.5\n"


@pytest.fixture(scope="module", params=["prefill", "instruction"])
def demo_gateway(request, start_module_gateway):
    has_prefill = str(request.param == "prefill").lower()
    return start_module_gateway(f'{CONFIG}[catalog."demo/*"]\nprefill = {has_prefill}\n')


@pytest.mark.parametrize(
    ("model", "code"),
    [("fail", "upstream_disconnected"), ("overload", "overloaded"), ("stall", "timeout")],
)
def test_interrupted_model_fails_unless_it_is_continued(demo_gateway, model, code):
    failure = assert_event_grammar(demo_gateway.fetch_events(f"demo/{model}"))
    partial_text = get_message_text(failure["message"])
    assert failure["error"]["code"] == code

    done = assert_event_grammar(demo_gateway.fetch_events(f"demo/{model}", recovery="continue"))
    expected_text = f"{partial_text} sentence, which a second request has now finished."
    assert (done["reason"], get_message_text(done["message"])) == ("stop", expected_text)
    assert [join["offset"] for join in done["message"]["joins"]] == [len(partial_text)]

    messages = [{"role": "user", "content": "Go."}, failure["message"]]
    events = demo_gateway.fetch_events(f"demo/{model}", messages=messages, prompt="Again.")
    assert events[-1]["error"]["code"] == code


def test_cut_call_is_generated_again_by_a_continuation(demo_gateway):
    fields = {"prompt": "Buy milk.", "tools": [TOOL]}
    assert get_calls(demo_gateway.fetch_events("demo/cut-call", **fields)) == [("note", None)]
    events = demo_gateway.fetch_events("demo/cut-call", recovery="continue", **fields)
    assert get_calls(events) == [("note", None), ("note", {"text": "Buy milk."})]
    assert events[-1]["reason"] == "toolUse"


def test_rate_limit_has_retry_after(gateway):
    response = gateway.post("demo/rate-limit", path="/v1/complete")
    assert (response.status_code, response.headers["retry-after"]) == (429, "30")


def test_slow_model_loses_to_a_hedge(gateway):
    events = gateway.fetch_events("demo/slow", fallbacks=["demo/echo"], hedgeAfterMs=50)
    message = assert_event_grammar(events)["message"]
    assert (message["model"], message["timing"]["attempts"]) == ("echo", 2)


def test_search_cites_its_sources_and_accepts_its_own_history(gateway):
    fields = {"prompt": "堰 😀", "providerTools": [{"type": "webSearch", "maxUses": 1}]}
    message = assert_event_grammar(gateway.fetch_events("demo/search", **fields))["message"]
    call, result = message["content"][:2]
    assert (call["name"], call["arguments"]) == ("webSearch", {"query": "堰 😀"})
    source_urls = [source["url"] for source in result["sources"]]
    assert [citation["url"] for citation in message["citations"]] == source_urls[:2]
    assert (message["usage"]["providerToolCalls"], message["usage"]["cost"]) == (
        {"webSearch": 1},
        0,
    )

    messages = [{"role": "user", "content": "Go."}, message]
    assert gateway.fetch_events("demo/search", messages=messages, **fields)[-1]["reason"] == "stop"


def test_image_is_a_png_file(gateway):
    events = gateway.fetch_events("demo/image", providerTools=[{"type": "imageGeneration"}])
    file = assert_event_grammar(events)["message"]["content"][-1]
    assert (file["mimeType"], base64.b64decode(file["data"])[:4]) == ("image/png", b"\x89PNG")


def test_tools_model_never_calls_a_provider_tool(gateway):
    events = gateway.fetch_events("demo/tools", tools=[TOOL], providerTools=[{"type": "webSearch"}])
    assert get_calls(events) == [("note", {"text": "Hello."})]
