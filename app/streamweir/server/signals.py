"""Blocks and receives SIGHUP, which would otherwise terminate the process."""

import signal
import sys
import threading
from collections.abc import Callable


def block_sighup() -> None:
    """Call before any thread starts.

    Unlike a handler, a signal mask is inherited by workers from their first instruction, and
    uvicorn's supervisor, which would restart them, does not replace it.
    """
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})


def start_sighup_listener(on_sighup: Callable[[], None]) -> None:
    """Calls `on_sighup` on a thread for each blocked SIGHUP, including one that is pending."""
    if sys.platform == "win32":
        return

    def receive_signals() -> None:
        while signal.sigwait({signal.SIGHUP}):
            on_sighup()

    threading.Thread(target=receive_signals, name="sighup", daemon=True).start()
