"""Derives call ids and tool names that a provider accepts, deterministically across requests."""

import re
from hashlib import sha256
from typing import Final

from msgspec import Struct

_VALID_TOOL_NAME: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_INVALID_NAME_CHARACTER: Final = re.compile(r"[^A-Za-z0-9_-]")


def _hash_text(text: str) -> str:
    return sha256(text.encode()).hexdigest()


class CallIdRule(Struct, frozen=True):
    pattern: re.Pattern[str]
    # An ASCII identifier up to this length is valid, which is faster to check than `pattern`.
    max_identifier_length: int
    # Some hosts bind a signature to the id that they generated, even if it fails `pattern`.
    keeps_provider_ids: bool = False
    prefix: str = "call_"
    digest_length: int = 24

    def derive_id(self, call_id: str, used_ids: set[str]) -> str:
        """Uses a hash, since truncated or sanitized ids could collide."""
        derived_id = self.prefix + _hash_text(call_id)[: self.digest_length]
        while derived_id in used_ids:
            derived_id = (
                self.prefix + _hash_text(f"{len(used_ids)} {derived_id}")[: self.digest_length]
            )
        return derived_id


DEFAULT_CALL_ID_RULE: Final = CallIdRule(re.compile(r"[A-Za-z0-9_-]{1,64}"), 64)
CHAT_CALL_ID_RULES: Final = {
    "usual": CallIdRule(re.compile(r"[A-Za-z0-9_-]{1,40}"), 40, keeps_provider_ids=True),
    "nine_characters": CallIdRule(re.compile(r"[A-Za-z0-9]{9}"), 0, prefix="", digest_length=9),
}


class ToolNameMap(dict[str, str]):
    """Maps a client's tool name to one that every provider accepts, computed on first access."""

    # The names of the provider's own tools in the same request.
    reserved_names: frozenset[str] = frozenset()

    def __missing__(self, name: str) -> str:
        provider_name = name
        if name in self.reserved_names or not _VALID_TOOL_NAME.fullmatch(name):
            sanitized_name = _INVALID_NAME_CHARACTER.sub("_", name[:54])
            prefix = "" if sanitized_name[:1].isalpha() else "_"
            provider_name = f"{prefix}{sanitized_name}_{_hash_text(name)[:8]}"
        self[name] = provider_name
        return provider_name

    def build_reverse_map(self) -> dict[str, str]:
        return {
            provider_name: name for name, provider_name in self.items() if provider_name != name
        }
