"""SIGHUP, and the death of the workers' parent process."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import psutil
import pytest

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.resumable_streams import TEXT, create_paused_script, extract_events
from tests.support.server import (
    GATEWAY_COMMAND,
    build_clean_environment,
    build_request,
    find_free_port,
    is_listening,
    iter_frames,
    read_until,
)
from tests.support.upstream import wait_until


@contextmanager
def run_process_group(home, port, worker_count, redis, upstream):
    """Yields the gateway as soon as it is spawned, as the leader of a process group."""
    (home / "streamweir.toml").write_text(upstream.build_providers_toml())
    variables = {"STREAMWEIR_VALKEY_URL": redis.url} if worker_count > 1 else {}
    with (home / "group.log").open("wb") as log:
        process = subprocess.Popen(
            [*GATEWAY_COMMAND, "serve", f"--port={port}", f"--workers={worker_count}"],
            cwd=home,
            env=build_clean_environment(home, TMPDIR=str(home), **variables),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert "Traceback" not in (home / "group.log").read_text()


def list_workers(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "--multiprocessing-fork" in child.cmdline()]


def is_running(worker):
    with suppress(psutil.NoSuchProcess):
        return worker.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def open_stream(port, script):
    """Yields the frames up to the first delta, and an iterator of the rest."""
    url, body = f"http://127.0.0.1:{port}/v1/stream", build_request(script.model, coalesceMs=0)
    with httpx2.stream("POST", url, json=body, timeout=90, trust_env=False) as response:
        frames = iter_frames(response)
        yield read_until(frames, "text_delta"), frames


@pytest.mark.parametrize("worker_count", [1, 2])
def test_sighup_reloads_every_worker_from_start_up_to_drain(
    tmp_path, redis, upstream, worker_count
):
    port, (script, resume_event) = find_free_port(), create_paused_script(upstream)

    def count_log_lines():
        return (tmp_path / "group.log").read_text().count("configuration was reloaded")

    def send_sighup():
        expected_count = count_log_lines() + worker_count
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: count_log_lines() >= expected_count or process.poll(), 90)
        assert process.poll() is None

    with run_process_group(tmp_path, port, worker_count, redis, upstream) as process:
        # The first compiled dependency is loaded long before the settings are.
        memory_maps = psutil.Process(process.pid).memory_maps
        wait_until(lambda: any("pydantic_core" in entry.path for entry in memory_maps()), 90)
        os.killpg(process.pid, signal.SIGHUP)
        wait_until(lambda: worker_count == 1 or len(list_workers(process)) == worker_count, 90)
        workers = list_workers(process)
        os.killpg(process.pid, signal.SIGHUP)
        wait_until(lambda: count_log_lines() >= worker_count, 90)
        wait_until(lambda: is_listening(port), 90)

        with open_stream(port, script) as (first_frames, remaining_frames):
            send_sighup()
            assert httpx2.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success
            assert list_workers(process) == workers
            process.terminate()
            os.killpg(process.pid, signal.SIGHUP)
            resume_event.set()
            terminal = assert_event_grammar(extract_events([*first_frames, *remaining_frames]))

        assert get_message_text(terminal["message"]) == TEXT
        assert process.wait(60) == 0


def test_workers_release_the_port_and_drain_when_their_parent_is_killed(
    tmp_path, redis, upstream, start_gateway
):
    port, (script, resume_event) = find_free_port(), create_paused_script(upstream)
    with run_process_group(tmp_path, port, 2, redis, upstream) as process:
        wait_until(lambda: is_listening(port), 90)
        workers = list_workers(process)

        with open_stream(port, script) as (first_frames, remaining_frames):
            process.kill()
            wait_until(lambda: not is_listening(port), 10)
            wait_until(lambda: sum(map(is_running, workers)) == 1, 10)
            new_gateway = start_gateway(home=tmp_path, port=port, STREAMWEIR_VALKEY_URL=redis.url)
            resume_event.set()
            terminal = assert_event_grammar(extract_events([*first_frames, *remaining_frames]))

        assert (terminal["type"], get_message_text(terminal["message"])) == ("done", TEXT)
        wait_until(lambda: not any(map(is_running, workers)))
        total = new_gateway.http.get("/v1/usage").json()["total"]
        assert (total["requests"], total["output"]) == (1, terminal["message"]["usage"]["output"])


def test_workers_exit_when_their_parent_is_killed_during_start_up(tmp_path, redis, upstream):
    port = find_free_port()
    with run_process_group(tmp_path, port, 2, redis, upstream) as process:
        wait_until(lambda: len(list_workers(process)) == 2, 90)
        workers = list_workers(process)
        wait_until(lambda: all(sum(worker.cpu_times()[:2]) > 0.2 for worker in workers), 90)

        process.kill()

        wait_until(lambda: not any(map(is_running, workers)), 90)
        assert not is_listening(port)
