"""Collects the audio that a Chat Completions model streams into one file."""

import base64
import io
import wave
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.stream import File

# The API streams only `pcm16`: mono samples of 16 bits, with no header.
_SAMPLE_RATE: Final = 24_000
_SAMPLE_BYTES: Final = 2


def decode_samples(data: str) -> bytes:
    """Each fragment is base64 on its own, so the texts cannot be concatenated."""
    try:
        return base64.b64decode(data)
    except ValueError:
        raise GatewayError("upstream_malformed", "`audio.data` is not base64.") from None


def build_wav_file(samples: bytearray) -> File:
    """Unlike raw samples, a WAV file can be played, and sent to a model as input."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as writer:
        writer.setparams((1, _SAMPLE_BYTES, _SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(samples)
    return File(mime_type="audio/wav", data=base64.b64encode(buffer.getbuffer()).decode())
