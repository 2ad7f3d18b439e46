import re
import subprocess
import tomllib

import pytest

from streamweir.common.errors import ConfigError
from streamweir.providers.transport.demo import DEMO_PROVIDER
from streamweir.runtime import build_config_snapshot
from streamweir.settings import load_config
from tests.support.key_helpers import (
    API,
    COMPLETE_BODY,
    HANGING_REPLY,
    build_auth_headers,
    build_key_toml,
    get_status_and_error_code,
    hold_stream_open,
)
from tests.support.response_builders import encode_named_frame
from tests.support.server import build_clean_environment, parse_events, run_command
from tests.support.upstream import UPSTREAM_KEY, build_error_reply, wait_until

PAGE_ORIGIN = "https://app.example.com"
CONFIG = f"""
cors_origins = ["{PAGE_ORIGIN}"]
allow_anonymous = true
retry.max_attempts = 1
models.smart.targets = ["{API}/costly"]
models.cheap.targets = ["demo/echo"]
models.other.targets = ["{API}/costly", "demo/echo"]
{build_key_toml("ann")}{build_key_toml("bob")}
{build_key_toml("restricted", models=["smart", "demo/*"])}
{build_key_toml("brackets", models=[f"{API}/costl[y]", f"{API}/cost??", f"{API}/*[1m]"])}
{build_key_toml("no-models", models=[])}
{build_key_toml("haiku-only", models=["anthropic/claude-haiku-*"])}
"""


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream):
    upstream.add_script(COMPLETE_BODY, name="costly")
    variables = {"ANTHROPIC_API_KEY": UPSTREAM_KEY, "ANTHROPIC_BASE_URL": upstream.url}
    return start_module_gateway(CONFIG, STREAMWEIR_API_KEY="secret-of-default", **variables)


@pytest.mark.parametrize(
    "headers",
    [
        build_auth_headers("ann"),
        build_auth_headers("default"),
        {"x-api-key": "secret-of-ann"},
        {"authorization": "bearer  secret-of-ann"},
        {"authorization": "Bearer placeholder", "x-api-key": "secret-of-ann"},
        build_auth_headers("ann") | {"host": "gateway.example.com", "x-forwarded-for": "192.0.2.1"},
    ],
    ids=str,
)
def test_a_key_is_accepted_in_either_header_and_from_any_address(gateway, headers):
    assert gateway.fetch_events("demo/echo", headers)[-1]["type"] == "done"


@pytest.mark.parametrize(
    "headers",
    [
        {},
        build_auth_headers("unknown"),
        {"authorization": "Basic secret-of-ann"},
        {"authorization": "Bearer"},
        {"x-api-key": tomllib.loads(build_key_toml("ann"))["keys"]["ann"]["sha256"]},
        {"x-api-key": b"\xff\xfe"},
    ],
    ids=str,
)
def test_an_invalid_key_is_a_401(gateway, headers):
    response = gateway.post("demo/echo", headers=headers)

    assert get_status_and_error_code(response) == (401, "authentication")
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("query", ["", "?token=x&model=demo/echo&prompt=Hi&key=secret-of-ann"])
@pytest.mark.parametrize(
    "route",
    [
        *("GET /v1/stream", "POST /v1/stream", "POST /v1/streams", "POST /v1/complete"),
        *("POST /v1/embeddings", "GET /v1/usage", "GET /v1/sessions", "POST /v1/messages"),
        *("POST /v1/chat/completions", "GET /v1/unknown", "GET /metrics"),
    ],
)
def test_every_v1_route_requires_a_key_even_with_a_stream_token(gateway, route, query):
    method, path = route.split()
    assert gateway.http.request(method, path + query).status_code == 401


@pytest.mark.parametrize("path", ["/", "/docs", "/openapi.json", "/streamweir.js", "/readyz"])
def test_pages_and_probes_need_no_key(gateway, path):
    assert gateway.http.get(path).status_code == 200


def test_a_token_reads_and_cancels_its_own_stream_and_no_other(gateway, upstream):
    model = upstream.add_script(HANGING_REPLY).model
    own_stream, foreign_stream = (
        gateway.post(model, "/v1/streams", build_auth_headers(name)).json()
        for name in ("ann", "bob")
    )
    token = {"token": own_stream["url"].rpartition("=")[2]}
    own_path, foreign_path = (f"/v1/streams/{item['id']}" for item in (own_stream, foreign_stream))

    assert gateway.http.delete(foreign_path, params=token).status_code == 404
    assert gateway.http.delete(own_path, params=token).status_code == 204
    assert parse_events(gateway.http.get(own_stream["url"]).content)[-1]["reason"] == "aborted"
    assert gateway.http.delete(foreign_path, headers=build_auth_headers("bob")).status_code == 204


@pytest.mark.parametrize("resumable", [False, True])
def test_one_key_never_sees_resumes_or_cancels_another_keys_stream(gateway, upstream, resumable):
    script = upstream.add_script(HANGING_REPLY)
    with hold_stream_open(gateway, script.model, "ann", resumable=resumable) as stream_id:
        path, bob_headers = f"/v1/streams/{stream_id}", build_auth_headers("bob")
        resume_headers = bob_headers | {"last-event-id": f"{stream_id}:0"}
        responses = [
            gateway.http.get("/v1/stream", params={"id": stream_id}, headers=bob_headers),
            gateway.http.get("/v1/stream", headers=resume_headers),
            gateway.http.get(path, headers=bob_headers),
            gateway.http.delete(path, headers=bob_headers),
        ]
        assert [response.status_code for response in responses] == [404] * 4
        assert not script.requests[0].disconnect_event.is_set()
        assert gateway.http.delete(path, headers=build_auth_headers("ann")).status_code == 204


