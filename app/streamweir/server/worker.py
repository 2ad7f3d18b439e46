"""One worker process: opens the runtime, serves its application, and tunes the interpreter."""

import asyncio
import gc
import logging
import multiprocessing
import sys
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from typing import Final

from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from streamweir.api.outer_layers import create_deferred_app
from streamweir.runtime import Runtime, open_runtime
from streamweir.server.config_watcher import ConfigWatcher
from streamweir.server.shutdown import drain_on_parent_exit, drain_on_signals
from streamweir.server.signals import start_sighup_listener
from streamweir.settings import Configuration
from streamweir.telemetry.logging import configure_logging

# The young generations stay small, because a collection blocks the event loop.
_GC_THRESHOLDS: Final = (5000, 1, 800)
# A full collection takes over 50 ms if it must traverse the objects of a huge request.
_DEFERRED_GC_THRESHOLDS: Final = (5000, 1, 80_000)
# The longest that a thread, such as one that parses a large body, may keep the GIL from the loop.
_SWITCH_INTERVAL_SECONDS: Final = 0.001
_HEAP_BLOCK_BYTES: Final = 4 * 2**20


@dataclass(slots=True)
class WorkerConfig:
    """The supervisor keeps `current` up to date, and pickles it for each worker that it starts."""

    current: Configuration


class WorkerApp:
    """The ASGI application for uvicorn. Its lifespan owns the runtime."""

    def __init__(self, worker_config: WorkerConfig) -> None:
        config = worker_config.current
        if config.settings.workers > 1 and (parent := multiprocessing.parent_process()):
            configure_logging(config.settings)
            drain_on_parent_exit(parent)
        self._config = config
        # This router handles only the lifespan call, which replaces `_handler` before the port
        # opens.
        self._handler: ASGIApp = Router(lifespan=self._serve_runtime)

    # Not a coroutine, whose frame every write of a stream would have to resume.
    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._handler(scope, receive, send)

    @asynccontextmanager
    async def _serve_runtime(self, _: object) -> AsyncIterator[None]:
        async with open_runtime(self._config) as runtime:
            self._handler = create_deferred_app(runtime)
            _tune_interpreter()
            runtime.request_memory.observe_huge_requests(_defer_full_collections)
            drain_timeout = self._config.settings.timeouts.drain
            apply_config = partial(_apply_config, runtime, asyncio.get_running_loop())
            with (
                closing(ConfigWatcher(self._config, apply_config)) as watcher,
                drain_on_signals(runtime.gateway.active_streams, drain_timeout),
            ):
                start_sighup_listener(watcher.request_reload)
                yield


def _apply_config(runtime: Runtime, loop: asyncio.AbstractEventLoop, config: Configuration) -> None:
    asyncio.run_coroutine_threadsafe(runtime.reload(config), loop).result()
    logging.getLogger("streamweir").setLevel(config.settings.log_level.upper())


def _tune_interpreter() -> None:
    # Modules and schemas live as long as the process, so collections need not traverse them.
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    # glibc keeps free heap up to twice the largest block freed so far. With less than this, each
    # 400 KB chat request returns its pages to the kernel, and the next one faults them in again.
    bytes(_HEAP_BLOCK_BYTES)


def _defer_full_collections(is_deferred: bool) -> None:
    gc.set_threshold(*(_DEFERRED_GC_THRESHOLDS if is_deferred else _GC_THRESHOLDS))
