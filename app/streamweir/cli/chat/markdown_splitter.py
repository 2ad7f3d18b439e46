"""Splits streaming Markdown into sections that later text cannot change.

Each section is rendered once and only the short remainder is rendered again, so time is linear.
"""

from typing import Final, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

MAX_PENDING_CHARS: Final = 4000
MAX_CHUNK_CHARS: Final = 500

# HTML and link definitions are parsed as text and images as links, or rich would drop them.
MARKDOWN_PARSER: Final = (
    MarkdownIt("commonmark", {"html": False, "maxNesting": 50})
    .enable(["strikethrough", "table"])
    .disable(["image", "reference"])
)
# Finding block boundaries needs no inline parsing.
_BLOCK_PARSER: Final = (
    MarkdownIt("commonmark", MARKDOWN_PARSER.options)
    .enable("table")
    .disable(["reference", "inline"])
)


class MarkdownSection(NamedTuple):
    text: str
    # Whether it continues a block that was split for exceeding `MAX_PENDING_CHARS`.
    is_continuation: bool


class MarkdownSplitter:
    def __init__(self) -> None:
        self.pending = MarkdownSection("", is_continuation=False)

    def feed(self, chunk: str) -> MarkdownSection | None:
        """Takes at most `MAX_CHUNK_CHARS` characters, and returns any completed section."""
        text = self.pending.text + chunk
        self.pending = self.pending._replace(text=text)
        # A table or a list has no blank line, so it is not parsed again for each row.
        if len(text) <= MAX_PENDING_CHARS and not ("\n" in chunk and "\n\n" in text):
            return None
        # Ignore the partial last line, whose meaning may change: "1" may become a list item.
        *lines, _ = text.split("\n")
        tokens = _BLOCK_PARSER.parse(text[: text.rfind("\n") + 1])
        if last_block := _find_last_block_line(tokens, level=0):
            return self._split_pending(_get_line_offset(lines, last_block), is_continuation=False)
        if len(text) <= MAX_PENDING_CHARS:
            return None
        offset, opening = _find_forced_split(text, lines, tokens)
        return self._split_pending(offset, is_continuation=True, opening=opening)

    def _split_pending(
        self, offset: int, *, is_continuation: bool, opening: str = ""
    ) -> MarkdownSection:
        section, self.pending = (
            self.pending,
            MarkdownSection(opening + self.pending.text[offset:], is_continuation),
        )
        return section._replace(text=section.text[:offset])


def _find_forced_split(text: str, lines: list[str], tokens: list[Token]) -> tuple[int, str]:
    """Returns the offset at which to split a long block, and the lines that reopen the block."""
    # With these bounds, every split shortens the remainder by more than `MAX_CHUNK_CHARS`.
    min_offset, max_opening_chars = MAX_PENDING_CHARS // 2, MAX_PENDING_CHARS // 4
    if tokens and tokens[0].type.endswith("list_open"):
        last_item = _get_line_offset(lines, _find_last_block_line(tokens, level=1))
        if last_item > min_offset:
            return last_item, ""
    candidates = (text.rfind("\n") + 1, text.rfind(" ") + 1, len(text))
    opening = "".join(f"{line}\n" for line in _find_opening_lines(lines, tokens))
    return next(offset for offset in candidates if offset > min_offset), opening * (
        len(opening) < max_opening_chars
    )


def _find_opening_lines(lines: list[str], tokens: list[Token]) -> list[str]:
    """Returns the code fence or table header of the block that is open at the last line."""
    for token in tokens:
        first, end = token.map or (0, 0)
        if end == len(lines) and token.type == "table_open":
            return lines[first : first + 2]
        if token.type == "fence" and first + 1 + token.content.count("\n") == len(lines):
            return [lines[first]]
    return []


def _find_last_block_line(tokens: list[Token], level: int) -> int:
    return max((token.map[0] for token in tokens if token.map and token.level == level), default=0)


def _get_line_offset(lines: list[str], line_index: int) -> int:
    return sum(len(line) + 1 for line in lines[:line_index])
