"""Stored keys, live streams and provider health, on two replicas."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.admin import (
    ADMIN_KEY,
    call_admin,
    create_key,
    fetch_echo_status,
    get_key_headers,
    schedule_key_expiry,
)
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.key_helpers import (
    API,
    COMPLETE_BODY,
    HANGING_REPLY,
    PRICES_TOML,
    build_auth_headers,
    build_key_toml,
    get_status_and_error_code,
)
from tests.support.resumable_streams import (
    TEXT,
    create_paused_script,
    create_stream,
    extract_events,
)
from tests.support.server import iter_frames, read_until
from tests.support.services import RedisServer
from tests.support.session_client import SessionClient
from tests.support.upstream import build_error_reply, wait_until

CONFIG = f"[retry]\nmax_attempts = 1\n{PRICES_TOML}{build_key_toml('file', concurrent_streams=50)}"


@pytest.fixture(scope="module", params=["sqlite", "postgresql+valkey"])
def replicas(request, start_module_gateway, tmp_path_factory):
    variables = {"STREAMWEIR_ADMIN_KEY": ADMIN_KEY}
    with ExitStack() as stack:
        database_url = f"sqlite:///{tmp_path_factory.mktemp('database')}/test.db"
        if request.param != "sqlite":
            database_url = request.getfixturevalue("postgres").create_database()
            stack.callback((redis := RedisServer()).stop)
            variables["STREAMWEIR_VALKEY_URL"] = redis.url
        gateways = [
            start_module_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url, **variables)
            for _ in range(2)
        ]
        for gateway in gateways:
            stack.callback(gateway.stop)
        yield gateways


only_with_valkey = pytest.mark.parametrize("replicas", ["postgresql+valkey"], indirect=True)


def open_frames(stack, gateway, model, headers, **fields):
    """Returns the stream's frames up to the first delta, and an iterator of the rest."""
    response = stack.enter_context(gateway.open_stream(model, headers, coalesceMs=0, **fields))
    frames = iter_frames(response.raise_for_status())
    return read_until(frames, "text_delta"), frames


def read_terminal_event(first_frames, remaining_frames):
    return assert_event_grammar(extract_events([*first_frames, *remaining_frames]))


def test_each_change_of_a_key_reaches_the_other_replica(replicas):
    first, second = replicas
    settings = {
        "expiresAt": "2999-01-01T00:00:00Z",
        "models": ["demo/*"],
        "requestsPerMinute": 9000,
        "concurrentStreams": 5,
        "usdPerDay": 1,
        "usdPerMonth": 2.5,
        "mcpServers": [],
        "providerTools": ["webSearch"],
        "allowProviderState": True,
        "metricsByKey": True,
    }
    headers = create_key(first, "web", **settings)
    assert fetch_echo_status(second, headers) == 200
    [listed] = call_admin(second, "GET", "/keys?search=WEB").json()["data"]
    del listed["createdAt"]
    assert listed == {"name": "web", "source": "database", "status": "active", **settings}

    changed = call_admin(first, "PATCH", "/keys/web", models=[], usdPerDay=None).json()
    assert (changed["models"], changed["usdPerMonth"], "usdPerDay" in changed) == ([], 2.5, False)
    assert fetch_echo_status(first, headers) == 403
    wait_until(lambda: fetch_echo_status(second, headers) == 403)
    call_admin(first, "PATCH", "/keys/web", models=None).raise_for_status()

    new_headers = get_key_headers(call_admin(first, "POST", "/keys/web/rotate"))
    assert [fetch_echo_status(second, each) for each in (new_headers, headers)] == [200, 401]
    assert call_admin(first, "DELETE", "/keys/web").status_code == 204
    wait_until(lambda: fetch_echo_status(second, new_headers) == 401)
    assert call_admin(second, "GET", "/keys/web").status_code == 404


