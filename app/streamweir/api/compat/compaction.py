"""Compaction for any target: the model writes a summary, which later replaces the history."""

import time
from abc import abstractmethod
from typing import Final

from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.api.compat.response_encoder import ResponseEncoder
from streamweir.common.errors import GatewayError
from streamweir.stream import AssistantMessage, Event

_PING_INTERVAL_SECONDS: Final = 5
_INSTRUCTION: Final = (
    "The conversation above will now be replaced by a summary that you write. Include the user's "
    "goals and constraints, the decisions made, the work completed with its results, the exact "
    "names, paths and values that are still needed, and the remaining steps. "
    "Call no tool, and answer with the summary only."
)
_SUMMARY_TEMPLATE: Final = "A summary replaces the earlier conversation:\n<summary>\n{}\n</summary>"


def request_summary(builder: RequestBuilder, instructions: str | None = None) -> None:
    """Turns the parsed request into one for a summary. The tools stay, for the prompt cache."""
    builder.require_messages()
    builder.add_user_message(f"{_INSTRUCTION}\n\n{instructions}" if instructions else _INSTRUCTION)
    builder.provider_tools.clear()
    builder.fields |= {
        "toolChoice": "none" if builder.tools else None,
        "outputSchema": None,
        "stop": None,
    }
    builder.compat_options.is_non_strict_json = False


def get_summary(message: AssistantMessage) -> str:
    """Raises `GatewayError` for an incomplete summary, since the client discards its history."""
    summary = "".join(block.text for block in message.content if block.type == "text").strip()
    if message.stop_reason != "stop" or not summary:
        raise GatewayError(
            "upstream_error",
            f"{message.provider}/{message.model} wrote no complete summary "
            f"(stop reason `{message.stop_reason}`), so the conversation was not compacted.",
        )
    return summary


class SummaryEncoderMixin(ResponseEncoder):
    """Replaces a protocol's streamed content with the summary, once that is complete."""

    _next_ping_time = 0.0

    def encode_frames(self, events: list[Event]) -> bytes:
        frames = self.encode_start() if events[0].type == "start" else b""
        terminal = events[-1]
        if terminal.type == "error":
            return frames + self.encode_error(terminal.error, terminal.message)
        if terminal.type != "done":
            # Without frames, the client would see an idle connection while the model writes.
            return frames or self._encode_progress()
        try:
            return frames + self.encode_summary(get_summary(terminal.message), terminal.message)
        except GatewayError as error:
            return frames + self.encode_error(error.info, terminal.message)

    def _encode_progress(self) -> bytes:
        now = time.monotonic()
        if now < self._next_ping_time:
            return b""
        self._next_ping_time = now + _PING_INTERVAL_SECONDS
        return self.encode_ping()

    @abstractmethod
    def encode_summary(self, summary: str, message: AssistantMessage) -> bytes:
        """Encodes the compaction and the terminal event."""


def add_summary(builder: RequestBuilder, summary: str) -> None:
    builder.add_user_message(_SUMMARY_TEMPLATE.format(summary))
