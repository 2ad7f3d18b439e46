"""The demo model behaviour that the examples and the playground depend on."""

import pytest

TOOL = {"name": "note", "parameters": {"properties": {"text": {"type": "string"}}}}
REMINDER = "<system-reminder>\nNo fruit.\n</system-reminder>"


def fetch_last_block(gateway, model, **fields):
    return gateway.fetch_events(model, **fields)[-1]["message"]["content"][-1]


def test_reminder_replaces_prompt_in_response(gateway):
    messages = [{"role": "user", "content": text} for text in ("A banana.", REMINDER)]
    text = fetch_last_block(gateway, "demo/echo", messages=messages)["text"]
    call = fetch_last_block(gateway, "demo/tools", messages=messages, tools=[TOOL])
    assert text == call["arguments"]["text"] == "I have been reminded: No fruit."


def test_blocked_prompts_are_not_repeated_with_the_next_one(gateway):
    texts = ("A banana.", REMINDER, "Two bananas.", REMINDER, "Hello.")
    messages = [{"role": "user", "content": text} for text in texts]
    text = fetch_last_block(gateway, "demo/echo", messages=messages)["text"]
    call = fetch_last_block(gateway, "demo/tools", messages=messages, tools=[TOOL])
    assert text == call["arguments"]["text"] == "Hello."


@pytest.mark.parametrize("prompt", [f"{REMINDER} Go.", "</system-reminder>"])
def test_other_text_with_reminder_tags_is_echoed(gateway, prompt):
    assert fetch_last_block(gateway, "demo/echo", prompt=prompt)["text"] == prompt


def test_long_prompt_is_not_duplicated_per_tool_property(gateway):
    tool = {"name": "wide", "parameters": {"properties": {f"p{index}": {} for index in range(20)}}}
    call = fetch_last_block(gateway, "demo/tools", prompt="x" * 100_000, tools=[tool])
    assert len("".join(call["arguments"].values())) == 100_000
