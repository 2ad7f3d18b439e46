"""Masks the parts of an error message or a warning that may quote a prompt, an answer or a secret.

A quotation can be truncated, escaped or reformatted, so it is matched word by word.
"""

import html
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from typing import Final
from urllib.parse import unquote

from msgspec import Struct, structs
from pydantic import BaseModel

from streamweir.telemetry.error_vocabulary import ERROR_VOCABULARY

MASK: Final = "[…]"
_MAX_MESSAGE_CHARS: Final = 600
# Searching more content than this would block the event loop.
_MAX_CONTENT_CHARS: Final = 512 * 1024
_MAX_CONTENT_VALUES: Final = 10_000
# Without the content, this many ordinary words between two masked ones count as quoted too.
_MAX_GAP_WORDS: Final = 3
_MAX_PATH_SEGMENTS: Final = 8
# Outside ASCII each character is a word, since many scripts have no spaces.
_WORD: Final = re.compile(r"[A-Za-z0-9]+|[^\x00-\x7f\s‘’“”…]")  # noqa: RUF001
_CAMEL_CASE_PART: Final = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|.")
_VERSION: Final = re.compile(r"v\d(beta|alpha)?\d?|base64|utf8")
_CREDENTIAL: Final = re.compile(r"(?=.*\d)(?=.*[a-z]).{20,}|\ufffd")
# A key with a known prefix. Its `-` and `_` would split it into words that `_CREDENTIAL` misses.
_PREFIXED_KEY: Final = re.compile(r"\b(?:sw-|sk-|AIza)[\w-]{30,}", re.ASCII)
# Such as a card or telephone number.
_DIGIT_GROUPS: Final = re.compile(r"\d{2,}(?:[ -]\d{2,})+")
_ESCAPE: Final = re.compile(
    r"\\+(?:u([0-9a-fA-F]{4})|(x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8})|([nrtbf])|(?=[\"'/]))"
)
# An unterminated quotation was truncated, and extends to the end.
_QUOTATION: Final = re.compile(
    r"""(?<!\w)'.*?(?:'(?!\w)|$)|".*?(?:"|$)|`.*?(?:`|$)|“.*?(?:”|$)""", re.DOTALL
)


def collect_content(values: Iterable[object]) -> str | None:
    """Returns the normalized text in JSON values and models, or None if there is too much."""
    pending, texts, char_count = list(values), [], 0
    for value in pending:
        if isinstance(value, str | int | float):
            texts.append(text := str(value))
            char_count += len(text)
        elif isinstance(value, BaseModel):
            pending += filter(None, vars(value).values())
        elif isinstance(value, Struct):
            pending += filter(None, structs.astuple(value))
        elif isinstance(value, dict | list | tuple):
            if len(value) > _MAX_CONTENT_VALUES:
                return None
            if isinstance(value, dict):
                pending += (key for key in value if not _is_field_name(str(key)[:64]))
            pending += value.values() if isinstance(value, dict) else value
        if char_count > _MAX_CONTENT_CHARS or len(pending) > _MAX_CONTENT_VALUES:
            return None
    return _normalize_text("\0".join(texts))


def redact_message(message: str, content: str | None, public_text: str = "") -> str:
    """Masks what `message` shares with `content`, a result of `collect_content`.

    If `content` is None, every word that could be a quotation is masked. The words of
    `public_text`, such as a model's name, count as ordinary words.
    """
    if content is None:
        return _redact_without_content(message[: _MAX_MESSAGE_CHARS + 1], public_text)
    return _Message(message, public_text).redact(content)


# For a warning that every request to a model repeats. Most other messages are unique.
@lru_cache(maxsize=128)
def _redact_without_content(message: str, public_text: str) -> str:
    return _Message(message, public_text).redact(None)


@lru_cache(maxsize=256)
def redact_route(method: str, path: str) -> str:
    """Replaces each path segment that is not a route's own, such as an id, with `*`."""
    segments = [
        segment if _is_field_name(segment[:64]) and len(segment) <= 24 else "*"
        for segment in path.split("/", _MAX_PATH_SEGMENTS)
    ]
    return f"{method[:16]} {'/'.join(segments)}"


@lru_cache(maxsize=1024)
def _is_field_name(text: str) -> bool:
    is_identifier = re.fullmatch(r"[\w.:$-]*", text, re.ASCII)
    return bool(is_identifier) and all(map(_is_ordinary_word, _WORD.findall(text)))


