"""End-to-end tests of the playground in Chromium."""

import subprocess
import threading

import pytest
from playwright.sync_api import expect

from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
)
from tests.support.server import build_clean_environment, parse_events
from tests.support.services import require_executable
from tests.support.upstream import Reply, wait_until

API = "anthropic-messages"


@pytest.fixture
def paused_playground(playground_in_each_mode, paused_script):
    playground_in_each_mode.send_prompt("Go.", paused_script.model)
    expect(playground_in_each_mode.text_blocks).to_have_text("First half,")
    return playground_in_each_mode


def test_first_message_is_sent_to_demo_model_with_keyboard_only(playground):
    expect(playground.page.locator("#models option[value='demo/tools']")).to_be_attached()
    playground.page.keyboard.type("Some **bold** words here\n")
    playground.wait_for_responses(1)
    expect(playground.text_blocks.locator("strong")).to_have_text("bold")
    for expected_text in ("demo/echo", "ms to first token", "4 in, 4 out", "$0"):
        expect(playground.assistant_messages.locator("footer")).to_contain_text(expected_text)

    playground.page.locator("#events").press("ArrowUp")
    playground.page.keyboard.press("Enter")
    expect(playground.page.locator("#events pre")).to_contain_text('"stopReason": "stop"')


def test_stop_closes_upstream_request_and_keeps_text(paused_playground, paused_script):
    paused_playground.click_button("Stop")
    expect(paused_playground.assistant_messages).to_contain_text("Stopped.")
    expect(paused_playground.text_blocks).to_have_text("First half,")
    assert paused_script.requests[0].disconnect_event.wait(15)


def test_dropped_connection_resumes_same_generation(paused_playground, paused_script):
    paused_playground.click_button("Drop the connection")
    paused_script.release()
    paused_playground.wait_for_responses(1)
    expect(paused_playground.text_blocks).to_have_text("First half, second half.")
    notices = ["Connection lost. Resuming…", "Resumed where it left off"]
    expect(paused_playground.page.locator("#events .notice")).to_have_text(notices)
    assert len(paused_script.requests) == 1


def test_reload_resumes_running_response_and_restores_finished_one(
    paused_playground, paused_script
):
    paused_playground.page.reload()
    expect(paused_playground.text_blocks).to_have_text("First half,")
    paused_script.release()
    paused_playground.wait_for_responses(1)
    paused_playground.page.reload()
    expect(paused_playground.text_blocks).to_have_text("First half, second half.")
    expect(paused_playground.page.locator(".user-message")).to_have_text("Go.")
    assert len(paused_script.requests) == 1


def test_session_with_expired_run_is_restored_from_storage(
    open_playground, start_gateway, paused_script
):
    gateway = start_gateway("[timeouts]\nretention = 0")
    playground = open_playground(gateway)
    playground.select_radio("Session")
    with playground.page.expect_response("**/prompt") as run:
        playground.send_prompt("Go.", paused_script.model)
    expect(playground.text_blocks).to_have_text("First half,")
    playground.page.goto(f"{gateway.url}/healthz")
    paused_script.release()
    stream_path = f"/v1/stream?id={run.value.headers['x-stream-id']}"
    wait_until(lambda: gateway.http.get(stream_path).status_code == 404)

    playground.page.goto(gateway.url)
    expect(playground.text_blocks).to_have_text("First half, second half.")


def test_tool_round_trip_streams_arguments_and_survives_reload(playground_in_each_mode, upstream):
    release, page = threading.Event(), playground_in_each_mode.page
    steps = build_frames(
        API, ThinkingSpec("Hmm.", signature="sig"), ToolCallSpec("clock", '{"zone": "Eur', 'ope"}')
    )
    script = upstream.add_script(
        Reply(*steps[:7], release, *steps[7:]), build_stream_body(API, TextSpec("Noon."))
    )
    playground_in_each_mode.select_radio("Options")
    page.get_by_label("Tools").fill('[{"name": "clock"}]')
    playground_in_each_mode.send_prompt("The time?", script.model)
    expect(page.locator(".tool-card pre")).to_have_text('{"zone": "Eur')
    expect(page.get_by_text("Hmm.", exact=True)).to_be_hidden()
    release.set()
    playground_in_each_mode.wait_for_responses(1)

    page.reload()
    page.get_by_label("Result of clock").fill("12:00")
    playground_in_each_mode.click_button("Send result")
    expect(playground_in_each_mode.text_blocks).to_have_text("Noon.")
    _, assistant_message, tool_result_message = script.requests[1].body["messages"]
    assert assistant_message["content"][0]["signature"] == "sig"
    assert tool_result_message["content"][0]["tool_use_id"] == assistant_message["content"][1]["id"]
    assert "12:00" in str(tool_result_message["content"][0]["content"])


