"""A large read reaches its consumer in slices, between which the event loop runs."""

import asyncio
import random

import pytest

from streamweir.common.errors import GatewayError
from streamweir.providers.transport.response import HttpResponse


class FakeConnection:
    is_paused = False

    def set_paused(self, is_paused):
        self.is_paused = is_paused


@pytest.mark.parametrize("is_consumer_waiting", [False, True])
def test_large_read_is_consumed_in_slices_before_the_failure_that_follows_it(is_consumer_waiting):
    body = random.Random(0).randbytes(300_000)
    slices, turn_markers = [], []

    async def read_body():
        loop, connection = asyncio.get_running_loop(), FakeConnection()
        response = HttpResponse(connection, loop)
        response.on_head(200)

        def consume_slice(data):
            slices.append((data, len(turn_markers)))
            loop.call_soon(turn_markers.append, None)
            return False

        task = asyncio.create_task(response.consume(consume_slice))
        if is_consumer_waiting:
            await asyncio.sleep(0)
        response.on_body(body[:250_000])
        assert connection.is_paused
        response.on_body(body[250_000:])
        response.on_end(GatewayError("upstream_disconnected", "Lost.").info)
        with pytest.raises(GatewayError, match="Lost"):
            await task

    asyncio.run(read_body())
    assert b"".join(data for data, _ in slices) == body
    assert max(len(data) for data, _ in slices) == 64 * 1024
    assert [turn_index for _, turn_index in slices[:4]] == [0, 1, 2, 3]
