"""Stored sessions after a crash or a suspension, and with several replicas."""

import itertools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest

from tests.support.response_builders import TextSpec, build_frames
from tests.support.session_client import (
    API,
    LOOKUP_TOOL,
    SessionClient,
    assert_calls_have_results,
    build_blocks_body,
    build_call_spec,
    build_text_body,
    get_content_text,
    get_error_message,
    parse_run,
)
from tests.support.upstream import HANG, Reply, wait_until

STALLED_REPLY = Reply(*build_frames(API, TextSpec("Part"))[:3], HANG)


def create_tool_calling_model():
    """The model calls MCP tools in every turn, until a prompt contains `Finish.`"""
    call_counter = itertools.count()

    def build_reply(received):
        if "Finish." in str(received.body["messages"][-1]):
            return build_text_body("Finished")
        calls = [
            build_call_spec(name, f"c{next(call_counter)}", a=1, b=2)
            for name in ("add", "unknown", "add")
        ]
        return Reply(
            *(
                step
                for part in build_frames(API, TextSpec("a", "b"), *calls)
                for step in (part, 0.002)
            )
        )

    return build_reply


def test_published_messages_survive_sigkill(start_gateway, upstream, database_url, mcp_config):
    rng, script = random.Random(8), upstream.add_script(create_tool_calling_model())
    server = start_gateway(mcp_config, STREAMWEIR_DATABASE_URL=database_url)
    options = {"mcpServers": ["web"], "maxTurns": 10_000}
    sessions = [SessionClient.create(server, script.model, **options) for _ in range(6)]

    def read_ended_messages(session, count, ready):
        ended_messages = []
        with suppress(httpx2.TransportError), session.open_run() as reader:
            for number, (_, event) in enumerate(reader.frames, 1):
                ended_messages += [event["message"]] if event["type"] == "message_end" else []
                if number == count:
                    ready.set()
        return ended_messages

    # Each SIGKILL interrupts six runs, each after a random number of events.
    for _ in range(2):
        message_counts = [len(session.fetch_view()["messages"]) for session in sessions]
        with ThreadPoolExecutor(len(sessions)) as pool:
            futures = []
            for session in sessions:
                ready = threading.Event()
                futures.append(pool.submit(read_ended_messages, session, rng.randint(1, 60), ready))
                ready.wait(60)
            server.process.kill()
            server.process.wait()
        server = start_gateway(mcp_config, STREAMWEIR_DATABASE_URL=database_url)
        sessions = [session.bind_to_server(server) for session in sessions]
        for session, start, future in zip(sessions, message_counts, futures, strict=True):
            view, ended_messages = session.fetch_view(), future.result()
            assert ended_messages
            assert view["messages"][start : start + len(ended_messages)] == ended_messages
            assert (view["status"], view["lastRun"]["status"]) == ("idle", "failed")
            assert_calls_have_results(view)
            assert session.send_prompt("Finish.").status == "completed"


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def replicas(request, start_module_gateway, tmp_path_factory):
    if request.param == "sqlite":
        database_url = f"sqlite:///{tmp_path_factory.mktemp('replicas')}/test.db"
    else:
        database_url = request.getfixturevalue("postgres").create_database()
    config = "[sessions]\nlease = 3"
    return [start_module_gateway(config, STREAMWEIR_DATABASE_URL=database_url) for _ in range(2)]


def test_replicas_share_one_run_at_a_time(replicas, upstream):
    local, remote = replicas
    may_continue, frames_to_send = threading.Event(), build_frames(API, TextSpec("one ", "two"))
    script = upstream.add_script(
        Reply(*frames_to_send[:3], may_continue, *frames_to_send[3:]),
        build_text_body("Next"),
        build_text_body("Last"),
        STALLED_REPLY,
    )
    session = SessionClient.create(local, script.model)
    remote_session = session.bind_to_server(remote)

    with session.open_run() as reader:
        script.wait_for_request()
        get_error_message(remote_session.post("prompt", prompt="Me too"), 409)
        for mode in ("followUp", "steer"):
            assert remote_session.post("prompt", prompt=mode, mode=mode).status_code == 202
        assert len(remote_session.fetch_view()["queued"]) == 2
        # Longer than the lease, which therefore has to be renewed.
        assert not script.requests[0].disconnect_event.wait(4)
        assert remote_session.fetch_view()["status"] == "running"
        may_continue.set()
        transcript = [get_content_text(message) for message in reader.read_to_end().messages]
    assert transcript == ["Go.", "one two", "steer", "Next", "followUp", "Last"]

    with session.open_run() as reader:
        script.wait_for_request(4)
        remote_session.post("prompt", prompt="Kept", mode="followUp")
        assert remote_session.post("abort").status_code == 204
        assert remote_session.fetch_view()["status"] == "idle"
        assert reader.read_to_end().status == "aborted"
    assert remote_session.fetch_transcript()[-1] == ("user", "Kept")


