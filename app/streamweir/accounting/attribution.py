"""The user, tags and model name of a request: client input, so their size and number is bounded."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Final, NamedTuple

from streamweir.gateway.request_context import Caller
from streamweir.stream import StreamRequest
from streamweir.stream.request import MAX_USER_CHARS

OVERFLOW_NAME: Final = "(other)"
# The maximum numbers of distinct names, for one key on one day.
MAX_MODELS: Final = 200
MAX_USERS: Final = 5000
MAX_TAGS: Final = 200
_MAX_MODEL_NAME_CHARS: Final = 200
_DIGEST_CHARS: Final = 16


class Attribution(NamedTuple):
    user: str = ""
    # Sorted, without duplicates.
    tags: tuple[str, ...] = ()


NO_ATTRIBUTION: Final = Attribution()


def resolve_attribution(caller: Caller, request: StreamRequest | None) -> Attribution:
    """The user in a header takes precedence, so that a proxy can override a browser's body."""
    user, tags = caller.user, caller.tags
    if request is not None:
        user = user or request.user or ""
        tags = (*tags, *request.tags) if request.tags else tags
    if not ((user := user or caller.body_user) or tags):
        return NO_ATTRIBUTION
    return Attribution(_sanitize_user(user), _sort_tags(map(_sanitize_text, tags)))


@lru_cache(maxsize=1024)
def sanitize_model_name(model: str) -> str:
    return _sanitize_text(model[:_MAX_MODEL_NAME_CHARS])


class NameLimiter:
    """Replaces the names beyond the limits of one key and day. A name's result never changes."""

    __slots__ = ("_models", "_tags", "_users")

    def __init__(self) -> None:
        self._models: set[str] = set()
        self._users: set[str] = set()
        self._tags: set[str] = set()

    def limit_model(self, name: str) -> str:
        """`name` is `provider/model`."""
        if _add_name(self._models, name, MAX_MODELS):
            return name
        return f"{name.partition('/')[0]}/{OVERFLOW_NAME}"

    def limit_user(self, user: str) -> str:
        return user if not user or _add_name(self._users, user, MAX_USERS) else OVERFLOW_NAME

    def limit_attribution(self, attribution: Attribution) -> Attribution:
        tags = (
            tag if _add_name(self._tags, tag, MAX_TAGS) else OVERFLOW_NAME
            for tag in attribution.tags
        )
        return Attribution(self.limit_user(attribution.user), _sort_tags(tags))


def _add_name(names: set[str], name: str, max_count: int) -> bool:
    if len(names) < max_count:
        names.add(name)
    return name in names


def _sort_tags(tags: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(None, map(str.strip, tags)))))


def _sanitize_user(user: str) -> str:
    """A protocol's own field may be longer than the limit. A digest keeps such users distinct."""
    if len(user) > MAX_USER_CHARS:
        digest = hashlib.sha256(user.encode(errors="replace")).hexdigest()[:_DIGEST_CHARS]
        user = f"{user[: MAX_USER_CHARS - _DIGEST_CHARS - 1]}~{digest}"
    return _sanitize_text(user).strip()


def _sanitize_text(text: str) -> str:
    """Replaces unprintable characters, such as NUL, which PostgreSQL rejects."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else "\ufffd" for char in text)
