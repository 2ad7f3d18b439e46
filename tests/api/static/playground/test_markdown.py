"""The Markdown renderer in Chromium: its output, which must not depend on chunk boundaries."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

RENDER_SCRIPT = """async (chunks) => {
    const { Markdown } = await import("/playground/markdown.js");
    const root = document.createElement("div");
    const markdown = new Markdown(root);
    for (const chunk of chunks) markdown.append(chunk);
    markdown.end();
    for (const node of root.querySelectorAll("figcaption")) node.remove();
    return root.innerHTML.replace(/ (dir|tabindex|title|target|rel|class)="[^"]*"/g, "");
}"""
TOKENS = [
    *("\n", "\n", "\n\n", "\r\n", " ", "  ", "\t", "word", "é😀", "<b>", "\\", "---", "# "),
    *("*", "**", "_", "~~", "`", "```", "- ", "1. ", "> ", "|", "|:-:|", "[a]", "(http://a.test)"),
]


def build_paragraph(*lines):
    return "<p>" + "".join(f"<span>{line}</span>" for line in lines) + "</p>"


def build_list_item(text, rest=""):
    return f"<li>{build_paragraph(text)}{rest}</li>"


def build_code_block(text):
    return f"<figure><pre><code><span>{text}</span></code></pre></figure>"


INLINE_CASES = {
    "**a *b*** ~~c~~ __d__": "<strong>a <em>b</em></strong> <s>c</s> <strong>d</strong>",
    "***a***": "<em><strong>a</strong></em>",
    "snake_case_name, 2 * 3 * 4, **open": "snake_case_name, 2 * 3 * 4, **open",
    r"\*a\* `*b*` ``c`d`` `e": "*a* <code>*b*</code> <code>c`d</code> `e",
    "[*a*](https://a.test/b_(c))": '<a href="https://a.test/b_(c)"><em>a</em></a>',
    "(see https://a.test/b_c).": '(see <a href="https://a.test/b_c">https://a.test/b_c</a>).',
    "[a](JavaScript:x) [b](/v1/stream?c)": "[a](JavaScript:x) [b](/v1/stream?c)",
}
BLOCK_CASES = {
    "a\r\nb\n\nc": build_paragraph("a", "b") + build_paragraph("c"),
    "# a\n***\n#b": f"<h3>a</h3><hr>{build_paragraph('#b')}",
    "- a\n  - b\n\n- c": "<ul>"
    + build_list_item("a", f"<ul>{build_list_item('b')}</ul>")
    + build_list_item("c")
    + "</ul>",
    "3. a\n   ```py\n   \tb\n\n   ```\n4. c": (
        '<ol start="3">'
        + build_list_item("a", build_code_block("\tb\n\n"))
        + build_list_item("c")
        + "</ol>"
    ),
    "> a\n> b\nc": f"<blockquote>{build_paragraph('a', 'b')}</blockquote>{build_paragraph('c')}",
    "````\n```\n# a\n````": build_code_block("```\n# a\n"),
    "|a|\n|:-:|b": "<div><table><tr><th>a</th></tr><tr><td>:-:</td><td>b</td></tr></table></div>",
    "| a |\n| --: |\n| b\\|c |": (
        '<div><table><tr><th style="text-align: right;">a</th></tr>'
        '<tr><td style="text-align: right;">b|c</td></tr></table></div>'
    ),
}


@pytest.fixture(scope="module")
def render_markdown(browser, gateway):
    page = browser.new_page()
    page.goto(gateway.url)
    yield lambda chunks: page.evaluate(RENDER_SCRIPT, list(chunks))
    page.close()


@pytest.mark.parametrize(("text", "html"), INLINE_CASES.items())
def test_inline_markup_is_rendered(render_markdown, text, html):
    assert render_markdown([text]) == render_markdown(text) == build_paragraph(html)


@pytest.mark.parametrize(("text", "html"), BLOCK_CASES.items())
def test_block_markup_is_rendered(render_markdown, text, html):
    assert render_markdown([text]) == render_markdown(text) == html


@settings(max_examples=150)
@given(st.lists(st.sampled_from(TOKENS), min_size=10, max_size=60).map("".join))
def test_output_is_identical_for_single_chunk_and_per_character_input(render_markdown, text):
    assert render_markdown([text]) == render_markdown(text)


@pytest.mark.parametrize("opening", ["", "```\n"])
@pytest.mark.parametrize("unit", ["word ", "a😀", "x"])
def test_overlong_line_keeps_all_text(render_markdown, opening, unit):
    line = unit * 5000 + "end"
    text = opening + line
    html = render_markdown(text[offset : offset + 700] for offset in range(0, len(text), 700))
    assert html == render_markdown([text])
    assert line in html.replace("</span><span>", "")
    assert all(part.encode() for part in html.split("</span>"))


@pytest.mark.parametrize("opener", ["> ", "- ", "*a "])
def test_nesting_depth_is_limited(render_markdown, opener):
    html = render_markdown([opener * 600 + "end" + " a*" * 600])
    assert "end" in html
    assert html.count("</") < 40


TRIMMED_LENGTHS_SCRIPT = """async (chunks) => {
    const { Markdown } = await import("/playground/markdown.js");
    const root = document.createElement("div");
    const markdown = new Markdown(root);
    return chunks.map((chunk) => {
        markdown.append(chunk);
        return [markdown.trimmedLength, root.textContent.trimEnd().length];
    });
}"""


def test_trimmed_length_equals_that_of_the_rendered_text(playground):
    chunks = random.Random(1).choices(TOKENS, k=1500)
    lengths = playground.page.evaluate(TRIMMED_LENGTHS_SCRIPT, chunks)
    assert [actual for actual, _ in lengths] == [expected for _, expected in lengths]
    assert lengths[-1][0] > 500


def test_long_text_is_grouped_without_changing_its_blocks(render_markdown):
    section = "# a\n\n" + "word " * 100 + "\n\n- b\n- c\n\n```\nd\n```\n"
    text = section * 60
    html = render_markdown([text])
    assert html == render_markdown(text[offset : offset + 97] for offset in range(0, len(text), 97))
    assert html.count("<div>") == 3
    assert html.replace("<div>", "").replace("</div>", "") == render_markdown([section]) * 60
