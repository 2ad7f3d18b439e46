"""Restarts of the gateway, provider failures and refused requests."""

import pytest
from playwright.sync_api import expect

from tests.support.response_builders import TextSpec, ToolCallSpec, build_frames
from tests.support.server import find_free_port
from tests.support.session_client import API, build_blocks_body, build_text_body
from tests.support.upstream import DROP, HANG, Reply, build_error_reply

PARTIAL_FRAMES = build_frames(API, TextSpec("First half, ", "second half."))[:3]


def list_sent_texts(request):
    """Returns the text blocks of a provider request, in order."""
    contents = [message["content"] for message in request.body["messages"]]
    blocks = [[{"text": content}] if isinstance(content, str) else content for content in contents]
    return [block["text"].strip() for content in blocks for block in content]


def start_partial_answer(playground, upstream, mode):
    script = upstream.add_script(Reply(*PARTIAL_FRAMES, HANG), build_text_body("Complete."))
    playground.select_radio(mode)
    playground.send_prompt("Go.", script.model)
    expect(playground.text_blocks).to_have_text("First half,")
    return script


@pytest.mark.parametrize(
    ("signal_method", "stream_error", "session_error"),
    [
        ("kill", "It restarted", "The gateway stopped during the run."),
        ("terminate", "The gateway shut down", "The gateway shut down"),
    ],
)
def test_restart_keeps_partial_answer_and_steer_and_offers_retry(
    open_playground, start_gateway, upstream, signal_method, stream_error, session_error
):
    config = "[timeouts]\ndrain = 0"
    gateway = start_gateway(config, port=find_free_port())
    stream_page, session_page, unloaded_page = (open_playground(gateway) for _ in range(3))
    stream_script = start_partial_answer(stream_page, upstream, "Stream")
    session_script = start_partial_answer(session_page, upstream, "Session")
    unloaded_script = start_partial_answer(unloaded_page, upstream, "Stream")
    unloaded_page.page.goto(f"{gateway.url}/healthz")
    session_page.send_prompt("Turn left.")
    expect(session_page.outbox_items).to_contain_text("Queued for the next turn")

    getattr(gateway.process, signal_method)()
    gateway.process.wait()
    start_gateway(config, home=gateway.home, port=gateway.port)
    unloaded_page.page.goto(gateway.url)

    for playground, script, expected_error, prompts in [
        (stream_page, stream_script, stream_error, ["Go."]),
        (session_page, session_script, session_error, ["Go.", "Turn left."]),
        (unloaded_page, unloaded_script, stream_error, ["Go."]),
    ]:
        expect(playground.error_messages).to_contain_text(expected_error)
        playground.page.reload()
        expect(playground.error_messages).to_contain_text(expected_error)
        expect(playground.text_blocks).to_have_text("First half,")
        expect(playground.user_messages).to_have_text(prompts)
        assert len(script.requests) == 1
        playground.click_button("Retry")
        expect(playground.text_blocks).to_have_text(["Complete."])
        expect(playground.user_messages).to_have_text(prompts)
        expect(playground.error_messages).to_have_count(0)
        assert list_sent_texts(script.requests[1]) == prompts


@pytest.mark.parametrize("mode", ["Stream", "Session"])
def test_stop_without_gateway_ends_answer_and_conversation_continues(playground, upstream, mode):
    script, page = start_partial_answer(playground, upstream, mode), playground.page
    page.route("**/v1/**", lambda route: route.abort())
    playground.click_button("Drop the connection")
    playground.click_button("Stop")
    expect(playground.error_messages).to_contain_text("The gateway cannot be reached.")
    playground.click_button("Retry")
    expect(playground.error_messages).to_have_count(2)
    expect(playground.text_blocks).to_have_text("First half,")
    playground.send_prompt("Next.")
    expect(playground.prompt_input).to_have_value("Next.")
    expect(page.locator(".transcript")).not_to_contain_text("Failed to fetch")

    page.unroute("**/v1/**")
    playground.prompt_input.press("Enter")

    expect(playground.text_blocks).to_have_text(["First half,", "Complete."])
    assert list_sent_texts(script.requests[1]) == ["Go.", "First half,", "Next."]


def test_queued_steer_survives_reload_and_is_sent_once(playground, paused_script):
    playground.select_radio("Session")
    playground.send_prompt("Again.", paused_script.model)
    expect(playground.text_blocks).to_have_text("First half,")
    playground.send_prompt("Again.")
    expect(playground.outbox_items).to_contain_text("Queued for the next turn")
    playground.page.reload()
    expect(playground.page.locator(".status")).to_have_text("Streaming")
    expect(playground.outbox_items).to_contain_text("Again.")
    paused_script.release()
    playground.wait_for_responses(2)
    expect(playground.page.locator(".user-message")).to_have_text(["Again.", "Again."])
    assert len(paused_script.requests) == 2


