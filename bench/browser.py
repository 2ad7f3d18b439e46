"""Runs Chromium for the benchmarks of the gateway's pages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, CDPSession, Page, sync_playwright

from tests.support.server import build_clean_environment
from tests.support.services import require_executable


@contextmanager
def run_chromium(home: Path) -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=require_executable("chromium"),
            args=["--disable-background-networking", "--disable-component-update"],
            env=build_clean_environment(home),
        )


def start_cpu_metrics(page: Page) -> CDPSession:
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    return session


def read_page_cpu_ms(session: CDPSession) -> float:
    """Returns the CPU time of the page's main thread."""
    metrics = session.send("Performance.getMetrics")["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration") * 1000
