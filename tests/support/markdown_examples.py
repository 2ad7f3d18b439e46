"""Extracts the code examples of a Markdown page, so that tests run them as they are written."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

REPOSITORY_ROOT = Path(__file__).parents[2]
_DEFAULT_GATEWAY_URL = re.compile(r"(?:http://)?(?:localhost|127\.0\.0\.1):8000\b")


@dataclass(frozen=True)
class Example:
    language: str
    code: str = field(repr=False)
    heading: str
    # The `text` block that directly follows the example, or "" if there is none.
    output: str = field(repr=False)

    def get_code_for(self, gateway_url):
        """Returns the code with the default gateway address replaced by `gateway_url`."""
        return _DEFAULT_GATEWAY_URL.sub(gateway_url, self.code)


def parse_page(page_path):
    """Returns the Markdown tokens of a page. `page_path` is relative to the repository root."""
    return MarkdownIt().parse((REPOSITORY_ROOT / page_path).read_text(encoding="utf-8"))


def read_examples(page_path, *languages):
    """Returns the page's fenced blocks in `languages`, or in all languages. Fails on none."""
    tokens, heading, examples = parse_page(page_path), "", []
    for token, next_token in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type == "heading_open":
            heading = next_token.content
        elif token.type == "fence" and token.info in (languages or {token.info} - {"text"}):
            has_output = next_token is not None and next_token.info == "text"
            output = next_token.content if has_output else ""
            examples.append(Example(token.info, token.content, heading, output))
    assert examples, f"{page_path} has no example in {languages}"
    return examples
