import asyncio
import gc
import weakref
from functools import partial

import pytest

from streamweir.common.coarse_timer import CoarseTimeout, call_after


@pytest.mark.parametrize("seconds", [0, 0.0149, 0.503])
def test_a_callback_is_not_called_early(seconds):
    async def measure_delay():
        loop, called = asyncio.get_running_loop(), asyncio.Event()
        started_at = loop.time()
        call_after(loop, seconds, called.set)
        await called.wait()
        return loop.time() - started_at

    assert asyncio.run(measure_delay()) >= seconds


def test_a_removed_or_failing_callback_does_not_affect_the_others(caplog):
    async def run_callbacks():
        loop, calls, finished = asyncio.get_running_loop(), [], asyncio.Event()
        kept, removed = partial(calls.append, "kept"), partial(calls.append, "removed")
        call_after(loop, 0.5, kept)
        call_after(loop, 0.5, removed).pop(removed)
        call_after(loop, 0.5, lambda: 1 / 0)
        call_after(loop, 0.52, finished.set)
        await finished.wait()
        return calls

    assert asyncio.run(run_callbacks()) == ["kept"]
    assert "ZeroDivisionError" in caplog.text


def test_a_closed_event_loop_is_not_retained():
    async def set_and_cancel():
        loop = asyncio.get_running_loop()
        call_after(loop, 60, loop.stop).pop(loop.stop)
        return weakref.ref(loop)

    loop_reference = asyncio.run(set_and_cancel())
    gc.collect()

    assert loop_reference() is None


def test_a_timeout_interrupts_only_its_own_block():
    async def run_blocks():
        with CoarseTimeout(0):
            pass
        await asyncio.sleep(0.005)
        with pytest.raises(TimeoutError), CoarseTimeout(0):
            await asyncio.Event().wait()
        return asyncio.current_task().cancelling()

    assert asyncio.run(run_blocks()) == 0


def test_a_timeout_does_not_hide_another_cancellation():
    async def cancel_within_timeout():
        with CoarseTimeout(0):
            try:
                await asyncio.Event().wait()
            finally:
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_within_timeout())
