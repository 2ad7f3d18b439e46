import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support.session_client")

from tests.support.server import build_clean_environment, find_free_port, is_listening  # noqa: E402
from tests.support.session_client import FAST_RETRY_TOML  # noqa: E402
from tests.support.upstream import wait_until  # noqa: E402

MCP_COMMAND = [sys.executable, str(Path(__file__).parents[1] / "support/mcp_server.py")]


@pytest.fixture(scope="session")
def mcp_config(tmp_path_factory):
    """TOML for the same server as `web` over HTTP, `local` on stdio and `strict` with limits."""
    port, home = find_free_port(), tmp_path_factory.mktemp("mcp")
    process = subprocess.Popen([*MCP_COMMAND, str(port)], env=build_clean_environment(home))
    wait_until(lambda: is_listening(port), 90)
    url = f'url = "http://127.0.0.1:{port}/mcp"'
    yield f"""
[mcp_servers.web]
{url}
[mcp_servers.strict]
{url}
timeout = 3
result_bytes = 1001
[mcp_servers.local]
command = {json.dumps(MCP_COMMAND)}
env = {{ CONFIGURED_VARIABLE = "yes" }}
[mcp_servers.gone]
url = "http://127.0.0.1:{find_free_port()}/mcp"
"""
    process.kill()
    process.wait()


@pytest.fixture(scope="session")
def session_gateway(start_shared_gateway, mcp_config):
    catalog = '[catalog."*/text-only"]\ninputs = []\n'
    return start_shared_gateway(
        FAST_RETRY_TOML + catalog + mcp_config, STREAMWEIR_LOG_LEVEL="debug"
    )
