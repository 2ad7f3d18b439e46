"""Runs the examples on the reference pages about providers and operating the gateway."""

import json
import tomllib
from contextlib import closing

import pytest
import yaml

from streamweir.runtime import build_config_snapshot
from streamweir.settings import Configuration, Settings, load_config
from streamweir.stream.admin import NewKey
from streamweir.stream.request import StreamRequest
from tests.support.example_shell import ExampleShell
from tests.support.grammar import assert_event_grammar
from tests.support.markdown_examples import read_examples
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.server import parse_events
from tests.support.upstream import UPSTREAM_KEY

PAGES_WITH_TOML = (
    *("configuration", "settings", "providers", "translation", "converse-interactions", "pricing"),
    *("keys", "database", "observability", "replicas", "routing"),
)
BASE_URL_VARIABLES = [
    f"{host}_BASE_URL" for host in ("ANTHROPIC", "OPENAI", "GEMINI", "OPENROUTER", "OLLAMA")
]
SECRET_VARIABLES = (
    *("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY"),
    *("AZURE_OPENAI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "ACME_API_KEY", "ACCESS_SECRET"),
)


def read_page(name, *languages):
    return read_examples(f"docs/reference/{name}.md", *languages)


@pytest.fixture(scope="module")
def shell(tmp_path_factory, upstream):
    """A gateway that is set up as providers.md, keys.md and admin.md describe."""
    with closing(ExampleShell(tmp_path_factory.mktemp("reference"), upstream.url)) as shell:
        shell.run_commands(read_page("providers", "sh")[0].code)
        create_key = read_page("keys", "sh")[0].code.strip()
        output = shell.run_commands(f"({create_key}) 2>&1")
        (key,) = (word for word in output.split() if word.startswith("sw-"))
        shell.run_commands("echo 'usd_per_day = 20' >> streamweir.toml")
        shell.environment |= {"KEY": key, "STREAMWEIR_ADMIN_KEY": "admin-key"}
        shell.start_server("streamweir serve")
        yield shell


@pytest.mark.parametrize("page", PAGES_WITH_TOML)
def test_toml_examples_are_valid_configurations(page, upstream):
    variables = dict.fromkeys(SECRET_VARIABLES, UPSTREAM_KEY)
    variables |= dict.fromkeys(BASE_URL_VARIABLES, upstream.url)
    for example in read_page(page, "toml"):
        values = tomllib.loads(example.code)
        Settings(**values)
        for provider in values.get("providers", {}).values():
            provider["base_url"] = upstream.url

        snapshot = build_config_snapshot(Configuration(Settings(**values), variables))

        assert snapshot.settings.model_fields_set == values.keys()


def test_variable_is_equivalent_to_the_toml_table(tmp_path, monkeypatch):
    table, variable = read_page("settings")
    (tmp_path / ".env").write_text(variable.code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {})

    assert load_config().settings == Settings(**tomllib.loads(table.code))


def test_key_commands(shell):
    show_help, manage_key = read_page("cli")

    assert "revoke" in shell.run_commands(show_help.code)
    output = shell.run_commands(manage_key.code)

    assert len({word for word in output.split() if word.startswith("sw-")}) == 2
    assert 'models=["demo/*"] usdPerDay=5' in output


@pytest.mark.parametrize(("page", "attempt_count"), [("keys", 1), ("routing", 2)])
def test_streaming_request(shell, page, attempt_count):
    output = shell.run_commands(read_page(page, "sh")[-1].code)

    terminal_event = assert_event_grammar(parse_events(output.encode()))
    assert terminal_event["reason"] == "stop"
    assert terminal_event["message"]["timing"]["attempts"] == attempt_count


def test_dropped_parameter_is_reported(shell, upstream):
    request, provider_options = read_page("translation", "sh", "json")
    body = build_stream_body("anthropic-messages", TextSpec("Hi."))
    upstream.add_script(body, name="claude-sonnet-5-6")

    (warning,) = json.loads(shell.run_commands(request.code))["warnings"]

    assert "temperature" in warning
    StreamRequest.model_validate({"model": "a", "prompt": "b", **json.loads(provider_options.code)})


def test_stream_is_started_and_read_separately(shell):
    request, documented_response = read_page("resilience", "sh", "json")

    response = json.loads(shell.run_commands(request.code))

    assert response.keys() == json.loads(documented_response.code).keys()
    output = shell.run_commands(f"curl 'localhost:8000{response['url']}'")
    assert assert_event_grammar(parse_events(output.encode()))["reason"] == "stop"


def test_usage_reports(shell):
    own_usage, documented_report, tagged_request, all_usage = read_page("usage")
    shell.run_commands(tagged_request.code)

    report = json.loads(shell.run_commands(own_usage.code))
    rows = json.loads(shell.run_commands(all_usage.code))["data"]

    expected = json.loads(documented_report.code)
    assert report.keys() == expected.keys()
    assert report["data"][0].keys() == expected["data"][0].keys()
    assert report["budget"].keys() == expected["budget"].keys()
    assert ("web", "u_481") in [(row["key"], row["user"]) for row in rows]


def test_admin_key_creates_a_key(shell):
    request, documented_response, short_lived_key = read_page("admin")

    response = json.loads(shell.run_commands(request.code))

    assert response | {"key": "sw-..."} == json.loads(documented_response.code)
    assert NewKey.model_validate_json(short_lived_key.code).expires_at


def test_failed_request_is_in_the_request_log_and_the_metrics(shell):
    (list_errors,) = read_page("request-log")
    (get_metrics,) = read_page("observability", "sh")
    shell.run_commands(read_page("keys", "sh")[-1].code.replace("demo/echo", "demo/fail"))

    (entry,) = json.loads(shell.run_commands(list_errors.code))["data"]

    assert entry["error"]["code"] == "upstream_disconnected"
    assert "streamweir_errors_total{" in shell.run_commands(get_metrics.code)


def test_logging_and_prometheus_examples(shell):
    shell.check_example(*read_page("observability", "python"))

    scrape_config, discovery = (yaml.safe_load(e.code) for e in read_page("observability", "yaml"))
    assert [*scrape_config, *discovery] == ["scrape_configs", "dns_sd_configs"]
