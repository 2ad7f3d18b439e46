import asyncio
import random

import pytest

from streamweir.server.batched_transport import BatchedTransport, WriteBatch


class RecordingTransport:
    def __init__(self):
        self.writes, self.is_closed = [], False

    def write(self, data):
        assert not self.is_closed
        self.writes.append(data)

    def close(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed


def run_with_transports(write, count=1):
    """Calls `write` with batched transports, and returns what reached each socket."""

    async def run():
        batch, sockets = WriteBatch(), [RecordingTransport() for _ in range(count)]
        loop = asyncio.get_running_loop()
        await write(*(BatchedTransport(socket, batch, loop) for socket in sockets))
        await asyncio.sleep(0)
        return [socket.writes for socket in sockets]

    return asyncio.run(run())


def test_the_writes_of_one_iteration_merge():
    async def write(transport):
        transport.write(b"head")
        transport.write_chunk(b"")
        transport.write_chunk(b"0123456789")

    assert run_with_transports(write) == [[b"heada\r\n0123456789\r\n"]]


def test_close_writes_the_pending_data_and_nothing_after_it():
    async def write(transport):
        transport.write(b"last")
        transport.close()
        transport.write(b"late")
        transport.write(bytes(100_000))

    assert run_with_transports(write) == [[b"last"]]


@pytest.mark.parametrize("seed", range(5))
def test_each_client_receives_its_bytes_in_order(seed):
    generator, expected = random.Random(seed), [b""] * 3

    async def write(*transports):
        for _ in range(200):
            index, size = generator.randrange(3), generator.choice([0, 1, 500, 9000, 20_000])
            data = generator.randbytes(size)
            expected[index] += data
            transports[index].write(data)
            if generator.random() < 0.2:
                await asyncio.sleep(0)

    assert [b"".join(writes) for writes in run_with_transports(write, 3)] == expected