def test_html_in_model_output_is_rendered_as_text(playground, upstream):
    html = "<img src=/x onerror=alert(1)><script>alert(2)</script><b id=made>&lt;</b>"
    links = "[a](javascript:alert(1)) [b](data:text/html,x) [c](//x) ![d](http://127.0.0.1:9/i.png)"
    markdown = f"{html}\n\n# {html}\n\n| {html} |\n\n```{html}\n{html}\n```\n{links}"
    call = ToolCallSpec("<b id=made>", f'{{"a": "{html}"}}')
    script = upstream.add_script(
        build_stream_body(API, ThinkingSpec(html), TextSpec(markdown), call)
    )
    playground.send_prompt(html, script.model)
    playground.wait_for_responses(1)
    expect(playground.text_blocks.locator("h3")).to_have_text(html)
    expect(playground.text_blocks.locator("a")).to_have_text(["Image: d"])
    playground.select_radio("curl")
    assert playground.page.locator("main img, aside img, body script, #made").count() == 0
    with pytest.raises(Exception, match="TrustedHTML"):
        playground.page.evaluate("document.body.innerHTML = '<b>markup</b>'")


def test_compared_models_have_separate_histories(playground, upstream):
    script = upstream.add_script(build_stream_body(API, TextSpec("Mine.")))
    playground.click_button("Compare")
    playground.page.keyboard.type(f"{script.model}\nOne\n")
    playground.wait_for_responses(2)
    playground.send_prompt("Two")
    expect(playground.text_blocks).to_have_text(["One", "Two", "Mine.", "Mine."])
    assert "Mine." in str(script.requests[1].body["messages"][1])


def test_rejected_request_shows_error_and_restores_prompt(playground_in_each_mode):
    playground_in_each_mode.send_prompt("Keep me.", "nobody/model")
    expect(playground_in_each_mode.page.locator(".lane .error-message")).to_contain_text("nobody")
    expect(playground_in_each_mode.prompt_input).to_have_value("Keep me.")
    expect(playground_in_each_mode.page.locator(".user-message")).to_have_count(0)


def test_invalid_options_are_focused_and_nothing_is_sent(playground):
    playground.select_radio("Options")
    playground.page.get_by_label("Tools").fill("[{")
    playground.select_radio("Events")
    playground.send_prompt("Keep me.")
    expect(playground.page.get_by_label("Tools")).to_be_focused()
    expect(playground.prompt_input).to_have_value("Keep me.")


@pytest.mark.parametrize(
    ("example", "outcome"),
    [
        ("Stream Markdown", "with its usage and cost"),
        ("Call a tool", "Result of get_weather"),
        ("Trip a rule", "I have been reminded: Never write a password."),
        ("Break off", "response ended before"),
    ],
)
def test_each_example_works_in_mobile_viewport(open_playground, gateway, example, outcome):
    playground = open_playground(gateway, viewport={"width": 360, "height": 700}, is_mobile=True)
    playground.click_button(example)
    expect(playground.page.locator(".transcript").get_by_text(outcome).last).to_be_in_viewport()
    assert playground.page.evaluate("document.documentElement.scrollWidth") == 360
    assert "hunter2" not in "".join(playground.assistant_messages.all_text_contents())


def test_rule_discards_response_and_shows_reminder(playground, upstream):
    release, page = threading.Event(), playground.page
    steps = build_frames(API, TextSpec("Let us ", "delve in."))
    script = upstream.add_script(
        Reply(*steps[:3], release, *steps[3:]), build_stream_body(API, TextSpec("Look."))
    )
    playground.select_radio("Session")
    playground.select_radio("Options")
    page.get_by_label("Pattern").fill("delve")
    page.get_by_label("Reminder").fill("Be plain.")
    playground.send_prompt("Go.", script.model)
    expect(playground.text_blocks).to_have_text("Let us")
    release.set()
    expect(playground.text_blocks).to_have_text(["Look."])
    expect(page.locator(".lane .tool-card pre")).to_have_text("Be plain.")


