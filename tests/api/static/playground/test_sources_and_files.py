"""Search steps, citations, joins, images and attachments."""

import base64
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.anthropic_blocks import (
    build_image_block,
    build_response_body,
    build_search_blocks,
    build_text_block,
)
from tests.support.response_builders import encode_frame, encode_gemini_chunk
from tests.support.session_client import build_text_body

TEXT_BEFORE_NODE = """node => {
  const range = new Range();
  range.setStartBefore(node.closest(".markdown"));
  range.setEndBefore(node);
  return range.toString();
}"""


@pytest.mark.parametrize("mode", ["Stream", "Session"])
def test_search_shows_steps_and_linked_citations_also_after_a_reload(playground, mode):
    page = playground.page
    playground.select_radio(mode)
    playground.send_prompt("What is a weir?", "demo/search")
    for _ in range(2):
        playground.wait_for_responses(1)
        expect(page.locator(".step summary")).to_have_text(
            ["Web search What is a weir?", "3 sources"]
        )
        expect(playground.text_blocks.locator("p > span")).to_have_count(1)
        expect(playground.text_blocks).to_contain_text("raises a river's level[1], and that the")
        marker = page.get_by_role("link", name="[2]")
        expect(marker).to_have_attribute("href", "https://example.org/flow")
        expect(page.locator(".sources li")).to_have_count(2)
        page.reload()


def test_marker_follows_its_range_in_code_points_and_leaves_markdown_intact(playground, upstream):
    cited_text = "😀😀 **堰 is**"
    segment = {"endIndex": len(cited_text.encode()), "text": cited_text}
    grounding = {
        "groundingChunks": [{"web": {"uri": "https://example.com/", "title": "Weirs"}}],
        "groundingSupports": [{"segment": segment, "groundingChunkIndices": [0]}],
    }
    content = {"parts": [{"text": f"{cited_text} low."}]}
    candidate = {"content": content, "finishReason": "STOP", "groundingMetadata": grounding}
    script = upstream.add_script(
        encode_gemini_chunk(candidates=[candidate]), api="google-generative-ai"
    )
    playground.send_prompt("Go.", script.model)
    expect(playground.text_blocks).to_have_text("😀😀 堰 is[1] low.")
    expect(playground.text_blocks.locator("strong")).to_contain_text("堰 is")


def test_number_that_the_model_wrote_becomes_the_link(playground, upstream):
    choice = {"index": 0, "delta": {"content": "Low[2][1]."}, "finish_reason": "stop"}
    urls = ["https://example.com/", "https://example.org/"]
    body = encode_frame({"choices": [choice], "citations": urls}) + b"data: [DONE]\n\n"
    playground.send_prompt("Go.", upstream.add_script(body, api="openai-chat").model)
    expect(playground.page.get_by_role("link", name="[2]")).to_have_attribute("href", urls[1])
    expect(playground.text_blocks).to_have_text("Low[2][1].")


