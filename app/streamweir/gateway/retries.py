"""The retry loop: backoff, fallback to the next target, and cooldown of failing targets."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Final, Self, TypeVar

from streamweir.common.errors import GatewayError
from streamweir.providers.provider import Target
from streamweir.providers.rate_limits import parse_exhausted_seconds
from streamweir.settings.limits import Retry
from streamweir.stream import ErrorCode, ErrorInfo

T = TypeVar("T")

# These error codes get no fallback: another model would not help, or would bypass a content filter.
_FINAL_CODES: Final[frozenset[ErrorCode]] = frozenset({"aborted", "content_filter", "internal"})
# These error codes describe the target's state rather than one request, so they start a cooldown.
UNHEALTHY_CODES: Final[frozenset[ErrorCode]] = frozenset(
    {
        "authentication",
        "overloaded",
        "quota",
        "rate_limit",
        "timeout",
        "upstream_disconnected",
        "upstream_error",
        "upstream_malformed",
    }
)
_MAX_TRACKED_TARGETS: Final = 4096
_MAX_COOLDOWN_SECONDS: Final = 600
# After this TTL, `reasoning.summary` is requested again, since the provider may have verified the
# organization.
_SUMMARY_REJECTION_TTL_SECONDS: Final = 3600


class FirstContentTimeout(ErrorInfo):
    """The error for `timeouts.first_content`. On the wire it is an ordinary `timeout`."""


class ExpiringTargetSet:
    """A bounded set of targets, keyed by name, in which each one expires."""

    def __init__(self) -> None:
        self._deadlines: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._deadlines)

    def __contains__(self, target: Target) -> bool:
        return bool(self._deadlines) and self._deadlines.get(str(target), 0) > time.monotonic()

    def add(self, target: Target, ttl_seconds: float) -> None:
        if len(self._deadlines) >= _MAX_TRACKED_TARGETS:
            del self._deadlines[next(iter(self._deadlines))]
        self._deadlines[str(target)] = time.monotonic() + ttl_seconds

    def list_models(self, provider_name: str) -> list[tuple[str, float]]:
        """Returns each of the provider's models in the set, with its remaining seconds."""
        prefix, now = f"{provider_name}/", time.monotonic()
        return [
            (name.removeprefix(prefix), deadline - now)
            for name, deadline in self._deadlines.items()
            if deadline > now and name.startswith(prefix)
        ]

    def discard(self, target: Target) -> None:
        if self._deadlines:
            self._deadlines.pop(str(target), None)


class TargetHealth:
    """What earlier requests learned about the targets, so that later ones do not fail again."""

    def __init__(self) -> None:
        self.in_cooldown = ExpiringTargetSet()
        # The targets whose rate limit is used up. Only requests to a weighted alias record them.
        self.exhausted = ExpiringTargetSet()
        # The targets that reject the gateway's default `reasoning.summary`.
        self.rejecting_summary = ExpiringTargetSet()

    def is_unavailable(self, target: Target) -> bool:
        return target in self.in_cooldown or target in self.exhausted

    def record_rate_limits(self, target: Target, headers: Mapping[str, str]) -> None:
        if (seconds := parse_exhausted_seconds(headers)) > 0:
            self.exhausted.add(target, min(seconds, _MAX_COOLDOWN_SECONDS))

    def record_summary_rejection(self, target: Target) -> None:
        self.rejecting_summary.add(target, _SUMMARY_REJECTION_TTL_SECONDS)