def test_two_keys_may_use_the_same_idempotency_key(gateway):
    idempotency_header = {"idempotency-key": "1"}
    ann, bob = (
        gateway.fetch_events("demo/echo", build_auth_headers(name) | idempotency_header)[0]["id"]
        for name in ("ann", "bob")
    )
    assert ann != bob


@pytest.mark.parametrize(
    ("name", "model", "fallbacks", "status"),
    [
        ("restricted", "smart", [], 200),
        ("restricted", " smart ", ["demo/echo"], 200),
        ("restricted", "cheap", ["smart"], 200),
        ("restricted", f"{API}/costly", [], 403),
        ("restricted", f"{API}/costly", ["smart"], 403),
        ("restricted", "smart", [f"{API}/costly"], 403),
        ("restricted", "demo/echo", ["other"], 403),
        ("restricted", "other", [], 403),
        ("restricted", "claude-haiku-4-5", [], 403),
        ("haiku-only", "claude-haiku-4-5", [], 200),
        ("haiku-only", "claude-haiku-4-5", ["claude-opus-4-5"], 403),
        ("brackets", f"{API}/costly", [], 403),
        ("brackets", f"{API}/costly[1m]", [], 200),
        ("no-models", "demo/echo", [], 403),
    ],
)
def test_a_model_list_applies_to_aliases_fallbacks_and_bare_ids(
    gateway, name, model, fallbacks, status
):
    response = gateway.post(model, headers=build_auth_headers(name), fallbacks=fallbacks)

    assert response.status_code == status


def test_a_key_is_shown_only_the_models_that_it_may_use(gateway):
    response = gateway.http.get("/v1/models", headers=build_auth_headers("restricted"))

    listed_ids = {item["id"] for item in response.json()["data"]}
    demo_models = {f"demo/{model}" for model in DEMO_PROVIDER.static_model_ids}
    assert listed_ids == {"smart", "cheap", *demo_models}


def test_a_preflight_needs_no_key_and_a_refusal_can_be_read_by_the_page(gateway):
    preflight_headers = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }

    preflight = gateway.http.options(
        "/v1/stream", headers={"origin": PAGE_ORIGIN, **preflight_headers}
    )
    refused = gateway.post("demo/echo", headers={"origin": PAGE_ORIGIN})
    foreign = gateway.post("demo/echo", headers={"origin": "https://elsewhere.example"})

    assert preflight.status_code == 200
    assert "x-api-key" in preflight.headers["access-control-allow-headers"]
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (
        401,
        PAGE_ORIGIN,
    )
    assert "x-request-id" in refused.headers["access-control-expose-headers"]
    assert "access-control-allow-origin" not in foreign.headers


def test_no_key_reaches_an_event_or_the_log_though_a_provider_echoes_its_own(gateway, upstream):
    error = {"type": "authentication_error", "message": f"Bad key {UPSTREAM_KEY}."}
    replies = (
        build_error_reply(401, {"error": error}, request_id=UPSTREAM_KEY),
        encode_named_frame("error", error=error),
    )
    for reply in replies:
        response = gateway.post(upstream.add_script(reply).model, headers=build_auth_headers("ann"))
        assert "Bad key" in response.text
        assert UPSTREAM_KEY not in response.text
    wait_until(lambda: response.headers["x-request-id"] in gateway.output)
    assert UPSTREAM_KEY not in gateway.output
    assert "secret-of" not in gateway.output


def test_a_new_key_works_in_the_banners_own_command(tmp_path, start_gateway):
    created = run_command(tmp_path, "keys", "new", "ann@example.com")
    key = re.search(r"sw-\S{43}", created.stderr)[0]
    limits = 'models = ["demo/tools"]\nusd_per_day = 1'
    # A client's variable in the gateway's own environment must not remove the key's limits.
    gateway = start_gateway(created.stdout + limits, STREAMWEIR_API_KEY=key)
    command = re.search(r"curl .*", gateway.output)[0]

    environment = build_clean_environment(tmp_path, STREAMWEIR_API_KEY=key)
    curl_result = subprocess.run(
        command, shell=True, env=environment, capture_output=True, timeout=30
    )

    assert parse_events(curl_result.stdout)[-1]["type"] == "done"
    assert gateway.post("demo/echo", headers={"x-api-key": key}).status_code == 403
    assert key not in created.stdout + gateway.output


def test_a_name_that_would_break_the_file_is_refused(tmp_path):
    result = run_command(tmp_path, "keys", "new", 'x"]\n[keys.y')
    assert (result.returncode, result.stdout) == (2, "")


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ('[keys.a]\nsha256 = "sw-the-key-itself"', "not the key"),
        (
            build_key_toml("a") + build_key_toml("a").replace("keys.a", "keys.b"),
            "duplicates that of `a`",
        ),
        (build_key_toml("a").replace("keys.a", 'keys.""'), "a key's name"),
        ('api_key = "another"\n' + build_key_toml("default"), "Rename it"),
        ('api_key = "sw-the-key-itself and more"', "no spaces"),
        ("models.smart.targets = ['demo/echo']\n" + build_key_toml("a", models=["smrt"]), "smart"),
        (build_key_toml("a", usd_per_day=-1), "usd_per_day"),
        (build_key_toml("a", concurrent_streams=True), "give a number"),
    ],
)
def test_key_config_error_names_the_cause_but_not_the_key(
    tmp_path, monkeypatch, config, expected_message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "streamweir.toml").write_text(config)

    with pytest.raises(ConfigError, match=expected_message) as raised:
        build_config_snapshot(load_config())

    assert "sw-the-key-itself" not in str(raised.value)
