import asyncio
import copy
import json
import pickle
import subprocess
import sys
import threading

import anyio
import pytest

from streamweir.client import (
    AsyncClient,
    Client,
    ConnectionFailedError,
    RefusedError,
    ResponseError,
    StreamweirError,
)
from streamweir.stream import Done, TextDelta, ToolResultMessage, UserMessage
from tests.support.fault_proxy import ConnectionFault
from tests.support.grammar import assert_event_grammar
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
)
from tests.support.server import find_free_port
from tests.support.upstream import HANG, Reply, build_error_reply, wait_until

API = "anthropic-messages"
KEY = "client-key-0123456789abcdef"
WORDS = [f"wörd{index} " for index in range(30)]


@pytest.fixture
def multi_delta_script(upstream):
    return upstream.add_script(build_stream_body(API, TextSpec(*WORDS)))


@pytest.fixture
def hanging_script(upstream):
    return upstream.add_script(Reply(*build_frames(API, TextSpec("Half"))[:3], HANG))


@pytest.fixture(scope="module")
def pinging_gateway(start_module_gateway):
    return start_module_gateway("[timeouts]\nping = 0.05")


@pytest.fixture(scope="module")
def keyed_gateway(start_module_gateway):
    return start_module_gateway(STREAMWEIR_API_KEY=KEY)


def read_first_text_delta(stream):
    while stream.next().type != "text_delta":
        pass


def to_json_values(events):
    return [json.loads(event.to_json()) for event in events]


def test_events_are_typed_and_message_accumulates(client, upstream):
    blocks = (
        ThinkingSpec("Hm.", signature="sig"),
        TextSpec("a", "b"),
        ToolCallSpec("look", '{"x"', ":1}"),
    )
    script, events, texts = upstream.add_script(build_stream_body(API, *blocks)), [], []
    with client.stream(script.model, "Go.", coalesce_ms=0) as stream:
        for event in stream:
            events.append(event)
            texts += [stream.text] * isinstance(event, TextDelta)
    assert_event_grammar(to_json_values(events))
    assert texts == ["a", "ab"]
    assert isinstance(events[-1], Done)
    assert stream.result() == stream.message == events[-1].message
    assert (stream.id, stream.error) == (events[0].id, None)


def test_result_can_be_resent_with_function_tool(client):
    def shout(text: str):
        """Says it loudly."""

    user_message = UserMessage(content="hi")
    message = client.complete("demo/tools", messages=[user_message], tools=[shout], max_tokens=None)
    call = message.content[-1]
    assert (call.name, call.arguments) == ("shout", {"text": "hi"})
    messages = [user_message, message, ToolResultMessage(tool_call_id=call.id, content="HI \udc80")]
    reply = client.complete("demo/tools", messages=messages, tools=[shout])
    assert reply.content[0].text == "The tool answered: HI \ufffd"


def test_failed_response_is_a_result_but_raises_from_texts_and_complete(client):
    stream = client.stream("demo/fail", "Go.")
    assert stream.result().stop_reason == "error"
    assert stream.error.code == "upstream_disconnected"
    with pytest.raises(ResponseError):
        list(client.stream("demo/fail", "Go.").texts())
    with pytest.raises(ResponseError) as raised:
        client.complete("demo/fail", "Go.")
    assert pickle.loads(pickle.dumps(raised.value)).message.content == stream.message.content


def test_refused_error_carries_status_and_code(client):
    with pytest.raises(RefusedError, match="maxTokens") as raised:
        client.complete("demo/echo", "Go.", max_tokns=5)
    assert (raised.value.status, raised.value.error.code) == (400, "invalid_request")


def test_refused_stream_raises_same_error_on_every_read(client):
    stream = client.stream("demo/echo", "Go.", max_tokns=5)
    for _ in range(2):
        with pytest.raises(RefusedError, match="maxTokens"):
            stream.result()


@pytest.mark.parametrize("step", [211, 467])
def test_disconnects_at_any_byte_deliver_each_event_once(
    create_client, start_fault_proxy, multi_delta_script, step
):
    proxy = start_fault_proxy(*(ConnectionFault(offset) for offset in range(0, 1500, step)))
    events = list(create_client(proxy.url).stream(multi_delta_script.model, "Go.", coalesce_ms=0))
    assert_event_grammar(to_json_values(events))
    assert [event.delta for event in events if event.type == "text_delta"] == WORDS
    assert proxy.connection_count > 3
    assert len(multi_delta_script.requests) == 1