def test_concurrent_queued_prompts_are_stored_exactly_once(replicas, upstream):
    session = SessionClient.create(
        replicas[0], upstream.add_script(build_text_body("Ok")).model, maxTurns=1000
    )

    def send_queued_prompt(number):
        mode = ("steer", "followUp")[number % 3 % 2]
        response = session.bind_to_server(replicas[number % 2]).post(
            "prompt", prompt=f"m{number}", mode=mode
        )
        assert response.status_code == 202 or parse_run(response).status == "completed"

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(send_queued_prompt, range(60)))

    transcript = session.fetch_transcript()
    assert sorted(text for role, text in transcript if role == "user") == sorted(
        f"m{n}" for n in range(60)
    )
    assert transcript[-1] == ("assistant", "Ok")


def test_replica_with_expired_lease_cannot_append(replicas, upstream):
    stale, fresh = replicas
    may_continue, frames_to_send = threading.Event(), build_frames(API, TextSpec("Stale"))
    script = upstream.add_script(
        Reply(*frames_to_send[:3], may_continue, *frames_to_send[3:]), build_text_body("Fresh")
    )
    session = SessionClient.create(stale, script.model)

    with session.open_run() as reader:
        reader.read_until("message_update", 2)
        session.post("prompt", prompt="Waiting", mode="followUp")
        wait_until(lambda: try_suspend_outside_transaction(stale, session.bind_to_server(fresh)))
        try:
            wait_until(lambda: session.bind_to_server(fresh).fetch_view()["status"] == "idle")
            session.bind_to_server(fresh).send_prompt("Again")
            may_continue.set()
        finally:
            stale.process.send_signal(signal.SIGCONT)
        events = [event for _, event in reader.frames]

    assert events[-1]["status"] == "failed"
    assert "message_end" not in [event["type"] for event in events]
    assert [text for _, text in session.fetch_transcript()] == ["Go.", "Waiting", "Again", "Fresh"]


def try_suspend_outside_transaction(server, session):
    """A replica that is suspended while it holds a lock would block the other replica."""
    server.process.send_signal(signal.SIGSTOP)
    try:
        session.http.post(f"{session.path}/compact", timeout=2)
    except httpx2.TimeoutException:
        server.process.send_signal(signal.SIGCONT)
        return False
    return True


def test_pending_calls_survive_sigkill_and_drain_stores_partial_message(start_gateway, upstream):
    config = "[timeouts]\ndrain = 0"
    script = upstream.add_script(
        build_blocks_body(build_call_spec("lookup", "a", query="")),
        build_text_body("Thanks"),
        STALLED_REPLY,
    )
    server = start_gateway(config)
    session = SessionClient.create(server, script.model, tools=[LOOKUP_TOOL])
    session.send_prompt()
    server.process.kill()
    server.process.wait()

    session = session.bind_to_server(server := start_gateway(config, home=server.home))
    assert session.send_tool_results({"a": "found"}).status == "completed"
    with session.open_run() as reader:
        reader.read_until("message_update", 2)
        server.process.terminate()
        assert reader.read_to_end().end_event["error"]["code"] == "unavailable"
    server.process.wait()

    assert session.bind_to_server(start_gateway(home=server.home)).fetch_transcript()[-1] == (
        "assistant",
        "Part",
    )


def test_run_is_read_steered_and_deleted_from_another_replica(
    start_gateway, upstream, redis, mcp_config, tmp_path
):
    shared_variables = {
        "STREAMWEIR_VALKEY_URL": redis.url,
        "STREAMWEIR_DATABASE_URL": f"sqlite:///{tmp_path}/db",
    }
    local, remote = (start_gateway(mcp_config, **shared_variables) for _ in range(2))
    script = upstream.add_script(
        build_blocks_body(build_call_spec("hang", "a", status_file=str(tmp_path / "status"))),
        build_text_body("Turned"),
    )
    session = SessionClient.create(local, script.model, mcpServers=["web"])

    with session.open_run() as reader:
        reader.read_until("tool_execution_start")
        url = (
            session.bind_to_server(remote).post("prompt", prompt="Turn", mode="steer").json()["url"]
        )
        run = reader.read_to_end()

    assert parse_run(remote.http.get(url)) == run
    assert (run.status, run.streamed_text[-6:]) == ("completed", "Turned")
    remote.http.delete(session.path)
    wait_until(lambda: {replica.http.get(url).status_code for replica in (local, remote)} == {404})
