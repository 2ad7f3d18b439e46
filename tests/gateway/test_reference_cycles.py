"""A request may be 64 MiB, so it must be freed when it ends, not at the next collection."""

import asyncio
import gc

import pytest

from streamweir.gateway.gateway import Gateway
from streamweir.gateway.request_context import Caller
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.transport.router import create_transport
from streamweir.runtime import build_config_snapshot, preload_request_path
from streamweir.settings import Configuration, Settings
from streamweir.stream import StreamRequest
from tests.support.response_builders import (
    TextSpec,
    build_frames,
    build_stream_body,
    encode_named_frame,
)
from tests.support.upstream import APIS, DROP, HANG, Reply, build_error_reply

API = APIS[0]
STREAM_START = b"".join(build_frames(API, TextSpec("So far"))[:3])
# Each with the number of batches that the reader reads before it disconnects.
SCENARIOS = {
    "done": (build_stream_body(API, TextSpec("Hi")), 99),
    "refused": (build_error_reply(500), 99),
    "never answered": (Reply(before_headers=DROP), 99),
    "dropped": (Reply(STREAM_START, 0.02, DROP), 99),
    "failed": (Reply(STREAM_START, 0.02, encode_named_frame("error", error="No."), HANG), 99),
    "malformed": (Reply(STREAM_START, 0.02, b"data: {\n\n", HANG), 99),
    "timed out": (Reply(STREAM_START, HANG), 99),
    "left at once": (Reply(HANG), 0),
    "left in mid-answer": (Reply(STREAM_START, HANG), 2),
}


async def read_batches(gateway, request_fields, batch_count):
    request = StreamRequest(prompt="Hello.", **request_fields)
    queue = gateway.stream(await gateway.admit(Caller(), request))
    for _ in range(batch_count):
        if not queue.is_finished:
            await queue.read_batch()
    queue.close()


async def collect_cyclic_garbage_types(settings, request_fields, batch_count):
    snapshot = build_config_snapshot(Configuration(settings))
    transport = create_transport(settings.timeouts.connect)
    gateway = Gateway(snapshot, transport)
    preload_request_path()
    gc.collect()
    gc.disable()
    try:
        await read_batches(gateway, request_fields, batch_count)
        await transport.close()
        await asyncio.sleep(0.1)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return {type(value) for value in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


@pytest.mark.parametrize("is_hedged_and_continued", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_request_and_response_are_freed_without_the_garbage_collector(
    upstream, scenario, is_hedged_and_continued
):
    reply, batch_count = SCENARIOS[scenario]
    settings = Settings(
        providers={API: {"api": API, "base_url": upstream.url}},
        retry={"max_attempts": 2, "base_delay": 0},
        timeouts={"idle": 0.3},
    )
    fields = {"model": upstream.add_script(reply).model}
    if is_hedged_and_continued:
        fallbacks = [upstream.add_script(reply).model]
        fields |= {"recovery": "continue", "hedge_after_ms": 0, "fallbacks": fallbacks}

    garbage = asyncio.run(collect_cyclic_garbage_types(settings, fields, batch_count))

    assert not garbage & {StreamRequest, BlockBuilder}
