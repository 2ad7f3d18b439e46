"""The patterns of model names in a key's `models`, `[catalog]` and `[prices]`."""

from fnmatch import fnmatchcase


def matches_pattern(name: str, pattern: str) -> bool:
    """Only `*` is a wildcard, because a model id such as `glm-5[1m]` can contain brackets."""
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))
