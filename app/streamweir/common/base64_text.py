"""Decodes base64 in either alphabet, which the standard library's decoders deprecate."""

import base64


def decode_base64(text: str) -> bytes:
    """Accepts the standard and the URL-safe alphabet, with or without padding."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
