"""Orders an alias's targets for a conversation by weighted rendezvous hashing.

The order depends only on the conversation and the targets' names. So replicas agree without shared
state, and removing a target moves only that target's conversations.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from itertools import islice
from typing import Final

from streamweir.stream import StreamRequest

# These bound the time that hashing a large request takes on the event loop.
_MAX_HASHED_PARTS: Final = 64
_MAX_SAMPLED_CHARS: Final = 16 * 1024


def order_by_weight(weights: Mapping[str, float], affinity_key: bytes) -> list[str]:
    """Returns the names in `weights`. Those with a weight of 0 come last, in their own order."""

    def compute_score(name: str) -> float:
        digest = blake2b(affinity_key + name.encode(), digest_size=6).digest()
        return weights[name] / -math.log((int.from_bytes(digest) + 0.5) / 2**48)

    return sorted(weights, key=compute_score, reverse=True)


def compute_affinity_key(request: StreamRequest) -> bytes:
    """Hashes the part of a conversation that later turns do not change."""
    return hash_parts(_iterate_prefix_parts(request))


def hash_parts(parts: Iterable[str]) -> bytes:
    digest = blake2b(digest_size=16)
    for part in islice(filter(None, parts), _MAX_HASHED_PARTS):
        sample = part
        if len(part) > 2 * _MAX_SAMPLED_CHARS:
            sample = part[:_MAX_SAMPLED_CHARS] + part[-_MAX_SAMPLED_CHARS:]
        digest.update(b"%d:%b" % (len(part), sample.encode(errors="surrogatepass")))
    return digest.digest()


def _iterate_prefix_parts(request: StreamRequest) -> Iterator[str]:
    """Yields everything before the first response to a user message.

    Coding agents begin with several user messages, of which only the last one differs.
    """
    yield request.system_prompt or ""
    has_user_message = False
    for message in request.messages or ():
        if message.role == "assistant" and has_user_message:
            return
        has_user_message |= message.role == "user"
        if isinstance(message.content, str):
            yield message.content
            continue
        for block in message.content:
            if block.type == "text":
                yield block.text
            else:
                yield getattr(block, "data", None) or getattr(block, "url", None) or ""
    yield request.prompt or ""
