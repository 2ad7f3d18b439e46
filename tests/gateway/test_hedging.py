"""`hedgeAfterMs`. Events, not delays, decide each race."""

import threading

import pytest

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.key_helpers import (
    PRICES_TOML,
    build_auth_headers,
    build_key_toml,
    fetch_usage_report,
)
from tests.support.response_builders import TextSpec, build_frames
from tests.support.server import iter_frames, read_until
from tests.support.session_client import build_text_body
from tests.support.upstream import DROP, HANG, Reply, build_error_reply

API = "anthropic-messages"
CONFIG = f"""
[retry]
max_attempts = 1
cooldown = 0
[models.hedged]
targets = ["{API}/slow", "{API}/fast"]
hedge_after_ms = 20
{PRICES_TOML}
{build_key_toml("unlimited")}
{build_key_toml("billed", usd_per_day=1000)}
{build_key_toml("low-budget", usd_per_day=0.5)}
"""
SILENT_REPLY = Reply(build_frames(API, TextSpec("Unsent."))[0], HANG)


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    gateway = start_module_gateway(CONFIG)
    gateway.http.headers.update(build_auth_headers("unlimited"))
    return gateway


def fetch_terminal(gateway, first, *others, **fields):
    fields = {"hedgeAfterMs": 20, "fallbacks": [script.model for script in others], **fields}
    return assert_event_grammar(gateway.fetch_events(first.model, **fields))


def reply_after_request(script, reply):
    """Responds once `script` has received its request."""

    def wait_and_reply(_):
        script.wait_for_request()
        return reply

    return wait_and_reply


@pytest.mark.parametrize("slow_reply", [SILENT_REPLY, Reply(before_headers=HANG)])
def test_loser_is_closed_while_the_winner_still_streams(gateway, upstream, slow_reply):
    release_event, frames = threading.Event(), build_frames(API, TextSpec("Fast", " answer."))
    slow = upstream.add_script(slow_reply)
    fast = upstream.add_script(
        reply_after_request(slow, Reply(*frames[:3], release_event, *frames[3:]))
    )

    with gateway.open_stream(slow.model, hedgeAfterMs=20, fallbacks=[fast.model]) as response:
        frame_iterator = iter_frames(response)
        received = read_until(frame_iterator, "text_delta")
        assert slow.requests[0].disconnect_event.wait(5)
        release_event.set()
        terminal = assert_event_grammar([event for _, event in [*received, *frame_iterator]])

    message = terminal["message"]
    assert (get_message_text(message), message["model"]) == ("Fast answer.", fast.name)
    assert message["timing"]["attempts"] == 2
    assert f"{slow.model} was cancelled" in message["warnings"][0]


def test_first_target_can_still_win(gateway, upstream):
    second = upstream.add_script(SILENT_REPLY)
    first = upstream.add_script(reply_after_request(second, build_text_body("First.")))

    message = fetch_terminal(gateway, first, second)["message"]

    assert (get_message_text(message), message["timing"]["attempts"]) == ("First.", 2)
    assert second.requests[0].disconnect_event.wait(5)


def test_no_hedge_starts_by_default_or_after_content(gateway, upstream):
    frames = build_frames(API, TextSpec("A", "B"))
    late = upstream.add_script(Reply(0.3, *frames))
    slow_to_end = upstream.add_script(Reply(*frames[:3], 2, *frames[3:]))
    unused = upstream.add_script(build_text_body("Unused."))

    assert fetch_terminal(gateway, late, unused, hedgeAfterMs=None)["reason"] == "stop"
    assert fetch_terminal(gateway, slow_to_end, unused, hedgeAfterMs=1500)["reason"] == "stop"
    assert fetch_terminal(gateway, late)["message"]["timing"]["attempts"] == 1
    assert not unused.requests


def test_simultaneous_responses_are_never_mixed(gateway, upstream):
    for _ in range(20):
        barrier = threading.Barrier(2, timeout=10)

        def reply_with_model(request, barrier=barrier):
            barrier.wait()
            return build_text_body(request.body["model"])

        scripts = [upstream.add_script(reply_with_model) for _ in range(2)]

        message = fetch_terminal(gateway, *scripts, hedgeAfterMs=0)["message"]

        assert message["content"] == [{"type": "text", "text": message["model"]}]


