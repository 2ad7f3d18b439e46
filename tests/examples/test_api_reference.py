"""Runs the examples on the reference pages about the APIs, the clients and sessions."""

import json
import subprocess
import tomllib
from contextlib import closing

import httpx2
import pytest

from streamweir.settings import Settings
from tests.support.example_shell import ExampleShell
from tests.support.grammar import assert_event_grammar
from tests.support.markdown_examples import read_examples
from tests.support.server import parse_events
from tests.support.services import require_executable
from tests.support.tool_loop import NODE_CLIENTS_DIRECTORY, require_node_modules

PAGES_WITH_PYTHON = ("clients", "library", "compatibility", "gemini-api", "embeddings")
USE_CHAT_SCRIPT = """
import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { createElement } from "react";
import { renderToString } from "react-dom/server";

const chatId = "documented-chat", savedMessages = [], originalFetch = fetch;
let send, responseText;
function Chat() { EXAMPLE; send = sendMessage; }
globalThis.fetch = async (...request) => {
  const response = await originalFetch(...request);
  responseText = response.clone().text();
  return response;
};
renderToString(createElement(Chat));
await send({ text: "Hello" });
console.log(await responseText);
"""
PROXY_SCRIPT = """
const getSignedInUser = () => ({ id: "ada" });
EXAMPLE
const messages = [{ id: "1", role: "user", parts: [{ type: "text", text: "Hello" }] }];
const body = JSON.stringify({ id: "proxied-chat", messages, model: "demo/fail" });
const url = "http://localhost/api/chat";
console.log(await (await proxyChat(new Request(url, { method: "POST", body }))).text());
for (const method of ["GET", "DELETE"]) {
  const response = await proxyChat(new Request(`${url}/unknown-chat/stream`, { method }));
  if (response.status !== 204) throw new Error(await response.text());
}
"""


def read_page(name, *languages):
    return read_examples(f"docs/reference/{name}.md", *languages)


def parametrize_examples(language, *pages):
    parameters = [
        pytest.param(example, id=f"{page}-{index}")
        for page in pages
        for index, example in enumerate(read_page(page, language))
    ]
    return pytest.mark.parametrize("example", parameters)


@pytest.fixture(scope="module")
def shell(tmp_path_factory, upstream):
    require_executable("jq")
    with closing(ExampleShell(tmp_path_factory.mktemp("reference"), upstream.url)) as shell:
        shell.start_server("streamweir serve")
        yield shell


def run_node_script(shell, script):
    process = subprocess.run(
        [require_node_modules(), "--input-type=module"],
        input=shell.replace_ports(script),
        cwd=NODE_CLIENTS_DIRECTORY,
        env=shell.environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@parametrize_examples("python", *PAGES_WITH_PYTHON)
def test_python_example_prints_documented_output(example, shell, monkeypatch, capsys):
    monkeypatch.setattr("os.environ", shell.environment)

    exec(example.get_code_for(shell.gateway_url), {"__name__": "example"})

    assert capsys.readouterr().out == example.output != ""


@parametrize_examples("js", "agent-protocols")
def test_javascript_example_prints_documented_output(example, shell):
    assert run_node_script(shell, example.code) == example.output != ""


@pytest.mark.parametrize(
    ("index", "script"), [(0, USE_CHAT_SCRIPT), (1, PROXY_SCRIPT)], ids=["hook", "proxy"]
)
def test_use_chat_example_receives_the_answer(shell, index, script):
    example = read_page("ui-protocols", "js")[index]

    output = run_node_script(shell, script.replace("EXAMPLE", example.code))

    chunks = [json.loads(line[6:]) for line in output.splitlines() if line.startswith("data: {")]
    assert "".join(chunk.get("delta", "") for chunk in chunks) == "Hello"
    assert chunks[-1]["type"] == "finish"


@parametrize_examples("toml", "passthrough", "agents", "sessions", "stream-rules")
def test_toml_example_is_valid(example):
    values = tomllib.loads(example.code.replace('sha256 = "..."', f'sha256 = "{"0" * 64}"'))

    if example.heading == "Codex":
        assert values["model_provider"] in values["model_providers"]
    else:
        assert Settings(**values).model_fields_set == values.keys()


def test_native_request_streams_the_answer(shell):
    (request,) = read_page("wire", "sh")

    terminal_event = assert_event_grammar(parse_events(shell.run_commands(request.code).encode()))

    assert terminal_event["message"]["content"] == [{"type": "text", "text": "Hello"}]


def test_terminal_chat_prints_and_redirects_the_answer(shell):
    (commands,) = read_page("terminal-chat")

    assert shell.run_commands(commands.code).strip() == "Why is the sky blue?"
    summary = (shell.directory / "summary.txt").read_text(encoding="utf-8")
    assert summary.split() == ["Some", "notes.", "Summarize", "this."]


def test_javascript_module_is_downloaded(shell):
    shell.run_commands(read_page("javascript", "sh")[0].code)

    for file_name in ("streamweir.mjs", "streamweir.d.mts"):
        assert "class Client" in (shell.directory / file_name).read_text(encoding="utf-8")


def test_session_pauses_for_a_tool_result(shell):
    (commands,) = read_page("sessions", "sh")

    events = parse_events(shell.run_commands(commands.code).encode())

    statuses = [event["status"] for event in events if event["type"] == "agent_end"]
    assert statuses == ["requires_action", "completed"]


def test_rule_discards_the_first_answer(shell):
    commands, guard_options = read_page("stream-rules", "sh", "json")

    events = parse_events(shell.run_commands(commands.code).encode())

    assert {"rule_triggered", "message_discarded"} <= {event["type"] for event in events}
    assert events[-1]["status"] == "completed"
    body = {"model": "demo/echo", **json.loads(guard_options.code)}
    url = f"{shell.gateway_url}/v1/sessions"
    assert httpx2.post(url, json=body, trust_env=False, timeout=30).status_code == 201


def test_hook_rejects_a_request_without_a_user(start_gateway, tmp_path):
    hook, settings = read_page("hooks")
    (tmp_path / "policy.py").write_text(hook.code, encoding="utf-8")
    gateway = start_gateway(settings.code, home=tmp_path)
    body = {"model": "demo/echo", "prompt": "Hi."}

    assert gateway.http.post("/v1/complete", json=body).status_code == 403
    assert gateway.http.post("/v1/complete", json=body | {"user": "ada"}).status_code == 200
