"""Keeps a large file out of a protocol's frames until they are written, in small pieces.

Otherwise each concatenation of frames would copy the file, and stall all other streams.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Final

import msgspec

from streamweir.common.large_events import LARGE_EVENT_BYTES
from streamweir.stream import AssistantMessage, Event
from streamweir.stream.messages import AssistantBlock

_PLACEHOLDER_BYTES: Final = 16


class LargeFileSplicer:
    def __init__(self) -> None:
        self._data_by_placeholder: dict[bytes, str] = {}

    def replace_files(self, event: Event) -> Event:
        """Returns `event` with a random placeholder as the `data` of each large file."""
        if event.type == "block_end":
            return event.model_copy(update={"block": self._replace_file(event.block)})
        if event.type == "done" or event.type == "error":
            return event.model_copy(update={"message": self.replace_message_files(event.message)})
        return event

    def replace_message_files(self, message: AssistantMessage) -> AssistantMessage:
        content = list(map(self._replace_file, message.content))
        return message.model_copy(update={"content": content})

    def iter_pieces(self, frames: bytes) -> Iterator[bytes]:
        """Yields `frames` with each placeholder replaced by its file's data."""
        placeholders = b"|".join(self._data_by_placeholder)
        for part in re.split(b"(%b)" % placeholders, frames) if placeholders else (frames,):
            data = self._data_by_placeholder.get(part)
            if data is None:
                yield part
                continue
            for start in range(0, len(data), LARGE_EVENT_BYTES):
                yield msgspec.json.encode(data[start : start + LARGE_EVENT_BYTES])[1:-1]

    def _replace_file(self, block: AssistantBlock) -> AssistantBlock:
        if block.type != "file" or not block.data or len(block.data) <= LARGE_EVENT_BYTES:
            return block
        placeholder = secrets.token_hex(_PLACEHOLDER_BYTES)
        self._data_by_placeholder[placeholder.encode()] = block.data
        return block.model_copy(update={"data": placeholder})
