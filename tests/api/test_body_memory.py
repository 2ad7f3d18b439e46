"""The memory that one body takes, whatever its shape."""

import json
from pathlib import Path

import pytest

from tests.support.raw_http import MIB, SMALL_BODY, limit_address_space, post_body, read_memory
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.upstream import APIS

NATIVE_PATH, CHAT_PATH = "/v1/complete", "/v1/chat/completions"
BLOCK = '{"type":"text","text":"a"}'


def build_array(item, count):
    return f"[{','.join([item] * count)}]"


def build_message(content, role="user"):
    return f'{{"role":"{role}","content":{content}}}'


def build_nested_arguments():
    """As a JSON string, with each array within `limits.json_items`."""
    return json.dumps(f'{{"rows":{build_array(build_array("{}", 1000), 6000)}}}')


# The path, the fields besides `model`, and the limit that refuses them.
OVERSIZED_BODIES = {
    "stop": (NATIVE_PATH, lambda: f'"stop":{build_array("{}", 6_000_000)}', "messages"),
    "blocks": (
        "/v1/messages",
        lambda: f'"messages":[{build_message(build_array(BLOCK, 740_000))}]',
        "json_items",
    ),
    "spread blocks": (
        "/v1/sessions",
        lambda: f'"messages":{build_array(build_message(build_array(BLOCK, 740)), 1000)}',
        "json_objects",
    ),
    "nested arrays": (
        "/v1/messages/count_tokens",
        lambda: f'"unknown":{build_array(build_array("[[]]", 1000), 4000)}',
        "json_values",
    ),
    "unknown fields": (
        NATIVE_PATH,
        lambda: ",".join(f'"{index}":0' for index in range(900_000)),
        "json_items",
    ),
    "arguments in a string": (
        CHAT_PATH,
        lambda: (
            '"messages":[{"role":"assistant","tool_calls":[{"id":"a","function":'
            f'{{"name":"b","arguments":{build_nested_arguments()}}}}}]}}]'
        ),
        "json_objects",
    ),
    "native arguments in a string": (
        NATIVE_PATH,
        lambda: (
            '"messages":[{"role":"assistant","content":[{"type":"toolCall","id":"a","name":"b",'
            f'"arguments":{build_nested_arguments()}}}]}}]'
        ),
        "json_objects",
    ),
}


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    gateway = limit_address_space(start_module_gateway())
    post_body(gateway, SMALL_BODY)
    return gateway


def post_and_measure(gateway, body, path=NATIVE_PATH):
    """The status, the response's text, and the resident memory added as a multiple of the body."""
    # Resets the peak.
    Path(f"/proc/{gateway.process.pid}/clear_refs").write_text("5")
    before = read_memory(gateway, "VmRSS")
    response, text = post_body(gateway, body, path)
    return response.status, text, (read_memory(gateway, "VmHWM") - before) / len(body)


@pytest.mark.parametrize("shape", OVERSIZED_BODIES)
def test_too_many_values_are_refused_before_they_are_built(gateway, shape):
    path, build_fields, setting = OVERSIZED_BODIES[shape]
    body = f'{{"model":"demo/echo",{build_fields()}}}'.encode()

    status, text, multiple = post_and_measure(gateway, body, path)

    assert (status, f"limits.{setting}" in text) == (413, True), text
    assert multiple < 5


@pytest.mark.parametrize(
    "build_prompt",
    [lambda: "a" * 20 * MIB + "😀", lambda: build_array('{"a":[1,"\\"]"]}', 1_000_000)],
    ids=["an emoji widens the string", "a pasted JSON file"],
)
def test_a_huge_prompt_arrives_whole_within_eight_times_its_size(
    start_gateway, upstream, build_prompt
):
    # A new process, since memory that an earlier test has freed would hide the growth.
    gateway = limit_address_space(start_gateway())
    script = upstream.add_script(build_stream_body(APIS[0], TextSpec("Hi")))
    body = json.dumps({"model": script.model, "prompt": build_prompt()}).encode()

    status, _, multiple = post_and_measure(gateway, body)

    assert status == 200
    assert multiple < 8
    assert script.requests.pop().body["messages"][0]["content"][0]["text"] == build_prompt()


def test_100_000_messages_with_tool_calls_are_served(gateway, upstream):
    script, messages = upstream.add_script(build_stream_body(APIS[0], TextSpec("Hi"))), []
    for index in range(50_000):
        tool_call = {"type": "tool_use", "id": f"c{index}", "name": "read", "input": {"path": "a"}}
        result = {"type": "tool_result", "tool_use_id": f"c{index}", "content": "A line. " * 50}
        messages += (
            {"role": "assistant", "content": [tool_call]},
            {"role": "user", "content": [result]},
        )
    body = json.dumps({"model": script.model, "messages": messages}).encode()

    status, _, multiple = post_and_measure(gateway, body, "/v1/messages")

    assert status == 200
    assert multiple < 9
    assert script.requests.pop().body["messages"][-2]["content"][0]["id"] == "c49999"


def test_validation_stops_at_the_first_invalid_tool(gateway):
    tool = {"name": "a"} | {f"field{index}": 0 for index in range(900)}
    body = json.dumps({"model": "demo/echo", "prompt": "Hi", "tools": [tool] * 1000}).encode()

    response, text = post_body(gateway, body)

    assert (response.status, "`tools[0].field0` is not a known name" in text) == (400, True)


def test_a_session_stores_and_replays_huge_strings_unchanged(gateway, upstream):
    script, text = (
        upstream.add_script(build_stream_body(APIS[0], TextSpec("Hi"))),
        'é"\n😀' * 600_000,
    )
    options = {"model": script.model, "systemPrompt": text, "prompt": text, "compaction": False}
    create_response = gateway.http.post(
        "/v1/sessions", json=options | {"guard": {"files": {"a": text}}}
    )
    url = f"/v1/sessions/{create_response.json()['id']}"

    assert gateway.http.post(f"{url}/prompt", json={"prompt": "Go."}).status_code == 200

    provider_body = script.requests.pop().body
    assert (provider_body["system"], provider_body["messages"][0]["content"][0]["text"]) == (
        text,
        text,
    )
    assert gateway.http.get(url).json()["messages"][0] == {"role": "user", "content": text}
