import random
from urllib.parse import urlencode

import pytest

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, build_frames
from tests.support.resumable_streams import API
from tests.support.tampering_proxy import TamperingProxy
from tests.support.upstream import Reply

WORDS = [f"{index} 안녕🙂 " for index in range(120)]
# Without it, the browser waits 3 s before each reconnect.
RETRY_FIELD_CHUNK = b"b\r\nretry: 20\n\n\r\n"
COLLECT_EVENTS_SCRIPT = """url => new Promise(resolve => {
    const source = new EventSource(url), items = [];
    source.onmessage = ({data}) => items.push(JSON.parse(data));
    source.addEventListener("message", () => reportFirstEvent(), {once: true});
    source.onerror = () => source.readyState === EventSource.CLOSED && resolve(items);
    setTimeout(resolve, 60000, null);
})"""


class StreamTruncator:
    """Truncates each event stream at a random byte, but the first one after its first event."""

    def __init__(self):
        self.statuses, self.truncated_bodies = [], []
        self._random = random.Random(4)

    def __call__(self):
        remaining_bytes, forwarded_bytes = None, b""

        def transform_response(data):
            nonlocal remaining_bytes, forwarded_bytes
            head = b""
            if data.startswith(b"HTTP/1.1 "):
                head, separator, data = data.partition(b"\r\n\r\n")
                head += separator
                self.statuses.append(int(head[9:12]))
                if b"text/event-stream" in head:
                    head += RETRY_FIELD_CHUNK
                    # Every eighth response has room for the terminal event with the whole message.
                    max_bytes = 9000 if len(self.truncated_bodies) % 8 == 7 else 600
                    remaining_bytes = self._random.randrange(
                        1 if self.truncated_bodies else 200, max_bytes
                    )
            if remaining_bytes is None:
                return head + data, False
            data = data[:remaining_bytes]
            remaining_bytes, forwarded_bytes = remaining_bytes - len(data), forwarded_bytes + data
            if not remaining_bytes:
                self.truncated_bodies.append(forwarded_bytes)
            return head + data, not remaining_bytes

        return transform_response


@pytest.mark.parametrize("store", ["memory", "valkey"])
@pytest.mark.parametrize("stream_format", ["events", "chunks"])
def test_event_source_receives_each_event_once_across_disconnects(
    request, browser, upstream, store, stream_format
):
    if store == "valkey":
        server = request.getfixturevalue("get_module_replica")("owner")
    else:
        server = request.getfixturevalue("gateway")
    steps = [step for frame in build_frames(API, TextSpec(*WORDS)) for step in (frame, 0.01)]
    script, truncator = upstream.add_script(Reply(*steps)), StreamTruncator()
    query = {"model": script.model, "prompt": "Hi", "format": stream_format, "coalesceMs": 0}

    with TamperingProxy(server.port, truncator) as proxy, browser.new_page() as page:
        # Chromium may discard the bytes that arrive just before a disconnect. If that loses the
        # first id, its reconnect is a new request, so the first disconnect waits for an event.
        proxy.may_disconnect.clear()
        page.expose_function("reportFirstEvent", lambda: proxy.may_disconnect.set())
        page.goto(f"http://127.0.0.1:{proxy.port}/healthz")
        items = page.evaluate(COLLECT_EVENTS_SCRIPT, f"/v1/stream?{urlencode(query)}")

    assert items, "the browser never stopped reconnecting"
    if stream_format == "events":
        assert get_message_text(assert_event_grammar(items)["message"]) == "".join(WORDS)
    else:
        chunk_types = ["block-start", *["text-delta"] * len(WORDS), "block-end", "usage", "finish"]
        assert [item["type"] for item in items] == chunk_types
        assert [item["text"] for item in items[1:-3]] == WORDS
    assert len(script.requests) == 1
    assert sum(not body.rstrip(b"\r\n").endswith(b"}") for body in truncator.truncated_bodies) >= 5
    assert truncator.statuses.count(204) == 1
    assert truncator.statuses[-1] == 204
