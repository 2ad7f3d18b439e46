import socket
import subprocess

import pytest

from tests.support.grammar import assert_event_grammar
from tests.support.server import GatewayProcess, build_clean_environment, parse_events, run_command
from tests.support.services import require_executable


def test_without_configuration_the_printed_curl_command_streams_a_response(tmp_path):
    require_executable("curl")
    server = GatewayProcess(tmp_path)
    try:
        line = next(line for line in server.output.splitlines() if "curl" in line)
        environment = build_clean_environment(tmp_path)
        curl_output = subprocess.run(line, shell=True, capture_output=True, env=environment).stdout
    finally:
        server.stop()

    assert assert_event_grammar(parse_events(curl_output))["reason"] == "stop"
    assert "Providers: ollama, demo" in server.output


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--config", "absent.toml"], "absent.toml cannot be read"),
        (["--workers", "2"], "valkey_url"),
        (["--host", "0.0.0.0"], "allow_anonymous"),
    ],
)
def test_invalid_settings_fail_at_startup_and_name_the_fix(tmp_path, arguments, expected_text):
    result = run_command(tmp_path, "serve", "--port", "0", *arguments)

    assert (result.returncode, result.stdout) == (2, "")
    assert expected_text in result.stderr
    assert "Traceback" not in result.stderr


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_command(tmp_path, "serve", "--port", str(listener.getsockname()[1]))

    assert result.returncode == 2
    assert "--port" in result.stderr