def test_provider_text_urls_and_files_are_inert(playground, upstream):
    markup = "<img src=/x onerror=alert(1)><b id=made>"
    sources = [("javascript:alert(1)", markup), ("data:text/html,x", "Data")]
    svg = base64.b64encode(b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>').decode()
    script = upstream.add_script(
        build_response_body(
            *build_search_blocks(markup, *sources),
            build_text_block("Cited.", *sources),
            build_image_block("image/svg+xml", svg),
            build_image_block("image/png", svg),
        )
    )
    playground.send_prompt("Go.", script.model)
    playground.wait_for_responses(1)
    message = playground.assistant_messages
    expect(message.locator(".sources li")).to_have_text([markup, "Data"])
    expect(message).to_contain_text("The image cannot be decoded.")
    expect(message.locator("a, img, svg, canvas, iframe, #made")).to_have_count(0)


def test_source_cannot_disguise_its_host_or_alter_cited_code(playground, upstream):
    sources = [("https://example.com/", "\u202eTitle"), ("https://example.com@example.org/", "")]
    body = build_response_body(build_text_block("```\nlet a\n```", *sources))
    playground.send_prompt("Go.", upstream.add_script(body).model)
    playground.wait_for_responses(1)
    assert playground.page.locator(".sources li").all_text_contents() == [
        "Title example.com",
        "https://example.com@example.org/ example.org",
    ]
    expect(playground.text_blocks.locator("pre")).to_have_text("let a")
    expect(playground.text_blocks.locator(".citation")).to_have_text(["[1]", "[2]"])


def test_dropped_empty_file_is_marked_and_nothing_is_sent(playground):
    transfer = playground.page.evaluate_handle("new DataTransfer()")
    transfer.evaluate("transfer => void transfer.items.add(new File([], 'a.txt'))")
    playground.page.dispatch_event("main", "drop", {"dataTransfer": transfer})
    playground.send_prompt("Keep me.")
    expect(playground.page.get_by_role("button", name="Remove a.txt")).to_be_focused()
    expect(playground.page.locator("#attachments")).to_contain_text("a.txt is empty")
    expect(playground.prompt_input).to_have_value("Keep me.")


def test_image_is_drawn_and_can_be_downloaded(playground):
    playground.send_prompt("Draw.", "demo/image")
    canvas = playground.page.get_by_role("img", name="image/png")
    pixel = canvas.evaluate("node => [...node.getContext('2d').getImageData(0, 0, 1, 1).data]")
    assert pixel == [216, 240, 240, 255]
    with playground.page.expect_download() as download:
        playground.click_button("Download")
    assert download.value.suggested_filename == "file.png"
    assert Path(download.value.path()).read_bytes().startswith(b"\x89PNG")


def test_attachments_and_options_reach_the_provider(playground, upstream):
    script, page = upstream.add_script(build_text_body("Seen.")), playground.page
    page.locator("#file-input").set_input_files(
        [
            {"name": "main.ts", "mimeType": "video/mp2t", "buffer": b"let a = 1;"},
            {"name": "a.png", "mimeType": "image/png", "buffer": b"\x89PNG\xff"},
            {"name": "removed.txt", "mimeType": "text/plain", "buffer": b"x"},
        ]
    )
    playground.click_button("Remove removed.txt")
    playground.select_radio("Options")
    page.get_by_label("Web search").check()
    page.get_by_label("Cite attachments").check()
    playground.send_prompt("Read these.", script.model)
    playground.wait_for_responses(1)

    body = script.requests[0].body
    document, image, text = body["messages"][0]["content"]
    assert (document["source"]["data"], document["citations"]) == ("let a = 1;", {"enabled": True})
    assert (image["source"]["media_type"], text["text"]) == ("image/png", "Read these.")
    assert [tool["name"] for tool in body["tools"]] == ["web_search"]
    expect(page.locator(".user-message .file-name")).to_have_text(["main.ts", "a.png"])
    expect(page.locator("#attachments li")).to_have_count(0)
    page.reload()
    expect(page.get_by_label("Web search")).to_be_checked()


def test_recovery_example_marks_the_join(open_playground, retrying_gateway):
    playground = open_playground(retrying_gateway)
    playground.click_button("Recover from a failure")
    playground.wait_for_responses(1)
    expect(playground.text_blocks).to_contain_text("middle of a sentence, which")
    text_before_join = playground.page.locator(".join").evaluate(TEXT_BEFORE_NODE)
    assert text_before_join.endswith("in the middle of a")
    expect(playground.assistant_messages.locator(".note code")).to_have_text("overloaded")


def test_only_the_call_that_replaced_a_cut_one_asks_for_a_result(open_playground, retrying_gateway):
    playground = open_playground(retrying_gateway)
    playground.select_radio("Options")
    playground.page.get_by_label("Recovery").select_option("continue")
    playground.send_prompt("Oslo", "demo/cut-call")
    playground.wait_for_responses(1)
    expect(playground.page.locator(".tool-card")).to_have_count(2)
    expect(playground.page.locator(".join")).to_have_count(1)
    expect(playground.page.get_by_label("Result of lookup")).to_have_count(1)
