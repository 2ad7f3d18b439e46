"""Drafts, large conversations, rules, parallel calls and the controls around the composer."""

import base64
import itertools
import json
import random
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    encode_frame,
)
from tests.support.session_client import build_blocks_body, build_text_body
from tests.support.upstream import Reply

READ_OVERFLOW_SCRIPT = """async () => {
  const wait = (request) => new Promise((resolve) => (request.onsuccess = resolve));
  const database = (await wait(indexedDB.open("streamweir"))).target.result;
  const store = database.transaction("strings").objectStore("strings");
  const records = (await wait(store.getAll())).target.result;
  return records.map(({ data }) => new TextDecoder().decode(data.slice(0, 100)));
}"""
IS_SAVED_SCRIPT = '() => dispatchEvent(new Event("beforeunload", { cancelable: true }))'
RENDER_FOOTER_SCRIPT = """async (message) => {
  const { AssistantMessageView } = await import("./playground/assistant-message.js");
  const view = new AssistantMessageView();
  view.end(message);
  return view.node.querySelector("footer").textContent;
}"""


def reload_when_saved(page):
    while not page.evaluate(IS_SAVED_SCRIPT):
        page.wait_for_timeout(50)
    page.reload()


def test_draft_survives_reload_example_and_new_chat(playground):
    page = playground.page
    playground.prompt_input.fill("Half a\nthought")
    page.locator("#file-input").set_input_files(
        {"name": "a.txt", "mimeType": "text/plain", "buffer": b"x"}
    )
    playground.select_radio("curl")
    expect(page.locator("#curl")).to_contain_text("a.txt")
    page.reload()
    playground.click_button("Search and cite")
    playground.wait_for_responses(1)
    playground.click_button("New chat")
    page.reload()
    expect(playground.prompt_input).to_have_value("Half a\nthought")
    expect(page.locator("#attachments .file-name")).to_have_text("a.txt")


def test_conversation_larger_than_session_storage_survives_reload(playground, upstream):
    script, page = upstream.add_script(build_text_body("Seen.")), playground.page
    data = random.Random(1).randbytes(4_200_000)
    encoded_data = base64.b64encode(data).decode()
    page.locator("#file-input").set_input_files(
        {"name": "large.png", "mimeType": "image/png", "buffer": data}
    )
    playground.send_prompt("Look.", script.model)
    playground.wait_for_responses(1)
    playground.prompt_input.fill("And now?")
    reload_when_saved(page)

    expect(playground.prompt_input).to_have_value("And now?")
    playground.prompt_input.press("Enter")
    playground.wait_for_responses(2)
    is_intact = (
        script.requests[1].body["messages"][0]["content"][0]["source"]["data"] == encoded_data
    )
    assert is_intact
    [stored_prefix] = page.evaluate(READ_OVERFLOW_SCRIPT)
    assert stored_prefix != encoded_data[:100]

    page.evaluate("void indexedDB.deleteDatabase('streamweir')")
    page.reload()
    expect(playground.user_messages.first).to_contain_text("did not keep this content.]\n\nLook.")


def test_parallel_calls_have_distinct_fields_that_survive_reload(playground_in_each_mode, upstream):
    playground, page = playground_in_each_mode, playground_in_each_mode.page
    calls = [ToolCallSpec("weather", json.dumps({"city": city})) for city in ("Oslo", "Rome")]
    script = upstream.add_script(build_blocks_body(*calls), build_text_body("Pack both."))
    playground.select_radio("Options")
    page.get_by_label("Tools").fill('[{"name": "weather"}]')
    playground.send_prompt("Go.", script.model)
    page.get_by_label(re.compile("call 1 of 2.*Oslo")).fill("cold")
    page.get_by_label(re.compile("call 2 of 2.*Rome")).fill("unknown")
    page.get_by_label("The tool failed, call 2").check()
    page.reload()
    playground.click_button("Send results")

    expect(playground.text_blocks).to_have_text("Pack both.")
    expect(playground.prompt_input).to_be_focused()
    first, second = script.requests[1].body["messages"][-1]["content"]
    assert ("cold" in str(first), first.get("is_error", False)) == (True, False)
    assert ("unknown" in str(second), second["is_error"]) == (True, True)


def test_typed_tool_result_stays_visible_when_a_message_replaces_it(playground):
    playground.click_button("Call a tool")
    playground.page.get_by_label("Result of get_weather").fill("Rain")
    playground.send_prompt("Never mind.")
    playground.wait_for_responses(2)
    expect(playground.page.locator(".tool-card", has_text="not sent")).to_contain_text("Rain")


def test_rule_triggers_as_the_page_describes_and_curl_omits_its_reminder(playground):
    page, notices = playground.page, playground.page.locator(".lane .notice")
    playground.select_radio("Session")
    playground.select_radio("Options")
    for turn, (pattern, repeat, notice_count) in enumerate(
        [("apple", "1", 1), ("apple", "1", 2), ("pear", "", 3), ("pear", "", 3), ("plum", "", 4)], 1
    ):
        page.get_by_label("Pattern").fill(pattern)
        page.get_by_label("Fires").select_option(repeat)
        playground.send_prompt(f"One {pattern}")
        playground.wait_for_responses(turn)
        expect(notices).to_have_count(notice_count)
    expect(notices.first).not_to_contain_text("does not fire again")
    expect(notices.last).to_contain_text("does not fire again")
    playground.select_radio("curl")
    expect(page.locator("#curl pre")).to_contain_text(re.compile(r"One plum\"\s*}'$"))


