"""Opens a gateway's pages in Chromium."""

from contextlib import ExitStack, contextmanager


@contextmanager
def open_monitored_pages(browser):
    """Yields `open_page(server, path, **context_options)`.

    Fails on a page error, a CSP violation, or a request outside the gateway's URL.
    """
    violations = []

    def open_page(server, path="", **options):
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", violations.append)
        page.on("console", lambda line: "Policy" in line.text and violations.append(line.text))
        page.on(
            "request",
            lambda request: request.url.startswith(server.url) or violations.append(request),
        )
        page.goto(server.url + path)
        return page

    with ExitStack() as stack:
        yield open_page
    assert not violations
