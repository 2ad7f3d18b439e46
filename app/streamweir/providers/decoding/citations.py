"""Emits the citations of one response, each once and with a range that lies within its text."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from streamweir.stream import Citation, CitationEvent, Event
from streamweir.stream.messages import AssistantBlock


class CitationList:
    """A citation of an open block waits for the block's end, when the text's length is final."""

    def __init__(
        self, push_event: Callable[[Event], None], content: Sequence[AssistantBlock | None]
    ) -> None:
        # An ordered set.
        self.emitted: dict[Citation, None] = {}
        self.push_event = push_event
        # The message's blocks, with None for an open one.
        self._content = content
        self._pending: defaultdict[int, list[Citation]] = defaultdict(list)

    def add(self, citation: Citation) -> None:
        index = citation.content_index
        if index is None or not 0 <= index < len(self._content):
            self._emit(citation, None)
        elif (block := self._content[index]) is None:
            self._pending[index].append(citation)
        else:
            self._emit(citation, block)

    def release(self, content_index: int) -> None:
        """Call this when the block's content is final, before its end event."""
        for citation in self._pending.pop(content_index, ()):
            self._emit(citation, self._content[content_index])

    def _emit(self, citation: Citation, block: AssistantBlock | None) -> None:
        position: dict[str, int | None] = dict.fromkeys(("content_index", "start", "end"))
        if block and block.type == "text":
            length = len(block.text)
            start = max(citation.start or 0, 0)
            end = length if citation.end is None else min(citation.end, length)
            # Otherwise the range lies outside the text, and only the source is kept.
            if start <= end:
                position = {"start": start, "end": end}
        citation = citation.model_copy(update=position)
        if citation not in self.emitted:
            self.emitted[citation] = None
            self.push_event(CitationEvent(citation=citation))
