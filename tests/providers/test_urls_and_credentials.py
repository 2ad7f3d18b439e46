"""The URL, credentials and headers of a request to each vendor and cloud."""

import hashlib
import hmac
import json
import threading
import time

import anthropic
import httpx2
import openai
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google import genai

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.server import iter_frames, run_command
from tests.support.upstream import APIS, UPSTREAM_KEY, Reply, build_error_reply

ANTHROPIC, RESPONSES, CHAT, GEMINI = APIS
VENDOR_VARIABLES = {
    "ANTHROPIC_API_KEY": "vendor-anthropic",
    "ANTHROPIC_CUSTOM_HEADERS": "x-private: vendor-header",
    "OPENAI_API_KEY": "vendor-openai",
    "OPENAI_ORG_ID": "vendor-org",
    "OPENAI_CUSTOM_HEADERS": "x-private: vendor-header",
    "GEMINI_API_KEY": "vendor-gemini",
}
FAKE_AWS_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "AKIDFAKE",
    "AWS_SECRET_ACCESS_KEY": "fake-secret",
    "AWS_SESSION_TOKEN": "fake-session-token",
    "AWS_EC2_METADATA_DISABLED": "true",
}
TOKEN = "proxy-token-value"
HEADERS_TOML = """
headers = { "X-Team" = "search", "User-Agent" = "acme/1", "Anthropic-Beta" = "b1" }
headers_env = { "X-Proxy-Login" = "PROXY_LOGIN" }
"""
HEADER_VARIABLES = {"PROXY_LOGIN": f"Bearer {TOKEN}", "ANTHROPIC_WORKSPACE_ID": "wrkspc_1"}
PROVIDER_APIS = {
    **{f"direct-{api}": api for api in APIS},
    "headers-azure": RESPONSES,
    "headers-bedrock": ANTHROPIC,
    "headers-claude": ANTHROPIC,
    "headers-google": GEMINI,
}
VERTEX_PATH = "projects/demo-project/locations/global/publishers"


def build_provider_toml(name, url, **settings):
    lines = "".join(f'{key} = "{value}"\n' for key, value in settings.items())
    return f'[providers.{name}]\nbase_url = "{url}"\n{lines}'


def build_vertex_toml(name, url, **settings):
    return build_provider_toml(
        name, url, cloud="vertex", project="demo-project", region="global", **settings
    )


def write_service_account(directory, token_url):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "demo-project",
        "client_email": "gateway@demo-project.example",
        "private_key": key.decode(),
        "token_uri": token_url,
    }
    (directory / "account.json").write_text(json.dumps(account))
    return str(directory / "account.json")


@pytest.fixture(scope="module")
def gateway(start_module_gateway, upstream, tmp_path_factory):
    url, key = upstream.url, {"api_key_env": "UPSTREAM_KEY"}
    tables = [
        build_provider_toml("azure", url, cloud="azure", **key),
        build_provider_toml("dated", url, cloud="azure", api=CHAT, api_version="2027-01-01", **key),
        build_provider_toml(
            "bearer", f"{url}/anthropic", cloud="bedrock", region="eu-west-1", **key
        ),
        build_provider_toml("signed", f"{url}/anthropic", cloud="bedrock", region="eu-west-1"),
        build_vertex_toml("claude", url, api=ANTHROPIC, **key),
        build_vertex_toml("google", url, **key),
        build_vertex_toml("service-account", url),
        build_provider_toml("entra", url, cloud="azure"),
        build_provider_toml("entra-dated", url, cloud="azure", api_version="2027-01-01"),
        build_provider_toml("borrowed", url, host="anthropic", **key),
        build_provider_toml("override", url, api=CHAT, **key)
        + 'headers_env = { Authorization = "PROXY_LOGIN" }\n',
    ]
    header_tables = [
        *(
            build_provider_toml(f"direct-{api}", f"{url}/headers/{api}", api=api, **key)
            for api in APIS
        ),
        build_provider_toml("headers-azure", url, cloud="azure", **key),
        build_provider_toml(
            "headers-bedrock", f"{url}/anthropic", cloud="bedrock", region="eu-west-1"
        ),
        build_vertex_toml("headers-claude", url, api=ANTHROPIC, **key),
        build_vertex_toml("headers-google", url, **key),
    ]
    tables += [table + HEADERS_TOML for table in header_tables]
    return start_module_gateway(
        "[retry]\nmax_attempts = 1\n" + "".join(tables),
        **VENDOR_VARIABLES,
        **FAKE_AWS_VARIABLES,
        **HEADER_VARIABLES,
        ANTHROPIC_BASE_URL=f"{url}/workspace",
        OPENAI_BASE_URL=f"{url}/v1",
        GEMINI_BASE_URL=url,
        GOOGLE_APPLICATION_CREDENTIALS=write_service_account(
            tmp_path_factory.mktemp("google"), f"{url}/token"
        ),
        # With these three, the scripted endpoint is the only one that receives a token request.
        AZURE_TOKEN_CREDENTIALS="ManagedIdentityCredential",
        IDENTITY_ENDPOINT=f"{url}/identity",
        IDENTITY_HEADER="fake-identity-secret",
    )


