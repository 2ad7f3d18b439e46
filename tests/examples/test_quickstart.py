"""Follows the README and the quick start. Each test unpacks all examples, so none is left out."""

import threading

import pytest

from tests.support.example_shell import PAGE_PORT
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.markdown_examples import read_examples
from tests.support.response_builders import TextSpec, build_frames, build_stream_body
from tests.support.server import parse_events
from tests.support.upstream import Reply

HOSTED_MODEL_ID = "claude-haiku-5-5"


@pytest.fixture
def hosted_model(upstream):
    body = build_stream_body("anthropic-messages", TextSpec("From Claude."))
    return upstream.add_script(body, name=HOSTED_MODEL_ID)


def fetch_answer(shell, commands):
    events = parse_events(shell.run_commands(commands).encode())
    return get_message_text(assert_event_grammar(events)["message"])


def test_readme_examples_run(shell, hosted_model):
    make_commands, demo_request, hosted_request, python_client = read_examples("README.md")
    run_command, test_command = make_commands.code.splitlines()
    shell.link_checkout()
    shell.save_file(".env", "ANTHROPIC_API_KEY=fake")

    shell.start_server(run_command)

    shell.check_example(demo_request)
    assert fetch_answer(shell, hosted_request.code) == "From Claude."
    shell.check_example(python_client)
    assert "pytest" in shell.run_commands(f"MAKEFLAGS=--dry-run {test_command}")


def test_quick_start_ends_with_a_model_streaming_into_the_page(
    shell, upstream, hosted_model, browser
):
    (
        start_gateway,
        demo_request,
        add_provider_key,
        hosted_request,
        ollama_request,
        add_llama_url,
        web_page,
        allow_origin,
        serve_page,
        terminal_chat,
    ) = read_examples("docs/quickstart.md")
    for model_id in ("qwen3", "default"):
        upstream.add_script(build_stream_body("openai-chat", TextSpec(model_id)), name=model_id)
    shell.link_checkout()
    shell.start_server(start_gateway.code)
    shell.check_example(demo_request)
    assert fetch_answer(shell, ollama_request.code) == "qwen3"
    shell.check_example(terminal_chat)

    shell.save_file("web/index.html", web_page.code)
    shell.start_server(serve_page.code, PAGE_PORT)
    with browser.new_page() as page:
        page.goto(shell.page_url)
        page.get_by_role("button", name="Ask").click()
        page.get_by_text("is this origin allowed?").wait_for()

        shell.run_commands(add_provider_key.code + allow_origin.code)
        shell.run_commands(add_llama_url.code.replace("http://127.0.0.1:8080", upstream.url))
        shell.start_server(start_gateway.code)
        assert fetch_answer(shell, hosted_request.code) == "From Claude."
        assert hosted_model.requests[0].headers["authorization"] == "Bearer sk-ant-..."

        frames = build_frames("anthropic-messages", TextSpec("<b>Light</b>", " scatters."))
        first_delta_shown = threading.Event()
        upstream.add_script(
            Reply(*frames[:3], first_delta_shown, *frames[3:]), name=HOSTED_MODEL_ID
        )
        page.get_by_role("button", name="Ask").click()
        page.get_by_text("<b>Light</b>", exact=True).wait_for()
        first_delta_shown.set()
        page.get_by_text("Done.").wait_for()
        assert page.text_content("#answer") == "<b>Light</b> scatters."

        for model, expected_text in [("llamacpp/default", "default"), ("x/y", "no provider")]:
            page.get_by_label("Model").fill(model)
            page.get_by_role("button", name="Ask").click()
            page.locator("p", has_text=expected_text).wait_for()
