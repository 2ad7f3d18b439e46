"""`open_runtime` and `Runtime.stream`, against the mock provider."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import anyio
import pytest
from pydantic import BaseModel

import streamweir
from streamweir import open_runtime
from streamweir.client import AsyncClient, AsyncStream, RefusedError, ResponseError, StreamweirError
from streamweir.stream import UserMessage
from tests.support.grammar import assert_event_grammar
from tests.support.key_helpers import COMPLETE_BODY, PRICES_TOML, build_key_toml
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
)
from tests.support.server import build_clean_environment
from tests.support.upstream import DROP, HANG, Reply, build_error_reply

API = "anthropic-messages"
PARTIAL_FRAMES = build_frames(API, TextSpec("Half"))[:3]
LIMITS_TOML = '[limits]\nmessages = 3\ntools = 2\nrequest_bytes = "64 KiB"\n'

pytestmark = pytest.mark.anyio
parametrize_resumable = pytest.mark.parametrize("resumable", [True, False])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def write_config(tmp_path, upstream, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", build_clean_environment(tmp_path))

    def write_config_file(toml="", name="test"):
        path = tmp_path / f"{name}.toml"
        database = f'database_url = "sqlite:///{tmp_path}/{name}.db"\n'
        path.write_text(f"{database}{toml}\n{PRICES_TOML}{upstream.build_providers_toml()}")
        return path

    return write_config_file


@pytest.fixture
async def runtime(write_config):
    async with open_runtime(write_config(LIMITS_TOML)) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def http_gateway(start_module_gateway):
    return start_module_gateway(LIMITS_TOML + PRICES_TOML)


@pytest.fixture
def hanging_script(upstream):
    return upstream.add_script(Reply(*PARTIAL_FRAMES, HANG))


async def read_first_delta(stream):
    while (await stream.next()).type != "text_delta":
        pass


async def assert_provider_disconnected(script):
    assert await asyncio.to_thread(script.requests[0].disconnect_event.wait, 15)


async def read_normalized_events(stream):
    """Returns the events as JSON values, without the stream id and the timing."""
    events = [json.loads(event.to_json()) async for event in stream]
    assert_event_grammar(events)
    assert events[0].pop("id") == stream.id
    del events[-1]["message"]["timing"]
    return events


def read_billed_requests(config):
    """Returns the request count by key name."""
    with closing(sqlite3.connect(config.with_suffix(".db"))) as database:
        return dict(database.execute("SELECT key_name, SUM(requests) FROM ledger GROUP BY 1"))


@parametrize_resumable
async def test_events_and_provider_request_equal_those_of_http(
    runtime, http_gateway, upstream, resumable
):
    class Forecast(BaseModel):
        city: str

    def get_weather(city: str):
        """Returns the weather."""

    blocks = (
        ThinkingSpec("Hm.", signature="s"),
        TextSpec("a", "é"),
        ToolCallSpec("get_weather", "{}"),
    )
    script = upstream.add_script(build_stream_body(API, *blocks))
    fields = {
        "messages": [UserMessage(content="Lone \udc80")],
        "tools": [get_weather],
        "output_schema": Forecast,
        "system_prompt": "Be brief.",
        "maxTokens": 50,
        "temperature": None,
        "coalesce_ms": 0,
        "partial_arguments": True,
        "resumable": resumable,
    }
    async with AsyncClient(http_gateway.url) as client:
        expected = await read_normalized_events(client.stream(script.model, "Go.", **fields))

    async with runtime.stream(script.model, "Go.", **fields) as stream:
        assert type(stream) is AsyncStream
        assert await read_normalized_events(stream) == expected

    assert (await stream.result()).stop_reason == "toolUse"
    assert stream.text == "aé"
    assert script.requests[1].body == script.requests[0].body


@pytest.mark.parametrize(
    ("fields", "status", "message_part"),
    [
        ({"max_tokns": 5}, 400, "maxTokens"),
        ({"prompt": None}, 400, "prompt"),
        ({"temperature": float("nan")}, 400, "JSON"),
        ({"output_schema": json.loads('{"a":' * 300 + "1" + "}" * 300)}, 400, "json_depth"),
        ({"model": "nobody/model"}, 404, "nobody"),
        ({"messages": [UserMessage(content="a")] * 4}, 413, "limits.messages"),
        ({"tools": [{"name": name} for name in "abc"]}, 413, "limits.tools"),
        ({"prompt": "a" * 70_000}, 413, "limits.request_bytes"),
    ],
)
async def test_rejection_equals_that_of_http(runtime, http_gateway, fields, status, message_part):
    async with AsyncClient(http_gateway.url) as client:
        codes = set()
        for source in (client, runtime):
            stream = source.stream(**{"model": "demo/echo", "prompt": "Go.", **fields})
            for operation in (stream.__aenter__, stream.result):
                with pytest.raises(RefusedError, match=message_part) as raised:
                    await operation()
                assert raised.value.status == status
                codes.add(raised.value.error.code)
    assert len(codes) == 1


async def test_chunk_format_raises_value_error(runtime):
    with pytest.raises(ValueError, match="ChunkProjection"):
        runtime.stream("demo/echo", "Go.", format="chunks")


async def test_transient_error_is_retried_and_permanent_error_falls_back(runtime, upstream):
    primary = upstream.add_script(
        build_error_reply(503, retry_after_ms="1"), build_error_reply(401)
    )
    fallback = upstream.add_script(COMPLETE_BODY)

    message = await runtime.stream(primary.model, "Go.", fallbacks=[fallback.model]).result()

    assert (message.model, message.stop_reason) == (fallback.name, "stop")
    assert message.timing.attempts == len(primary.requests) + 1 == 3


@parametrize_resumable
async def test_truncated_response_raises_response_error(runtime, upstream, resumable):
    script = upstream.add_script(Reply(*PARTIAL_FRAMES, DROP))
    stream = runtime.stream(script.model, "Go.", resumable=resumable)

    with pytest.raises(ResponseError) as raised:
        [text async for text in stream.texts()]

    assert raised.value.error.code == "upstream_disconnected"
    assert raised.value.message.content[0].text == "Half"


@parametrize_resumable
async def test_cancel_ends_a_pending_read_with_aborted(runtime, hanging_script, resumable):
    async with runtime.stream(hanging_script.model, "Go.", resumable=resumable) as stream:
        await read_first_delta(stream)
        result = asyncio.create_task(stream.result())
        await asyncio.sleep(0)
        await stream.cancel()
        assert ((await result).stop_reason, stream.text) == ("aborted", "Half")
        stream.raise_for_error()
    await assert_provider_disconnected(hanging_script)


async def test_stream_cancelled_before_start_sends_no_request(runtime, hanging_script):
    stream = runtime.stream(hanging_script.model, "Go.")
    await stream.cancel()
    with pytest.raises(StreamweirError, match="before it started"):
        await stream.result()
    assert not hanging_script.requests


@parametrize_resumable
@pytest.mark.parametrize("exit_method", ["with", "iterator", "asyncio", "anyio"])
async def test_early_exit_aborts_and_bills(write_config, hanging_script, exit_method, resumable):
    config = write_config()
    async with open_runtime(config) as runtime:
        stream = runtime.stream(hanging_script.model, "Go.", resumable=resumable)
        stream_events = aiter(stream)
        while not stream.text:
            await anext(stream_events)
        if exit_method == "with":
            async with stream:
                pass
        elif exit_method == "iterator":
            await stream_events.aclose()
        elif exit_method == "asyncio":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(stream.result(), 0.01)
        else:
            with anyio.move_on_after(0.01):
                await stream.result()
        await assert_provider_disconnected(hanging_script)
        message = await stream.result()
        assert (message.stop_reason, stream.text) == ("aborted", "Half")
        assert message.usage.cost > 0
    assert read_billed_requests(config) == {"": 1}


@parametrize_resumable
async def test_runtime_exit_aborts_and_bills_open_streams(write_config, hanging_script, resumable):
    config = write_config()
    async with open_runtime(config) as runtime:
        stream = runtime.stream(hanging_script.model, "Go.", resumable=resumable)
        await read_first_delta(stream)

    await assert_provider_disconnected(hanging_script)
    assert read_billed_requests(config) == {"": 1}
    assert (await stream.result()).content[0].text == "Half"
    assert stream.error.code == "unavailable"
    with pytest.raises(RefusedError) as raised:
        await runtime.stream("demo/echo", "Go.", resumable=resumable).result()
    assert raised.value.status == 503


@pytest.mark.parametrize(
    ("fields", "is_stored"),
    [
        ({}, False),
        ({"resumable": None}, False),
        ({"resumable": True}, True),
        ({"idempotency_key": "k"}, True),
    ],
)
async def test_response_is_stored_only_on_request(write_config, tmp_path, fields, is_stored):
    async with open_runtime(write_config()) as runtime:
        await runtime.stream("demo/echo", "Private.", **fields).result()

    assert any(tmp_path.glob("**/retained-streams/*.streams")) == is_stored


async def test_idempotency_key_attaches_to_the_same_generation(runtime, upstream):
    release = threading.Event()
    script = upstream.add_script(Reply(release, COMPLETE_BODY))
    first, second = (runtime.stream(script.model, "Go.", idempotency_key="k") for _ in range(2))

    async with first, second:
        release.set()
        assert await first.result() == await second.result()

    assert (first.id, len(script.requests)) == (second.id, 1)
    with pytest.raises(RefusedError) as raised:
        await runtime.stream(script.model, "Other.", idempotency_key="k").result()
    assert raised.value.status == 409


async def test_cancel_reaches_the_replica_that_runs_the_stream(write_config, hanging_script, redis):
    config = write_config(f'valkey_url = "{redis.url}"')
    async with open_runtime(config) as owner, open_runtime(config) as follower:
        first, second = (
            replica.stream(hanging_script.model, "Go.", idempotency_key="k")
            for replica in (owner, follower)
        )
        async with first:
            await read_first_delta(first)
            async with second:
                await read_first_delta(second)
            assert (await first.result()).stop_reason == "aborted"
            assert await second.result() == first.message
    assert len(hanging_script.requests) == 1


async def test_key_name_applies_limits_and_accounting(write_config, upstream):
    script = upstream.add_script(COMPLETE_BODY)
    config = write_config(build_key_toml("web", models=[script.model], requests_per_minute=1))

    async with open_runtime(config) as runtime:
        for key_name in ("web", None, None):
            message = await runtime.stream(script.model, "Go.", key_name=key_name).result()
            assert message.stop_reason == "stop"
        for model, key_name, status in [
            (script.model, "web", 429),
            ("demo/echo", "web", 403),
            (script.model, "secret-of-web", 401),
            (script.model, "", 401),
        ]:
            with pytest.raises(RefusedError) as raised:
                await runtime.stream(model, "Go.", key_name=key_name).result()
            assert raised.value.status == status
            assert "secret" not in str(raised.value)

    assert read_billed_requests(config) == {"web": 1, "": 2}


async def test_two_open_runtimes_are_independent(write_config, upstream):
    scripts = [upstream.add_script(build_stream_body(API, TextSpec(text))) for text in "ab"]
    configs = [
        write_config(f'[models.smart]\ntargets = ["{script.model}"]', script.name)
        for script in scripts
    ]
    async with open_runtime(configs[0]) as outer:
        async with open_runtime(configs[1]) as inner:
            streams = [runtime.stream("smart", "Go.") for runtime in (outer, inner)]
            await asyncio.gather(*(stream.result() for stream in streams))
            assert [stream.text for stream in streams] == ["a", "b"]
        assert (await outer.stream("smart", "Go.").result()).content[0].text == "a"
    assert [read_billed_requests(config) for config in configs] == [{"": 2}, {"": 1}]


PROCESS_STATE_SCRIPT = """
import asyncio, gc, logging, os, resource, signal, sys, threading

