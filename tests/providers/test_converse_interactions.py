"""Converse and Interactions through a gateway: URLs, credentials, prices and model lists."""

import hashlib
import hmac
import json
import sys
from urllib.parse import quote

import pytest

from streamweir.common.errors import ConfigError
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.loader import load_providers
from streamweir.settings import Configuration, Settings
from tests.providers.test_urls_and_credentials import (
    FAKE_AWS_VARIABLES,
    build_provider_toml,
    build_vertex_toml,
)
from tests.support.converse_interactions_frames import (
    build_converse_block,
    build_converse_ending,
    build_interaction_ending,
    build_interaction_step,
)
from tests.support.converse_interactions_types import check_converse_body
from tests.support.grammar import assert_event_grammar
from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_stream_body
from tests.support.upstream import UPSTREAM_KEY, build_error_reply, wait_until

CONVERSE, INTERACTIONS = "bedrock-converse", "google-interactions"
CLAUDE = "global.anthropic.claude-haiku-4-5-20251001-v1:0"


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream):
    bedrock = {"cloud": "bedrock", "api": CONVERSE, "region": "eu-west-1"}
    key = {"api_key_env": "UPSTREAM_KEY"}
    tables = [
        upstream.build_providers_toml((CONVERSE, INTERACTIONS)),
        build_provider_toml("signed", f"{upstream.url}/prefix", **bedrock),
        build_provider_toml("bearer", upstream.url, **bedrock, **key),
        build_vertex_toml("vertex", upstream.url, api=INTERACTIONS, **key),
    ]
    return start_module_gateway(
        "[retry]\nmax_attempts = 1\n" + "".join(tables), **FAKE_AWS_VARIABLES
    )


def capture_request(gateway, upstream, provider, api, model):
    script = upstream.add_script(build_stream_body(api, TextSpec("Hi")), api=api, name=model)
    assert assert_event_grammar(gateway.fetch_events(f"{provider}/{model}"))["reason"] == "stop"
    return script.requests[0]


@pytest.mark.parametrize(
    "model",
    [
        "us.amazon.nova-2-lite-v1:0",
        "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2",
    ],
)
def test_the_sigv4_signature_is_valid_for_the_received_request(gateway, upstream, model):
    request = capture_request(gateway, upstream, "signed", CONVERSE, model)

    algorithm, _, rest = request.headers["authorization"].partition(" ")
    fields = dict(field.split("=") for field in rest.split(", "))
    timestamp, names = request.headers["x-amz-date"], fields["SignedHeaders"]
    scope = f"{timestamp[:8]}/eu-west-1/bedrock/aws4_request"
    lines = [f"{name}:{request.headers[name]}" for name in names.split(";")]
    body_digest = hashlib.sha256(request.raw_body).hexdigest()
    # For every service but S3, the canonical path is the request's path, encoded again.
    canonical = "\n".join(["POST", quote(request.path), "", *lines, "", names, body_digest])
    digest, key = hashlib.sha256(canonical.encode()).hexdigest(), b"AWS4fake-secret"
    for text in (*scope.split("/"), f"{algorithm}\n{timestamp}\n{scope}\n{digest}"):
        key = hmac.digest(key, text.encode(), "sha256")
    assert (fields["Credential"], fields["Signature"]) == (f"AKIDFAKE/{scope}", key.hex())
    assert names == "content-type;host;x-amz-date;x-amz-security-token"
    assert request.path == f"/prefix/model/{quote(model, safe='')}/converse-stream"


@pytest.mark.parametrize("provider", [CONVERSE, "bearer"])
def test_a_bearer_key_replaces_the_signature(gateway, upstream, provider):
    request = capture_request(gateway, upstream, provider, CONVERSE, "amazon.nova-pro-v1:0")

    assert request.path == "/model/amazon.nova-pro-v1%3A0/converse-stream"
    assert request.headers["authorization"] == f"Bearer {UPSTREAM_KEY}"
    assert "x-amz-security-token" not in request.headers