def _is_ordinary_word(word: str) -> bool:
    return (
        word.lower() in ERROR_VOCABULARY
        or bool(_VERSION.fullmatch(word))
        or all(part.lower() in ERROR_VOCABULARY for part in _CAMEL_CASE_PART.findall(word))
    )


def _normalize_text(text: str) -> str:
    """A quotation may differ from its source in case and in whitespace, which a URL has as `+`."""
    return " ".join(text.lower().replace("+", " ").split())


def _decode_escape(match: re.Match[str]) -> str:
    if match[1]:
        return chr(int(match[1], 16))
    return "\ufffd" if match[2] else " " if match[3] else ""


class _Message:
    def __init__(self, message: str, public_text: str) -> None:
        text = html.unescape(unquote(_ESCAPE.sub(_decode_escape, message[:_MAX_MESSAGE_CHARS])))
        self._text = "".join(
            char if char.isprintable() else " " if char.isspace() else "\ufffd" for char in text
        )
        self._suffix = "…" if len(message) > _MAX_MESSAGE_CHARS else ""
        self._words = list(_WORD.finditer(self._text))
        self._public_words = set(_WORD.findall(public_text))
        self._quotations = [
            range(*match.span()) for match in _QUOTATION.finditer(self._text) if " " in match[0]
        ]

    def redact(self, content: str | None) -> str:
        masked = self._find_matching_words(_PREFIXED_KEY) | {
            index
            for index, word in enumerate(self._words)
            if _CREDENTIAL.fullmatch(word[0].lower()) or self._is_private_word(word, content)
        }
        if content is None:
            masked |= self._find_matching_words(_DIGIT_GROUPS)
            masked |= {
                index
                for index, word in enumerate(self._words)
                if word[0].isdigit()
                and len(word[0]) > 2
                and not masked.isdisjoint(range(index - _MAX_GAP_WORDS, index + _MAX_GAP_WORDS + 1))
            }
            for start, end in pairwise(sorted(masked)):
                masked.update(range(start, end) if end - start <= _MAX_GAP_WORDS + 1 else ())
        else:
            for phrase in self._list_shared_phrases(content):
                is_quoted = self._is_quoted(self._words[phrase.start])
                if len(phrase) > 2 or is_quoted or not masked.isdisjoint(phrase):
                    masked.update(phrase)
        return self._replace_words(masked)

    def _find_matching_words(self, pattern: re.Pattern[str]) -> set[int]:
        """Returns the indexes of the words that overlap a match, unless the match is public."""
        return {
            index
            for match in pattern.finditer(self._text)
            if not self._public_words.issuperset(_WORD.findall(match[0]))
            for index, word in enumerate(self._words)
            if word.start() < match.end() and match.start() < word.end()
        }

    def _is_private_word(self, word: re.Match[str], content: str | None) -> bool:
        text = word[0]
        if content is None and self._is_quoted(word):
            return True
        if text in self._public_words or _is_ordinary_word(text):
            return False
        if content is None:
            # A number is usually an index or a limit.
            return not (text.isdigit() and len(text) <= 8)
        return not (text.isdigit() and len(text) <= 2) and text.lower() in content

    def _is_quoted(self, word: re.Match[str]) -> bool:
        return any(word.start() in quotation for quotation in self._quotations)

    def _list_shared_phrases(self, content: str) -> list[range]:
        """Returns the runs of word indexes in which each pair of neighbours occurs in `content`."""
        phrases: list[range] = []
        is_present = [word[0].lower() in content for word in self._words]
        for index, (first, second) in enumerate(pairwise(self._words)):
            pair = _normalize_text(self._text[first.start() : second.end()])
            is_public = self._public_words.issuperset((first[0], second[0]))
            if is_present[index] and is_present[index + 1] and not is_public and pair in content:
                start = phrases.pop().start if phrases and index in phrases[-1] else index
                phrases.append(range(start, index + 2))
        return phrases

    def _replace_words(self, masked: set[int]) -> str:
        pieces, offset = list[str](), 0
        for index in sorted(masked):
            if index - 1 not in masked:
                pieces += self._text[offset : self._words[index].start()], MASK
            offset = self._words[index].end()
        return "".join([*pieces, self._text[offset:], self._suffix])
