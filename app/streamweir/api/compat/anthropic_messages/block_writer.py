"""Encodes the events that start, extend and stop the content blocks of one message."""

from typing import Final

from streamweir.api.compat.response_encoder import encode_named_frame
from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject

_DELTA_FIELDS: Final = {
    "text": (b"text_delta", b"text"),
    "thinking": (b"thinking_delta", b"thinking"),
    "tool_use": (b"input_json_delta", b"partial_json"),
}
_DELTA_TEMPLATE: Final = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":%%b}}\n\n'
)


class ContentBlockWriter:
    def __init__(self) -> None:
        # The index of the last block that was started.
        self.block_index = -1
        # Whole blocks that are sent before the next opened block.
        self.deferred_blocks: list[JsonObject] = []
        # The open block's delta frame, with a placeholder for the JSON of its text.
        self.delta_template = b""

    def open_block(self, block: JsonObject) -> bytes:
        frames = self.flush_deferred_blocks() + self._encode_block_start(block)
        self.delta_template = _DELTA_TEMPLATE % (self.block_index, *_DELTA_FIELDS[block["type"]])
        return frames

    def flush_deferred_blocks(self) -> bytes:
        deferred_blocks, self.deferred_blocks = self.deferred_blocks, []
        return b"".join(map(self._encode_whole_block, deferred_blocks))

    def _encode_whole_block(self, block: JsonObject) -> bytes:
        """Sends as deltas the fields that the SDKs' accumulators read from deltas."""
        if block["type"] == "thinking":
            start = self._encode_block_start(block | {"signature": ""})
            return start + self.close_block(block["signature"])
        if "input" in block:
            frames = self._encode_block_start(block | {"input": {}})
            arguments = dumps(block["input"])
            frames += self.encode_field_delta("input_json_delta", "partial_json", arguments)
        else:
            frames = self._encode_block_start(block)
        return frames + self.close_block()

    def _encode_block_start(self, block: JsonObject) -> bytes:
        self.block_index += 1
        return encode_named_frame(
            "content_block_start", index=self.block_index, content_block=block
        )

    def encode_field_delta(self, delta_type: str, field: str, value: object) -> bytes:
        delta = {"type": delta_type, field: value}
        return encode_named_frame("content_block_delta", index=self.block_index, delta=delta)

    def close_block(self, signature: str | None = None) -> bytes:
        stop = encode_named_frame("content_block_stop", index=self.block_index)
        if signature is None:
            return stop
        return self.encode_field_delta("signature_delta", "signature", signature) + stop