def describe_logger(name):
    logger = logging.getLogger(name)
    return logger.level, logger.propagate, [type(handler) for handler in logger.handlers]

def capture_state():
    return {
        "signal handlers": [signal.getsignal(number) for number in signal.Signals],
        "signal mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.callbacks[:]),
        "logging": (describe_logger(None), logging.getLoggerClass(), logging.root.manager.disable),
        "environment": dict(os.environ),
        "sys.path": sys.path[:],
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook),
        "limits": (sys.getswitchinterval(), resource.getrlimit(resource.RLIMIT_NOFILE)),
        "exception handler": asyncio.get_running_loop().get_exception_handler(),
    }

def assert_state_equals(expected):
    changes = {name: value for name, value in capture_state().items() if value != expected[name]}
    assert not changes, changes
    # By convention, a library's own logger has one `NullHandler` and is otherwise unconfigured.
    assert describe_logger("streamweir") == (logging.NOTSET, True, [logging.NullHandler])

async def main(config, complete_model, failing_model, hanging_model):
    expected = capture_state()
    from streamweir import open_runtime

    async with open_runtime(config) as runtime:
        message = await runtime.stream(complete_model, "Go.", key_name="web").result()
        assert message.stop_reason == "stop"
        assert (await runtime.stream(failing_model, "Go.").result()).stop_reason == "error"
        streams = [runtime.stream(hanging_model, "Go.", resumable=flag) for flag in (True, False)]
        for stream in streams:
            while not stream.text:
                await stream.next()
        assert_state_equals(expected)
    assert_state_equals(expected)
    assert asyncio.all_tasks() == {asyncio.current_task()}, asyncio.all_tasks()

