"""Embeddings of the `demo` provider: hashed word counts, so that similar texts are close."""

import asyncio
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

from streamweir.providers.embeddings.vectors import encode_vector
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.transport import BodyConsumer, UpstreamResponse

_DEFAULT_DIMENSIONS: Final = 256
_MAX_INPUT_CHARACTERS: Final = 32_768
_WORD: Final = re.compile(r"\w+")


class DemoEmbeddingTransport:
    """Responds in OpenAI's format."""

    async def open(
        self, target: Target, prepared: PreparedRequest, on_sent: Callable[[], None]
    ) -> UpstreamResponse:
        on_sent()
        return _DemoEmbeddingResponse(_iterate_body(prepared.body))

    async def close(self) -> None:
        """There are no connections to close."""


class _DemoEmbeddingResponse:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.status = 200
        self.headers: dict[str, str] = {}
        self._chunks = chunks

    async def consume(self, consumer: BodyConsumer) -> bool:
        for chunk in self._chunks:
            await asyncio.sleep(0)
            if consumer(chunk):
                return True
        return False

    def close(self, *, may_finish: bool = False) -> None:
        self._chunks = iter(())


def _iterate_body(body: Mapping[str, Any]) -> Iterator[bytes]:
    word_count = 0
    yield b'{"data":['
    for index, item in enumerate(body["input"]):
        words = _WORD.findall(str(item)[:_MAX_INPUT_CHARACTERS].casefold()) or [""]
        word_count += len(words)
        vector = _hash_words(words, body.get("dimensions", _DEFAULT_DIMENSIONS))
        vector_json = encode_vector(vector, body.get("encoding_format", "float"))
        yield b'%b{"embedding":%b}' % (b"," if index else b"", vector_json)
    yield b'],"usage":{"prompt_tokens":%d}}' % word_count


def _hash_words(words: list[str], dimension_count: int) -> list[float]:
    counts = [0] * dimension_count
    for word in words:
        counts[zlib.crc32(word.encode()) % dimension_count] += 1
    norm = math.hypot(*counts)
    return [count / norm for count in counts]
