import pytest

from tests.support.key_helpers import build_key_toml

HOSTS = ("anthropic", "openai", "gemini", "openrouter", "xai")
BUDGET_KEY_COUNT = 24


@pytest.fixture(scope="session")
def priced_gateway(start_shared_gateway, upstream):
    """A gateway whose known hosts are all the scripted provider, at their list prices."""
    options = '["service_tier", "serviceTier", "speed", "inference_geo"]'
    providers = "".join(
        f'[providers.{host}]\napi_key_env = "UPSTREAM_KEY"\nallow_options = {options}\n'
        f'base_url = "{upstream.url}{"" if host in ("anthropic", "gemini") else "/v1"}"\n'
        for host in HOSTS
    )
    chat_provider = (
        '[providers.chat]\nhost = "openai"\napi = "openai-chat"\n'
        f'api_key_env = "UPSTREAM_KEY"\nbase_url = "{upstream.url}/v1"\n'
    )
    keys = build_key_toml("unlimited") + "".join(
        build_key_toml(f"budget{index}", usd_per_day=20) for index in range(BUDGET_KEY_COUNT)
    )
    prices = '[prices."openai-chat/priced-*"]\ninput = 3\noutput = 15\n'
    return start_shared_gateway(
        f"[retry]\nmax_attempts = 1\n{providers}{chat_provider}{keys}{prices}"
    )


@pytest.fixture(scope="session")
def unused_budget_keys():
    return [f"budget{index}" for index in range(BUDGET_KEY_COUNT)]


@pytest.fixture
def budget_key(unused_budget_keys):
    """The name of a key that has all of its $20 left."""
    return unused_budget_keys.pop()


@pytest.fixture
def fetch_usage(priced_gateway, upstream):
    """Serves `reply` for `model`, and returns the usage in the terminal event."""

    def fetch_terminal_usage(model, reply, *, key="unlimited", terminal_type="done", **fields):
        upstream.add_script(reply, name=model.partition("/")[2])
        headers = {"authorization": f"Bearer secret-of-{key}"}
        terminal = priced_gateway.fetch_events(model, headers, **fields)[-1]
        assert terminal["type"] == terminal_type, terminal
        return terminal["message"]["usage"]

    return fetch_terminal_usage
