"""Flushes from the timer: streams that share a tick do not affect each other."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamweir.gateway.flush_timer import BUSY_FLUSH_COUNT, FlushTimer
from tests.support.grammar import assert_event_grammar
from tests.support.response_builders import TextSpec, build_frames
from tests.support.server import parse_events
from tests.support.upstream import APIS, HANG, Reply

FAULT_INJECTION = """
from streamweir.gateway.event_queue import EventQueue

write = EventQueue.write

def write_or_raise(queue, events):
    if any(getattr(event, "delta", None) == "fault" for event in events):
        raise RuntimeError
    write(queue, events)

EventQueue.write = write_or_raise
"""


def test_a_failing_callback_does_not_skip_the_others_of_its_tick(caplog):
    async def run_tick():
        timer, called = FlushTimer(), asyncio.Event()
        due_time = timer.loop.time()
        timer.call_at(due_time, lambda _: 1 / 0)
        timer.call_at(due_time, lambda _: called.set())
        await asyncio.wait_for(called.wait(), 5)

    asyncio.run(run_tick())

    assert "ZeroDivisionError" in caplog.text


def test_a_stream_whose_timer_flush_fails_ends_with_an_error(start_gateway, upstream, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT_INJECTION)
    gateway = start_gateway(PYTHONPATH=str(tmp_path))
    written = build_frames(APIS[0], TextSpec("first", "fault"))
    script = upstream.add_script(Reply(*written[:3], 0.1, written[3], HANG))

    terminal = gateway.fetch_events(script.model, coalesceMs=1000)[-1]

    assert terminal["error"]["code"] == "internal"
    assert script.requests[0].disconnect_event.wait(10)


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/chat/completions"])
def test_each_stream_of_a_busy_worker_receives_its_own_text(start_gateway, upstream, path):
    gateway, stream_count = start_gateway(), 2 * BUSY_FLUSH_COUNT

    def assert_text_arrives(stream_index):
        words = [f"<{stream_index}.{index}é>" for index in range(60)]
        frames = build_frames(APIS[0], TextSpec(*words))
        script = upstream.add_script(Reply(*(step for frame in frames for step in (frame, 0.015))))
        body = {"model": script.model, "messages": [{"role": "user", "content": "Hi"}]}
        if path == "/v1/stream":
            events = parse_events(gateway.http.post(path, json=body).content)
            deltas = [event.get("delta", "") for event in events]
            assert assert_event_grammar(events)["type"] == "done"
        else:
            text = gateway.http.post(path, json=body | {"stream": True}).text
            deltas = re.findall(r'"content":"(.*?)"', text)
            assert text.endswith("data: [DONE]\n\n")
        assert "".join(deltas) == "".join(words)

    with ThreadPoolExecutor(stream_count) as pool:
        list(pool.map(assert_text_arrives, range(stream_count)))
