import html
import json
import random
from urllib.parse import quote, quote_plus

import pytest

from streamweir.telemetry.redaction import collect_content, redact_message, redact_route

PROMPT = 'Dr. Okonkwo\'s "xylazine" dose:\n4417 mg für 환자분 <b>Qx7vLp</b> 🦊'
PRIVATE_FRAGMENTS = ("kon", "xyl", "zine", "441", "417", "ü", "환", "자", "Qx7", "vLp", "🦊")
ENCODERS = [
    str,
    repr,
    ascii,
    json.dumps,
    lambda text: json.dumps(json.dumps(text)),
    lambda text: repr(text.encode()),
    quote,
    quote_plus,
    html.escape,
    str.upper,
    lambda text: " ".join(text.split()),
]


@pytest.mark.parametrize("encode", ENCODERS)
@pytest.mark.parametrize("has_content", [True, False])
def test_no_part_of_a_quoted_prompt_remains(encode, has_content):
    content = collect_content([{"content": PROMPT}]) if has_content else None
    generator = random.Random(1)
    # Without the content, a number with no masked word near it passes for a limit.
    excerpts = [PROMPT] + [
        PROMPT[slice(*sorted(generator.sample(range(len(PROMPT)), 2)))]
        for _ in range(100 * has_content)
    ]
    for excerpt in excerpts:
        redacted = redact_message(f"Invalid value: {encode(excerpt)}...", content)

        assert redacted.startswith("Invalid value: ")
        assert not [part for part in PRIVATE_FRAGMENTS if part.lower() in redacted.lower()]


@pytest.mark.parametrize("content", [None, collect_content(["Is the model too long? A message."])])
@pytest.mark.parametrize(
    "message",
    [
        "prompt is too big: 210000 tokens > 200000 maximum",
        "messages.3.content.0: Input should be a valid string",
        "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "`maxTokens` was lowered: acme/zeta-9b does not support it.",
    ],
)
def test_message_without_a_quotation_is_unchanged(message, content):
    assert redact_message(message, content, "acme/zeta-9b") == message


def test_phrase_of_ordinary_words_is_masked():
    content = collect_content(["we stop the project today"])

    assert redact_message("Rejected: stop the project", content) == "Rejected: […]"
    assert redact_message("Rejected: 'the project'", content) == "Rejected: '[…]'"
    assert redact_message("Rejected: 'the project'", None) == "Rejected: '[…]'"


def test_object_keys_and_numbers_are_content():
    content = collect_content([{"arguments": {"Okonkwo": 4417}}])

    assert redact_message("arguments: Okonkwo has 4417", content) == "arguments: […] has […]"


@pytest.mark.parametrize("values", [["x" * 600_000], [[""] * 20_000]])
def test_content_that_is_too_large_to_search_is_none(values):
    assert collect_content(values) is None


def test_route_keeps_only_its_fixed_segments():
    assert redact_route("GET", "/v1/sessions/Zk3-x/messages") == "GET /v1/sessions/*/messages"


@pytest.mark.parametrize("encode", ENCODERS)
def test_phrase_is_masked_whatever_its_whitespace(encode):
    prompt = "stop\nthe  project\r\n\ttoday"
    redacted = redact_message(f"Rejected: {encode(prompt)}", collect_content([prompt]))

    assert not [word for word in prompt.split() if word in redacted.lower()]


@pytest.mark.parametrize("number", ["4111 1111 1111 1111", "078-05-1120"])
def test_digit_groups_are_masked_without_the_content(number):
    assert redact_message(f"Invalid value {number}", None) == "Invalid value […]"


def test_date_in_a_target_name_is_kept():
    message = "openai/gpt-4o-2024-08-06 is overloaded."

    assert redact_message(message, None, "openai/gpt-4o-2024-08-06") == message


@pytest.mark.parametrize("content", [None, ""])
def test_no_part_of_a_generated_key_remains(content):
    key = "sw-tAaPW3kq-6JH_dpqLo9xYzB-417-mNvC8rTe2_uuQ0h"

    assert redact_message(f"Unknown model: {key}.", content) == "Unknown model: […]."