def test_message_after_a_blocked_one_is_answered(playground):
    playground.select_radio("Session")
    playground.select_radio("Options")
    playground.page.get_by_label("Pattern").fill("apple")
    playground.page.get_by_label("Action").select_option("block")
    playground.send_prompt("One apple")
    expect(playground.page.locator(".lane .notice")).to_contain_text("the run is stopped")
    playground.wait_for_responses(0)
    playground.send_prompt("Hello")
    expect(playground.text_blocks).to_have_text("Hello")


@pytest.mark.parametrize("width", [320, 1280])
def test_double_click_on_send_does_not_stop(open_playground, gateway, paused_script, width):
    playground = open_playground(gateway, viewport={"width": width, "height": 700})
    page = playground.page
    page.get_by_role("combobox", name="Model").fill(paused_script.model)
    playground.prompt_input.fill("Go.")
    box = page.locator("#send").bounding_box()
    page.mouse.click(box["x"] + 2, box["y"] + box["height"] / 2)
    expect(playground.text_blocks).to_have_text("First half,")
    assert page.locator("#send").bounding_box() == box
    page.mouse.click(box["x"] + 2, box["y"] + box["height"] / 2)
    paused_script.release()
    expect(playground.text_blocks).to_have_text("First half, second half.")


def test_token_rate_excludes_hidden_reasoning(playground):
    text, thinking = {"type": "text", "text": "A."}, {"type": "thinking", "thinking": ""}
    usage = {"output": 1012, "totalTokens": 1020}
    hidden_usage = {**usage, "reasoning": 672}
    for fields, expected_rates in [
        ({"content": [text], "usage": usage}, ["1,012"]),
        ({"content": [text], "usage": hidden_usage}, ["340"]),
        ({"content": [thinking, text], "usage": hidden_usage, "answerMs": 500}, ["680"]),
        ({"content": [thinking, text], "usage": hidden_usage}, []),
    ]:
        message = {"role": "assistant", "timing": {"firstContentMs": 2000, "totalMs": 3000}}
        footer = playground.page.evaluate(RENDER_FOOTER_SCRIPT, {**message, **fields})
        assert re.findall(r"([\d,]+) tokens/s", footer) == expected_rates


def test_hidden_reasoning_is_reported_and_the_conversation_continues(
    playground_in_each_mode, upstream
):
    playground, api = playground_in_each_mode, "openai-responses"
    *frames, last_frame = build_frames(api, ThinkingSpec(signature="secret"), TextSpec("A", "B"))
    completion = json.loads(last_frame.partition(b"data: ")[2])
    completion["response"]["usage"] |= {
        "output_tokens": 1012,
        "output_tokens_details": {"reasoning_tokens": 672},
    }
    release = threading.Event()
    script = upstream.add_script(Reply(*frames, release, encode_frame(completion)), api=api)
    playground.send_prompt("Go.", script.model)
    expect(playground.text_blocks).to_have_text("AB")
    # The page shows no rate for an answer that took less than 50 ms.
    playground.page.wait_for_timeout(100)
    release.set()
    footer = playground.assistant_messages.locator("footer")
    expect(footer).to_contain_text("1,012 out (672 reasoning)")
    expect(footer).to_contain_text("tokens/s")
    expect(playground.page.locator(".thinking")).to_contain_text("withholds")
    playground.wait_for_responses(1)
    playground.send_prompt("Again.")
    playground.wait_for_responses(2)
    assert "secret" in str(script.requests[1].body["input"])


def test_model_field_keeps_its_value_and_the_list_has_every_model(playground):
    model_input = playground.page.get_by_role("combobox", name="Model")
    model_input.click()
    expect(model_input).to_have_value("demo/echo")
    playground.page.get_by_label("Choose from the list").select_option("demo/image")
    playground.page.reload()
    expect(model_input).to_have_value("demo/image")


def test_header_controls_do_not_overlap_with_a_key(open_playground, keyed_gateway, api_key):
    playground = open_playground(keyed_gateway)
    page = playground.page
    playground.submit_api_key(api_key)
    expect(page.get_by_role("dialog")).to_be_hidden()
    for width in (320, 360, 375, 640, 760):
        page.set_viewport_size({"width": width, "height": 640})
        controls = page.locator("#mode label, .top-bar nav > :visible").all()
        boxes = [control.bounding_box() for control in controls]
        edges = [edge for box in boxes for edge in (box["x"], box["x"] + box["width"])]
        assert all(a <= b + 0.1 for a, b in itertools.pairwise([0, *edges, width])), width
        expect(page.get_by_role("link", name="Console")).to_be_visible()
