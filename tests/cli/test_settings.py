import os

import pytest

from streamweir.common.errors import ConfigError
from streamweir.gateway.routing import ModelRouter
from streamweir.providers.loader import load_providers
from streamweir.settings import load_config

LOCAL_PROVIDER_TOML = (
    '[providers.Local]\napi = "openai-chat"\nbase_url = "http://127.0.0.1:8080/v1/"\n'
)


@pytest.fixture
def load_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(toml="", dotenv="", **variables):
        for name, content in (("streamweir.toml", toml), (".env", dotenv)):
            if content:
                encoded = content if isinstance(content, bytes) else content.encode()
                (tmp_path / name).write_bytes(encoded)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            config = load_config()
            return config.settings, ModelRouter(config, load_providers(config)).providers

    return load


def test_environment_overrides_dotenv_and_dotenv_overrides_toml(load_settings):
    settings, providers = load_settings(
        f"[timeouts]\nconnect = 1\nidle = 1\ndrain = 1\n{LOCAL_PROVIDER_TOML}",
        "STREAMWEIR_TIMEOUTS__IDLE=2\nSTREAMWEIR_TIMEOUTS__DRAIN=2\nOTHER_PROGRAM=1",
        STREAMWEIR_TIMEOUTS__DRAIN="3",
        STREAMWEIR_TIMEOUTS__CONNECT="",
        STREAMWEIR_PROVIDERS__LOCAL__BASE_URL="http://127.0.0.1:9/v1",
        STREAMWEIR_CORS_ORIGINS="https://A.example:443/, http://localhost:3000",
        STREAMWEIR_SERVICE_HOST="set by Kubernetes",
    )

    assert (settings.timeouts.connect, settings.timeouts.idle, settings.timeouts.drain) == (1, 2, 3)
    assert providers["Local"].base_url == "http://127.0.0.1:9/v1"
    assert settings.cors_origins == ["https://a.example", "http://localhost:3000"]


def test_variable_keeps_the_case_of_a_case_sensitive_key(load_settings):
    settings, _ = load_settings(
        "mcp_servers.files.command = 'serve'\n"
        "prices.a = { input = 1, output = 1, tool_fees.webSearch = 1 }",
        STREAMWEIR_MCP_SERVERS__FILES__ENV__API_TOKEN="token",
        STREAMWEIR_PRICES__A__TOOL_FEES__WEBSEARCH="2",
        STREAMWEIR_PRICES__A__TOOL_FEES__webFetch="3",
    )

    assert list(settings.mcp_servers["files"].env) == ["API_TOKEN"]
    assert settings.prices["a"].tool_fees == {"webSearch": 2, "webFetch": 3}


def test_files_with_bom_and_crlf_configure_providers(load_settings):
    dotenv = '\ufeffGROQ_API_KEY = "one" # mine\r\nexport GEMINI_API_KEY=two \r\nXAI_API_KEY=\r\n'

    _, providers = load_settings(f"\ufeff{LOCAL_PROVIDER_TOML}".replace("\n", "\r\n"), dotenv)

    keys = {name: provider.api_key for name, provider in providers.items()}
    assert keys == {"gemini": "two", "groq": "one", "ollama": None, "Local": None, "demo": None}


def test_custom_provider_inherits_no_vendor_credentials(load_settings):
    _, providers = load_settings(
        '[providers.other]\nhost = "openai"\nbase_url = "http://127.0.0.1:9/v1"',
        OPENAI_API_KEY="vendor-key",
        OPENAI_ORG_ID="org",
        OPENAI_BASE_URL="http://127.0.0.1:8/v1",
    )

    vendor, other = providers["openai"], providers["other"]
    assert (vendor.api_key, vendor.base_url) == ("vendor-key", "http://127.0.0.1:8/v1")
    assert vendor.headers == {"openai-organization": "org"}
    assert (other.api_key, other.headers) == (None, {})


@pytest.mark.parametrize(
    ("sources", "expected_message"),
    [
        ({"toml": "[retry]\nmax_atempts = 2"}, "streamweir.toml: `retry.max_atempts` is not a k"),
        ({"toml": "[timeout]\nidle = 2"}, "Did you mean `timeouts`?"),
        ({"toml": "[retry]\nmax_attempts = 0"}, "should be greater than or equal to 1"),
        ({"toml": '[limits]\nstore_bytes = "1,024 MiB"'}, 'such as "64 MiB"'),
        ({"toml": '[limits]\nstore_bytes = "1.024.000"'}, 'such as "64 MiB"'),
        ({"toml": "port = true"}, "give a number"),
        ({"toml": "[prices.a]\ninput = false\noutput = 1"}, "`prices.a.input` is not usable"),
        ({"toml": "port = “80”"}, "line 1"),
        ({"toml": "port = 80".encode("utf-16")}, "Save it again as UTF-8"),
        ({"toml": LOCAL_PROVIDER_TOML.replace("openai-chat", "openai")}, "'openai-chat'"),
        ({"toml": LOCAL_PROVIDER_TOML.replace("http://", "")}, "starts with http://"),
        ({"toml": LOCAL_PROVIDER_TOML.replace("127.0.0.1", "a..b")}, "not a valid name"),
        ({"toml": "[providers.mine]"}, "`providers.mine.api` is required"),
        ({"toml": "[providers.groq]"}, "Set GROQ_API_KEY"),
        ({"toml": '[providers.mine]\nhost = "grok"'}, "Did you mean `groq`?"),
        (
            {"toml": f'{LOCAL_PROVIDER_TOML}api_key_env = "LOCAL_KEY"'},
            "LOCAL_KEY, which is not set",
        ),
        ({"toml": f'{LOCAL_PROVIDER_TOML}api_key_env = "sk-SECRET"'}, "not the key itself"),
        ({"toml": f'{LOCAL_PROVIDER_TOML}api_key_env = "gsk_SECRET"'}, "which is not set"),
        ({"toml": f'{LOCAL_PROVIDER_TOML}api_key = "SECRET"'}, "Did you mean `api_key_env`?"),
        ({"toml": '[models.smart]\ntargets = ["antropic/x"]'}, "Did you mean `anthropic`?"),
        ({"dotenv": "STREAMWEIR_RETRY__MAX_ATTEMPTS=many"}, "__MAX_ATTEMPTS in .env: "),
        ({"dotenv": "A=1\nOPENAI_API_KEY: SECRET"}, ".env, line 2"),
        ({"dotenv": "OPENAI_API_KEY=“SECRET”"}, "OPENAI_API_KEY contains a quote"),
        ({"STREAMWEIR_RETRY_MAX_ATTEMPTS": "1"}, "Did you mean STREAMWEIR_RETRY__MAX_ATTEMPTS?"),
        ({"STREAMWEIR_RETRY__TRIES": "1"}, "STREAMWEIR_RETRY__TRIES in the environment"),
        ({"STREAMWEIR_RETRY": "three"}, "two underscores"),
        ({"STREAMWEIR_CONFIG": "absent.toml"}, "absent.toml cannot be read"),
        ({"OLLAMA_BASE_URL": "localhost:11434"}, "OLLAMA_BASE_URL is not usable"),
    ],
)
def test_config_error_has_location_and_fix_but_no_secret(load_settings, sources, expected_message):
    with pytest.raises(ConfigError) as raised:
        load_settings(**sources)

    assert expected_message in str(raised.value)
    assert "SECRET" not in str(raised.value)
