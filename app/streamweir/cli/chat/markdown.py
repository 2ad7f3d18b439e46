"""Renders Markdown as terminal rows.

`rich.markdown` is not used, because its layout takes three times as long as the parsing.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest
from typing import Any, Final

from markdown_it.token import Token
from rich.default_styles import DEFAULT_STYLES
from rich.segment import Segment
from rich.style import Style
from rich.syntax import Syntax

from streamweir.cli.chat.display import strip_control_characters
from streamweir.cli.chat.markdown_splitter import MARKDOWN_PARSER
from streamweir.cli.chat.rows import Row, measure_width, wrap_segments

_COLUMN_GAP: Final = "  "
_MIN_COLUMN_WIDTH: Final = 4
# Deeper quotes and list items are not indented further, so that their text still fits.
_MIN_INDENTED_WIDTH: Final = 10
_TAB_SIZE: Final = 4
# No style has a background, so that they suit light and dark terminals.
_STYLES: Final = {
    name.removeprefix("markdown."): style
    for name, style in DEFAULT_STYLES.items()
    if name.startswith("markdown.")
} | {"code": Style(color="cyan")}
_CODE_THEME: Final = Syntax.get_theme("ansi_dark")


def render_markdown(text: str, style: Style, width: int) -> list[Row]:
    """Returns rows of at most `width` cells, without control characters."""
    return _render_blocks(iter(MARKDOWN_PARSER.parse(text)), style, width, is_spaced=True)


def _render_blocks(
    tokens: Iterator[Token], style: Style, width: int, *, is_spaced: bool
) -> list[Row]:
    """Consumes `tokens` up to the one that closes their container."""
    rows: list[Row] = []
    for token in tokens:
        if token.nesting < 0:
            break
        if block_rows := _render_block(token, tokens, style, width):
            rows += [[], *block_rows] if rows and is_spaced else block_rows
    return rows


def _render_block(token: Token, tokens: Iterator[Token], style: Style, width: int) -> list[Row]:
    match token.type:
        case "paragraph_open":
            return wrap_segments(_render_inline(tokens, style), width)
        case "heading_open":
            return wrap_segments(_render_inline(tokens, style + _STYLES[token.tag]), width)
        case "fence" | "code_block":
            return _render_code(token, style, width)
        case "blockquote_open":
            style += _STYLES["block_quote"]
            return _render_container(tokens, style, width, Segment("▌ ", style), is_quote=True)
        case "bullet_list_open" | "ordered_list_open":
            return _render_list(token, tokens, style, width)
        case "table_open":
            return _render_table(tokens, style, width)
        case _:
            return [[Segment("-" * width, style + _STYLES["hr"])]]


def _render_inline(tokens: Iterator[Token], style: Style) -> Row:
    """Consumes the content of a paragraph, heading or cell, and the token that closes it."""
    inline, _ = next(tokens), next(tokens)
    segments, styles, urls = [], [style], []
    for token in inline.children or ():
        if token.type == "text":
            segments.append(Segment(_sanitize_text(token.content), styles[-1]))
        elif token.type == "code_inline":
            segments.append(Segment(_sanitize_text(token.content), styles[-1] + _STYLES["code"]))
        elif token.type == "link_open":
            urls.append(_sanitize_text(str(token.attrs["href"])))
            styles.append(styles[-1] + _STYLES["link"])
        elif token.type == "link_close":
            styles.pop()
            # The URL is printed as text, and never emitted as a terminal hyperlink.
            url = Segment(urls.pop(), styles[-1] + _STYLES["link_url"])
            segments += Segment(" (", styles[-1]), url, Segment(")", styles[-1])
        elif token.nesting > 0:
            styles.append(styles[-1] + _STYLES[token.tag])
        elif token.nesting < 0:
            styles.pop()
        else:
            # Also for a soft break: a model's line breaks are usually intentional, as in a poem.
            segments.append(Segment("\n"))
    return segments


def _sanitize_text(text: str) -> str:
    """The parser decodes control characters from `&#13;` and `%1b`."""
    return text if text.isprintable() else strip_control_characters(text).expandtabs(_TAB_SIZE)


def _render_code(token: Token, style: Style, width: int) -> list[Row]:
    """The rows have no border or margin, so that the code can be copied."""
    if not (code := _sanitize_text(token.content.rstrip())):
        return []
    styles: dict[Any, Style] = {}
    segments: Row = []
    for token_type, text in _get_lexer(token.info.strip().partition(" ")[0]).get_tokens(code):
        if (token_style := styles.get(token_type)) is None:
            token_style = styles[token_type] = style + _CODE_THEME.get_style_for_token(token_type)
        segments.append(Segment(text, token_style))
    # The lexer appends a line feed.
    return wrap_segments(segments, width)[:-1]


@lru_cache
def _get_lexer(language: str) -> Any:
    """Cached, because the lookup takes longer than highlighting a short block."""
    syntax = Syntax("", language or "text")
    return syntax.lexer or syntax.default_lexer


def _render_list(opening: Token, tokens: Iterator[Token], style: Style, width: int) -> list[Row]:
    is_ordered, number = opening.tag == "ol", int(opening.attrs.get("start", 1))
    marker_style = style + _STYLES["item.number" if is_ordered else "item.bullet"]
    rows: list[Row] = []
    while next(tokens).nesting > 0:
        marker = Segment(f" {number} " if is_ordered else " • ", marker_style)
        rows += _render_container(tokens, style, width, marker, is_quote=False)
        number += 1
    return rows


def _render_container(
    tokens: Iterator[Token], style: Style, width: int, marker: Segment, *, is_quote: bool
) -> list[Row]:
    """A quote has `marker` on every row, and a list item only on its first."""
    indent = len(marker.text)
    if width - indent < _MIN_INDENTED_WIDTH:
        return _render_blocks(tokens, style, width, is_spaced=is_quote)
    first, *others = _render_blocks(tokens, style, width - indent, is_spaced=is_quote) or [[]]
    prefix = marker if is_quote else Segment(" " * indent)
    return [[marker, *first], *([prefix, *row] if row or is_quote else row for row in others)]


def _render_table(tokens: Iterator[Token], style: Style, width: int) -> list[Row]:
    records: list[list[Row]] = []
    alignments = []
    while (token := next(tokens)).type != "table_close":
        if token.type == "tr_open":
            records.append([])
        elif token.type == "th_open":
            alignments.append(token.attrs.get("style"))
            records[-1].append(_render_inline(tokens, style + _STYLES["table.header"]))
        elif token.type == "td_open":
            records[-1].append(_render_inline(tokens, style))
    widths = _compute_column_widths(records, width)
    head, *body = (list(_render_record(cells, widths, alignments)) for cells in records)
    rule = _COLUMN_GAP.join("─" * column_width for column_width in widths)
    rows = [*head, [Segment(rule, style + _STYLES["table.border"])]]
    rows += (row for record_rows in body for row in record_rows)
    if len(rule) <= width:
        return rows
    # The table has too many columns for `width`, so whole rows are wrapped.
    return [wrapped_row for row in rows for wrapped_row in wrap_segments(row, width)]


def _compute_column_widths(records: list[list[Row]], available_width: int) -> list[int]:
    """Narrows the widest columns until the table fits in `available_width`."""
    widths = [max(map(measure_width, column)) for column in zip(*records, strict=True)]
    available_width -= len(_COLUMN_GAP) * (len(widths) - 1)
    limits = range(available_width, _MIN_COLUMN_WIDTH, -1)
    fitting_limits = (
        limit for limit in limits if sum(min(width, limit) for width in widths) <= available_width
    )
    limit = next(fitting_limits, _MIN_COLUMN_WIDTH)
    return [min(width, limit) for width in widths]


def _render_record(cells: list[Row], widths: list[int], alignments: list[Any]) -> Iterator[Row]:
    for parts in zip_longest(*map(wrap_segments, cells, widths), fillvalue=Row()):
        row: Row = []
        gap = ""
        for part, width, alignment in zip(parts, widths, alignments, strict=True):
            padding = width - measure_width(part)
            left_paddings = {"text-align:right": padding, "text-align:center": padding // 2}
            left_padding = left_paddings.get(alignment, 0)
            gap += " " * left_padding
            if part:
                row += Segment(gap), *part
                gap = ""
            gap += " " * (padding - left_padding) + _COLUMN_GAP
        yield row