def test_provider_failure_shows_status_and_retry_repeats_the_turn(
    playground_in_each_mode, upstream
):
    playground = playground_in_each_mode
    rejection = build_error_reply(400, {"error": {"message": "`top_k` is <b>invalid</b>."}})
    script = upstream.add_script(
        Reply(*PARTIAL_FRAMES, DROP), rejection, build_text_body("Complete.")
    )
    playground.send_prompt("Go.", script.model)
    expect(playground.error_messages).to_contain_text("upstream_disconnected")
    expect(playground.text_blocks).to_have_text("First half,")
    playground.click_button("Retry")
    expect(playground.error_messages.last).to_contain_text("top_k is <b>invalid</b>.")
    expect(playground.error_messages.locator("code")).to_have_text("top_k")
    expect(playground.error_messages.last).to_contain_text(f"HTTP 400 from {API}")
    playground.click_button("Retry")
    expect(playground.text_blocks).to_have_text(["Complete."])
    expect(playground.prompt_input).to_be_focused()
    assert list_sent_texts(script.requests[2]) == ["Go."]


def test_retry_resends_typed_tool_result(playground_in_each_mode, upstream):
    playground = playground_in_each_mode
    script = upstream.add_script(
        build_blocks_body(ToolCallSpec("clock", "{}")),
        Reply(*PARTIAL_FRAMES, DROP),
        build_text_body("Noon."),
    )
    playground.select_radio("Options")
    playground.page.get_by_label("Tools").fill('[{"name": "clock"}]')
    playground.send_prompt("Go.", script.model)
    playground.page.get_by_label("Result of clock").fill("12:00")
    playground.click_button("Send result")
    playground.click_button("Retry")
    expect(playground.text_blocks).to_have_text(["Noon."])
    assert script.requests[2].body["messages"] == script.requests[1].body["messages"]
    assert "12:00" in str(script.requests[2].body["messages"][-1])


@pytest.mark.parametrize("action", ["Retry", "Edit", "Discard"])
def test_refused_message_is_kept_beside_a_newer_draft(playground, action):
    page, held_routes = playground.page, []
    page.route("**/v1/stream", lambda route: held_routes.append(route), times=1)
    with page.expect_request("**/v1/stream"):
        playground.send_prompt("First.", "nobody/model")
    playground.prompt_input.fill("Second.")
    held_routes[0].continue_()
    expect(playground.error_messages).to_contain_text("HTTP 40")
    page.reload()
    expect(playground.outbox_items).to_contain_text("First.")
    page.get_by_role("combobox", name="Model").fill("demo/echo")

    playground.click_button(action)

    expect(playground.outbox_items).to_have_count(0)
    expect(playground.text_blocks).to_have_text(["First."] if action == "Retry" else [])
    expected_draft = "Second.\n\nFirst." if action == "Edit" else "Second."
    expect(playground.prompt_input).to_have_value(expected_draft)


def test_reload_before_the_first_event_sends_the_message_once(playground_in_each_mode, upstream):
    playground, script = playground_in_each_mode, upstream.add_script(build_text_body("Once."))
    # The gateway receives the request, but the page never receives the response.
    playground.page.route(
        lambda url: url.endswith(("/v1/stream", "/prompt")), lambda route: route.fetch(), times=1
    )
    playground.send_prompt("Go.", script.model)
    while not script.requests:
        playground.page.wait_for_timeout(20)
    playground.page.reload()
    expect(playground.text_blocks).to_have_text("Once.")
    expect(playground.user_messages).to_have_text("Go.")
    assert len(script.requests) == 1


def test_refused_lane_catches_up_before_the_next_message(playground_in_each_mode, upstream):
    playground, script = playground_in_each_mode, upstream.add_script(build_text_body("Mine."))
    playground.click_button("Compare")
    playground.page.keyboard.type("nobody/model\nOne\n")
    playground.wait_for_responses(1)
    expect(playground.outbox_items).to_contain_text("Not sent")
    playground.page.get_by_role("combobox", name="Model").last.fill(script.model)
    playground.send_prompt("Two")
    expect(playground.text_blocks).to_have_text(["One", "Two", "Mine.", "Mine."])
    assert list_sent_texts(script.requests[1]) == ["One", "Mine.", "Two"]


def test_deleted_session_is_replaced(playground, gateway):
    playground.select_radio("Session")
    with playground.page.expect_response("**/v1/sessions") as creation:
        playground.send_prompt("One")
    playground.wait_for_responses(1)
    assert gateway.http.delete(f"/v1/sessions/{creation.value.json()['id']}").status_code == 204
    playground.send_prompt("Two")
    expect(playground.text_blocks).to_have_text(["One", "Two"])
