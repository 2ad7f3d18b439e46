"""Page counts of inline PDFs. A child process parses them, with limits on time and memory."""

import asyncio
import os
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Final, NamedTuple

from streamweir.common.data_urls import (
    get_payload_offset,
)

_WORKER_PATH: Final = Path(__file__).with_name("pdf_worker.py")
_PROCESS_TIMEOUT_SECONDS: Final = 3
# Includes the wait for other requests' documents.
_TOTAL_TIMEOUT_SECONDS: Final = 6
_MAX_DOCUMENTS: Final = 1000
_CACHE_SIZE: Final = 4096
_CHUNK_CHARS: Final = 2**20
# The child gets no other variable, so that it never holds a provider key.
_INHERITED_VARIABLES: Final = ("LD_LIBRARY_PATH", "PYTHONHOME", "SYSTEMROOT")
_EXECUTOR: Final = ThreadPoolExecutor(2, "streamweir-pdf")


class PdfSize(NamedTuple):
    # Zero if the file is malformed or needs a password.
    page_count: int
    text_bytes: int
    # False if `text_bytes` is extrapolated from some of the pages.
    is_exact: bool


# A conversation resends its documents in every request.
_cache: Final[OrderedDict[tuple[int, int], PdfSize]] = OrderedDict()


def _get_cache_key(source: str) -> tuple[int, int]:
    return len(source), hash(source)


async def measure_pdfs(sources: Iterable[str]) -> dict[str, PdfSize]:
    """Maps each base64 source to its size. One that exceeds a limit is left out."""
    sources = list(islice(sources, _MAX_DOCUMENTS))
    sizes = {source: size for source in sources if (size := _cache.get(_get_cache_key(source)))}
    if uncached := [source for source in sources if source not in sizes]:
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(_TOTAL_TIMEOUT_SECONDS):
                loop = asyncio.get_running_loop()
                results = await loop.run_in_executor(_EXECUTOR, _run_worker, uncached)
            sizes.update(zip(uncached, results, strict=False))
    for source, size in sizes.items():
        key = _get_cache_key(source)
        _cache[key] = size
        _cache.move_to_end(key)
    while len(_cache) > _CACHE_SIZE:
        _cache.popitem(last=False)
    return sizes


def _run_worker(sources: list[str]) -> list[PdfSize]:
    """Returns the sizes of as many leading `sources` as the child measured before it exited."""
    environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    with subprocess.Popen(
        [sys.executable, "-P", _WORKER_PATH, str(_PROCESS_TIMEOUT_SECONDS)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**environment, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    ) as process:
        assert process.stdin is not None
        for source in sources:
            # One call on a whole file would hold the GIL for too long.
            for start in range(get_payload_offset(source), len(source), _CHUNK_CHARS):
                chunk = source[start : start + _CHUNK_CHARS].encode("ascii", "ignore")
                process.stdin.write(chunk.replace(b"\n", b""))
            process.stdin.write(b"\n")
        try:
            output, _ = process.communicate(timeout=_PROCESS_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            return []
    rows = (map(int, line.split()) for line in output.splitlines())
    return [PdfSize(page_count, size, bool(is_exact)) for page_count, size, is_exact in rows]
