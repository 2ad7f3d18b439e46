"""Encodes the events that open, extend and close the output items of one response."""

from typing import Any, Final

from streamweir.api.compat.openai_responses.message_item import build_part
from streamweir.api.compat.response_encoder import encode_json, encode_named_frame
from streamweir.stream.wire import JsonObject

# The delta event prefix and the constant delta fields, by item type or `refusal`.
_DELTA_EVENTS: Final[dict[str, tuple[str, JsonObject]]] = {
    "message": ("response.output_text", {"content_index": 0, "logprobs": []}),
    "refusal": ("response.refusal", {"content_index": 0}),
    "reasoning": ("response.reasoning_summary_text", {"summary_index": 0}),
    "function_call": ("response.function_call_arguments", {}),
    "custom_tool_call": ("response.custom_tool_call_input", {}),
}
_PROGRESS_ITEM_TYPES: Final = ("web_search_call", "code_interpreter_call", "image_generation_call")
_PART_EVENTS: Final = {
    "message": ("response.content_part", "content_index"),
    "reasoning": ("response.reasoning_summary_part", "summary_index"),
}


class OutputItemWriter:
    """Numbers the events and collects the closed items. At most one item is open."""

    def __init__(self) -> None:
        self.output: list[JsonObject] = []
        # If False, the methods only build `output`, and encode no events.
        self.is_streamed = True
        # The open item as sent in `response.output_item.added`.
        self.item: JsonObject = {}
        self.has_part = False
        self._content_kind = ""
        self._delta_prefix = b""
        self._sequence_number = -1

    def encode_event(self, event: str, **fields: Any) -> bytes:
        if not self.is_streamed:
            return b""
        self._sequence_number += 1
        return encode_named_frame(event, sequence_number=self._sequence_number, **fields)

    def encode_item_event(self, event: str, **fields: Any) -> bytes:
        return self.encode_event(event, **self._build_item_locator(), **fields)

    def encode_delta(self, text: str) -> bytes:
        self._sequence_number += 1
        return b'%b,"sequence_number":%d,"delta":%b}\n\n' % (
            self._delta_prefix,
            self._sequence_number,
            encode_json(text),
        )

    def encode_whole_item(self, item: JsonObject) -> bytes:
        is_call = item["type"].endswith("_call")
        initial_item = item | {"status": "in_progress"} if is_call else item
        if item["type"] == "image_generation_call":
            initial_item["result"] = None
        frames = self.open_item(initial_item)
        if item["type"] in _PROGRESS_ITEM_TYPES:
            frames += self.encode_item_event(f"response.{item['type']}.in_progress")
            frames += self.encode_item_event(f"response.{item['type']}.completed")
        return frames + self.close_item(item)

    def open_item(self, item: JsonObject, content_kind: str | None = None) -> bytes:
        self.item, self.has_part = item, False
        self._content_kind = content_kind or item["type"]
        if self._content_kind in _DELTA_EVENTS and self.is_streamed:
            name, fields = _DELTA_EVENTS[self._content_kind]
            frame = encode_named_frame(f"{name}.delta", **self._build_item_locator(), **fields)
            self._delta_prefix = frame.removesuffix(b"}\n\n")
        return self.encode_event(
            "response.output_item.added", output_index=len(self.output), item=item
        )

    def close_item(self, item: JsonObject) -> bytes:
        frame = self.encode_event(
            "response.output_item.done", output_index=len(self.output), item=item
        )
        self.output.append(item)
        return frame

    def open_part(self) -> bytes:
        self.has_part = True
        return self._encode_part_event("added", build_part(self._content_kind, ""))

    def close_part(self, part: JsonObject) -> bytes:
        name, fields = _DELTA_EVENTS[self._content_kind]
        text_field = "refusal" if self._content_kind == "refusal" else "text"
        frame = self.encode_item_event(f"{name}.done", **{text_field: part[text_field]}, **fields)
        return frame + self._encode_part_event("done", part)

    def _build_item_locator(self) -> JsonObject:
        return {"item_id": self.item["id"], "output_index": len(self.output)}

    def _encode_part_event(self, event_suffix: str, part: JsonObject) -> bytes:
        name, index_field = _PART_EVENTS[self.item["type"]]
        return self.encode_item_event(f"{name}.{event_suffix}", part=part, **{index_field: 0})