for _ in range(2):
    asyncio.run(main(*sys.argv[1:]))
"""


def test_successive_runtimes_change_no_process_state_and_print_nothing(
    write_config, upstream, hanging_script, tmp_path
):
    (tmp_path / "local_hooks.py").write_text("def before_request(request, context): pass\n")
    (tmp_path / ".env").write_text("UNRELATED_VARIABLE=1\n")
    hooks = '[hooks]\nbefore_request = "local_hooks:before_request"\n'
    config = write_config(hooks + build_key_toml("web", usd_per_day=1000))
    scripts = upstream.add_script(COMPLETE_BODY), upstream.add_script(build_error_reply(400))
    models = [script.model for script in (*scripts, hanging_script)]

    result = subprocess.run(
        [sys.executable, "-P", "-Wdefault", "-c", PROCESS_STATE_SCRIPT, config, *models],
        cwd=tmp_path,
        env=build_clean_environment(tmp_path),
        capture_output=True,
        text=True,
    )

    assert (result.stdout, result.stderr, result.returncode) == ("", "", 0), result.stderr
    assert read_billed_requests(config)["web"] == 2


def test_unknown_package_attribute_raises_attribute_error():
    assert streamweir.Runtime.__module__ == "streamweir.runtime"
    assert not hasattr(streamweir, "build_config_snapshot")
