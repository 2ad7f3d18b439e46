import gc
import signal
import time

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

pytest.register_assert_rewrite("tests.support")

from tests.support.server import GatewayProcess, build_clean_environment  # noqa: E402
from tests.support.services import PostgresServer, RedisServer, require_executable  # noqa: E402
from tests.support.upstream import MockUpstream  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws literals from the modules that are imported, so a test's examples would
# depend on which tests its worker ran before. There is no setting for this.
assert providers.is_local_module_file
providers.is_local_module_file = lambda _: False

# A shell starts a background job with Ctrl-C ignored, which a test's processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # A full collection of the imported SDKs would pause the mock upstream's threads.
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def avoid_midnight():
    """Budgets and usage reports start a new day at midnight UTC, which no module may span."""
    if (seconds_until_midnight := -time.time() % 86_400) < 120:
        time.sleep(seconds_until_midnight + 1)


@pytest.fixture(scope="session")
def upstream():
    server = MockUpstream()
    yield server
    server.close()


def _yield_gateway_factory(tmp_path_factory, upstream):
    started = []

    def start(config="", *arguments, home=None, **variables):
        """`config` is TOML, to which a provider for each API is added."""
        home = home or tmp_path_factory.mktemp("gateway")
        config = f"{config}\n{upstream.build_providers_toml()}"
        started.append(GatewayProcess(home, config, *arguments, **variables))
        return started[-1]

    yield start
    for server in started:
        # A test may leave a stream open, which would delay the exit by `timeouts.drain`.
        server.stop(timeout=5)
    assert not [server.output for server in started if "Traceback" in server.output]


start_gateway = pytest.fixture(name="start_gateway")(_yield_gateway_factory)
start_module_gateway = pytest.fixture(name="start_module_gateway", scope="module")(
    _yield_gateway_factory
)
start_shared_gateway = pytest.fixture(name="start_shared_gateway", scope="session")(
    _yield_gateway_factory
)


@pytest.fixture(scope="session")
def gateway(start_shared_gateway):
    """Default settings, except that retries are off."""
    return start_shared_gateway("[retry]\nmax_attempts = 1")


@pytest.fixture(scope="session")
def retrying_gateway(start_shared_gateway):
    """Default settings, with a short backoff. A continuation on the same target is a retry."""
    return start_shared_gateway("[retry]\nbase_delay = 0.01")


@pytest.fixture
def redis():
    server = RedisServer()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def postgres():
    server = PostgresServer()
    yield server
    server.close()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    return request.getfixturevalue("postgres").create_database()


# Not for the whole session: while Playwright runs, this thread cannot start an event loop.
@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from playwright.sync_api import sync_playwright

    executable = require_executable("chromium", "chromium-browser", "google-chrome")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=executable,
            args=offline_flags,
            env=build_clean_environment(tmp_path_factory.mktemp("browser")),
        )
        yield chromium
        chromium.close()
