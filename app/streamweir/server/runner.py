"""Runs the application under uvicorn."""

import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvicorn
from uvicorn.supervisors import Multiprocess

from streamweir.api.middleware.authentication import check_network_exposure
from streamweir.common.errors import ConfigError
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.runtime import build_config_snapshot
from streamweir.server.banner import format_banner
from streamweir.server.batched_transport import WriteBatch
from streamweir.server.config_watcher import ConfigWatcher
from streamweir.server.http_protocol import ServerHttpProtocol
from streamweir.server.signals import start_sighup_listener
from streamweir.server.worker import WorkerApp, WorkerConfig
from streamweir.settings import Configuration
from streamweir.settings.reloading import plan_reload
from streamweir.storage.database.drivers import create_driver
from streamweir.storage.database.preparation import prepare_database
from streamweir.telemetry.logging import configure_logging
from streamweir.telemetry.metrics import share_metrics_between_workers

# Longer than a load balancer's usual 60 s idle timeout, so that it never reuses a closing
# connection.
_KEEP_ALIVE_SECONDS = 75
# The time after the drain in which the last frames can reach their readers.
_FLUSH_SECONDS = 3
# A worker replies only after its imports, which can exceed uvicorn's 5 s on a loaded machine.
_WORKER_HEALTH_CHECK_SECONDS = 30


def validate_server_config(config: Configuration) -> ConfigSnapshot:
    """Raises `ConfigError` as `build_config_snapshot` does, and for the server's own settings."""
    snapshot = build_config_snapshot(config)
    check_network_exposure(config)
    if config.settings.workers > 1 and not config.settings.valkey_url:
        message = "is above 1, which needs `valkey_url`: workers share their streams through it."
        raise config.build_config_error("workers", text=message)
    return snapshot


def run_server(config: Configuration) -> None:
    settings = config.settings
    if any(isinstance(hook, str) and ".py:" not in hook for _, hook in settings.hooks):
        # A hook's module may import its siblings lazily. Workers inherit `sys.path`.
        sys.path.append(str(Path.cwd()))
    router = validate_server_config(config).router
    _raise_open_file_limit()
    listener = _bind_socket(settings.host, settings.port)
    # After binding, so that a running earlier release keeps its schema if this one cannot start.
    prepare_database(create_driver(settings))
    print(format_banner(config, router, listener.getsockname()[1]), flush=True)
    configure_logging(settings)
    worker_config = WorkerConfig(config)
    server_config = uvicorn.Config(
        partial(WorkerApp, worker_config),
        factory=True,
        http=partial(ServerHttpProtocol, timeouts=settings.timeouts, write_batch=WriteBatch()),  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        interface="asgi3",
        workers=settings.workers,
        backlog=4096,
        log_config=None,
        log_level="warning",
        # The access log would contain query strings, and so prompts and stream tokens.
        access_log=False,
        # Only the socket address may decide whether a client is local.
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        timeout_worker_healthcheck=_WORKER_HEALTH_CHECK_SECONDS,
    )
    if settings.workers > 1:
        with share_metrics_between_workers():
            _run_supervisor(Multiprocess(server_config, sockets=[listener]), worker_config)
        return
    # uvicorn raises the signal again after an orderly stop, which would look like a crash.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt):
        uvicorn.Server(server_config).run(sockets=[listener])


def _run_supervisor(supervisor: Multiprocess, worker_config: WorkerConfig) -> None:
    """Also follows the configuration, so that a replacement worker starts with the current one."""

    def store_config(loaded: Configuration) -> None:
        config = plan_reload(worker_config.current, loaded).config
        build_config_snapshot(config)
        worker_config.current = config

    def forward_sighup() -> None:
        watcher.request_reload()
        for worker in list(supervisor.processes):
            if worker.pid and worker.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, signal.SIGHUP)

    watcher = ConfigWatcher(worker_config.current, store_config, logs_errors=False)
    start_sighup_listener(forward_sighup)
    supervisor.run()


def _bind_socket(host: str, port: int) -> socket.socket:
    """Bound but not yet listening, so a connection succeeds only once the gateway is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        message = f"Cannot listen on {host}, port {port}: {error.strerror}."
        raise ConfigError(f"{message} Choose another with --host or --port.") from None
    listener.set_inheritable(True)
    return listener


def _raise_open_file_limit() -> None:
    """A stream holds two sockets, and the usual soft limit is 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, but rejects values above its internal limit.
    for new_limit in (hard_limit, 65_536, 10_240):
        with suppress(ValueError, OSError):
            if new_limit > soft_limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
                return