@pytest.mark.parametrize("fault_position", [0, b"\r\n\r\n", b'"delta":"w\xc3', b'rd3 "}\n'])
def test_disconnect_starts_no_second_generation(
    create_client, start_fault_proxy, multi_delta_script, fault_position
):
    proxy = start_fault_proxy(ConnectionFault(fault_position))
    assert (
        list(
            create_client(proxy.url).stream(multi_delta_script.model, "Go.", coalesce_ms=0).texts()
        )
        == WORDS
    )
    assert (proxy.connection_count, len(multi_delta_script.requests)) == (2, 1)


def test_idle_connection_is_replaced_and_pings_keep_connection_open(
    create_client, start_fault_proxy, upstream, pinging_gateway
):
    head, tail = (
        build_frames(API, TextSpec("a", "b"))[:3],
        build_frames(API, TextSpec("a", "b"))[3:],
    )
    script = upstream.add_script(Reply(*head, 2.5, *tail))
    proxy = start_fault_proxy(
        ConnectionFault(b"text_start", is_silent=True), target=pinging_gateway
    )
    message = create_client(proxy.url, idle_timeout=1).complete(script.model, "Go.")
    assert message.content[0].text == "ab"
    assert (proxy.connection_count, len(script.requests)) == (2, 1)


def test_repeatedly_truncated_frame_raises_after_resume_timeout(
    create_client, start_fault_proxy, multi_delta_script
):
    proxy = start_fault_proxy(*[ConnectionFault(b'"type":"do')] * 100)
    stream = create_client(proxy.url, resume_timeout=0.5).stream(multi_delta_script.model, "Go.")
    with pytest.raises(ConnectionFailedError, match="not be resumed") as raised:
        stream.result()
    assert stream.text == "".join(WORDS)
    assert raised.value.was_sent


def test_non_resumable_request_is_not_repeated(create_client, start_fault_proxy, hanging_script):
    proxy = start_fault_proxy(ConnectionFault(b"Half"))
    with pytest.raises(ConnectionFailedError):
        create_client(proxy.url).complete(hanging_script.model, "Go.", resumable=False)
    assert b"idempotency" not in proxy.request_bytes
    assert proxy.request_bytes.count(b"POST") == 1


def start_mock_gateway(upstream, *replies):
    """Returns the URL of a mock gateway that serves `replies` at `/v1/stream`, and its script."""
    prefix = f"/mock-gateway-{len(upstream.scripts)}"
    return upstream.url + prefix, upstream.add_script(*replies, name=f"{prefix}/v1/stream")


def build_sse_reply(*events):
    lines = (f"id: s:{index}\ndata: {json.dumps(event)}\n\n" for index, event in enumerate(events))
    return Reply("".join(lines).encode(), headers={"x-stream-id": "s"})


START = {"type": "start", "id": "s", "model": "m"}
NOT_FOUND_BODY = {"error": {"code": "not_found", "message": "Gone.", "retryable": False}}


def test_unknown_types_blocks_and_fields_are_ignored(create_client, upstream, gateway):
    done = gateway.fetch_events("demo/echo")[-1]
    done["message"]["content"].insert(0, {"type": "hologram"})
    done["message"]["usage"]["joules"] = 3
    url, _ = start_mock_gateway(
        upstream, build_sse_reply({**START, "mood": 1}, {"type": "hologram_start"}, done)
    )
    stream = create_client(url).stream("m", "Go.")
    assert [event.type for event in stream] == ["start", "done"]
    assert stream.text == "Hello."


@pytest.mark.parametrize("model", ["demo/echo", "demo/fail"])
def test_unknown_reason_or_code_is_preserved(create_client, upstream, gateway, model):
    end = gateway.fetch_events(model)[-1]
    end["reason"] = end["message"]["stopReason"] = "paused"
    end.get("error", {})["code"] = "eclipse"
    newer = copy.deepcopy(end)
    newer["message"]["content"].append({"type": "hologram"})
    url, _ = start_mock_gateway(upstream, build_sse_reply(START, newer))
    stream = create_client(url).stream("m", "Go.")
    assert to_json_values(stream) == [START, end]
    assert stream.result().stop_reason == "paused"


