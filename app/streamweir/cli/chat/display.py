"""The base class of response displays, the plain text display, and notices on standard error."""

import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Final, Self, cast

import typer

from streamweir.cli.chat.files import save_file
from streamweir.cli.chat.sources import SourceList, format_tool_call, format_tool_result
from streamweir.stream import AssistantMessage, Citation, Event, TextDelta, TextEnd
from streamweir.stream.block_kinds import DELTA_EVENT_TYPES
from streamweir.stream.events import DeltaEvent
from streamweir.stream.messages import AtomicBlock

# Every escape sequence begins with one of these, so no state is needed between deltas.
_CONTROL_CHARACTERS: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_control_characters(text: str) -> str:
    """Removes terminal control characters, except tabs and line feeds."""
    return _CONTROL_CHARACTERS.sub("", text)


def print_notice(text: str, color: str | None = None) -> None:
    """Prints to standard error. `text` is sanitized, because it may quote a provider."""
    typer.secho(strip_control_characters(text), err=True, fg=color, dim=not color)


class Display:
    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._sources = SourceList()
        # By content index, each citation with the number of its source.
        self._citations: defaultdict[int | None, list[tuple[Citation, int]]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Flushes buffered output, also after an error."""

    def show_event(self, event: Event) -> None:
        if event.type in DELTA_EVENT_TYPES:
            self.show_delta(cast(DeltaEvent, event))
        elif event.type == "citation":
            citation = event.citation
            self._citations[citation.content_index].append((citation, self._sources.add(citation)))
        elif event.type == "text_end":
            self._show_source_numbers(event)
        elif event.type == "block_end" and (line := self._process_block(event.block)):
            self.show_step(strip_control_characters(line))

    def show_delta(self, event: DeltaEvent) -> None:
        raise NotImplementedError

    def show_step(self, line: str) -> None:
        raise NotImplementedError

    def show_summary(self, message: AssistantMessage) -> None:
        if self._sources.lines:
            _write_output(
                strip_control_characters("\n".join(["\nSources:", *self._sources.lines, ""]))
            )
        for warning in message.warnings or ():
            print_notice(warning, color="yellow")
        if message.stop_reason == "length":
            print_notice("The response was truncated at its token limit.", color="yellow")

    def _show_source_numbers(self, end: TextEnd) -> None:
        """Only a citation of a whole block can be marked: earlier text is already written."""
        text = end.block.text
        numbers = {
            number
            for citation, number in self._citations.pop(end.content_index, ())
            if (citation.start, citation.end) == (0, len(text))
        }
        # After a line break or a code fence, a marker would change the Markdown that follows.
        if numbers and not text.endswith(("\n", "```")):
            markers = "".join(f"[{number}]" for number in sorted(numbers))
            self.show_delta(TextDelta(content_index=end.content_index, delta=markers))

    def _process_block(self, block: AtomicBlock) -> str | None:
        """Saves a file, and returns the line to show for `block`."""
        if block.type == "providerToolCall":
            return format_tool_call(block)
        if block.type == "providerToolResult":
            return format_tool_result(block)
        if block.type == "file":
            return save_file(block, self._output_directory)
        return None


class PlainDisplay(Display):
    """Writes only the text and its sources, sanitized because a pipe often ends in a terminal."""

    def __init__(self, output_directory: Path) -> None:
        super().__init__(output_directory)
        self._is_mid_line = False

    def __exit__(self, *_: object) -> None:
        if self._is_mid_line:
            self._write("\n")

    def show_delta(self, event: DeltaEvent) -> None:
        if event.type == "text_delta" and (text := strip_control_characters(event.delta)):
            self._write(text)

    def show_step(self, line: str) -> None:
        # The text after a tool step is a new paragraph.
        if self._is_mid_line:
            self._write("\n")
        print_notice(line)

    def _write(self, text: str) -> None:
        self._is_mid_line = not text.endswith("\n")
        _write_output(text)


def _write_output(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
