"""Converts Gemini's grounding and URL context metadata to citations, calls and results."""

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any, Final

from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import generate_call_id, parse_text
from streamweir.providers.decoding.provider_content import (
    build_citation,
)
from streamweir.providers.decoding.text_ranges import Utf8TextIndex, add_citations
from streamweir.providers.token_counts import parse_count, parse_object, parse_objects
from streamweir.stream.messages import (
    AtomicBlock,
    Citation,
    ProviderToolCall,
    ProviderToolResult,
    Source,
)
from streamweir.stream.wire import JsonObject

_CHUNK_FIELDS: Final = ("web", "retrievedContext", "maps", "image")
_RETRIEVAL_SUCCESS: Final = "URL_RETRIEVAL_STATUS_SUCCESS"


class GroundingCollector:
    """Collects a response's metadata until its end, when the text that it refers to is complete."""

    def __init__(self) -> None:
        # An ordered set. Empty and repeated queries are not billed.
        self.queries: dict[str, None] = {}
        # Supports refer to these by index, across all the events of a response.
        self._chunks: list[JsonObject] = []
        self._supports: list[JsonObject] = []
        self._fetch_statuses: dict[str, str | None] = {}
        # The byte offset of each part in the joined text, if the response is a single event.
        self._part_offsets: list[int] | None = None

    def add_queries(self, queries: Any) -> None:
        if type(queries) is list:
            self.queries |= dict.fromkeys(filter(None, map(parse_text, queries)))

    def add_grounding(self, metadata: JsonObject) -> None:
        self.add_queries(metadata.get("webSearchQueries"))
        self.add_queries(metadata.get("imageSearchQueries"))
        chunks = parse_objects(metadata.get("groundingChunks"))
        # An event has either the new chunks, or all the chunks so far.
        known_count = len(self._chunks)
        is_snapshot = known_count <= len(chunks) and chunks[:known_count] == self._chunks
        self._chunks += chunks[known_count:] if is_snapshot else chunks
        self._supports += parse_objects(metadata.get("groundingSupports"))

    def add_url_context(self, metadata: JsonObject) -> None:
        for entry in parse_objects(metadata.get("urlMetadata")):
            if url := parse_text(entry.get("retrievedUrl")):
                self._fetch_statuses[url] = parse_text(entry.get("urlRetrievalStatus"))

    def set_parts(self, parts: list[JsonObject]) -> None:
        """`parts` are all the parts of the response so far."""
        texts = ("" if part.get("thought") else parse_text(part.get("text")) for part in parts)
        self._part_offsets = [0, *accumulate(len((text or "").encode()) for text in texts)]

    def emit_citations(self, blocks: BlockBuilder) -> None:
        sources = list(map(_convert_chunk, self._chunks))
        uncited_sources = dict(enumerate(sources))
        text_index = self._build_text_index(blocks)
        for support in self._supports:
            ranges = text_index.find_ranges(*self._parse_segment(support, text_index))
            indices = support.get("groundingChunkIndices")
            for index in map(parse_count, indices if type(indices) is list else ()):
                if index is not None and index < len(sources) and (source := sources[index]):
                    uncited_sources.pop(index, None)
                    add_citations(blocks, source, ranges)
        for source in filter(None, uncited_sources.values()):
            blocks.add_citation(source)
        source_urls = {source.url for source in sources if source}
        for url, status in self._fetch_statuses.items():
            if status in (None, _RETRIEVAL_SUCCESS) and url not in source_urls:
                blocks.add_citation(Citation(url=url))

    def iter_tool_blocks(self, visible_tools: Collection[str]) -> Iterator[AtomicBlock]:
        """Yields the calls and results of the tools that had no parts. They are never replayed."""
        citations = (_convert_chunk(chunk) for chunk in self._chunks if "web" in chunk)
        titles = {source.url: source.title for source in citations if source and source.url}
        for url, status in () if "webFetch" in visible_tools else self._fetch_statuses.items():
            call_id, is_error = generate_call_id(), status not in (None, _RETRIEVAL_SUCCESS)
            title = titles.pop(url, None)
            yield ProviderToolCall(id=call_id, name="webFetch", arguments={"url": url})
            yield ProviderToolResult(
                tool_call_id=call_id,
                name="webFetch",
                result=status if is_error else title,
                sources=None if is_error else [Source(url=url, title=title)],
                is_error=is_error or None,
            )
        if self.queries and "webSearch" not in visible_tools:
            call_id, arguments = generate_call_id(), {"queries": list(self.queries)}
            yield ProviderToolCall(id=call_id, name="webSearch", arguments=arguments)
            sources = [Source(url=url, title=title) for url, title in titles.items()]
            yield ProviderToolResult(tool_call_id=call_id, name="webSearch", sources=sources)

    def _build_text_index(self, blocks: BlockBuilder) -> Utf8TextIndex:
        """After `CONTINUATION`, offsets may count from the start of this or the first response."""
        texts = blocks.list_texts()
        text_index = Utf8TextIndex(texts)
        segments = (self._parse_segment(support, text_index) for support in self._supports)
        if blocks.earlier_texts and not all(text_index.has_range(*fields) for fields in segments):
            return Utf8TextIndex([*blocks.earlier_texts, *texts])
        return text_index

    def _parse_segment(
        self, support: JsonObject, text_index: Utf8TextIndex
    ) -> tuple[int, int, str]:
        """Returns the start and the end in bytes of the joined text, and the quoted text."""
        segment = parse_object(support.get("segment"))
        offset = self._get_part_offset(parse_count(segment.get("partIndex")), text_index)
        start, end = (parse_count(segment.get(name)) or 0 for name in ("startIndex", "endIndex"))
        return offset + start, offset + end, parse_text(segment.get("text")) or ""

    def _get_part_offset(self, part_index: int | None, text_index: Utf8TextIndex) -> int:
        if not part_index:
            return 0
        if self._part_offsets is not None:
            return self._part_offsets[min(part_index, len(self._part_offsets) - 1)]
        # The fragments of a streamed part become one block.
        return text_index.get_byte_offset(part_index)


def _convert_chunk(chunk: JsonObject) -> Citation | None:
    fields = parse_object(next(filter(None, map(chunk.get, _CHUNK_FIELDS)), None))
    url = fields.get("uri") or fields.get("sourceUri")
    return build_citation(url, fields.get("title"), fields.get("text"))
