"""The charts, the request log, live streams and provider health, after real requests."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.console_page import ADMIN_HEADERS, MARKUP
from tests.support.key_helpers import (
    API,
    COMPLETE_BODY,
    HANGING_REPLY,
    build_auth_headers,
    hold_stream_open,
)
from tests.support.upstream import Reply, build_error_reply, wait_until

LONG_USER = MARKUP + "W" * 80
OVERFLOW_SCRIPT = "document.documentElement.scrollWidth - document.documentElement.clientWidth"


@pytest.fixture(scope="module", autouse=True)
def logged_requests(admin_gateway, upstream):
    """Three responses for ann at $0.10 each, one after a fallback; one error for bob; refusals."""
    model = upstream.add_script(Reply(0.05, COMPLETE_BODY)).model
    error_body = {"error": {"message": f"Overloaded {MARKUP}"}}
    failing_model = upstream.add_script(build_error_reply(503, error_body, request_id="r-7")).model
    ann, bob = build_auth_headers("ann"), build_auth_headers("bob")
    for _ in range(2):
        admin_gateway.post(model, headers=ann, user="carol")
    fields = {"user": LONG_USER, "tags": ["nightly"], "fallbacks": [model]}
    request_id = admin_gateway.post(failing_model, headers=ann, **fields).headers["x-request-id"]
    admin_gateway.post(failing_model, headers=bob)
    for index in range(51):
        admin_gateway.post(f"absent/{index}", headers=bob)

    def fetch_total():
        return admin_gateway.http.get("/admin/stats", headers=ADMIN_HEADERS).json()["total"]

    wait_until(lambda: fetch_total()["refusals"] >= 51)
    return SimpleNamespace(model=model, failing_model=failing_model, request_id=request_id)


def test_charts_have_totals_tables_and_groups(open_view, logged_requests):
    console = open_view("overview")
    spending = console.get_chart("Spending")
    expect(spending.locator(".total b")).to_have_text("$0.30")
    expect(console.get_chart("Errors").locator(".total")).to_have_text("1 25% of requests")
    expect(console.get_chart("First token").locator(".dot").first).to_be_visible()
    spending.locator("summary").press("Enter")
    console.refresh_data()
    expect(spending.locator("summary")).to_be_focused()
    costs = spending.get_by_role("cell").all_text_contents()
    assert len(costs) == 24
    assert sum(float(cost.removeprefix("$")) for cost in costs) == pytest.approx(0.3)
    bar_height = sum(bar.bounding_box()["height"] for bar in spending.locator(".bar").all())
    axis_limit = float(spending.locator(".ticks span").first.text_content().removeprefix("$"))
    plot_height = spending.locator(".marks").first.bounding_box()["height"]
    assert bar_height / plot_height * axis_limit == pytest.approx(0.3, abs=0.01)

    expect(console.row_headers.first).to_have_text("ann")
    console.click_link("Errors")
    expect(console.row_headers.first).to_have_text("bob")
    console.page.get_by_role("radio", name="7 days").check()
    expect(spending.get_by_role("cell")).to_have_count(7)
    console.page.get_by_role("radio", name="Model").check()
    expect(console.row_headers.first).to_have_text(logged_requests.failing_model)

    console.page.get_by_role("radio", name="User").check()
    console.click_link(LONG_USER)
    expect(spending.locator(".total b")).to_have_text("$0.10")
    console.click_link("View requests")
    expect(console.rows).to_contain_text([LONG_USER])
    expect(console.rows).to_have_count(1)


def test_usage_is_exported_as_csv(open_view):
    console = open_view("overview?groupBy=user&name=carol")
    with console.page.expect_download() as download:
        console.click_button("Export CSV")
    header, *rows = download.value.path().read_text().splitlines()
    assert "user" in header
    assert {row.split(",")[1] for row in rows} == {"carol"}


def test_log_is_filtered_and_paged_and_keeps_typed_filters(open_view):
    console = open_view("requests")
    console.page.get_by_label("Outcome").select_option("Refused")
    console.fill_field("Key", "bob")
    console.page.keyboard.press("Enter")
    expect(console.page).to_have_url(
        console.page.url.split("#")[0] + "#/requests?outcome=refused&key=bob"
    )
    expect(console.page.locator("#content[aria-busy]")).to_have_count(0)
    expect(console.rows).to_have_count(50)

    console.fill_field("User", "not yet applied")
    console.click_link("Next")
    expect(console.rows).to_contain_text(["absent/0"])
    console.click_button("Refresh")
    console.rows.get_by_role("link").click()
    expect(console.page.get_by_text("No provider was called.")).to_be_visible()
    console.click_link("Back to the list")
    expect(console.rows).to_have_count(1)
    expect(console.page.get_by_label("User", exact=True)).to_have_value("not yet applied")

    console.click_button("Filter")
    expect(console.empty_state_title).to_have_text("No requests match these filters")
    console.click_link("Clear")
    expect(console.rows).to_have_count(50)
    expect(console.page.get_by_label("User", exact=True)).to_have_value("")


def test_request_shows_its_attempts_in_order_on_a_timeline(open_view, logged_requests):
    console = open_view("requests?tag=nightly")
    expect(console.rows).to_contain_text(["2 attempts"])
    console.rows.get_by_role("link").press("Enter")

    expect(console.page.get_by_role("region", name="Summary")).to_contain_text(
        logged_requests.request_id
    )
    attempts = console.page.get_by_role("list", name="Attempts").get_by_role("listitem")
    expect(attempts).to_contain_text([logged_requests.failing_model, logged_requests.model])
    for text in ("503", "r-7", f"Overloaded {MARKUP}"):
        expect(attempts.first).to_contain_text(text)
    failed, succeeded = (bar.bounding_box() for bar in attempts.locator(".track i").all())
    assert failed["x"] < succeeded["x"]
    expect(console.page.locator("main img")).to_have_count(0)


@pytest.mark.parametrize("route", ["requests/1%", "requests?status=7", "requests?cursors=x"])
def test_invalid_route_shows_the_gateways_error(open_view, route):
    expect(open_view(route).page.get_by_role("alert")).to_contain_text("HTTP 40")


def test_provider_shows_its_failures(open_view, logged_requests):
    card = open_view("providers").page.get_by_role("region", name=API)
    expect(card).to_contain_text("failed")
    card.get_by_text("Recent failures").click()
    expect(card.get_by_role("row").last).to_contain_text(logged_requests.failing_model)
    expect(card.get_by_role("row").last).to_contain_text("r-7")


def test_no_view_overflows_a_phone_screen(open_view, logged_requests):
    console = open_view("keys", viewport={"width": 320, "height": 640})
    for route in (
        "overview?groupBy=user&period=90d",
        f"overview?groupBy=user&name={'W' * 100}",
        "requests?tag=nightly",
        f"requests/{logged_requests.request_id}",
        "providers",
        "keys",
    ):
        with console.page.expect_response("**/admin/**"):
            console.page.evaluate("route => location.hash = '/' + route", route)
        expect(console.page.locator("#content[aria-busy]")).to_have_count(0)
        console.page.evaluate(
            "for (const item of document.querySelectorAll('details')) item.open = true"
        )
        assert console.page.evaluate(OVERFLOW_SCRIPT) <= 0, route


def test_streams_are_paged_and_a_page_that_empties_shows_the_last_one(open_view):
    console = open_view("keys")
    fields = {"kind": "response", "startedAt": "2020-01-01T00:00:00Z", "replica": "host:1"}
    streams = [{"id": f"id-{index}", "model": f"a/{index}", **fields} for index in range(51)]
    body = {"data": streams, "total": 1500, "isComplete": False}
    console.page.route("**/admin/streams", lambda route: route.fulfill(json=body))
    console.click_link("Streams")
    expect(console.page.get_by_text("this may be incomplete")).to_be_visible()

    console.click_link("Next")
    expect(console.row_headers).to_have_text(["a/50"])
    expect(
        console.page.get_by_text("Page 2 · The newest 51 of 1,500 streams").first
    ).to_be_visible()
    streams.pop()

    expect(console.rows).to_have_count(50)


# Last, because its streams change the totals.
def test_stream_keeps_focus_while_rows_move_and_is_cancelled(open_view, admin_gateway, upstream):
    console = open_view("streams")
    expect(console.empty_state_title).to_have_text("No live streams")
    script, other_script = upstream.add_script(HANGING_REPLY), upstream.add_script(HANGING_REPLY)
    with hold_stream_open(admin_gateway, script.model, "ann", user=MARKUP) as stream_id:
        button = console.page.get_by_role("button", name=f"Cancel stream {stream_id}")
        button.focus()
        expect(console.rows).to_contain_text([MARKUP])
        with hold_stream_open(admin_gateway, other_script.model, "bob"):
            expect(console.row_headers).to_have_text([other_script.model, script.model])
            expect(button).to_be_focused()

            console.page.keyboard.press("Enter")
            expect(console.dialog).to_contain_text(f"{script.model} for ann")
            console.click_button("Cancel stream")

            expect(console.row_headers).to_have_text([other_script.model])
            assert script.requests[0].disconnect_event.wait(15)
            assert not other_script.requests[0].disconnect_event.is_set()