def test_the_urls_and_keys_of_interactions(gateway, upstream):
    direct = capture_request(gateway, upstream, INTERACTIONS, INTERACTIONS, "gemini-a")
    vertex = capture_request(gateway, upstream, "vertex", INTERACTIONS, "gemini-b")

    assert (direct.path, direct.headers["x-goog-api-key"]) == ("/v1beta/interactions", UPSTREAM_KEY)
    assert vertex.path == "/v1beta1/projects/demo-project/locations/global/interactions"
    assert vertex.headers["authorization"] == f"Bearer {UPSTREAM_KEY}"
    assert direct.headers["api-revision"] == vertex.headers["api-revision"] == "2026-05-20"


@pytest.mark.parametrize("api", [CONVERSE, INTERACTIONS])
def test_a_tool_loop_sends_the_signature_and_the_result_back(gateway, upstream, api):
    call = ToolCallSpec("get.weather", '{"city":', '"Paris"}')
    first_reply = build_stream_body(api, ThinkingSpec("Hm.", signature="c2ln"), call)
    script = upstream.add_script(first_reply, build_stream_body(api, TextSpec("Sunny.")), api=api)
    fields = {"tools": [{"name": "get.weather"}]}

    message = assert_event_grammar(gateway.fetch_events(script.model, **fields))["message"]
    result = {"role": "toolResult", "toolCallId": message["content"][1]["id"], "content": "21 C"}
    history = [{"role": "user", "content": "Hello."}, message, result]
    terminal = assert_event_grammar(gateway.fetch_events(script.model, messages=history, **fields))

    assert (message["stopReason"], terminal["reason"]) == ("toolUse", "stop")
    for text in (b'"c2ln"', b'{"city":"Paris"}', b'"21 C"'):
        assert text in script.requests[1].raw_body


@pytest.mark.parametrize(
    ("api", "frames"),
    [
        (CONVERSE, build_converse_block(0, {"memo": {"note": "abc"}}) + build_converse_ending()),
        (
            INTERACTIONS,
            build_interaction_step(0, {"type": "memo", "note": "abc"}) + build_interaction_ending(),
        ),
    ],
    ids=[CONVERSE, INTERACTIONS],
)
def test_an_unknown_block_is_replayed_only_if_it_is_unchanged(gateway, upstream, api, frames):
    script, question = (
        upstream.add_script(b"".join(frames), api=api),
        {"role": "user", "content": "Go."},
    )
    message = assert_event_grammar(gateway.fetch_events(script.model))["message"]
    changed_message = json.loads(json.dumps(message).replace("abc", "xyz"))

    for answer in (message, changed_message):
        gateway.fetch_events(script.model, messages=[question, answer, question])

    assert b'"note":"abc"' in script.requests[1].raw_body
    assert b"memo" not in script.requests[2].raw_body


@pytest.mark.parametrize(("prefix", "multiplier"), [("global", 1), ("eu", 1.1)])
def test_the_cost_has_each_cache_lifetime_and_the_regional_surcharge(
    gateway, upstream, prefix, multiplier
):
    details = [{"ttl": "1h", "inputTokens": 3000}, {"ttl": "5m", "inputTokens": 1000}]
    ending = build_converse_ending(
        inputTokens=1000,
        outputTokens=1000,
        cacheReadInputTokens=10_000,
        cacheWriteInputTokens=4000,
        cacheDetails=details,
    )
    body = b"".join([*build_converse_block(0, {"text": "Hi"}), *ending])
    script = upstream.add_script(body, api=CONVERSE, name=CLAUDE.replace("global", prefix))

    usage = assert_event_grammar(gateway.fetch_events(script.model))["message"]["usage"]

    # In dollars per million tokens: input 1, output 5, a read 0.1, and writes 2 and 1.25.
    assert usage["cost"] == pytest.approx(multiplier * (1 + 5 + 1 + 6 + 1.25) / 1000)
    assert usage["totalTokens"] == 16_000


