"""Encodes a signature and its origin as one string for a protocol's signature field.

A signature is valid only for the model that produced it, which no protocol records for a turn.
"""

import base64
from typing import Final, Literal, NamedTuple, get_args

import msgspec

from streamweir.common.base64_text import decode_base64
from streamweir.providers.provider import Target
from streamweir.stream.block_kinds import KIND_BY_BLOCK_TYPE
from streamweir.stream.messages import AssistantBlock, AtomicBlockType
from streamweir.stream.wire import JsonObject

_PREFIX: Final = "sw1."
ATOMIC_BLOCK_TYPES: Final = frozenset(get_args(AtomicBlockType))


class SignatureOrigin(NamedTuple):
    provider: str
    api: str
    model: str

    @classmethod
    def from_target(cls, target: Target) -> "SignatureOrigin":
        return cls(target.provider.name, target.provider.api, target.model)


class SignatureEnvelope(NamedTuple):
    origin: SignatureOrigin
    kind: Literal["text", "thinking", "redacted", "toolCall", AtomicBlockType]
    # (text length, call count) up to this block, for a protocol that does not preserve block order.
    position: tuple[int, int] = (0, 0)
    # None for thinking that has no signature, but that its host requires in later requests.
    # For an atomic block, it is the whole block as base64 JSON.
    signature: str | None = None

    def decode_block(self) -> JsonObject | None:
        """Returns the fields of the encoded atomic block, or None if they are malformed."""
        if self.kind not in ATOMIC_BLOCK_TYPES:
            return None
        try:
            fields = _BLOCK_DECODER.decode(decode_base64(self.signature or ""))
            return KIND_BY_BLOCK_TYPE[self.kind].block.model_validate(fields).model_dump()
        except (ValueError, RecursionError):
            return None


_HEADER_DECODER: Final = msgspec.json.Decoder(SignatureEnvelope)
_BLOCK_DECODER: Final = msgspec.json.Decoder(JsonObject)


def encode_signature_envelope(
    block: AssistantBlock, origin: SignatureOrigin, position: tuple[int, int] = (0, 0)
) -> str:
    """Encodes all of an atomic block except a file's `data`, which the protocol carries."""
    signature = block.signature or ""
    if block.type in ATOMIC_BLOCK_TYPES:
        fields = block.model_dump(by_alias=True, exclude={"type", "data"})
        signature = base64.urlsafe_b64encode(msgspec.json.encode(fields)).decode()
    kind = "redacted" if block.type == "thinking" and block.redacted else block.type
    header = base64.urlsafe_b64encode(msgspec.json.encode((origin, kind, position))).decode()
    return f"{_PREFIX}{header}.{signature}"


def is_signature_envelope(token: str) -> bool:
    return token.startswith(_PREFIX)


def decode_signature_envelope(token: str) -> SignatureEnvelope | None:
    """Returns None for a malformed `token`, because a turn is valid without its signatures."""
    header, _, signature = token.removeprefix(_PREFIX).partition(".")
    try:
        envelope = _HEADER_DECODER.decode(decode_base64(header))
    except (ValueError, RecursionError):
        return None
    return envelope._replace(signature=signature or None)


def find_signature_envelope(token: str | None) -> SignatureEnvelope | None:
    """For a field that may also be absent, or hold another server's value."""
    return decode_signature_envelope(token) if token and is_signature_envelope(token) else None
