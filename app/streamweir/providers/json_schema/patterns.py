"""Regular expressions in schemas. OpenAI compiles them with Python's `re`, not as ECMAScript."""

import re
from typing import Final

from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject

_MAX_PATTERN_CHARS: Final = 8192
_HEX_ESCAPE: Final = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}"
# An escape, a non-ASCII character, a class, or a group extension that only some engines have.
_TOKEN: Final = re.compile(
    _HEX_ESCAPE + r"|\\.|[^\0-\x7f]|\[\^?\]?(?:\\.|[^\]\\])*+\]?|\(\?[<#(]", re.DOTALL
)
_ESCAPE: Final = re.compile(r"\\.", re.DOTALL)
# Nested sets and set operations mean different things in each engine.
_AMBIGUOUS_CLASS: Final = re.compile(r"^\[\[|--|&&|~~|\|\|")
_CLASS_ATOM: Final = _HEX_ESCAPE + r"|\\.|."
# One member of a character class, or the two ends of a range.
_CLASS_ITEM: Final = re.compile(f"({_CLASS_ATOM})(?:-({_CLASS_ATOM}))?", re.DOTALL)
_CATEGORY_ESCAPES: Final = frozenset({r"\d", r"\D", r"\s", r"\S", r"\w", r"\W"})
_CONTROL_ESCAPES: Final = dict(zip("abtnvfr", range(7, 14), strict=True))


def is_portable_pattern(pattern: str) -> bool:
    """Whether providers' schema validators accept the syntax of `pattern`."""
    if len(pattern) > _MAX_PATTERN_CHARS:
        return False
    try:
        re.compile(_TOKEN.sub(_simplify_token, pattern))
    except (re.error, RecursionError, OverflowError, ValueError):
        return False
    return True


def _simplify_token(match: re.Match[str]) -> str:
    """Validates and replaces the tokens for which `re.compile` builds slow character tables."""
    token = match[0]
    if token[0] == "(" or token in (r"\0", r"\N"):
        raise ValueError(f"unportable token {token!r}")
    if token[0] != "[":
        if len(token) == 2 and token.isascii():
            return token
        _parse_code_point(token)
        return "."
    members = token[1:-1].removeprefix("^")
    masked = _ESCAPE.sub("_", token)
    if not (members and masked.endswith("]")) or _AMBIGUOUS_CLASS.search(masked):
        raise ValueError("unterminated or ambiguous character class")
    for first, last in _CLASS_ITEM.findall(members):
        if not last and first in _CATEGORY_ESCAPES:
            continue
        if _parse_code_point(first) > _parse_code_point(last or first):
            raise ValueError(f"descending range {first}-{last}")
    return "."


def _parse_code_point(atom: str) -> int:
    """Raises `ValueError` unless `atom`, a literal or an escape, denotes one character."""
    if len(atom) > 2:
        return ord(chr(int(atom[2:], 16)))
    character = atom[-1]
    if len(atom) == 1 or not (character.isascii() and character.isalnum()):
        return ord(character)
    if character not in _CONTROL_ESCAPES:
        raise ValueError(f"unportable escape {atom!r}")
    return _CONTROL_ESCAPES[character]


def move_unportable_patterns_to_description(node: JsonObject) -> None:
    """Moves the patterns of `node` that a provider would reject into its description."""
    removed: JsonObject = {}
    if "pattern" in node and not is_portable_pattern(node["pattern"]):
        removed["pattern"] = node.pop("pattern")
    table = node.get("patternProperties", {})
    if patterns := [pattern for pattern in table if not is_portable_pattern(pattern)]:
        removed["patternProperties"] = {pattern: table.pop(pattern) for pattern in patterns}
        if not table:
            del node["patternProperties"]
        # These would now also apply to the properties that the removed patterns matched.
        node.pop("additionalProperties", None)
        node.pop("unevaluatedProperties", None)
    if removed:
        append_description(node, removed)


def append_description(node: JsonObject, keywords: JsonObject) -> None:
    """Shows the model `keywords` that the provider will not receive as constraints."""
    node["description"] = f"{node.get('description', '')} {dumps(keywords)}".lstrip()