def test_a_clients_cache_markers_and_thinking_budget_reach_claude(gateway, upstream):
    script = upstream.add_script(
        build_stream_body(CONVERSE, TextSpec("Hi")), api=CONVERSE, name=CLAUDE
    )
    marker = {"cache_control": {"type": "ephemeral"}}
    response = gateway.post(
        script.model,
        "/v1/messages",
        max_tokens=4000,
        thinking={"type": "enabled", "budget_tokens": 1500},
        tools=[
            {
                "name": "go",
                "input_schema": {"type": "object"},
                "cache_control": {"type": "ephemeral", "ttl": "1h"},
            }
        ],
        system=[{"type": "text", "text": "A.", **marker}, {"type": "text", "text": "B."}],
        messages=[
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "C.", **marker},
                    {"type": "text", "text": "D."},
                ],
            }
        ],
    )

    body, point = script.requests[0].body, {"cachePoint": {"type": "default"}}
    check_converse_body(body)
    assert response.json()["content"][0]["text"] == "Hi"
    assert body["toolConfig"]["tools"][1] == {"cachePoint": {"type": "default", "ttl": "1h"}}
    assert body["system"] == [{"text": "A."}, point, {"text": "B."}]
    assert body["messages"][0]["content"] == [{"text": "C."}, point, {"text": "D."}]
    assert body["additionalModelRequestFields"]["thinking"]["budget_tokens"] == 1500


def test_bedrocks_list_has_on_demand_models_and_inference_profiles(gateway, upstream):
    def build_page(**fields):
        return build_error_reply(200, json.dumps(fields).encode())

    models = [
        {"modelId": "qwen.qwen3-32b-v1:0", "inferenceTypesSupported": ["ON_DEMAND"]},
        {"modelId": "amazon.nova-2-lite-v1:0", "inferenceTypesSupported": ["INFERENCE_PROFILE"]},
        {"modelId": "amazon.rerank-v1:0", "responseStreamingSupported": False},
    ]
    profiles = ["us.amazon.nova-2-lite-v1:0", "us.stability.stable-outpaint-v1:0", CLAUDE]
    summaries = [{"inferenceProfileId": profile} for profile in profiles]
    upstream.add_script(build_page(modelSummaries=models), name="/foundation-models")
    upstream.add_script(
        lambda request: (
            build_page(inferenceProfileSummaries=summaries[2:])
            if "nextToken=t1" in request.path
            else build_page(inferenceProfileSummaries=summaries[:2], nextToken="t1")
        ),
        name="/inference-profiles",
    )

    def list_model_ids():
        entries = gateway.http.get("/v1/models").json()["data"]
        return sorted(entry["id"] for entry in entries if entry["id"].startswith("bearer/"))

    # The route does not wait long for a provider's list.
    assert wait_until(list_model_ids) == [
        f"bearer/{name}" for name in (CLAUDE, "qwen.qwen3-32b-v1:0", profiles[0])
    ]


def test_the_default_urls_follow_from_the_region():
    settings = Settings(
        providers={"aws": {"cloud": "bedrock", "api": CONVERSE, "region": "eu-west-1"}}
    )
    variables = {**FAKE_AWS_VARIABLES, "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": "http://127.0.0.1:9"}

    base_url = load_providers(Configuration(settings, variables=variables))["aws"].base_url

    assert base_url == "https://bedrock-runtime.eu-west-1.amazonaws.com"
    assert (
        ADAPTERS[CONVERSE]
        .build_models_url(base_url)
        .startswith("https://bedrock.eu-west-1.amazonaws.com/foundation-models")
    )


def test_a_missing_package_is_an_error_at_start_up(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.eventstream", None)
    settings = Settings(providers={"aws": {"api": CONVERSE, "base_url": "http://127.0.0.1:9"}})

    with pytest.raises(ConfigError, match="pip install botocore"):
        load_providers(Configuration(settings))
