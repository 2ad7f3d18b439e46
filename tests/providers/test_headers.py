"""Validation of the `headers` and `headers_env` settings."""

import pytest

from streamweir.common.errors import ConfigError
from streamweir.providers.loader import load_providers
from streamweir.settings import Configuration, Settings

TOKEN = "proxy-token-value"
VARIABLES = {"PROXY_LOGIN": f"Bearer {TOKEN}"}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"headers": {f"X-Key: {TOKEN}": "x"}}, "invalid header name"),
        ({"headers": {"X-Key": f"{TOKEN}\r\nX-Other: 1"}}, "line break"),
        ({"headers": {"Content-Length": "1"}}, "cannot set `content-length`"),
        ({"headers": {"X-A": "1"}, "headers_env": {"x-a": "PROXY_LOGIN"}}, "a second time"),
        ({"headers_env": {"X-A": "MISSING"}}, "headers_env.X-A` names MISSING, which is not set"),
        ({"headers_env": {"X-A": "pasted_secret"}}, "names a variable, which is not set"),
        ({"cloud": "azure", "headers": {"Authorization": TOKEN}}, "cannot set `authorization`"),
    ],
)
def test_an_invalid_header_fails_startup(table, cause):
    provider = {"api": "openai-chat", "base_url": "http://127.0.0.1:1", **table}
    config = Configuration(Settings.model_validate({"providers": {"p": provider}}), VARIABLES)

    with pytest.raises(ConfigError, match=cause) as raised:
        load_providers(config)

    assert TOKEN not in str(raised.value)
