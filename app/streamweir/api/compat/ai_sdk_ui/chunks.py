"""The frames of the UI message stream."""

from typing import Any

from streamweir.api.compat.response_encoder import DONE_FRAME, encode_data_frame
from streamweir.stream import ErrorInfo


def encode_chunk(chunk_type: str, **fields: Any) -> bytes:
    """Omits the fields that are None, because the client rejects null in an optional field."""
    chunk = {"type": chunk_type}
    for name, value in fields.items():
        if value is not None:
            chunk[name] = value
    return encode_data_frame(chunk)


def encode_error_frames(error: ErrorInfo) -> bytes:
    return (
        encode_chunk("error", errorText=error.message)
        + encode_chunk("finish", finishReason="error")
        + DONE_FRAME
    )
