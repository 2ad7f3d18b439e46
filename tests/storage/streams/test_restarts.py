"""A single gateway without Valkey keeps its streams and idempotency records across a restart."""

import stat

import pytest

from tests.storage.streams.conftest import KEYS_TOML
from tests.support.grammar import assert_event_grammar
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.resumable_streams import (
    API,
    KEYS,
    create_paused_script,
    create_stream,
    extract_events,
    fetch_stream_status,
    read_frames,
    request_stream,
)
from tests.support.server import find_free_port
from tests.support.session_client import SessionClient
from tests.support.upstream import wait_until

DATA_DIRECTORY = ".local/share/streamweir"


def stop_gateway(server):
    server.process.terminate()
    assert server.process.wait(60) == 0


def is_on_disk(directory, text):
    try:
        return any(text.encode() in path.read_bytes() for path in directory.rglob("*.streams"))
    except FileNotFoundError:
        return is_on_disk(directory, text)


def create_finished_stream(server, upstream, text):
    stream = create_stream(server, upstream.add_script(build_stream_body(API, TextSpec(text))))
    read_frames(server, stream["url"])
    return stream


def create_finished_run(server, upstream, text):
    session = SessionClient.create(
        server, upstream.add_script(build_stream_body(API, TextSpec(text))).model
    )
    session.send_prompt()
    return session, session.fetch_view()["lastRun"]["url"]


def test_streams_and_idempotency_keys_survive_restarts_and_a_later_crash(start_gateway, upstream):
    def start_with_keys(home=None):
        server = start_gateway(f"[timeouts]\ndrain = 3\n{KEYS_TOML}", home=home)
        server.http.headers["x-api-key"] = KEYS["alice"]
        return server

    server = start_with_keys()
    finished_script = upstream.add_script(
        build_stream_body(API, TextSpec("Grüße\n", "\x1e\u2028\x00"))
    )
    (drained_script, resume_event), (aborted_script, _) = (
        create_paused_script(upstream),
        create_paused_script(upstream),
    )
    scripts = [finished_script, drained_script, aborted_script]
    streams = [
        create_stream(server, script, {"idempotency-key": script.name}) for script in scripts
    ]
    finished_frames = read_frames(server, streams[0]["url"])
    _, run_url = create_finished_run(server, upstream, "A run")
    run_frames = read_frames(server, run_url)
    server.process.terminate()
    wait_until(lambda: server.http.get("/readyz").status_code == 503)
    resume_event.set()
    assert server.process.wait(60) == 0

    for stop_method in ("terminate", "kill", "terminate"):
        server = start_with_keys(server.home)

        assert read_frames(server, streams[0]["url"]) == finished_frames
        assert read_frames(server, run_url) == run_frames
        assert [fetch_stream_status(server, stream)["status"] for stream in streams] == [
            "done",
            "done",
            "error",
        ]
        for script, stream in zip(scripts, streams, strict=True):
            frames, headers = read_frames(server, stream["url"]), {"idempotency-key": script.name}
            assert_event_grammar(extract_events(frames))
            assert read_frames(server, "/v1/stream", after=frames[1][0]) == frames[2:]
            assert request_stream(server, stream["url"], after=frames[-1][0]).status_code == 204
            assert request_stream(server, stream["url"] + "x").status_code == 404
            assert create_stream(server, script, headers) == stream
            assert server.post(script.model, headers=headers, prompt="Other").status_code == 409
            assert len(script.requests) == 1
        bob = {"x-api-key": KEYS["bob"]}
        assert server.http.get(f"/v1/streams/{streams[0]['id']}", headers=bob).status_code == 404
        assert server.http.get("/v1/usage").json()["total"]["requests"] == 4
        getattr(server.process, stop_method)()
        server.process.wait(60)

    directory = server.home / DATA_DIRECTORY / "retained-streams"
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()} == {0o600}
    assert len(list(directory.glob("*.streams"))) == 1


def test_a_run_is_erased_from_disk_with_its_session(
    start_gateway, upstream, database_url, tmp_path
):
    def start_with_database(config=""):
        return start_gateway(config, home=tmp_path, STREAMWEIR_DATABASE_URL=database_url)

    server = start_with_database()
    deleted_session, deleted_url = create_finished_run(server, upstream, "deleted text")
    _, idle_url = create_finished_run(server, upstream, "idle text")
    stream = create_finished_stream(server, upstream, "kept text")
    stop_gateway(server)
    server = start_with_database()
    assert is_on_disk(tmp_path, "deleted text")

    assert server.http.delete(deleted_session.path).status_code == 204

    assert not is_on_disk(tmp_path, "deleted text")
    assert [request_stream(server, url).status_code for url in (deleted_url, idle_url)] == [
        404,
        200,
    ]

    stop_gateway(server)
    server = start_with_database("[sessions]\nretention_days = 0.000001")

    wait_until(lambda: not is_on_disk(tmp_path, "idle text"))
    urls = (deleted_url, idle_url, stream["url"])
    assert [request_stream(server, url).status_code for url in urls] == [404, 404, 200]


@pytest.mark.parametrize("config", ["[timeouts]\nretention = 1", "persist_streams = false"])
def test_saved_streams_are_erased_after_their_retention_or_when_disabled(
    start_gateway, upstream, config
):
    server = start_gateway()
    stream = create_finished_stream(server, upstream, "first text")
    stop_gateway(server)
    assert is_on_disk(server.home, "first text")

    server = start_gateway(config, home=server.home)

    wait_until(lambda: not list(server.home.rglob("*.streams")))
    assert request_stream(server, stream["url"]).status_code == 404
    create_finished_stream(server, upstream, "second text")
    stop_gateway(server)
    assert not ("false" in config and is_on_disk(server.home, "second text"))


def test_gateways_that_share_a_directory_restore_only_their_own_streams(
    start_gateway, upstream, tmp_path
):
    def start_on_port(port):
        return start_gateway(home=tmp_path, port=port)

    servers = [start_on_port(find_free_port()) for _ in range(2)]
    urls = [create_finished_stream(server, upstream, "text")["url"] for server in servers]
    for server in servers:
        stop_gateway(server)

    second, first = (start_on_port(server.port) for server in reversed(servers))

    assert [request_stream(first, url).status_code for url in urls] == [200, 404]
    assert [request_stream(second, url).status_code for url in urls] == [404, 200]


def test_an_unusable_directory_is_logged_and_does_not_stop_the_gateway(
    start_gateway, upstream, tmp_path
):
    (tmp_path / DATA_DIRECTORY).mkdir(parents=True)
    (tmp_path / DATA_DIRECTORY / "retained-streams").touch()
    server = start_gateway(home=tmp_path)

    create_finished_stream(server, upstream, "text")
    stop_gateway(server)

    assert "may not survive a restart" in server.output
    assert "Cannot save resumable streams" in server.output
