"""Runs the real coding agents, each with an empty home, a fake key and no network but loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support.upstream import UPSTREAM_KEY

CLI_DIRECTORY = os.environ.get("AGENT_CLI_DIRECTORY")
GATEWAY_KEY = "secret-of-agent"
# Ids, timestamps and durations, which differ between two runs.
_VOLATILE_TEXT = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32,}|\d{10,}(\.\d+)?|[\d.]+ seconds"
)
# These describe the HTTP client or the connection, not the request.
_TRANSPORT_HEADER = re.compile(
    r"host|connection|user-agent|content-length|accept(-.*)?|sec-.*|x-stainless-.*"
    r"|anthropic-dangerous-direct-browser-access"
)


class AgentCli:
    program: str

    def __init__(self, directory, base_url, model, api_key):
        """Empties `directory`, so that two runs can have the same paths in their prompts."""
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "start these tests with tests/agents/run.sh"
        shutil.rmtree(directory, ignore_errors=True)
        self.home, self.working_directory = directory / "home", directory / "project"
        self.home.mkdir(parents=True)
        self.working_directory.mkdir()
        self.base_url, self.model, self.api_key = base_url, model, api_key

    def write_config(self, relative_path, text):
        path = self.home / relative_path
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")

    def run_program(self, *arguments, **variables):
        """Returns the JSON value of each line of the output."""
        process = subprocess.run(
            [Path(CLI_DIRECTORY, self.program), *arguments],
            cwd=self.working_directory,
            env={"PATH": os.environ["PATH"], "HOME": str(self.home), **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return [json.loads(line) for line in process.stdout.splitlines()]


class ClaudeCode(AgentCli):
    program = "claude"

    def send_prompt(self, prompt, *, resume=False):
        return self.run_program(
            *("--print", prompt, "--model", self.model, "--allowedTools", "WebSearch"),
            *("--output-format", "stream-json", "--verbose"),
            *(["--continue"] if resume else []),
            ANTHROPIC_BASE_URL=self.base_url,
            ANTHROPIC_API_KEY=self.api_key,
            DISABLE_TELEMETRY="1",
            DISABLE_ERROR_REPORTING="1",
            DISABLE_AUTOUPDATER="1",
        )


class Codex(AgentCli):
    program = "codex"
    provider_name = "streamweir"

    def send_prompt(self, prompt, *, resume=False):
        self.write_config(
            ".codex/config.toml",
            f"""
            model = "{self.model}"
            model_provider = "streamweir"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false

            [model_providers.streamweir]
            name = "{self.provider_name}"
            base_url = "{self.base_url}/v1"
            env_key = "STREAMWEIR_API_KEY"
            """,
        )
        return self.run_program(
            *("exec", "--json", "--skip-git-repo-check"),
            *(["resume", "--last"] if resume else []),
            prompt,
            STREAMWEIR_API_KEY=self.api_key,
        )


class GeminiCli(AgentCli):
    program = "gemini"

    def send_prompt(self, prompt):
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
        }
        self.write_config(".gemini/settings.json", json.dumps(settings))
        return self.run_program(
            *("--prompt", prompt, "--model", self.model, "--output-format", "stream-json"),
            GOOGLE_GEMINI_BASE_URL=self.base_url,
            GEMINI_API_KEY=self.api_key,
            GEMINI_CLI_TRUST_WORKSPACE="true",
        )


class CodexWithRemoteCompaction(Codex):
    """Codex asks the provider to compact only if that provider has this name."""

    provider_name = "OpenAI"


def assert_gateway_is_transparent(run_session, gateway, upstream):
    """`run_session(base_url, api_key)` returns the requests that the provider received."""
    direct_requests = run_session(upstream.url, UPSTREAM_KEY)
    forwarded_requests = run_session(gateway.url, GATEWAY_KEY)
    for direct, forwarded in zip(direct_requests, forwarded_requests, strict=True):
        assert _normalize_request(forwarded) == _normalize_request(direct)


def _normalize_request(request):
    headers = {
        name: value
        for name, value in request.headers.items()
        if not _TRANSPORT_HEADER.fullmatch(name)
    }
    if "x-api-key" in headers:
        # The gateway sends the operator's key in both of Anthropic's headers.
        headers.pop("authorization", None)
    text = json.dumps([request.path, headers, request.body], indent=1, sort_keys=True)
    return _VOLATILE_TEXT.sub("0", text).splitlines()
