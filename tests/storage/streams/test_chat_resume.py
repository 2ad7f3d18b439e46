"""Reconnecting to and stopping a chat's stream, in memory and across replicas."""

import pytest

from tests.support.resumable_streams import KEYS, TEXT, create_paused_script
from tests.support.server import find_free_port
from tests.support.ui_chat import (
    CHAT_PATH,
    build_chat_body,
    build_stream_path,
    build_ui_message,
    get_chunk_text,
    parse_chunks,
    start_and_disconnect,
)
from tests.support.upstream import wait_until


@pytest.fixture
def running_chat(replica_pair, upstream):
    """A chat of the user `ann` whose client has disconnected: its body, script and resume event."""
    script, resume_event = create_paused_script(upstream)
    body = build_chat_body(script.model, user="ann")
    body["id"] += "/with:separators"
    stream_id = start_and_disconnect(replica_pair.owner, body)
    yield body, script, resume_event, stream_id
    resume_event.set()


def _request_chat_stream(server, body, method="GET", **headers):
    return server.http.request(method, f"{build_stream_path(body)}?user=ann", headers=headers)


def _read_after(server, method, path, action, **options):
    """Calls `action` once the response has started, and returns the response's chunks."""
    with server.http.stream(method, path, **options) as response:
        action()
        response.read()
    return parse_chunks(response)


def test_a_reconnect_replays_a_running_stream_once(replica_pair, running_chat):
    body, script, resume_event, _ = running_chat
    path, headers = build_stream_path(body), {"x-streamweir-user": "ann"}

    chunks = _read_after(replica_pair.other, "GET", path, resume_event.set, headers=headers)

    assert (chunks[0]["type"], chunks[-1]["type"]) == ("start", "finish")
    assert (get_chunk_text(chunks), len(script.requests)) == (TEXT, 1)
    assert [_request_chat_stream(server, body).status_code for server in replica_pair] == [204, 204]


def test_a_stream_that_ended_without_a_reader_is_replayed(replica_pair, running_chat):
    body, script, resume_event, _ = running_chat
    resume_event.set()
    wait_until(lambda: script.requests[0].sent_bytes == sum(map(len, _list_frames(script))))

    assert _request_chat_stream(replica_pair.other, body, "HEAD").status_code == 200
    assert get_chunk_text(parse_chunks(_request_chat_stream(replica_pair.other, body))) == TEXT
    assert _request_chat_stream(replica_pair.owner, body).status_code == 204


def _list_frames(script):
    return [step for step in script.replies[0].steps if isinstance(step, bytes)]


def test_a_stop_aborts_the_provider_request(replica_pair, running_chat):
    body, script, _, _ = running_chat

    def stop_chat():
        assert _request_chat_stream(replica_pair.other, body, "DELETE").status_code == 204

    chunks = _read_after(
        replica_pair.owner, "GET", f"{build_stream_path(body)}?user=ann", stop_chat
    )

    assert chunks[-1]["type"] == "abort"
    assert script.requests[0].disconnect_event.wait(10)
    stop_chat()


@pytest.mark.parametrize(
    "headers", [{"x-api-key": KEYS["bob"]}, {"x-streamweir-user": "eve"}], ids=["key", "user"]
)
def test_a_chat_is_private_to_its_key_and_user(replica_pair, running_chat, headers):
    body, _, resume_event, _ = running_chat
    server = replica_pair.other

    assert _request_chat_stream(server, body, **headers).status_code == 204
    assert _request_chat_stream(server, body, "DELETE", **headers).status_code == 204
    parse_chunks(server.http.post(CHAT_PATH, json=body | {"model": "demo/echo"}, headers=headers))

    resume_event.set()
    assert get_chunk_text(parse_chunks(_request_chat_stream(server, body))) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_user_header_names_the_same_user_as_the_query(replica_pair, upstream, encoding):
    script, resume_event = create_paused_script(upstream)
    body, headers = build_chat_body(script.model), {"x-streamweir-user": "zoë".encode(encoding)}
    start_and_disconnect(replica_pair.owner, body, headers=headers)
    resume_event.set()

    response = replica_pair.other.http.get(build_stream_path(body), params={"user": "zoë"})

    assert get_chunk_text(parse_chunks(response)) == TEXT


def test_a_repeated_request_attaches_to_the_running_stream(replica_pair, running_chat):
    body, script, resume_event, _ = running_chat

    chunks = _read_after(replica_pair.other, "POST", CHAT_PATH, resume_event.set, json=body)

    assert (get_chunk_text(chunks), len(script.requests)) == (TEXT, 1)


@pytest.mark.parametrize(
    "fields",
    [{"messages": [build_ui_message("user", "Another.")]}, {"trigger": "regenerate-message"}],
    ids=["message", "regeneration"],
)
def test_a_new_request_replaces_the_running_stream(replica_pair, running_chat, fields):
    body, script, resume_event, _ = running_chat

    stream_id = start_and_disconnect(replica_pair.other, body | fields)

    assert script.requests[0].disconnect_event.wait(10)
    resume_event.set()
    response = _request_chat_stream(replica_pair.owner, body)
    assert response.headers["x-stream-id"] == stream_id
    assert (get_chunk_text(parse_chunks(response)), len(script.requests)) == (TEXT, 2)


def test_another_tool_result_does_not_attach_to_the_running_stream(replica_pair, upstream):
    (script, _), body = create_paused_script(upstream), build_chat_body("unset")
    part = {"type": "tool-f", "toolCallId": "c", "state": "output-available", "input": {}}

    for server, output in zip(replica_pair, "ab", strict=True):
        messages = [*body["messages"], build_ui_message("assistant", part | {"output": output})]
        start_and_disconnect(server, body | {"model": script.model, "messages": messages})

    assert len(script.requests) == 2
    assert replica_pair.owner.http.delete(build_stream_path(body)).status_code == 204


def test_the_native_routes_only_cancel_a_chat_stream(replica_pair, running_chat):
    body, _, _, stream_id = running_chat
    http = replica_pair.other.http

    assert http.get(f"/v1/stream?id={stream_id}").status_code == 400
    assert http.get(f"/v1/streams/{stream_id}").status_code == 400
    assert http.delete(f"/v1/streams/{stream_id}").status_code == 204
    assert parse_chunks(_request_chat_stream(replica_pair.other, body))[-1]["type"] == "abort"


def test_a_restart_keeps_which_chats_were_delivered(start_gateway, upstream):
    config = "[timeouts]\nresume_grace = 0.05"
    server = start_gateway(config, port=find_free_port())
    script, _ = create_paused_script(upstream)
    abandoned_body, delivered_body = build_chat_body(script.model), build_chat_body("demo/echo")
    start_and_disconnect(server, abandoned_body)
    parse_chunks(server.http.post(CHAT_PATH, json=delivered_body))
    assert script.requests[0].disconnect_event.wait(10)
    server.stop()

    server = start_gateway(config, home=server.home, port=server.port)

    assert server.http.get(build_stream_path(delivered_body)).status_code == 204
    chunks = parse_chunks(server.http.get(build_stream_path(abandoned_body)))
    assert get_chunk_text(chunks) == "wörd 0\n"
    assert "timeouts.resume_grace" in chunks[-2]["errorText"]
