"""The terminal display: live Markdown, dimmed thinking, and a line of usage."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from queue import SimpleQueue
from typing import Final, Self, assert_never

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from streamweir.cli.chat.display import Display, print_notice, strip_control_characters
from streamweir.cli.chat.markdown import render_markdown
from streamweir.cli.chat.markdown_splitter import MAX_CHUNK_CHARS, MarkdownSection, MarkdownSplitter
from streamweir.cli.chat.rows import Row, wrap_segments
from streamweir.stream import AssistantMessage
from streamweir.stream.events import DeltaEvent

_ERASE_ROW: Final = "\r\x1b[2K"
_ERASE_PREVIOUS_ROW: Final = "\x1b[1A\x1b[2K"
_PLACEHOLDER: Final = "…"
# A chunk with this style is one line of plain text, not Markdown.
_STEP_STYLE: Final = "dim"


class TerminalDisplay(Display):
    """Renders on a worker thread, so Ctrl-C cannot interrupt a redraw and bursts are batched."""

    def __init__(self, output_directory: Path) -> None:
        super().__init__(output_directory)
        self._chunks: SimpleQueue[tuple[str, str] | None] = SimpleQueue()
        self._is_interrupted = False
        self._executor = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self._render_future = self._executor.submit(self._run_render_loop)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._is_interrupted = exception_info[0] is KeyboardInterrupt
        self._chunks.put(None)
        try:
            self._render_future.result()
        finally:
            self._is_interrupted = True
            self._executor.shutdown()

    def show_delta(self, event: DeltaEvent) -> None:
        if style := _get_delta_style(event):
            text = strip_control_characters(event.delta)
            for offset in range(0, len(text), MAX_CHUNK_CHARS):
                self._chunks.put((text[offset : offset + MAX_CHUNK_CHARS], style))

    def show_step(self, line: str) -> None:
        self._chunks.put((line, _STEP_STYLE))

    def show_summary(self, message: AssistantMessage) -> None:
        super().show_summary(message)
        if message.content or message.stop_reason != "error":
            print_notice(f"\n{format_usage_line(message)}")

    def _run_render_loop(self) -> None:
        renderer = TerminalRenderer(Console(force_terminal=True))
        while (chunk := self._chunks.get()) and not self._is_interrupted:
            renderer.append_text(*chunk)
            if self._chunks.empty():
                renderer.redraw_pending()
        renderer.end_block()


class TerminalRenderer:
    """Prints each complete section once, and repeatedly redraws the pending section below it."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._get_escape_sequences = cache(self._render_escape_sequences)
        self._pending_row_count = 0
        self._splitter = MarkdownSplitter()
        self._style = "none"
        self._has_written = False
        self._write_rows([], [[Segment(_PLACEHOLDER, console.get_style("dim"))]])

    def append_text(self, text: str, style: str) -> None:
        is_new_style = style != self._style
        if is_new_style:
            self.end_block()
            self._style = style
        if style == _STEP_STYLE:
            rows = wrap_segments([Segment(text, Style.parse(style))], self._console.width)
            self._write_rows([[], *rows] if is_new_style and self._has_written else rows, [])
            self._has_written = True
        elif section := self._splitter.feed(text):
            self._print_section(section)

    def redraw_pending(self) -> None:
        # The cursor cannot move above the top of the screen.
        self._write_rows(
            [], self._render_section(self._splitter.pending)[1 - self._console.height :]
        )

    def end_block(self) -> None:
        remainder, self._splitter = self._splitter.pending, MarkdownSplitter()
        self._print_section(remainder)

    def _print_section(self, section: MarkdownSection) -> None:
        final_rows = self._render_section(section)
        self._has_written |= bool(final_rows)
        self._write_rows(final_rows, [])

    def _write_rows(self, final_rows: list[Row], pending_rows: list[Row]) -> None:
        """Replaces the previous `pending_rows`. The cursor ends on the empty row below them."""
        output = [_ERASE_ROW, _ERASE_PREVIOUS_ROW * self._pending_row_count]
        for row in (*final_rows, *pending_rows):
            for style, segments in groupby(row, attrgetter("style")):
                start, end = self._get_escape_sequences(style)
                output += start, *[segment.text for segment in segments], end
            output.append("\n")
        self._pending_row_count = len(pending_rows)
        self._console.file.write("".join(output))
        self._console.file.flush()

    def _render_escape_sequences(self, style: Style | None) -> list[str]:
        """Returns what starts and ends `style`, given the terminal's colors and `NO_COLOR`."""
        with self._console.capture() as capture:
            self._console.print(Segments([Segment(_PLACEHOLDER, style)]), end="")
        return capture.get().split(_PLACEHOLDER)

    def _render_section(self, section: MarkdownSection) -> list[Row]:
        rows = render_markdown(section.text, Style.parse(self._style), self._console.width)
        return [[], *rows] if rows and self._has_written and not section.is_continuation else rows


def format_usage_line(message: AssistantMessage) -> str:
    usage, estimate_marker = message.usage, "~" if message.usage.estimated else ""
    parts = [
        f"{message.provider}/{message.model}",
        f"{estimate_marker}{usage.total_tokens - usage.output:,} in",
        f"{estimate_marker}{usage.output:,} out",
        f"{message.timing.total_ms / 1000:.1f} s",
    ]
    if usage.cost:
        parts.append(f"{estimate_marker}${usage.cost:.{4 if usage.cost >= 0.001 else 6}f}")
    return " · ".join(parts)


def _get_delta_style(event: DeltaEvent) -> str | None:
    """Returns the rich style for `event`, or None if its block kind is not displayed."""
    if event.type == "text_delta":
        return "none"
    if event.type == "thinking_delta":
        return "dim italic"
    if event.type == "toolcall_delta":
        return None
    assert_never(event)
