"""Stores a provider's own block in a `signature`, and reads it back from an untrusted client.

A signature is the block's JSON. If the block refers to account state or has an unknown type, an
HMAC follows the JSON. Without a valid HMAC, only the part that any client may send is restored.
"""

import hmac
import secrets
from collections.abc import Callable, Collection, Mapping
from typing import Any, Final

import msgspec

from streamweir.providers.decoding.coercion import encode_signature
from streamweir.providers.encoding.normalized_messages import decode_signature
from streamweir.providers.provider import Provider
from streamweir.stream.json_codec import MAX_ARGUMENT_DEPTH, is_deeper_than
from streamweir.stream.wire import JsonObject

_MAC_LENGTH: Final = 32
# Leaves room for the objects around a call's arguments.
_MAX_DEPTH: Final = MAX_ARGUMENT_DEPTH + 8
_OBJECT_DECODER: Final = msgspec.json.Decoder(JsonObject)
# Used if the configuration has no secret. Other processes then treat the blocks as unverified.
_PROCESS_SECRET: Final = secrets.token_hex(32)
_STATE_FIELDS: Final = frozenset({"file_id", "file_ids", "container_id", "vector_store_ids"})
# These hold the model's or the client's own JSON, which the provider does not interpret.
_OPAQUE_FIELDS: Final = frozenset({"input", "arguments", "parameters", "input_schema"})


class BlockSigner:
    """`restrict_block` returns the part of a block that any client may send, or None."""

    __slots__ = ("_provider", "_restrict_block")

    def __init__(
        self, provider: Provider | None, restrict_block: Callable[[JsonObject], JsonObject | None]
    ) -> None:
        self._provider, self._restrict_block = provider, restrict_block

    def encode(self, block: JsonObject) -> str:
        """Without a provider there is no HMAC, as is required for a block that a client sent."""
        text = encode_signature(block)
        if self._provider is None or self._restrict_block(block) == block:
            return text
        return text + _compute_mac(self._provider, text)

    def decode(self, signature: str | None) -> JsonObject | None:
        text, mac = _split_signature(signature or "")
        block = decode_signature(text, _OBJECT_DECODER)
        if (
            block is None
            or not isinstance(block.get("type"), str)
            or is_deeper_than(block, _MAX_DEPTH)
        ):
            return None
        if mac and self._provider:
            expected_mac = _compute_mac(self._provider, text)
            if hmac.compare_digest(mac.encode(errors="replace"), expected_mac.encode()):
                return block
        return self._restrict_block(block)


def read_unverified_block(signature: str | None) -> JsonObject | None:
    """For a response to the client. The result must never be sent to a provider."""
    return decode_signature(_split_signature(signature or "")[0], _OBJECT_DECODER)


def select_fields(
    block: JsonObject, fields_by_type: Mapping[str, Collection[str]]
) -> JsonObject | None:
    """Returns `type` and the fields that are listed for it, or None for an unlisted type."""
    block_type = block.get("type")
    fields = fields_by_type.get(block_type) if isinstance(block_type, str) else None
    if fields is None:
        return None
    return {name: value for name, value in block.items() if name in fields or name == "type"}


def has_account_state(value: Any) -> bool:
    """Whether `value` names a file, a container or a vector store at any depth."""
    if isinstance(value, list):
        return any(map(has_account_state, value))
    return isinstance(value, dict) and any(
        member is not None if name in _STATE_FIELDS else has_account_state(member)
        for name, member in value.items()
        if name not in _OPAQUE_FIELDS
    )


def _split_signature(signature: str) -> tuple[str, str]:
    if signature.endswith("}"):
        return signature, ""
    return signature[:-_MAC_LENGTH], signature[-_MAC_LENGTH:]


def _compute_mac(provider: Provider, text: str) -> str:
    secret = (
        provider.api_key
        or "".join(provider.header_secrets)
        or provider.fallback_signing_secret.value
        or _PROCESS_SECRET
    )
    message = f"{provider.name}\0{text}".encode()
    return hmac.digest(secret.encode(), message, "sha256").hex()[:_MAC_LENGTH]
