"""Best-effort parsed arguments on `toolcall_delta`, in linear time."""

from dataclasses import dataclass, field
from typing import Final

from streamweir.stream.events import Event, ToolCallDelta
from streamweir.stream.json_codec import MAX_ARGUMENT_DEPTH, is_deeper_than, parse_streaming_json

_MAX_UNTHROTTLED_CHARS: Final = 2 * 1024
_MAX_PREVIEW_CHARS: Final = 256 * 1024
_MIN_GROWTH_FACTOR: Final = 1.125


@dataclass(slots=True)
class _ArgumentBuffer:
    parts: list[str] = field(default_factory=list)
    size: int = 0
    parsed_size: int = 0


class PartialArgumentsParser:
    """Returns each event of one stream, with an `arguments` preview added when one is due.

    Parsing and resending long arguments on every delta would take quadratic time. Above 2 KiB, a
    preview requires 12.5% more text than the previous one, and above 256 KiB there are none.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, _ArgumentBuffer] = {}

    def __call__(self, event: Event) -> Event:
        if event.type != "toolcall_delta":
            return event
        buffer = self._buffers.setdefault(event.content_index, _ArgumentBuffer())
        buffer.size += len(event.delta)
        if buffer.size > _MAX_PREVIEW_CHARS:
            return event
        buffer.parts.append(event.delta)
        if _MAX_UNTHROTTLED_CHARS < buffer.size < buffer.parsed_size * _MIN_GROWTH_FACTOR:
            return event
        buffer.parts, buffer.parsed_size = ["".join(buffer.parts)], buffer.size
        value = parse_streaming_json(buffer.parts[0])
        if not isinstance(value, dict) or is_deeper_than(value, MAX_ARGUMENT_DEPTH):
            value = {}
        return ToolCallDelta(content_index=event.content_index, delta=event.delta, arguments=value)