def test_next_target_replaces_a_failed_hedge_while_the_first_target_runs(gateway, upstream):
    slow, failing = upstream.add_script(SILENT_REPLY), upstream.add_script(build_error_reply(500))
    third = upstream.add_script(build_text_body("Third."))

    message = fetch_terminal(gateway, slow, failing, third)["message"]

    assert (get_message_text(message), message["timing"]["attempts"]) == ("Third.", 3)


@pytest.mark.parametrize("last_reply", [build_text_body("Late."), build_error_reply(529)])
def test_remaining_attempt_gives_the_result_after_the_other_fails(gateway, upstream, last_reply):
    failing = upstream.add_script(build_error_reply(429))

    def reply_late(_):
        failing.wait_for_request()
        threading.Event().wait(0.3)
        return last_reply

    terminal = fetch_terminal(gateway, upstream.add_script(reply_late), failing)

    assert terminal["type"] == ("done" if isinstance(last_reply, bytes) else "error")
    assert terminal["message"]["timing"]["attempts"] == 2


def test_both_attempts_are_billed(gateway, upstream):
    slow = upstream.add_script(Reply(before_headers=HANG))
    fast = upstream.add_script(reply_after_request(slow, build_text_body("Fast.")))

    fetch_terminal(gateway, slow, fast, headers=build_auth_headers("billed"), prompt="word " * 400)

    rows = {row["model"]: row for row in fetch_usage_report(gateway, "billed")["data"]}
    assert (rows[fast.model]["input"], rows[fast.model]["estimatedRequests"]) == (12, 0)
    assert (rows[slow.model]["input"], rows[slow.model]["estimatedRequests"]) == (500, 1)


def test_hedge_needs_its_own_reservation(gateway, upstream):
    late = upstream.add_script(Reply(0.5, build_text_body("Late.")))
    unused = upstream.add_script(build_text_body("Unused."))

    terminal = fetch_terminal(gateway, late, unused, headers=build_auth_headers("low-budget"))

    assert (terminal["reason"], unused.requests) == ("stop", [])
    assert "usd_per_day" in terminal["message"]["warnings"][0]


def test_disconnect_closes_both_attempts(gateway, upstream):
    scripts = [upstream.add_script(SILENT_REPLY) for _ in range(2)]

    with gateway.open_stream(scripts[0].model, hedgeAfterMs=0, fallbacks=[scripts[1].model]):
        requests = [script.wait_for_request() for script in scripts]

    assert all(request.disconnect_event.wait(5) for request in requests)


def test_loser_continues_the_response_if_the_winner_fails(gateway, upstream):
    slow = upstream.add_script(SILENT_REPLY, build_text_body(" half."))
    truncated_reply = Reply(*build_frames(API, TextSpec("First"))[:3], 0.02, DROP)
    fast = upstream.add_script(reply_after_request(slow, truncated_reply))

    message = fetch_terminal(gateway, slow, fast, recovery="continue")["message"]

    assert (get_message_text(message), message["timing"]["attempts"]) == ("First half.", 3)


def test_alias_sets_the_default_on_compatible_routes(gateway, upstream):
    upstream.add_script(SILENT_REPLY, name="slow")
    upstream.add_script(build_text_body("Fast."), name="fast")
    body = {"model": "hedged", "messages": [{"role": "user", "content": "Hello."}]}

    response = gateway.http.post("/v1/chat/completions", json=body)

    assert response.json()["choices"][0]["message"]["content"] == "Fast."


def test_target_without_a_reservation_remains_a_fallback(gateway, upstream):
    failing = upstream.add_script(Reply(status=529, before_headers=0.5))
    fallback = upstream.add_script(build_text_body("Fallback."))

    terminal = fetch_terminal(gateway, failing, fallback, headers=build_auth_headers("low-budget"))

    assert get_message_text(terminal["message"]) == "Fallback."
