"""The path from the coalescer to a stream's reader, driven without sockets or a clock."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest

from streamweir.common.errors import GatewayError
from streamweir.common.large_events import LARGE_EVENT_BYTES
from streamweir.gateway.event_dispatcher import EventDispatcher
from streamweir.gateway.event_queue import EventQueue
from streamweir.providers.decoding.frame_recorder import ForwardedFrames
from streamweir.storage.streams.recovery import build_error_event
from streamweir.stream import File, Start, StreamRequest, Usage
from streamweir.stream.events import BlockEnd, TextDelta, TextStart


@pytest.mark.parametrize("keeps_polling", [False, True])
def test_a_poll_writes_every_delta_that_it_read(keeps_polling):
    """They may have been in the socket for `coalesceMs` already."""
    written, ticks = [], []
    timer = SimpleNamespace(is_busy=True, call_at=lambda _, on_tick, __: ticks.append(on_tick))
    request = StreamRequest(model="m", prompt="Hi", coalesce_ms=50)
    dispatcher = EventDispatcher(request, SimpleNamespace(write=written.extend), timer)

    def receive_block(index, now):
        dispatcher.coalescer.push(TextStart(content_index=index))
        for text in "abc":
            dispatcher.coalescer.push_delta(TextDelta, index, text)
        dispatcher.dispatch_due_events(now)

    def poll(_):
        receive_block(1, now=0.055)
        return keeps_polling

    dispatcher.coalescer.push(TextStart(content_index=0))
    dispatcher.coalescer.push_delta(TextDelta, 0, "first")
    dispatcher.dispatch_due_events(0.009)
    dispatcher.coalescer.push_delta(TextDelta, 0, "second")
    dispatcher.dispatch_due_events(0.01)
    dispatcher.response = SimpleNamespace(poll=poll)
    ticks.pop()(0.055)

    assert [event.delta for event in written[-2:] if event.type == "text_delta"] == ["a", "bc"]


def test_a_delta_does_not_overtake_the_events_that_were_unread_after_a_timeout():
    async def read_after_timeout():
        queue, bypassing_events = EventQueue(asyncio.get_running_loop()), []
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await queue.read_batch()
        queue.unread([Start(id="a", model="m")])
        queue.on_batch = lambda events: bypassing_events.extend(events) or True
        queue.write([TextDelta(content_index=0, delta="x")])
        return [event.type for event in (*bypassing_events, *await queue.read_batch())]

    assert asyncio.run(read_after_timeout()) == ["start", "text_delta"]


def test_a_waiting_reader_is_woken_only_for_a_large_or_terminal_event():
    first_content = [TextStart(content_index=0), TextDelta(content_index=0, delta="x")]
    file = File(mime_type="image/png", data="A" * (LARGE_EVENT_BYTES + 1))
    large_batch = [BlockEnd(content_index=1, block=file), TextStart(content_index=2)]
    passthrough_batch = [ForwardedFrames(0, "", file.data.encode())]
    error = GatewayError("aborted", "Cancelled.").info
    terminal_batch = [build_error_event(error, "m", [], Usage())]
    batches = [large_batch, passthrough_batch, terminal_batch]

    async def write_batches():
        queue, offered, read = EventQueue(asyncio.get_running_loop()), [], []
        queue.on_batch = lambda events: offered.append(events) or True
        for batch in batches:
            reader = asyncio.create_task(queue.read_batch())
            await asyncio.sleep(0)
            queue.write(first_content)
            queue.write(batch)
            read.append(await asyncio.wait_for(reader, 10))
        return offered, read

    assert asyncio.run(write_batches()) == ([first_content] * 3, batches)
