"""The console's list of keys, and its dialogs."""

from playwright.sync_api import expect

from tests.support.console_page import ADMIN_HEADERS, MARKUP


def create_key(gateway, name, **settings):
    body = {"name": name, **settings}
    response = gateway.http.post("/admin/keys", json=body, headers=ADMIN_HEADERS)
    return response.raise_for_status().json()["key"]


def fetch_key(gateway, name):
    return gateway.http.get(f"/admin/keys/{name}", headers=ADMIN_HEADERS).json()


def fetch_status(gateway, secret):
    return gateway.http.get("/v1/models", headers={"authorization": f"Bearer {secret}"}).status_code


def test_key_is_created_rotated_and_revoked(open_view, admin_gateway):
    console = open_view("keys", timezone_id="Asia/Seoul")
    console.click_button("New key")
    console.fill_field("Name", "web@prod")
    console.fill_field("USD per day", "0")
    console.fill_field("Expires (local time)", "2099-01-02T09:30")
    console.dialog.get_by_label("Models").fill(f"demo/*\n demo/{MARKUP} \n")
    console.page.get_by_role("button", name="Create key").dblclick()
    expect(console.page.locator("#secret")).to_be_visible()
    console.page.keyboard.press("Escape")
    first_secret = console.read_secret()

    assert first_secret not in console.page.content()
    assert fetch_status(admin_gateway, first_secret) == 200
    key = fetch_key(admin_gateway, "web@prod")
    assert (key["usdPerDay"], key["expiresAt"]) == (0, "2099-01-02T00:30:00Z")
    row = console.rows.filter(has_text="web@prod")
    expect(row).to_contain_text(f"demo/*, demo/{MARKUP}")
    expect(row).to_contain_text("$0.00/day")

    console.click_button("Rotate web@prod")
    console.click_button("Rotate key")
    second_secret = console.read_secret()
    assert fetch_status(admin_gateway, first_secret) == 401

    console.click_button("Revoke web@prod")
    expect(console.page.get_by_role("button", name="Go back")).to_be_focused()
    console.page.keyboard.press("Enter")
    assert fetch_status(admin_gateway, second_secret) == 200
    console.click_button("Revoke web@prod")
    console.click_button("Revoke key")
    expect(row).to_have_count(0)
    expect(console.page.get_by_role("heading", name="Keys")).to_be_focused()
    assert fetch_status(admin_gateway, second_secret) == 401


def test_edit_sends_only_changed_settings(open_view, admin_gateway):
    untouched = {"models": [], "expiresAt": "2099-01-01T00:00:59Z"}
    create_key(admin_gateway, "edited", usdPerDay=5, **untouched)
    console = open_view("keys?search=edited")
    console.click_button("Edit edited")
    console.fill_field("USD per day", "")
    console.fill_field("USD per month", "12.5")
    console.dialog.get_by_text("Tools and other grants").click()
    console.dialog.get_by_label("Web fetch").uncheck()
    concurrent_change = {"concurrentStreams": 3}
    admin_gateway.http.patch("/admin/keys/edited", json=concurrent_change, headers=ADMIN_HEADERS)
    console.refresh_data()

    console.click_button("Save")

    expect(console.rows).to_contain_text("$12.50/month, 3 streams")
    expect(console.page.get_by_role("button", name="Edit edited")).to_be_focused()
    key = fetch_key(admin_gateway, "edited")
    assert untouched.items() <= key.items()
    assert "usdPerDay" not in key
    assert key["providerTools"] == ["webSearch", "codeExecution", "imageGeneration"]


def test_draft_survives_an_error_a_refresh_and_escape(open_view):
    console = open_view("keys")
    console.click_button("New key")
    console.fill_field("Name", "ann")
    console.fill_field("Requests per minute", "7")
    console.click_button("Create key")
    expect(console.dialog.get_by_role("alert")).to_contain_text("already has a key named ann")
    console.refresh_data()
    console.page.keyboard.press("Escape")

    console.click_button("New key")
    expect(console.page.get_by_label("Requests per minute")).to_have_value("7")
    console.click_button("Cancel")
    console.click_button("New key")
    expect(console.page.get_by_label("Requests per minute")).to_have_value("")


def test_secret_is_copied_without_the_clipboard_api(open_view, admin_gateway):
    create_key(admin_gateway, "copied")
    console = open_view("keys?search=copied")
    # A page served over plain HTTP does not have it.
    console.page.evaluate("delete Navigator.prototype.clipboard")
    console.click_button("Rotate copied")
    console.click_button("Rotate key")
    console.click_button("Copy")
    secret = console.read_secret()

    search_input = console.page.get_by_label("Search keys")
    search_input.clear()
    search_input.press("ControlOrMeta+v")

    expect(search_input).to_have_value(secret)


def test_configured_key_is_read_only(open_view):
    console = open_view("keys?search=ann")
    expect(console.rows.get_by_role("button")).to_have_text(["View"])
    console.click_button("View ann")
    expect(console.page.get_by_label("USD per day")).to_have_value("500")
    expect(console.page.get_by_label("USD per day")).to_be_disabled()
    expect(console.dialog.get_by_role("button")).to_have_text(["Close"])


def test_search_and_paging_load_one_page_at_a_time(open_view, admin_gateway):
    names = [f"tenant-{index:02}" for index in range(52)]
    for name in names:
        create_key(admin_gateway, name)
    console = open_view("keys")

    console.fill_field("Search keys", "TENANT")
    expect(console.row_headers).to_have_text(names[:50])
    expect(console.page.get_by_label("Search keys")).to_be_focused()
    console.click_link("Next")
    expect(console.row_headers).to_have_text(names[50:])
    expect(console.page.get_by_role("navigation", name="Pages")).to_contain_text("Page 2 · 52 keys")
    console.click_link("Previous")
    expect(console.rows).to_have_count(50)
    console.fill_field("Search keys", "absent")
    expect(console.empty_state_title).to_have_text("No key has this text in its name")
