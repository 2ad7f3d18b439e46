"""Starts the next target concurrently with a slow one, and keeps the first to send content."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.gateway.attempt_loop import AttemptLoop
from streamweir.gateway.terminal_event import add_warnings, append_first_error
from streamweir.stream import Coalescer, Error, ErrorInfo, Event
from streamweir.stream.events import DeltaEvent, TerminalEvent

_LOST_RACE_ERROR: Final = GatewayError("aborted", "Another target responded first.").info


class _FirstEventListener:
    """An event sink that calls `on_event` before it forwards a block's first event."""

    def __init__(self, coalescer: Coalescer, on_event: Callable[[], None]) -> None:
        self._coalescer = coalescer
        self._on_event = on_event

    def push(self, event: Event) -> None:
        self._on_event()
        self._coalescer.push(event)

    def push_delta(self, delta_class: type[DeltaEvent], index: int, text: str) -> None:
        self._coalescer.push_delta(delta_class, index, text)


class HedgedRace:
    """At most two loops run at a time. They share the request's remaining targets."""

    def __init__(self, primary: AttemptLoop, coalescer: Coalescer, delay_seconds: float) -> None:
        # The winner, or until there is one, the earliest loop that is still running.
        self.leader = primary
        self._coalescer = coalescer
        self._delay_seconds = delay_seconds
        self._tasks: dict[AttemptLoop, asyncio.Task[TerminalEvent | None]] = {}
        # The loop that runs concurrently with `leader`, until one of them wins or fails.
        self._secondary_loop: AttemptLoop | None = None
        self._first_failure: Error | None = None

    async def run(self) -> TerminalEvent:
        primary = self.leader
        self._tasks[primary] = asyncio.create_task(self._run_loop(primary))
        try:
            done, _ = await asyncio.wait(self._tasks.values(), timeout=self._delay_seconds)
            if not done and not primary.has_content and (hedge := primary.fork()):
                self._start_hedge(hedge)
            pending = set(self._tasks.values())
            while True:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    if not task.cancelled() and (terminal := task.result()):
                        return terminal
        finally:
            for task in self._tasks.values():
                task.cancel()
            self._tasks.clear()

    def interrupt(self, error: ErrorInfo) -> TerminalEvent:
        for task in self._tasks.values():
            task.cancel()
        self._select_winner(self.leader)
        return self.leader.interrupt(error)

    def _start_hedge(self, hedge: AttemptLoop) -> None:
        self._secondary_loop = hedge
        for loop in (self.leader, hedge):
            on_event = partial(self._select_winner, loop)
            loop.redirect_events(_FirstEventListener(self._coalescer, on_event))
        self._tasks[hedge] = asyncio.create_task(self._run_loop(hedge))

    async def _run_loop(self, loop: AttemptLoop) -> TerminalEvent | None:
        """Returns None if the other loop provides the terminal event."""
        try:
            terminal = await loop.run()
        except asyncio.CancelledError:
            # A cancelled task would keep its traceback, and so the request.
            return None
        except GatewayError:
            if self._secondary_loop:
                self._remove_loop(loop)
                return None
            if self._first_failure is None:
                raise
            return _add_loop_totals(self._first_failure, loop)
        if (
            self._secondary_loop
            and isinstance(terminal, Error)
            and terminal.error.code != "content_filter"
        ):
            self._first_failure = terminal
            self._remove_loop(loop)
            return None
        if self._secondary_loop:
            self._select_winner(loop)
            return _add_loop_totals(terminal, loop)
        if isinstance(terminal, Error) and self._first_failure and not loop.has_content:
            return append_first_error(terminal, self._first_failure)
        return terminal

    def _select_winner(self, winner: AttemptLoop) -> None:
        """Runs inside the winner's decoder, so the loser can never add an event."""
        if self._secondary_loop is None:
            return
        loser = self.leader if winner is self._secondary_loop else self._secondary_loop
        # After an internal error, `run` has already cancelled the tasks.
        if task := self._tasks.get(loser):
            task.cancel()
        loser.redirect_events(Coalescer(0))
        is_running = loser.is_attempt_running
        usage = loser.interrupt(_LOST_RACE_ERROR).message.usage
        if is_running:
            cost = f" (${usage.cost:.6f})" if usage.cost else ""
            loser.warnings.append(
                f"{loser.attempt.target} was cancelled in a hedge. Its {usage.total_tokens} "
                f"estimated tokens{cost} are billed, in addition to `usage`."
            )
        winner.attempts.restore_fallback(loser.attempts.target)
        self._remove_loop(loser)

    def _remove_loop(self, loop: AttemptLoop) -> None:
        """Makes the other loop the leader, and reports `loop`'s attempts and warnings with it."""
        assert self._secondary_loop is not None
        self.leader = self._secondary_loop if loop is self.leader else self.leader
        self._secondary_loop = None
        # A budget that cannot hold two reservations may still pay for a fallback.
        loop.attempts.restore_skipped_targets()
        loop.attempt.close()
        loop.redirect_events(Coalescer(0))
        self.leader.redirect_events(self._coalescer)
        self.leader.attempt_count += loop.attempt_count
        self.leader.warnings += loop.warnings


def _add_loop_totals(terminal: TerminalEvent, loop: AttemptLoop) -> TerminalEvent:
    """Adds the attempts and warnings that `loop` has gained since `terminal` was built."""
    timing = terminal.message.timing.model_copy(update={"attempts": loop.attempt_count})
    message = terminal.message.model_copy(update={"timing": timing})
    return add_warnings(terminal.model_copy(update={"message": message}), loop.warnings)
