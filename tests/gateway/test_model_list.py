import openai
import pytest

from tests.support.server import GatewayProcess, run_command
from tests.support.upstream import HANG, UPSTREAM_KEY, Reply, build_error_reply, wait_until


def build_model_list_reply(*names):
    return build_error_reply(200, {"data": [{"id": name} for name in names]})


def build_provider_toml(upstream, name, api="openai-chat"):
    return f'[providers.{name}]\napi = "{api}"\nbase_url = "{upstream.url}/{name}"\n'


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, upstream):
    upstream.add_script(build_model_list_reply("tiny", "text-embedding-9"), name="/local/models")
    upstream.add_script(build_error_reply(500), name="/down/models")
    upstream.add_script(Reply(before_headers=HANG), name="/slow/models")
    claude = build_model_list_reply(
        "claude-opus-9", "claude-sonnet-5-6", "claude-haiku-4-5-20251001"
    )
    upstream.add_script(claude, name="/claude/v1/models")
    gemini = [
        {"name": "models/chat-model", "supportedGenerationMethods": ["generateContent"]},
        {"name": "models/vectors", "supportedGenerationMethods": ["embedContent"]},
    ]
    upstream.add_script(build_error_reply(200, {"models": gemini}), name="/google/v1beta/models")
    config = '[models.smart]\ntargets = ["anthropic/claude-sonnet-5-6", "local/tiny"]\n'
    config += "".join(build_provider_toml(upstream, name) for name in ("local", "down", "slow"))
    config += build_provider_toml(upstream, "google", "google-generative-ai")
    server = GatewayProcess(
        tmp_path_factory.mktemp("models"),
        config,
        ANTHROPIC_API_KEY=UPSTREAM_KEY,
        ANTHROPIC_BASE_URL=f"{upstream.url}/claude",
        XAI_API_KEY=UPSTREAM_KEY,
        XAI_BASE_URL=f"{upstream.url}/down",
    )
    yield server
    server.stop()


def test_the_list_merges_aliases_the_catalog_and_reachable_providers_lists(gateway, upstream):
    sdk = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0)

    # The route does not wait long for a provider's list.
    discovered_ids = {"local/tiny", "google/chat-model", "anthropic/claude-opus-9"}
    wait_until(lambda: discovered_ids <= {model.id for model in sdk.models.list()})
    owners = {model.id: model.owned_by for model in sdk.models.list()}

    expected = {"smart", "anthropic/claude-sonnet-5-6", "anthropic/claude-opus-9", "demo/echo"}
    assert expected | {"local/tiny", "google/chat-model"} <= owners.keys()
    assert not {"local/text-embedding-9", "google/vectors"} & owners.keys()
    assert owners["local/tiny"] == sdk.models.retrieve("local/tiny").owned_by == "local"
    assert len(upstream.scripts["/local/models"].requests) == 1


def test_a_catalog_model_is_dropped_only_if_its_provider_returns_a_list_without_it(gateway):
    def list_ids():
        return {entry["id"] for entry in gateway.http.get("/v1/models").json()["data"]}

    wait_until(lambda: "anthropic/claude-opus-9" in list_ids())
    ids = list_ids()

    assert "anthropic/claude-opus-4-6" not in ids
    assert {"anthropic/claude-haiku-4-5", "xai/grok-4.7"} <= ids


def test_an_entry_has_limits_and_prices_only_where_they_are_known(gateway):
    entries = {entry["id"]: entry for entry in gateway.http.get("/v1/models").json()["data"]}

    claude = entries["anthropic/claude-sonnet-5-6"]
    assert (claude["maxOutputTokens"], claude["contextWindow"]) == (128_000, 1_000_000)
    assert 0 < claude["price"]["input"] < claude["price"]["output"]
    assert "max" in claude["reasoning"]
    assert entries["smart"]["price"] == claude["price"]
    assert entries["local/tiny"].keys() == {"id", "object", "created", "owned_by"}


def test_check_shows_the_settings_without_secrets_and_tries_each_provider(tmp_path, upstream):
    upstream.add_script(build_model_list_reply("a", "b"), name="/good/models")
    upstream.add_script(
        build_error_reply(401, {"error": f"\x1b[2JWrong key {UPSTREAM_KEY}"}), name="/bad/models"
    )
    config = (
        build_provider_toml(upstream, "good")
        + build_provider_toml(upstream, "bad")
        + 'api_key_env = "UPSTREAM_KEY"'
    )
    (tmp_path / "streamweir.toml").write_text(config)
    secret = "a-long-secret-of-the-gateways-own"

    result = run_command(tmp_path, "check", STREAMWEIR_API_KEY=secret, STREAMWEIR_PORT="9000")

    assert result.returncode == 1
    for expected_text in ("port = 9000", "Lists 2 models.", "FAILED bad", "Wrong key [redacted]"):
        assert expected_text in result.stdout
    assert not any(text in result.stdout for text in (UPSTREAM_KEY, secret, "\x1b"))


def test_check_passes_with_no_configuration(tmp_path):
    assert run_command(tmp_path, "check").returncode == 0


def test_check_names_a_base_url_that_lacks_v1(tmp_path, upstream):
    upstream.add_script(build_error_reply(200, b"<html></html>"), name="/html/models")
    upstream.add_script(
        build_error_reply(404, b"<html>" + b"Not found. " * 99), name="/missing/models"
    )
    config = build_provider_toml(upstream, "html") + build_provider_toml(upstream, "missing")
    (tmp_path / "streamweir.toml").write_text(config)

    lines = run_command(tmp_path, "check").stdout.splitlines()

    details = [lines[index + 1] for index, line in enumerate(lines) if line.startswith("FAILED")]
    assert ["/v1" in detail for detail in details] == [True, True]
