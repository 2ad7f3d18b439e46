"""Drains a worker on SIGTERM, on SIGINT, and when its parent process exits."""

import asyncio
import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Final

import uvicorn

from streamweir.gateway.active_streams import ActiveStreams

_PARENT_POLL_SECONDS: Final = 0.2


@contextmanager
def drain_on_signals(active_streams: ActiveStreams, drain_timeout: float) -> Iterator[None]:
    """Calls uvicorn's signal handler only after the drain.

    The port stays open until then, so that probes see the drain and readers can still resume.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    loop = asyncio.get_running_loop()
    drain_tasks: list[asyncio.Task[None]] = []

    async def drain_and_stop(signal_number: int, seconds: float) -> None:
        await active_streams.drain(seconds)
        if callable(stop_server := previous_handlers[signal_number]):
            stop_server(signal.SIGTERM, None)

    def start_drain(signal_number: int) -> None:
        if not drain_tasks:
            drain_tasks.append(loop.create_task(drain_and_stop(signal_number, drain_timeout)))
        elif signal_number == signal.SIGINT:
            # A second Ctrl-C does not wait, but every stream still gets its terminal event.
            drain_tasks.append(loop.create_task(drain_and_stop(signal_number, 0)))

    def handle_signal(signal_number: int, _: FrameType | None) -> None:
        loop.call_soon_threadsafe(start_drain, signal_number)

    previous_handlers = {
        int(signal_number): signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def drain_on_parent_exit(parent: BaseProcess) -> None:
    """Call this on the worker's event loop, before `drain_on_signals`."""
    # The supervisor creates the server, whose signal handler is the only way to reach it from here.
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    assert isinstance(server, uvicorn.Server)
    loop = asyncio.get_running_loop()

    def check_parent() -> None:
        if not server.started or parent.is_alive():
            loop.call_later(_PARENT_POLL_SECONDS, check_parent)
            return
        logging.getLogger("streamweir").warning(
            "Parent process %d has exited. This worker closes its port and drains.", parent.pid
        )
        # Unlike in other drains, the port closes first, so that a new gateway can bind it.
        for listener in server.servers:
            listener.close()
        signal.raise_signal(signal.SIGTERM)

    check_parent()
