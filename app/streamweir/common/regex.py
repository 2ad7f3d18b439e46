"""Compiles untrusted regular expressions with RE2, which matches in linear time."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

# In the worst case, RE2's time per byte is proportional to the instruction count.
_MAX_INSTRUCTIONS: Final = 50_000


class PatternError(ValueError):
    pass


class PatternSet(NamedTuple):
    patterns: Sequence[Any]
    # Returns the indexes of the patterns that match a text, in one pass over it.
    find_matching_indexes: Callable[[bytes], list[int] | None]


def _build_options() -> Any:
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    # By default RE2 writes an invalid pattern to stderr.
    options.log_errors, options.never_capture = False, True
    return options


def compile_pattern(pattern: str) -> Any:
    """The result searches UTF-8 bytes. The first call imports RE2: make it off the event loop."""
    import re2

    try:
        return re2.compile(pattern.encode(), _build_options())
    except re2.error as error:
        raise PatternError(error.args[0].decode(errors="replace")[:200]) from None


@lru_cache(maxsize=64)
def compile_pattern_set(patterns: tuple[str, ...]) -> PatternSet:
    import re2

    compiled_patterns = [compile_pattern(pattern) for pattern in patterns]
    if sum(compiled.programsize for compiled in compiled_patterns) > _MAX_INSTRUCTIONS:
        raise PatternError(f"together they exceed {_MAX_INSTRUCTIONS} RE2 instructions")
    pattern_set = re2.Set.SearchSet(_build_options())
    try:
        for pattern in patterns:
            pattern_set.Add(pattern)
        pattern_set.Compile()
    except re2.error:
        raise PatternError("together they are too large for RE2") from None
    return PatternSet(compiled_patterns, pattern_set.Match)