def capture_upstream_request(gateway, upstream, model, api, name, **fields):
    script = upstream.add_script(build_stream_body(api, TextSpec("Hi")), api=api, name=name)
    assert (
        get_message_text(assert_event_grammar(gateway.fetch_events(model, **fields))["message"])
        == "Hi"
    )
    return script.requests[0]


@pytest.mark.parametrize("vendor", ["anthropic", "openai", "gemini"])
def test_a_vendor_gets_the_url_and_credentials_that_its_own_sdk_sends(gateway, upstream, vendor):
    api = {"anthropic": ANTHROPIC, "openai": RESPONSES, "gemini": GEMINI}[vendor]
    gateway_request = capture_upstream_request(
        gateway, upstream, f"{vendor}/compared", api, "compared"
    )
    key, http = f"vendor-{vendor}", httpx2.Client(trust_env=False)
    if vendor == "anthropic":
        url = f"{upstream.url}/workspace"
        sdk = anthropic.Anthropic(api_key=key, base_url=url, http_client=http)
        sdk.messages.create(model="compared", messages=[], max_tokens=1, stream=True).close()
    elif vendor == "openai":
        url = f"{upstream.url}/v1"
        sdk = openai.OpenAI(api_key=key, base_url=url, organization="vendor-org", http_client=http)
        sdk.responses.create(model="compared", input="Hi", stream=True).close()
    else:
        options = {"base_url": upstream.url, "httpx_client": http}
        sdk = genai.Client(api_key=key, http_options=options)
        list(sdk.models.generate_content_stream(model="compared", contents="Hi"))
    sdk_request = upstream.scripts["compared"].requests[1]

    names = ("authorization", "x-goog-api-key", "anthropic-version", "openai-organization")
    assert gateway_request.path == sdk_request.path
    assert list(map(gateway_request.headers.get, names)) == list(
        map(sdk_request.headers.get, names)
    )


@pytest.mark.parametrize("api", APIS)
def test_a_custom_provider_gets_only_its_own_key(gateway, upstream, api):
    headers = str(
        capture_upstream_request(gateway, upstream, f"{api}/custom", api, "custom").headers
    )

    assert UPSTREAM_KEY in headers
    assert "vendor" not in headers


@pytest.mark.parametrize(
    ("model", "api", "expected_model", "path", "header"),
    [
        ("azure/mine", RESPONSES, "mine", "/openai/v1/responses", "authorization"),
        (
            "dated/mine",
            CHAT,
            "mine",
            "/openai/deployments/mine/chat/completions?api-version=2027-01-01",
            "api-key",
        ),
        (
            "bearer/claude-opus-5-6",
            ANTHROPIC,
            "anthropic.claude-opus-5-6",
            "/anthropic/v1/messages",
            "authorization",
        ),
        (
            "claude/claude-opus-5-6",
            ANTHROPIC,
            "claude-opus-5-6",
            f"/v1/{VERTEX_PATH}/anthropic/models/claude-opus-5-6:streamRawPredict",
            "authorization",
        ),
        (
            "google/gemini-4-neon",
            GEMINI,
            "gemini-4-neon",
            f"/v1beta1/{VERTEX_PATH}/google/models/gemini-4-neon:streamGenerateContent?alt=sse",
            "authorization",
        ),
    ],
)
def test_each_cloud_gets_its_own_url_key_and_body(
    gateway, upstream, model, api, expected_model, path, header
):
    request = capture_upstream_request(gateway, upstream, model, api, expected_model, cache="none")

    assert request.path == path
    assert request.headers[header].removeprefix("Bearer ") == UPSTREAM_KEY
    assert "vendor" not in str(request.headers)
    assert "Hello." in str(request.body)
    assert request.body.get("model") == (None if "publishers" in path else expected_model)
    assert ("anthropic_version" in request.body) == ("streamRawPredict" in path)
    assert "cacheControl" not in request.body