def test_invalid_changes_are_refused_with_their_cause(replicas):
    gateway = replicas[0]
    create_key(gateway, "taken")
    for method, path, body, status, text in (
        ("POST", "/keys", {"name": "taken"}, 409, "already"),
        ("POST", "/keys", {"name": "file"}, 409, "configuration"),
        ("POST", "/keys", {"name": "a b"}, 400, "ASCII letters"),
        ("POST", "/keys", {"name": ".."}, 400, "`name`"),
        ("POST", "/keys", {"name": "a", "usdPerMoth": 1}, 400, "usdPerMonth"),
        ("POST", "/keys", {"name": "a", "usdPerDay": True}, 400, "usdPerDay"),
        ("POST", "/keys", {"name": "a", "models": ["smart"]}, 400, "not an alias"),
        ("POST", "/keys", {"name": "a", "mcpServers": ["files"]}, 400, "mcpServers"),
        ("POST", "/keys", {"name": "a", "expiresAt": 900}, 400, "future"),
        ("POST", "/keys", {"name": "a", "expiresAt": "9999-12-31T23:59:59-12:00"}, 400, "9999"),
        ("POST", "/keys", {"name": "a", "expiresAt": "2999-01-01T00:00"}, 400, "expiresAt"),
        ("PATCH", "/keys/taken", {"sha256": "0" * 64}, 400, "sha256"),
        ("PATCH", "/keys/file", {"usdPerDay": 1}, 409, "read-only"),
        ("DELETE", "/keys/file", {}, 409, "read-only"),
        ("POST", "/keys/file/rotate", {}, 409, "read-only"),
        ("DELETE", "/keys/%00", {}, 404, "no key"),
    ):
        response = call_admin(gateway, method, path, **body)
        assert (response.status_code, text in response.text) == (status, True), response.text


def test_revoking_ends_every_kind_of_stream_and_rotating_ends_none(replicas, upstream):
    first, second = replicas
    headers, hanging = create_key(first, "agent"), upstream.add_script(HANGING_REPLY)
    script, resume_event = create_paused_script(upstream)
    with ExitStack() as stack:
        paused = open_frames(stack, second, script.model, headers)
        direct = open_frames(stack, second, hanging.model, headers)
        other_key = open_frames(stack, second, hanging.model, build_auth_headers("file"))
        resumable = create_stream(second, hanging, headers)
        by_token = iter_frames(stack.enter_context(second.http.stream("GET", resumable["url"])))
        session = SessionClient.create(second, hanging.model, headers)
        run = stack.enter_context(session.open_run())
        hanging.wait_for_request(4)

        session.headers = get_key_headers(call_admin(first, "POST", "/keys/agent/rotate"))
        assert session.fetch_view()
        resume_event.set()
        assert get_message_text(read_terminal_event(*paused)["message"]) == TEXT
        live = call_admin(second, "GET", "/streams?key=agent").json()["data"]
        assert sorted(stream["kind"] for stream in live) == ["response", "response", "run"]
        assert {stream["model"] for stream in live} == {hanging.model}

        call_admin(first, "DELETE", "/keys/agent").raise_for_status()
        for frames in (direct, ([], by_token)):
            assert read_terminal_event(*frames)["error"]["message"] == "The key was revoked."
        assert run.read_to_end().end_event["error"]["code"] == "authentication"
        assert second.http.get(resumable["url"]).status_code == 401
        [remaining] = call_admin(second, "GET", "/streams").json()["data"]
        assert remaining["id"] == other_key[0][0][1]["id"]

    new_headers = create_key(first, "agent")
    assert second.http.get("/v1/sessions", headers=new_headers).json()["data"] == []
    for path in (session.path, f"/v1/streams/{resumable['id']}"):
        assert second.http.get(path, headers=new_headers).status_code == 404
    assert second.http.get(resumable["url"]).status_code == 401


def test_an_expired_key_finishes_its_stream_and_frees_its_name(replicas, upstream):
    first, second = replicas
    headers, (script, resume_event) = create_key(first, "tab"), create_paused_script(upstream)
    with ExitStack() as stack:
        frames = open_frames(stack, second, script.model, headers)
        url = create_stream(second, script, headers)["url"]
        schedule_key_expiry(first, "tab")
        wait_until(lambda: "expired at" in second.http.get("/v1/usage", headers=headers).text)
        resume_event.set()
        assert read_terminal_event(*frames)["type"] == "done"
    assert second.http.get(url, headers=headers).status_code == 200
    assert call_admin(first, "GET", "/keys/tab").json()["status"] == "expired"
    assert call_admin(first, "POST", "/keys/tab/rotate").status_code == 409
    assert fetch_echo_status(second, create_key(first, "tab")) == 200
    assert fetch_echo_status(second, headers) == 401


