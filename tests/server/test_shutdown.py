import signal
import threading

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, build_frames
from tests.support.server import iter_frames, read_until
from tests.support.upstream import APIS, HANG, Reply, wait_until

FRAMES = build_frames(APIS[0], TextSpec("So far", ", and the rest"))


def begin_drain(gateway, signal_number=signal.SIGTERM):
    gateway.process.send_signal(signal_number)
    wait_until(lambda: gateway.http.get("/readyz").status_code == 503)


def test_on_sigterm_new_work_is_refused_and_running_streams_finish(start_gateway, upstream):
    gateway, finish_event = start_gateway(), threading.Event()
    script = upstream.add_script(Reply(*FRAMES[:3], finish_event, *FRAMES[3:]))
    assert gateway.http.get("/readyz").status_code == 200

    with gateway.open_stream(script.model) as response:
        begin_drain(gateway)
        stream_response, health_response = gateway.post("demo/echo"), gateway.http.get("/healthz")
        finish_event.set()
        terminal = assert_event_grammar([event for _, event in iter_frames(response)])

    assert (stream_response.status_code, stream_response.headers["retry-after"]) == (503, "1")
    assert health_response.status_code == 200
    assert (terminal["reason"], get_message_text(terminal["message"])) == (
        "stop",
        "So far, and the rest",
    )
    assert gateway.process.wait(15) == 0


def test_at_the_drain_timeout_open_streams_end_as_unavailable(start_gateway, upstream):
    gateway = start_gateway("[timeouts]\ndrain = 0.2")

    with gateway.open_stream(upstream.add_script(Reply(*FRAMES[:3], HANG)).model) as response:
        frames = iter_frames(response)
        first_frames = read_until(frames, "text_delta")
        gateway.process.terminate()
        terminal = assert_event_grammar([event for _, event in (*first_frames, *frames)])

    assert (terminal["error"]["code"], terminal["error"]["retryable"]) == ("unavailable", True)
    assert get_message_text(terminal["message"]) == "So far"
    assert gateway.process.wait(15) == 0


def test_a_second_ctrl_c_does_not_wait_but_still_ends_each_stream(start_gateway, upstream):
    gateway = start_gateway("[timeouts]\ndrain = 600")

    with gateway.open_stream(upstream.add_script(Reply(HANG)).model) as response:
        begin_drain(gateway, signal.SIGINT)
        gateway.process.send_signal(signal.SIGINT)
        terminal = assert_event_grammar([event for _, event in iter_frames(response)])

    assert terminal["error"]["code"] == "unavailable"
    assert gateway.process.wait(15) == 0