def test_the_bedrock_signature_is_valid_for_the_received_request(gateway, upstream):
    request = capture_upstream_request(
        gateway, upstream, "signed/anthropic.claude-x", ANTHROPIC, "anthropic.claude-x"
    )

    algorithm, _, rest = request.headers["authorization"].partition(" ")
    fields = dict(field.split("=") for field in rest.split(", "))
    scope, names = fields["Credential"].removeprefix("AKIDFAKE/"), fields["SignedHeaders"]
    lines = [f"{name}:{request.headers[name]}" for name in names.split(";")]
    body_digest = hashlib.sha256(request.raw_body).hexdigest()
    canonical = "\n".join(["POST", request.path, "", *lines, "", names, body_digest])
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    key = b"AWS4fake-secret"
    for text in (
        *scope.split("/"),
        f"{algorithm}\n{request.headers['x-amz-date']}\n{scope}\n{digest}",
    ):
        key = hmac.digest(key, text.encode(), "sha256")
    assert scope.endswith("/eu-west-1/bedrock-mantle/aws4_request")
    assert fields["Signature"] == key.hex()


def test_a_session_token_that_the_cloud_quotes_is_redacted(gateway, upstream):
    upstream.add_script(
        build_error_reply(403, {"message": "Expected token:fake-session-token"}), name="quoted"
    )

    error = assert_event_grammar(gateway.fetch_events("signed/quoted"))["error"]

    assert (error["code"], error["message"]) == ("permission", "Expected token:[redacted]")


def test_a_google_token_is_fetched_once_without_blocking_other_streams(gateway, upstream):
    token_release = threading.Event()
    token = json.dumps({"access_token": "fresh-token", "expires_in": 3600}).encode()
    token_script = upstream.add_script(
        build_error_reply(400), Reply(token_release, token), name="/token"
    )
    script = upstream.add_script(build_stream_body(GEMINI, TextSpec("Hi")), api=GEMINI)
    model = f"service-account/{script.name}"

    assert assert_event_grammar(gateway.fetch_events(model))["error"]["code"] == "authentication"
    with gateway.open_stream(model) as pending_stream:
        token_script.wait_for_request(2)
        assert assert_event_grammar(gateway.fetch_events("demo/echo"))["reason"] == "stop"
        token_release.set()
        assert (
            assert_event_grammar([event for _, event in iter_frames(pending_stream)])["reason"]
            == "stop"
        )
    gateway.fetch_events(model)

    assert [request.headers["authorization"] for request in script.requests] == [
        "Bearer fresh-token"
    ] * 2
    assert len(token_script.requests) == 2


@pytest.mark.parametrize("provider", ["entra", "entra-dated"])
def test_an_entra_token_is_cached_until_it_expires(gateway, upstream, provider):
    def build_token_reply(name, lifetime_seconds):
        return build_error_reply(
            200, {"access_token": name, "expires_on": int(time.time()) + lifetime_seconds}
        )

    token_script = upstream.add_script(
        build_error_reply(400),
        build_token_reply("stale-token", 1),
        build_token_reply("fresh-token", 3600),
        name="/identity",
    )
    script = upstream.add_script(build_stream_body(RESPONSES, TextSpec("Hi")), api=RESPONSES)
    model = f"{provider}/{script.name}"

    assert assert_event_grammar(gateway.fetch_events(model))["error"]["code"] == "authentication"
    for _ in range(3):
        assert assert_event_grammar(gateway.fetch_events(model))["reason"] == "stop"

    assert [request.headers["authorization"] for request in script.requests][1:] == [
        "Bearer fresh-token"
    ] * 2
    assert len(token_script.requests) == 3
    assert "cognitiveservices.azure.com" in token_script.requests[0].path


@pytest.mark.parametrize(
    ("model", "api", "provider"),
    [
        ("claude-sonnet-5-6", ANTHROPIC, "anthropic"),
        ("gpt-6-sol", RESPONSES, "openai"),
        ("gemini-9-unheard-of", GEMINI, "gemini"),
    ],
)
def test_an_unqualified_model_id_resolves_to_its_provider(gateway, upstream, model, api, provider):
    upstream.add_script(build_stream_body(api, TextSpec("Hi")), api=api, name=model)

    assert assert_event_grammar(gateway.fetch_events(model))["message"]["provider"] == provider


