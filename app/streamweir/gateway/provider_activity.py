"""Each provider's recent attempts and failures in this process, for `/admin/providers`."""

import time
from collections import defaultdict, deque
from datetime import UTC, datetime
from functools import partial
from typing import Final

from msgspec import Struct

from streamweir.gateway.retries import UNHEALTHY_CODES
from streamweir.providers.provider import Target
from streamweir.stream.admin import ProviderFailure
from streamweir.stream.events import TerminalEvent

MAX_RECENT_FAILURES: Final = 10
# The length to which a report truncates a model name or a request id.
MAX_TEXT_CHARS: Final = 200
_WINDOW_MINUTES: Final = 15
_FAILURE_CODES: Final = UNHEALTHY_CODES | {"permission"}


class _MinuteCounts(Struct, gc=False):
    minute: float
    attempt_count: int = 0
    failure_count: int = 0


class ProviderActivity:
    """A `RequestObserver` that all requests share."""

    def __init__(self) -> None:
        self._counts: dict[str, deque[_MinuteCounts]] = defaultdict(
            partial(deque, maxlen=_WINDOW_MINUTES)
        )
        self._failures: dict[str, deque[ProviderFailure]] = defaultdict(
            partial(deque, maxlen=MAX_RECENT_FAILURES)
        )

    def on_attempt_end(self, target: Target, outcome: TerminalEvent, seconds: float) -> None:
        error = outcome.error if outcome.type == "error" else None
        if error and not error.provider:
            # The gateway ended the attempt, so it shows nothing about the provider.
            return
        counts, minute = self._counts[target.provider.name], time.time() // 60
        if not counts or counts[-1].minute != minute:
            counts.append(_MinuteCounts(minute))
        counts[-1].attempt_count += 1
        if error and error.code in _FAILURE_CODES:
            counts[-1].failure_count += 1
            failure = ProviderFailure(
                at=datetime.now(UTC),
                model=target.model[:MAX_TEXT_CHARS],
                code=error.code,
                status=error.status,
                request_id=error.request_id and error.request_id[:MAX_TEXT_CHARS],
            )
            self._failures[target.provider.name].append(failure)

    def on_request_end(self, terminal: TerminalEvent | None) -> None:
        pass

    def count_attempts(self, provider_name: str) -> tuple[int, int]:
        """Returns the numbers of attempts and of failures in the last `_WINDOW_MINUTES`."""
        first_minute = time.time() // 60 - _WINDOW_MINUTES + 1
        attempt_count = failure_count = 0
        for counts in self._counts.get(provider_name, ()):
            if counts.minute >= first_minute:
                attempt_count += counts.attempt_count
                failure_count += counts.failure_count
        return attempt_count, failure_count

    def list_failures(self, provider_name: str) -> list[ProviderFailure]:
        return list(self._failures.get(provider_name, ()))
