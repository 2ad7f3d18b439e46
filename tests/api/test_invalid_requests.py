import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.server import parse_events
from tests.support.upstream import APIS

VALID_BODY = {"model": "demo/echo", "prompt": "Hi"}


def build_message_body(content, role="user", **fields):
    return {"model": "demo/echo", "messages": [{"role": role, "content": content, **fields}]}


def post_invalid_body(gateway, body, path="/v1/stream"):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = gateway.http.post(path, content=content)
    return response.status_code, response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b"", "is empty"),
        (b"model=demo/echo", "not JSON"),
        (b'{"model": "demo/echo", "prompt": "\xe9"}', "UTF-8"),
        ({**VALID_BODY, "reasoning": "hihg"}, "Did you mean `high`?"),
        (b"[]", "must be an object"),
        ({"prompt": "Hi"}, "`model` is required"),
        ({"model": "demo/echo"}, "give a `prompt`, `messages` or both"),
        (
            {**VALID_BODY, "temprature": 1},
            "`temprature` is not a known name. Did you mean `temperature`?",
        ),
        ({**VALID_BODY, "system": "Be brief."}, "Did you mean `systemPrompt`?"),
        ({**VALID_BODY, "maxTokens": 1, "max_tokens": 2}, "given twice"),
        ({**VALID_BODY, "maxTokens": True}, "`maxTokens` is not usable: give a number"),
        ({**VALID_BODY, "coalesceMs": 1001}, "`coalesceMs` should be less than or equal to 1000"),
        ({**VALID_BODY, "reasoning": "hard"}, "`reasoning` should be 'off', 'minimal'"),
        ({**VALID_BODY, "toolChoice": "any"}, "`toolChoice` should be 'auto'"),
        ({**VALID_BODY, "toolChoice": {"name": "go"}}, "not in `tools`"),
        (
            {**VALID_BODY, "tools": [{"name": "go", "input_schema": {}}]},
            "Did you mean `parameters`?",
        ),
        (build_message_body("Hi", "tool"), "`messages[0]` has an unknown `role`, 'tool'"),
        (build_message_body("Hi", "toolResult", toolCalId="1"), "Did you mean `toolCallId`?"),
        (
            build_message_body(7),
            "`messages[0].content` should be a valid string. Or it should be a valid list",
        ),
        (
            build_message_body([{"type": "text", "txt": "Hi"}]),
            "`messages[0].content[0].text` is required",
        ),
        (
            build_message_body([{"type": "text", "text": 7}]),
            "`messages[0].content[0].text` should be a valid s",
        ),
        (
            build_message_body([{"type": "image", "mimeType": "image/png"}]),
            "either `data` (base64) or `url`",
        ),
        (b'{"outputSchema":' + b"[" * 128 + b"]" * 128 + b"}", "limits.json_depth"),
        (b"[" * 1_000_000, "limits.json_depth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_a_400_that_names_the_cause(gateway, body, expected_text):
    status, message = post_invalid_body(gateway, body)

    assert status == 400
    assert expected_text in message


@pytest.mark.parametrize(
    ("model", "expected_text"),
    [
        ("anthropic/claude-sonnet-5-6", "ANTHROPIC_API_KEY"),
        ("antropic/claude-sonnet-5-6", "Did you mean `anthropic`?"),
        ("vllm/any", "VLLM_BASE_URL"),
        ("demo/eco", "Did you mean `echo`?"),
        ("demo", "`demo/MODEL`"),
        ("smart", "Providers here: "),
    ],
)
def test_an_unknown_model_is_a_404_that_names_the_fix(gateway, model, expected_text):
    status, message = post_invalid_body(gateway, {**VALID_BODY, "model": model})

    assert status == 404
    assert expected_text in message


def test_each_limit_accepts_its_maximum_and_is_named_when_exceeded(start_gateway):
    gateway = start_gateway('[limits]\nrequest_bytes = "2 KiB"\nmessages = 2\ntools = 1')
    user_message, tool = {"role": "user", "content": "Hi"}, {"name": "go"}
    body_at_limit = (
        json.dumps({**VALID_BODY, "messages": [user_message] * 2, "tools": [tool]})
        .ljust(2048)
        .encode()
    )

    assert gateway.http.post("/v1/complete", content=body_at_limit).status_code == 200
    for body, limit in (
        (body_at_limit + b" ", "request_bytes"),
        ({**VALID_BODY, "messages": [user_message] * 3}, "messages"),
        ({**VALID_BODY, "tools": [tool] * 2}, "tools"),
    ):
        status, message = post_invalid_body(gateway, body)
        assert (status, f"limits.{limit}" in message) == (413, True)
    assert gateway.http.post("/v1/stream", content=iter([b" " * 1000] * 9)).status_code == 413


@pytest.mark.parametrize(
    "body",
    [
        b'\xef\xbb\xbf{"model": "demo/echo",\r\n"prompt": "Hi \\ud83d"}\r\n',
        b'{"model": "demo/echo", "prompt": "Hi \\ufffd", "max_tokens": 9.0, "format": null}',
        b'{"model": "demo/echo", "prompt": "Hi \\ufffd", "maxTokens": "9", "top_p": null}',
        b'{"model": " demo/echo ", "prompt": "Hi \\ufffd there", "stop": " there"}',
    ],
)
def test_common_body_variations_are_accepted_with_any_content_type(gateway, body):
    headers = {"content-type": "application/x-www-form-urlencoded"}

    response = gateway.http.post("/v1/complete", content=body, headers=headers)

    assert get_message_text(response.json()) == "Hi \ufffd"


def test_a_body_with_very_many_errors_gets_the_error_count(gateway):
    body = VALID_BODY | {f"name{number}": 1 for number in range(20_000)}

    assert post_invalid_body(gateway, body) == (
        400,
        "The request has 20000 unknown names or wrong values.",
    )


def test_a_field_in_the_query_of_a_post_is_not_silently_dropped(gateway):
    assert post_invalid_body(gateway, VALID_BODY, "/v1/stream?maxTokens=1")[0] == 400


def test_event_source_gets_a_rejection_as_events_and_then_a_204(gateway):
    url, headers = "/v1/stream?model=nowhere/x&prompt=Hi", {"accept": "text/event-stream"}

    response = gateway.http.get(url, headers=headers)
    last_id = response.text.rpartition("id: ")[2].partition("\n")[0]

    assert assert_event_grammar(parse_events(response.content))["error"]["code"] == "not_found"
    assert gateway.http.get(url, headers={**headers, "last-event-id": last_id}).status_code == 204
    assert gateway.http.get(url).status_code == 404


@pytest.mark.parametrize("last_id", ["gone:3", "nonsense"])
def test_neither_last_event_id_nor_head_starts_a_generation(gateway, upstream, last_id):
    script = upstream.add_script(build_stream_body(APIS[0], TextSpec("Hi")))
    url, headers = f"/v1/stream?model={script.model}&prompt=Hi", {"last-event-id": last_id}

    assert gateway.post(script.model, headers=headers).status_code == 404
    assert gateway.http.get(url, headers=headers).status_code == 404
    assert gateway.http.head(url).status_code == 405
    assert not script.requests


def test_a_url_over_the_parser_limit_names_the_limit(gateway):
    with closing(HTTPConnection("127.0.0.1", gateway.port)) as connection:
        connection.request("GET", "/v1/stream?model=demo/echo&prompt=" + "a" * 70_000)
        response = connection.getresponse()

        assert (response.status, b"64 KiB" in response.read()) == (400, True)
