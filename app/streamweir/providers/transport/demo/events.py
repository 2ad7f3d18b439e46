"""Builds the Anthropic events that the demo models send."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Final

from streamweir.providers.transport.demo.prompt import DemoRequestBody, extract_text
from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject

# A long prompt is repeated several words at a time, to finish within a few seconds.
_MAX_DELTA_COUNT: Final = 150
_COUNT_SLICE_CHARACTERS: Final = 2**20


def build_text_response(body: DemoRequestBody, text: str) -> Iterator[JsonObject]:
    for stop in body.get("stop_sequences", ()):
        text = text.partition(stop)[0]
    words = split_words(text, body["max_tokens"] + 1)
    allowed_words = words[: body["max_tokens"]]
    yield build_start_event(body)
    yield from build_text_block(allowed_words)
    yield from build_stop_events(
        "end_turn" if len(allowed_words) == len(words) else "max_tokens", len(allowed_words)
    )


def build_start_event(body: DemoRequestBody) -> JsonObject:
    word_count = sum(_count_words(extract_text(message["content"])) for message in body["messages"])
    return {"type": "message_start", "message": {"usage": {"input_tokens": word_count}}}


def build_text_block(words: list[str], index: int = 0) -> Iterator[JsonObject]:
    return build_block(index, {"type": "text"}, "text_delta", "text", words)


def build_call_block(index: int, call: JsonObject, arguments: JsonObject) -> Iterator[JsonObject]:
    words = split_words(dumps(arguments))
    return build_block(index, call, "input_json_delta", "partial_json", words)


def build_atomic_block(index: int, block: JsonObject) -> Iterator[JsonObject]:
    return build_block(index, block, "", "", [])


def build_block(
    index: int, block: JsonObject, delta_type: str, field: str, words: list[str]
) -> Iterator[JsonObject]:
    yield {"type": "content_block_start", "index": index, "content_block": block}
    step = math.ceil(len(words) / _MAX_DELTA_COUNT) or 1
    for offset in range(0, len(words), step):
        delta = {"type": delta_type, field: "".join(words[offset : offset + step])}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}


def build_stop_events(
    reason: str, word_count: int, **usage_fields: JsonObject
) -> Iterator[JsonObject]:
    usage = {"output_tokens": word_count, **usage_fields}
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}


def split_words(text: str, max_count: int | None = None) -> list[str]:
    return [word[0] for word in islice(re.finditer(r"\S+\s*|\s+", text), max_count)]


def _count_words(text: str) -> int:
    """Counts in slices, because a list of all words takes 20 times the memory of `text`."""
    starts = range(0, len(text), _COUNT_SLICE_CHARACTERS)
    return sum(len(text[offset : offset + _COUNT_SLICE_CHARACTERS].split()) for offset in starts)
