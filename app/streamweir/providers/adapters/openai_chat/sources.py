"""The sources of a Chat Completions response: annotations, and Perplexity's numbered list."""

import re
from typing import Any, Final

from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import parse_text
from streamweir.providers.decoding.text_ranges import Utf8TextIndex, add_citations
from streamweir.providers.token_counts import parse_count, parse_object, parse_objects
from streamweir.stream import Citation

_SOURCE_MARKER: Final = re.compile(r"\[([1-9][0-9]{0,2})\]")


class SourceCollector:
    """Collects sources until the response ends, since they may precede the text that they cite."""

    def __init__(self, blocks: BlockBuilder) -> None:
        self._blocks = blocks
        # An ordered set of each source with its range in the joined text, in code points.
        self._annotations: dict[tuple[Citation, int, int], None] = {}
        self._urls: list[Any] = []
        self._search_results: list[Any] = []

    @property
    def has_sources(self) -> bool:
        return bool(self._annotations or self._urls or self._search_results)

    def add_annotations(self, annotations: Any) -> None:
        for annotation in parse_objects(annotations):
            # Some hosts omit the nested object.
            fields = parse_object(annotation.get("url_citation")) or annotation
            if source := _convert_source(fields):
                start, end = (parse_count(fields.get(f"{name}_index")) for name in ("start", "end"))
                self._blocks.charge_bytes(len(source.to_json()))
                self._annotations[source, start or 0, end or 0] = None

    def set_numbered_sources(self, urls: Any, search_results: Any) -> None:
        """Every chunk repeats the whole lists."""
        if urls and type(urls) is list:
            self._urls = urls
        if search_results and type(search_results) is list:
            self._search_results = search_results

    def emit_citations(self) -> None:
        blocks, texts = self._blocks, self._blocks.list_texts()
        text_index = Utf8TextIndex(texts)
        for source, start, end in self._annotations:
            add_citations(blocks, source, text_index.split_range(start, end))
        results = list(map(_convert_source, parse_objects(self._search_results)))
        results_by_url = {source.url: source for source in results if source}
        listed = [_convert_source(url if type(url) is dict else {"url": url}) for url in self._urls]
        numbered_sources = [source and results_by_url.get(source.url, source) for source in listed]
        numbered_sources = numbered_sources or results
        # The whole list comes first, so that a source's position matches its marker in the text.
        for listed_source in filter(None, numbered_sources + results):
            blocks.add_citation(listed_source)
        for content_index, text in texts if numbered_sources else ():
            for marker in _SOURCE_MARKER.finditer(text):
                number = int(marker[1])
                if number <= len(numbered_sources) and (cited := numbered_sources[number - 1]):
                    position = (content_index, *marker.span())
                    add_citations(blocks, Citation(url=cited.url, title=cited.title), [position])


def _convert_source(fields: dict[str, Any]) -> Citation | None:
    if not (url := parse_text(fields.get("url"))):
        return None
    excerpt = fields.get("content") or fields.get("snippet") or fields.get("summary")
    return Citation(url=url, title=parse_text(fields.get("title")), cited_text=parse_text(excerpt))
