"""Times each view of the console in Chromium, on a million requests of 10,000 keys.

    python -m bench.console [--databases sqlite postgresql] [--requests 1000000]

A view's time is from the change of route to the frame after its data is in the page, so it includes
the gateway's queries. The data is that of `bench.admin_queries`. Figures are medians. A busy
machine does not inflate the CPU times, which exclude PostgreSQL's.
"""

import argparse
import asyncio
import operator
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil
from playwright.sync_api import CDPSession, Page

from bench.admin_queries import ADMIN_KEY, LIMIT_MS, create_database, populate_database
from bench.browser import read_page_cpu_ms, run_chromium, start_cpu_metrics
from bench.table import Table
from tests.support.server import GatewayProcess

ROUTES = (
    "overview",
    "requests",
    "overview?period=30d&groupBy=user",
    "keys",
    "overview?period=90d&orderBy=firstContentMs",
    "requests?model=bench/model-3&outcome=error",
    "overview?period=30d&name=key-7",
    "requests/request-5000",
    "keys?search=key-99",
    "streams",
    "providers",
)
MEASURE_ROUTE_SCRIPT = """async (route) => {
    const content = document.getElementById("content");
    const startedAt = performance.now();
    await new Promise((resolve) => {
        new MutationObserver((_, observer) => {
            if (content.ariaBusy) return;
            observer.disconnect();
            resolve();
        }).observe(content, { attributeFilter: ["aria-busy"] });
        location.hash = `#/${route}`;
    });
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const failure = content.querySelector("[role=alert]");
    if (failure) throw new Error(failure.textContent);
    return performance.now() - startedAt;
}"""


class Sample(NamedTuple):
    wall_ms: float
    page_cpu_ms: float
    gateway_cpu_ms: float


def read_cpu_ms(session: CDPSession, gateway: psutil.Process) -> tuple[float, float]:
    """Returns the CPU times of the page's main thread and of the gateway."""
    return read_page_cpu_ms(session), sum(gateway.cpu_times()[:2]) * 1000


def measure_routes(page: Page, gateway: psutil.Process, run_count: int) -> dict[str, list[Sample]]:
    page.get_by_label("Admin key", exact=True).fill(ADMIN_KEY)
    page.keyboard.press("Enter")
    page.locator(".providers").wait_for()
    session = start_cpu_metrics(page)
    samples: dict[str, list[Sample]] = {route: [] for route in ROUTES}
    for route in ROUTES * run_count:
        start_cpu_ms = read_cpu_ms(session, gateway)
        wall_ms = page.evaluate(MEASURE_ROUTE_SCRIPT, route)
        cpu_ms = map(operator.sub, read_cpu_ms(session, gateway), start_cpu_ms)
        samples[route].append(Sample(wall_ms, *cpu_ms))
    return samples


def measure_database(url: str, run_count: int) -> dict[str, list[Sample]]:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gateway = GatewayProcess(home, STREAMWEIR_DATABASE_URL=url, STREAMWEIR_ADMIN_KEY=ADMIN_KEY)
        stack.callback(gateway.stop)
        browser = stack.enter_context(run_chromium(home))
        page = browser.new_page()
        page.goto(f"{gateway.url}/console#/providers")
        return measure_routes(page, psutil.Process(gateway.process.pid), run_count)


def main() -> None:
    engines = ["sqlite", "postgresql"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--databases", nargs="+", choices=engines, default=engines)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    table = Table(["Database", "/console#/".ljust(44)], ["ms", "page CPU ms", "gateway CPU ms"])
    slowest_ms = 0.0
    for name in args.databases:
        with create_database(name) as url:
            asyncio.run(populate_database(url, args.requests))
            for route, samples in measure_database(url, args.runs).items():
                median = Sample(*map(statistics.median, zip(*samples, strict=True)))
                slowest_ms = max(slowest_ms, median.wall_ms)
                table.print_row([name, route.ljust(44)], list(median))
    if slowest_ms > LIMIT_MS:
        sys.exit(f"The slowest view took {slowest_ms:.0f} ms. The limit is {LIMIT_MS} ms.")


if __name__ == "__main__":
    main()