def test_a_budget_added_at_run_time_counts_the_months_spending_on_all_replicas(replicas, upstream):
    headers, model = create_key(replicas[0], "team"), upstream.add_script(COMPLETE_BODY).model
    for gateway in replicas:
        gateway.fetch_events(model, headers)
        gateway.http.get("/v1/usage", headers=headers).raise_for_status()
    for gateway in replicas:
        call_admin(gateway, "PATCH", "/keys/team", usdPerMonth=0.15).raise_for_status()
        gateway.http.get("/v1/usage", headers=headers).raise_for_status()
        response = gateway.post(model, headers=headers)
        assert get_status_and_error_code(response) == (429, "quota")
        assert "usd_per_month" in response.text


@only_with_valkey
def test_the_operator_lists_and_cancels_another_replicas_stream(replicas, upstream):
    first, second = replicas
    model = upstream.add_script(HANGING_REPLY).model
    with ExitStack() as stack:
        headers = build_auth_headers("file")
        frames = open_frames(stack, second, model, headers, prompt="Private.", user="ann")
        response = call_admin(first, "GET", "/streams")
        [stream] = response.json()["data"]
        assert (stream["key"], stream["model"], stream["user"]) == ("file", model, "ann")
        assert stream["replica"].endswith(f":{second.process.pid}")
        assert response.json()["isComplete"]
        assert "Private" not in response.text
        assert call_admin(first, "DELETE", f"/streams/{stream['id']}").status_code == 204
        assert read_terminal_event(*frames)["error"]["code"] == "aborted"
    assert call_admin(first, "DELETE", f"/streams/{stream['id']}").status_code == 404


@only_with_valkey
def test_provider_health_covers_all_replicas_and_ignores_invalid_requests(replicas, upstream):
    api, headers = "openai-chat", build_auth_headers("file")
    scripts = [upstream.add_script(build_error_reply(code), api=api) for code in (500, 500, 400)]
    for gateway, script in zip(itertools.cycle(replicas), scripts):
        gateway.post(script.model, "/v1/complete", headers)

    reports = call_admin(replicas[0], "GET", "/providers").json()["data"]
    [report] = [report for report in reports if report["name"] == api]
    assert (report["status"], report["attemptCount"], report["failureCount"]) == ("failing", 3, 2)
    assert [(failure["model"], failure["status"]) for failure in report["recentFailures"]] == [
        (scripts[1].name, 500),
        (scripts[0].name, 500),
    ]
    assert {(entry["model"], entry["reason"]) for entry in report["unavailableModels"]} == {
        (script.name, "cooldown") for script in scripts[:2]
    }


@only_with_valkey
def test_100_reloads_and_key_changes_under_load_drop_nothing(replicas, upstream):
    short_model, stop_event = upstream.add_script(COMPLETE_BODY).model, threading.Event()
    script, resume_event = create_paused_script(upstream)
    stored_headers = create_key(replicas[0], "load", concurrentStreams=50, usdPerMonth=100_000)
    callers = list(itertools.product(replicas, (stored_headers, build_auth_headers("file"))))

    def send_requests(gateway, headers):
        event_types = []
        while not stop_event.wait(0.02):
            event_types.append(gateway.fetch_events(short_model, headers)[-1]["type"])
        return set(event_types)

    def reload_replicas(index):
        expected_counts = [gateway.output.count("was reloaded") + 1 for gateway in replicas]
        for gateway in replicas:
            with (gateway.home / "streamweir.toml").open("a") as file:
                file.write(f'[models.alias{index}]\ntargets = ["{API}/model"]\n')
            os.kill(gateway.process.pid, signal.SIGHUP)
        for gateway, count in zip(replicas, expected_counts, strict=True):
            wait_until(lambda: gateway.output.count("was reloaded") >= count)  # noqa: B023

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        streams = [
            open_frames(stack, gateway, script.model, headers, resumable=is_resumable)
            for (gateway, headers), is_resumable in itertools.product(callers, (False, True))
        ]
        results = [pool.submit(send_requests, *caller) for caller in callers]
        try:
            for index in range(100):
                gateway = replicas[index % 2]
                method, path, body = (
                    ("POST", "/keys", {"name": "churn"}),
                    ("PATCH", "/keys/load", {"concurrentStreams": 50 + index}),
                    ("POST", "/keys/churn/rotate", {}),
                    ("DELETE", "/keys/churn", {}),
                )[index % 4]
                call_admin(gateway, method, path, **body).raise_for_status()
                reload_replicas(index)
        finally:
            stop_event.set()
            resume_event.set()
        assert [result.result() for result in results] == [{"done"}] * len(callers)
        texts = [get_message_text(read_terminal_event(*frames)["message"]) for frames in streams]
        assert texts == [TEXT] * len(streams)
