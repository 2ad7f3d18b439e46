"""Records which provider issued each raw signature that passthrough sent to a client."""

from collections.abc import Iterable, Iterator
from typing import Final

from streamweir.stream.json_codec import loads
from streamweir.stream.messages import AssistantBlock

# About 5 MB for each of the two generations.
_MAX_GENERATION_SIZE: Final = 50_000
_TOKEN_FIELDS: Final = ("encrypted_content", "id")


class SignatureOrigins:
    """A bounded cache of one process. A signature that it lacks has an unknown origin."""

    def __init__(self) -> None:
        # Provider names by the hash of a token. `_previous` is discarded when `_current` is full.
        self._current: dict[int, tuple[str, ...]] = {}
        self._previous: dict[int, tuple[str, ...]] = {}

    def record_content(self, provider_name: str, content: Iterable[AssistantBlock]) -> None:
        names = (provider_name,)
        for block in content:
            if block.signature and block.type in ("thinking", "text", "toolCall"):
                for token in _iterate_tokens(block.signature):
                    known_names = self._find_names(token)
                    self._current[hash(token)] = (
                        known_names if provider_name in known_names else known_names + names
                    )
        if len(self._current) >= _MAX_GENERATION_SIZE:
            self._previous, self._current = self._current, {}

    def find_providers(self, signature: str) -> tuple[str, ...]:
        """Returns the names of the providers that issued `signature`: none if it is unknown."""
        return next(filter(None, map(self._find_names, _iterate_tokens(signature))), ())

    def _find_names(self, token: str) -> tuple[str, ...]:
        return self._current.get(hash(token)) or self._previous.get(hash(token), ())


def _iterate_tokens(signature: str) -> Iterator[str]:
    """A native Responses signature is a JSON object with an item's id and encrypted content."""
    if not signature.startswith("{"):
        yield signature
        return
    try:
        fields = loads(signature.encode())
    except (ValueError, RecursionError):
        return
    yield from (value for name in _TOKEN_FIELDS if type(value := fields.get(name)) is str)
