import pytest

from tests.support.agent_clis import CLI_DIRECTORY
from tests.support.key_helpers import build_key_toml
from tests.support.passthrough import build_vendor_providers_toml


@pytest.fixture(scope="session")
def gateway(start_shared_gateway, upstream):
    """The key `agent` has default settings, so it lacks `allow_provider_state`."""
    gemini = f'[providers.gemini]\nbase_url = "{upstream.url}"\napi_key_env = "UPSTREAM_KEY"\n'
    return start_shared_gateway(
        build_key_toml("agent") + gemini + build_vendor_providers_toml(upstream)
    )


def pytest_runtest_setup():
    if not CLI_DIRECTORY:
        pytest.skip("set AGENT_CLI_DIRECTORY and run tests/agents/run.sh")
