"""The `useChat` example in Chromium, behind its proxy route."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.resumable_streams import TEXT, WORDS, create_paused_script
from tests.support.server import build_clean_environment
from tests.support.tool_loop import NODE_CLIENTS_DIRECTORY, require_node_modules

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "usechat"
KEY = "examples-key-0123456789abcdef"
MODEL_NAME = "usechat-example"


@pytest.fixture(scope="module")
def example_url(start_module_gateway, tmp_path_factory):
    node, directory = require_node_modules(), tmp_path_factory.mktemp("usechat") / "example"
    shutil.copytree(EXAMPLE_DIRECTORY, directory, ignore=shutil.ignore_patterns("node_modules"))
    (directory / "node_modules").symlink_to(NODE_CLIENTS_DIRECTORY / "node_modules")
    gateway = start_module_gateway(STREAMWEIR_API_KEY=KEY)
    with subprocess.Popen(
        [node, "server.mjs", f"anthropic-messages/{MODEL_NAME}", "0"],
        cwd=directory,
        env=build_clean_environment(directory, STREAMWEIR_URL=gateway.url, STREAMWEIR_API_KEY=KEY),
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        yield server.stdout.readline().strip()
        server.terminate()


@pytest.fixture
def answering_page(browser, example_url, upstream):
    """A page that shows the first word of a paused answer, the script and its resume event."""
    script, resume_event = create_paused_script(upstream)
    upstream.scripts[MODEL_NAME] = script
    with browser.new_page() as page:
        page.goto(example_url)
        page.get_by_label("Message").fill("<b>Hello.</b>")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".assistant")).to_have_text(WORDS[0], timeout=30_000)
        yield page, script, resume_event


def _wait_for_status(page, status):
    page.wait_for_selector(f"form[data-status={status}]")


def _reload_page(page):
    """Returns the status of the reconnect request."""
    with page.expect_response("**/stream") as reconnect:
        page.reload()
    return reconnect.value.status


def test_a_reload_in_mid_answer_shows_the_whole_answer_once(answering_page):
    page, script, resume_event = answering_page

    assert _reload_page(page) == 200
    _wait_for_status(page, "streaming")
    resume_event.set()
    _wait_for_status(page, "ready")

    assert page.locator("article").all_text_contents() == ["<b>Hello.</b>", TEXT]
    assert _reload_page(page) == 204
    assert page.locator("article").all_text_contents() == ["<b>Hello.</b>", TEXT]
    assert len(script.requests) == 1


def test_stop_ends_the_generation_and_keeps_the_partial_answer(answering_page):
    page, script, _ = answering_page

    page.get_by_role("button", name="Stop").click()
    _wait_for_status(page, "ready")

    assert script.requests[0].disconnect_event.wait(10)
    assert _reload_page(page) == 204
    assert page.locator(".assistant").all_text_contents() == [WORDS[0]]


def test_the_example_pins_the_versions_that_are_tested():
    example, tested = (
        json.loads((directory / "package.json").read_text())["dependencies"]
        for directory in (EXAMPLE_DIRECTORY, NODE_CLIENTS_DIRECTORY)
    )

    assert example.items() <= tested.items()
