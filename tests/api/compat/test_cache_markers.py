"""Cache markers and breakpoints, from each protocol to each provider API."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.compat_translation import translate_and_validate, translate_request
from tests.support.request_factory import CLAUDE, GEMINI, GPT

GPT_ON_CHAT = "openai-on-chat/gpt-6-sol"
CLAUDE_ON_CHAT = "openrouter/anthropic/claude-sonnet-5.6"
LONG_BREAKPOINT = {"mode": "explicit", "ttl": "12h"}
LONG_MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
IMAGE_DATA = "iVBORw0KGgo="


def find_markers(value, field="cache_control"):
    """Returns each marker with a label of its block, in body order."""
    if isinstance(value, list):
        return [marker for item in value for marker in find_markers(item, field)]
    if not isinstance(value, dict):
        return []
    names = ("tools", "system", "messages", "input", "content", "output")
    markers = find_markers([value.get(name) for name in names], field)
    if field in value:
        label = value.get("text") or value.get("name") or value.get("type", "top level")
        markers.append((label, value[field].get("ttl")))
    return markers


def create_breakpoint_history(protocol, marker):
    text_type = "input_text" if protocol == "responses" else "text"

    def create_message(role, marked_text, unmarked_text):
        marked = {"type": text_type, "text": marked_text, "prompt_cache_breakpoint": marker}
        return {"role": role, "content": [marked, {"type": text_type, "text": unmarked_text}]}

    history = [
        create_message("developer", "Manual.", "Today."),
        create_message("user", "File.", "Why?"),
    ]
    return {"input" if protocol == "responses" else "messages": history}


@pytest.mark.parametrize("mode", ["implicit", "explicit"])
@pytest.mark.parametrize(
    ("protocol", "model"),
    [("responses", GPT), ("chat", GPT), ("chat", GPT_ON_CHAT), ("responses", GPT_ON_CHAT)],
)
def test_breakpoints_reach_openai_unchanged(protocol, model, mode):
    history = create_breakpoint_history(protocol, LONG_BREAKPOINT)

    prepared = translate_and_validate(
        protocol, model, prompt_cache_options={"mode": mode}, **history
    )

    breakpoints = find_markers(prepared.body, "prompt_cache_breakpoint")
    assert breakpoints == [("Manual.", "12h"), ("File.", "12h")]
    assert (prepared.body["prompt_cache_options"], prepared.warnings) == ({"mode": mode}, ())


def test_breakpoints_inherit_the_request_ttl():
    options = {"mode": "explicit", "ttl": "12h"}
    fields = create_breakpoint_history("responses", {"mode": "explicit"})

    responses, chat, claude = (
        translate_and_validate("responses", model, prompt_cache_options=options, **fields).body
        for model in (GPT, GPT_ON_CHAT, CLAUDE)
    )

    assert responses["prompt_cache_options"] == options
    assert find_markers(responses, "prompt_cache_breakpoint") == [
        ("Manual.", None),
        ("File.", None),
    ]
    assert find_markers(chat, "prompt_cache_breakpoint") == [("Manual.", "12h"), ("File.", "12h")]
    assert find_markers(claude) == [("Manual.", "1h"), ("File.", "1h")]


@pytest.mark.parametrize(("model", "end_label"), [(CLAUDE, "top level"), (CLAUDE_ON_CHAT, "Why?")])
def test_breakpoints_become_claude_markers(model, end_label):
    prepared = translate_and_validate(
        "chat", model, **create_breakpoint_history("chat", LONG_BREAKPOINT)
    )

    assert find_markers(prepared.body) == [("Manual.", "1h"), ("File.", "1h"), (end_label, "5m")]
    assert "12h became 1h" in prepared.warnings[0]


@pytest.mark.parametrize("model", [GEMINI, "openai/gpt-5.5"])
def test_dropped_breakpoints_are_reported(model):
    history = create_breakpoint_history("responses", LONG_BREAKPOINT)

    prepared = translate_and_validate("responses", model, **history)

    assert "`prompt_cache_breakpoint` was dropped" in prepared.warnings[0]


@pytest.mark.parametrize(
    ("model", "field", "expected"),
    [
        (GPT, "prompt_cache_breakpoint", [("input_image", "12h"), ("Noon.", "12h")]),
        (GPT_ON_CHAT, "prompt_cache_breakpoint", [("image_url", "12h"), ("Noon.", "12h")]),
        (CLAUDE, "cache_control", [("image", "1h"), ("tool_result", "1h")]),
    ],
)
def test_breakpoints_stay_on_images_and_results(model, field, expected):
    marker = {"prompt_cache_breakpoint": LONG_BREAKPOINT}
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE_DATA}", **marker}
    output = [{"type": "input_text", "text": "Noon.", **marker}]
    items = [
        {"role": "user", "content": [image]},
        {"type": "function_call", "call_id": "call_1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "call_1", "output": output},
        {"role": "user", "content": "Thanks."},
    ]

    prepared = translate_and_validate(
        "responses", model, input=items, prompt_cache_options={"mode": "explicit"}
    )

    assert find_markers(prepared.body, field) == expected


def create_chat_fields(markers):
    """`markers` maps an index to its fields: 0 is the tool, and 1 to 6 are the messages."""
    items = [
        {"type": "function", "function": {"name": "clock"}},
        {"role": "system", "content": "Manual."},
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Noon."},
        {
            "role": "assistant",
            "content": [{"type": "text", "text": text} for text in ("At ", "12.")],
        },
        {"role": "user", "content": "Thanks."},
    ]
    tool, *messages = (item | markers.get(index, {}) for index, item in enumerate(items))
    return {"tools": [tool], "messages": messages}


@pytest.mark.parametrize(
    ("index", "anthropic_label", "chat_label"),
    [
        (0, "clock", "Manual."),
        (1, "Manual.", "Manual."),
        (2, "Time?", "Time?"),
        (3, "clock", "Noon."),
        (4, "tool_result", "Noon."),
        (5, "At 12.", "At 12."),
        (6, "Thanks.", "Thanks."),
    ],
)
def test_message_level_marker_marks_the_last_block(index, anthropic_label, chat_label):
    fields = create_chat_fields({index: LONG_MARKER})

    for model, label in ((CLAUDE, anthropic_label), (CLAUDE_ON_CHAT, chat_label)):
        prepared = translate_and_validate("chat", model, **fields)

        assert (find_markers(prepared.body), prepared.warnings) == ([(label, "1h")], ())
    assert translate_and_validate("chat", GPT, **fields).body["prompt_cache_options"] == {
        "ttl": "12h"
    }


@pytest.mark.parametrize("protocol", ["responses", "messages"])
def test_message_level_marker_in_other_protocols(protocol):
    history = [
        {"role": "user", "content": "File.", **LONG_MARKER},
        {"role": "user", "content": "Why?"},
    ]

    prepared = translate_and_validate(
        protocol, CLAUDE, **{"input" if protocol == "responses" else "messages": history}
    )

    assert find_markers(prepared.body) == [("File.", "1h")]


def test_marker_stays_on_a_plain_text_document():
    source = {"type": "text", "media_type": "text/plain", "data": "A long file."}
    content = [
        {"type": "document", "source": source, **LONG_MARKER},
        {"type": "text", "text": "Why?"},
    ]

    prepared = translate_and_validate(
        "messages", CLAUDE, messages=[{"role": "user", "content": content}]
    )

    assert find_markers(prepared.body) == [("document", "1h")]


def test_marker_is_not_moved_to_a_longer_text_with_the_same_ends():
    texts = ["a" * 5000, "a" * 5001]
    history = [{"role": "user", "content": text} for text in texts]

    body = translate_request("chat", CLAUDE, messages=[history[0] | LONG_MARKER, history[1]]).body

    assert find_markers(body) == [(texts[0], "1h")]


@pytest.mark.parametrize("content", ["", " ", None, []])
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize("model", [CLAUDE, CLAUDE_ON_CHAT])
def test_marker_on_an_empty_message_still_caches(model, role, content):
    history = [
        {"role": "user", "content": "Hi."},
        {"role": role, "content": content, **LONG_MARKER},
    ]

    body = translate_request("chat", model, messages=history).body

    assert [ttl for _, ttl in find_markers(body)] == ["1h"]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(0, 7), st.sampled_from(["5m", "1h"]), min_size=1))
def test_anthropic_gets_at_most_four_markers_with_the_longest_ttl_first(ttls):
    markers = {index: {"cache_control": {"ttl": ttl}} for index, ttl in ttls.items()}

    body = translate_request(
        "chat", CLAUDE, **create_chat_fields(markers), **markers.get(7, {})
    ).body

    sent_ttls = [ttl for _, ttl in find_markers(body)]
    assert len(sent_ttls) == min(len(ttls), 4)
    assert sent_ttls == sorted(sent_ttls)
    if 6 in ttls and "cache_control" in body:
        assert sent_ttls[-1] == sent_ttls[-2]


def test_in_memory_retention_is_sent_or_reported():
    sent, dropped = (
        translate_and_validate("responses", model, prompt_cache_retention="in_memory")
        for model in ("openai/gpt-5.2", GPT)
    )

    assert sent.body["prompt_cache_retention"] == "in_memory"
    assert "in_memory was dropped" in dropped.warnings[0]
