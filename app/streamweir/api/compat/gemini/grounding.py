"""Builds Gemini's grounding and URL context metadata from a message's tools and citations."""

from collections import defaultdict
from collections.abc import Iterator

from streamweir.api.compat.provider_output import get_string_arguments, list_fetched_urls
from streamweir.common.json_objects import omit_empty_fields
from streamweir.common.offload import count_utf8_bytes
from streamweir.stream import AssistantMessage
from streamweir.stream.messages import Citation
from streamweir.stream.wire import JsonObject

# A content index, and a start and an end in code points.
_TextRange = tuple[int, int, int]


def build_source_metadata(message: AssistantMessage) -> JsonObject:
    """Returns the fields of the candidate, or none if the message has no sources."""
    chunks = _ChunkList()
    chunks_by_range = defaultdict[_TextRange, dict[int, None]](dict)
    for citation in message.citations or ():
        chunk_index = chunks.add_source(citation)
        index, start, end = citation.content_index, citation.start, citation.end
        if index is not None and start is not None and end is not None:
            chunks_by_range[index, start, end][chunk_index] = None
    queries: list[str] = []
    fetched_urls: dict[str, list[str]] = {}
    url_metadata = []
    for block in message.content:
        if block.type == "providerToolCall" and block.name == "webSearch":
            queries += get_string_arguments(block, "queries", "query")
        elif block.type == "providerToolCall" and block.name == "webFetch":
            fetched_urls[block.id] = list_fetched_urls(block)
        elif block.type == "providerToolResult":
            for source in block.sources or ():
                chunks.add_source(Citation(url=source.url, title=source.title))
            for url in fetched_urls.get(block.tool_call_id, ()):
                status = f"URL_RETRIEVAL_STATUS_{'ERROR' if block.is_error else 'SUCCESS'}"
                url_metadata.append({"retrievedUrl": url, "urlRetrievalStatus": status})
    grounding = omit_empty_fields(
        webSearchQueries=queries,
        groundingChunks=chunks.items,
        groundingSupports=list(_build_supports(message, chunks_by_range)),
    )
    return omit_empty_fields(
        groundingMetadata=grounding, urlContextMetadata=omit_empty_fields(urlMetadata=url_metadata)
    )


class _ChunkList:
    def __init__(self) -> None:
        self.items: list[JsonObject] = []
        self._indexes: dict[object, int] = {}

    def add_source(self, source: Citation) -> int:
        """Returns the index of the source's chunk. A page has one, a document one per passage."""
        key = source.url or (source.title, source.cited_text)
        if key not in self._indexes:
            self._indexes[key] = len(self.items)
            if source.url:
                chunk = {"web": omit_empty_fields(uri=source.url, title=source.title)}
            else:
                chunk = {
                    "retrievedContext": omit_empty_fields(
                        title=source.title, text=source.cited_text
                    )
                }
            self.items.append(chunk)
        return self._indexes[key]


def _build_supports(
    message: AssistantMessage, chunks_by_range: dict[_TextRange, dict[int, None]]
) -> Iterator[JsonObject]:
    """A segment has no `partIndex`, so it counts UTF-8 bytes in the joined text of the answer."""
    ranges_by_block = defaultdict[int, list[_TextRange]](list)
    for text_range in chunks_by_range:
        ranges_by_block[text_range[0]].append(text_range)
    byte_offset = 0
    for index, block in enumerate(message.content if chunks_by_range else ()):
        if block.type != "text":
            continue
        ranges, text = ranges_by_block[index], block.text
        byte_offsets, previous = {}, 0
        for offset in sorted({len(text), *(bound for _, *bounds in ranges for bound in bounds)}):
            byte_offset += count_utf8_bytes(text[previous:offset])
            byte_offsets[offset], previous = byte_offset, offset
        for _, start, end in ranges:
            segment = {
                "startIndex": byte_offsets[start],
                "endIndex": byte_offsets[end],
                "text": text[start:end],
            }
            chunk_indexes = list(chunks_by_range[index, start, end])
            yield {"segment": segment, "groundingChunkIndices": chunk_indexes}
