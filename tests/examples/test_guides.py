"""Follows each guide. Each test unpacks all of its page's examples, so none is left out."""

import csv
import json
import re

import httpx2
from dotenv import dotenv_values

from tests.support.example_shell import PAGE_PORT
from tests.support.grammar import assert_event_grammar
from tests.support.markdown_examples import REPOSITORY_ROOT, read_examples
from tests.support.response_builders import TextSpec, ThinkingSpec, build_frames, build_stream_body
from tests.support.search_streams import SEARCH_STREAMS, URL
from tests.support.server import parse_events
from tests.support.services import require_executable
from tests.support.upstream import HANG, Reply, build_error_reply, wait_until

ANTHROPIC_API = "anthropic-messages"
# Replaces Claude Code, which tests/agents runs, with one request that uses the same variables.
CLAUDE_FUNCTION = """
claude() {
  curl "$ANTHROPIC_BASE_URL/v1/messages" -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model": "'$2'",
    "max_tokens": 100, "stream": true, "messages": [{"role": "user", "content": "Hi."}]}'
}
"""


def send_message(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def wait_until_key_is_required(shell):
    url = f"{shell.gateway_url}/v1/usage"
    wait_until(lambda: httpx2.get(url, trust_env=False, timeout=30).status_code == 401)


def test_chat_application(shell, upstream, browser):
    settings, start_gateway, back_end, web_page, start_back_end = read_examples(
        "docs/guides/chat-application.md"
    )
    first_answer = (ThinkingSpec("Hm.", signature="c2ln"), TextSpec("<b>Hello</b>", ", Ada."))
    model = upstream.add_script(
        build_stream_body(ANTHROPIC_API, *first_answer),
        Reply(*build_frames(ANTHROPIC_API, TextSpec("Once upon"))[:3], HANG),
        build_stream_body(ANTHROPIC_API, TextSpec("Goodbye.")),
        name="claude-haiku-5-5",
    )
    shell.save_file("streamweir.toml", settings.code)
    shell.save_file("app.py", back_end.code)
    shell.save_file("chat.html", web_page.code)
    shell.start_server(start_gateway.code)
    shell.start_server(start_back_end.code, PAGE_PORT)
    wait_until_key_is_required(shell)

    with browser.new_page() as page:
        page.goto(shell.page_url)
        send_message(page, "I am Ada.")
        send_message(page, "Tell a story.")
        page.get_by_text("Once upon").wait_for()
        page.get_by_role("button", name="Stop").click()
        wait_until(model.requests[1].disconnect_event.is_set)
        send_message(page, "Bye.")
        page.get_by_text("Goodbye.").wait_for()
        paragraphs = page.locator("main p").all_text_contents()

        shell.run_commands("streamweir keys revoke chat-app")
        question = [{"role": "user", "content": "Hello."}]
        wait_until(lambda: not page.request.post(f"{shell.page_url}/answers", data=question).ok)
        send_message(page, "Are you there?")
        assert "key" in page.get_by_text("Error:").text_content()

    assert paragraphs == [
        *("I am Ada.", "<b>Hello</b>, Ada."),
        *("Tell a story.", "Once upon", "The stream was cancelled."),
        *("Bye.", "Goodbye."),
    ]
    history = model.requests[2].body["messages"]
    assert [message["role"] for message in history] == ["user", "assistant"] * 2 + ["user"]
    assert history[1]["content"][0]["signature"] == "c2ln"


def test_coding_team(shell, upstream):
    (
        add_secrets,
        settings,
        start_gateway,
        create_key,
        start_agent,
        report_usage,
        raise_budget,
        revoke_key,
    ) = read_examples("docs/guides/coding-team.md")
    require_executable("openssl")
    claude = upstream.add_script(
        build_stream_body(ANTHROPIC_API, TextSpec("From Claude.")),
        build_error_reply(529, retry_after="600"),
        name="claude-sonnet-5-6",
    )
    upstream.add_script(
        build_stream_body("openai-responses", TextSpec("From GPT.")), name="gpt-6-sol"
    )
    shell.run_commands(add_secrets.code)
    shell.save_file("streamweir.toml", settings.code)
    shell.start_server(start_gateway.code)
    shell.environment["ALICE_KEY"] = shell.run_commands(create_key.code).strip()
    wait_until_key_is_required(shell)

    def run_agent():
        return shell.run_commands(CLAUDE_FUNCTION + start_agent.code)

    def list_billed_models():
        rows = csv.DictReader(shell.run_commands(report_usage.code).splitlines())
        return {(row["key"], row["model"]) for row in rows if float(row["cost"]) > 0}

    assert "From Claude." in run_agent()
    assert claude.requests[0].headers["authorization"] == "Bearer sk-ant-..."
    assert "From GPT." in run_agent()
    expected_models = {("alice", "anthropic/claude-sonnet-5-6"), ("alice", "openai/gpt-6-sol")}
    assert list_billed_models() == expected_models

    key = json.loads(shell.run_commands(". ./.env\n" + raise_budget.code))
    assert (key["usdPerMonth"], key["requestsPerMinute"]) == (300, 120)
    shell.run_commands(revoke_key.code)
    wait_until(lambda: "authentication_error" in run_agent())
    assert list_billed_models() == expected_models


def test_web_search(shell, upstream):
    terminal_chat, demo_request, show_progress, show_citations, hosted_request = read_examples(
        "docs/guides/web-search.md"
    )
    model = upstream.add_script(SEARCH_STREAMS[ANTHROPIC_API], name="claude-sonnet-5-6")
    shell.start_server("ANTHROPIC_API_KEY=fake streamweir serve")

    assert re.search(r"1\b.*https://example.com/weirs", shell.run_commands(terminal_chat.code))
    events = parse_events(shell.run_commands(demo_request.code).encode())
    assert len(assert_event_grammar(events)["message"]["citations"]) == 2
    shell.check_example(show_progress)
    shell.check_example(show_citations)

    message = json.loads(shell.run_commands(hosted_request.code))
    assert [citation["url"] for citation in message["citations"]] == [URL]
    assert message["usage"]["providerToolCalls"] == {"webSearch": 1}
    [tool] = model.requests[0].body["tools"]
    assert (tool["max_uses"], tool["allowed_domains"]) == (3, ["python.org"])


def test_agent_session(shell):
    call_function, reopen_session, mcp_server, settings, call_mcp_tool, apply_rule = read_examples(
        "docs/guides/agent-session.md"
    )
    shell.start_server("streamweir serve")
    shell.check_example(call_function)

    shell.save_file("orders.py", mcp_server.code)
    shell.save_file("streamweir.toml", settings.code)
    shell.start_server("streamweir serve")

    for example in (reopen_session, call_mcp_tool, apply_rule):
        shell.check_example(example)


def test_deploying(shell, upstream, redis, postgres):
    """Runs every example but `docker compose up`, which needs a Docker engine."""
    add_secrets, _, send_request, enable_replicas, settings, start_gateway = read_examples(
        "docs/guides/deploying.md"
    )
    require_executable("openssl")
    model_list = Reply(b'{"data": []}', headers={"content-type": "application/json"})
    upstream.add_script(model_list, name="/deploying/v1/models")
    shell.environment["ANTHROPIC_BASE_URL"] = f"{upstream.url}/deploying"
    shell.environment["OLLAMA_BASE_URL"] = f"{upstream.url}/deploying/v1"
    del shell.environment["OPENAI_BASE_URL"]
    shell.save_file(".env", "# A last line without a line break")
    shell.run_commands(add_secrets.code + enable_replicas.code)
    toml = re.sub(r"valkey://[^\"]+", redis.url, settings.code)
    shell.save_file(
        "streamweir.toml", re.sub(r"postgresql://[^\"]+", postgres.create_database(), toml)
    )

    shell.start_server(start_gateway.code)

    events = parse_events(shell.run_commands(send_request.code).encode())
    assert assert_event_grammar(events)["reason"] == "stop"
    wait_until_key_is_required(shell)
    variables = dotenv_values(shell.directory / ".env")
    assert re.fullmatch("[0-9a-f]{48}", variables["POSTGRES_PASSWORD"])
    assert all((REPOSITORY_ROOT / name).is_file() for name in variables["COMPOSE_FILE"].split(":"))