def test_the_error_for_a_vendor_without_a_key_names_the_variable(gateway):
    assert "XAI_API_KEY" in gateway.post("grok-4.7").json()["error"]["message"]


def test_a_model_id_is_percent_encoded_in_the_gemini_url(gateway, upstream):
    request = capture_upstream_request(
        gateway, upstream, "gemini/../../files?x#y", GEMINI, "../../files?x#y"
    )

    assert request.path == "/v1/models/..%2F..%2Ffiles%3Fx%23y:streamGenerateContent?alt=sse"


def test_the_proxy_variables_are_honoured(start_gateway, upstream):
    # A loopback address that is not exempt from the proxy, and on which nothing listens.
    proxied_config = build_provider_toml("far", "http://127.0.0.2:1/v1", api=CHAT)
    gateway = start_gateway(proxied_config, HTTP_PROXY=upstream.url)

    request = capture_upstream_request(gateway, upstream, "far/proxied", CHAT, "proxied")

    assert request.path == "http://127.0.0.2:1/v1/chat/completions"


@pytest.mark.parametrize(("provider", "api"), PROVIDER_APIS.items())
def test_a_provider_gets_its_configured_headers(gateway, upstream, provider, api):
    headers = capture_upstream_request(
        gateway, upstream, f"{provider}/headers", api, "headers"
    ).headers

    assert (headers["x-team"], headers["user-agent"]) == ("search", "acme/1")
    assert headers["x-proxy-login"] == f"Bearer {TOKEN}"
    assert "anthropic-workspace-id" not in headers
    assert provider != "headers-bedrock" or ";x-team" in headers["authorization"]


@pytest.mark.parametrize(("provider", "expected"), [("anthropic", "wrkspc_1"), ("borrowed", None)])
def test_only_anthropic_gets_the_workspace_id(gateway, upstream, provider, expected):
    headers = capture_upstream_request(
        gateway, upstream, f"{provider}/headers", ANTHROPIC, "headers"
    ).headers

    assert headers.get("anthropic-workspace-id") == expected
    assert not headers.keys() & {"x-team", "x-proxy-login"}


def test_a_configured_header_replaces_the_key_header(gateway, upstream):
    headers = capture_upstream_request(
        gateway, upstream, "override/headers", CHAT, "headers"
    ).headers

    assert headers["authorization"] == f"Bearer {TOKEN}"


def test_a_clients_betas_extend_the_configured_ones(gateway, upstream):
    script = upstream.add_script(build_stream_body(ANTHROPIC, TextSpec("Hi")))
    request = {"model": f"direct-{ANTHROPIC}/{script.name}", "max_tokens": 9}
    request["messages"] = [{"role": "user", "content": "Hello."}]
    beta = "interleaved-thinking-2025-05-14"

    gateway.http.post("/v1/messages", json=request, headers={"anthropic-beta": beta})

    assert script.requests[0].headers["anthropic-beta"] == f"b1,{beta}"


def test_model_list_requests_carry_the_headers(gateway, upstream):
    direct = upstream.add_script(
        build_error_reply(200, {"data": []}), name=f"/headers/{CHAT}/models"
    )
    anthropic = upstream.add_script(
        build_error_reply(200, {"data": []}), name="/workspace/v1/models"
    )

    gateway.http.get("/v1/models")

    assert direct.wait_for_request().headers["x-proxy-login"] == f"Bearer {TOKEN}"
    assert anthropic.wait_for_request().headers["anthropic-workspace-id"] == "wrkspc_1"


@pytest.mark.parametrize("provider", [f"direct-{CHAT}", "headers-azure"])
def test_a_quoted_secret_header_is_redacted(gateway, upstream, provider):
    script = upstream.add_script(
        build_error_reply(403, {"message": f"{TOKEN} is not in team search"})
    )

    error = assert_event_grammar(gateway.fetch_events(f"{provider}/{script.name}"))["error"]

    assert error["message"] == "[redacted] is not in team search"
    assert TOKEN not in gateway.output


def test_check_prints_no_header_value(tmp_path, upstream):
    upstream.add_script(build_error_reply(401, {"error": f"Wrong {TOKEN}"}), name="/checked/models")
    config = build_provider_toml("checked", f"{upstream.url}/checked", api=CHAT) + HEADERS_TOML
    (tmp_path / "streamweir.toml").write_text(config)

    output = run_command(tmp_path, "check", **HEADER_VARIABLES).stdout

    assert "Wrong [redacted]" in output
    assert "headers.X-Team" in output
    assert TOKEN not in output
    assert "acme/1" not in output