def test_unknown_enum_value_is_preserved_in_error_body_and_model_list(
    create_client, upstream, gateway
):
    url, _ = start_mock_gateway(
        upstream, build_error_reply(418, {"error": {**NOT_FOUND_BODY["error"], "code": "eclipse"}})
    )
    with pytest.raises(RefusedError, match="Gone") as raised:
        create_client(url).complete("m", "Go.")
    assert raised.value.error.code == "eclipse"

    models = gateway.http.get("/v1/models").json()
    models["data"][0]["inputs"] = ["text", "smell"]
    upstream.add_script(
        build_error_reply(200, models), name=f"{url.removeprefix(upstream.url)}/v1/models"
    )
    assert create_client(url).models()[0].inputs == ["text", "smell"]


def test_temporarily_unavailable_gateway_is_retried(create_client, upstream, gateway):
    unavailable_reply = build_error_reply(
        503, {"error": {**NOT_FOUND_BODY["error"], "code": "unavailable", "retryable": True}}
    )
    done = build_sse_reply(gateway.fetch_events("demo/echo")[-1])
    url, _ = start_mock_gateway(
        upstream, build_sse_reply(START), Reply(b": Draining.\n\n"), unavailable_reply, done
    )
    assert create_client(url).complete("m", "Go.").content[0].text == "Hello."


@pytest.mark.parametrize(
    ("resume_reply", "expected_message"),
    [
        (Reply(status=204), "before its last event"),
        (Reply(), "before its last event"),
        (Reply(b": Draining.\n\n"), "before its last event"),
        (build_error_reply(404, NOT_FOUND_BODY), "Gone"),
        (build_error_reply(502, b"<html>"), "status 502"),
        (Reply(b"<html>", headers={"content-type": "text/html"}), "event stream"),
        (Reply(b"data: {\n\n"), "cannot be read"),
    ],
)
def test_stream_without_terminal_event_raises(
    create_client, upstream, resume_reply, expected_message
):
    url, script = start_mock_gateway(upstream, build_sse_reply(START), resume_reply)
    with pytest.raises(StreamweirError, match=expected_message):
        create_client(url, resume_timeout=0.2).stream("m", "Go.").result()
    first, *resumed = script.requests
    assert first.method == "POST"
    assert {(request.method, request.headers["last-event-id"]) for request in resumed} == {
        ("GET", "s:0")
    }


def test_unreachable_gateway_raises_immediately(create_client):
    with pytest.raises(ConnectionFailedError, match="Cannot reach") as raised:
        create_client(f"127.0.0.1:{find_free_port()}", resume_timeout=3600).complete(
            "demo/echo", "Go."
        )
    assert not raised.value.was_sent


def test_cancel_produces_aborted_message(client, hanging_script):
    with client.stream(hanging_script.model, "Go.") as stream:
        read_first_text_delta(stream)
        stream.cancel()
        assert list(stream.texts()) == []
    assert (stream.result().stop_reason, stream.text) == ("aborted", "Half")


def test_stream_cancelled_before_start_sends_no_request(client, hanging_script):
    stream = client.stream(hanging_script.model, "Go.")
    stream.cancel()
    with pytest.raises(StreamweirError, match="before it started"):
        stream.result()
    assert not hanging_script.requests


@pytest.mark.parametrize("exit_method", ["with", "break", "client"])
def test_early_exit_cancels_generation(client, hanging_script, exit_method):
    stream = client.stream(hanging_script.model, "Go.")
    if exit_method == "with":
        with stream:
            read_first_text_delta(stream)
    elif exit_method == "break":
        for event in stream:
            if event.type == "text_delta":
                break
    else:
        read_first_text_delta(stream)
        client.close()
    assert hanging_script.requests[0].disconnect_event.wait(15)
    if exit_method != "client":
        assert stream.result().stop_reason == "aborted"


def test_another_thread_can_cancel(gateway, hanging_script):
    with Client(gateway.url) as client, client.stream(hanging_script.model, "Go.") as stream:
        threading.Timer(0.1, stream.cancel).start()
        assert stream.result().stop_reason == "aborted"


def test_client_close_ends_read_in_another_task_or_thread(gateway, hanging_script):
    async def main():
        client, blocking = AsyncClient(gateway.url), Client(gateway.url)
        streams = [
            each_client.stream(hanging_script.model, "Go.") for each_client in (client, blocking)
        ]
        reads = [streams[0].result(), asyncio.to_thread(streams[1].result)]
        outcomes = asyncio.gather(*reads, return_exceptions=True)
        await asyncio.to_thread(wait_until, lambda: all(stream.text for stream in streams))
        await client.close()
        blocking.close()
        return await outcomes

    for outcome in asyncio.run(main()):
        is_raised = isinstance(outcome, StreamweirError)
        assert (outcome.error.code if is_raised else outcome.stop_reason) == "aborted"
    assert all(request.disconnect_event.wait(15) for request in hanging_script.requests)