def test_long_response_is_rendered_completely_without_rerendering(playground, upstream):
    lines = [f"- Item **{number}** of a long list\n" for number in range(7000)]
    release = threading.Event()
    steps = build_frames(API, TextSpec("".join(lines[:10]), "".join(lines[10:])))
    playground.send_prompt("Go.", upstream.add_script(Reply(*steps[:3], release, *steps[3:])).model)
    first = playground.text_blocks.locator("li").first.element_handle()
    release.set()
    expect(playground.text_blocks.locator("li")).to_have_count(len(lines), timeout=120_000)
    assert first.evaluate("item => item.isConnected")


def test_message_during_run_steers_it(playground, paused_script):
    playground.select_radio("Session")
    playground.send_prompt("Go.", paused_script.model)
    expect(playground.text_blocks).to_have_text("First half,")
    playground.send_prompt("Turn left.")
    expect(playground.page.locator(".outbox-item")).to_contain_text("next turn")
    paused_script.release()
    playground.wait_for_responses(2)
    expect(playground.page.locator(".user-message")).to_have_text(["Go.", "Turn left."])


def test_conversation_persists_across_mode_model_and_option_changes(playground, upstream):
    script = upstream.add_script(build_stream_body(API, TextSpec("Fine.")))
    playground.select_radio("Options")
    turns = [("Stream", "demo/echo", ""), ("Session", "demo/echo", "Be brief.")]
    turns += [(mode, script.model, "") for mode in ("Session", "Stream", "Session")]
    for count, (mode, model, system) in enumerate(turns, 1):
        playground.select_radio(mode)
        playground.page.get_by_label("System prompt").fill(system)
        playground.send_prompt(f"Turn {count}", model)
        playground.wait_for_responses(count)
    sent = [
        (len(request.body["messages"]), request.body.get("system")) for request in script.requests
    ]
    assert sent == [(5, None), (7, None), (9, None)]


def test_api_key_is_prompted_validated_stored_and_never_in_url(
    open_playground, keyed_gateway, api_key
):
    playground, urls = open_playground(keyed_gateway), []
    playground.page.on("request", lambda request: urls.append(request.url))
    playground.submit_api_key("wrong")
    expect(playground.page.locator("dialog .error-message")).to_be_visible()
    playground.submit_api_key(f" {api_key} ")
    expect(playground.page.get_by_role("dialog")).to_be_hidden()
    playground.page.reload()
    playground.send_prompt("Hello")
    expect(playground.text_blocks).to_have_text("Hello")
    assert not [url for url in urls if api_key in url]


@pytest.mark.parametrize(("mode", "padding"), [("Stream", 0), ("Stream", 140_000), ("Session", 0)])
def test_copied_curl_command_runs_in_shell(
    open_playground, keyed_gateway, api_key, tmp_path, mode, padding
):
    require_executable("curl"), require_executable("jq")
    text = 'it\'s "$(touch x)" `touch y` \\n !! \x1b\x9b é ' + "." * padding
    playground = open_playground(keyed_gateway, permissions=["clipboard-read", "clipboard-write"])
    playground.submit_api_key(api_key)
    playground.select_radio(mode)
    playground.prompt_input.fill(text)
    playground.select_radio("curl")
    playground.click_button("Copy as curl")
    expect(playground.page.get_by_role("button", name="Copied")).to_be_visible()
    command = playground.page.evaluate("navigator.clipboard.readText()")
    assert api_key not in command
    assert command.replace("\n", "").isprintable()

    environment = build_clean_environment(tmp_path, STREAMWEIR_API_KEY=api_key)
    shell = subprocess.run(
        ["sh"], input=command.encode(), cwd=tmp_path, env=environment, capture_output=True
    )
    messages = [event["message"] for event in parse_events(shell.stdout) if "message" in event]
    assert messages[-1]["content"][0]["text"] == text
    assert not list(tmp_path.iterdir())
