"""A page object for the console, and a gateway with an admin key."""

from playwright.sync_api import expect

from tests.support.key_helpers import PRICES_TOML, build_key_toml

ADMIN_KEY = "an-admin-key-for-the-console-tests"
ADMIN_HEADERS = {"authorization": f"Bearer {ADMIN_KEY}"}
MARKUP = "<img src=x onerror=alert(1)>"
CONFIG_TOML = (
    f"[retry]\nmax_attempts = 1\n{PRICES_TOML}"
    f"{build_key_toml('ann', usd_per_day=500)}{build_key_toml('bob')}"
)

expect.set_options(timeout=30_000)


class ConsolePage:
    def __init__(self, page):
        self.page = page
        self.dialog = page.locator("dialog[open]")
        self.rows = page.locator("table.stacked tbody tr")
        self.row_headers = self.rows.get_by_role("rowheader")
        self.empty_state_title = page.locator(".empty-state h3")

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def click_link(self, name):
        self.page.get_by_role("link", name=name, exact=True).click()

    def fill_field(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)

    def sign_in(self, key=ADMIN_KEY):
        self.fill_field("Admin key", key)
        self.page.keyboard.press("Enter")

    def get_chart(self, label):
        return self.page.get_by_role("region", name=label, exact=True)

    def read_secret(self):
        """Closes the dialog."""
        secret = self.page.locator("#secret-value")
        expect(secret).not_to_be_empty()
        text = secret.text_content()
        self.click_button("Done")
        return text

    def refresh_data(self):
        """Has the effect of the refresh timer, without its delay."""
        with self.page.expect_response("**/admin/**") as response:
            self.page.evaluate("dispatchEvent(new Event('refreshrequest'))")
        response.value.finished()
        self.page.evaluate("new Promise(requestAnimationFrame)")
