"""Signing in, gateways without an admin key, failures, and a mount prefix."""

from types import SimpleNamespace

from playwright.sync_api import expect

from tests.support.console_page import ADMIN_KEY
from tests.support.host_application import serve_host_application


def test_admin_key_is_checked_kept_for_the_tab_and_never_in_a_url(open_console, admin_gateway):
    console = open_console(admin_gateway, "keys")
    urls = []
    console.page.on("request", lambda request: urls.append(request.url))

    console.sign_in("a-wrong-key")
    expect(console.dialog.get_by_role("alert")).to_have_text("This is not the gateway's admin key.")
    console.sign_in("secret-of-ann")
    expect(console.dialog.get_by_role("alert")).to_contain_text("not a caller's key")
    console.sign_in()
    expect(console.row_headers).to_have_text(["ann", "bob"])
    console.page.reload()
    expect(console.row_headers).to_have_text(["ann", "bob"])
    assert not [url for url in [*urls, console.page.url] if ADMIN_KEY in url]
    assert console.page.evaluate("localStorage.length + document.cookie.length") == 0

    console.click_button("Sign out")
    console.click_button("Cancel")

    expect(console.empty_state_title).to_have_text("The console is locked")
    assert ADMIN_KEY not in console.page.evaluate("JSON.stringify(sessionStorage)")


def test_form_keeps_its_values_while_the_admin_key_is_entered_again(open_view):
    console = open_view("keys")
    console.click_button("New key")
    console.fill_field("Name", "not a valid name")
    stale_headers = {"authorization": "Bearer a-previous-admin-key"}
    console.page.route(
        "**/admin/keys", lambda route: route.continue_(headers=stale_headers), times=1
    )

    console.click_button("Create key")
    console.sign_in()
    expect(console.dialog).to_have_count(1)
    console.click_button("Create key")

    expect(console.dialog.get_by_role("alert")).to_contain_text("name is invalid")
    expect(console.page.get_by_label("Name", exact=True)).to_have_value("not a valid name")


def test_failed_refresh_keeps_data_and_failed_load_can_be_retried(open_view):
    console = open_view("keys")
    expect(console.rows).to_have_count(2)
    console.page.route("**/admin/**", lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"))

    console.refresh_data()
    expect(console.page.get_by_role("alert")).to_contain_text("out of date")
    expect(console.page.get_by_role("alert")).to_contain_text("HTTP 502")
    expect(console.rows).to_have_count(2)

    console.page.route("**/admin/**", lambda route: route.abort())
    console.click_link("Requests")
    expect(console.page.get_by_role("alert")).to_contain_text("The gateway cannot be reached")
    console.page.unroute_all()
    console.click_button("Try again")
    expect(console.page.get_by_role("alert")).to_have_count(0)


def test_slow_response_shows_loading_and_cannot_overwrite_the_next_view(open_view):
    console = open_view("keys")
    held_routes = []
    console.page.route("**/admin/streams", lambda route: held_routes.append(route))

    console.click_link("Streams")
    expect(console.page.get_by_text("Loading…")).to_be_visible()
    console.click_link("Keys")
    expect(console.rows).to_have_count(2)
    held_routes[0].fulfill(json={"data": [], "total": 0, "isComplete": True})
    console.page.evaluate("new Promise(requestAnimationFrame)")

    assert console.rows.count() == 2


def test_keyless_gateway_under_prefix_is_open_until_its_first_key(open_console, tmp_path):
    with serve_host_application(tmp_path, "/api/v1") as origin:
        console = open_console(SimpleNamespace(url=f"{origin}/api/v1"))
        console.page.goto(f"{origin}/api/v1/console/")
        expect(console.page).to_have_url(f"{origin}/api/v1/console")
        for view, title in {
            "Overview": "No requests in the last 24 hours",
            "Streams": "No live streams",
            "Requests": "No requests yet",
            "Keys": "No keys yet",
        }.items():
            console.click_link(view)
            expect(console.empty_state_title).to_have_text(title)

        console.click_button("New key")
        expect(console.dialog.get_by_text("After its first key")).to_be_visible()
        console.fill_field("Name", "first")
        console.click_button("Create key")

        expect(console.empty_state_title).to_have_text("The console needs an admin key")
        assert console.read_secret()
        expect(console.page.get_by_role("alert")).to_contain_text("Set STREAMWEIR_ADMIN_KEY")
