"""`docker run --env-file` keeps the quotes around a value."""

import pytest

from streamweir.client import Client
from tests.support.server import find_free_port, run_command


@pytest.mark.parametrize("key", ['"secret-key"', "'secret-key'", "\u201csecret-key\u201d"])
def test_client_error_reports_quoted_key(monkeypatch, key):
    monkeypatch.setenv("STREAMWEIR_API_KEY", key)

    with pytest.raises(ValueError, match="STREAMWEIR_API_KEY is enclosed in quotes") as raised:
        Client()

    assert "secret-key" not in str(raised.value)


@pytest.mark.parametrize("arguments", [["serve", "--port", "0"], ["check"], ["chat", "Hi"]])
def test_each_command_reports_quoted_key(tmp_path, arguments):
    url = f"http://127.0.0.1:{find_free_port()}"

    result = run_command(
        tmp_path, *arguments, STREAMWEIR_API_KEY='"secret-key"', STREAMWEIR_URL=url
    )

    output = " ".join((result.stdout + result.stderr).split())
    assert result.returncode != 0
    assert "STREAMWEIR_API_KEY" in output
    assert "enclosed in quotes" in output
    assert "secret-key" not in output
