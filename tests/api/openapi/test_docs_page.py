from playwright.sync_api import expect

from tests.support.openapi_document import OPERATIONS

API_KEY = "a-key-for-the-docs-page"
TIMEOUT_MS = 120_000


def test_page_lists_every_operation_and_executes_one_without_other_origins(start_gateway, browser):
    gateway, page, errors = start_gateway(STREAMWEIR_API_KEY=API_KEY), browser.new_page(), []

    def block_other_origins(route):
        if route.request.url.startswith(f"{gateway.url}/"):
            route.continue_()
        else:
            errors.append(route.request.url)
            route.abort()

    page.set_default_timeout(TIMEOUT_MS)
    page.route("**/*", block_other_origins)
    # A request that the content security policy blocks appears only as a console error.
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("pageerror", errors.append)
    page.goto(f"{gateway.url}/docs")
    expect(page.locator(".opblock")).to_have_count(len(OPERATIONS), timeout=TIMEOUT_MS)

    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".modal-ux input").first.fill(API_KEY)
    page.keyboard.press("Enter")
    page.locator(".close-modal").click()
    operation = page.locator("#operations-Streams-stream")
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.get_by_role("button", name="Execute").click()

    response_table = operation.locator(".live-responses-table")
    expect(response_table).to_contain_text(
        '"text":"Say hello in three languages."', timeout=TIMEOUT_MS
    )
    assert errors == []


def test_only_the_listed_assets_are_served(gateway):
    assert gateway.http.get("/docs/swagger-ui.css").status_code == 200
    assert gateway.http.get("/docs/favicon.png").status_code == 404
    assert gateway.http.get("/docs/..%2Fcore.py").status_code == 404