@pytest.mark.parametrize("has_reply", [True, False])
@pytest.mark.parametrize("library", ["asyncio", "anyio"])
def test_cancelled_task_cancels_generation(start_fault_proxy, hanging_script, library, has_reply):
    proxy = (
        start_fault_proxy() if has_reply else start_fault_proxy(ConnectionFault(0, is_silent=True))
    )

    async def main():
        client = AsyncClient(proxy.url)
        if library == "asyncio":
            task = asyncio.create_task(client.complete(hanging_script.model, "Go."))
            await asyncio.to_thread(hanging_script.wait_for_request)
            task.cancel()
            await asyncio.wait([task])
        else:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.complete, hanging_script.model, "Go.")
                await asyncio.to_thread(hanging_script.wait_for_request)
                tasks.cancel_scope.cancel()
        assert hanging_script.requests[0].disconnect_event.wait(15)
        await client.close()

    asyncio.run(main())
    assert len(hanging_script.requests) == 1


def test_closing_attached_stream_does_not_cancel_it(client, gateway, upstream):
    release, frames = threading.Event(), build_frames(API, TextSpec("a", "b"))
    script = upstream.add_script(Reply(*frames[:3], release, *frames[3:]))
    created = client.create_stream(script.model, "Go.")
    with client.attach(created.id) as stream:
        read_first_text_delta(stream)
    release.set()
    assert b'"type":"done"' in gateway.http.get(created.url).content


def test_sequential_streams_reuse_one_connection(
    create_client, start_fault_proxy, multi_delta_script
):
    client = create_client((proxy := start_fault_proxy()).url)
    for _ in range(3):
        client.complete(multi_delta_script.model, "Go.")
    assert (proxy.connection_count, len(multi_delta_script.requests)) == (1, 3)


def test_api_key_is_sent_only_in_header(
    create_client, start_fault_proxy, keyed_gateway, monkeypatch
):
    proxy = start_fault_proxy(ConnectionFault(b"text_start"), target=keyed_gateway)
    monkeypatch.setenv("STREAMWEIR_API_KEY", f"{KEY}\n")
    monkeypatch.setenv("STREAMWEIR_URL", f"{proxy.url}/v1/")
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{find_free_port()}")
    request_count = keyed_gateway.http.get("/v1/usage", headers={"x-api-key": KEY}).json()["total"][
        "requests"
    ]
    assert create_client().complete("demo/echo", "Go.").stop_reason == "stop"
    assert (
        proxy.request_bytes.count(KEY.encode())
        == proxy.request_bytes.count(f"Bearer {KEY}\r".encode())
        == 2
    )
    assert "demo/echo" in [model.id for model in create_client().models()]
    assert wait_until(lambda: create_client().usage().total.requests - request_count) == 1
    with pytest.raises(RefusedError) as raised:
        create_client(api_key="wrong").models()
    assert raised.value.status == 401


@pytest.mark.parametrize(
    "arguments",
    [
        ("http://me:secret@127.0.0.1",),
        ("http://127.0.0.1?key=secret",),
        ("ftp://secret",),
        ("http://127.0.0.1:secret",),
        ("127.0.0.1", "secret\nkey"),
    ],
)
def test_invalid_url_or_key_raises_without_quoting_it(arguments):
    with pytest.raises(ValueError, match=r"URL|key") as raised:
        Client(*arguments)
    assert "secret" not in str(raised.value)


def test_blocking_client_works_inside_event_loop(gateway):
    async def main():
        with Client(gateway.url) as client:
            return client.complete("demo/echo", "Hi.")

    assert asyncio.run(main()).content[0].text == "Hi."


def test_hundred_thousand_deltas_accumulate(gateway, upstream):
    script = upstream.add_script(build_stream_body(API, TextSpec(*["ab "] * 100_000)))
    with Client(gateway.url) as client, client.stream(script.model, "Go.", coalesce_ms=0) as stream:
        assert [stream.next().type for _ in range(100_002)][-1] == "text_delta"
        assert stream.text == "ab " * 100_000


def test_importing_client_loads_no_server_modules():
    code = "import sys, streamweir.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("streamweir.")}
    assert packages == {"client", "stream"}
