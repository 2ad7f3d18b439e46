"""Thinking in Chat Completions: `reasoning_details` fragments, and `<think>` tags in content."""

from collections.abc import Iterable
from itertools import groupby
from typing import Final

from streamweir.providers.decoding.stop_sequences import StopSequenceScanner
from streamweir.stream.wire import JsonObject

_OPENING_TAG: Final = "<think>"
_CLOSING_TAG: Final = "</think>"
_MAX_LEADING_CHARS: Final = 1024
_TEXT_FIELDS: Final = {"reasoning.text": "text", "reasoning.summary": "summary"}


def get_detail_text(detail: JsonObject) -> str:
    text = detail.get(_TEXT_FIELDS.get(str(detail.get("type")), ""))
    return text if isinstance(text, str) else ""


def merge_details(details: Iterable[JsonObject]) -> list[JsonObject]:
    """Joins consecutive fragments of one detail. A signature is a detail's last fragment."""
    merged: list[JsonObject] = []
    for (detail_type, _), group in groupby(
        details, lambda detail: (str(detail.get("type")), detail.get("index"))
    ):
        if detail_type not in _TEXT_FIELDS:
            merged += group
            continue
        fragments: list[JsonObject] = []
        for fragment in group:
            fragments.append(fragment)
            if fragment.get("signature"):
                merged.append(_join_fragments(fragments, _TEXT_FIELDS[detail_type]))
                fragments = []
        if fragments:
            merged.append(_join_fragments(fragments, _TEXT_FIELDS[detail_type]))
    return merged


def _join_fragments(fragments: list[JsonObject], text_field: str) -> JsonObject:
    fields = {
        name: value for detail in fragments for name, value in detail.items() if value is not None
    }
    return fields | {text_field: "".join(map(get_detail_text, fragments))}


class ThinkTagSplitter:
    """Separates a leading `<think>...</think>` from the answer, across delta boundaries.

    Whitespace before the opening tag, and directly after either tag, is dropped.
    """

    __slots__ = ("_closing_tag", "_has_thinking", "_prefix", "is_finished")

    def __init__(self) -> None:
        # Text that may still turn out to be the opening tag.
        self._prefix = ""
        self._closing_tag: StopSequenceScanner | None = None
        self._has_thinking = False
        # Once True, all further content is text and need not pass through `split`.
        self.is_finished = False

    def split(self, delta: str) -> tuple[str, str]:
        """Returns the thinking and the text that are certain after `delta`."""
        if self._closing_tag is None:
            text, self._prefix = self._prefix + delta, ""
            stripped = text.lstrip()
            if not stripped.startswith(_OPENING_TAG):
                if _OPENING_TAG.startswith(stripped) and len(text) <= _MAX_LEADING_CHARS:
                    self._prefix = text
                    return "", ""
                self.is_finished = True
                return "", text
            self._closing_tag, delta = (
                StopSequenceScanner([_CLOSING_TAG]),
                stripped[len(_OPENING_TAG) :],
            )
        thinking, scanner = "", self._closing_tag
        if not scanner.matched_sequence:
            text = scanner.buffered_text + delta
            thinking = scanner.scan(delta)
            delta = text[len(thinking) + len(_CLOSING_TAG) :] if scanner.matched_sequence else ""
            thinking = thinking if self._has_thinking else thinking.lstrip()
            self._has_thinking |= bool(thinking)
        answer = delta.lstrip()
        self.is_finished = bool(answer)
        return thinking, answer

    def flush(self) -> tuple[str, str]:
        """Returns the thinking or the text that was buffered as a possible tag."""
        if self._closing_tag:
            thinking, self._closing_tag.buffered_text = self._closing_tag.buffered_text, ""
            return thinking, ""
        text, self._prefix = self._prefix, ""
        return "", text


class ThinkingDeduplicator:
    """For a host that sends the same thinking in a reasoning field and in `<think>` tags.

    The source that starts first is streamed. The other is buffered until `flush`.
    """

    __slots__ = ("_buffered", "_is_tag_first", "_streamed")

    def __init__(self) -> None:
        self._is_tag_first: bool | None = None
        self._streamed: list[str] = []
        self._buffered: list[str] = []

    def append(self, text: str, *, is_from_tag: bool) -> bool:
        """Returns True if `text` can be emitted now, and False if it was buffered."""
        if self._is_tag_first is None and text.strip():
            self._is_tag_first = is_from_tag
        is_streamed = self._is_tag_first in (None, is_from_tag)
        (self._streamed if is_streamed else self._buffered).append(text)
        return is_streamed

    def flush(self) -> str:
        """Returns the part of the buffered text that does not repeat the streamed text."""
        if not self._buffered:
            return ""
        streamed, buffered = "".join(self._streamed).strip(), "".join(self._buffered)
        self._buffered.clear()
        if streamed.startswith(buffered.strip()):
            return ""
        if buffered.lstrip().startswith(streamed):
            return buffered.lstrip().removeprefix(streamed)
        return buffered
