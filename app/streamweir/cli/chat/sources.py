"""Formats provider tool steps and numbered sources as single lines of inert text."""

import re
from typing import Final

from streamweir.stream import Citation, ProviderToolCall, ProviderToolResult
from streamweir.stream.json_codec import dumps

_MAX_LINE_CHARS: Final = 200
_WEB_URL_PATTERN: Final = re.compile(r"https?://\S+", re.IGNORECASE)
_TOOL_LABELS: Final = {
    "webSearch": "Web search",
    "webFetch": "Web fetch",
    "codeExecution": "Code execution",
    "imageGeneration": "Image generation",
}


class SourceList:
    """Numbers the cited sources from 1, in the order of their first citation."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers: dict[str | int | None, int] = {}

    def add(self, citation: Citation) -> int:
        """Returns the number of the source of `citation`."""
        document_index = citation.document_index
        key = citation.url or (citation.title if document_index is None else document_index)
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers) + 1
            self.lines.append(f"[{len(self._numbers)}] {_format_source(citation)}")
        return self._numbers[key]


def format_tool_call(call: ProviderToolCall) -> str:
    arguments = call.arguments or {}
    queries = arguments.get("queries")
    values = ["; ".join(map(str, queries))] if isinstance(queries, list) else [*arguments.values()]
    detail = values[0] if len(values) == 1 and isinstance(values[0], str) else dumps(call.arguments)
    label = _TOOL_LABELS.get(call.name, call.name)
    return shorten_to_line(f"{label}: {detail}" if values else label)


def format_tool_result(result: ProviderToolResult) -> str:
    source_count = len(result.sources or ())
    parts = [
        "Failed" if result.is_error else "",
        f"{source_count} source{'s' * (source_count > 1)}" if source_count else "",
        result.result,
    ]
    return f"  {shorten_to_line(': '.join(filter(None, parts)) or 'Done')}"


def shorten_to_line(text: str) -> str:
    """Without line breaks, a provider's text cannot imitate another step or source."""
    line = " ".join(text[: _MAX_LINE_CHARS + 1].split())
    return f"{line[:_MAX_LINE_CHARS]}…" if len(text) > _MAX_LINE_CHARS else line


def _format_source(citation: Citation) -> str:
    # Many terminals turn a URL of any scheme into a link.
    url = citation.url if _WEB_URL_PATTERN.fullmatch(citation.url or "") else None
    index = citation.document_index
    title = shorten_to_line(citation.title or ("" if index is None else f"Document {index + 1}"))
    return " ".join(filter(None, (title, url))) or "Untitled source"
