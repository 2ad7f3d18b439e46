"""Reads from a provider's response headers how long its rate limit stays exhausted."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Final

# For example anthropic-ratelimit-tokens-remaining and x-ratelimit-remaining-requests.
_REMAINING_HEADER: Final = re.compile(r".*ratelimit.*-remaining.*")
_DURATION_PART: Final = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(ms|s|m|h|d)")
_SECONDS_PER_UNIT: Final = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
# A larger number is a Unix time, in seconds or in milliseconds.
_MIN_UNIX_SECONDS: Final = 10**9
_MIN_UNIX_MILLISECONDS: Final = 10**12
# Without a reset header, the target is tried again after this time.
_DEFAULT_RESET_SECONDS: Final = 10


def parse_exhausted_seconds(headers: Mapping[str, str]) -> float:
    """Returns the time until every exhausted limit is reset, or 0 if none is exhausted."""
    return max(
        (
            _parse_reset_seconds(headers.get(name.replace("-remaining", "-reset"), "").strip())
            for name, value in headers.items()
            if value == "0" and _REMAINING_HEADER.fullmatch(name)
        ),
        default=0,
    )


def _parse_reset_seconds(value: str) -> float:
    """Accepts a number of seconds, a Unix time, a duration such as `6m0s`, or an RFC 3339 time."""
    if re.fullmatch(r"\d{1,15}(\.\d{1,9})?", value):
        number = float(value)
        if number < _MIN_UNIX_SECONDS:
            return number
        return (number / 1000 if number >= _MIN_UNIX_MILLISECONDS else number) - time.time()
    if value and not _DURATION_PART.sub("", value):
        parts = _DURATION_PART.findall(value)
        return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)
    try:
        return datetime.fromisoformat(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        return _DEFAULT_RESET_SECONDS
