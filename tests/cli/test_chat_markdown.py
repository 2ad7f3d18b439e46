"""The rows that `streamweir chat` renders for Markdown."""

import random

import pytest
from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from streamweir.cli.chat.markdown import render_markdown
from streamweir.cli.chat.rows import wrap_segments

TOKENS = [
    *("\n", "\n\n", " ", "   ", "\t", "é", "é" * 30, "한글", "❤️", "👩‍🔬", "&#27;", "&#10;", "---"),
    *("# ", "*", "**", "~~", "`", "```", "- ", "1. ", "> ", "|", "\n|a|b|\n|:-:|-:|\n", "[a](b)"),
]


def get_lines(rows):
    return ["".join(segment.text for segment in row) for row in rows]


@pytest.mark.parametrize(
    ("text", "expected_lines"),
    [
        ("one two three four five six", ["one two three four", "five six"]),
        ("a\nb\n\n# c\n***", ["a", "b", "", "c", "", "-" * 20]),
        ("x" * 45, ["x" * 20, "x" * 20, "x" * 5]),
        ("a" + "한" * 12, ["a" + "한" * 9, "한" * 3]),
        ("👩‍🔬" * 11, ["👩‍🔬" * 10, "👩‍🔬"]),
        ("[*a*](http://b.c) <i>", ["a (http://b.c) <i>"]),
        (
            "- one two three four five\n  - b\n-",
            [" • one two three", "   four five", "    • b", " • "],
        ),
        ("9. a\n10. b\n    c", [" 9 a", " 10 b", "    c"]),
        ("> a\n>\n> - b", ["▌ a", "▌ ", "▌  • b"]),
        ("> " * 9 + "deep", ["▌ " * 5 + "deep"]),
        ("```py\nif a:\n\n\tb()\n```\n```\n```", ["if a:", "", "    b()"]),
        ("```no-such-language\n  a\n```", ["  a"]),
    ],
)
def test_markdown_is_rendered_as_rows(text, expected_lines):
    assert get_lines(render_markdown(text, Style(), 20)) == expected_lines


def test_styles_nest_and_continue_on_the_next_row():
    rows = render_markdown("a **b *c d* e** f", Style(dim=True), 5)
    styled_texts = [[(s.text, str(s.style)) for s in row if s.text] for row in rows]
    assert styled_texts == [
        [("a ", "dim"), ("b ", "bold dim"), ("c", "bold dim italic")],
        [("d", "bold dim italic"), (" e", "bold dim"), (" f", "dim")],
    ]


def test_code_is_highlighted():
    [row] = render_markdown("```python\nreturn x\n```", Style(), 20)
    assert {segment.text for segment in row if segment.style.color} >= {"return"}
    assert not row[-1].style.color


@pytest.mark.parametrize("seed", range(4))
def test_rows_fit_the_width_and_have_no_control_characters(seed):
    rng = random.Random(seed)
    for _ in range(150):
        text, width = "".join(rng.choices(TOKENS, k=30)), rng.randint(4, 40)
        for line in get_lines(render_markdown(text, Style(), width)):
            assert cell_len(line) <= width, text
            assert min(line, default=" ") >= " ", text


@pytest.mark.parametrize("seed", range(4))
def test_wrapping_keeps_every_visible_character_with_its_style(seed):
    def list_characters(segments):
        return [(char, s.style) for s in segments for char in s.text if char not in " \n"]

    rng = random.Random(seed)
    for _ in range(150):
        segments = [
            Segment("".join(rng.choices("ab한  \n", k=rng.randint(0, 9))), Style(bold=index % 2))
            for index in range(12)
        ]
        rows = wrap_segments(segments, rng.randint(1, 12))
        assert list_characters(s for row in rows for s in row) == list_characters(segments)
