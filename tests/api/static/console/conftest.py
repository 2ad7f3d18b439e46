import pytest
from playwright.sync_api import expect

from tests.support.browser_pages import open_monitored_pages
from tests.support.console_page import ADMIN_KEY, CONFIG_TOML, ConsolePage


@pytest.fixture(scope="module")
def admin_gateway(start_module_gateway):
    return start_module_gateway(CONFIG_TOML, STREAMWEIR_ADMIN_KEY=ADMIN_KEY)


@pytest.fixture
def open_console(browser):
    with open_monitored_pages(browser) as open_page:
        yield lambda server, route="", **options: ConsolePage(
            open_page(server, f"/console#/{route}", **options)
        )


@pytest.fixture
def open_view(open_console, admin_gateway):
    """Opens a route of `admin_gateway`'s console, and signs in."""

    def open_route(route, **options):
        console = open_console(admin_gateway, route, **options)
        console.sign_in()
        expect(console.dialog).to_have_count(0)
        return console

    return open_route
