"""Checks which thread processes a request."""

import asyncio
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamweir.common import incremental_strings, offload
from tests.support.raw_http import MIB, post_body
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.upstream import APIS

# Python imports it at start-up. It logs the thread of each call of the listed functions.
SITECUSTOMIZE = """
import sys, threading

LOGGED_NAMES = ("validate_model", "prepare", "encode_incrementally", "add_request")

def log_call(frame, event, _):
    name = frame.f_code.co_name
    # Log handlers have a `prepare` method too.
    if event == "call" and name in LOGGED_NAMES and "logging" not in frame.f_code.co_filename:
        print("called", name, threading.current_thread().name != "MainThread", flush=True)

sys.setprofile(log_call)
threading.setprofile(log_call)
"""
MESSAGE = {"role": "user", "content": "Hi"}
BLOCKS = [{"type": "text", "text": "a"}] * 3000
SCHEMA = {"properties": {f"name{index}": {"pattern": "a+" * 50} for index in range(200)}}
OFFLOADED = {"validate_model True", "prepare True", "add_request True", "encode_incrementally True"}


@pytest.fixture(scope="module")
def gateway(start_module_gateway, tmp_path_factory):
    directory = tmp_path_factory.mktemp("profiling")
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE)
    return start_module_gateway(PYTHONPATH=str(directory))


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        ("/v1/complete", {}, {"validate_model False", "prepare False"}),
        ("/v1/complete", {"prompt": "a" * MIB}, OFFLOADED),
        ("/v1/messages", {"messages": [MESSAGE | {"content": BLOCKS}]}, OFFLOADED),
        (
            "/v1/complete",
            {"tools": [{"name": "a", "parameters": SCHEMA}]},
            {"validate_model False", "prepare False", "prepare True"},
        ),
        (
            "/v1/messages/count_tokens",
            {"system": "a" * MIB},
            {"validate_model True", "add_request True"},
        ),
    ],
    ids=["small", "many bytes", "many blocks", "a large schema", "count_tokens"],
)
def test_heavy_work_runs_in_a_worker_thread(gateway, upstream, path, fields, expected):
    script, offset = (
        upstream.add_script(build_stream_body(APIS[0], TextSpec("Hi"))),
        len(gateway.output),
    )
    body = json.dumps({"model": script.model, "messages": [MESSAGE], **fields})

    assert post_body(gateway, body, path)[0].status == 200

    lines = gateway.output[offset:].splitlines()
    assert {line[7:] for line in lines if line.startswith("called ")} == expected


def test_a_slow_job_delays_neither_other_sizes_nor_another_key_for_long():
    finished_keys, unblock_event = [], threading.Event()

    async def run_job(key_name, value_count, function):
        offload.current_key_name.set(key_name)
        offload.mark_large_body(MIB, value_count)
        await offload.run_in_worker_thread(function)
        finished_keys.append(key_name)

    async def run_jobs():
        names = ("ann", "ann", "ann", "bob")
        jobs = asyncio.gather(
            *(run_job(name, 500_000, lambda: unblock_event.wait(30)) for name in names)
        )
        await asyncio.sleep(0)
        await run_job("light", 0, lambda: None)
        unblock_event.set()
        await jobs

    asyncio.run(run_jobs())

    assert finished_keys == ["light", "ann", "bob", "ann", "ann"]


@given(st.lists(st.text("a\x7f\x80\xff\u0100\uffff😀", max_size=3), max_size=4))
def test_a_string_joined_in_pieces_has_the_usual_representation(parts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(incremental_strings, "_MIN_LENGTH", 2)
        joined, expected = incremental_strings.join_incrementally(parts), "".join(parts)

    assert (joined, hash(joined), joined.isascii()) == (
        expected,
        hash(expected),
        expected.isascii(),
    )
