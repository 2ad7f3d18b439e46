import threading

import pytest
from playwright.sync_api import expect

from tests.support.browser_pages import open_monitored_pages
from tests.support.response_builders import TextSpec, build_frames
from tests.support.upstream import Reply

expect.set_options(timeout=30_000)


class PlaygroundPage:
    def __init__(self, page):
        self.page = page
        self.assistant_messages = page.locator(".assistant-message")
        self.text_blocks = page.locator(".assistant-message > .markdown")
        self.prompt_input = page.get_by_label("Message", exact=True)
        self.user_messages = page.locator(".entries > .user-message")
        self.outbox_items = page.locator(".outbox-item")
        self.error_messages = page.locator(".lane .error-message")

    def click_button(self, name):
        self.page.get_by_role("button", name=name).click()

    def select_radio(self, name):
        self.page.get_by_role("radio", name=name).check()

    def send_prompt(self, text, model=None):
        if model:
            self.page.get_by_role("combobox", name="Model").fill(model)
        self.prompt_input.fill(text)
        self.prompt_input.press("Enter")

    def submit_api_key(self, key):
        self.page.get_by_role("dialog").get_by_label("Key").fill(key)
        self.click_button("Use this key")

    def wait_for_responses(self, count):
        expect(self.assistant_messages.locator("footer")).to_have_count(count)
        expect(self.page.locator("#stop")).to_be_hidden()


@pytest.fixture
def open_playground(browser):
    with open_monitored_pages(browser) as open_page:
        yield lambda server, **options: PlaygroundPage(open_page(server, **options))


@pytest.fixture
def playground(open_playground, gateway):
    return open_playground(gateway)


@pytest.fixture(params=["Stream", "Session"])
def playground_in_each_mode(request, playground):
    playground.select_radio(request.param)
    return playground


@pytest.fixture(scope="session")
def api_key():
    return "a-key-for-the-playground-tests"


@pytest.fixture(scope="session")
def keyed_gateway(start_shared_gateway, api_key):
    return start_shared_gateway(STREAMWEIR_API_KEY=api_key)


@pytest.fixture
def paused_script(upstream):
    """A script that sends "First half, ", waits for `release`, and then sends "second half."."""
    release = threading.Event()
    steps = build_frames("anthropic-messages", TextSpec("First half, ", "second half."))
    script = upstream.add_script(Reply(*steps[:3], release, *steps[3:]))
    script.release = release.set
    yield script
    release.set()