class AttemptIterator:
    """Yields the target of each attempt of one request, after any backoff delay.

    The loop ends unless its body calls `schedule_retry` or `schedule_repeat`:

        async for _ in attempts:
            outcome = await attempts.select_target(send_request, can_skip)
            if isinstance(outcome, ErrorInfo):
                attempts.schedule_retry(outcome)
    """

    __slots__ = (
        "_delay", "_fallbacks", "_health", "_settings", "_skipped_targets",
        "_sleep", "_target_attempt_count", "is_balanced", "max_attempts", "target",
    )  # fmt: skip

    def __init__(
        self,
        targets: Sequence[Target],
        settings: Retry,
        health: TargetHealth,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
        *,
        is_balanced: bool = False,
    ) -> None:
        if len(targets) > 1 and (health.in_cooldown or health.exhausted):
            # An unavailable target is tried last, not dropped: it may be the only one that works.
            targets = sorted(targets, key=health.is_unavailable)
        self.target, *self._fallbacks = targets
        self.max_attempts = settings.max_attempts * len(targets)
        self._settings = settings
        self._health = health
        self._sleep = sleep
        self.is_balanced = is_balanced
        self._target_attempt_count = 1
        self._skipped_targets: tuple[Target, ...] = ()
        # Seconds until the next attempt, or None if none is scheduled.
        self._delay: float | None = 0

    @property
    def is_scheduled(self) -> bool:
        return self._delay is not None

    @property
    def has_fallback(self) -> bool:
        return bool(self._fallbacks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Target:
        delay, self._delay = self._delay, None
        if delay is None:
            raise StopAsyncIteration
        if delay:
            await self._sleep(delay)
        return self.target

    async def select_target(
        self,
        prepare: Callable[[Target], Awaitable[T]],
        can_skip: Callable[[Target, GatewayError], bool],
    ) -> T:
        """Return `prepare(target)` for the first target that accepts the request.

        Raises the error of the last target, or of one for which `can_skip` is false.
        """
        while True:
            try:
                return await prepare(self.target)
            except GatewayError as error:
                self._skipped_targets += (self.target,)
                if not (can_skip(self.target, error) and self._advance_target()):
                    raise

    def schedule_retry(self, error: ErrorInfo) -> float | None:
        """Schedule a retry or a fallback after `error`. Returns its delay, or None for neither."""
        self._delay = self._compute_delay(error)
        return self._delay

    def schedule_repeat(self) -> None:
        """Schedule a changed request to the same target, with no delay. It is not a retry."""
        self._delay = 0

    def list_fallbacks(self) -> list[Target]:
        return self._fallbacks.copy()

    def remove_fallbacks(self) -> None:
        self._fallbacks.clear()

    def fork(self) -> "AttemptIterator | None":
        """Returns an iterator that starts at the next target and shares the remaining ones."""
        if not self._fallbacks:
            return None
        fork = AttemptIterator([self._fallbacks.pop(0)], self._settings, self._health, self._sleep)
        fork._fallbacks, fork.is_balanced = self._fallbacks, self.is_balanced
        return fork

    def restore_fallback(self, target: Target) -> None:
        """Makes the target of a cancelled fork the next one."""
        self._fallbacks.insert(0, target)

    def restore_skipped_targets(self) -> None:
        """Makes the targets that a fork could not prepare the next ones."""
        self._fallbacks[:0] = self._skipped_targets

    def _compute_delay(self, error: ErrorInfo) -> float | None:
        if error.code in _FINAL_CODES or error.provider is None:
            return None
        settings, attempt_count = self._settings, self._target_attempt_count
        retry_after = (error.retry_after_ms or 0) / 1000
        # After a first-content timeout the model is probably still generating, and billing.
        can_retry = error.retryable and not isinstance(error, FirstContentTimeout)
        if self.is_balanced and self._skip_exhausted_target(retry_after):
            return 0
        if (
            can_retry
            and attempt_count < settings.max_attempts
            and retry_after <= settings.max_delay
        ):
            self._target_attempt_count += 1
            if retry_after:
                return min(retry_after * random.uniform(1, 1.1), settings.max_delay)
            backoff = settings.base_delay * 2.0 ** min(attempt_count - 1, 30)
            return min(backoff, settings.max_delay) * random.uniform(0.5, 1)
        if error.code in UNHEALTHY_CODES and settings.cooldown:
            cooldown = max(settings.cooldown, min(retry_after, _MAX_COOLDOWN_SECONDS))
            self._health.in_cooldown.add(self.target, cooldown)
        return 0 if self._advance_target() else None

    def _skip_exhausted_target(self, retry_after: float) -> bool:
        """Moves to an available target, instead of waiting until this one's limit is reset."""
        health = self._health
        if retry_after:
            health.exhausted.add(self.target, min(retry_after, _MAX_COOLDOWN_SECONDS))
        if self.target not in health.exhausted or all(map(health.is_unavailable, self._fallbacks)):
            return False
        self._fallbacks.sort(key=health.is_unavailable)
        return self._advance_target()

    def _advance_target(self) -> bool:
        if not self._fallbacks:
            return False
        self.target, self._target_attempt_count = self._fallbacks.pop(0), 1
        return True
