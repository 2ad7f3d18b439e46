"""Packs signature envelopes into a part's `thoughtSignature`.

Gemini's clients drop thought parts from their history, but return every `thoughtSignature`. So the
signature of a part also carries the blocks before it that have no part of their own.
"""

import base64
from typing import Final, NamedTuple

import msgspec

from streamweir.api.compat.signature_envelope import SignatureEnvelope, decode_signature_envelope
from streamweir.common.base64_text import decode_base64

_MARKER: Final = b"sw1.g:"
# The SDKs decode the field as base64. Six bytes encode to the same characters whatever follows.
PACKED_SIGNATURE_PREFIX: Final = base64.b64encode(_MARKER).decode()


class PackedBlock(NamedTuple):
    token: str
    # The text of a thinking block, which its provider requires together with the signature.
    thinking: str = ""


_DECODER: Final = msgspec.json.Decoder(list[PackedBlock])


def pack_thought_signature(blocks: list[PackedBlock]) -> str:
    return base64.b64encode(_MARKER + msgspec.json.encode(blocks)).decode()


def unpack_thought_signature(signature: str) -> list[tuple[SignatureEnvelope, str]]:
    """Returns each envelope and its thinking text. A turn is valid without a malformed one."""
    try:
        # The Python SDK returns it in the URL-safe alphabet.
        blocks = _DECODER.decode(decode_base64(signature).removeprefix(_MARKER))
    except (ValueError, RecursionError):
        return []
    envelopes = ((decode_signature_envelope(block.token), block.thinking) for block in blocks)
    return [(envelope, thinking) for envelope, thinking in envelopes if envelope]


def convert_to_standard_base64(text: str) -> str:
    """The Python SDK sends bytes in the URL-safe alphabet, which only Google's APIs accept."""
    return text.replace("-", "+").replace("_", "/")
